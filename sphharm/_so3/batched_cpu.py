"""The transform of many signals on the CPU, with a signal in each vector lane.

The sums over alpha and gamma are direct DFTs of the sums and differences of mirrored samples. At
the sizes that fit in memory on SO(3), that is faster than an FFT.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orthoharm.backend import Array, simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.simd import blocks, panels
from orthoharm.backend.simd.blocks import multiply_by_i
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.sphharm._so3.tables import (
    EulerGrid,
    build_wigner_table,
    compute_haar_weights,
    compute_phases,
    get_block_offset,
    get_entry_index,
)
from orthoharm.sphharm._special.wigner_recurrence import MAX_CACHED_TABLE_BYTES
from orthoharm.sphharm._tiles import run_tiles

_MIN_SIGNAL_COUNT = 3  # below this, too few lanes are filled
_GROUP_SIZE = 3  # DFT outputs computed at once; each has a cosine and a sine sum of two vectors
_GROUP_VECTORS = 2 * _GROUP_SIZE


class Dft(NamedTuple):
    """A cosine transform and a sine transform, from pairs of entries to pairs of entries."""

    source_rows: np.ndarray
    target_rows: np.ndarray
    """The rows of the two entries of each pair."""
    matrix: np.ndarray
    """Shape (groups of targets, sources, cosine or sine, target in the group)."""


class Plan(NamedTuple):
    """The tables of one direction of the transform."""

    shape: tuple[int, int, int]
    lmax: int
    alpha: Dft
    gamma: Dft
    wigner: panels.Panels
    term_rows: np.ndarray
    term_factors: np.ndarray
    """The sparse map between columns and the (m, n, l, real or imaginary) rows of the workspace.

    Each output is a weighted sum of two inputs, so both arrays have shape (outputs, 2).
    """
    sample_rows: np.ndarray
    """The workspace row of each sample of one beta."""
    workspace_ends: tuple[int, ...]
    """The end rows of a thread's four buffers.

    These are `plane` (alpha, gamma), `alpha_spectra` (m, cosine or sine, gamma), `spectra`
    (m, n, beta) and `coefficients` (m, n, l). Their strides are odd, to avoid cache set conflicts.
    """


def supports_input(grid: EulerGrid, signal_count: int, dtype: np.dtype) -> bool:
    """Whether the Wigner table fits in memory, and `signal_count` signals fill enough lanes."""
    table_bytes = get_block_offset(grid.lmax + 1) // 2 * grid.shape[0] * dtype.itemsize
    return (
        signal_count >= _MIN_SIGNAL_COUNT
        and grid.shape[2] > 1
        and table_bytes <= MAX_CACHED_TABLE_BYTES
    )


def _build_dft(
    order_rows: np.ndarray, length: int, stride: int, sign: int, is_analysis: bool, dtype: np.dtype
) -> Dft:
    """Return the DFT between `length` samples, `stride` rows apart, and the pairs `order_rows`."""
    steps = np.arange(length // 2 + 1)
    sample_rows = stride * np.stack([steps, -steps % length], axis=1)
    phases = sign * compute_phases(np.arange(len(order_rows)), steps, length)
    matrix = np.stack([np.cos(phases), np.sin(phases)], axis=-1)
    if is_analysis:
        sources, targets = sample_rows, order_rows
    else:
        sources, targets = order_rows, sample_rows
        matrix = matrix.swapaxes(0, 1)
    matrix = matrix / (1 + (sources[:, :1] == sources[:, 1:]))  # a self-mirrored entry counts twice
    group_count = -(-len(targets) // _GROUP_SIZE)
    padded = np.minimum(np.arange(group_count * _GROUP_SIZE), len(targets) - 1)
    grouped = np.moveaxis(matrix[padded].reshape(-1, _GROUP_SIZE, len(sources), 2), 1, -1)
    return Dft(*map(make_readonly, (sources, targets[padded], grouped.astype(dtype))))


def _iterate_wigner_matrices(
    grid: EulerGrid, weighted: bool
) -> Iterator[tuple[np.ndarray, int, int]]:
    """For each m and n, yield the (degrees, beta) matrix and its first input and output rows."""
    source_row = target_row = 0
    for m in range(grid.lmax + 1):
        for n, table in enumerate(build_wigner_table(grid, range(m, m + 1))[0], -grid.lmax):
            l = np.arange(max(m, abs(n)), grid.lmax + 1)[:, None]
            matrix = table.T[: len(l)] * (1 if n else 2)  # at n = 0, p and q are the same term
            if weighted:
                matrix = matrix * (2 * l + 1) * compute_haar_weights(grid)
            yield matrix, source_row, target_row
            source_row += 2 * (grid.shape[0] | 1)
            target_row += 2 * len(l)


def _build_terms(lmax: int, is_analysis: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `Plan.term_rows` and `Plan.term_factors`, by the formula in `tables`."""
    m, n, l = np.mgrid[: lmax + 1, -lmax : lmax + 1, : lmax + 1]
    m, n, l = (x[l >= np.maximum(m, abs(n))] for x in (m, n, l))
    k = abs(n)
    sign = np.sign(n)
    indices = [get_entry_index(l, *orders) for orders in ((m, k), (-m, -k), (-m, k), (m, -k))]
    rows = np.stack(indices, axis=1).reshape(-1, 2)
    factors = np.stack([np.ones_like(m), sign * (m > 0), m > 0, -sign], axis=1).reshape(-1, 2)
    if not is_analysis:
        return rows, factors
    # Transpose the sparse map. An output with only one term lists it twice, at half the weight.
    nonzeros = np.flatnonzero(factors)
    nonzeros = nonzeros[np.argsort(rows.flat[nonzeros], kind="stable")]
    term_counts = np.bincount(rows.flat[nonzeros])
    ends = np.cumsum(term_counts)
    first_and_last = nonzeros[np.stack([ends - term_counts, ends - 1], axis=1)]
    return first_and_last // 2, factors.flat[first_and_last] / (3 - term_counts[:, None])


