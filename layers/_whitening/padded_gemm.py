"""Products of stacks of matrices (sets, rows, columns) that are zero-padded to whole SIMD vectors.

In a chain of small products, BLAS copies both factors each time, and its threads compete with those
of the pool. These kernels copy nothing, and compute only one triangle of a symmetric result.
"""

from typing import TypeAlias

import numpy as np
from numba.extending import register_jitable

from orthoharm.backend import Array, simd
from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.backend.memory import allocate_aligned
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.simd import gemm

Stack: TypeAlias = np.ndarray

FULL, SYMMETRIC, GRAM = range(3)
"""The forms of a product: any ``a @ b``, a symmetric ``a @ b``, and a symmetric ``a.T @ b``."""
_CRITICAL_STRIDE_BYTES = 2048  # rows a multiple of this apart evict each other from the cache
_MIN_WIDE_STRIP_ROW_VECTORS = 16  # shorter rows get narrow strips, which fit a triangle closely


def get_padded_size(size: int, dtype: np.dtype) -> int:
    """Return the length of an axis of `size` elements, including its padding."""
    lanes = simd.count_lanes(dtype)
    size += -size % lanes
    return size if size * dtype.itemsize % _CRITICAL_STRIDE_BYTES else size + lanes


def allocate_stacks(count: int, a: np.ndarray, divisor: Array | float = 1) -> np.ndarray:
    """Allocate `count` padded stacks like `a`, and initialise the first to ``a / divisor``."""
    set_count, row_count, column_count = a.shape
    padded_shape = get_padded_size(row_count, a.dtype), get_padded_size(column_count, a.dtype)
    out = allocate_aligned((count, set_count, *padded_shape), a.dtype)
    if out.shape[1:] != a.shape:
        out[0] = 0
    np.divide(a, divisor, out=out[0, :, :row_count, :column_count])
    return out


@jit_inline
def _plan_strips(out: Stack) -> tuple[int, int]:
    """Return the number of column strips in all matrices of `out`, and their width."""
    lanes = simd.REGISTER_BYTES // out.itemsize
    is_small = out.shape[2] < _MIN_WIDE_STRIP_ROW_VECTORS * lanes
    strip_width = lanes * (2 if is_small else gemm.MAX_TILE_VECTORS)
    return len(out) * -(-out.shape[2] // strip_width), strip_width


@jit_kernel
def _multiply_strips(
    start: int, stop: int, out: Stack, a: Stack, b: Stack, weight: float, addend: Stack, form: int
) -> None:
    lanes = simd.get_lane_count(out)
    set_count, height, width = out.shape
    row_stride, term_stride = (1, a.shape[2]) if form == GRAM else (a.shape[2], 1)
    rows = gemm.make_stride_table(height, row_stride)
    terms = gemm.make_stride_table(b.shape[1], term_stride)
    strip_width = _plan_strips(out)[1]
    for index in range(start, stop):
        n = index % set_count
        left = index // set_count * strip_width
        count = min(strip_width, width - left)
        top = 0 if form == FULL else left  # a symmetric product starts at the diagonal
        for i in range(n * height + top, (n + 1) * height if weight else 0):
            for vector in range((i * width + left) // lanes, (i * width + left + count) // lanes):
                simd.store(out, vector, weight * simd.load(addend, vector))
        strip = b[n].ravel()[left:], width
        target = out[n].ravel()[left:]
        initial = target if weight else target[:0], width
        gemm.multiply(a[n].ravel(), rows[top:], terms, strip, (target, width), count, initial, None)
        for i in range(left + count, 0 if form == FULL else height, lanes):  # mirror the strip
            for j in range(left, left + count, lanes):
                simd.transpose(out[n], i, j, out[n], j, i)


def multiply_add(
    out: Stack, a: Stack, b: Stack, weight: float, addend: Stack, form: int = FULL
) -> None:
    """Write ``a @ b + weight * addend`` to `out`, which must be neither `a` nor `b`."""
    strip_count, strip_width = _plan_strips(out)
    strip_cost = strip_width * out.shape[1] * b.shape[1] // 32
    run_rows(_multiply_strips, strip_count, strip_cost, out, a, b, weight, addend, form)


@register_jitable  # type: ignore[untyped-decorator]
def multiply_in_kernel(out: Stack, a: Stack, b: Stack, weight: float, form: int) -> None:
    """Write ``a @ b + weight * out`` to `out`, on the calling thread."""
    # Without the casts, Numba would compile another version for each constant.
    _multiply_strips(np.int64(0), _plan_strips(out)[0], out, a, b, weight, out, np.int64(form))


@jit_kernel
def _add_transposed_bands(start: int, stop: int, out: Stack, a: Stack, weight: float) -> None:
    """Fill bands `start` to `stop` of `out`. A band has as many rows as a vector has lanes."""
    lanes = simd.get_lane_count(out)
    size = out.shape[2]
    for band in range(start, stop):
        n, i = divmod(band * lanes, size)
        for j in range(0, size, lanes):
            simd.transpose(a[n], j, i, out[n], i, j)
        for vector in range(band * size, (band + 1) * size):
            simd.store(out, vector, simd.load(a, vector) + weight * simd.load(out, vector))


def add_transpose(out: Stack, a: Stack, weight: float) -> None:
    """Write ``a + weight * a.T`` to `out`, which must not be `a`."""
    size = a.shape[2]
    lanes = simd.count_lanes(a.dtype)
    run_rows(_add_transposed_bands, len(a) * size // lanes, lanes * size, out, a, weight)
