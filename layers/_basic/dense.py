"""The dense (fully connected) layer."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array, Seed
from orthoharm.backend.arrays import as_real
from orthoharm.backend.copies import copy_array
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.backend.validation import check_count, check_precision
from orthoharm.layers._base import (
    Layer,
    cast_parameter_like,
    check_features,
    check_shape,
    draw_random_weights,
)
from orthoharm.layers._conv import implicit_gemm
from orthoharm.layers._conv.stencils import Stencils, build_stencils
from orthoharm.layers._conv.window import make_window

# BLAS computes smaller products on one thread and without copies, so the kernels gain nothing.
_MIN_KERNEL_MULTIPLICATIONS = 2**17
# With more input features, a packed strip of the weights does not fit in the cache.
_MAX_KERNEL_FEATURES = 4096
_UNIT_WINDOW = make_window((1, 1), 1)


def _get_dense_stencils(feature_count: int) -> Stencils:
    """Return the index tables of a 1x1 convolution, which is equivalent to a dense layer."""
    return build_stencils(_UNIT_WINDOW, False, feature_count, feature_count)


def _should_use_kernels(a: Array, b: Array, column_count: int) -> bool:
    """Return whether the GEMM kernels should multiply `a` and `b` into `column_count` columns."""
    return (
        type(a) is type(b) is np.ndarray
        and column_count > 1
        and a.size * column_count > _MIN_KERNEL_MULTIPLICATIONS
    )


def _compute_affine(
    x: Array, weight: Array, bias: Array | None = None, *, transpose: bool = False
) -> Array:
    """Return ``x @ weight + bias``, or ``x @ weight.T + bias`` with `transpose`."""
    column_count = weight.shape[0 if transpose else 1]
    is_supported = len(x) > 1 and x.shape[1] <= _MAX_KERNEL_FEATURES
    if is_supported and _should_use_kernels(x, weight, column_count):
        return implicit_gemm.multiply_patches(
            cast("np.ndarray", x),
            _get_dense_stencils(x.shape[1]),
            weight[None],
            implicit_gemm.TRANSPOSED if transpose else implicit_gemm.PLAIN,
            column_count,
            1,
            cast("np.ndarray | None", bias),
        )
    y = matmul(x, weight.T if transpose else weight)
    return y if bias is None else y + bias


def _compute_weight_gradient(g: Array, y: Array, x: Array, *_: Array) -> Array:
    if _should_use_kernels(x, g, g.shape[1]):
        tables = _get_dense_stencils(x.shape[1])
        return implicit_gemm.correlate_patches(
            cast("np.ndarray", x), tables, cast("np.ndarray", g), x.shape[1]
        )
    return matmul(x.T, g)


_apply_affine = autodiff.primitive(_compute_affine).define_adjoints(
    lambda g, y, x, weight, _: _compute_affine(g, weight, transpose=True),
    _compute_weight_gradient,
    lambda g, *_: g.sum(axis=0),
)


@dataclasses.dataclass(frozen=True, eq=False)
class FrozenDense:
    """The function ``(x - centre) @ weight + bias``, with the weights packed once for all calls.

    `Dense.frozen` creates it. It takes NumPy arrays ``(n, in_features)``, and has no derivative.
    """

    weight: np.ndarray
    bias: np.ndarray | None
    centre: np.ndarray | None = None

    @functools.cached_property
    def _packed_weight(self) -> np.ndarray:
        return implicit_gemm.pack_weights(self.weight)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        in_features, out_features = self.weight.shape
        dtype = self.weight.dtype
        if type(x) is not np.ndarray or x.shape[1:] != (in_features,) or x.dtype != dtype:
            raise TypeError(f"a frozen layer needs a NumPy array (n, {in_features}) of {dtype}")
        x = x if self.centre is None else x - self.centre
        if len(x) < 2 or not self.weight.size:  # BLAS needs no packing for one row
            return cast("np.ndarray", _compute_affine(x, self.weight, self.bias))
        tables = _get_dense_stencils(in_features)
        return implicit_gemm.multiply_patches(
            x, tables, self._packed_weight, implicit_gemm.PACKED, out_features, 1, self.bias
        )


class Dense(Layer):
    """Compute ``x @ weight + bias``, from ``(..., in_features)`` to ``(..., out_features)``.

    Parameters
    ----------
    in_features, out_features : int
        The length of the last axis of the input and of the output.
    bias : bool
        Whether to add a bias.
    dtype : dtype
        The precision of the parameters. The output has the precision of the input.
    rng : int or Generator, optional
        The seed of the initial weights.

    Attributes
    ----------
    weight : array, shape (in_features, out_features)
        Initially Gaussian, with variance ``1 / in_features``.
    bias : array of shape (out_features,), or None
        Initially zero.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        dtype: Any = np.float32,
        rng: Seed = None,
    ) -> None:
        in_features = check_count(in_features, "in_features")
        out_features = check_count(out_features, "out_features")
        generator = np.random.default_rng(rng)
        self.weight = draw_random_weights(generator, in_features, out_features, dtype)
        self.bias = np.zeros(out_features, dtype) if bias else None

    def _check_parameters(self) -> tuple[Array, Array | None]:
        """Return the weight as a real matrix, and the bias as None or a matching real vector."""
        weight = as_real(self.weight, "weight")
        if weight.ndim != 2:
            raise ValueError(f"weight needs shape (in_features, out_features); got {weight.shape}")
        if self.bias is None:
            return weight, None
        bias = as_real(self.bias, "bias")
        out_features = weight.shape[1]
        if bias.shape != (out_features,):
            if bias.shape in ((), (1,), (1, 1), (1, out_features)):
                bias = np.broadcast_to(bias, (1, out_features))[0]
            check_shape(bias, "bias", (out_features,))
        return weight, bias

    def __call__(self, x: Array, /, *, training: bool | None = None) -> Array:
        weight, bias = self._check_parameters()
        x = check_features(x, len(weight), self)
        weight = cast_parameter_like(weight, x)
        bias = None if bias is None else cast_parameter_like(bias, x)
        if x.ndim == 2:
            return _apply_affine(x, weight, bias)
        rows = x.reshape(math.prod(x.shape[:-1]), len(weight))  # one product, not a batch of them
        return _apply_affine(rows, weight, bias).reshape((*x.shape[:-1], weight.shape[1]))

    def frozen(self, dtype: Any) -> Callable[[np.ndarray], Array]:
        """Return the layer in evaluation mode, as a function that is faster on small host batches.

        A subclass that overrides ``__call__`` is evaluated by that method, and gains no speed.

        Parameters
        ----------
        dtype : dtype
            The dtype of the function's inputs, float32 or float64.

        Returns
        -------
        callable
            Maps a NumPy array ``(n, in_features)`` to ``(n, out_features)``, and has no derivative.
            It holds a copy of the parameters, so later changes to the layer do not affect it.
        """
        dtype = check_precision(dtype)
        if not self.has_fast_path("_build_frozen"):
            return functools.partial(copy.deepcopy(autodiff.to_host(self)), training=False)
        return self._build_frozen(dtype)

    def _build_frozen(self, dtype: np.dtype) -> FrozenDense:
        weight, bias = self._check_parameters()
        host_weight = copy_array(backend.to_host(weight).astype(dtype, copy=False))
        host_bias = None if bias is None else backend.to_host(bias).astype(dtype)
        return FrozenDense(cast("np.ndarray", host_weight), host_bias)
