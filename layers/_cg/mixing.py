"""The product of a weight matrix with the channels of one degree's fragments.

``weights.T @ x`` is one very small matrix product per example. The CPU kernel transposes a tile of
examples into SIMD lanes, so that the tile needs only one product.
"""

import math
from contextlib import nullcontext

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array, simd
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.backend.jit.decorators import as_kernel_input, jit_kernel
from orthoharm.backend.parallel.pool import run_parts

_MIN_KERNEL_EXAMPLES = 64
_MIN_PART_EXAMPLES = 32
_MIN_PART_MULTIPLICATIONS = 2**18  # also the size from which BLAS would start its own threads
_MAX_PARTS = 8


@jit_kernel
def _multiply_tiles(
    part: int,
    thread: int,
    matrix: np.ndarray,
    rows: np.ndarray,
    other_rows: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Apply `matrix` to one part of `rows`, and add their products with `other_rows` to `sums`."""
    lanes = simd.get_lane_count(rows)
    in_tile = simd.allocate_lane_array(rows.shape[1], rows)
    out_tile = simd.allocate_lane_array(out.shape[1], rows)
    in_matrix = in_tile.reshape(matrix.shape[1], -1)
    out_matrix = out_tile.reshape(len(matrix), -1)
    tile_count = -(-len(rows) // lanes)
    total = sums[part].ravel()
    for tile in range(tile_count * part // len(sums), tile_count * (part + 1) // len(sums)):
        simd.read_tile(rows, tile * lanes, in_tile)
        np.dot(matrix, in_matrix, out_matrix)
        simd.write_tile(out_tile, out, tile * lanes)
        if len(other_rows):
            simd.read_tile(other_rows, tile * lanes, out_tile)
            products = np.dot(out_matrix, in_matrix.T).ravel()
            for i in range(len(total)):
                total[i] += products[i]


def _run_mixing_kernel(
    matrix: Array, x: Array, other: Array | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``matrix @ x``, and the partial sums of ``other @ x.mT`` over the examples."""
    example_count = math.prod(x.shape[:-2])
    example_cost = matrix.size * x.shape[-1]
    rows = as_kernel_input(x).reshape(example_count, -1)
    other_rows = rows[:0] if other is None else as_kernel_input(other).reshape(example_count, -1)
    out = backend.empty((*x.shape[:-2], len(matrix), x.shape[-1]), x.dtype)
    part_count = max(example_count * example_cost // _MIN_PART_MULTIPLICATIONS, 1)
    part_count = min(part_count, example_count // _MIN_PART_EXAMPLES, _MAX_PARTS)
    sums = np.zeros((part_count, 0 if other is None else len(matrix), matrix.shape[1]), x.dtype)
    inputs = as_kernel_input(matrix), rows, other_rows
    would_blas_thread = example_cost * simd.count_lanes(x.dtype) >= _MIN_PART_MULTIPLICATIONS
    with backend.serial_blas() if would_blas_thread else nullcontext():
        run_parts(_multiply_tiles, part_count, *inputs, out.reshape(example_count, -1), sums)
    return out, sums


@autodiff.primitive
def _mix_on_cpu(weights: Array, x: Array) -> Array:
    return _run_mixing_kernel(weights.T, x, None)[0]


def _compute_mixing_adjoint(g: Array, out: Array, weights: Array, x: Array) -> tuple[Array, Array]:
    if autodiff.is_traced(g, weights, x):
        return x @ g.swapaxes(-1, -2), weights @ g
    grad_x, partial_sums = _run_mixing_kernel(weights, g, x)
    return partial_sums.sum(axis=0), grad_x


_mix_on_cpu.define_joint_adjoint(_compute_mixing_adjoint)


def mix_channels(weights: Array, x: Array) -> Array:
    """Return ``weights.T @ x``, for `weights` (in, out) and fragments (..., in, 2l+1)."""
    is_real = weights.dtype.kind == x.dtype.kind == "f"
    is_large = weights.size and math.prod(x.shape[:-2]) >= _MIN_KERNEL_EXAMPLES
    if is_real and is_large and is_on_host(x):
        return _mix_on_cpu(weights, x)
    return matmul(weights.T, x)
