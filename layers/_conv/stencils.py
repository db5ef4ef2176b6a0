"""Index tables of the (source offset, tap) pairs that each result pixel sums.

A *stencil* is a list of *terms*: the offset of a source pixel from an origin, and the tap that
multiplies it. Taps in the zero padding are omitted, so kernels need no bounds check. All interior
pixels share one stencil. Each border case has its own, and in the adjoint so has each phase of the
stride. Kernels sort a block of pixels by stencil, and run one loop per stencil.
"""

import itertools
import math
from typing import NamedTuple, TypeAlias

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.layers._conv import indices
from orthoharm.layers._conv.window import Axis, Window

_MAX_TERMS = 2**23
_MAX_TERMS_PER_AXIS = 2**20

SortedBlock: TypeAlias = tuple[np.ndarray, np.ndarray]
"""The result of `sort_by_stencil`."""


class Stencils(NamedTuple):
    """The stencils of one image."""

    pixels: np.ndarray
    """Rows of (origin in the source, result pixel index), sorted by stencil and then by index."""
    terms: np.ndarray
    """Rows of (source offset, tap), sorted by stencil and then by tap."""
    starts: np.ndarray
    """The first row of each stencil in (`pixels`, `terms`), followed by the two lengths."""
    source_size: int
    """The number of elements in a source image."""


class _AxisStencils(NamedTuple):
    """The stencils along one axis."""

    stencil_indices: np.ndarray
    """The stencil of each result pixel."""
    origins: np.ndarray
    """The source coordinate to which the offsets of each result pixel are relative."""
    terms: list[np.ndarray]
    """For each stencil, rows of (source offset, tap)."""


def _build_axis_stencils(axis: Axis, circular: bool, adjoint: bool) -> _AxisStencils:
    compute_ranges = indices.compute_pixel_ranges if adjoint else indices.compute_output_ranges
    ranges, steps = compute_ranges(axis, circular)
    sources, taps, counts = np.moveaxis(ranges, -1, 0)
    first_ranges = (counts > 0).argmax(axis=1)
    origins = np.take_along_axis(sources, first_ranges[:, None], 1)[:, 0] * counts.any(axis=1)

    # The taps determine the offsets, so pixels with equal taps share a stencil.
    stencil_indices = np.zeros(len(ranges), np.int64)
    for keys in np.where(counts > 0, counts * axis.tap_count + taps, 0).T:
        keys = stencil_indices * (keys.max() + 1) + keys
        _, representatives, stencil_indices = np.unique(
            keys, return_index=True, return_inverse=True
        )

    stencil_terms = []
    for target in representatives:
        terms = np.concatenate(
            [
                np.arange(count)[:, None] * steps + (source - origins[target], tap)
                for source, tap, count in ranges[target]
            ]
        )
        stencil_terms.append(terms[np.argsort(terms[:, 1], kind="stable")])
    return _AxisStencils(stencil_indices, origins, stencil_terms)


def fits_table_limit(window: Window, terms_per_tap: int) -> bool:
    """Return whether the tables are small enough to build. They grow as the taps squared."""
    row_terms, column_terms = (
        min(max(axis.size, axis.output_size), 2 * axis.tap_count + axis.stride) * axis.tap_count
        for axis in window.axes
    )
    return (
        max(row_terms, column_terms) * terms_per_tap <= _MAX_TERMS_PER_AXIS
        and row_terms * column_terms * terms_per_tap <= _MAX_TERMS
    )


@cache_table
def build_stencils(
    window: Window, adjoint: bool, channel_count: int, terms_per_tap: int
) -> Stencils:
    """Return the stencils of the output positions or, if `adjoint`, of the input pixels.

    Offsets count the elements of a source that has `channel_count` channels. Each tap expands to
    `terms_per_tap` terms, which read consecutive channels.
    """
    rows, columns = (_build_axis_stencils(axis, window.circular, adjoint) for axis in window.axes)
    source_shape = window.output_shape if adjoint else window.image_shape
    source_width = source_shape[1]
    channel_offsets = np.arange(terms_per_tap)[:, None]
    stencil_terms = []
    for row_terms, column_terms in itertools.product(rows.terms, columns.terms):
        pixel_terms = row_terms[:, None] * (source_width, window.columns.tap_count) + column_terms
        terms = pixel_terms.reshape(-1, 1, 2) * (channel_count, terms_per_tap) + channel_offsets
        stencil_terms.append(terms.reshape(-1, 2))

    row_stencils = len(columns.terms) * rows.stencil_indices[:, None]
    stencil_indices = (row_stencils + columns.stencil_indices).ravel()
    origins = channel_count * (source_width * rows.origins[:, None] + columns.origins).ravel()
    order = np.argsort(stencil_indices, kind="stable")
    counts = np.column_stack([np.bincount(stencil_indices), list(map(len, stencil_terms))])
    return Stencils(
        pixels=make_readonly(np.stack([origins[order], order], axis=1)),
        terms=make_readonly(np.concatenate(stencil_terms)),
        starts=make_readonly(np.pad(counts.cumsum(axis=0), [(1, 0), (0, 0)])),
        source_size=channel_count * math.prod(source_shape),
    )


@jit_inline
def count_below(table: np.ndarray, limit: int) -> int:
    """Count the rows of one stencil's pixels or terms whose index or tap is below `limit`."""
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if table[middle, 1] < limit else (low, middle)
    return low


@jit_kernel
def sort_by_stencil(table: Stencils, first: int, count: int) -> SortedBlock:
    """Sort `count` result pixels of a batch, starting at index `first`, by their stencil.

    Return rows of (origin in the raveled source batch, pixel index minus `first`), and the first
    row of each stencil, followed by `count`.
    """
    rows = np.empty((count, 2), np.int64)
    row_starts = np.zeros(len(table.starts), np.uint64)
    first_image, first_pixel = divmod(first, len(table.pixels))
    row = np.uint64(0)
    for stencil in range(len(row_starts) - 1):
        pixels = table.pixels[table.starts[stencil, 0] : table.starts[stencil + 1, 0]]
        i = count_below(pixels, first_pixel)
        source_offset = first_image * table.source_size
        index_offset = -first_pixel
        while True:
            if i == len(pixels):  # continue with the next image
                i = 0
                source_offset += table.source_size
                index_offset += len(table.pixels)
            if index_offset + pixels[np.uint64(i), 1] >= count:
                break
            rows[row, 0] = source_offset + pixels[np.uint64(i), 0]
            rows[row, 1] = index_offset + pixels[np.uint64(i), 1]
            i += 1
            row += np.uint64(1)
        row_starts[stencil + 1] = row
    return rows, row_starts


@jit_kernel
def get_stencil(table: Stencils, block: SortedBlock, stencil: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `block` that use `stencil`, and its terms."""
    rows, row_starts = block
    terms = table.terms[table.starts[stencil, 1] : table.starts[stencil + 1, 1]]
    return rows[row_starts[stencil] : row_starts[stencil + 1]], terms
