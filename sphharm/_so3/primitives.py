"""The transform as autodiff primitives on blocks, and the choice of its kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array, simd
from orthoharm.backend.array_type import PlainArray
from orthoharm.backend.arrays import is_on_host, view_as_real
from orthoharm.backend.parallel.pool import run_tasks
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.backend.validation import check_memory
from orthoharm.sphharm._coefficients.bases import (
    compute_complex_weights,
    join_complex_parts,
    split_complex_parts,
)
from orthoharm.sphharm._coefficients.layout import Basis
from orthoharm.sphharm._so3 import array, batched_cpu
from orthoharm.sphharm._so3.tables import EulerGrid, get_block_offset, get_entry_index

_MAX_CHUNK_SAMPLES = 2**17  # of a pointwise task, so that they stay in the CPU cache
_MIN_CHUNK_SAMPLES = 2**15
_ARRAY_SAMPLE_COPIES = 6.0  # that the matrix products of `array` hold at once


@functools.lru_cache(maxsize=1024)
def _get_block_spans(lmax: int) -> list[tuple[slice, int]]:
    """Return each block's range in a column, and its size 2l+1."""
    return [
        (slice(get_block_offset(l), get_block_offset(l + 1)), 2 * l + 1) for l in range(lmax + 1)
    ]


