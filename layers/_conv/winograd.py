"""3x3 and 5x5 convolution on the CPU by Winograd's method.

A tile of 6x6 pixels and the kernel are evaluated as polynomials at 6x6 points, multiplied point by
point, which is 36 matrix products over the channels, and interpolated to 4x4 or 2x2 outputs. That
takes 25% or 36% of the multiplications of the direct sum. A *chunk* is a range of tiles whose
values fit in the cache. Images with `outliers` are recomputed by direct sums.
"""

import itertools
import math
from typing import Any, TypeAlias

import numpy as np

from orthoharm import backend
from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.memory import allocate_aligned
from orthoharm.backend.parallel.pool import count_threads_for, run_parts, run_rows
from orthoharm.backend.simd import gemm
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.layers._conv import implicit_gemm
from orthoharm.layers._conv.outliers import find_outlier_images, record_estimates
from orthoharm.layers._conv.window import Axis, Window, build_source_table, flatten_pixels
from orthoharm.layers._conv.winograd_transforms import (
    KERNEL_SIDES,
    POINT_COUNT,
    TILE_SIDE,
    accumulate_input,
    evaluate_input,
    evaluate_kernel,
    evaluate_output,
    get_output_side,
    interpolate_kernel,
    interpolate_output,
)

_Arrays: TypeAlias = tuple[np.ndarray, ...]

# Below these sizes, the transforms cost more than the method saves.
_MIN_CHANNELS = 12
_MIN_OUTPUT_SIDE = 3  # pixels
_MIN_BATCH_POSITIONS = 128

_CHUNK_BYTES = 2**19
_MIN_CHUNK_TILES = 48
_MAX_UNCACHED_CHUNK_TILES = 128
_MIN_THREAD_TILES = 8
_MAX_PARTS = 16  # partial sums of the kernel gradient
_CHUNKS_PER_PART = 8
_CACHE_LINE_BYTES = 64


@jit_inline
def _prefetch_next_chunk(
    images: np.ndarray, tile_count: int, first: int, count: int, point: int
) -> None:
    """Prefetch 1/36 of the next chunk. The 36 GEMMs are compute-bound, so they hide the latency."""
    tile_elements = images.size / tile_count
    lead = 5 * images.shape[2] * int(math.sqrt(images.shape[1]))  # about one row of tiles
    start = int((first + count * (1 + point / POINT_COUNT)) * tile_elements) + lead
    line_elements = _CACHE_LINE_BYTES * simd.get_lane_count(images) // simd.REGISTER_BYTES
    for i in range(start, start + int(count / POINT_COUNT * tile_elements) + 1, line_elements):
        simd.prefetch(images, i)


