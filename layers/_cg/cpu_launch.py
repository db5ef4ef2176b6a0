"""Selects the CPU kernels of the Clebsch-Gordan product, and divides their work into tasks.

Arrays are real rows, one per example. `y` is None for the product of `x` with itself. The tasks
depend on the problem size alone, so that the number of threads never changes the order of a sum.
"""

from collections.abc import Iterator

import numpy as np

from orthoharm import backend
from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import as_kernel_input
from orthoharm.backend.parallel.pool import run_parts
from orthoharm.backend.validation import check_memory
from orthoharm.layers._cg import cpu_batched, cpu_small_batch
from orthoharm.layers._cg.plan import BLOCK_PAIRS, MAX_PARTS, Partition, Plan, get_output_size

_MAX_CHUNK_BYTES = 2**20  # a chunk's packed tiles should fit in one core's cache
_MAX_CHUNK_TILES = 8
_MAX_CHUNKS_PER_LAUNCH = 64  # each chunk of a launch has its own partial sums
_MIN_TASK_OPERATIONS = 50_000  # vector operations that outweigh the cost of starting a task
_PACKING_OPERATIONS_PER_ROW = 16  # vector operations to pack one row of a tile
_MAX_STRIPS_PER_BLOCK = 1.5  # the break-even point of the small-batch kernels against one tile
_SMALL_BATCH_EXAMPLES_PER_TILE = 4  # examples that cost about as much as a tile, for threading


def _is_small_batch(plan: Plan, x: np.ndarray) -> bool:
    """Return whether computing the examples one at a time costs less than computing one tile."""
    block_count = len(plan.tables[0])
    # On average, the last strip of a pairing is half empty.
    strip_count = plan.pairing_count / 2 + block_count * BLOCK_PAIRS / simd.count_lanes(x.dtype)
    return plan.has_mixing and 0 < len(x) * strip_count < _MAX_STRIPS_PER_BLOCK * block_count


def _choose_part_count(plan: Plan, chunk_count: int, tiles_per_chunk: float) -> int:
    """Return the number of parts into which to divide the blocks, a power of two."""
    limit = min(MAX_PARTS / chunk_count, plan.cost * tiles_per_chunk / _MIN_TASK_OPERATIONS)
    max_part_count = max(int(limit), 1) if plan.has_mixing else 1
    return 1 << (max_part_count.bit_length() - 1)


def _partition_small_batch(plan: Plan, x: np.ndarray) -> Partition:
    part_count = _choose_part_count(plan, 1, len(x) / _SMALL_BATCH_EXAMPLES_PER_TILE)
    return 1, part_count, plan.part_edges


