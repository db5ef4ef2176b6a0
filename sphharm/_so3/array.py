"""The transform as three matrix products, for a GPU or for very few signals.

The formula in `tables` is expanded in products of u(m alpha) and v(n gamma), which are cosines for
non-negative orders and sines for negative ones. The entries (m, n) and (-m, -n) are then coupled by
the matrix ``[[A, B], [B, A]]``, with ``A = p + q`` and ``B = p - q``. A *band* is a range of orders
m that share one zero-padded table.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from orthoharm.backend import Array
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.sphharm._so3.tables import (
    EulerGrid,
    build_wigner_table,
    compute_haar_weights,
    compute_phases,
    get_block_offset,
    get_entry_index,
)

_BAND_ORDERS = 4
_MAX_CACHED_BYTES = 2**30  # larger Wigner tables are rebuilt in each call


def _split_into_bands(lmax: int) -> list[range]:
    return [range(m, min(m + _BAND_ORDERS, lmax + 1)) for m in range(0, lmax + 1, _BAND_ORDERS)]


def _build_indices(lmax: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coefficient of each table column, the inverse map, and each coefficient's 2l+1."""
    band_indices = []
    band_masks = []  # False for padding and for duplicates
    for band in _split_into_bands(lmax):
        m, n, sign, i = np.ix_(band, range(-lmax, lmax + 1), [1, -1], range(lmax + 1 - band[0]))
        l = np.maximum(m, abs(n)) + i
        band_masks.append(((l <= lmax) & ((m > 0) | (sign > 0))).ravel())
        band_indices.append(get_entry_index(np.minimum(l, lmax), sign * m, sign * n).ravel())
    indices = np.concatenate(band_indices)
    valid_columns = np.flatnonzero(np.concatenate(band_masks))
    inverse_indices = valid_columns[np.argsort(indices[valid_columns])]
    degrees = np.arange(lmax + 2)
    block_sizes = np.repeat(2.0 * degrees[:-1] + 1, np.diff(get_block_offset(degrees)))[:, None]
    return indices, inverse_indices, block_sizes


def _build_band_table(grid: EulerGrid, band: range, dtype: np.dtype) -> np.ndarray:
    """Return the coupling matrices, with shape (m, n, 2 * beta, 2 * degrees)."""
    d = build_wigner_table(grid, band)
    table = np.empty((*d.shape[:2], 2, grid.shape[0], 2, d.shape[-1]), dtype)
    table[:, :, 0, :, 0] = table[:, :, 1, :, 1] = d + d[:, ::-1]
    table[:, :, 0, :, 1] = table[:, :, 1, :, 0] = d - d[:, ::-1]
    table[: int(band[0] == 0), ..., 1, :] = 0  # at m = 0, the entry (0, -n) has its own row
    return make_readonly(table.reshape(*d.shape[:2], 2 * grid.shape[0], -1))


