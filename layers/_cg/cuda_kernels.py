"""The CUDA kernels of the Clebsch-Gordan product. They read the tables that `plan` explains.

Packed arrays have shape ``(elements, examples)``, and adjacent threads take adjacent examples `n`,
so data accesses are coalesced and a warp shares each table read. Atomic additions make the last
bits of a result vary between runs.
"""

from typing import Any

from orthoharm.backend import Array
from orthoharm.backend.cuda import BLOCK_SIZE, share, thread
from orthoharm.layers._cg.plan import (
    BLOCK_PAIRS,
    CHANNEL,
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
)

_GROUP_SIZE = 16  # paths or channels that a thread holds at a time
_PADDED_GROUP_SIZE = _GROUP_SIZE + 1  # an odd row length avoids shared-memory bank conflicts


def apply_sparse_map(
    starts: Array, columns: Array, values: Array, source: Array, is_packing: bool, out: Array
) -> None:
    """Map rows, one per example, to a packed array if `is_packing`, and otherwise the reverse."""
    for item in share(0, out.size):
        row, n = divmod(item, len(source) if is_packing else len(out))
        total = out.dtype.type(0)
        for index in range(starts[row], starts[row + 1]):
            column = columns[index]
            total += values[index] * (source[n, column] if is_packing else source[column, n])
        if is_packing:
            out[row, n] = total
        else:
            out[n, row] = total


def _couple_pair(
    block: Array, order: Array, k: int, p: int, couplings: Array, x: Array, y: Array, n: int
) -> tuple[Any, Any]:
    """Return one order of the product of pair `p` of `block`, in the block's path `k`."""
    x_row = 2 * (block[LEFT + p] + order[LEFT_SHIFT])
    y_row = 2 * (block[RIGHT + p] + order[RIGHT_SHIFT])
    offset = order[COUPLINGS] + (k - order[SKIPPED_PATHS]) * order[TERM_COUNT]
    real = imag = x.dtype.type(0)
    for t in range(order[TERM_COUNT]):
        x_real, x_imag = x[x_row + 2 * t, n], x[x_row + 2 * t + 1, n]
        y_real, y_imag = y[y_row - 2 * t, n], y[y_row - 2 * t + 1, n]
        real += couplings[offset + t] * (x_real * y_real - x_imag * y_imag)
        imag += couplings[offset + t] * (x_real * y_imag + x_imag * y_real)
    return real, imag


