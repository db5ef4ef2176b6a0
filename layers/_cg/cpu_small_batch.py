"""CPU kernels for batches too small to fill a tile, with one channel pair in each SIMD lane.

They read the tables of `plan` a *strip* at a time: as many blocks of the same two degrees as fit
in a vector. They support only the mixed product of fragments with themselves, as in `CGLayer`.
"""

from typing import TypeAlias

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.backend.simd import (
    REGISTER_BYTES,
    allocate_lane_array,
    load,
    load_masked,
    reduce_sum,
    splat,
    store,
    store_masked,
    transpose,
    zero,
)
from orthoharm.layers._cg.complex_lanes import (
    Complex,
    LaneArray,
    Vector,
    accumulate_conjugate_product,
    accumulate_real_product,
    axpy,
    clear_rows,
    load_complex,
    multiply_complex,
    scale_complex,
    store_complex,
)
from orthoharm.layers._cg.plan import (
    BLOCK_PAIRS,
    CHANNEL,
    COUPLINGS,
    LEFT,
    LEFT_SHIFT,
    LEFT_SIZE,
    ORDERS,
    ORDERS_END,
    OUTPUT,
    PATHS,
    PATHS_END,
    RIGHT,
    RIGHT_SHIFT,
    RIGHT_SIZE,
    SKIPPED_PATHS,
    TERM_COUNT,
    WEIGHT_INDEX,
    WEIGHT_STRIDE,
    WIDTH,
    M,
    Partition,
    SparseMap,
    Tables,
    get_task_ranges,
)

_Workspace: TypeAlias = tuple[np.ndarray, LaneArray, LaneArray, LaneArray, LaneArray]
"""A strip's pair count per path, a square transpose buffer, the factors u and v, and the terms."""
_GradientWorkspace: TypeAlias = tuple[LaneArray, LaneArray, LaneArray, LaneArray]
"""The cotangents of u, of v, of the paths and of the weights."""


@jit_inline
def _apply_sparse_map(sparse_map: SparseMap, source: np.ndarray, out: np.ndarray) -> None:
    starts, columns, values = sparse_map
    for row in range(len(out)):
        total = out.dtype.type(0)
        for index in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total += values[index] * source[np.uint64(columns[index])]
        out[row] = total


@jit_inline
def _accumulate_span(array: np.ndarray, index: int, count: int, vector: Vector) -> None:
    store_masked(array, index, count, load_masked(array, index, count) + vector)


@jit_inline
def _find_strip_end(
    tables: Tables, start: int, limit: int, channel_count: int, pair_counts: np.ndarray
) -> int:
    """Return the end of the strip from block `start`, and write its pair count for each path."""
    blocks = tables[0]
    paths = tables[2]
    end = start + 1
    while end < limit and blocks[end, ORDERS] == blocks[start, ORDERS]:
        end += 1
    path_count = blocks[start, PATHS_END] - blocks[start, PATHS]
    for k in range(path_count):
        pair_count = BLOCK_PAIRS * (end - start)
        while pair_count:  # omitted pairs come last
            path = blocks[start, PATHS] + (pair_count - 1) // BLOCK_PAIRS * path_count + k
            if paths[path, CHANNEL + (pair_count - 1) % BLOCK_PAIRS] < channel_count:
                break
            pair_count -= 1
        pair_counts[k] = pair_count
    return end