def _view_as_blocks(columns: Array, lmax: int, batch_shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Return views of `columns` as blocks ``(*batch_shape, 2l+1, 2l+1)``."""
    rows = columns.T.reshape(*batch_shape, len(columns))
    spans = _get_block_spans(lmax)
    return tuple([rows[..., span].reshape(*batch_shape, size, size) for span, size in spans])


def _allocate_columns(lmax: int, signal_count: int, like: Array) -> Array:
    return backend.empty((get_block_offset(lmax + 1), signal_count), like.dtype, like=like)


def _copy_to_columns(blocks: Sequence[Array]) -> Array:
    """The inverse of `_view_as_blocks`."""
    lmax = len(blocks) - 1
    batch_shape = blocks[0].shape[:-2]
    signal_count = math.prod(batch_shape)
    if signal_count == 1:
        return np.concatenate(blocks, axis=None)[:, None]
    columns = _allocate_columns(lmax, signal_count, blocks[0])
    for view, block in zip(_view_as_blocks(columns, lmax, batch_shape), blocks, strict=True):
        view[...] = block
    return columns


@cache_table
def _get_basis_tables(lmax: int, to: Basis) -> tuple[np.ndarray, ...]:
    """Return ``U F U^H`` as two steps ``same * x + opposite * x[mirror]``, for m and for n."""
    l = np.repeat(np.arange(lmax + 1), np.arange(1, 2 * lmax + 2, 2) ** 2)
    m, n = np.divmod(np.arange(len(l)) - get_block_offset(l), 2 * l + 1) - l
    weights = np.array([compute_complex_weights(m), np.conj(compute_complex_weights(n))])
    if to == "real":
        weights = weights.conj()
        weights[:, 1] = np.conj(compute_complex_weights(-m)[1]), compute_complex_weights(-n)[1]
    mirrors = [get_entry_index(l, -m, n), get_entry_index(l, m, -n)]
    return make_readonly(weights[..., None]), make_readonly(mirrors)


def _change_basis(x: Array, lmax: int, to: Basis) -> Array:
    weights, mirrors = (get_table_like(table, x) for table in _get_basis_tables(lmax, to))
    for (same, opposite), mirror in zip(weights, mirrors, strict=True):
        x = same * x + opposite * np.take(x, mirror, axis=0)
    return x


def _uses_batched_kernels(columns: Array, grid: EulerGrid) -> bool:
    return is_on_host(columns) and batched_cpu.supports_input(grid, columns.shape[1], columns.dtype)


def _check_array_memory(signal_count: int, grid: EulerGrid, dtype: np.dtype) -> None:
    sample_bytes = signal_count * math.prod(grid.shape) * dtype.itemsize
    check_memory(_ARRAY_SAMPLE_COPIES * sample_bytes, "this batch on SO(3)")


def _synthesize_columns(columns: Array, signals: range, grid: EulerGrid, weighted: bool) -> Array:
    """Return the samples of the range `signals` of `columns`."""
    out = backend.empty((len(signals), *grid.shape), columns.dtype, like=columns)
    if _uses_batched_kernels(columns, grid):
        batched_cpu.to_samples(columns, signals.start, grid, weighted, out)
    elif signals:
        _check_array_memory(len(signals), grid, columns.dtype)
        array.to_samples(columns[:, signals.start : signals.stop], grid, weighted, out)
    return out


def _analyze_samples(
    samples: Array, signals: range, grid: EulerGrid, weighted: bool, out: Array
) -> None:
    """Fill the range `signals` of the columns `out` from their `samples`."""
    if _uses_batched_kernels(out, grid):
        batched_cpu.to_columns(samples, grid, weighted, out, signals.start)
    elif signals:
        _check_array_memory(len(signals), grid, samples.dtype)
        array.to_columns(samples, grid, weighted, out[:, signals.start : signals.stop])


def _run_in_chunks(process: Callable[[range], None], columns: Array, grid: EulerGrid) -> None:
    """Call `process` on ranges of `columns`, in parallel and sized for the cache if possible."""
    signals = range(columns.shape[1])
    if not _uses_batched_kernels(columns, grid):
        if signals:
            process(signals)
        return
    sample_count = math.prod(grid.shape)
    lanes = simd.count_lanes(columns.dtype)
    samples_per_thread = len(signals) * sample_count / backend.thread_count()
    chunk_samples = max(min(_MAX_CHUNK_SAMPLES, samples_per_thread), _MIN_CHUNK_SAMPLES)
    chunk_size = lanes * math.ceil(chunk_samples / (lanes * sample_count))
    starts = signals[::chunk_size]
    run_tasks(lambda i: process(signals[starts[i] : starts[i] + chunk_size]), len(starts))


@autodiff.primitive
def to_samples(*blocks: Array, grid: EulerGrid, weighted: bool, basis: Basis = "real") -> Array:
    """Synthesize `blocks` of one dtype or, with `weighted`, apply the adjoint of analysis."""
    x = _copy_to_columns(blocks)
    x = x if basis == "real" else _change_basis(x, grid.lmax, "real")
    real_columns = view_as_real(x)  # a complex signal becomes two real ones
    samples = _synthesize_columns(real_columns, range(real_columns.shape[1]), grid, weighted)
    if x.dtype.kind == "c":
        samples = join_complex_parts(samples.reshape(x.shape[1], 2, math.prod(grid.shape)))
    return samples.reshape(*blocks[0].shape[:-2], *grid.shape)


@autodiff.primitive
def to_blocks(
    samples: Array, *, grid: EulerGrid, weighted: bool, basis: Basis = "real"
) -> tuple[Array, ...]:
    """Apply the adjoint of `to_samples`. With `weighted`, this is the analysis."""
    rows = samples.reshape(-1, math.prod(grid.shape))
    real_samples = (split_complex_parts(rows) if rows.dtype.kind == "c" else rows).reshape(
        -1, *grid.shape
    )
    real_columns = _allocate_columns(grid.lmax, len(real_samples), real_samples)
    _analyze_samples(real_samples, range(len(real_samples)), grid, weighted, real_columns)
    x = cast(PlainArray, real_columns).view(samples.dtype)
    x = x if basis == "real" else _change_basis(x, grid.lmax, "complex")
    return _view_as_blocks(x, grid.lmax, samples.shape[:-3])


to_samples.define_joint_adjoint(lambda g, out, *blocks, **options: to_blocks(g, **options))
to_blocks.define_adjoints(
    lambda g, out, samples, **options: to_samples(*autodiff.fill_unused(g, out), **options)
)


@autodiff.primitive
def apply_pointwise(
    *blocks: Array, function: Callable[[Array], Array], in_grid: EulerGrid, out_grid: EulerGrid
) -> tuple[Array, ...]:
    """Fuse synthesis, `function` and analysis, on chunks of samples that are not stored."""
    columns = _copy_to_columns(blocks)
    out = _allocate_columns(out_grid.lmax, columns.shape[1], columns)

    def process_chunk(signals: range) -> None:
        samples = _synthesize_columns(columns, signals, in_grid, False)
        values = function(samples)
        if values.shape != samples.shape or values.dtype.kind == "c":  # kernels check no bounds
            raise ValueError(
                f"function must return one real value per sample; for shape {samples.shape} it "
                f"returned shape {values.shape} and dtype {values.dtype}"
            )
        _analyze_samples(values.astype(columns.dtype, copy=False), signals, out_grid, True, out)

    _run_in_chunks(process_chunk, columns, in_grid)
    return _view_as_blocks(out, out_grid.lmax, blocks[0].shape[:-2])


def _compute_pointwise_adjoint(
    g: list[Array],
    out: Any,
    *blocks: Array,
    function: Callable[..., Array],
    in_grid: EulerGrid,
    out_grid: EulerGrid,
) -> tuple[Array, ...]:
    def apply_pullback(samples: Array, cotangent: Array) -> Array:
        return autodiff.vjp(function, samples)[1](cotangent)[0]

    g = autodiff.fill_unused(g, out)
    if autodiff.is_traced(*g, *blocks):  # a higher derivative needs the unfused primitives
        samples = to_samples(*blocks, grid=in_grid, weighted=False)
        grad_samples = apply_pullback(samples, to_samples(*g, grid=out_grid, weighted=True))
        return tuple(to_blocks(grad_samples, grid=in_grid, weighted=False))
    columns = _copy_to_columns(blocks)  # each chunk is overwritten by its gradient
    cotangent_columns = _copy_to_columns(g)

    def process_chunk(signals: range) -> None:
        grad_samples = apply_pullback(
            _synthesize_columns(columns, signals, in_grid, False),
            _synthesize_columns(cotangent_columns, signals, out_grid, True),
        )
        _analyze_samples(grad_samples, signals, in_grid, False, columns)

    _run_in_chunks(process_chunk, columns, in_grid)
    return _view_as_blocks(columns, in_grid.lmax, blocks[0].shape[:-2])


apply_pointwise.define_joint_adjoint(_compute_pointwise_adjoint)
