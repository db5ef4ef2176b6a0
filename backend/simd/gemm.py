"""Matrix products inside kernels, which read the left factor in place through two index tables.

For row i and term k of the sum, the left factor's element is ``a.flat[rows[i, 0] + terms[k, 0]]``.
It multiplies row ``terms[k, 1]`` of the right factor, and adds to row ``rows[i, 1]`` of the result.
Such tables describe a matrix, its transpose or the patches of images, without a copy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import jit_function, jit_inline, jit_kernel
from orthoharm.backend.simd import blocks

MAX_TILE_VECTORS = 4 if simd.REGISTER_BYTES == 64 else 2
"""The number of vectors in a row of the widest register tile."""


def _make_microkernel(height: int, width: int) -> Callable[..., None]:
    """Return `multiply` for a range of columns, in register tiles of `height` x `width` vectors."""
    vector_count = height * width

    def multiply_columns(
        a: Any,
        rows: Any,
        terms: Any,
        b: Any,
        c: Any,
        addend: Any,
        prefetch_source: Any,
        column: int,
        column_count: int,
    ) -> None:
        for first_row in range(0, len(rows), height):
            starts = blocks.load_offsets(rows, first_row, 0, 1, height)
            sums = blocks.zero(a, vector_count)
            for term in range(len(terms)):
                k = np.uint64(term)  # unsigned, so that Numba omits the test for a negative index
                b_row = blocks.load_flat(b[0], terms[k, 1] * b[1] + column, width)
                sums += blocks.outer_at(a, starts, terms[k, 0], b_row)
                if prefetch_source is not None:  # each tile prefetches another vector of each row
                    offset = first_row // height % (width + 1) * simd.get_lane_count(a)
                    index = prefetch_source[1] + offset + term * prefetch_source[2]
                    simd.prefetch(prefetch_source[0], index)
            if len(addend[0]):
                starts = blocks.load_offsets(rows, first_row, 1, addend[1], height)
                sums += blocks.load_spans(addend[0], starts, column, column_count, width)
            c_starts = blocks.load_offsets(rows, first_row, 1, c[1], height)
            blocks.store_spans(c[0], c_starts, column, column_count, sums)

    multiply_columns.__qualname__ += f"_{height}x{width}"
    # Not inlined, since the caller's variables would cause register spills in the inner loop.
    return jit_function(multiply_columns)


_multiply_wide = _make_microkernel(6, MAX_TILE_VECTORS)
_multiply_medium = _make_microkernel(8, 2)
_multiply_narrow = _make_microkernel(8, 1)


@jit_inline
def multiply(
    a: Any,
    rows: Any,
    terms: Any,
    b: Any,
    c: Any,
    column_count: int,
    addend: Any,
    prefetch_source: Any,
) -> None:
    """Compute the first `column_count` columns of ``c = a @ b + addend``.

    `b`, `c` and `addend` are pairs of a flat array and its row stride in elements. The rows of `b`
    are read in whole vectors. `addend` may be `c`, a bias with stride 0, or an empty array.
    `prefetch_source` is None, or the (array, start, row stride) of the next call's right factor.
    """
    lane_count = simd.get_lane_count(a)
    column = 0
    while column < column_count:
        count = min(column_count - column, MAX_TILE_VECTORS * lane_count)
        if count > (MAX_TILE_VECTORS - 1) * lane_count:
            _multiply_wide(a, rows, terms, b, c, addend, prefetch_source, column, count)
        elif MAX_TILE_VECTORS > 2 and count > lane_count:
            count = min(count, 2 * lane_count)
            _multiply_medium(a, rows, terms, b, c, addend, None, column, count)
        else:
            _multiply_narrow(a, rows, terms, b, c, addend, None, column, count)
        column += count


@jit_kernel
def make_stride_table(count: int, stride: int) -> np.ndarray:
    """Return the `rows` or `terms` table of a plain matrix: ``(i * stride, i)`` for i < `count`."""
    table = np.empty((count, 2), np.int64)
    for i in range(count):
        table[i, 0] = i * stride
        table[i, 1] = i
    return table


@jit_inline
def transpose_block(source: Any, top: int, left: int, height: int, target: Any) -> None:
    """Set ``target[:, :height] = source[top : top + height, left : left + len(target)].T``."""
    lane_count = simd.get_lane_count(source)
    width = len(target)
    if min(height, width) < lane_count:
        for i in range(height):
            for j in range(width):
                target[j, i] = source[top + i, left + j]
        return
    for i in range(0, height, lane_count):
        for j in range(0, width, lane_count):
            # The last square blocks overlap the ones before.
            row = min(i, height - lane_count)
            column = min(j, width - lane_count)
            simd.transpose(source, top + row, left + column, target, column, row)
