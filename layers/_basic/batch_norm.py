"""Batch normalisation, optionally fused with the skip connection and ReLU that follow it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_real, is_on_host
from orthoharm.backend.jit.row_kernel import dispatch_by_device
from orthoharm.backend.mpi import is_distributed
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.backend.validation import check_count, check_precision, check_range
from orthoharm.layers._base import Layer, cast_parameter_like, check_features, check_parameter
from orthoharm.layers._basic import batch_norm_cpu, batch_norm_cuda
from orthoharm.layers._basic.activations import relu
from orthoharm.layers._basic.running_mean import (
    RunningMean,
    average_over_ranks,
    combine_rank_moments,
)
from orthoharm.layers.sublayers import call_rectified

_MIN_KERNEL_ELEMENTS = 2**10  # smaller host batches do not justify the compilation time


class _Batch(NamedTuple):
    example_count: int  # over all MPI ranks
    fraction: float  # of the examples that this rank holds


class BatchNorm(Layer):
    """Standardise each feature of ``(..., features)``, then apply a learned gain and bias.

    Training uses the batch's mean and variance, and gradients flow through them. Evaluation uses
    their running averages. A batch of one example has no variance, so it is treated as in
    evaluation.

    Parameters
    ----------
    features : int
        The length of the last axis.
    momentum : float
        The weight of a new batch in the running averages; see `RunningMean`.
    eps : float
        Added to the variance before its square root is taken.
    dtype : dtype
        The precision of the parameters. The output has the precision of the input.

    Attributes
    ----------
    gain, bias : array, shape (features,)
        Initially ones and zeros.
    moments : RunningMean
        The running mean and variance are the rows of ``moments.value[0]``. Values assigned there
        before training count as a complete average, which each batch moves by `momentum`.
    """

    def __init__(
        self, features: int, *, momentum: float = 0.1, eps: float = 1e-5, dtype: Any = np.float32
    ) -> None:
        features = check_count(features, "features")
        dtype = check_precision(dtype)
        self.gain = np.ones(features, dtype)
        self.bias = np.zeros(features, dtype)
        self.eps = check_range(eps, "eps", 0)
        self.moments = RunningMean(np.stack([np.zeros(features), np.ones(features)]), momentum)

    def __call__(self, x: Array, /, *, training: bool | None = None) -> Array:
        return self._normalize_batch(x, None, False, training)

    def rectified(
        self, x: Array, skip: Array | None = None, *, training: bool | None = None
    ) -> Array:
        """Compute ``relu(layer(x) + skip)``, in less time and memory than the three steps take.

        Parameters
        ----------
        x : array, shape (..., features)
            The input.
        skip : array, optional
            A skip connection that broadcasts against `x`.
        training : bool, optional
            Whether to run in training mode.

        Returns
        -------
        array, shape (..., features)
            The output of the ReLU.
        """
        if not self.has_fast_path("rectified"):
            return call_rectified(self, x, skip, training)
        return self._normalize_batch(x, skip, True, training)

    def _normalize_batch(
        self, x: Array, skip: Array | None, rectify: bool, training: bool | None
    ) -> Array:
        """Validate the inputs and normalise them, even if this MPI rank has no examples."""
        x = check_features(x, len(self.gain), self)
        skip = None if skip is None else as_real(skip, "skip")
        batch = self._measure_batch(x, training)
        if not batch.example_count or batch.fraction:
            return self._normalize_rows(x, skip, rectify, training, batch)
        # The other ranks block until this one joins their sums, so give it a row of weight zero.
        zero_row = np.zeros((1, x.shape[-1]), x.dtype, like=x)
        rows = np.concatenate([x.reshape(0, x.shape[-1]), zero_row])
        y = self._normalize_rows(rows, None, rectify, training, batch)[:0].reshape(x.shape)
        return y if skip is None else y + skip

    def _normalize_rows(
        self, x: Array, skip: Array | None, rectify: bool, training: bool | None, batch: _Batch
    ) -> Array:
        """Normalise `x` with the fused kernels where they apply, and with array code otherwise."""
        if is_on_host(x):  # the global count makes all ranks take the same branch
            has_kernels = batch.example_count * len(self.gain) >= _MIN_KERNEL_ELEMENTS
        else:
            has_kernels = x.size > 0 and not is_distributed()
        if not (has_kernels and batch.example_count > 1 and _can_fuse_skip(x, skip)):
            _, y = self._standardize_features(x, training, batch)
            y = y if skip is None else y + skip
            return relu(y) if rectify else y
        gain, bias = self._get_parameters(x)
        is_training = self.is_training(training)
        y, moments = _normalize_fused(
            x,
            gain,
            bias,
            skip,
            fixed_moments=None if is_training else cast_parameter_like(self.moments.value[0], x),
            eps=check_range(self.eps, "eps", 0),
            rectify=rectify,
            batch_fraction=batch.fraction,
        )
        if is_training:
            factors = get_table_like(_make_bessel_factors(batch.example_count), x, cast=False)
            self._update_moments(autodiff.stop_gradient(moments) * factors)
        return y

    def _get_parameters(self, x: Array) -> tuple[Array, Array]:
        """Return the gain and bias in the precision of `x`, after checking all parameter shapes."""
        features = x.shape[-1]
        gain = check_parameter(self.gain, "gain", (features,))
        bias = check_parameter(self.bias, "bias", (features,))
        check_parameter(self.moments.value[0], "moments.value[0]", (2, features))
        return cast_parameter_like(gain, x), cast_parameter_like(bias, x)

    def _update_moments(self, batch_moments: Array) -> None:
        """Update the running moments. The first batch replaces the defaults, not assigned ones."""
        moments, batch_count = self.moments.value
        if batch_count == 0 and (moments[0].any() or (moments[1] != 1).any()):
            momentum = self.moments.momentum
            self.moments.value = moments, math.ceil(1 / momentum) if momentum else 1
        self.moments.update(batch_moments)

    def _measure_batch(self, x: Array, training: bool | None) -> _Batch:
        """Count the examples, over all MPI ranks in training."""
        example_count = local_count = math.prod(x.shape[:-1])
        if self.is_training(training):
            example_count = cast(int, autodiff.sum_over_ranks(cast(Array, local_count)))
        return _Batch(example_count, local_count / max(example_count, 1))

    def _standardize_features(
        self,
        x: Array,
        training: bool | None,
        batch: _Batch,
        compute_inner_variance: Callable[[], Any] | None = None,
    ) -> tuple[Array, Array]:
        """Return each feature's scale and the normalised `x`, computed with array code.

        If `x` holds means over each example, `compute_inner_variance` gives the variance within it.
        """
        gain, bias = self._get_parameters(x)
        example_count, batch_fraction = batch
        min_example_count = 2 if compute_inner_variance is None else 1
        if self.is_training(training) and example_count >= min_example_count:
            mean, variance = _compute_moments(x, batch_fraction)
            inner_variance: Array | int = 0
            if compute_inner_variance is not None:
                inner_variance = average_over_ranks(compute_inner_variance(), batch_fraction)
            bessel_factor = example_count / max(example_count - 1, 1)
            self._update_moments(np.stack([mean, variance * bessel_factor + inner_variance]))
            if compute_inner_variance is not None:
                variance = variance + inner_variance
        else:
            mean, variance = cast_parameter_like(self.moments.value[0], x)
        scale = gain / np.sqrt(variance + self.eps)
        return scale, (x - mean) * scale + bias


def _can_fuse_skip(x: Array, skip: Array | None) -> bool:
    return skip is None or (skip.shape, skip.dtype, skip.device) == (x.shape, x.dtype, x.device)


@cache_table
def _make_bessel_factors(example_count: int) -> np.ndarray:
    """Return the factors (2, 1) that convert a batch's mean and variance to unbiased estimates."""
    return make_readonly([[1.0], [example_count / (example_count - 1)]])