@cache_table
def _get_band_tables(grid: EulerGrid, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    return tuple(_build_band_table(grid, band, dtype) for band in _split_into_bands(grid.lmax))


def _iterate_bands(grid: EulerGrid, like: Array) -> Iterator[tuple[slice, slice, Array]]:
    """Yield each band's orders m, its range of table columns, and its table."""
    dtype = like.dtype
    if 4 * (grid.lmax + 1) ** 3 * grid.shape[0] * dtype.itemsize <= _MAX_CACHED_BYTES:
        tables: Iterable[np.ndarray] = _get_band_tables(grid, dtype)
    else:
        tables = (_build_band_table(grid, band, dtype) for band in _split_into_bands(grid.lmax))
    m = start = 0
    for table in tables:
        stop = start + table.size // table.shape[2]
        yield slice(m, m + _BAND_ORDERS), slice(start, stop), get_table_like(table, like)
        m += _BAND_ORDERS
        start = stop


def _build_fourier_matrices(grid: EulerGrid, weighted: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return u (beta, alpha, m and sign), optionally with Haar weights, and v (sign, n, gamma)."""
    beta_count, alpha_count, gamma_count = grid.shape
    phases = compute_phases(np.arange(alpha_count), np.arange(grid.lmax + 1), alpha_count)
    u = np.stack([np.cos(phases), np.sin(phases)], axis=-1).reshape(alpha_count, -1)
    n = np.arange(-grid.lmax, grid.lmax + 1)
    phases = compute_phases(n, np.arange(gamma_count), gamma_count)
    v = np.where(n[:, None] < 0, np.sin(phases), np.cos(phases))
    weights = compute_haar_weights(grid) if weighted else np.ones(beta_count)
    return weights[:, None, None] * u, np.stack([v, v[::-1]])


@cache_table
def _get_host_tables(grid: EulerGrid, weighted: bool, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    tables = *_build_indices(grid.lmax), *_build_fourier_matrices(grid, weighted)
    return tuple(make_readonly(x, dtype if x.dtype.kind == "f" else None) for x in tables)


def _get_small_tables(grid: EulerGrid, weighted: bool, like: Array) -> Sequence[Array]:
    """Return the indices and the Fourier matrices, with the device and precision of `like`."""
    tables = _get_host_tables(grid, weighted, like.dtype)
    return tables if is_on_host(like) else [get_table_like(table, like) for table in tables]


def to_samples(x: Array, grid: EulerGrid, weighted: bool, out: Array) -> None:
    """Fill `out` (signals, beta, alpha, gamma) from the columns `x`."""
    beta_count, alpha_count, gamma_count = grid.shape
    order_count = grid.lmax + 1
    signal_count = x.shape[1]
    indices, _, block_sizes, u, v = _get_small_tables(grid, weighted, x)
    terms = (x * block_sizes if weighted else x).take(indices, axis=0)
    spectra_shape = order_count, 2 * order_count - 1, 2 * beta_count, signal_count
    spectra = np.empty(spectra_shape, x.dtype, like=x)
    for orders, span, table in _iterate_bands(grid, x):
        matmul(table, terms[span].reshape(*table.shape[:2], -1, signal_count), out=spectra[orders])
    spectra = spectra.reshape(order_count, -1, 2, beta_count * signal_count)
    alpha_spectra = matmul(spectra.transpose(0, 2, 3, 1), v)
    samples = matmul(u, alpha_spectra.reshape(2 * order_count, beta_count, -1).swapaxes(0, 1))
    samples = samples.reshape(beta_count, alpha_count, signal_count, gamma_count)
    out[...] = samples.transpose(2, 0, 1, 3)


def to_columns(samples: Array, grid: EulerGrid, weighted: bool, out: Array) -> None:
    """Apply the adjoint of `to_samples`."""
    beta_count, alpha_count, gamma_count = grid.shape
    order_count = grid.lmax + 1
    signal_count = len(samples)
    indices, inverse_indices, block_sizes, u, v = _get_small_tables(grid, weighted, samples)
    alpha_spectra = matmul(
        u.swapaxes(1, 2), samples.transpose(1, 2, 0, 3).reshape(beta_count, alpha_count, -1)
    )
    spectra = matmul(
        v, alpha_spectra.swapaxes(0, 1).reshape(order_count, 2, -1, gamma_count).swapaxes(2, 3)
    )
    spectra = spectra.swapaxes(1, 2).reshape(order_count, -1, 2 * beta_count, signal_count)
    terms = np.empty((len(indices), signal_count), samples.dtype, like=samples)
    for orders, span, table in _iterate_bands(grid, samples):
        band_terms = terms[span].reshape(*table.shape[:2], -1, signal_count)
        matmul(table.swapaxes(2, 3), spectra[orders], out=band_terms)
    x = terms.take(inverse_indices, axis=0)
    out[...] = x * block_sizes if weighted else x
