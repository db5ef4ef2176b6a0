"""im2col and its adjoint on a GPU. A thread takes one channel of one patch or pixel.

Neighbouring threads therefore read and write neighbouring elements.
"""

from typing import Any

import numpy as np

from orthoharm.backend import Array, cuda
from orthoharm.backend.cuda import share
from orthoharm.layers._conv.indices import COUNT, SOURCE, TAP, find_pixel


def _divide_indices(index: Any, divisor: Any) -> Any:
    """``divmod`` of non-negative integers. Unsigned division needs no correction of signs."""
    quotient = np.int64(np.uint64(index) // np.uint64(divisor))
    return quotient, index - quotient * divisor


def gather_patches(
    images: np.ndarray,
    corners: np.ndarray,
    offsets: np.ndarray,
    bounds: np.ndarray,
    groups: int,
    out: np.ndarray,
) -> None:
    """From `images` (pixels, channels) to `out` (patches, groups * taps * channels per group)."""
    width = images.shape[1] // groups
    for item in share(0, len(out) * images.shape[1]):
        row, channel = _divide_indices(item, images.shape[1])
        image, position = _divide_indices(row, len(corners))
        group, channel_in_group = _divide_indices(channel, width)
        for tap in range(len(offsets)):
            pixel = find_pixel(corners, offsets, bounds, position, tap)
            value = out.dtype.type(0)
            if pixel >= 0:
                value = images[np.uint64(image * bounds[0] * bounds[1] + pixel), np.uint64(channel)]
            column = (group * len(offsets) + tap) * width + channel_in_group
            out[np.uint64(row), np.uint64(column)] = value


def _sum_tap_ranges(
    patches: np.ndarray,
    start: int,
    column: int,
    width: int,
    row_ranges: np.ndarray,
    column_ranges: np.ndarray,
    steps: np.ndarray,
) -> Any:
    """The sum of the copies of one element. Its image's patches begin at row `start`."""
    total = patches.dtype.type(0)
    for i in range(row_ranges[COUNT]):
        row = start + row_ranges[SOURCE] + i * steps[0, SOURCE] + column_ranges[SOURCE]
        tap = row_ranges[TAP] + i * steps[0, TAP] + column_ranges[TAP]
        for _ in range(column_ranges[COUNT]):
            total += patches[np.uint64(row), np.uint64(column + tap * width)]
            row += steps[1, SOURCE]
            tap += steps[1, TAP]
    return total


def sum_patches(
    patches: np.ndarray,
    row_ranges: np.ndarray,
    column_ranges: np.ndarray,
    steps: np.ndarray,
    position_count: int,
    groups: int,
    out: np.ndarray,
) -> None:
    """The adjoint of `gather_patches`, by the tables of `build_inverse_index`."""
    width = out.shape[1] // groups
    for item in share(0, out.size):
        row, channel = _divide_indices(item, out.shape[1])
        line, x = _divide_indices(row, len(column_ranges))
        image, y = _divide_indices(line, len(row_ranges))
        group, channel_in_group = _divide_indices(channel, width)
        column = group * (patches.shape[1] // groups) + channel_in_group
        total = out.dtype.type(0)
        for i in range(row_ranges.shape[1]):
            for j in range(column_ranges.shape[1]):
                ranges = row_ranges[y, i], column_ranges[x, j]
                total += _sum_tap_ranges(
                    patches, image * position_count, column, width, *ranges, steps
                )
        out[np.uint64(row), np.uint64(channel)] = total


def launch_gather(shape: tuple[int, int], images: Array, *tables: Any) -> Array:
    """A new array of `shape`, from `gather_patches`."""
    out = np.empty(shape, images.dtype, like=images)
    cuda.launch(gather_patches, len(out) * images.shape[1], images, *tables, out)
    return out


def launch_sum(shape: tuple[int, int], patches: Array, *tables: Any) -> Array:
    """A new array of `shape`, from `sum_patches`."""
    out = np.empty(shape, patches.dtype, like=patches)
    cuda.launch(sum_patches, out.size, patches, *tables, out)
    return out
