"""The Fourier stage on any device, for rings of any lengths, through the array library's FFT.

On a ring of n samples, the orders m, m + n and -m are aliases, so several orders may share a bin.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from orthoharm import backend
from orthoharm.backend import Array
from orthoharm.backend.array_type import PlainArray
from orthoharm.backend.arrays import get_complex_dtype, is_on_host, view_as_real
from orthoharm.backend.cuda import share
from orthoharm.backend.parallel.pool import run_tasks
from orthoharm.backend.tables import cache_table, get_table_like
from orthoharm.sphharm._s2.rings import geometry
from orthoharm.sphharm._s2.rings.geometry import Rings

_MAX_SERIAL_SAMPLES = 2**18  # up to this, interpreter overhead outweighs the FFTs


class _Group(NamedTuple):
    """Rings of equal length, which one FFT call transforms."""

    length: int
    rings: slice
    spans: list[slice]
    """The contiguous ranges of their samples in a flattened map."""


@backend.RowKernel
def _read_bins(
    start: int,
    stop: int,
    bins: Array,
    north: Array,
    south: Array,
    lengths: Array,
    shifts: Array,
    order_count: int,
    out: Array,
) -> None:
    """Convert FFT `bins` to spectra, with one (map, order) in each row of `out`."""
    for row in share(start, stop):
        n = row // order_count
        m = row % order_count
        phase_length = 0  # the ring length for which cosine and sine were computed
        cosine, sine = 1.0, 0.0
        for j in range(out.shape[2]):
            north_cosine = north_sine = south_cosine = south_sine = 0.0
            if j < len(north):
                length = lengths[north[j]]
                k = m % length if m >= length else m
                sign = -1.0
                if 2 * k > length:
                    k = length - k
                    sign = 1.0
                north_cosine = float(bins[n, north[j], 2 * k])
                north_sine = sign * bins[n, north[j], 2 * k + 1]
                if south[j] != north[j]:
                    south_cosine = float(bins[n, south[j], 2 * k])
                    south_sine = sign * bins[n, south[j], 2 * k + 1]
                if shifts[north[j]]:
                    if length != phase_length:
                        phase_length = length
                        angle = math.pi * m / length
                        cosine, sine = math.cos(angle), math.sin(angle)
                    north_cosine, north_sine = (
                        north_cosine * cosine - north_sine * sine,
                        north_sine * cosine + north_cosine * sine,
                    )
                    south_cosine, south_sine = (
                        south_cosine * cosine - south_sine * sine,
                        south_sine * cosine + south_cosine * sine,
                    )
            out[row, 0, j] = north_cosine + south_cosine
            out[row, 1, j] = north_sine + south_sine
            out[row, 2, j] = north_cosine - south_cosine
            out[row, 3, j] = north_sine - south_sine


@backend.RowKernel
def _fill_bins(
    start: int, stop: int, spectra: Array, south: Array, lengths: Array, shifts: Array, out: Array
) -> None:
    """Convert `spectra` to FFT bins, with one (map, ring) in each row of `out`."""
    for row in share(start, stop):
        n = row // len(lengths)
        ring = row % len(lengths)
        is_north = ring < len(south)
        pair = ring if is_north else south[-1] + len(south) - 1 - ring
        odd_sign = 1.0 if is_north else -1.0
        length = lengths[ring]
        angle = math.pi * shifts[ring] / length
        step_cosine, step_sine = math.cos(angle), math.sin(angle)
        cosine, sine = 0.5, 0.0
        k = 0  # m modulo length
        for i in range(out.shape[1]):
            out[row, i] = 0
        for m in range(spectra.shape[1]):
            real = spectra[n, m, 0, pair] + odd_sign * spectra[n, m, 2, pair]
            imaginary = spectra[n, m, 1, pair] + odd_sign * spectra[n, m, 3, pair]
            real, imaginary = real * cosine + imaginary * sine, imaginary * cosine - real * sine
            negative_bin = length - k if k else 0
            if 2 * k <= length:
                out[row, 2 * k] += real
                out[row, 2 * k + 1] -= imaginary
            if 2 * negative_bin <= length:
                out[row, 2 * negative_bin] += real
                out[row, 2 * negative_bin + 1] += imaginary
            next_cosine = cosine * step_cosine - sine * step_sine
            sine = sine * step_cosine + cosine * step_sine
            cosine = next_cosine
            k = k + 1 if k + 1 < length else 0


@cache_table
def _get_groups(rings: Rings) -> tuple[_Group, ...]:
    """Return the equatorial belt as one group, followed by each pair of the polar caps."""
    lengths = geometry.get_layout(rings).lengths.tolist()
    offsets = [0, *itertools.accumulate(lengths)]
    belt_start = lengths.index(max(lengths))
    belt_stop = len(lengths) - belt_start
    belt_span = slice(offsets[belt_start], offsets[belt_stop])
    groups = [_Group(lengths[belt_start], slice(belt_start, belt_stop), [belt_span])]
    for north in range(belt_start):
        south = len(lengths) - 1 - north
        spans = [slice(offsets[ring], offsets[ring + 1]) for ring in (north, south)]
        groups.append(_Group(lengths[north], slice(north, south + 1, south - north), spans))
    return tuple(groups)


def _apply_to_groups(function: Callable[[_Group], None], rings: Rings, samples: Array) -> None:
    groups = _get_groups(rings)
    if is_on_host(samples) and samples.size > _MAX_SERIAL_SAMPLES:
        run_tasks(lambda i: function(groups[i]), len(groups))
        return
    for group in groups:
        function(group)


def to_spectra(samples: Array, rings: Rings, width: int) -> Array:
    """Transform rows of samples to spectra, whose axis of pairs is zero-padded to `width`."""
    map_count = len(samples)
    order_count = rings.lmax + 1
    bins_shape = map_count, rings.ring_count, rings.longitude_count // 2 + 1
    bins = np.empty(bins_shape, get_complex_dtype(samples.dtype), like=samples)

    def transform_group(group: _Group) -> None:
        values = np.concatenate([samples[:, span] for span in group.spans], axis=1)
        values = values.reshape(map_count, -1, group.length)
        bins[:, group.rings, : group.length // 2 + 1] = np.fft.rfft(values)

    _apply_to_groups(transform_group, rings, samples)
    layout = geometry.get_layout(rings)
    _, north, south = geometry.get_pairs(rings)
    spectra = _read_bins(
        view_as_real(bins),
        *(get_table_like(x, samples) for x in (north, south, layout.lengths, layout.shifts)),
        order_count,
        like=samples,
        shape=(map_count * order_count, 4, width),
        dtype=samples.dtype,
        cost=40 * width,
    )
    return spectra.reshape(map_count, order_count, 2, 2, width)


def to_samples(spectra: Array, rings: Rings) -> Array:
    """Apply the adjoint of `to_spectra`."""
    map_count, order_count = spectra.shape[:2]
    layout = geometry.get_layout(rings)
    south = geometry.get_pairs(rings).south
    real_bins = _fill_bins(
        spectra.reshape(map_count, order_count, 4, -1),
        *(get_table_like(x, spectra) for x in (south, layout.lengths, layout.shifts)),
        like=spectra,
        shape=(map_count * rings.ring_count, rings.longitude_count // 2 * 2 + 2),
        dtype=spectra.dtype,
        cost=20 * order_count,
    )
    bins = cast(PlainArray, real_bins).view(get_complex_dtype(spectra.dtype))
    bins = bins.reshape(map_count, rings.ring_count, -1)
    out = np.empty((map_count, geometry.count_samples(rings)), spectra.dtype, like=spectra)

    def transform_group(group: _Group) -> None:
        group_bins = bins[:, group.rings, : group.length // 2 + 1]
        values = np.fft.irfft(group_bins, group.length, norm="forward")
        for i, span in enumerate(group.spans):
            out[:, span] = values.reshape(map_count, len(group.spans), -1)[:, i]

    _apply_to_groups(transform_group, rings, out)
    return out
