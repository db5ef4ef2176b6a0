"""Products of many small matrices, each with its own range of rows of a lane array.

Each element of a source or target vector takes two rows of the lane array. A matrix is packed into
panels of `_PANEL_HEIGHT` rows, whose sums stay in registers while the panel's values are read in
order. A panel omits its leading columns if they are negligible.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.simd import blocks
from orthoharm.backend.tables import make_readonly

_PANEL_HEIGHT = 6  # matrix rows; at two vectors each, the sums fill the registers of AVX2
_PREFETCH_ELEMENTS = 1024  # the distance between the values that are read and prefetched
_NEGLIGIBLE_EPSILONS = 1 / 16  # relative to the largest magnitude in the matrix
PADDING_ROWS = 2 * _PANEL_HEIGHT
"""The rows that one panel writes. A target of `multiply` needs this many after its last row."""


class Panels(NamedTuple):
    """Packed matrices, as `multiply` reads them."""

    spans: np.ndarray
    """For each panel, the start and the stop of its source rows, and its first target row."""
    values: np.ndarray
    """The columns of all panels, with shape (column_count, _PANEL_HEIGHT)."""


def pack_matrices(
    matrices: Iterable[tuple[np.ndarray, int, int]], dtype: np.dtype, adjoint: bool
) -> Panels:
    """Pack triples (matrix, first source row, first target row). Both rows must increase.

    With `adjoint`, the matrices are transposed, and source and target rows are swapped.
    """
    spans = []
    values = []
    for matrix, source_row, target_row in matrices:
        if adjoint:
            matrix = matrix.T
            source_row, target_row = target_row, source_row
        height, width = matrix.shape
        panel_count = -(-height // _PANEL_HEIGHT)
        padded = np.zeros((panel_count, _PANEL_HEIGHT, width), dtype)
        padded.reshape(panel_count * _PANEL_HEIGHT, width)[:height] = matrix
        magnitudes = abs(padded).max(axis=1)
        threshold = np.finfo(dtype).eps * _NEGLIGIBLE_EPSILONS * magnitudes.max(initial=0)
        is_kept = np.logical_or.accumulate(magnitudes > threshold, axis=1)
        values.append(padded.swapaxes(1, 2)[is_kept])
        stop = source_row + 2 * width
        for panel, column_count in enumerate(is_kept.sum(axis=1).tolist()):
            spans.append((stop - 2 * column_count, stop, target_row + PADDING_ROWS * panel))
    return Panels(make_readonly(spans), make_readonly(np.concatenate(values)))


@jit_inline
def multiply(panels: Panels, source: np.ndarray, target: np.ndarray) -> None:
    """Apply all matrices to `source`. Their padding gives zeros, which the next one overwrites."""
    index = 0
    for panel in range(len(panels.spans)):
        sums = blocks.zero(target, PADDING_ROWS)
        row = panels.spans[panel, 0]
        while row < panels.spans[panel, 1]:
            element = blocks.load(source, row, 2)
            sums += blocks.outer(panels.values, index, 1, _PANEL_HEIGHT, element)
            simd.prefetch(panels.values, index + _PREFETCH_ELEMENTS)
            index += _PANEL_HEIGHT
            row += 2
        blocks.store(target, panels.spans[panel, 2], sums)
