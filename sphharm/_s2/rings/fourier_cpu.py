"""The Fourier stage of single maps on the CPU, in float64, with a pair of rings in each lane.

A *tile* is one vector of pairs.
"""

from typing import NamedTuple

import numpy as np

from orthoharm import backend
from orthoharm.backend import Array, simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.sphharm._s2.rings import fft, folding, geometry, legendre_cpu, polar_caps
from orthoharm.sphharm._s2.rings.geometry import Rings
from orthoharm.sphharm._s2.rings.legendre_cpu import LANES

_OPERATIONS_PER_LONGITUDE = 60  # of one tile, for the thread pool's cost estimate


class Belt(NamedTuple):
    """The tables of the tiles whose rings have the full length: all but those of `polar_caps`."""

    first_tile: int
    offsets: np.ndarray
    """The index of each ring's first sample, with shape (north or south, tiles, lanes)."""
    weights: np.ndarray
    """The weight of each ring, with the same shape. It is 0 for a southern ring that is absent."""
    phases: np.ndarray
    """``exp(i m phi)`` at the first samples, with shape (orders, 2, lanes); empty if phi is 0."""


@cache_table
def get_tables(rings: Rings, weighted: bool) -> tuple[Belt, fft.Plan]:
    """Return the kernels' tables, with `geometry.compute_pair_weights` if `weighted`."""
    _, north, south = geometry.get_pairs(rings)
    layout = geometry.get_layout(rings)
    first_tile = polar_caps.count_tiles(rings)
    weights = geometry.compute_pair_weights(rings) if weighted else np.ones(len(north))

    def split_into_tiles(*sides: np.ndarray) -> np.ndarray:
        padded = np.pad(sides, [(0, 0), (0, -len(north) % LANES)], mode="edge")
        return make_readonly(padded.reshape(2, -1, LANES)[:, first_tile:])

    # Shifts alternate along the belt, so they are the same in all its tiles.
    shifts = np.resize(layout.shifts[north[first_tile * LANES :][:2]], LANES)
    shifted_orders = np.arange((rings.lmax + 1) * shifts.any())
    angles = np.outer(shifted_orders, np.pi * shifts / rings.longitude_count)
    belt = Belt(
        first_tile,
        offsets=split_into_tiles(layout.offsets[north], layout.offsets[south]),
        weights=split_into_tiles(weights, weights * (north != south)),
        phases=make_readonly(np.stack([np.cos(angles), np.sin(angles)], axis=1)),
    )
    return belt, fft.get_plan(rings.longitude_count, np.dtype(float))


@jit_kernel
def fold_tiles(
    start: int, stop: int, belt: Belt, plan: fft.Plan, samples: np.ndarray, spectra: np.ndarray
) -> None:
    """Transform samples to spectra, for a range of the (map, tile) tasks."""
    buffer = simd.allocate_lane_array(fft.count_buffer_rows(plan), spectra)
    stride = spectra.shape[-1] // LANES
    tile_count = belt.offsets.shape[1]
    lmax = spectra.shape[1] - 1
    for task in range(start, stop):
        n, tile = divmod(task, tile_count)
        for side in range(2):
            offsets = belt.offsets[side, tile]
            simd.gather(samples, offsets, n * samples.shape[1], buffer, plan.input_rows[side])
        weights = simd.load(belt.weights, tile), simd.load(belt.weights, tile_count + tile)
        view = belt.first_tile + tile, 2 * stride, stride
        folding.fold_pair(plan, buffer, weights, lmax, spectra[n], view)
        folding.shift_phases(belt.phases, 1.0, spectra[n], view)


@jit_kernel
def unfold_tiles(
    start: int, stop: int, belt: Belt, plan: fft.Plan, spectra: np.ndarray, out: np.ndarray
) -> None:
    """Apply the adjoint of `fold_tiles`."""
    buffer = simd.allocate_lane_array(fft.count_buffer_rows(plan), out)
    stride = spectra.shape[-1] // LANES
    lmax = spectra.shape[1] - 1
    for task in range(start, stop):
        n, tile = divmod(task, belt.offsets.shape[1])
        view = belt.first_tile + tile, 2 * stride, stride
        weight = simd.load(belt.weights, tile)
        folding.shift_phases(belt.phases, -1.0, spectra[n], view)
        folding.unfold_pair(plan, buffer, weight, lmax, spectra[n], view)
        for side in (1, 0):  # north last, because an unpaired ring has the same offset on both
            offsets = belt.offsets[side, tile]
            simd.scatter(out, offsets, n * out.shape[1], buffer, plan.output_rows[side])


def to_spectra(samples: Array, rings: Rings, weighted: bool) -> np.ndarray:
    """Transform rows of samples to spectra, with the pairs' weights if `weighted`."""
    belt, plan = get_tables(rings, weighted)
    samples = as_kernel_input(samples)
    tile_count = belt.offsets.shape[1]
    spectra = legendre_cpu.allocate_spectra(len(samples), rings)
    spectra[..., (belt.first_tile + tile_count) * LANES : -LANES] = 0
    cost = _OPERATIONS_PER_LONGITUDE * rings.longitude_count
    run_rows(fold_tiles, len(samples) * tile_count, cost, belt, plan, samples, spectra)
    if belt.first_tile:
        polar_caps.transform_caps(samples, rings, to_samples=False, out=spectra)
    return spectra


def to_samples(spectra: Array, rings: Rings, weighted: bool) -> np.ndarray:
    """Apply the adjoint of `to_spectra`. It overwrites `spectra`."""
    belt, plan = get_tables(rings, weighted)
    out = backend.empty((len(spectra), geometry.count_samples(rings)), float)
    cost = _OPERATIONS_PER_LONGITUDE * rings.longitude_count
    run_rows(unfold_tiles, len(out) * belt.offsets.shape[1], cost, belt, plan, spectra, out)
    if belt.first_tile:
        polar_caps.transform_caps(spectra, rings, to_samples=True, out=out)
    return out