@jit_inline
def _gather_factors(
    strip: np.ndarray, side: int, size: int, x: np.ndarray, buffer: LaneArray, out: LaneArray
) -> None:
    """Copy the `size` entries of each pair's factor on one `side`, LEFT or RIGHT, to its lane."""
    lanes = len(buffer)
    for row in range(0, 2 * size, lanes):
        for lane in range(BLOCK_PAIRS * len(strip), lanes):
            store(buffer, lane, zero(buffer))
        for lane in range(BLOCK_PAIRS * len(strip)):
            start = 2 * strip[lane // BLOCK_PAIRS, side + lane % BLOCK_PAIRS] + row
            store(buffer, lane, load_masked(x, start, min(lanes, 2 * size - row)))
        transpose(buffer, 0, 0, out, row, 0)


@jit_inline
def _scatter_factors(
    strip: np.ndarray, side: int, size: int, g: LaneArray, buffer: LaneArray, out: LaneArray
) -> None:
    """Add the adjoint of `_gather_factors` to `out`, whose row i holds the elements from 2 i on.

    Overlapping updates of one array would stall, so `_sum_overlapping_rows` merges the rows later.
    """
    lanes = len(buffer)
    for row in range(0, 2 * size, lanes):
        transpose(g, row, 0, buffer, 0, 0)
        for lane in range(BLOCK_PAIRS * len(strip)):
            entry = strip[lane // BLOCK_PAIRS, side + lane % BLOCK_PAIRS] + row // 2
            store(out, entry, load(out, entry) + load(buffer, lane))


@jit_inline
def _sum_overlapping_rows(rows: LaneArray, out: np.ndarray) -> None:
    out[:] = 0
    for entry in range(len(rows)):
        count = min(rows.shape[1], len(out) - 2 * entry)
        _accumulate_span(out, 2 * entry, count, load(rows, entry))


@jit_inline
def _multiply_terms(u: LaneArray, v: LaneArray, order: np.ndarray, terms: LaneArray) -> None:
    for t in range(order[TERM_COUNT]):
        left = load_complex(u, order[LEFT_SHIFT] + t)
        right = load_complex(v, order[RIGHT_SHIFT] - t)
        store_complex(terms, t, multiply_complex(left, right))


@jit_inline
def _couple_terms(
    couplings: np.ndarray, offset: int, stride: int, count: int, terms: LaneArray
) -> Complex:
    """Return the sum over t of ``couplings[offset + t * stride] * terms[t]``."""
    z = zero(terms), zero(terms)
    for t in range(count):
        z = axpy(splat(couplings, offset + t * stride), load_complex(terms, t), z)
    return z


@jit_inline
def _multiply_example(
    tables: Tables,
    block_range: tuple[int, int],
    workspace: _Workspace,
    x: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    power_only: bool,
    outputs: tuple[LaneArray, np.ndarray],
) -> None:
    """Add one example's product to the lane sums or, with `power_only`, its squared norms."""
    blocks, orders, paths, couplings = tables[:4]
    pair_counts, buffer, u, v, terms = workspace
    lane_sums, power = outputs
    end = block_range[0]
    while end < block_range[1]:
        start = end
        limit = min(block_range[1], start + len(buffer) // BLOCK_PAIRS)
        end = _find_strip_end(tables, start, limit, len(scale) - 1, pair_counts)
        block = blocks[start]
        _gather_factors(blocks[start:end], LEFT, block[LEFT_SIZE], x, buffer, u)
        _gather_factors(blocks[start:end], RIGHT, block[RIGHT_SIZE], x, buffer, v)
        for order_index in range(block[ORDERS], block[ORDERS_END]):
            order = orders[order_index]
            first_coupling = order[COUPLINGS]
            term_count = order[TERM_COUNT]
            skipped_paths = order[SKIPPED_PATHS]
            _multiply_terms(u, v, order, terms)
            for k in range(skipped_paths, block[PATHS_END] - block[PATHS]):
                path = paths[block[PATHS] + k]
                pair_count = pair_counts[k]
                if not pair_count:
                    continue
                offset = first_coupling + (k - skipped_paths) * term_count
                z = _couple_terms(couplings, offset, 1, term_count, terms)
                if power_only:
                    _accumulate_span(power, path[CHANNEL], pair_count, z[0] * z[0] + z[1] * z[1])
                    continue
                z = scale_complex(load_masked(scale, path[CHANNEL], pair_count), z)
                entry = path[OUTPUT] + order[M] * path[WIDTH]
                weight_index = path[WEIGHT_INDEX]
                stride = path[WEIGHT_STRIDE]
                for c in range(path[WIDTH]):
                    weight = load_masked(weights, weight_index + c * stride, pair_count)
                    total = axpy(weight, z, load_complex(lane_sums, entry + c))
                    store_complex(lane_sums, entry + c, total)


@jit_inline
def _pull_back_example(
    tables: Tables,
    block_range: tuple[int, int],
    workspace: _Workspace,
    gradient_workspace: _GradientWorkspace,
    x: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    g: np.ndarray,
    grad_x_rows: LaneArray,
    grad_weights: np.ndarray,
) -> None:
    """Add one example's cotangents to `grad_x_rows` and `grad_weights`."""
    blocks, orders, paths, couplings, _, _, max_width = tables
    pair_counts, buffer, u, v, terms = workspace
    grad_u, grad_v, grad_paths, weight_sums = gradient_workspace
    end = block_range[0]
    while end < block_range[1]:
        start = end
        limit = min(block_range[1], start + len(buffer) // BLOCK_PAIRS)
        end = _find_strip_end(tables, start, limit, len(scale) - 1, pair_counts)
        block = blocks[start]
        path_count = block[PATHS_END] - block[PATHS]
        _gather_factors(blocks[start:end], LEFT, block[LEFT_SIZE], x, buffer, u)
        _gather_factors(blocks[start:end], RIGHT, block[RIGHT_SIZE], x, buffer, v)
        clear_rows(grad_u, len(grad_u))
        clear_rows(grad_v, len(grad_v))
        clear_rows(weight_sums, path_count * max_width)
        for order_index in range(block[ORDERS], block[ORDERS_END]):
            order = orders[order_index]
            first_coupling = order[COUPLINGS]
            term_count = order[TERM_COUNT]
            skipped_paths = order[SKIPPED_PATHS]
            _multiply_terms(u, v, order, terms)
            for k in range(skipped_paths, path_count):
                path = paths[block[PATHS] + k]
                pair_count = pair_counts[k]
                grad_z = zero(u), zero(u)
                if pair_count:
                    offset = first_coupling + (k - skipped_paths) * term_count
                    z = _couple_terms(couplings, offset, 1, term_count, terms)
                    entry = path[OUTPUT] + order[M] * path[WIDTH]
                    weight_index = path[WEIGHT_INDEX]
                    stride = path[WEIGHT_STRIDE]
                    for c in range(path[WIDTH]):
                        grad_entry = splat(g, 2 * (entry + c)), splat(g, 2 * (entry + c) + 1)
                        weight = load_masked(weights, weight_index + c * stride, pair_count)
                        grad_z = axpy(weight, grad_entry, grad_z)
                        accumulate_real_product(weight_sums, k * max_width + c, grad_entry, z)
                    grad_z = scale_complex(load_masked(scale, path[CHANNEL], pair_count), grad_z)
                store_complex(grad_paths, k - skipped_paths, grad_z)
            for t in range(term_count):  # the transposed couplings sum over the paths
                grad_term = _couple_terms(
                    couplings,
                    first_coupling + t,
                    term_count,
                    path_count - skipped_paths,
                    grad_paths,
                )
                u_entry = order[LEFT_SHIFT] + t
                v_entry = order[RIGHT_SHIFT] - t
                accumulate_conjugate_product(grad_u, u_entry, grad_term, load_complex(v, v_entry))
                accumulate_conjugate_product(grad_v, v_entry, grad_term, load_complex(u, u_entry))
        _scatter_factors(blocks[start:end], LEFT, block[LEFT_SIZE], grad_u, buffer, grad_x_rows)
        _scatter_factors(blocks[start:end], RIGHT, block[RIGHT_SIZE], grad_v, buffer, grad_x_rows)
        for k in range(path_count):
            path = paths[block[PATHS] + k]
            pair_count = pair_counts[k]
            if pair_count:
                factors = load_masked(scale, path[CHANNEL], pair_count)
                weight_index = path[WEIGHT_INDEX]
                stride = path[WEIGHT_STRIDE]
                for c in range(path[WIDTH]):
                    value = factors * load(weight_sums, k * max_width + c)
                    _accumulate_span(grad_weights, weight_index + c * stride, pair_count, value)


@jit_kernel
def _allocate_workspace(tables: Tables, like: np.ndarray) -> _Workspace:
    blocks, _, _, _, max_terms, max_paths, _ = tables
    lanes = REGISTER_BYTES // like.itemsize
    max_factor_size = blocks[-1, LEFT_SIZE]  # the last block has the largest degree
    factor_rows = -(-2 * max_factor_size // lanes) * lanes
    u = allocate_lane_array(factor_rows, like)
    v = allocate_lane_array(factor_rows, like)
    terms = allocate_lane_array(2 * max_terms, like)
    return np.empty(max_paths, np.int64), allocate_lane_array(lanes, like), u, v, terms


@jit_kernel
def compute_product(
    task: int,
    thread: int,
    tables: Tables,
    partition: Partition,
    maps: tuple[SparseMap, SparseMap],
    out_size: int,
    rows: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    power_only: bool,
    out: np.ndarray,
) -> None:
    """Write one part's contribution to the mixed product of `rows` to ``out[task]``.

    With `power_only`, add the squared norm of each channel of the product to ``out[0, 0]`` instead.
    """
    pack, unpack = maps
    block_range = get_task_ranges(task, partition, rows)[4]
    x = np.empty(len(pack[0]) - 1, rows.dtype)
    totals = np.empty(out_size, rows.dtype)
    workspace = _allocate_workspace(tables, x)
    lane_sums = allocate_lane_array(out_size, x)
    for example in range(len(rows)):
        _apply_sparse_map(pack, rows[example], x)
        clear_rows(lane_sums, out_size)
        outputs = lane_sums, out[0, 0]
        _multiply_example(tables, block_range, workspace, x, weights, scale, power_only, outputs)
        if not power_only:
            for row in range(out_size):
                totals[row] = reduce_sum(load(lane_sums, row))
            _apply_sparse_map(unpack, totals, out[task, example])


@jit_kernel
def compute_gradients(
    task: int,
    thread: int,
    tables: Tables,
    partition: Partition,
    maps: tuple[SparseMap, SparseMap, SparseMap],
    rows: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    cotangents: np.ndarray,
    grad_rows: np.ndarray,
    grad_weights: np.ndarray,
) -> None:
    """Write one part's cotangent of `rows` to ``grad_rows[task]``, and add to `grad_weights`."""
    pack, unpack, pack_cotangents = maps
    block_range = get_task_ranges(task, partition, rows)[4]
    max_paths, max_width = tables[5:]
    x = np.empty(len(pack[0]) - 1, rows.dtype)
    g = np.empty(len(pack_cotangents[0]) - 1, rows.dtype)
    workspace = _allocate_workspace(tables, x)
    factor_rows = len(workspace[2])
    gradient_workspace = (
        allocate_lane_array(factor_rows, x),
        allocate_lane_array(factor_rows, x),
        allocate_lane_array(2 * max_paths, x),
        allocate_lane_array(max_paths * max_width, x),
    )
    grad_x_rows = allocate_lane_array(len(x) // 2, x)
    grad_x = np.empty_like(x)
    for example in range(len(rows)):
        _apply_sparse_map(pack, rows[example], x)
        _apply_sparse_map(pack_cotangents, cotangents[example], g)
        clear_rows(grad_x_rows, len(grad_x_rows))
        _pull_back_example(
            tables,
            block_range,
            workspace,
            gradient_workspace,
            x,
            weights,
            scale,
            g,
            grad_x_rows,
            grad_weights[0],
        )
        _sum_overlapping_rows(grad_x_rows, grad_x)
        _apply_sparse_map(unpack, grad_x, grad_rows[task, example])
