"""CPU kernels that put one example in each SIMD lane. A *tile* is one vector of examples.

`plan` explains the tables. For one block of four channel pairs and one order m, `_multiply_terms`
computes the terms ``x[m1] y[m - m1]``, and `_couple_terms` sums them into each degree. The sums
are consumed while they are in registers, so the product is never stored.
"""

from typing import TypeAlias

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.backend.simd import (
    allocate_lane_array,
    load,
    read_tile,
    reduce_sum,
    splat,
    store,
    write_tile,
    zero,
)
from orthoharm.layers._cg.complex_lanes import (
    Complex,
    LaneArray,
    Vector,
    accumulate_conjugate_product,
    accumulate_real_product,
    add_conjugate_product,
    axpy,
    clear_rows,
    load_complex,
    multiply_complex,
    scale_complex,
    store_complex,
)
from orthoharm.layers._cg.plan import (
    BLOCK_PAIRS,
    BOTH_COMPONENTS,
    CHANNEL,
    COMPONENT,
    COUPLINGS,
    LEFT,
    LEFT_SHIFT,
    ORDERS,
    ORDERS_END,
    OUTPUT,
    PATHS,
    PATHS_END,
    RIGHT,
    RIGHT_SHIFT,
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

# One item for each pair of a block. Unlike arrays, tuples stay in registers.
_BlockIndices: TypeAlias = tuple[int, int, int, int]
_BlockValues: TypeAlias = tuple[Complex, Complex, Complex, Complex]


@jit_inline
def _read_indices(table: np.ndarray, row: int, column: int) -> _BlockIndices:
    r = np.uint64(row)  # an unsigned index needs no test for wraparound
    return table[r, column], table[r, column + 1], table[r, column + 2], table[r, column + 3]


@jit_inline
def _gather_values(array: LaneArray, entry: int, offsets: _BlockIndices) -> _BlockValues:
    return (
        load_complex(array, entry + offsets[0]),
        load_complex(array, entry + offsets[1]),
        load_complex(array, entry + offsets[2]),
        load_complex(array, entry + offsets[3]),
    )


@jit_inline
def _scale_values(scale: np.ndarray, channels: _BlockIndices, z: _BlockValues) -> _BlockValues:
    return (
        scale_complex(splat(scale, channels[0]), z[0]),
        scale_complex(splat(scale, channels[1]), z[1]),
        scale_complex(splat(scale, channels[2]), z[2]),
        scale_complex(splat(scale, channels[3]), z[3]),
    )


@jit_inline
def _multiply_terms(
    x: LaneArray,
    y: LaneArray,
    x_starts: _BlockIndices,
    y_starts: _BlockIndices,
    x_shift: int,
    y_shift: int,
    term_count: int,
    terms: LaneArray,
) -> None:
    """Set ``terms[t, p] = x[x_starts[p] + x_shift + t] * y[y_starts[p] + y_shift - t]``."""
    for t in range(term_count):
        for p in range(BLOCK_PAIRS):
            u = load_complex(x, x_starts[p] + x_shift + t)
            v = load_complex(y, y_starts[p] + y_shift - t)
            store_complex(terms, BLOCK_PAIRS * t + p, multiply_complex(u, v))


@jit_inline
def _pull_back_term(
    x: LaneArray,
    y: LaneArray,
    x_starts: _BlockIndices,
    y_starts: _BlockIndices,
    x_shift: int,
    y_shift: int,
    g: _BlockValues,
    grad_x: LaneArray,
    grad_y: LaneArray,
) -> None:
    """Add to `grad_x` and `grad_y` the contribution of one term, whose cotangent is `g`."""
    if x_starts[0] == x_starts[1] == x_starts[2] == x_starts[3]:
        # The common case. Sum in a register, since four updates of one address would serialise.
        x_entry = x_starts[0] + x_shift
        u = load_complex(x, x_entry)
        grad_u = zero(x), zero(x)
        for p in range(BLOCK_PAIRS):
            y_entry = y_starts[p] + y_shift
            grad_u = add_conjugate_product(g[p], load_complex(y, y_entry), grad_u)
            accumulate_conjugate_product(grad_y, y_entry, g[p], u)
        previous = load_complex(grad_x, x_entry)
        store_complex(grad_x, x_entry, (previous[0] + grad_u[0], previous[1] + grad_u[1]))
        return
    for p in range(BLOCK_PAIRS):
        x_entry = x_starts[p] + x_shift
        y_entry = y_starts[p] + y_shift
        accumulate_conjugate_product(grad_x, x_entry, g[p], load_complex(y, y_entry))
        accumulate_conjugate_product(grad_y, y_entry, g[p], load_complex(x, x_entry))


@jit_inline
def _couple_terms(
    couplings: np.ndarray, offset: int, stride: int, count: int, terms: LaneArray
) -> _BlockValues:
    """Return the sum over t of ``couplings[offset + t * stride] * terms[t, p]``, for each p."""
    z0 = z1 = z2 = z3 = zero(terms), zero(terms)
    for t in range(count):
        coupling = splat(couplings, offset + t * stride)
        z0 = axpy(coupling, load_complex(terms, BLOCK_PAIRS * t), z0)
        z1 = axpy(coupling, load_complex(terms, BLOCK_PAIRS * t + 1), z1)
        z2 = axpy(coupling, load_complex(terms, BLOCK_PAIRS * t + 2), z2)
        z3 = axpy(coupling, load_complex(terms, BLOCK_PAIRS * t + 3), z3)
    return z0, z1, z2, z3


@jit_inline
def _gather_block_weights(
    paths: np.ndarray,
    path_start: int,
    path_stop: int,
    weights: np.ndarray,
    scale: np.ndarray,
    block_weights: np.ndarray,
) -> None:
    """Copy a block's weights, times their scales, in the order in which each tile reads them."""
    offset = 0
    for path in range(path_start, path_stop):
        channels = _read_indices(paths, path, CHANNEL)
        weight_indices = _read_indices(paths, path, WEIGHT_INDEX)
        factors = scale[channels[0]], scale[channels[1]], scale[channels[2]], scale[channels[3]]
        for c in range(paths[path, WIDTH]):
            shift = c * paths[path, WEIGHT_STRIDE]
            for p in range(BLOCK_PAIRS):
                weight = weights[np.uint64(weight_indices[p] + shift)]
                block_weights[np.uint64(offset + p)] = factors[p] * weight
            offset += BLOCK_PAIRS


@jit_inline
def _scatter_weight_gradient(
    paths: np.ndarray,
    path_start: int,
    path_stop: int,
    lane_sums: LaneArray,
    scale: np.ndarray,
    grad_weights: np.ndarray,
) -> None:
    """Apply the adjoint of `_gather_block_weights` to the totals of `lane_sums`, and clear them."""
    offset = 0
    for path in range(path_start, path_stop):
        width = paths[path, WIDTH]
        stride = paths[path, WEIGHT_STRIDE]
        for p in range(BLOCK_PAIRS):
            channel = paths[path, CHANNEL + p]
            weight_index = paths[path, WEIGHT_INDEX + p]
            factor = scale[channel]
            is_included = channel < len(scale) - 1
            for c in range(width):
                row = offset + BLOCK_PAIRS * c + p
                if is_included:
                    index = np.uint64(weight_index + c * stride)
                    grad_weights[index] += factor * reduce_sum(load(lane_sums, row))
                store(lane_sums, row, zero(lane_sums))
        offset += BLOCK_PAIRS * width


@jit_inline
def _count_block_weights(paths: np.ndarray, path_start: int, path_stop: int) -> int:
    count = 0
    for path in range(path_start, path_stop):
        count += BLOCK_PAIRS * paths[path, WIDTH]
    return count


@jit_inline
def _get_components(z: _BlockValues, component: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the real parts of `z` for `component` 0, and its imaginary parts for 1."""
    if component:
        return z[0][1], z[1][1], z[2][1], z[3][1]
    return z[0][0], z[1][0], z[2][0], z[3][0]


@jit_inline
def _mix_values(
    z: _BlockValues,
    component: int,
    block_weights: np.ndarray,
    offset: int,
    out: LaneArray,
    entry: int,
    width: int,
) -> None:
    """Add weighted sums of `z` to one `component`, or both, of `width` entries of `out`."""
    if component >= 0:
        values = _get_components(z, component)
        for c in range(width):
            value = load(out, 2 * (entry + c) + component)
            for p in range(BLOCK_PAIRS):
                value += splat(block_weights, offset + BLOCK_PAIRS * c + p) * values[p]
            store(out, 2 * (entry + c) + component, value)
        return
    for c in range(width):
        total = load_complex(out, entry + c)
        for p in range(BLOCK_PAIRS):
            total = axpy(splat(block_weights, offset + BLOCK_PAIRS * c + p), z[p], total)
        store_complex(out, entry + c, total)


@jit_inline
def _pull_back_mixing(
    z: _BlockValues,
    component: int,
    block_weights: np.ndarray,
    offset: int,
    g: LaneArray,
    entry: int,
    width: int,
    lane_sums: LaneArray,
) -> _BlockValues:
    """Return the cotangent of `z`, and add the cotangent of `block_weights` to `lane_sums`."""
    zeros = zero(g)
    if component >= 0:
        values = _get_components(z, component)
        sum0 = sum1 = sum2 = sum3 = zeros
        for c in range(width):
            grad_value = load(g, 2 * (entry + c) + component)
            row = offset + BLOCK_PAIRS * c
            sum0 = sum0 + splat(block_weights, row) * grad_value
            sum1 = sum1 + splat(block_weights, row + 1) * grad_value
            sum2 = sum2 + splat(block_weights, row + 2) * grad_value
            sum3 = sum3 + splat(block_weights, row + 3) * grad_value
            for p in range(BLOCK_PAIRS):
                store(lane_sums, row + p, load(lane_sums, row + p) + grad_value * values[p])
        if component:
            return (zeros, sum0), (zeros, sum1), (zeros, sum2), (zeros, sum3)
        return (sum0, zeros), (sum1, zeros), (sum2, zeros), (sum3, zeros)
    grad0 = grad1 = grad2 = grad3 = zeros, zeros
    for c in range(width):
        grad_entry = load_complex(g, entry + c)
        row = offset + BLOCK_PAIRS * c
        grad0 = axpy(splat(block_weights, row), grad_entry, grad0)
        grad1 = axpy(splat(block_weights, row + 1), grad_entry, grad1)
        grad2 = axpy(splat(block_weights, row + 2), grad_entry, grad2)
        grad3 = axpy(splat(block_weights, row + 3), grad_entry, grad3)
        for p in range(BLOCK_PAIRS):
            accumulate_real_product(lane_sums, row + p, grad_entry, z[p])
    return grad0, grad1, grad2, grad3


@jit_inline
def _apply_sparse_map(
    sparse_map: SparseMap, source: LaneArray, source_offset: int, out: LaneArray, out_offset: int
) -> None:
    starts, columns, values = sparse_map
    for row in range(len(starts) - 1):
        total = zero(out)
        for index in range(starts[row], starts[row + 1]):
            total += splat(values, index) * load(source, source_offset + columns[np.uint64(index)])
        store(out, out_offset + row, total)


@jit_kernel
def _pack_tiles(sparse_map: SparseMap, rows: np.ndarray) -> LaneArray:
    """Transpose `rows`, one per example, into tiles, and apply `sparse_map` to each tile."""
    transposed = allocate_lane_array(rows.shape[1], rows)
    tile_size = len(sparse_map[0]) - 1
    tile_starts = range(0, len(rows), transposed.shape[1])
    out = allocate_lane_array(len(tile_starts) * tile_size, rows)
    for tile, first_row in enumerate(tile_starts):
        read_tile(rows, first_row, transposed)
        _apply_sparse_map(sparse_map, transposed, 0, out, tile * tile_size)
    return out


@jit_kernel
def _unpack_tiles(sparse_map: SparseMap, source: LaneArray, rows: np.ndarray) -> None:
    """Apply `sparse_map` to each tile of `source`, and transpose the result into `rows`."""
    transposed = allocate_lane_array(rows.shape[1], rows)
    tile_starts = range(0, len(rows), transposed.shape[1])
    for tile, first_row in enumerate(tile_starts):
        tile_offset = tile * (len(source) // len(tile_starts))
        _apply_sparse_map(sparse_map, source, tile_offset, transposed, 0)
        write_tile(transposed, rows, first_row)


@jit_kernel
def compute_product(
    task: int,
    thread: int,
    tables: Tables,
    partition: Partition,
    maps: tuple[SparseMap, SparseMap, SparseMap],
    out_size: int,
    left: np.ndarray,
    right: np.ndarray,
    is_square: bool,
    weights: np.ndarray,
    scale: np.ndarray,
    results: np.ndarray,
) -> None:
    """Write one part's contribution to the product, scaled and mixed if there are weights.

    `maps` pack the two factors and unpack the result, which has `out_size` rows per tile. If
    `is_square`, the right factor is `left` too.
    """
    blocks, orders, paths, couplings, max_terms, max_paths, max_width = tables
    pack_left, pack_right, unpack_output = maps
    _, part, tile_count, (start, stop), block_range = get_task_ranges(task, partition, left)
    x = _pack_tiles(pack_left, left[start:stop])
    y = x if is_square else _pack_tiles(pack_right, right[start:stop])
    x_size = len(x) // (2 * tile_count)
    y_size = len(y) // (2 * tile_count)
    terms = allocate_lane_array(2 * BLOCK_PAIRS * max_terms, x)
    out = allocate_lane_array(tile_count * out_size, x)
    block_weights = np.empty(BLOCK_PAIRS * max_paths * max_width, x.dtype)
    clear_rows(out, len(out))
    for block in range(block_range[0], block_range[1]):
        x_starts = _read_indices(blocks, block, LEFT)
        y_starts = _read_indices(blocks, block, RIGHT)
        path_start, path_stop = blocks[block, PATHS], blocks[block, PATHS_END]
        if max_width:
            _gather_block_weights(paths, path_start, path_stop, weights, scale, block_weights)
        for tile in range(tile_count):
            for order_index in range(blocks[block, ORDERS], blocks[block, ORDERS_END]):
                order = orders[order_index]
                x_shift = tile * x_size + order[LEFT_SHIFT]
                y_shift = tile * y_size + order[RIGHT_SHIFT]
                m = order[M]
                term_count = order[TERM_COUNT]
                first_coupling = order[COUPLINGS]
                first_path = path_start + order[SKIPPED_PATHS]
                _multiply_terms(x, y, x_starts, y_starts, x_shift, y_shift, term_count, terms)
                weight_offset = _count_block_weights(paths, path_start, first_path)
                for path in range(first_path, path_stop):
                    offset = first_coupling + (path - first_path) * term_count
                    z = _couple_terms(couplings, offset, 1, term_count, terms)
                    width = paths[np.uint64(path), WIDTH]
                    entry = tile * (out_size // 2) + paths[np.uint64(path), OUTPUT] + m * width
                    if max_width:
                        component = BOTH_COMPONENTS if m else paths[path, COMPONENT]
                        _mix_values(z, component, block_weights, weight_offset, out, entry, width)
                        weight_offset += BLOCK_PAIRS * width
                        continue
                    for p in range(BLOCK_PAIRS):
                        if paths[path, CHANNEL + p] < len(scale) - 1:
                            store_complex(out, entry + paths[path, WEIGHT_INDEX + p], z[p])
    _unpack_tiles(unpack_output, out, results[part, start:stop])


@jit_kernel
def accumulate_power(
    task: int,
    thread: int,
    tables: Tables,
    partition: Partition,
    pack: SparseMap,
    rows: np.ndarray,
    results: np.ndarray,
) -> None:
    """Add to ``results[chunk]`` the squared norm of each channel of `rows` times themselves."""
    blocks, orders, paths, couplings, max_terms, max_paths = tables[:6]
    chunk, _, tile_count, (start, stop), block_range = get_task_ranges(task, partition, rows)
    x = _pack_tiles(pack, rows[start:stop])
    x_size = len(x) // (2 * tile_count)
    out = results[chunk]
    terms = allocate_lane_array(2 * BLOCK_PAIRS * max_terms, x)
    lane_sums = allocate_lane_array(BLOCK_PAIRS * max_paths, x)
    for block in range(block_range[0], block_range[1]):
        x_starts = _read_indices(blocks, block, LEFT)
        y_starts = _read_indices(blocks, block, RIGHT)
        path_start, path_stop = blocks[block, PATHS], blocks[block, PATHS_END]
        clear_rows(lane_sums, BLOCK_PAIRS * (path_stop - path_start))
        for tile in range(tile_count):
            for order_index in range(blocks[block, ORDERS], blocks[block, ORDERS_END]):
                order = orders[order_index]
                x_shift = tile * x_size + order[LEFT_SHIFT]
                y_shift = tile * x_size + order[RIGHT_SHIFT]
                term_count = order[TERM_COUNT]
                first_coupling = order[COUPLINGS]
                skipped_paths = order[SKIPPED_PATHS]
                _multiply_terms(x, x, x_starts, y_starts, x_shift, y_shift, term_count, terms)
                for k in range(skipped_paths, path_stop - path_start):
                    offset = first_coupling + (k - skipped_paths) * term_count
                    z = _couple_terms(couplings, offset, 1, term_count, terms)
                    for p in range(BLOCK_PAIRS):
                        accumulate_real_product(lane_sums, BLOCK_PAIRS * k + p, z[p], z[p])
        for path in range(path_start, path_stop):
            for p in range(BLOCK_PAIRS):
                channel = paths[path, CHANNEL + p]
                if channel < len(out):
                    row = BLOCK_PAIRS * (path - path_start) + p
                    out[channel] += reduce_sum(load(lane_sums, row))


@jit_kernel
def compute_gradients(
    task: int,
    thread: int,
    tables: Tables,
    partition: Partition,
    maps: tuple[SparseMap, SparseMap, SparseMap, SparseMap, SparseMap],
    left: np.ndarray,
    right: np.ndarray,
    is_square: bool,
    weights: np.ndarray,
    scale: np.ndarray,
    cotangents: np.ndarray,
    grad_left: np.ndarray,
    grad_right: np.ndarray,
    grad_weights: np.ndarray,
) -> None:
    """Write one part's cotangents of the factors, and add to ``grad_weights[chunk]``.

    If `is_square`, the cotangents of both factors are summed in `grad_left`.
    """
    blocks, orders, paths, couplings, max_terms, max_paths, max_width = tables
    pack_left, unpack_left, pack_right, unpack_right, pack_cotangents = maps
    chunk, part, tile_count, (start, stop), block_range = get_task_ranges(task, partition, left)
    x = _pack_tiles(pack_left, left[start:stop])
    g = _pack_tiles(pack_cotangents, cotangents[start:stop])
    y = x if is_square else _pack_tiles(pack_right, right[start:stop])
    x_size = len(x) // (2 * tile_count)
    y_size = len(y) // (2 * tile_count)
    g_size = len(g) // (2 * tile_count)
    terms = allocate_lane_array(2 * BLOCK_PAIRS * max_terms, x)
    grad_paths = allocate_lane_array(2 * BLOCK_PAIRS * max_paths, x)
    block_weights = np.empty(BLOCK_PAIRS * max_paths * max_width, x.dtype)
    lane_sums = allocate_lane_array(len(block_weights), x)
    grad_x = allocate_lane_array(len(x), x)
    grad_y = grad_x if is_square else allocate_lane_array(len(y), x)
    for array in (lane_sums, grad_x, grad_y):
        clear_rows(array, len(array))
    for block in range(block_range[0], block_range[1]):
        x_starts = _read_indices(blocks, block, LEFT)
        y_starts = _read_indices(blocks, block, RIGHT)
        path_start, path_stop = blocks[block, PATHS], blocks[block, PATHS_END]
        if max_width:
            _gather_block_weights(paths, path_start, path_stop, weights, scale, block_weights)
        for tile in range(tile_count):
            for order_index in range(blocks[block, ORDERS], blocks[block, ORDERS_END]):
                order = orders[order_index]
                x_shift = tile * x_size + order[LEFT_SHIFT]
                y_shift = tile * y_size + order[RIGHT_SHIFT]
                m = order[M]
                term_count = order[TERM_COUNT]
                first_coupling = order[COUPLINGS]
                first_path = path_start + order[SKIPPED_PATHS]
                if max_width:  # the gradient of the weights needs the product again
                    _multiply_terms(x, y, x_starts, y_starts, x_shift, y_shift, term_count, terms)
                weight_offset = _count_block_weights(paths, path_start, first_path)
                for path in range(first_path, path_stop):
                    width = paths[np.uint64(path), WIDTH]
                    entry = tile * g_size + paths[np.uint64(path), OUTPUT] + m * width
                    if max_width:
                        offset = first_coupling + (path - first_path) * term_count
                        z = _couple_terms(couplings, offset, 1, term_count, terms)
                        component = BOTH_COMPONENTS if m else paths[path, COMPONENT]
                        grad_z = _pull_back_mixing(
                            z, component, block_weights, weight_offset, g, entry, width, lane_sums
                        )
                        weight_offset += BLOCK_PAIRS * width
                    else:
                        grad_z = _gather_values(g, entry, _read_indices(paths, path, WEIGHT_INDEX))
                        grad_z = _scale_values(scale, _read_indices(paths, path, CHANNEL), grad_z)
                    for p in range(BLOCK_PAIRS):
                        store_complex(grad_paths, BLOCK_PAIRS * (path - first_path) + p, grad_z[p])
                for t in range(term_count):  # the transposed couplings sum over the paths
                    grad_term = _couple_terms(
                        couplings,
                        first_coupling + t,
                        term_count,
                        path_stop - first_path,
                        grad_paths,
                    )
                    _pull_back_term(
                        x,
                        y,
                        x_starts,
                        y_starts,
                        x_shift + t,
                        y_shift - t,
                        grad_term,
                        grad_x,
                        grad_y,
                    )
        if max_width:
            _scatter_weight_gradient(
                paths, path_start, path_stop, lane_sums, scale, grad_weights[chunk]
            )
    _unpack_tiles(unpack_left, grad_x, grad_left[part, start:stop])
    if not is_square:
        _unpack_tiles(unpack_right, grad_y, grad_right[part, start:stop])
