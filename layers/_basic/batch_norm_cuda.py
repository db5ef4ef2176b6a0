"""Batch normalisation on a GPU: partial sums, their totals and the result, in each direction.

Arrays are (rows, features), and neighbouring threads read neighbouring elements. Sums are in
float64 and in a fixed order, so results are the same in every run.
"""

import math
from typing import Any

import numpy as np

from orthoharm.backend import Array, cuda
from orthoharm.backend.cuda import BLOCK_SIZE, share, thread
from orthoharm.backend.tables import cache_table, make_readonly

_TILE_FEATURES = 32  # one warp reads this many adjacent features
_MAX_SUMMING_BLOCKS = 2048  # enough to fill the largest GPUs
_MIN_ROWS_PER_THREAD = 8
_ELEMENTS_PER_THREAD = 4


def _sum_over_threads(first: float, second: float, period: int, workspace: Array) -> Any:
    """Two sums over the block's threads that are `period` apart, for its first `period` threads."""
    index = thread.threadIdx.x
    workspace[0, index] = first
    workspace[1, index] = second
    thread.syncthreads()
    if index < period:
        for other in range(index + period, thread.blockDim.x, period):
            first += workspace[0, other]
            second += workspace[1, other]
    thread.syncthreads()
    return first, second


def _mask_cotangent(cotangent: Array, rectified: Array, row: Any, feature: Any) -> Any:
    """The cotangent before the ReLU whose result is `rectified`, which is empty without one."""
    if len(rectified):
        return cotangent[row, feature] * cotangent.dtype.type(rectified[row, feature] > 0)
    return cotangent[row, feature]


def sum_parts(x: Array, origin: Array, cotangent: Array, rectified: Array, out: Array) -> None:
    """Partial sums (2, features, parts) of a term, and of its product with ``x - origin[0]``.

    The term is the masked `cotangent` or, if that is empty, ``x - origin[0]`` itself.
    """
    workspace = thread.shared.array((2, BLOCK_SIZE), out.dtype)
    feature_count = x.shape[1]
    width = min(feature_count, _TILE_FEATURES, thread.blockDim.x)
    rows_per_pass = thread.blockDim.x // width
    row_offset, column = divmod(thread.threadIdx.x, width)
    tile_count = (feature_count + width - 1) // width
    for block in range(thread.blockIdx.x, tile_count * out.shape[2], thread.gridDim.x):
        part, tile = divmod(block, tile_count)
        feature = np.uint64(tile * width + column)
        is_active = tile * width + column < feature_count and row_offset < rows_per_pass
        first = second = 0.0
        if is_active:
            shift = np.float64(origin[0, feature])
            start = part * rows_per_pass + row_offset
            for signed_row in range(start, len(x), out.shape[2] * rows_per_pass):
                row = np.uint64(signed_row)
                term = deviation = x[row, feature] - shift
                if len(cotangent):
                    term = np.float64(_mask_cotangent(cotangent, rectified, row, feature))
                first += term
                second += term * deviation
        first, second = _sum_over_threads(first, second, width, workspace)
        if is_active and row_offset == 0:
            out[0, feature, part] = first
            out[1, feature, part] = second


def _add_parts(parts: Array, feature: int, workspace: Array) -> Any:
    """The two totals of `feature`, for the block's first thread."""
    first = second = 0.0
    for part in range(thread.threadIdx.x, parts.shape[2], thread.blockDim.x):
        first += parts[0, feature, part]
        second += parts[1, feature, part]
    return _sum_over_threads(first, second, 1, workspace)


def finish_moments(parts: Array, x: Array, out: Array) -> None:
    """The mean and variance (2, features), from partial sums about the first row of `x`."""
    workspace = thread.shared.array((2, BLOCK_SIZE), parts.dtype)
    for feature in range(thread.blockIdx.x, out.shape[1], thread.gridDim.x):
        first, second = _add_parts(parts, feature, workspace)
        if thread.threadIdx.x == 0:
            variance = second / len(x) - (first / len(x)) ** 2
            out[0, feature] = x[0, feature] + first / len(x)
            out[1, feature] = 0 if variance < 0 else variance


def finish_gradients(parts: Array, moments: Array, eps: Array, out: Array) -> None:
    """The gradients (2, features) of the bias and of the gain."""
    workspace = thread.shared.array((2, BLOCK_SIZE), parts.dtype)
    for feature in range(thread.blockIdx.x, out.shape[1], thread.gridDim.x):
        first, second = _add_parts(parts, feature, workspace)
        if thread.threadIdx.x == 0:
            out[0, feature] = first
            out[1, feature] = second / math.sqrt(moments[1, feature] + eps[0])


def _count_row_groups(x: Array) -> int:
    """A thread takes one feature of every row in a group, which are this many rows apart."""
    return (len(x) + _ELEMENTS_PER_THREAD - 1) // _ELEMENTS_PER_THREAD


