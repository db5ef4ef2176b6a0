"""A small model of every kind, in float64, each with data and its options for `fit`."""

from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from orthoharm import autodiff, graphs, layers, models, sphharm
from orthoharm.models._resumption.probes import ARGUMENT_RANGES
from orthoharm.tests.support import assert_close

EXAMPLE_COUNT = 37
PROBE_CALL_COUNT = 2 * len(ARGUMENT_RANGES)  # of a penalty, before a checkpointed run's first step


class Case(NamedTuple):
    model: Any
    inputs: Any
    targets: Any
    options: dict

    def fit(self, **options):
        settings = {"batch_size": 8, "progress": False, "rng": 0} | self.options | options
        return models.fit(self.model, self.inputs, self.targets, **settings)


def _build_classifier_case(model, data_rng, *shape, **options):
    # Examples differ in their means, so that a shard's statistics are not the batch's.
    x = data_rng.standard_normal((EXAMPLE_COUNT, *shape))
    x += data_rng.standard_normal((EXAMPLE_COUNT, *[1] * len(shape)))
    return Case(model, x, data_rng.integers(3, size=EXAMPLE_COUNT), options)


def _build_cg_net_case(data_rng, **model_options):
    net = models.CGNet(
        2, 3, depth=2, tau=(3, 2, 2), invariants=4, hidden=8, dropout=0.2, **model_options
    )
    return _build_classifier_case(net, data_rng, 9)


def _build_spherical_cnn_case(data_rng, **model_options):
    return _build_classifier_case(
        models.SphericalCNN(2, 3, widths=(2, 3), hidden=8, **model_options), data_rng, 9
    )


def _build_resnet_case(data_rng, **model_options):
    """The first batch norms use their kernels for a whole batch, but not for one rank's shard."""
    net = models.ResNet(3, widths=(16, 4), blocks=1, **model_options)
    net = layers.Sequential(layers.CropAndFlip(1, rng=model_options["rng"]), net)
    return _build_classifier_case(
        net, data_rng, 25, 25, 3, penalty=layers.OrthogonalityPenalty(0.01)
    )


def _build_deconvolution_case(data_rng, **model_options):
    net = layers.Sequential(
        layers.Deconv2d(3, 4, 2, interval=2, warmup=1, **model_options),
        np.tanh,
        models.VGG(5, channels=4, widths=(4, 4), depth=1, norm="deconvolution", **model_options),
        layers.DeconvDense(5, 3, **model_options),
    )
    return _build_classifier_case(net, data_rng, 7, 7, 3)


def _build_force_field_case(data_rng, **model_options):
    net = models.EnergyNet([1, 6], depth=1, tau=(2, 2), features=4, radial=3, **model_options)
    molecules = sphharm.Molecules(
        data_rng.choice([1, 6], (EXAMPLE_COUNT, 3)), 3 * data_rng.random((EXAMPLE_COUNT, 3, 3))
    )
    targets = (
        data_rng.standard_normal(EXAMPLE_COUNT),
        data_rng.standard_normal((EXAMPLE_COUNT, 3, 3)),
    )
    return Case(models.ForceField(net), molecules, targets, {"loss": models.energy_force_loss})


def _build_patchy_san_case(data_rng, **model_options):
    """Most graphs are empty, so that some ranks have nothing to normalise."""
    sizes = data_rng.integers(3, 9, size=EXAMPLE_COUNT) * (data_rng.random(EXAMPLE_COUNT) < 0.45)
    random_graphs = [nx.gnp_random_graph(n, 0.5, seed=data_rng) for n in sizes]
    fields = graphs.receptive_fields(random_graphs, width=5, size=3, dtype=np.float64)
    net = models.PatchySan.for_fields(fields, 3, filters=4, hidden=8, **model_options)
    return Case(net, fields, data_rng.integers(3, size=EXAMPLE_COUNT), {})


def _build_vae_case(data_rng, **model_options):
    return Case(
        models.VAE(6, 2, hidden=(5,), **model_options),
        data_rng.random((EXAMPLE_COUNT, 6)),
        None,
        {},
    )


def _build_dense_case(data_rng, **model_options):
    hidden_layer = layers.Dense(4, 16, **model_options)
    output_layer = layers.Dense(16, 3, **model_options)
    norm = layers.BatchNorm(16, dtype=float)
    dropout = layers.Dropout(0.2, rng=model_options["rng"])
    return _build_classifier_case(
        layers.Sequential(hidden_layer, norm, layers.relu, dropout, output_layer), data_rng, 4
    )


_BUILDERS = {
    "cg_net": _build_cg_net_case,
    "spherical_cnn": _build_spherical_cnn_case,
    "resnet": _build_resnet_case,
    "deconvolution": _build_deconvolution_case,
    "force_field": _build_force_field_case,
    "patchy_san": _build_patchy_san_case,
    "vae": _build_vae_case,
    "dense": _build_dense_case,
}
CASE_NAMES = list(_BUILDERS)


def build_case(name, seed=0):
    """Return the case `name`. Its model depends on `seed`, but its data does not."""
    return _BUILDERS[name](np.random.default_rng(0), dtype=np.float64, rng=seed)


def collect_parameters_and_state(model):
    """Return the leaves of a model's parameters and state cells, except its random streams."""
    cells = [x for x in autodiff.tree_states(model) if not isinstance(x, layers.RandomStream)]
    return autodiff.tree_leaves([model, *(cell.value for cell in cells)])


def assert_models_close(actual, expected, tolerance):
    """Compare the parameters and the state of two models."""
    assert_close(
        collect_parameters_and_state(actual), collect_parameters_and_state(expected), tolerance
    )
