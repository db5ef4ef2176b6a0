"""Batch normalisation on the CPU: one pass for the sums and one for the result, in each direction.

A pass reads the examples (n, features) as one flat array, a *period* at a time. A period is a
whole number of examples and, unless there are many features, a whole number of SIMD vectors. The
*factors* are a table (5, period) of per-feature coefficients, repeated to fill a period.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from orthoharm import backend
from orthoharm.backend import Array, simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.mpi import is_distributed
from orthoharm.backend.parallel.pool import run_parts, run_rows
from orthoharm.backend.simd.vector_loops import vectorize_loop
from orthoharm.layers._basic.running_mean import average_over_ranks, combine_rank_moments

_PERIODS_PER_PARTIAL_SUM = 64  # summed in the input's precision, then added to a float64 total
_MIN_BYTES_PER_PART = 2**16
_MAX_PARTS = 16
_MEAN_SAMPLE_ROWS = 61  # examples from which the mean is first estimated
_MIN_PERIOD_VECTORS = 8  # shorter periods are repeated up to this length
_MAX_ALIGNED_VECTORS = 16  # a longer example is a period by itself, with a masked last vector

# Rows of the factors. With d = x - MEAN, the result is SCALE * d + BIAS, and the gradient of x is
# SCALE * cotangent + SLOPE * d + OFFSET.
_FACTOR_COUNT = 5
_MEAN, _SCALE, _BIAS, _SLOPE, _OFFSET = range(_FACTOR_COUNT)

# Modes: what follows the normalisation. _MOMENTS instead makes the summing pass sum x - MEAN.
_MOMENTS, _LINEAR, _RELU, _SKIP_RELU = range(4)

_Vector: TypeAlias = Any
_Settings: TypeAlias = tuple[np.ndarray, np.ndarray, float, int]
"""The gain, the bias, eps and the period."""
_FactorInputs: TypeAlias = tuple[np.ndarray, np.ndarray, _Settings]
"""The arguments of `_build_factors`."""


@jit_kernel
def _build_factors(moments: np.ndarray, grad_means: np.ndarray, settings: _Settings) -> np.ndarray:
    """Build the factors. `grad_means` holds the means of the cotangent and of it times x - mean."""
    gain, bias, eps, period = settings
    feature_count = moments.shape[1]
    size = _FACTOR_COUNT * period
    workspace = simd.allocate_lane_array(-(-size // simd.get_lane_count(moments)), gain).ravel()
    factors: np.ndarray = workspace[:size].reshape(_FACTOR_COUNT, -1)
    for feature in range(feature_count):
        inverse_std = 1 / math.sqrt(moments[1, feature] + eps)
        scale = gain[feature] * inverse_std
        slope = -grad_means[1, feature] * scale * inverse_std**2
        offset = -grad_means[0, feature] * scale
        for column in range(feature, period, feature_count):
            factors[_MEAN, column] = moments[0, feature]
            factors[_SCALE, column] = scale
            factors[_BIAS, column] = bias[feature]
            factors[_SLOPE, column] = slope
            factors[_OFFSET, column] = offset
    return factors


@jit_inline
def _load_factor(factors: np.ndarray, row: int, column: int, count: int) -> _Vector:
    return simd.load_masked(factors, row * factors.shape[1] + column, count)


@jit_inline
def _apply_affine(
    centered: _Vector, factors: np.ndarray, slope_row: int, column: int, count: int
) -> _Vector:
    """Return `centered` times row `slope_row` of `factors`, plus the next row."""
    offset = _load_factor(factors, slope_row + 1, column, count)
    return _load_factor(factors, slope_row, column, count) * centered + offset


@jit_inline
def _apply_relu_mask(y: _Vector, g: _Vector) -> _Vector:
    """Return ``(y > 0) * g``."""
    zero = simd.full(y, 0.0)
    return simd.where_less(zero, y, simd.full(y, 1.0), zero) * g


@vectorize_loop
def _accumulate_period(
    index: int,
    count: int,
    column: int,
    x: np.ndarray,
    factors: np.ndarray,
    mode: int,
    g: np.ndarray,
    y: np.ndarray,
    outputs: tuple[np.ndarray, np.ndarray],
) -> int:
    """Add a term to the first half of the sums, and the term times x - mean to the second."""
    sums, masked_g = outputs
    second = factors.shape[1] + column
    centered = simd.load_masked(x, index, count) - _load_factor(factors, _MEAN, column, count)
    term = centered if mode == _MOMENTS else simd.load_masked(g, index, count)
    if mode == _RELU:  # recomputing y is faster than loading it
        term = _apply_relu_mask(_apply_affine(centered, factors, _SCALE, column, count), term)
    elif mode == _SKIP_RELU:
        term = _apply_relu_mask(simd.load_masked(y, index, count), term)
        simd.store_masked(masked_g, index, count, term)
    simd.store_masked(sums, column, count, simd.load_masked(sums, column, count) + term)
    simd.store_masked(sums, second, count, simd.load_masked(sums, second, count) + term * centered)
    return column + count


@jit_kernel
def _sum_terms(
    part: int,
    thread: int,
    x: np.ndarray,
    factor_inputs: _FactorInputs,
    mode: int,
    g: np.ndarray,
    y: np.ndarray,
    masked_g: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the two sums (2, features) over one part of the examples to ``out[part]``."""
    factors = _build_factors(*factor_inputs)
    period = factors.shape[1]
    feature_count = x.shape[1]
    period_count = -(-x.size // period)
    totals = np.zeros(2 * period)
    sums = simd.allocate_lane_array(-(-2 * period // simd.get_lane_count(x)), x).ravel()
    stop = period_count * (part + 1) // len(out)
    for first in range(period_count * part // len(out), stop, _PERIODS_PER_PARTIAL_SUM):
        sums[:] = 0
        for row in range(first, min(first + _PERIODS_PER_PARTIAL_SUM, stop)):
            end = min((row + 1) * period, x.size)
            _accumulate_period(row * period, end, 0, (x, factors, mode, g, y, (sums, masked_g)))
        for i in range(2 * period):
            totals[i] += sums[i]
    out[part] = 0
    for i in range(2 * period // feature_count):
        for feature in range(feature_count):
            out[part, i * feature_count // period, feature] += totals[i * feature_count + feature]


@vectorize_loop
def _normalize_period(
    index: int,
    count: int,
    column: int,
    x: np.ndarray,
    factors: np.ndarray,
    mode: int,
    skip: np.ndarray,
    out: np.ndarray,
) -> int:
    centered = simd.load_masked(x, index, count) - _load_factor(factors, _MEAN, column, count)
    value = _apply_affine(centered, factors, _SCALE, column, count)
    zero = simd.zero(x)
    value = value + simd.load_masked(skip, index, count) if len(skip) else value
    value = value if mode == _LINEAR else simd.where_less(value, zero, zero, value)
    simd.store_masked(out, index, count, value)
    return column + count


@jit_kernel
def _write_output(
    start: int,
    stop: int,
    x: np.ndarray,
    factor_inputs: _FactorInputs,
    mode: int,
    skip: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write periods `start` to `stop` of the result. `skip` is empty if there is none."""
    factors = _build_factors(*factor_inputs)
    period = factors.shape[1]
    for index in range(start * period, stop * period, period):
        _normalize_period(index, min(index + period, x.size), 0, (x, factors, mode, skip, out))


@vectorize_loop
def _pull_back_period(
    index: int,
    count: int,
    column: int,
    x: np.ndarray,
    factors: np.ndarray,
    mode: int,
    g: np.ndarray,
    out: np.ndarray,
) -> int:
    centered = simd.load_masked(x, index, count) - _load_factor(factors, _MEAN, column, count)
    term = simd.load_masked(g, index, count)
    if mode == _RELU:
        term = _apply_relu_mask(_apply_affine(centered, factors, _SCALE, column, count), term)
    moment_term = _apply_affine(centered, factors, _SLOPE, column, count)
    value = _load_factor(factors, _SCALE, column, count) * term + moment_term
    simd.store_masked(out, index, count, value)
    return column + count


@jit_kernel
def _write_input_gradient(
    start: int,
    stop: int,
    x: np.ndarray,
    factor_inputs: _FactorInputs,
    mode: int,
    g: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write periods `start` to `stop` of the gradient of `x`."""
    factors = _build_factors(*factor_inputs)
    period = factors.shape[1]
    for index in range(start * period, stop * period, period):
        _pull_back_period(index, min(index + period, x.size), 0, (x, factors, mode, g, out))


@jit_kernel
def _estimate_moments(x: np.ndarray, moments: np.ndarray) -> None:
    """Estimate the mean from a subsample. Centering on it avoids cancellation in the variance."""
    moments[:] = 0
    step = len(x) // _MEAN_SAMPLE_ROWS + 1
    for row in range(0, len(x), step):
        for feature in range(x.shape[1]):
            moments[0, feature] += x[row, feature]
    sample_count = -(-len(x) // step)
    for feature in range(x.shape[1]):
        moments[0, feature] = moments[0, feature] / sample_count
        moments[1, feature] = 1


@jit_kernel
def _refine_moments(moments: np.ndarray, means: np.ndarray) -> None:
    """Correct estimated `moments`, given the `means` of the deviations and of their squares."""
    for feature in range(moments.shape[1]):
        variance = means[1, feature] - means[0, feature] ** 2
        moments[0, feature] = moments[0, feature] + means[0, feature]
        moments[1, feature] = 0 if variance < 0 else variance


class _Launcher:
    """Runs the kernels over the examples `x` (..., features), for one `gain` and `bias`."""

    def __init__(self, x: np.ndarray, gain: np.ndarray, bias: np.ndarray, eps: float) -> None:
        feature_count = len(gain)
        lanes = simd.count_lanes(x.dtype)
        is_long = feature_count > _MAX_ALIGNED_VECTORS * lanes
        period = feature_count if is_long else math.lcm(feature_count, lanes)
        self.period = period * max(1, _MIN_PERIOD_VECTORS * lanes // period)
        self.settings = as_kernel_input(gain), as_kernel_input(bias), eps, self.period
        self.x = as_kernel_input(x).reshape(-1, feature_count)
        self.zero_means = np.zeros((2, feature_count))

    def as_rows(self, array: np.ndarray | None) -> np.ndarray:
        """Return `array` in the shape of the examples, or an empty array for None."""
        return self.x[:0] if array is None else as_kernel_input(array).reshape(self.x.shape)

    def compute_means(
        self, moments: np.ndarray, mode: int, g: np.ndarray, y: np.ndarray, masked_g: np.ndarray
    ) -> np.ndarray:
        """Return the means (2, features) of the two terms that `_accumulate_period` sums."""
        even_part_count = self.x.nbytes // _MIN_BYTES_PER_PART // 2 * 2
        part_count = min(max(1, even_part_count), _MAX_PARTS)
        factor_inputs = as_kernel_input(moments), self.zero_means, self.settings
        sums = np.empty((part_count, *self.zero_means.shape))
        run_parts(_sum_terms, part_count, self.x, factor_inputs, mode, g, y, masked_g, sums)
        return np.add.reduce(sums) / len(self.x)

    def compute_moments(self) -> np.ndarray:
        """Return the mean and the variance, with shape (2, features)."""
        moments = np.empty(self.zero_means.shape, self.x.dtype)
        _estimate_moments(self.x, moments)
        # In this mode the last three arguments are unused, and only have to have the right types.
        _refine_moments(moments, self.compute_means(moments, _MOMENTS, self.x, self.x, moments))
        return moments

    def run_elementwise(
        self,
        kernel: Callable[..., None],
        moments: np.ndarray,
        grad_means: Array,
        mode: int,
        operand: np.ndarray | None,
    ) -> np.ndarray:
        """Return the output of `kernel`, whose `operand` is the skip input or the cotangent."""
        out = backend.empty(self.x.shape, self.x.dtype)
        factor_inputs = as_kernel_input(moments), grad_means, self.settings
        period_count = -(-out.size // self.period)
        cost = self.period * out.itemsize // 4  # float32 elements per period
        operand = self.as_rows(operand)
        run_rows(kernel, period_count, cost, self.x, factor_inputs, mode, operand, out)
        return out


def _select_mode(rectify: bool, skip: np.ndarray | None) -> int:
    if not rectify:
        return _LINEAR
    return _RELU if skip is None else _SKIP_RELU


def compute_forward(
    x: np.ndarray,
    gain: np.ndarray,
    bias: np.ndarray,
    skip: np.ndarray | None,
    fixed_moments: np.ndarray | None,
    eps: float,
    rectify: bool,
    batch_fraction: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result and the moments that it used: `fixed_moments`, or else the batch's."""
    launcher = _Launcher(x, gain, bias, eps)
    moments = launcher.compute_moments() if fixed_moments is None else fixed_moments
    if fixed_moments is None and is_distributed():
        mean, variance = moments.astype(float)
        moments = np.array(combine_rank_moments(mean, variance, batch_fraction), x.dtype)
    mode = _select_mode(rectify, skip)
    y = launcher.run_elementwise(_write_output, moments, launcher.zero_means, mode, skip)
    return y.reshape(x.shape), moments


def compute_backward(
    g: np.ndarray,
    y: np.ndarray,
    moments: np.ndarray,
    x: np.ndarray,
    gain: np.ndarray,
    bias: np.ndarray,
    skip: np.ndarray | None,
    has_fixed_moments: bool,
    eps: float,
    rectify: bool,
    batch_fraction: float,
) -> tuple[np.ndarray, ...]:
    """Return the gradients of `x`, `gain`, `bias` and `skip`, for the cotangent `g` of `y`."""
    launcher = _Launcher(x, gain, bias, eps)
    mode = _select_mode(rectify, skip)
    masked_g = backend.empty(launcher.x.shape if mode == _SKIP_RELU else (0, 0), x.dtype)
    means = launcher.compute_means(
        moments, mode, launcher.as_rows(g), launcher.as_rows(y), masked_g
    )
    if mode == _SKIP_RELU:
        g = masked_g.reshape(g.shape)
    grad_means = (
        launcher.zero_means if has_fixed_moments else average_over_ranks(means, batch_fraction)
    )
    grad_x = launcher.run_elementwise(_write_input_gradient, moments, grad_means, mode, g)
    sums = (means * (x.size // len(gain))).astype(x.dtype)
    return grad_x.reshape(x.shape), sums[1] / np.sqrt(moments[1] + eps), sums[0], g
