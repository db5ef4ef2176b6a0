"""Launches the CUDA kernels of the Clebsch-Gordan product, with the interface of `cpu_launch`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from orthoharm.backend import Array, cuda
from orthoharm.layers._cg import cuda_kernels
from orthoharm.layers._cg.plan import BLOCK_PAIRS, Plan, SparseMap, get_output_size


def _pack_rows(sparse_map: SparseMap, rows: Array) -> Array:
    packed = np.empty((get_output_size(sparse_map), len(rows)), rows.dtype, like=rows)
    cuda.launch(cuda_kernels.apply_sparse_map, packed.size, *sparse_map, rows, True, packed)
    return packed


def _unpack_rows(sparse_map: SparseMap, packed: Array) -> Array:
    rows = np.empty((packed.shape[1], get_output_size(sparse_map)), packed.dtype, like=packed)
    cuda.launch(cuda_kernels.apply_sparse_map, rows.size, *sparse_map, packed, False, rows)
    return rows


def _pack_factors(plan: Plan, x: Array, y: Array | None) -> tuple[Array, Array]:
    left = _pack_rows(plan.left_maps[0], x)
    return left, left if y is None else _pack_rows(plan.right_maps[0], y)


def _launch_per_order(
    kernel: Callable[..., None], plan: Plan, threads_per_order: int, *arguments: Any
) -> None:
    """Launch `kernel` with `threads_per_order` threads for each order of each block."""
    thread_count = len(plan.tables[0]) * plan.max_orders * threads_per_order
    cuda.launch(kernel, thread_count, *plan.tables[:4], plan.max_orders, *arguments)


def _reduce_channels(
    plan: Plan, out_size: int, x: Array, y: Array, scale: Array, g: Array, power_only: bool
) -> Array:
    out = np.zeros(out_size, x.dtype, like=x)
    max_paths = plan.tables[5]
    thread_count = len(plan.tables[0]) * max_paths * BLOCK_PAIRS * cuda.BLOCK_SIZE
    inputs = *plan.tables[:4], max_paths, x, y, scale, g, power_only
    cuda.launch(cuda_kernels.reduce_channels, thread_count, *inputs, out)
    return out


def compute_product(plan: Plan, x: Array, y: Array | None, weights: Array, scale: Array) -> Array:
    """Return the product, scaled per channel and mixed."""
    pack_output, unpack_output = plan.output_maps
    out = np.zeros((get_output_size(pack_output), len(x)), x.dtype, like=x)
    inputs = *_pack_factors(plan, x, y), weights, scale, plan.has_mixing
    _launch_per_order(cuda_kernels.accumulate_product, plan, len(x), *inputs, out)
    return _unpack_rows(unpack_output, out)


def compute_power(plan: Plan, x: Array) -> Array:
    """Return the squared norm of each channel of the product, summed over the batch."""
    packed = _pack_rows(plan.left_maps[0], x)
    # In this mode the kernel reads no cotangent, and only the length of the scale.
    placeholder = np.empty(plan.channel_count + 1, x.dtype, like=x)
    power = _reduce_channels(plan, plan.channel_count, packed, packed, placeholder, packed, True)
    return power.astype(float)


def compute_gradients(
    plan: Plan, x: Array, y: Array | None, weights: Array, scale: Array, g: Array
) -> tuple[Array, ...]:
    """Return the cotangents of `x`, of `y` unless it is None, and of `weights`."""
    left, right = _pack_factors(plan, x, y)
    cotangent = _pack_rows(plan.output_maps[0], g)
    grad_left = np.zeros_like(left)
    grad_right = grad_left if y is None else np.zeros_like(right)
    arguments = left, right, weights, scale, plan.has_mixing, cotangent, grad_left, grad_right
    kernel = cuda_kernels.accumulate_factor_gradients
    _launch_per_order(kernel, plan, BLOCK_PAIRS * len(x), *arguments)
    grad_weights = _reduce_channels(plan, len(weights), left, right, scale, cotangent, False)
    grad_x = _unpack_rows(plan.left_maps[1], grad_left)
    if y is None:
        return grad_x, grad_weights
    return grad_x, _unpack_rows(plan.right_maps[1], grad_right), grad_weights
