"""CPU kernels for windows that do not mix channels. The channels of a pixel fill the SIMD lanes."""

import numpy as np

from orthoharm import backend
from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_kernel
from orthoharm.backend.parallel.pool import run_parts, run_rows
from orthoharm.backend.simd import blocks
from orthoharm.layers._conv.implicit_gemm import sum_parts
from orthoharm.layers._conv.stencils import Stencils, build_stencils, get_stencil, sort_by_stencil
from orthoharm.layers._conv.window import Window

_BLOCK_PIXELS = 256  # sorted by stencil at a time
_PIXEL_ACCUMULATORS = 8  # vector registers for the sums of `_apply_stencils`
_TAP_ACCUMULATORS = 9  # vector registers for the sums of `_correlate_part`
_MAX_PARTS = 16  # partial sums of the kernel gradient
_OPERATIONS_PER_PART_PAIR = 80_000


@jit_kernel
def _apply_stencils(
    start: int,
    stop: int,
    x: np.ndarray,
    table: Stencils,
    kernel: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill rows `start` to `stop` of `out` (pixels, channels). An empty `bias` is ignored."""
    channel_count = out.shape[1]
    lanes = simd.get_lane_count(out)
    for first in range(start, stop, _BLOCK_PIXELS):
        block = sort_by_stencil(table, first, min(_BLOCK_PIXELS, stop - first))
        for stencil in range(len(table.starts) - 1):
            rows, terms = get_stencil(table, block, stencil)
            for i in range(0, len(rows), _PIXEL_ACCUMULATORS):
                origins = blocks.load_offsets(rows, i, 0, 1, _PIXEL_ACCUMULATORS)
                targets = blocks.load_offsets(rows, i, 1, channel_count, _PIXEL_ACCUMULATORS)
                for channel in range(0, channel_count, lanes):
                    length = min(lanes, channel_count - channel)
                    sums = blocks.zero(out, _PIXEL_ACCUMULATORS)
                    for signed_k in range(len(terms)):
                        k = np.uint64(signed_k)
                        pixels = blocks.load_spans(x, origins, terms[k, 0] + channel, length, 1)
                        tap_offset = terms[k, 1] * channel_count + channel
                        sums += simd.load_masked(kernel, tap_offset, length) * pixels
                    sums = simd.load_masked(bias, channel, length) + sums if len(bias) else sums
                    blocks.store_spans(out, targets, first * channel_count + channel, length, sums)


@jit_kernel
def _correlate_part(
    part: int, thread: int, x: np.ndarray, table: Stencils, grad_y: np.ndarray, out: np.ndarray
) -> None:
    """Write the kernel gradient of one range of the rows of `grad_y` to ``out[part]``."""
    row_count, channel_count = grad_y.shape
    lanes = simd.get_lane_count(grad_y)
    total = np.zeros_like(out[part])
    start = row_count * part // len(out)
    stop = row_count * (part + 1) // len(out)
    for first in range(start, stop, _BLOCK_PIXELS):
        block = sort_by_stencil(table, first, min(_BLOCK_PIXELS, stop - first))
        for stencil in range(len(table.starts) - 1):
            rows, terms = get_stencil(table, block, stencil)
            for k in range(0, len(terms) if len(rows) else 0, _TAP_ACCUMULATORS):
                offsets = blocks.load_offsets(terms, k, 0, 1, _TAP_ACCUMULATORS)
                taps = blocks.load_offsets(terms, k, 1, channel_count, _TAP_ACCUMULATORS)
                for channel in range(0, channel_count, lanes):
                    length = min(lanes, channel_count - channel)
                    sums = blocks.zero(grad_y, _TAP_ACCUMULATORS)
                    for signed_i in range(len(rows)):
                        i = np.uint64(signed_i)
                        pixels = blocks.load_spans(x, offsets, rows[i, 0] + channel, length, 1)
                        y_offset = (first + rows[i, 1]) * channel_count + channel
                        sums += simd.load_masked(grad_y, y_offset, length) * pixels
                    sums += blocks.load_spans(total, taps, channel, length, 1)
                    blocks.store_spans(total, taps, channel, length, sums)
    out[part] = total


@jit_kernel
def _scatter_to_maxima(
    start: int,
    stop: int,
    grad_y: np.ndarray,
    y: np.ndarray,
    x: np.ndarray,
    table: Stencils,
    out: np.ndarray,
) -> None:
    """Fill images `start` to `stop` of the result of `compute_max_pool_gradient`."""
    lanes = simd.get_lane_count(grad_y)
    channel_count = grad_y.shape[3]
    position_count = len(table.pixels)
    zero = simd.zero(grad_y)
    for image in range(start, stop):
        out[image] = 0
        block = sort_by_stencil(table, image * position_count, position_count)
        for stencil in range(len(table.starts) - 1):
            rows, terms = get_stencil(table, block, stencil)
            for i in range(len(rows)):
                for channel in range(0, channel_count, lanes):
                    y_offset = (image * position_count + rows[i, 1]) * channel_count + channel
                    length = min(lanes, channel_count - channel)
                    remaining = simd.load_masked(grad_y, y_offset, length)
                    maximum = simd.load_masked(y, y_offset, length)
                    for k in range(len(terms)):
                        x_offset = rows[i, 0] + terms[k, 0] + channel
                        value = simd.load_masked(x, x_offset, length)
                        increment = simd.where_equal(value, maximum, remaining, zero)
                        total = simd.load_masked(out, x_offset, length) + increment
                        simd.store_masked(out, x_offset, length, total)
                        remaining = simd.where_equal(value, maximum, zero, remaining)


def compute_max_pool_gradient(
    grad_y: np.ndarray, y: np.ndarray, x: np.ndarray, window: Window
) -> np.ndarray:
    """Add each element of `grad_y` to the first pixel of its window in `x` that equals `y`."""
    out = backend.empty(x.shape, x.dtype)
    table = build_stencils(window, False, x.shape[3], 1)
    image_cost = window.pixel_count * (8 + x.shape[3] // 2)
    inputs = map(as_kernel_input, (grad_y, y, x))
    run_rows(_scatter_to_maxima, len(x), image_cost, *inputs, table, out)
    return out


def _estimate_pixel_cost(window: Window, channel_count: int) -> int:
    """Return the approximate number of operations per result pixel."""
    return 8 + window.tap_count * (2 + channel_count // 8)


def _apply_kernel(
    x: np.ndarray, kernel: np.ndarray, window: Window, bias: np.ndarray | None, adjoint: bool
) -> np.ndarray:
    """Apply the convolution or, if `adjoint`, its transpose."""
    channel_count = x.shape[3]
    result_shape = window.image_shape if adjoint else window.output_shape
    out = backend.empty((len(x), *result_shape, channel_count), x.dtype)
    rows = out.reshape(-1, channel_count)
    table = build_stencils(window, adjoint, channel_count, 1)
    bias = as_kernel_input(rows[0, :0] if bias is None else bias)
    inputs = as_kernel_input(x), table, as_kernel_input(kernel), bias
    run_rows(_apply_stencils, len(rows), _estimate_pixel_cost(window, channel_count), *inputs, rows)
    return out


def compute_output(
    x: np.ndarray, kernel: np.ndarray, window: Window, bias: np.ndarray | None
) -> np.ndarray:
    """Convolve `x` with `kernel`, and add `bias`."""
    return _apply_kernel(x, kernel, window, bias, adjoint=False)


def compute_input_gradient(grad_y: np.ndarray, kernel: np.ndarray, window: Window) -> np.ndarray:
    """Return the gradient with respect to the images."""
    return _apply_kernel(grad_y, kernel, window, None, adjoint=True)


def compute_kernel_gradient(x: np.ndarray, grad_y: np.ndarray, window: Window) -> np.ndarray:
    """Return the gradient with respect to the kernel."""
    channel_count = x.shape[3]
    rows = as_kernel_input(grad_y.reshape(-1, channel_count))
    table = build_stencils(window, False, channel_count, 1)
    # The part count is independent of the thread count, so the rounding is too.
    cost = len(rows) * _estimate_pixel_cost(window, channel_count)
    part_count = max(1, min(2 * (cost // _OPERATIONS_PER_PART_PAIR), _MAX_PARTS))
    parts = backend.empty((part_count, *window.kernel_shape, 1, channel_count), x.dtype)
    run_parts(_correlate_part, part_count, as_kernel_input(x), table, rows, parts)
    return sum_parts(parts)