def _compute_moments(x: Array, batch_fraction: float) -> tuple[Array, Array]:
    """Return each feature's mean and variance over all MPI ranks, computed with array code."""
    axes = tuple(range(x.ndim - 1))
    # A second pass corrects the rounding error of the first, which matters for a large offset.
    estimate = autodiff.stop_gradient(x.mean(axis=axes))
    deviations = x - estimate
    correction = deviations.mean(axis=axes)
    centered = deviations - correction
    mean = estimate + correction
    return combine_rank_moments(mean, (centered * centered).mean(axis=axes), batch_fraction)


@autodiff.primitive
def _normalize_fused(
    x: Array,
    gain: Array,
    bias: Array,
    skip: Array | None,
    *,
    fixed_moments: Array | None,
    eps: float,
    rectify: bool,
    batch_fraction: float,
) -> tuple[Array, Array]:
    """Return the result and the moments that it used: `fixed_moments`, or else the batch's."""
    on_cpu = functools.partial(batch_norm_cpu.compute_forward, batch_fraction=batch_fraction)
    arguments = x, gain, bias, skip, fixed_moments, eps, rectify
    return dispatch_by_device(on_cpu, batch_norm_cuda.compute_forward, x, *arguments)


def _compute_fused_adjoint(
    cotangents: list[Array | None],
    outputs: tuple[Array, Array],
    x: Array,
    gain: Array,
    bias: Array,
    skip: Array | None,
    *,
    fixed_moments: Array | None,
    eps: float,
    rectify: bool,
    batch_fraction: float,
) -> tuple[Array, ...]:
    """Return the gradients of `x`, `gain`, `bias` and `skip`."""
    y, moments = outputs
    g: Array = np.zeros_like(y) if cotangents[0] is None else cotangents[0]
    if not autodiff.is_traced(g, y):
        on_cpu = functools.partial(batch_norm_cpu.compute_backward, batch_fraction=batch_fraction)
        arguments = g, y, moments, x, gain, bias, skip, fixed_moments is not None, eps, rectify
        return dispatch_by_device(on_cpu, batch_norm_cuda.compute_backward, x, *arguments)

    # An outer tape records this adjoint, so it must consist of differentiable array operations.
    g = g * (y > 0) if rectify else g
    axes = tuple(range(x.ndim - 1))
    mean, variance = _compute_moments(x, batch_fraction) if fixed_moments is None else fixed_moments
    inverse_std = 1 / np.sqrt(variance + eps)
    standardized = (x - mean) * inverse_std
    projected = g
    if fixed_moments is None:
        slope = average_over_ranks((g * standardized).mean(axes), batch_fraction)
        projected = g - average_over_ranks(g.mean(axes), batch_fraction) - standardized * slope
    return projected * (gain * inverse_std), (g * standardized).sum(axes), g.sum(axes), g


_normalize_fused.define_joint_adjoint(_compute_fused_adjoint)
