"""Dense layers, activations and losses."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from cases import register_case
from orthoharm import layers

SIZES = {"batch": (1, 37, 2560), "features": (3, 50), "exponents": {"batch": 1}}

for _function, _peer in (
    (layers.relu, functional.relu),
    (layers.sigmoid, torch.sigmoid),
    (layers.silu, functional.silu),
    (layers.softplus, functional.softplus),
    (layers.softmax, partial(torch.softmax, dim=-1)),
    (layers.log_softmax, partial(torch.log_softmax, dim=-1)),
):

    @register_case(_function, **SIZES)
    def build_activation(
        job, batch=256, features=512, dtype=np.float32, function=_function, peer=_peer
    ):
        job.add_orthoharm(function, job.draw_normal(batch, features))
        job.add_torch(peer)


@register_case(layers.Dense, layers.Sequential, **SIZES)
def build_dense(job, batch=256, features=512, dtype=np.float32):
    job.add_layer(
        layers.Dense(features, features, dtype=dtype, rng=0), job.draw_normal(batch, features)
    )
    job.add_torch(lambda layer, x: torch.addmm(layer.bias, x, layer.weight))
    if dtype == np.float32:  # on some CPUs, oneDNN is much faster than PyTorch's default
        weight = job.args[0].weight

        def to_tensor(x):
            return torch.as_tensor(x.T.copy() if x is weight else x)

        def apply_onednn(layer, x):
            return functional.linear(x.to_mkldnn(), layer.weight, layer.bias).to_dense()

        job.add_torch(apply_onednn, "PyTorch: oneDNN", to_tensor)


@register_case(layers.Dropout, layers.RandomStream, **SIZES)
def build_dropout(job, batch=256, features=512, dtype=np.float32):
    job.add_layer(layers.Dropout(rng=0), job.draw_normal(batch, features))
    job.add_torch(lambda _, x: functional.dropout(x), check=False)


@register_case(layers.cross_entropy, **SIZES)
def build_cross_entropy(job, batch=256, features=10, dtype=np.float32):
    labels = job.rng.integers(features, size=batch)
    job.add_orthoharm(lambda x: layers.cross_entropy(x, labels), job.draw_normal(batch, features))
    job.add_torch(partial(functional.cross_entropy, target=torch.tensor(labels)))


@register_case(layers.accuracy, gradient=False, **SIZES)
def build_accuracy(job, batch=256, features=10, dtype=np.float32):
    x = job.draw_normal(batch, features)
    labels = x.argmax(1)
    job.add_orthoharm(lambda x: layers.accuracy(x, labels), x)
    targets = torch.tensor(labels)
    job.add_torch(lambda x: (x.argmax(1) == targets).float().mean(), check=False)


for _function, _peer in (
    (layers.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    (layers.mean_squared_error, functional.mse_loss),
):

    @register_case(_function, **SIZES)
    def build_loss(job, batch=256, features=512, dtype=np.float32, function=_function, peer=_peer):
        targets = job.rng.random((batch, features), dtype)
        job.add_orthoharm(lambda x: function(x, targets), job.draw_normal(batch, features))
        job.add_torch(partial(peer, target=torch.tensor(targets)))