def _partition_tiles(plan: Plan, x: np.ndarray) -> Partition:
    tile_count = -(-len(x) // simd.count_lanes(x.dtype))
    if not tile_count:
        return 0, 1, plan.part_edges
    tile_rows = 1 + 2 * get_output_size(plan.left_maps[0]) + get_output_size(plan.output_maps[0])
    tiles_in_cache = max(1, _MAX_CHUNK_BYTES // (tile_rows * simd.REGISTER_BYTES))
    chunk_count = -(-tile_count // min(_MAX_CHUNK_TILES, tiles_in_cache))
    part_count = _choose_part_count(plan, chunk_count, tile_count / chunk_count)
    # Every part packs all the rows, which must not dominate its cost.
    while part_count > 1 and plan.cost < _PACKING_OPERATIONS_PER_ROW * tile_rows * part_count**2:
        part_count //= 2
    return chunk_count, part_count, plan.part_edges


def _iterate_launches(partition: Partition, x: np.ndarray) -> Iterator[tuple[slice, Partition]]:
    """Yield the rows and the partition of each launch. Several launches imply a single part."""
    chunk_count, part_count, part_edges = partition
    lanes = simd.count_lanes(x.dtype)
    tile_count = -(-len(x) // lanes)
    for start in range(0, chunk_count, _MAX_CHUNKS_PER_LAUNCH):
        stop = min(start + _MAX_CHUNKS_PER_LAUNCH, chunk_count)
        row_start = tile_count * start // chunk_count * lanes
        row_stop = tile_count * stop // chunk_count * lanes
        yield slice(row_start, row_stop), (stop - start, part_count, part_edges)


def _sum_partials(partials: np.ndarray) -> np.ndarray:
    total: np.ndarray = partials[0] if len(partials) == 1 else partials.sum(axis=0)
    return total


def compute_product(
    plan: Plan, x: np.ndarray, y: np.ndarray | None, weights: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Return the product, scaled per channel and mixed."""
    is_small = y is None and _is_small_batch(plan, x)
    partition = _partition_small_batch(plan, x) if is_small else _partition_tiles(plan, x)
    chunk_count, part_count, _ = partition
    pack_output, unpack_output = plan.output_maps
    row_size = get_output_size(unpack_output)
    packed_size = get_output_size(pack_output)
    check_memory(len(x) * row_size * x.itemsize, "the Clebsch-Gordan product")
    out = backend.empty((part_count, len(x), row_size), x.dtype)
    x, weights, scale = map(as_kernel_input, (x, weights, scale))
    if is_small:
        inputs = (plan.left_maps[0], unpack_output), packed_size, x, weights, scale, False
        run_parts(cpu_small_batch.compute_product, part_count, plan.tables, partition, *inputs, out)
    else:
        maps = plan.left_maps[0], plan.right_maps[0], unpack_output
        right = x if y is None else as_kernel_input(y)
        arguments = plan.tables, partition, maps, packed_size, x, right, y is None, weights, scale
        run_parts(cpu_batched.compute_product, chunk_count * part_count, *arguments, out)
    return _sum_partials(out)


def compute_power(plan: Plan, x: np.ndarray) -> np.ndarray:
    """Return the squared norm of each channel of the product, summed over the batch."""
    x = as_kernel_input(x)
    pack = plan.left_maps[0]
    if _is_small_batch(plan, x):
        partition = _partition_small_batch(plan, x)
        out = np.zeros((1, 1, plan.channel_count), x.dtype)
        # In this mode the kernel reads no weights, and only the length of the scale.
        placeholder = as_kernel_input(np.empty(plan.channel_count + 1, x.dtype))
        inputs = (pack, plan.output_maps[1]), 0, x, placeholder, placeholder, True
        part_count = partition[1]
        run_parts(cpu_small_batch.compute_product, part_count, plan.tables, partition, *inputs, out)
        return out.ravel().astype(float)
    partition = _partition_tiles(plan, x)
    chunk_count, part_count, _ = partition
    sums = np.zeros((min(chunk_count, _MAX_CHUNKS_PER_LAUNCH), plan.channel_count))
    for rows, launch in _iterate_launches(partition, x):
        task_count = launch[0] * part_count
        run_parts(
            cpu_batched.accumulate_power, task_count, plan.tables, launch, pack, x[rows], sums
        )
    return _sum_partials(sums)


def compute_gradients(
    plan: Plan,
    x: np.ndarray,
    y: np.ndarray | None,
    weights: np.ndarray,
    scale: np.ndarray,
    g: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the cotangents of `x`, of `y` unless it is None, and of `weights`."""
    is_small = y is None and _is_small_batch(plan, x)
    partition = _partition_small_batch(plan, x) if is_small else _partition_tiles(plan, x)
    chunk_count, part_count, _ = partition
    factors = (x,) if y is None else (x, y)
    grad_factors = [backend.empty((part_count, *factor.shape), x.dtype) for factor in factors]
    grad_weights = backend.empty((min(chunk_count, _MAX_CHUNKS_PER_LAUNCH), len(weights)), x.dtype)
    grad_weights.fill(0)
    x, weights, scale, g = map(as_kernel_input, (x, weights, scale, g))
    pack_cotangents = plan.output_maps[0]
    if is_small:
        arguments = plan.tables, partition, (*plan.left_maps, pack_cotangents), x, weights, scale, g
        grad_x = grad_factors[0]
        run_parts(cpu_small_batch.compute_gradients, part_count, *arguments, grad_x, grad_weights)
        return _sum_partials(grad_x), grad_weights[0]
    maps = *plan.left_maps, *plan.right_maps, pack_cotangents
    right = x if y is None else as_kernel_input(y)
    for rows, launch in _iterate_launches(partition, x):
        inputs = plan.tables, launch, maps, x[rows], right[rows], y is None, weights, scale, g[rows]
        outputs = grad_factors[0][:, rows], grad_factors[-1][:, rows], grad_weights
        run_parts(cpu_batched.compute_gradients, launch[0] * part_count, *inputs, *outputs)
    return *map(_sum_partials, grad_factors), _sum_partials(grad_weights)
