"""The indices and tables that the CPU kernels and the array code share.

For m, n >= 0, let a = F[m, n], b = F[-m, -n], c = F[m, -n] and e = F[-m, n] be entries of a real
block, and let p and q be the Wigner table's values for (m, n) and (m, -n) at beta. These entries
contribute::

    p ((a + b) cos(m alpha + n gamma) + (e - c) sin(m alpha + n gamma))
    + q ((a - b) cos(m alpha - n gamma) + (e + c) sin(m alpha - n gamma))

An entry with an index of -0 counts as zero.
"""

from typing import Any, NamedTuple

import numpy as np

from orthoharm.sphharm._s2.quadrature import get_nodes_and_weights
from orthoharm.sphharm._special.wigner_recurrence import compute_small_d_table


class EulerGrid(NamedTuple):
    """A grid and a band limit: the cache key of every table."""

    rule: str
    """The name of the quadrature rule in beta."""
    shape: tuple[int, int, int]
    """The numbers of values of beta, alpha and gamma."""
    lmax: int


def get_block_offset(l: Any) -> Any:
    """Return the index in a column at which the block of degree `l` starts."""
    return l * (4 * l * l - 1) // 3


def get_entry_index(l: np.ndarray, m: Any, n: Any) -> np.ndarray:
    """Return the index in a column of ``F[m, n]`` of degree `l`."""
    return np.asarray(get_block_offset(l) + (l + m) * (2 * l + 1) + l + n)


def compute_haar_weights(grid: EulerGrid) -> np.ndarray:
    """Return the measure of one sample at each beta."""
    beta_count, alpha_count, gamma_count = grid.shape
    weights = get_nodes_and_weights(grid.rule, beta_count)[1]
    return np.asarray(weights / (2 * alpha_count * gamma_count))


def build_wigner_table(grid: EulerGrid, orders: range) -> np.ndarray:
    """Return scaled Wigner d values (m in `orders`, n, beta, ``l - max(m, |n|)``)."""
    beta = get_nodes_and_weights(grid.rule, grid.shape[0])[0]
    m, n = np.meshgrid(orders, np.arange(-grid.lmax, grid.lmax + 1), indexing="ij")
    d = compute_small_d_table(np.stack([m, n], axis=-1).reshape(-1, 2), beta, grid.lmax, like=beta)
    d = d.reshape(*m.shape, *d.shape[1:])
    m, n = m[..., None, None], n[..., None, None]
    block_sizes = 2 * (np.maximum(m, abs(n)) + np.arange(d.shape[-1])) + 1
    d *= (-1.0) ** (m + np.maximum(n, 0)) / np.sqrt(block_sizes * (1 + (m == 0)) * (1 + (n == 0)))
    return np.asarray(d)


def compute_phases(orders: np.ndarray, steps: np.ndarray, step_count: int) -> np.ndarray:
    """Return ``2 pi * order * step / step_count`` for all pairs, reduced exactly modulo 2 pi."""
    return np.asarray(2 * np.pi / step_count * (np.outer(orders, steps) % step_count))
