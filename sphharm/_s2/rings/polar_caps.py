"""The Fourier stage of HEALPix's polar caps on the CPU, with a pair of rings in each lane.

The pairs of a cap all differ in length, so the lanes cannot share an FFT. They are summed directly
instead, over one quadrant and only the orders that are not negligible there. That costs a third of
the Legendre stage. A *tile* is one vector of pairs.
"""

from typing import Any, NamedTuple

import numpy as np

from orthoharm.backend import Array, simd
from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.simd import blocks
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.sphharm._s2.rings import geometry, legendre_cpu
from orthoharm.sphharm._s2.rings.geometry import Rings
from orthoharm.sphharm._s2.rings.legendre_cpu import LANES

_BLOCK_POINTS = 3 if simd.REGISTER_BYTES == 64 else 2  # quadrant points held in registers at once

# The columns of `Caps.pairs` and of `Caps.tiles`.
_LENGTH, _SHIFT, _NORTH_OFFSET, _SOUTH_OFFSET = range(4)
_FIRST_POINT, _POINT_COUNT, _ORDER_COUNT = range(3)

# A point has eight mirror images: phi, pi - phi, pi + phi and -phi, in the north and in the south.
# Their eight signed sums are indexed by (m % 2, parity, cosine or sine).
_SIGNS = np.einsum(
    "ps,ocq->opcsq",
    [[1, 1], [1, -1]],
    [[[1, 1, 1, 1], [1, -1, 1, -1]], [[1, -1, -1, 1], [1, 1, -1, -1]]],
).reshape(8, 8)
_to_signed_sums = blocks.make_linear_map(1.0 * _SIGNS)
_to_images = blocks.make_linear_map(1.0 * _SIGNS.T)


class Caps(NamedTuple):
    """The tables of the tiles that contain a ring of a cap."""

    pairs: np.ndarray
    """Per pair: its length, its shift, and its rings' offsets, with -1 for no southern ring."""
    tiles: np.ndarray
    """Per tile: its first row of `points`, its point count, and its count of active orders."""
    points: np.ndarray
    """A weight, and the cosine and the sine of the longitude, with shape (points, 3, lanes)."""


