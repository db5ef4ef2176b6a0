"""Index tables of a window whose size is linear in the image and the kernel, not in their product.

Along one axis, the taps that link a position to pixels, or a pixel to positions, form an arithmetic
progression: a *tap range*. Circular padding gives one range for each repetition of the image.
"""

import math
from typing import NamedTuple

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.backend.validation import check_memory
from orthoharm.layers._conv.window import Axis, Window

SOURCE, TAP, COUNT = range(3)
"""The columns of a tap range: its first source, its first tap, and the number of taps."""
_WORKSPACE_BYTES_PER_ROW = 100  # while a table is built


class TapRanges(NamedTuple):
    """For each target along one axis, the (source, tap) pairs that it sums."""

    ranges: np.ndarray
    """(targets, repetitions, 3), with the columns `SOURCE`, `TAP` and `COUNT`."""
    steps: tuple[int, int]
    """The increments of the source and of the tap within a range."""


def _enumerate_repetitions(indices: np.ndarray, size: int, extent: int) -> np.ndarray:
    """Return the indices congruent to each of `indices` modulo `size`, up to `extent`."""
    count = -(-extent // size)
    check_memory(_WORKSPACE_BYTES_PER_ROW * len(indices) * count, "indexing the circular padding")
    return np.asarray(indices[:, None] % size + size * np.arange(count))


def compute_output_ranges(axis: Axis, circular: bool) -> TapRanges:
    """Return the pixels that each output position reads, omitting taps in the zero padding."""
    size, tap_count, _, dilation, _, _ = axis
    starts = axis.compute_starts()
    if circular:  # the start of the window, relative to each repetition that it can reach
        extent = size + axis.span - 1
        starts = size - 1 - _enumerate_repetitions(size - 1 - starts, size, extent)
    else:
        starts = starts[:, None]
    first = np.clip(-(starts // dilation), 0, tap_count)
    stop = np.clip(-((starts - size) // dilation), 0, tap_count)
    ranges = np.stack([starts + dilation * first, first, stop - first], axis=-1)
    return TapRanges(ranges, (dilation, 1))


def compute_pixel_ranges(axis: Axis, circular: bool) -> TapRanges:
    """Return the output positions that read each pixel."""
    size, tap_count, stride, dilation, pad_before, pad_after = axis
    padded = np.arange(size) + pad_before
    if circular:
        padded = _enumerate_repetitions(padded, size, pad_before + size + pad_after)
    else:
        padded = padded[:, None]
    # Solve stride * position + dilation * tap == padded, with both unknowns in range.
    divisor = math.gcd(stride, dilation)
    period = stride // divisor
    residue = padded // divisor * pow(dilation // divisor, -1, period)
    first = np.maximum(-((stride * (axis.output_size - 1) - padded) // dilation), 0)
    first += (residue - first) % period
    last = np.minimum(padded // dilation, tap_count - 1)
    count = np.maximum((last - first) // period + 1, 0) * (padded % divisor == 0)
    ranges = np.stack([(padded - dilation * first) // stride, first, count], axis=-1)
    return TapRanges(ranges, (-dilation // divisor, period))


@cache_table
def build_inverse_index(window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `compute_pixel_ranges` of the rows and of the columns, and their steps (2, 2).

    Positions and taps are scaled so that the sum of a row entry and a column entry is a
    raveled index.
    """
    rows, columns = (compute_pixel_ranges(axis, window.circular) for axis in window.axes)
    scales = window.columns.output_size, window.columns.tap_count
    return (
        make_readonly(rows.ranges * (*scales, 1)),
        make_readonly(columns.ranges),
        make_readonly([np.multiply(rows.steps, scales), columns.steps]),
    )


def _list_coordinates(rows: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    """Return all pairs in C order, as (row, column, raveled index in an image of `width`)."""
    count = len(rows) * len(columns)
    check_memory(_WORKSPACE_BYTES_PER_ROW * count, f"indexing {count:,} positions or taps")
    rows = rows[:, None]
    return np.stack(np.broadcast_arrays(rows, columns, rows * width + columns), -1).reshape(-1, 3)


@cache_table
def build_patch_index(window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tables of `find_pixel`: corners (positions, 3), offsets (taps, 3) and bounds.

    A corner is the coordinates of a position's first tap; its raveled index is -1 if the patch
    reaches the padding. Offsets are relative to the corner. Bounds are (height, width, circular).
    """
    height, width = window.image_shape
    rows, columns = (axis.compute_starts() for axis in window.axes)
    corners = _list_coordinates(rows, columns, width)
    limits = height - window.rows.span, width - window.columns.span
    corners[((corners[:, :2] < 0) | (corners[:, :2] > limits)).any(axis=1), 2] = -1
    rows, columns = (axis.dilation * np.arange(axis.tap_count) for axis in window.axes)
    offsets = _list_coordinates(rows, columns, width)
    bounds = make_readonly([height, width, window.circular], np.int64)
    return make_readonly(corners), make_readonly(offsets), bounds


@jit_inline
def find_pixel(
    corners: np.ndarray, offsets: np.ndarray, bounds: np.ndarray, position: int, tap: int
) -> int:
    """Return the raveled pixel of `tap` at `position`, or -1 for zero padding (CPU and CUDA)."""
    # Unsigned indices need no test for wraparound.
    i = np.uint64(position)
    j = np.uint64(tap)
    if corners[i, 2] >= 0:
        return corners[i, 2] + offsets[j, 2]
    row = corners[i, 0] + offsets[j, 0]
    column = corners[i, 1] + offsets[j, 1]
    if 0 <= row < bounds[0] and 0 <= column < bounds[1]:
        return row * bounds[1] + column
    if bounds[2]:
        return row % bounds[0] * bounds[1] + column % bounds[1]
    return -1
