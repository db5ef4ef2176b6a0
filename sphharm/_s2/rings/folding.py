"""The spectra of a pair of real rings in each lane, by one complex FFT of north + i south."""

from typing import Any, TypeAlias

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.simd import blocks
from orthoharm.backend.simd.blocks import conjugate, multiply_by_i
from orthoharm.sphharm._s2.rings import fft

View: TypeAlias = tuple[int, int, int]
"""``(row, stride, sine_offset)``, which locates one pair's spectra in a lane array.

Order m and parity p have the index ``2 m + p``. Its cosine part is at ``row + index * stride``, and
its sine part is `sine_offset` rows later.
"""


@jit_inline
def _store_spectrum(spectra: np.ndarray, view: View, index: int, z: Any) -> None:
    blocks.store_matrix(spectra, view[0] + index * view[1], view[2], 1, z)


@jit_inline
def _load_spectrum(spectra: np.ndarray, view: View, index: int) -> Any:
    return blocks.load_matrix(spectra, view[0] + index * view[1], view[2], 2, 1)


@jit_inline
def _get_bins(m: int, length: int) -> Any:
    """Return the FFT bins of the frequencies m and -m, for m up to `length`."""
    return np.uint64(m if m < length else 0), np.uint64(length - m if m else 0)


@jit_inline
def fold_pair(
    plan: fft.Plan, buffer: np.ndarray, weights: Any, lmax: int, spectra: np.ndarray, view: View
) -> None:
    """Transform the rings at ``plan.input_rows`` to spectra, with (north, south) `weights`."""
    fft.transform_in_place(plan, buffer)
    north_scale = 0.5 * weights[0]
    south_scale = 0.5 * weights[1]
    for m in range(lmax + 1):
        positive_bin, negative_bin = _get_bins(m, len(plan.roots))
        z = blocks.load(buffer, 2 * positive_bin, 2)
        mirror = conjugate(blocks.load(buffer, 2 * negative_bin, 2))
        north = north_scale * (z + mirror)
        south = south_scale * multiply_by_i(mirror - z)
        _store_spectrum(spectra, view, 2 * m, north + south)
        _store_spectrum(spectra, view, 2 * m + 1, north - south)


@jit_inline
def unfold_pair(
    plan: fft.Plan, buffer: np.ndarray, weight: Any, lmax: int, spectra: np.ndarray, view: View
) -> None:
    """Transform spectra to the rings at ``plan.output_rows``, times the vector `weight`."""
    scale = 0.5 * weight
    length = len(plan.roots)
    max_unaliased_order = min(lmax, (length - 1) // 2)
    blocks.store(buffer, 0, blocks.zero(buffer, 2))
    for m in range(max_unaliased_order + 1, length - max_unaliased_order):
        blocks.store(buffer, plan.input_rows[0, np.uint64(m)], blocks.zero(buffer, 2))
    for m in range(lmax + 1):
        even = _load_spectrum(spectra, view, 2 * m)
        odd = _load_spectrum(spectra, view, 2 * m + 1)
        north = scale * (even + odd)
        south = scale * (even - odd)
        z = conjugate(north) + multiply_by_i(conjugate(south))
        mirror = north + multiply_by_i(south)
        positive_bin, negative_bin = _get_bins(m, length)
        row = plan.input_rows[0, positive_bin]
        mirror_row = plan.input_rows[0, negative_bin]
        if 0 < m <= max_unaliased_order:
            blocks.store(buffer, row, z)
            blocks.store(buffer, mirror_row, mirror)
        else:
            blocks.store(buffer, row, blocks.load(buffer, row, 2) + z)
            blocks.store(buffer, mirror_row, blocks.load(buffer, mirror_row, 2) + mirror)
    fft.transform_in_place(plan, buffer)


@jit_inline
def shift_phases(phases: np.ndarray, sign: float, spectra: np.ndarray, view: View) -> None:
    """Multiply each order by its `phases` (orders, 2, lanes), conjugated if `sign` is -1."""
    for index in range(2 * len(phases)):
        cosine, sine = blocks.unstack(blocks.load(phases, index & ~1, 2))
        z = _load_spectrum(spectra, view, index)
        _store_spectrum(spectra, view, index, cosine * z + sign * sine * multiply_by_i(z))