def normalize_rows(
    x: Array,
    moments: Array,
    gain: Array,
    bias: Array,
    eps: Array,
    skip: Array,
    rectify: bool,
    out: Array,
) -> None:
    """The standardised `x` with its gain and bias, plus `skip` unless that is empty."""
    group_count = _count_row_groups(x)
    for item in share(0, group_count * x.shape[1]):
        group, feature = divmod(np.uint64(item), np.uint64(x.shape[1]))
        mean = moments[0, feature]
        offset = bias[feature]
        scale = gain[feature] / math.sqrt(moments[1, feature] + eps[0])
        for step in range(_ELEMENTS_PER_THREAD):
            row = group + np.uint64(step * group_count)
            if row < np.uint64(len(x)):
                value = (x[row, feature] - mean) * scale + offset
                if len(skip):
                    value += skip[row, feature]
                out[row, feature] = x.dtype.type(0) if rectify and value < 0 else value


def pull_back(
    x: Array,
    moments: Array,
    gain: Array,
    eps: Array,
    gradients: Array,
    cotangent: Array,
    rectified: Array,
    skip_gradient: Array,
    out: Array,
) -> None:
    """The gradients of `x` and of the skip input. Constant moments have empty `gradients`."""
    group_count = _count_row_groups(x)
    for item in share(0, group_count * x.shape[1]):
        group, feature = divmod(np.uint64(item), np.uint64(x.shape[1]))
        mean = moments[0, feature]
        deviation = math.sqrt(moments[1, feature] + eps[0])
        scale = gain[feature] / deviation
        offset = slope = x.dtype.type(0)
        if len(gradients):
            offset = gradients[0, feature] / x.dtype.type(len(x))
            slope = gradients[1, feature] / (x.dtype.type(len(x)) * deviation)
        for step in range(_ELEMENTS_PER_THREAD):
            row = group + np.uint64(step * group_count)
            if row < np.uint64(len(x)):
                term = _mask_cotangent(cotangent, rectified, row, feature)
                if len(skip_gradient):
                    skip_gradient[row, feature] = term
                if len(gradients):
                    term -= offset + slope * (x[row, feature] - mean)
                out[row, feature] = scale * term


@cache_table
def _make_eps_table(eps: float, dtype: np.dtype) -> np.ndarray:
    """A float argument would bring float64 into a float32 kernel."""
    return make_readonly([eps], dtype)


def _as_rows(y: Array | None, rows: Array) -> Array:
    """`y` in the shape of `rows`, or no rows for None."""
    return rows[:0] if y is None else y.reshape(rows.shape)


def _compute_parts(x: Array, origin: Array, cotangent: Array, rectified: Array) -> Array:
    row_count, feature_count = x.shape
    width = min(feature_count, _TILE_FEATURES)
    tile_count = -(-feature_count // width)
    rows_per_part = BLOCK_SIZE // width * _MIN_ROWS_PER_THREAD
    part_count = max(1, min(row_count // rows_per_part, _MAX_SUMMING_BLOCKS // tile_count))
    parts: np.ndarray = np.empty((2, feature_count, part_count), np.float64, like=x)
    thread_count = BLOCK_SIZE * tile_count * part_count
    cuda.launch(sum_parts, thread_count, x, origin, cotangent, rectified, parts)
    return parts


def compute_forward(
    x: Array,
    gain: Array,
    bias: Array,
    skip: Array | None,
    fixed_moments: Array | None,
    eps: float,
    rectify: bool,
) -> tuple[Array, Array]:
    """Return the result and the moments that it used: `fixed_moments`, or else the batch's."""
    rows = x.reshape(-1, len(gain))
    moments = fixed_moments
    if moments is None:
        moments = np.empty((2, len(gain)), x.dtype, like=x)
        parts = _compute_parts(rows, rows, rows[:0], rows[:0])
        cuda.launch(finish_moments, BLOCK_SIZE * len(gain), parts, rows, moments)
    out = np.empty(rows.shape, x.dtype, like=x)
    inputs = rows, moments, gain, bias, _make_eps_table(eps, x.dtype), _as_rows(skip, rows), rectify
    cuda.launch(normalize_rows, _count_row_groups(rows) * len(gain), *inputs, out)
    return out.reshape(x.shape), moments


def compute_backward(
    cotangent: Array,
    y: Array,
    moments: Array,
    x: Array,
    gain: Array,
    bias: Array,
    skip: Array | None,
    has_fixed_moments: bool,
    eps: float,
    rectify: bool,
) -> tuple[Array | None, ...]:
    """The gradients of `x`, `gain`, `bias` and `skip`."""
    rows = x.reshape(-1, len(gain))
    terms = _as_rows(cotangent, rows), _as_rows(y if rectify else None, rows)
    gradients = np.empty((2, len(gain)), x.dtype, like=x)
    parts = _compute_parts(rows, moments, *terms)
    eps_table = _make_eps_table(eps, x.dtype)
    cuda.launch(finish_gradients, BLOCK_SIZE * len(gain), parts, moments, eps_table, gradients)
    x_gradient = np.empty(x.shape, x.dtype, like=x)
    skip_gradient = None if skip is None else np.empty(x.shape, x.dtype, like=x)
    moment_terms = gradients[:0] if has_fixed_moments else gradients
    inputs = rows, moments, gain, eps_table, moment_terms, *terms
    outputs = _as_rows(skip_gradient, rows), _as_rows(x_gradient, rows)
    cuda.launch(pull_back, _count_row_groups(rows) * len(gain), *inputs, *outputs)
    return x_gradient, gradients[1], gradients[0], cotangent if skip is None else skip_gradient