def _compute_workspace_ends(grid: EulerGrid) -> tuple[int, ...]:
    beta_count, alpha_count, gamma_count = grid.shape
    order_count = grid.lmax + 1
    row_counts = (
        alpha_count * (gamma_count | 1),
        2 * order_count * (gamma_count | 1),
        2 * order_count * (2 * order_count - 1) * (beta_count | 1),
        order_count * (order_count + 1) * (4 * order_count - 1) // 3,
    )
    return tuple(itertools.accumulate(count + panels.PADDING_ROWS for count in row_counts))


@cache_table
def _get_plan(grid: EulerGrid, weighted: bool, is_analysis: bool, dtype: np.dtype) -> Plan:
    beta_count, alpha_count, gamma_count = grid.shape
    gamma_stride = gamma_count | 1
    orders = np.arange(grid.lmax + 1)[:, None]
    m_rows = gamma_stride * (2 * orders + [0, 1])
    n_rows = 2 * (beta_count | 1) * (grid.lmax + orders * [1, -1])
    term_rows, term_factors = _build_terms(grid.lmax, is_analysis)
    sample_rows = np.add.outer(gamma_stride * np.arange(alpha_count), np.arange(gamma_count))
    return Plan(
        grid.shape,
        grid.lmax,
        alpha=_build_dft(m_rows, alpha_count, gamma_stride, 1, is_analysis, dtype),
        gamma=_build_dft(n_rows, gamma_count, 1, 1 if is_analysis else -1, is_analysis, dtype),
        wigner=panels.pack_matrices(
            _iterate_wigner_matrices(grid, weighted), dtype, adjoint=not is_analysis
        ),
        term_rows=make_readonly(term_rows, np.int32),
        term_factors=make_readonly(term_factors, dtype),
        sample_rows=make_readonly(sample_rows.ravel(), np.int32),
        workspace_ends=_compute_workspace_ends(grid),
    )


@jit_inline
def _apply_dft(
    dft: Dft,
    source: np.ndarray,
    source_view: tuple[int, int],
    is_source_mirrored: bool,
    target: np.ndarray,
    target_view: tuple[int, int],
    is_target_mirrored: bool,
) -> None:
    """Apply `dft`. A view is a row offset, and the stride between the two vectors of an entry.

    A pair is either two mirrored entries, or a cosine and a sine part. If both sides are mirrored,
    an entry's two vectors are a complex number.
    """
    source_offset, source_stride = source_view
    target_offset, target_stride = target_view
    index = 0
    for group in range(len(dft.matrix)):
        cosines = sines = blocks.zero(target, _GROUP_VECTORS)
        for k in range(len(dft.source_rows)):
            first_row = source_offset + dft.source_rows[k, 0]
            second_row = source_offset + dft.source_rows[k, 1]
            a = blocks.load_matrix(source, first_row, source_stride, 2, 1)
            b = blocks.load_matrix(source, second_row, source_stride, 2, 1)
            even = a + b if is_source_mirrored else a
            odd = a - b if is_source_mirrored else b
            cosines += blocks.outer(dft.matrix, index, 1, _GROUP_SIZE, even)
            sines += blocks.outer(dft.matrix, index + _GROUP_SIZE, 1, _GROUP_SIZE, odd)
            index += _GROUP_VECTORS
        cosine_vectors = blocks.unstack(cosines)
        sine_vectors = blocks.unstack(sines)
        for i in range(_GROUP_SIZE):
            a = blocks.stack((cosine_vectors[2 * i], cosine_vectors[2 * i + 1]))
            b = blocks.stack((sine_vectors[2 * i], sine_vectors[2 * i + 1]))
            b = multiply_by_i(b) if is_source_mirrored and is_target_mirrored else b
            a, b = (a + b, a - b) if is_target_mirrored else (a, b)
            j = np.uint64(_GROUP_SIZE * group + i)
            blocks.store_matrix(target, target_offset + dft.target_rows[j, 0], target_stride, 1, a)
            blocks.store_matrix(target, target_offset + dft.target_rows[j, 1], target_stride, 1, b)


