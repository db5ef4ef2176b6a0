"""One variant of a case: its random data, Orthoharm's call and the peers' calls."""

import functools
import math

import numpy as np
import torch

from orthoharm import autodiff

MAX_RELATIVE_ERROR = 1e-3  # of a peer's result, in the 2-norm


def _collect_arrays(tree):
    return [x for x in autodiff.tree_leaves(tree) if isinstance(x, np.ndarray | np.generic)]


class Job:
    """Collects functions without arguments in `calls`. With `gradient`, they run backward too.

    If there is no peer, `flops` and `nbytes` (the memory traffic) give the hardware limits.
    `directory` is a temporary directory that the runner sets.
    """

    def __init__(self, gradient, strided, dtype=np.float32, basis="real", **_):
        self.gradient = gradient
        self.strided = strided
        self.dtype = dtype
        self.basis = basis
        self.rng = np.random.default_rng(0)
        self.calls = {}
        self.flops = 0
        self.nbytes = 0
        self.directory = None

    def draw_normal(self, *shape):
        """Return real standard normal values. In a strided job, the last axis has stride 2."""
        stride = 2 if self.strided else 1
        values = self.rng.standard_normal((*shape[:-1], stride * shape[-1]), self.dtype)
        return values[..., ::stride]

    def draw_signal(self, *shape):
        """Like `draw_normal`, but complex in the complex basis."""
        x = self.draw_normal(*shape)
        return x if self.basis == "real" else x + 1j * self.draw_normal(*shape)

    def draw_fragments(self, batch, tau):
        return [self.draw_signal(batch, count, 2 * l + 1) for l, count in enumerate(tau)]

    def add_orthoharm(self, function, *args, flops=0):
        """Add ``function(*args)``, whose forward pass has `flops` in matrix products."""
        self.args = args
        self.results = _collect_arrays(function(*args)) if args else []
        self.flops = flops * (3 if self.gradient else 1)
        forward_bytes = sum(x.nbytes for x in _collect_arrays(args) + self.results)
        self.nbytes = forward_bytes * (2 if self.gradient else 1)
        if not self.gradient:
            self.calls["orthoharm"] = functools.partial(function, *args)
            return
        # A primitive injects the cotangents, so that, as inside a network, nothing copies them.
        self.cotangents = cotangents = [np.ones_like(y) for y in self.results]
        inject_cotangents = autodiff.primitive(lambda *_: np.zeros((), self.dtype))
        inject_cotangents.define_joint_adjoint(lambda *_: cotangents)

        def compute_loss(*args):
            y = function(*args)
            return inject_cotangents(*y) if isinstance(y, list | tuple) else inject_cotangents(y)

        compute_gradient = autodiff.grad(compute_loss, tuple(range(len(args))))
        self.calls["orthoharm"] = functools.partial(compute_gradient, *args)

    def add_layer(self, layer, x, flops=0):
        """Like `add_orthoharm`, for ``layer(x, training=True)``."""
        self.add_orthoharm(lambda layer, x: layer(x, training=True), layer, x, flops=flops)

    def add_peer(self, name, forward, backward=None, both=None):
        """Add a peer named ``library`` or ``library: variant``.

        With `gradient`, it is added only if it has `backward`, or one function for `both` passes.
        """
        if not self.gradient:
            self.calls[name] = forward
        elif backward or both:
            self.calls[name] = both or (lambda: (forward(), backward()))

    def add_torch(self, function, name="PyTorch", to_tensor=torch.as_tensor, check=True):
        """Add `function` of Orthoharm's arguments as tensors. With `check`, results must agree."""
        leaves = []

        def make_leaf(x):
            leaves.append(to_tensor(x).requires_grad_(self.gradient))
            return leaves[-1]

        args = autodiff.tree_map(make_leaf, self.args)

        def compute_results():
            y = function(*args)
            return y if isinstance(y, list | tuple) else [y]

        if check:
            for actual, expected in zip(compute_results(), self.results, strict=True):
                error = torch.dist(actual.detach(), to_tensor(np.array(expected)))
                norm = math.sqrt(np.vdot(expected, expected).real)
                assert error < MAX_RELATIVE_ERROR * norm, name
        if self.gradient:
            cotangents = list(map(to_tensor, self.cotangents))
            self.calls[name] = lambda: torch.autograd.grad(compute_results(), leaves, cotangents)
        else:
            self.calls[name] = functools.partial(function, *args)
