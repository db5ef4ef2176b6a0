"""The singular values of a convolution, from the SVDs of its Fourier blocks.

A Fourier transform along each periodic axis makes the matrix block-diagonal. If neither axis is
periodic, each group has one block, which is its dense matrix.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import cast_precision, is_on_host
from orthoharm.backend.parallel.pool import run_blas_tasks
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.backend.validation import check_memory
from orthoharm.layers._conv.window import Axis, Window

_MIN_TASK_MULTIPLICATIONS = 2**17  # outweigh waking a thread
_WORKSPACE_BYTES_PER_ENTRY = 24.0
_MIN_FREQUENCIES_PER_VALUE = 4  # from which it is faster to select blocks before their SVDs


def _get_period(axis: Axis, circular: bool) -> int:
    """Return the number of shifts along `axis` that commute with the convolution."""
    return axis.output_size if circular and axis.output_size * axis.stride == axis.size else 1


def get_periods(window: Window) -> tuple[int, int]:
    """Return the lengths of the Fourier transforms along the rows and the columns."""
    return _get_period(window.rows, window.circular), _get_period(window.columns, window.circular)


def normalize_in_double(x: Array) -> Array:
    """Return `x` untraced, in float64, and scaled to a largest magnitude of 1 unless it is zero."""
    x = cast_precision(autodiff.stop_gradient(x), np.dtype(np.float64))
    return x / (float(abs(x).max()) or 1.0)


def _build_symbols(axis: Axis, circular: bool, frequencies: np.ndarray) -> np.ndarray:
    """Return each tap as a matrix from pixels to outputs: (frequencies, outputs * pixels, taps).

    A periodic axis has one output and `stride` pixels per frequency. Any other is not transformed.
    """
    period = _get_period(axis, circular)
    cell_size = axis.size // period
    pixels = axis.compute_sources(circular)[: axis.output_size // period, None]
    is_read = (pixels >= 0) & (pixels % cell_size == np.arange(cell_size)[:, None])
    exponents = np.multiply.outer(frequencies, pixels // cell_size) % period
    twiddles = np.exp(2j * np.pi / period * exponents)
    symbols: np.ndarray = is_read * (twiddles if period > 2 else twiddles.real)
    return symbols.reshape(len(twiddles), -1, axis.tap_count)


@cache_table
def _build_frequency_tables(window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and column symbols of the blocks, and the block index of each frequency.

    Opposite frequencies have the same singular values, so they share a block.
    """
    periods = get_periods(window)
    frequencies = np.indices(periods).reshape(2, -1)
    opposites = np.asarray(np.ravel_multi_index(tuple(-frequencies), periods, mode="wrap"))
    representatives = np.minimum(np.arange(len(opposites)), opposites)
    kept, block_indices = np.unique(representatives, return_inverse=True)
    row_symbols = _build_symbols(window.rows, window.circular, frequencies[0, kept])
    column_symbols = _build_symbols(window.columns, window.circular, frequencies[1, kept])
    return make_readonly(row_symbols), make_readonly(column_symbols), make_readonly(block_indices)


def _map_on_pool(function: Callable[[Array], Any], matrices: Array) -> Any:
    """Compute ``function(matrices)`` with the first axis split among threads, as LAPACK cannot."""
    cost = matrices.size * (min(matrices.shape[-2:]) + 100)  # small matrices have a high overhead
    part_count = min(len(matrices), cost // _MIN_TASK_MULTIPLICATIONS, backend.thread_count())
    if part_count < 2 or not is_on_host(matrices):
        return function(matrices)
    parts: list[Any] = np.array_split(matrices, part_count)

    def compute_part(index: int) -> None:
        parts[index] = function(parts[index])

    run_blas_tasks(compute_part, part_count)
    if isinstance(parts[0], tuple):
        return tuple(map(np.concatenate, zip(*parts, strict=True)))
    return np.concatenate(parts)


_compute_svd_values = functools.partial(np.linalg.svd, compute_uv=False)


@autodiff.primitive
def _compute_svd(matrices: Array) -> tuple[Array, ...]:
    """Return (u, s, vh), of which only s is differentiable."""
    return tuple(_map_on_pool(functools.partial(np.linalg.svd, full_matrices=False), matrices))


def _compute_svd_adjoint(g: list[Array], out: tuple[Array, ...], matrices: Array) -> Array:
    grad_values = g[1]
    if autodiff.is_traced(matrices):
        return autodiff.vjp(_compute_svd_values, matrices)[1](grad_values)[0]
    u, _, vh = out
    return (u * grad_values[..., None, :]) @ vh


_compute_svd.define_adjoints(_compute_svd_adjoint)


def _select_largest_blocks(blocks: Array, count: int) -> np.ndarray:
    """Return the indices of the `count` blocks of largest norm, at half the cost of their SVDs."""
    wide = normalize_in_double(blocks)
    if wide.shape[-2] >= wide.shape[-1]:
        wide = wide.swapaxes(-1, -2)
    squares = _map_on_pool(lambda a: np.linalg.eigvalsh(a @ a.conj().swapaxes(-1, -2)), wide)
    return np.argsort(backend.to_host(squares[..., -1].max(axis=1)))[-count:]


def compute_block_singular_values(kernel: Array, window: Window, count: int) -> Array:
    """Return at least the `count` largest singular values, unsorted."""
    row_period, column_period = get_periods(window)
    # The sizes of the output and input images of one block.
    out_height = window.rows.output_size // row_period
    out_width = window.columns.output_size // column_period
    in_height = window.rows.size // row_period
    in_width = window.columns.size // column_period
    entries = out_height * out_width * in_height * in_width * math.prod(kernel.shape[2:])
    nbytes = _WORKSPACE_BYTES_PER_ENTRY * row_period * column_period * (entries + kernel.size)
    check_memory(nbytes, f"the spectrum on images of {window.image_shape}")

    row_symbols, column_symbols, block_indices = _build_frequency_tables(window)
    block_count = len(row_symbols)
    groups = window.groups
    row_size = in_width * kernel.shape[2]
    taps = kernel.reshape(*window.kernel_shape, -1)
    blocks = get_table_like(column_symbols, kernel)[:, None] @ taps
    blocks = get_table_like(row_symbols, kernel) @ blocks.reshape(block_count, len(taps), -1)
    blocks = blocks.reshape(block_count, out_height, in_height, out_width, row_size, groups, -1)
    blocks = blocks.transpose(0, 5, 1, 3, 6, 2, 4)
    blocks = blocks.reshape(block_count, groups, -1, in_height * row_size)
    if _MIN_FREQUENCIES_PER_VALUE * count <= block_count:
        selected = _select_largest_blocks(blocks, count)
        blocks = blocks[selected]
        block_indices = np.repeat(np.arange(count), np.bincount(block_indices)[selected])
    if autodiff.is_traced(blocks):
        values = _compute_svd(blocks)[1]
    else:
        values = _map_on_pool(_compute_svd_values, blocks)
    return values[block_indices].reshape(-1)