@jit_inline
def _multiply_at_point(
    a: np.ndarray,
    tables: _Arrays,
    b: np.ndarray,
    c: np.ndarray,
    point: int,
    column_count: int,
    accumulate: bool,
) -> None:
    """Set or add ``a[point] @ b[point]`` to ``c[point]``. `tables` are the rows and terms of a."""
    padded_columns = -(-column_count // simd.get_lane_count(c)) * simd.get_lane_count(c)
    factor = b[point], b.shape[2]
    result = c[point], c.shape[2]
    addend = c[point, : c.shape[1] * accumulate], c.shape[2]
    gemm.multiply(a[point], tables[0], tables[1], factor, result, padded_columns, addend, None)


@jit_kernel
def _transpose_taps(start: int, stop: int, taps: np.ndarray, out: np.ndarray) -> None:
    for tap in range(start, stop):
        gemm.transpose_block(taps[tap], 0, 0, taps.shape[1], out[tap])


@jit_kernel
def _transform_kernel_rows(
    start: int, stop: int, taps: np.ndarray, tap_rows: np.ndarray, out: np.ndarray
) -> None:
    scratch = simd.allocate_lane_array(POINT_COUNT, out)
    evaluate_kernel(taps, tap_rows, start, stop - start, out, start, scratch)


@jit_kernel
def _convolve_chunk(
    chunk: int,
    thread: int,
    x: np.ndarray,
    tables: _Arrays,
    kernel_values: np.ndarray,
    bias: np.ndarray,
    workspace: _Arrays,
    results: _Arrays,
) -> None:
    """Convolve one chunk. `results` holds the output and the outlier estimates of `x`."""
    x_tiles, y_tiles, _ = tables
    y, estimates = results
    x_values = workspace[0][thread]
    y_values = workspace[1][thread]
    scratch = simd.allocate_lane_array(POINT_COUNT, y)
    tile_count = len(x) * len(x_tiles)
    chunk_size = x_values.shape[1] - 1  # the last row is padding
    first = chunk * chunk_size
    count = min(chunk_size, tile_count - first)
    gemm_tables = (
        gemm.make_stride_table(count, x_values.shape[2]),
        gemm.make_stride_table(x.shape[2], 1),
    )
    evaluate_input(x, x_tiles, first, count, x_values, 0, scratch)
    record_estimates(x, x_tiles, first, count, x_values, estimates)
    for point in range(POINT_COUNT):
        _prefetch_next_chunk(x, tile_count, first, count, point)
        _prefetch_next_chunk(y, tile_count, first, count, point)
        _multiply_at_point(x_values, gemm_tables, kernel_values, y_values, point, y.shape[2], False)
    interpolate_output(y, y_tiles, first, count, y_values, bias, scratch)


@jit_inline
def _fill_zeros(x: np.ndarray) -> None:
    for i in range(len(x)):
        x[i] = 0


@jit_kernel
def _run_gradient_task(
    task: int,
    thread: int,
    tasks: np.ndarray,
    images: _Arrays,
    tables: _Arrays,
    kernel_values: np.ndarray,
    workspace: _Arrays,
    results: _Arrays,
) -> None:
    """Compute one or both gradients for a range of `images`, which are ``(grad_y, x)``.

    `results` holds the input gradient, the parts of the kernel gradient, and the outlier estimates
    of both `images`.
    """
    start, stop, needs_grad_x, needs_grad_kernel = tasks[task]
    x_tiles, y_tiles, tap_rows = tables
    grad_y = images[0][start:stop]
    x = images[1][start:stop]
    grad_x = results[0][start:stop]
    y_estimates = results[2][0, start:stop]
    x_estimates = results[2][1, start:stop]
    y_values = workspace[0][thread]
    x_values = workspace[1][thread]  # at each point, first those of x and then those of grad_x
    sums = workspace[2][thread]
    scratch = simd.allocate_lane_array(POINT_COUNT, grad_y)

    in_channels = grad_x.shape[2]
    out_channels = grad_y.shape[2]
    tile_count = len(grad_y) * len(x_tiles)
    chunk_size = x_values.shape[1] - 1  # the last row is padding
    x_columns = gemm.make_stride_table(in_channels, 1)
    y_columns = gemm.make_stride_table(out_channels, 1)
    x_rows = gemm.make_stride_table(chunk_size, x_values.shape[2])
    y_rows = gemm.make_stride_table(chunk_size, y_values.shape[2])
    zeroed_images = 0
    for first in range(0, tile_count, chunk_size):
        count = min(chunk_size, tile_count - first)
        evaluate_output(grad_y, y_tiles, first, count, y_values, 0, scratch)
        record_estimates(grad_y, y_tiles, first, count, y_values, y_estimates)
        if needs_grad_kernel:
            evaluate_input(x, x_tiles, first, count, x_values, 0, scratch)
            record_estimates(x, x_tiles, first, count, x_values, x_estimates)
        for point in range(POINT_COUNT):
            _prefetch_next_chunk(grad_y, tile_count, first, count, point)
            if needs_grad_kernel:
                _prefetch_next_chunk(x, tile_count, first, count, point)
                x_tables = x_columns, x_rows[:count]  # transposed
                _multiply_at_point(
                    x_values, x_tables, y_values, sums, point, out_channels, first > 0
                )
            if needs_grad_x:
                _prefetch_next_chunk(grad_x, tile_count, first, count, point)
                y_tables = y_rows[:count], y_columns
                _multiply_at_point(
                    y_values, y_tables, kernel_values, x_values, point, in_channels, False
                )
        if needs_grad_x:
            # Each image is zeroed just before its first use, so that it stays in the cache.
            while zeroed_images * len(x_tiles) < first + count:
                _fill_zeros(grad_x[zeroed_images].reshape(-1))
                zeroed_images += 1
            accumulate_input(grad_x, x_tiles, first, count, x_values, None, scratch)
    if needs_grad_kernel:
        part = results[1][task : task + 1]
        interpolate_kernel(part, tap_rows, 0, in_channels, sums, None, scratch)


def supports_input(window: Window, in_channels: int, out_channels: int, batch_size: int) -> bool:
    """Return whether the method applies to `window`, and is the fastest at these sizes."""
    return (
        window.rows.tap_count == window.columns.tap_count
        and window.rows.tap_count in KERNEL_SIDES
        and all(axis.stride == axis.dilation == 1 for axis in window.axes)
        and window.groups == 1
        and min(window.output_shape) >= _MIN_OUTPUT_SIDE
        and batch_size * window.position_count >= _MIN_BATCH_POSITIONS
        and min(in_channels, out_channels) >= _MIN_CHANNELS
    )


@cache_table
def _build_tables(window: Window, channel_count: int) -> _Arrays:
    """Return the input pixels and output pixels of each tile, and each channel's kernel rows."""
    side = get_output_side(window.rows.tap_count)
    x_axes = []
    y_axes = []
    for axis in window.axes:
        excess = -axis.output_size % side  # positions that complete the last tile
        pad_after = axis.pad_after + excess
        x_axes.append(axis._replace(tap_count=TILE_SIDE, stride=side, pad_after=pad_after))
        y_axes.append(Axis(axis.output_size, side, side, 1, 0, excess))
    x_tiles = build_source_table(Window(x_axes[0], x_axes[1], window.circular, 1))
    y_tiles = build_source_table(Window(y_axes[0], y_axes[1], False, 1))
    tap_rows = np.arange(window.tap_count * channel_count).reshape(-1, channel_count).T
    return x_tiles, y_tiles, make_readonly(tap_rows)


def _allocate_values(count: int, row_count: int, column_count: int, dtype: np.dtype) -> np.ndarray:
    """Allocate (count, points, rows, columns), padded to avoid cache set conflicts.

    Each matrix has one extra row, and each row an odd number of vectors.
    """
    lanes = simd.count_lanes(dtype)
    vector_count = -(-column_count // lanes) | 1
    return allocate_aligned((count, POINT_COUNT, row_count + 1, vector_count * lanes), dtype)


def _transform_kernel(taps: np.ndarray, window: Window) -> np.ndarray:
    """Evaluate a kernel (taps, rows, columns) at the points, giving (points, rows, columns)."""
    row_count, column_count = taps.shape[1:]
    values = _allocate_values(1, row_count, column_count, taps.dtype)[0]
    tap_rows = _build_tables(window, row_count)[2]
    taps = as_kernel_input(taps.reshape(1, -1, column_count))
    run_rows(_transform_kernel_rows, row_count, 30 * column_count, taps, tap_rows, values)
    return values


def _transpose_kernel(kernel: np.ndarray) -> np.ndarray:
    """Copy `kernel` to the layout (taps, out, in)."""
    taps = as_kernel_input(implicit_gemm.flatten_taps(kernel))
    out = backend.empty((len(taps), taps.shape[2], taps.shape[1]), taps.dtype)
    run_rows(_transpose_taps, len(taps), taps[0].size // 2, taps, out)
    return out


def _get_max_chunk_size(in_channels: int, out_channels: int, dtype: np.dtype) -> int:
    """Return the tiles that fit in the cache, or more to amortise reading a large kernel."""
    tile_bytes = POINT_COUNT * dtype.itemsize * (max(in_channels, 16) + max(out_channels, 16))
    amortising_size = min(_MAX_UNCACHED_CHUNK_TILES, in_channels * out_channels // 256)
    return max(_CHUNK_BYTES // tile_bytes, _MIN_CHUNK_TILES, amortising_size)


def _count_max_tasks(tile_count: int, in_channels: int, out_channels: int, dtype: np.dtype) -> int:
    """Count the tasks whose overhead the work outweighs. The transforms cost about 32 channels."""
    products = (
        tile_count * POINT_COUNT * (in_channels + 32) * out_channels // simd.count_lanes(dtype)
    )
    return products // implicit_gemm.MIN_TASK_PRODUCTS


def compute_output(
    x: np.ndarray, kernel: np.ndarray, window: Window, bias: np.ndarray | None
) -> np.ndarray:
    """Convolve `x` with `kernel`, and add `bias`."""
    dtype = x.dtype
    in_channels, out_channels = kernel.shape[2:]
    tables = _build_tables(window, 1)
    tiles_per_image = len(tables[0])
    tile_count = len(x) * tiles_per_image

    # Balance the chunks, so that each thread gets the same number.
    max_tasks = _count_max_tasks(tile_count, in_channels, out_channels, dtype)
    thread_count = count_threads_for(max(1, min(max_tasks, tile_count // _MIN_THREAD_TILES)))
    max_chunk_size = _get_max_chunk_size(in_channels, out_channels, dtype)
    chunks_per_thread = -(-tile_count // (max_chunk_size * thread_count))
    chunk_size = -(-tile_count // (chunks_per_thread * thread_count))
    chunk_count = -(-tile_count // chunk_size)

    workspace = tuple(
        _allocate_values(count_threads_for(chunk_count), chunk_size, channel_count, dtype)
        for channel_count in (in_channels, out_channels)
    )
    kernel_values = _transform_kernel(implicit_gemm.flatten_taps(kernel), window)
    bias = as_kernel_input(np.zeros(out_channels, dtype) if bias is None else bias)
    y = backend.empty((len(x), *window.output_shape, out_channels), dtype)
    images = as_kernel_input(flatten_pixels(x))
    estimates = np.empty((len(x), tiles_per_image, 2), dtype)
    results = flatten_pixels(y), estimates
    run_parts(_convolve_chunk, chunk_count, images, tables, kernel_values, bias, workspace, results)
    if outliers := find_outlier_images(images, estimates):
        y[outliers] = implicit_gemm.compute_output(x[outliers], kernel, window, bias)
    return y


def _plan_gradient_tasks(
    batch_size: int, chunk_count: int, max_tasks: int, needs_grad_x: bool, needs_grad_kernel: bool
) -> tuple[np.ndarray, int]:
    """Return rows of (start, stop, needs_grad_x, needs_grad_kernel), and the number of ranges."""
    max_tasks = min(batch_size, max_tasks)
    if needs_grad_kernel:  # independent of the thread count, so that the rounding is too
        max_parts = min(2 ** max(1, (chunk_count // _CHUNKS_PER_PART).bit_length()), _MAX_PARTS)
    else:
        max_parts = 2 * backend.thread_count()
    part_count = max(1, min(max_tasks, max_parts))
    needs_both = needs_grad_x and needs_grad_kernel
    if batch_size == max_tasks == 1 and needs_both and count_threads_for(2) == 2:
        # One image cannot be split, but each gradient can have a thread.
        return np.array([(0, 1, False, True), (0, 1, True, False)]), part_count
    starts = [batch_size * part // part_count for part in range(part_count + 1)]
    tasks = [(*bounds, needs_grad_x, needs_grad_kernel) for bounds in itertools.pairwise(starts)]
    return np.array(tasks), part_count


def compute_gradients(
    grad_y: np.ndarray, x: Any, kernel: Any, window: Window
) -> tuple[np.ndarray, Any]:
    """Return the gradients with respect to the images and the kernel, transforming `grad_y` once.

    If `kernel` is None, the first result is empty. If `x` is None, the second result is None.
    """
    needs_grad_x = kernel is not None
    needs_grad_kernel = x is not None
    dtype = grad_y.dtype
    batch_size = len(grad_y)
    in_channels = x.shape[3] if needs_grad_kernel else kernel.shape[2]
    out_channels = grad_y.shape[3]
    tables = _build_tables(window, in_channels)
    tiles_per_image = len(tables[0])
    tile_count = batch_size * tiles_per_image

    max_chunk_size = _get_max_chunk_size(in_channels, out_channels, dtype)
    max_tasks = _count_max_tasks(tile_count, in_channels, out_channels, dtype)
    tasks, part_count = _plan_gradient_tasks(
        batch_size, tile_count // max_chunk_size, max_tasks, needs_grad_x, needs_grad_kernel
    )
    tiles_per_part = -(-batch_size // part_count) * tiles_per_image
    chunks_per_part = -(-tiles_per_part // max_chunk_size)
    chunk_size = -(-tiles_per_part // chunks_per_part)

    # Arrays for a gradient that is not needed are empty or unused, so that one kernel serves.
    thread_count = count_threads_for(len(tasks))
    workspace = (
        _allocate_values(thread_count, chunk_size, out_channels, dtype),
        _allocate_values(thread_count, chunk_size, in_channels, dtype),
        _allocate_values(thread_count, in_channels * needs_grad_kernel, out_channels, dtype),
    )
    kernel_values = (
        _transform_kernel(_transpose_kernel(kernel), window) if needs_grad_x else workspace[0][0]
    )
    grad_x = backend.empty((batch_size * needs_grad_x, *window.image_shape, in_channels), dtype)
    parts = backend.empty((part_count * needs_grad_kernel, tables[2].size, out_channels), dtype)
    estimates = np.empty((2, batch_size, tiles_per_image, 2), dtype)
    images = (
        as_kernel_input(flatten_pixels(grad_y)),
        as_kernel_input(flatten_pixels(x if needs_grad_kernel else grad_y[:0])),
    )
    results = flatten_pixels(grad_x), parts, estimates
    run_parts(
        _run_gradient_task, len(tasks), tasks, images, tables, kernel_values, workspace, results
    )

    outliers = find_outlier_images(images[0], estimates[0])
    if outliers and needs_grad_x:
        grad_x[outliers] = implicit_gemm.compute_input_gradient(grad_y[outliers], kernel, window)
    if not needs_grad_kernel:
        return grad_x, None
    if outliers or find_outlier_images(images[1], estimates[1]):
        return grad_x, implicit_gemm.compute_kernel_gradient(x, grad_y, window)
    return grad_x, implicit_gemm.sum_parts(parts).reshape(*window.kernel_shape, in_channels, -1)


def compute_input_gradient(grad_y: np.ndarray, kernel: np.ndarray, window: Window) -> np.ndarray:
    """Return the gradient with respect to the images."""
    return compute_gradients(grad_y, None, kernel, window)[0]


def compute_kernel_gradient(x: np.ndarray, grad_y: np.ndarray, window: Window) -> np.ndarray:
    """Return the gradient with respect to the kernel."""
    return compute_gradients(grad_y, x, None, window)[1]