@jit_kernel
def _to_columns(
    part: int,
    thread: int,
    part_size: int,
    workspace: np.ndarray,
    plan: Plan,
    samples: np.ndarray,
    out: np.ndarray,
    first_column: int,
) -> None:
    beta_count, _, gamma_count = plan.shape
    ends = plan.workspace_ends
    plane = workspace[thread, : ends[0]]
    alpha_spectra = workspace[thread, ends[0] : ends[1]]
    spectra = workspace[thread, ends[1] : ends[2]]
    coefficients = workspace[thread, ends[2] :]
    offsets = np.empty(plane.shape[1], np.intp)
    m_stride = 2 * (2 * plan.lmax + 1) * (beta_count | 1)
    for first in range(part * part_size, min((part + 1) * part_size, len(samples)), len(offsets)):
        simd.set_gather_offsets(offsets, first, samples)
        for j in range(beta_count):
            simd.gather(samples, offsets, j * len(plan.sample_rows), plane, plan.sample_rows)
            for gamma in range(0, gamma_count, 2):
                view = min(gamma, gamma_count - 2), 1
                _apply_dft(plan.alpha, plane, view, True, alpha_spectra, view, False)
            for m in range(plan.lmax + 1):
                source_view = 2 * m * (gamma_count | 1), gamma_count | 1
                target_view = m * m_stride + 2 * j, 1
                _apply_dft(plan.gamma, alpha_spectra, source_view, True, spectra, target_view, True)
        panels.multiply(plan.wigner, spectra, coefficients)
        lane_count = min(len(offsets), len(samples) - first)
        for i in range(len(out)):
            a = simd.load(coefficients, plan.term_rows[i, 0])
            b = simd.load(coefficients, plan.term_rows[i, 1])
            value = plan.term_factors[i, 0] * a + plan.term_factors[i, 1] * b
            simd.store_masked(out, i * out.shape[1] + first_column + first, lane_count, value)


@jit_kernel
def _to_samples(
    part: int,
    thread: int,
    part_size: int,
    workspace: np.ndarray,
    plan: Plan,
    x: np.ndarray,
    out: np.ndarray,
    first_column: int,
) -> None:
    beta_count, _, gamma_count = plan.shape
    ends = plan.workspace_ends
    plane = workspace[thread, : ends[0]]
    alpha_spectra = workspace[thread, ends[0] : ends[1]]
    spectra = workspace[thread, ends[1] : ends[2]]
    coefficients = workspace[thread, ends[2] :]
    offsets = np.empty(plane.shape[1], np.intp)
    m_stride = 2 * (2 * plan.lmax + 1) * (beta_count | 1)
    for first in range(part * part_size, min((part + 1) * part_size, len(out)), len(offsets)):
        lane_count = min(len(offsets), len(out) - first)
        column = first_column + first
        for i in range(len(plan.term_rows)):
            a = simd.load_masked(x, plan.term_rows[i, 0] * x.shape[1] + column, lane_count)
            b = simd.load_masked(x, plan.term_rows[i, 1] * x.shape[1] + column, lane_count)
            simd.store(coefficients, i, plan.term_factors[i, 0] * a + plan.term_factors[i, 1] * b)
        panels.multiply(plan.wigner, coefficients, spectra)
        simd.set_gather_offsets(offsets, first, out)
        for j in range(beta_count):
            for m in range(plan.lmax + 1):
                source_view = m * m_stride + 2 * j, 1
                target_view = 2 * m * (gamma_count | 1), gamma_count | 1
                _apply_dft(plan.gamma, spectra, source_view, True, alpha_spectra, target_view, True)
            for gamma in range(0, gamma_count, 2):
                view = min(gamma, gamma_count - 2), 1
                _apply_dft(plan.alpha, alpha_spectra, view, False, plane, view, True)
            simd.scatter(out, offsets, j * len(plan.sample_rows), plane, plan.sample_rows)


def to_samples(x: Array, first_column: int, grid: EulerGrid, weighted: bool, out: Array) -> None:
    """Fill `out` (signals, beta, alpha, gamma) from the columns of `x` from `first_column` on."""
    plan = _get_plan(grid, weighted, False, x.dtype)
    rows = out.reshape(len(out), -1)
    workspace_rows = plan.workspace_ends[-1]
    run_tiles(_to_samples, rows, workspace_rows, plan, as_kernel_input(x), rows, first_column)


def to_columns(
    samples: Array, grid: EulerGrid, weighted: bool, out: Array, first_column: int
) -> None:
    """Apply the adjoint of `to_samples`."""
    plan = _get_plan(grid, weighted, True, samples.dtype)
    rows = as_kernel_input(samples.reshape(len(samples), -1))
    run_tiles(_to_columns, rows, plan.workspace_ends[-1], plan, rows, out, first_column)