def accumulate_product(
    blocks: Array,
    orders: Array,
    paths: Array,
    couplings: Array,
    max_orders: int,
    x: Array,
    y: Array,
    weights: Array,
    scale: Array,
    has_mixing: bool,
    out: Array,
) -> None:
    """Add the product to `out`, with a thread for each block, order and example."""
    z = thread.local.array((BLOCK_PAIRS, 2), x.dtype)
    for item in share(0, len(blocks) * max_orders * x.shape[1]):
        block_and_order, n = divmod(item, x.shape[1])
        block = blocks[block_and_order // max_orders]
        order_index = block[ORDERS] + block_and_order % max_orders
        if order_index >= block[ORDERS_END]:
            continue
        order = orders[order_index]
        for k in range(order[SKIPPED_PATHS], block[PATHS_END] - block[PATHS]):
            path = paths[block[PATHS] + k]
            entry = path[OUTPUT] + order[M] * path[WIDTH]
            for p in range(BLOCK_PAIRS):
                real, imag = _couple_pair(block, order, k, p, couplings, x, y, n)
                factor = scale[path[CHANNEL + p]]
                z[p, 0], z[p, 1] = real * factor, imag * factor
                if not has_mixing and path[CHANNEL + p] < len(scale) - 1:
                    row = 2 * (entry + path[WEIGHT_INDEX + p])
                    out[row, n], out[row + 1, n] = real, imag
            for c in range(path[WIDTH] if has_mixing else 0):
                real = imag = x.dtype.type(0)
                for p in range(BLOCK_PAIRS):
                    weight = weights[path[WEIGHT_INDEX + p] + c * path[WEIGHT_STRIDE]]
                    real += weight * z[p, 0]
                    imag += weight * z[p, 1]
                thread.atomic.add(out, (2 * (entry + c), n), real)
                thread.atomic.add(out, (2 * (entry + c) + 1, n), imag)


def _pull_back_mixing(
    path: Array, m: int, p: int, weights: Array, has_mixing: bool, g: Array, n: int
) -> tuple[Any, Any]:
    """Return the cotangent of order `m` of the scaled product of pair `p`."""
    entry = path[OUTPUT] + m * path[WIDTH]
    if not has_mixing:
        row = 2 * (entry + path[WEIGHT_INDEX + p])
        return g[row, n], g[row + 1, n]
    real = imag = g.dtype.type(0)
    for c in range(path[WIDTH]):
        weight = weights[path[WEIGHT_INDEX + p] + c * path[WEIGHT_STRIDE]]
        real += weight * g[2 * (entry + c), n]
        imag += weight * g[2 * (entry + c) + 1, n]
    return real, imag


def _accumulate_conjugate_product(
    out: Array, row: int, real: Any, imag: Any, z: Array, z_row: int, n: int
) -> None:
    """Add ``(real + i imag) * conj(z)`` atomically to the entry at `row` of `out`."""
    thread.atomic.add(out, (row, n), real * z[z_row, n] + imag * z[z_row + 1, n])
    thread.atomic.add(out, (row + 1, n), imag * z[z_row, n] - real * z[z_row + 1, n])


def accumulate_factor_gradients(
    blocks: Array,
    orders: Array,
    paths: Array,
    couplings: Array,
    max_orders: int,
    x: Array,
    y: Array,
    weights: Array,
    scale: Array,
    has_mixing: bool,
    g: Array,
    grad_x: Array,
    grad_y: Array,
) -> None:
    """Add to `grad_x` and `grad_y`, with a thread for each pair, order and example."""
    grad_paths = thread.local.array((_GROUP_SIZE, 2), x.dtype)
    for item in share(0, len(blocks) * max_orders * BLOCK_PAIRS * x.shape[1]):
        pair_and_order, n = divmod(item, x.shape[1])
        block_and_order, p = divmod(pair_and_order, BLOCK_PAIRS)
        block = blocks[block_and_order // max_orders]
        order_index = block[ORDERS] + block_and_order % max_orders
        if order_index >= block[ORDERS_END]:
            continue
        order = orders[order_index]
        x_row = 2 * (block[LEFT + p] + order[LEFT_SHIFT])
        y_row = 2 * (block[RIGHT + p] + order[RIGHT_SHIFT])
        first_path = block[PATHS] + order[SKIPPED_PATHS]
        for group_start in range(first_path, block[PATHS_END], _GROUP_SIZE):
            path_count = min(_GROUP_SIZE, block[PATHS_END] - group_start)
            for k in range(path_count):
                path = paths[group_start + k]
                real, imag = _pull_back_mixing(path, order[M], p, weights, has_mixing, g, n)
                factor = scale[path[CHANNEL + p]]
                grad_paths[k, 0], grad_paths[k, 1] = real * factor, imag * factor
            offset = order[COUPLINGS] + (group_start - first_path) * order[TERM_COUNT]
            for t in range(order[TERM_COUNT]):
                real = imag = x.dtype.type(0)
                for k in range(path_count):
                    coupling = couplings[offset + k * order[TERM_COUNT] + t]
                    real += coupling * grad_paths[k, 0]
                    imag += coupling * grad_paths[k, 1]
                _accumulate_conjugate_product(
                    grad_x, x_row + 2 * t, real, imag, y, y_row - 2 * t, n
                )
                _accumulate_conjugate_product(
                    grad_y, y_row - 2 * t, real, imag, x, x_row + 2 * t, n
                )


def reduce_channels(
    blocks: Array,
    orders: Array,
    paths: Array,
    couplings: Array,
    max_paths: int,
    x: Array,
    y: Array,
    scale: Array,
    g: Array,
    power_only: bool,
    out: Array,
) -> None:
    """Reduce each channel of the product over orders and examples, with a thread block for each.

    The result is the inner product with `g`, which is the cotangent of the weights, or with
    `power_only` the channel's squared norm.
    """
    sums = thread.local.array(_GROUP_SIZE, x.dtype)
    shared_sums = thread.shared.array((BLOCK_SIZE, _PADDED_GROUP_SIZE), x.dtype)
    thread_index = thread.threadIdx.x
    thread_count = thread.blockDim.x
    example_count = x.shape[1]
    for item in range(thread.blockIdx.x, len(blocks) * max_paths * BLOCK_PAIRS, thread.gridDim.x):
        block_and_path, p = divmod(item, BLOCK_PAIRS)
        block = blocks[block_and_path // max_paths]
        k = block_and_path % max_paths
        path_index = block[PATHS] + k
        if path_index >= block[PATHS_END] or paths[path_index, CHANNEL + p] >= len(scale) - 1:
            continue
        path = paths[path_index]
        sample_count = (block[ORDERS_END] - block[ORDERS]) * example_count
        for group_start in range(0, 1 if power_only else path[WIDTH], _GROUP_SIZE):
            channel_count = 1 if power_only else min(_GROUP_SIZE, path[WIDTH] - group_start)
            for c in range(_GROUP_SIZE):
                sums[c] = 0
            for sample in range(thread_index, sample_count, thread_count):
                order = orders[block[ORDERS] + sample // example_count]
                n = sample % example_count
                if k < order[SKIPPED_PATHS]:
                    continue
                real, imag = _couple_pair(block, order, k, p, couplings, x, y, n)
                row = 2 * (path[OUTPUT] + order[M] * path[WIDTH] + group_start)
                if power_only:
                    sums[0] += real * real + imag * imag
                    continue
                for c in range(_GROUP_SIZE):  # a constant trip count keeps the sums in registers
                    if c < channel_count:
                        sums[c] += real * g[row + 2 * c, n] + imag * g[row + 2 * c + 1, n]
            for c in range(_GROUP_SIZE):
                shared_sums[thread_index, c] = sums[c]
            thread.syncthreads()
            for c in range(thread_index, channel_count, thread_count):
                total = x.dtype.type(0)
                for other_thread in range(thread_count):
                    total += shared_sums[other_thread, c]
                if power_only:
                    out[path[CHANNEL + p]] = total
                else:
                    weight_index = path[WEIGHT_INDEX + p] + (group_start + c) * path[WEIGHT_STRIDE]
                    out[weight_index] = total * scale[path[CHANNEL + p]]
            thread.syncthreads()
