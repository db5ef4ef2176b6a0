"""The generators L_k of rotation in the real basis, and the gradients that follow from them.

A rotation by the small vector w changes coefficients y by ``sum_k w_k L_k y``. A loss with
cotangent g therefore changes by ``w . t``, where the torque t is ``contract_generators(g, y)``.
The adjoints of harmonics and of rotations are both computed from the torque.
"""

import math
from typing import Any

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array, simd
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.cuda import share
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.simd import blocks
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.sphharm._coefficients.layout import infer_lmax

_MAX_TILE_COEFFICIENTS = 2**12  # with more, the tiles of g and y exceed the CPU cache


@cache_table
def _get_generator_entries(lmin: int, lmax: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (k, i, j) and values of the nonzero ``L_k[i, j]``, sorted by k."""
    l = np.repeat(np.arange(lmin, lmax + 1), np.arange(lmin, lmax + 1))
    m = np.arange(l.size) - (l * (l - 1) - lmin * (lmin - 1)) // 2  # 0 to l-1 in each degree
    center = l * (l + 1) - lmin * lmin
    ladder = np.sqrt((l - m) * (l + m + 1.0)) * np.where(m, 0.5, math.sqrt(0.5))
    entries = [  # one of each pair (i, j) and (j, i), since the matrices are antisymmetric
        (0, center + m, center - m - 1, ladder),
        (0, center + m + 1, center - m, ladder * (m > 0)),
        (1, center + m + 1, center + m, ladder),
        (1, center - m - 1, center - m, ladder * (m > 0)),
        (2, center - m - 1, center + m + 1, m + 1.0),
    ]
    columns = zip(*(np.broadcast_arrays(*entry) for entry in entries), strict=True)
    k, i, j, values = map(np.concatenate, columns)
    indices = np.stack([k, i, j], axis=1)[values != 0]
    return make_readonly(indices, np.int32), make_readonly(values[values != 0], dtype)


@backend.RowKernel
def _contract_generators_kernel(
    start: int, stop: int, g: Array, y: Array, indices: Array, values: Array, out: Array
) -> None:
    for row in share(start, stop):
        entry = 0
        for axis in range(3):
            total = out.dtype.type(0)
            while entry < len(values) and indices[entry, 0] == axis:
                i, j = indices[entry, 1], indices[entry, 2]
                total += values[entry] * (g[row, i] * y[row, j] - g[row, j] * y[row, i])
                entry += 1
            out[row, axis] = total


@backend.RowKernel
def _apply_generators_kernel(
    start: int, stop: int, w: Array, y: Array, indices: Array, values: Array, out: Array
) -> None:
    for row in share(start, stop):
        for i in range(y.shape[1]):
            out[row, i] = 0
        for entry in range(len(values)):
            i, j = indices[entry, 1], indices[entry, 2]
            weight = values[entry] * w[row, indices[entry, 0]]
            out[row, i] += weight * y[row, j]
            out[row, j] -= weight * y[row, i]


@jit_inline
def _select_maximum(a: Any, b: Any) -> Any:
    return simd.where_less(a, b, b, a)


@jit_inline
def _convert_torque_to_gradient(torque: np.ndarray, r: np.ndarray) -> None:
    """Overwrite the result of `contract_generators` with ``torque x r / |r|^2``; 0 if `r` is 0."""
    x, y, z = blocks.unstack(blocks.load(r, 0, 3))
    max_component = _select_maximum(
        simd.absolute(x), _select_maximum(simd.absolute(y), simd.absolute(z))
    )
    max_component = simd.where_equal(
        max_component, simd.zero(r), simd.full(max_component, math.inf), max_component
    )
    x, y, z = (
        simd.divide(x, max_component),
        simd.divide(y, max_component),
        simd.divide(z, max_component),
    )
    divisor = _select_maximum(x * x + y * y + z * z, simd.full(max_component, 1.0)) * max_component
    a, b, c = blocks.unstack(blocks.load(torque, 0, 3))
    simd.store(torque, 0, simd.divide(b * z - c * y, divisor))
    simd.store(torque, 1, simd.divide(c * x - a * z, divisor))
    simd.store(torque, 2, simd.divide(a * y - b * x, divisor))


@jit_inline
def _read_padded_tile(rows: np.ndarray, first_row: int, tile: np.ndarray) -> None:
    """Apply `simd.read_tile` to a `tile` that has at least one row per lane."""
    width = rows.shape[1]
    lanes = simd.get_lane_count(rows)
    if width < lanes <= (len(rows) - first_row - lanes) * width:
        # The loads extend into later rows, which exist, and fill the padding of the tile.
        simd.transpose(rows, first_row, 0, tile, 0, 0)
    else:
        simd.read_tile(rows, first_row, tile[:width])


@jit_kernel
def _direction_gradient_kernel(
    start: int,
    stop: int,
    g: np.ndarray,
    y: np.ndarray,
    r: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    lanes = simd.get_lane_count(out)
    g_tile = simd.allocate_lane_array(y.shape[1] + lanes, out)
    y_tile = simd.allocate_lane_array(y.shape[1] + lanes, out)
    torque = simd.allocate_lane_array(3, out)
    r_tile = simd.allocate_lane_array(lanes, out)
    for first_row in range(start * lanes, stop * lanes, lanes):
        _read_padded_tile(r, first_row, r_tile)
        _read_padded_tile(g, first_row, g_tile)
        _read_padded_tile(y, first_row, y_tile)
        entry = 0
        for axis in range(3):
            positive_sum = negative_sum = simd.zero(out)
            while entry < len(values) and indices[entry, 0] == axis:
                i, j = indices[entry, 1], indices[entry, 2]
                value = simd.splat(values, entry)
                positive_sum += value * simd.load(g_tile, i) * simd.load(y_tile, j)
                negative_sum += value * simd.load(g_tile, j) * simd.load(y_tile, i)
                entry += 1
            simd.store(torque, axis, positive_sum - negative_sum)
        _convert_torque_to_gradient(torque, r_tile)
        simd.write_tile(torque, out, first_row)


def _compute_direction_gradient_on_host(g: Array, y: Array, vectors: Array) -> np.ndarray:
    """Compute `compute_direction_gradient` in one pass, with one of `vectors` per SIMD lane."""
    tables = _get_generator_entries(0, infer_lmax(y.shape[-1]), y.dtype)
    lanes = simd.count_lanes(y.dtype)
    inputs = [as_kernel_input(x.reshape(-1, x.shape[-1])) for x in (g, y, vectors)]
    out = backend.empty(inputs[2].shape, y.dtype)
    tile_count = -(-len(out) // lanes)
    cost = lanes * (10 + 2 * y.shape[-1])
    run_rows(_direction_gradient_kernel, tile_count, cost, *inputs, *tables, out)
    return out.reshape(vectors.shape)


def _run_generator_kernel(
    kernel: backend.RowKernel, operand: Array, y: Array, lmin: int, out_width: int
) -> Array:
    indices, values = _get_generator_entries(lmin, infer_lmax(y.shape[-1], lmin), y.dtype)
    rows = (x.reshape(-1, x.shape[-1]) for x in (operand, y))
    shape = (math.prod(y.shape[:-1]), out_width)
    out = kernel(*rows, indices, values, like=y, shape=shape, dtype=y.dtype, cost=4 * len(indices))
    return out.reshape(*y.shape[:-1], out_width)


@autodiff.primitive
def contract_generators(g: Array, y: Array, lmin: int) -> Array:
    """Return the torque ``<g, L_k y>``, shape (..., 3), of real arrays with degrees from `lmin`."""
    return _run_generator_kernel(_contract_generators_kernel, g, y, lmin, 3)


@autodiff.primitive
def apply_generators(w: Array, y: Array, lmin: int) -> Array:
    """Return ``sum_k w_k L_k y``, for `w` (..., 3) and a real `y` with degrees from `lmin`."""
    return _run_generator_kernel(_apply_generators_kernel, w, y, lmin, y.shape[-1])


def compute_direction_gradient(g: Array, y: Array, vectors: Array) -> Array:
    """Return the cotangent of `vectors`, given their harmonics `y` and the cotangent `g` of `y`.

    Harmonics depend only on the direction of a vector r, so the result is ``torque x r / |r|^2``.
    Rescaling r first prevents overflow and underflow in the squares.
    """
    if (
        is_on_host(y)
        and y.shape[-1] <= _MAX_TILE_COEFFICIENTS
        and not autodiff.is_traced(g, y, vectors)
    ):
        return _compute_direction_gradient_on_host(g, y, vectors)
    # A product with ones sums a short axis faster than np.sum.
    ones = backend.ones((3, 1), vectors.dtype, vectors)
    scale = abs(autodiff.stop_gradient(vectors)) @ (ones / 4)  # the plain sum could overflow
    scaled = vectors / (scale + (scale == 0))
    divisor = (scaled * scaled) @ ones * scale + (scale == 0)
    return np.cross(contract_generators(g, y, 0), scaled) / divisor


contract_generators.define_adjoints(
    lambda w, out, g, y, lmin: apply_generators(w, y, lmin),
    lambda w, out, g, y, lmin: -apply_generators(w, g, lmin),
)
apply_generators.define_adjoints(
    lambda g, out, w, y, lmin: contract_generators(g, y, lmin),
    lambda g, out, w, y, lmin: -apply_generators(w, g, lmin),
)