def count_tiles(rings: Rings) -> int:
    """Return the number of tiles, from the pole on, that contain a ring of reduced length."""
    return -(-(rings.longitude_count // 4 - 1) // LANES) if rings.grid == "healpix" else 0


@cache_table
def _get_tables(rings: Rings) -> Caps:
    tile_count = count_tiles(rings)
    _, lengths, shifts, offsets = geometry.get_layout(rings)
    north, south = (side[: tile_count * LANES] for side in geometry.get_pairs(rings)[1:])
    south_offsets = np.where(north == south, -1, offsets[south])
    pairs = np.transpose([lengths[north], shifts[north], offsets[north], south_offsets])

    lane_lengths = np.resize(lengths[north], (tile_count, LANES))
    lane_shifts = np.resize(shifts[north], (tile_count, LANES))
    quadrant_sizes = (lane_lengths // 4 + 1 - lane_shifts).max(axis=1)
    point_counts = -(-quadrant_sizes // _BLOCK_POINTS) * _BLOCK_POINTS
    first_points = np.cumsum(point_counts) - point_counts
    order_counts = legendre_cpu.count_active_orders(rings)[: tile_count * LANES : LANES]
    tiles = np.transpose([first_points, point_counts, order_counts])

    tile = np.repeat(np.arange(tile_count), point_counts)
    index_in_ring = (np.arange(len(tile)) - first_points[tile])[:, None]
    revolutions = (index_in_ring + lane_shifts[tile] / 2) / lane_lengths[tile]
    is_on_boundary = (revolutions == 0) | (revolutions == 0.25)  # its images coincide in pairs
    weights = np.where(is_on_boundary, 0.5, revolutions < 0.25)
    phi = 2 * np.pi * revolutions
    points = np.stack([weights, np.cos(phi), np.sin(phi)], axis=1)
    return Caps(*map(make_readonly, (pairs, tiles, points)))


@jit_inline
def _load_phases(points: np.ndarray, point: int, first_order: int) -> Any:
    """Return the weighted cosine and sine of order 0 or 1, and the twiddle factor of order 2."""
    weight = blocks.load_matrix(points, 3 * point, 3, _BLOCK_POINTS, 1)
    cosine = blocks.load_matrix(points, 3 * point + 1, 3, _BLOCK_POINTS, 1)
    sine = blocks.load_matrix(points, 3 * point + 2, 3, _BLOCK_POINTS, 1)
    twiddle = cosine * cosine - sine * sine, cosine * sine + cosine * sine
    if first_order:
        return weight * cosine, weight * sine, twiddle
    return weight, weight - weight, twiddle


@jit_inline
def _apply_twiddle(cosine: Any, sine: Any, twiddle: Any) -> Any:
    return cosine * twiddle[0] - sine * twiddle[1], sine * twiddle[0] + cosine * twiddle[1]


@jit_inline
def _get_image_indices(pair: np.ndarray, side: int, j: int) -> Any:
    """Return the map indices of the four images of point `j`. `side` is 0 in the north, else 1."""
    length = pair[_LENGTH]
    offset = pair[_NORTH_OFFSET + side]
    mirror = length - j - pair[_SHIFT]
    indices = j, mirror - length // 2, j + length // 2, mirror if mirror < length else 0
    return offset + indices[0], offset + indices[1], offset + indices[2], offset + indices[3]


@jit_kernel
def _to_spectra(
    start: int, stop: int, caps: Caps, samples: np.ndarray, spectra: np.ndarray
) -> None:
    rows_per_map = 4 * spectra.shape[1]
    stride = spectra.shape[-1] // LANES
    images = simd.allocate_lane_array(8 * caps.tiles[-1, _POINT_COUNT], spectra)
    sums = simd.allocate_lane_array(rows_per_map, spectra)
    for task in range(start, stop):
        n, tile = divmod(task, len(caps.tiles))
        first_point = caps.tiles[tile, _FIRST_POINT]
        point_count = caps.tiles[tile, _POINT_COUNT]
        order_count = caps.tiles[tile, _ORDER_COUNT]
        for row in range(8 * point_count):
            simd.store(images, row, simd.zero(images))
        for lane in range(min(LANES, len(caps.pairs) - tile * LANES)):
            pair = caps.pairs[tile * LANES + lane]
            for side in range(1 + (pair[_SOUTH_OFFSET] >= 0)):
                for j in range(pair[_LENGTH] // 4 + 1 - pair[_SHIFT]):
                    for k, index in enumerate(_get_image_indices(pair, side, j)):
                        images[8 * j + 4 * side + k, lane] = samples[n, np.uint64(index)]
        for j in range(point_count):
            blocks.store(images, 8 * j, _to_signed_sums(blocks.load(images, 8 * j, 8)))
        for row in range(rows_per_map):
            simd.store(sums, row, simd.zero(sums))
        for j in range(0, point_count, _BLOCK_POINTS):
            for first_order in range(2):
                cosine, sine, twiddle = _load_phases(caps.points, first_point + j, first_order)
                image_row = 8 * j + 4 * first_order
                for m in range(first_order, order_count, 2):
                    for k, phase in enumerate((cosine, sine, cosine, sine)):
                        values = blocks.load_matrix(images, image_row + k, 8, _BLOCK_POINTS, 1)
                        total = blocks.add_rows(simd.load(sums, 4 * m + k), phase * values)
                        simd.store(sums, 4 * m + k, total)
                    cosine, sine = _apply_twiddle(cosine, sine, twiddle)
        for row in range(rows_per_map):
            simd.store(spectra, (rows_per_map * n + row) * stride + tile, simd.load(sums, row))


@jit_kernel
def _to_samples(start: int, stop: int, caps: Caps, spectra: np.ndarray, out: np.ndarray) -> None:
    rows_per_map = 4 * spectra.shape[1]
    stride = spectra.shape[-1] // LANES
    images = simd.allocate_lane_array(8 * caps.tiles[-1, _POINT_COUNT], out)
    terms = simd.allocate_lane_array(rows_per_map, out)
    for task in range(start, stop):
        n, tile = divmod(task, len(caps.tiles))
        first_point = caps.tiles[tile, _FIRST_POINT]
        point_count = caps.tiles[tile, _POINT_COUNT]
        order_count = caps.tiles[tile, _ORDER_COUNT]
        for row in range(4 * order_count):
            simd.store(terms, row, simd.load(spectra, (rows_per_map * n + row) * stride + tile))
        for j in range(0, point_count, _BLOCK_POINTS):
            for first_order in range(2):
                cosine, sine, twiddle = _load_phases(caps.points, first_point + j, first_order)
                even_cosine = even_sine = odd_cosine = odd_sine = blocks.zero(images, _BLOCK_POINTS)
                for m in range(first_order, order_count, 2):
                    even_cosine += simd.load(terms, 4 * m) * cosine
                    even_sine += simd.load(terms, 4 * m + 1) * sine
                    odd_cosine += simd.load(terms, 4 * m + 2) * cosine
                    odd_sine += simd.load(terms, 4 * m + 3) * sine
                    cosine, sine = _apply_twiddle(cosine, sine, twiddle)
                for k, total in enumerate((even_cosine, even_sine, odd_cosine, odd_sine)):
                    blocks.store_matrix(images, 8 * j + 4 * first_order + k, 8, 1, total)
        for j in range(point_count):
            blocks.store(images, 8 * j, _to_images(blocks.load(images, 8 * j, 8)))
        for lane in range(min(LANES, len(caps.pairs) - tile * LANES)):
            pair = caps.pairs[tile * LANES + lane]
            for side in range(1 + (pair[_SOUTH_OFFSET] >= 0)):
                offset = pair[_NORTH_OFFSET + side]
                for index in range(offset, offset + pair[_LENGTH]):
                    out[n, np.uint64(index)] = 0
                for j in range(pair[_LENGTH] // 4 + 1 - pair[_SHIFT]):
                    for k, index in enumerate(_get_image_indices(pair, side, j)):
                        out[n, np.uint64(index)] += images[8 * j + 4 * side + k, lane]


def transform_caps(x: Array, rings: Rings, to_samples: bool, out: np.ndarray) -> None:
    """Fill the caps' part of the spectra `out` from samples or, with `to_samples`, the adjoint."""
    caps = _get_tables(rings)
    cost = len(caps.points) * (100 + 4 * rings.lmax) // len(caps.tiles)
    kernel = _to_samples if to_samples else _to_spectra
    run_rows(kernel, len(x) * len(caps.tiles), cost, caps, x, out)
