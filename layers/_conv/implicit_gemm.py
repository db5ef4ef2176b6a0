"""Products of patches and a matrix on the CPU: any convolution, and dense layers as the 1x1 case.

Images are read in place, through their `Stencils`. Only the right factor is copied, one *strip* of
columns at a time. BLAS would copy both factors in every call, which is much of its work for a
batch, and its threads would then spin on the cores that the next kernel needs. The result of a row
depends neither on the other rows nor on the number of threads.

A product has the sizes (row count, depth, column count), where the depth is the contracted axis.
"""

import functools
import math

import numpy as np

from orthoharm import backend
from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.memory import allocate_aligned
from orthoharm.backend.parallel.pool import count_threads_for, run_parts, run_rows
from orthoharm.backend.simd import gemm
from orthoharm.backend.simd.vector_loops import copy_or_add_span
from orthoharm.layers._conv.stencils import (
    Stencils,
    build_stencils,
    count_below,
    get_stencil,
    sort_by_stencil,
)
from orthoharm.layers._conv.window import Window

PLAIN, TRANSPOSED, PACKED = range(3)
"""The layouts of weights: (taps, in, out), (taps, out, in), and the result of `pack_weights`."""
MIN_TASK_PRODUCTS = 2**16
"""The number of scalar-vector products that outweighs the overhead of a task."""

_TASKS_PER_THREAD = 4
_L2_CACHE_BYTES = 2**19  # of either factor that stay in the second-level cache
_MAX_UNPACKED_ROWS = 12  # of the left factor; for more, a copy of the strip repays its cost

# Row blocks of `multiply_patches`
_TILE_ROWS = 6  # of the widest register tile of `gemm`
_MIN_BLOCK_ROWS = 48  # when blocks are split to make more tasks
_UNCACHED_BLOCK_ROWS = 192  # allowed even if they exceed the cache
_MAX_CACHED_BLOCK_ROWS = 960
_BLOCK_ROWS_PER_STENCIL = 8

# Partial sums of `correlate_patches`
_SUM_BLOCK_ROWS = 256  # summed at a time
_MAX_PARTS = 16  # divided by the number of strips
_MIN_BAND_ROWS = 96
_SUM_BLOCK_ELEMENTS = 1024  # of `sum_parts`


@jit_inline
def _copy_strip(matrix: np.ndarray, top: int, left: int, width: int, strip: np.ndarray) -> None:
    """``strip[:, :width] = matrix[top : top + len(strip), left : left + width]``."""
    for k in range(len(strip)):
        copy_or_add_span(strip, k, 0, matrix, top + k, left, width, False)


@jit_inline
def _can_skip_copy(matrix: np.ndarray, width: int, row_count: int) -> bool:
    """Return whether a strip of `width` columns that `row_count` rows use is read in place."""
    return bool(width % simd.get_lane_count(matrix) == 0 and row_count <= _MAX_UNPACKED_ROWS)


@jit_inline
def _locate_strip(
    index: int, column_count: int, groups: int, strip_width: int
) -> tuple[int, int, int]:
    """Return the group of a strip, its first column within the group, and its used width."""
    strips_per_group = -(-column_count // groups // strip_width)
    group, index_in_group = divmod(index, strips_per_group)
    left = index_in_group * strip_width
    return group, left, min(strip_width, column_count // groups - left)


@jit_kernel
def _multiply_block(
    task: int,
    thread: int,
    x: np.ndarray,
    table: Stencils,
    weights: np.ndarray,
    bias: np.ndarray,
    plan: tuple[int, int, int, int, int],
    workspace: np.ndarray,
    out: np.ndarray,
) -> None:
    """Multiply one block of rows by one *panel*, which is a range of strips."""
    layout, groups, block_rows, strip_count, panel_count = plan
    strip = workspace[thread]
    strip_width = workspace.shape[2]
    column_count = out.shape[1]
    block, panel = divmod(task, panel_count)
    first = block * block_rows
    flat_weights = weights.ravel()
    matrix = weights.reshape(-1, weights.shape[2])
    pixels = sort_by_stencil(table, first, min(block_rows, len(out) - first))
    if column_count // groups % simd.get_lane_count(x):
        strip[:] = 0  # stale values in the unused lanes could be denormal, and so slow
    first_strip = strip_count * panel // panel_count
    for index in range(first_strip, strip_count * (panel + 1) // panel_count):
        group, left, width = _locate_strip(index, column_count, groups, strip_width)
        column = group * column_count // groups + left
        group_size = x.shape[1] // groups
        first_channel = group * group_size

        # The operands of ``c = a @ b``, in the forms that `gemm` documents.
        b = strip.ravel(), strip_width
        prefetch = flat_weights, column + strip_width, column_count
        if layout == PACKED:
            b = weights[index].ravel(), strip_width
            prefetch = flat_weights, (index + 1) * weights[0].size, strip_width
        elif layout == TRANSPOSED:
            for tap in range(len(weights)):
                tap_rows = strip[tap * group_size :][:group_size]
                gemm.transpose_block(weights[tap], left, first_channel, width, tap_rows)
            prefetch = flat_weights, (left + strip_width) * weights.shape[2], strip_width
        elif _can_skip_copy(matrix, width, len(pixels[0])):
            b = flat_weights[column:], column_count
        else:
            _copy_strip(matrix, 0, column, width, strip)
        a = x.ravel()[first_channel:]
        c = out.ravel()[first * column_count + column :], column_count
        for stencil in range(len(table.starts) - 1):
            rows, terms = get_stencil(table, pixels, stencil)
            gemm.multiply(a, rows, terms, b, c, width, (bias[column:], 0), prefetch)


@jit_kernel
def _correlate_block(
    task: int,
    thread: int,
    x: np.ndarray,
    table: Stencils,
    grad_y: np.ndarray,
    plan: tuple[int, int, int],
    workspace: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute one partial sum over the rows of `grad_y`, for one *band* of rows of one strip."""
    groups, strip_count, band_count = plan
    _, block_rows, strip_width = workspace.shape
    part_count, depth, column_count = out.shape
    part, task_in_part = divmod(task, strip_count * band_count)
    index, band = divmod(task_in_part, band_count)
    sums = out[part]
    group, left, width = _locate_strip(index, column_count, groups, strip_width)
    column = group * column_count // groups + left
    top = depth * band // band_count
    bottom = depth * (band + 1) // band_count
    start = len(grad_y) * part // part_count
    stop = len(grad_y) * (part + 1) // part_count

    # The operands of ``c = a @ b``, in the forms that `gemm` documents.
    a = x.ravel()[group * x.shape[1] // groups :]
    c = sums.ravel()[column:], column_count
    # With one stencil that has every tap, the first product overwrites all rows of the band.
    accumulate = len(table.starts) > 2 or len(table.terms) != depth
    for k in range(top, bottom if accumulate else top):
        copy_or_add_span(sums, k, column, sums, -1, 0, width, False)  # row -1 reads as zeros
    if width % simd.get_lane_count(x):
        workspace[thread] = 0
    for first in range(start, stop, block_rows):
        pixels = sort_by_stencil(table, first, min(block_rows, stop - first))
        b = workspace[thread].ravel(), strip_width
        prefetch = grad_y, (first + block_rows) * column_count + column, column_count
        if _can_skip_copy(grad_y, width, bottom - top):
            b = grad_y.ravel()[first * column_count + column :], column_count
        else:
            _copy_strip(grad_y, first, column, width, workspace[thread, : len(pixels[0])])
        for stencil in range(len(table.starts) - 1):
            rows, terms = get_stencil(table, pixels, stencil)
            band_terms = terms[count_below(terms, top) : count_below(terms, bottom)]
            if len(rows):
                addend = c if accumulate else (c[0][:0], 0)
                gemm.multiply(a, band_terms, rows, b, c, width, addend, prefetch)
        accumulate = True


def _plan_strips(depth: int, column_count: int, groups: int, dtype: np.dtype) -> tuple[int, int]:
    """Return the width and the number of the strips of a right factor."""
    lanes = simd.count_lanes(dtype)
    group_columns = column_count // groups
    fits_cache = depth * gemm.MAX_TILE_VECTORS * simd.REGISTER_BYTES <= 1.2 * _L2_CACHE_BYTES
    strip_width = lanes * min(
        gemm.MAX_TILE_VECTORS if fits_cache else 2, -(-group_columns // lanes)
    )
    return strip_width, groups * -(-group_columns // strip_width)


@jit_kernel
def _pack_strips(start: int, stop: int, matrix: np.ndarray, strips: np.ndarray) -> None:
    for index in range(start, stop):
        _, left, width = _locate_strip(index, matrix.shape[1], 1, strips.shape[2])
        _copy_strip(matrix, 0, left, width, strips[index])


def pack_weights(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` in the layout `PACKED`, which products read without a copy."""
    depth, column_count = matrix.shape
    strip_width, strip_count = _plan_strips(depth, column_count, 1, matrix.dtype)
    strips = allocate_aligned((strip_count, depth, strip_width), matrix.dtype)
    strips[-1] = 0
    run_rows(_pack_strips, strip_count, depth * strip_width, as_kernel_input(matrix), strips)
    return strips


@functools.lru_cache(maxsize=1024)
def _plan_product(
    sizes: tuple[int, int, int],
    groups: int,
    stencil_count: int,
    input_bytes: int,
    dtype: np.dtype,
    thread_count: int,
) -> tuple[int, int, int, int]:
    """Return the strip width, the strip count, the rows per block and the panel count."""
    row_count, depth, column_count = sizes
    strip_width, strip_count = _plan_strips(depth, column_count, groups, dtype)
    # The floor on the rows and the addition to the depth model fixed overheads.
    cost = max(row_count, 12) * (depth + 8) * strip_count * strip_width // simd.count_lanes(dtype)
    max_tasks = _TASKS_PER_THREAD * thread_count
    task_count = min(cost // MIN_TASK_PRODUCTS, max_tasks) if thread_count > 1 else 1

    cached_rows = min(_L2_CACHE_BYTES * row_count // input_bytes, _MAX_CACHED_BLOCK_ROWS)
    max_rows = max(cached_rows, _UNCACHED_BLOCK_ROWS, _BLOCK_ROWS_PER_STENCIL * stencil_count)
    blocks_for_tasks = min(-(-task_count // strip_count), row_count // _MIN_BLOCK_ROWS)
    block_count = max(-(-row_count // max_rows), blocks_for_tasks)
    if block_count > 1:
        block_count += -block_count % thread_count
    block_rows = -(-row_count // block_count // _TILE_ROWS) * _TILE_ROWS
    panel_count = max(1, min(strip_count, -(-task_count // block_count)))
    return strip_width, strip_count, block_rows, panel_count


def multiply_patches(
    x: np.ndarray,
    table: Stencils,
    weights: np.ndarray,
    layout: int,
    column_count: int,
    groups: int = 1,
    bias: np.ndarray | None = None,
) -> np.ndarray:
    """Multiply the patches of `x` (pixels, in) by `weights`, giving (positions, column_count)."""
    dtype = x.dtype
    row_count = x.size // table.source_size * len(table.pixels)
    depth = x.shape[1] if layout == PACKED else len(weights) * x.shape[1] // groups
    sizes = row_count, depth, column_count
    strip_width, strip_count, block_rows, panel_count = _plan_product(
        sizes, groups, len(table.starts), x.nbytes, dtype, backend.thread_count()
    )
    task_count = -(-row_count // block_rows) * panel_count
    out = backend.empty((row_count, column_count), dtype)
    copied_rows = 0 if layout == PACKED else depth
    workspace = allocate_aligned((count_threads_for(task_count), copied_rows, strip_width), dtype)
    x = as_kernel_input(x)
    weights = as_kernel_input(weights)
    bias = x[0, :0] if bias is None else as_kernel_input(bias)
    plan = layout, groups, block_rows, strip_count, panel_count
    run_parts(_multiply_block, task_count, x, table, weights, bias, plan, workspace, out)
    return out


@functools.lru_cache(maxsize=1024)
def _plan_correlation(
    sizes: tuple[int, int, int],
    groups: int,
    stencil_count: int,
    input_size: int,
    dtype: np.dtype,
    thread_count: int,
) -> tuple[int, int, int, int, int]:
    """Return the strip width, the strip count, the rows per block, and the part and band counts.

    The parts are independent of `thread_count`, and the bands do not change the rounding.
    """
    row_count, depth, column_count = sizes
    max_rows = max(_SUM_BLOCK_ROWS, _BLOCK_ROWS_PER_STENCIL * stencil_count)
    strip_width, strip_count = _plan_strips(max_rows, column_count, groups, dtype)
    cost = (row_count + 12) * depth * strip_count * strip_width // simd.count_lanes(dtype)
    task_count = cost // MIN_TASK_PRODUCTS

    memory_limit = 4 * input_size // (depth * column_count)  # the parts take at most 4 inputs
    max_parts = min(task_count, _MAX_PARTS // strip_count, row_count // max_rows, memory_limit)
    part_count = 1 << (max(1, max_parts).bit_length() - 1)  # a power of two
    max_bands = min(task_count, _TASKS_PER_THREAD * thread_count) // (part_count * strip_count)
    band_count = max(1, min(max_bands, depth // _MIN_BAND_ROWS))
    part_rows = row_count / part_count
    block_rows = math.ceil(part_rows / math.ceil(part_rows / max_rows))
    return strip_width, strip_count, block_rows, part_count, band_count


def correlate_patches(
    x: np.ndarray, table: Stencils, grad_y: np.ndarray, depth: int, groups: int = 1
) -> np.ndarray:
    """Return the gradient (depth, columns) of `multiply_patches` with respect to its weights."""
    dtype = grad_y.dtype
    row_count, column_count = grad_y.shape
    sizes = row_count, depth, column_count
    strip_width, strip_count, block_rows, part_count, band_count = _plan_correlation(
        sizes, groups, len(table.starts), x.size, dtype, backend.thread_count()
    )
    task_count = part_count * strip_count * band_count
    parts = backend.empty((part_count, depth, column_count), dtype)
    workspace = allocate_aligned((count_threads_for(task_count), block_rows, strip_width), dtype)
    inputs = as_kernel_input(x), table, as_kernel_input(grad_y)
    plan = groups, strip_count, band_count
    run_parts(_correlate_block, task_count, *inputs, plan, workspace, parts)
    return sum_parts(parts)


@jit_kernel
def _sum_columns(start: int, stop: int, parts: np.ndarray, out: np.ndarray) -> None:
    for first in range(start, stop, _SUM_BLOCK_ELEMENTS):
        length = min(_SUM_BLOCK_ELEMENTS, stop - first)
        for part in range(len(parts)):
            copy_or_add_span(out, 0, first, parts, part, first, length, part > 0)


def sum_parts(parts: np.ndarray) -> np.ndarray:
    """Compute ``parts.sum(axis=0)`` on the thread pool."""
    if len(parts) == 1:
        return parts[0]
    out = backend.empty(parts.shape[1:], parts.dtype)
    rows = parts.reshape(len(parts), -1)
    run_rows(_sum_columns, out.size, 1 + len(parts) // 4, rows, out.reshape(1, -1))
    return out


def _as_rows(images: np.ndarray) -> np.ndarray:
    """Reshape `images` to (batch * pixels, channels)."""
    return images.reshape(-1, images.shape[3])


def flatten_taps(kernel: np.ndarray) -> np.ndarray:
    """Reshape `kernel` to (taps, in / groups, out)."""
    return kernel.reshape(-1, *kernel.shape[2:])


def compute_output(
    x: np.ndarray, kernel: np.ndarray, window: Window, bias: np.ndarray | None
) -> np.ndarray:
    """Convolve `x` with `kernel`, and add `bias`."""
    group_size, out_channels = kernel.shape[2:]
    table = build_stencils(window, False, x.shape[3], group_size)
    weights = flatten_taps(kernel)
    out = multiply_patches(_as_rows(x), table, weights, PLAIN, out_channels, window.groups, bias)
    return out.reshape(len(x), *window.output_shape, out_channels)


def compute_input_gradient(grad_y: np.ndarray, kernel: np.ndarray, window: Window) -> np.ndarray:
    """Return the gradient with respect to the images."""
    in_channels = window.groups * kernel.shape[2]
    out_channels = grad_y.shape[3]
    table = build_stencils(window, True, out_channels, out_channels // window.groups)
    weights = flatten_taps(kernel)
    out = multiply_patches(_as_rows(grad_y), table, weights, TRANSPOSED, in_channels, window.groups)
    return out.reshape(len(grad_y), *window.image_shape, in_channels)


def compute_kernel_gradient(x: np.ndarray, grad_y: np.ndarray, window: Window) -> np.ndarray:
    """Return the gradient with respect to the kernel."""
    group_size = x.shape[3] // window.groups
    table = build_stencils(window, False, x.shape[3], group_size)
    depth = window.tap_count * group_size
    out = correlate_patches(_as_rows(x), table, _as_rows(grad_y), depth, window.groups)
    return out.reshape(*window.kernel_shape, group_size, grad_y.shape[3])
