"""Eigenvectors of angular momentum operators, which give the Clebsch-Gordan and Wigner tables.

Both operators are symmetric and tridiagonal, and their eigenvalues are known exactly. One stable
O(n) solver therefore computes both, without factorials that overflow or sums that cancel.
"""

import math

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel

_ZERO_PIVOT_SUBSTITUTE = 1e-100  # avoids a division by zero; it cancels in the next ratio
_RELATIVE_ROUNDING_ERROR = 1e-15


@jit_inline
def _solve_null_vector(
    diagonal: np.ndarray, off_diagonal: np.ndarray, workspace: np.ndarray, z: np.ndarray
) -> None:
    """Fill `z` with the unit null vector of a tridiagonal matrix, with a positive last entry.

    ``off_diagonal[k]`` couples entries k-1 and k, and is zero at both ends. The recurrence for the
    ratios of adjacent entries is stable from either end inwards. The two recurrences are joined at
    the twist index, where the residual is smallest (a twisted factorisation).
    """
    n = len(z)
    lower_ratios = workspace[0]  # z[k] / z[k+1]
    upper_ratios = workspace[1]  # z[k] / z[k-1]
    lower = upper = 0.0
    for k in range(n):
        j = n - 1 - k
        lower_pivot = diagonal[k] + off_diagonal[k] * lower or _ZERO_PIVOT_SUBSTITUTE
        lower_ratios[k] = lower = -off_diagonal[k + 1] / lower_pivot
        upper_pivot = diagonal[j] + off_diagonal[j + 1] * upper or _ZERO_PIVOT_SUBSTITUTE
        upper_ratios[j] = upper = -off_diagonal[j] / upper_pivot

    twist_index = 0
    min_residual = math.inf
    for k in range(n):
        lower_term = off_diagonal[k] * (lower_ratios[k - 1] if k else 0.0)
        upper_term = off_diagonal[k + 1] * (upper_ratios[k + 1] if k < n - 1 else 0.0)
        residual = abs(diagonal[k] + lower_term + upper_term)
        # Next to a zero of z the ratios are large, and rounding could cancel them by chance.
        residual += _RELATIVE_ROUNDING_ERROR * (abs(lower_term) + abs(upper_term))
        if residual < min_residual:
            twist_index = k
            min_residual = residual

    z[twist_index] = squared_norm = 1.0
    for k in range(twist_index - 1, -1, -1):
        z[k] = z[k + 1] * lower_ratios[k]
        squared_norm += z[k] * z[k]
    for k in range(twist_index + 1, n):
        z[k] = z[k - 1] * upper_ratios[k]
        squared_norm += z[k] * z[k]
    factor = math.copysign(1 / math.sqrt(squared_norm), z[n - 1])  # underflow preserves the sign
    for k in range(n):
        z[k] *= factor


@jit_kernel
def compute_coupling_rows(l1: int, l2: int, m: int, lmin: int, row_count: int) -> np.ndarray:
    """Return ``<l1 m1, l2 m-m1 | l m>``, with a row per degree l from `lmin` and a column per m1.

    The rows are the eigenvectors of (J1 + J2)^2, with m1 in ascending order.
    """
    m1_min = max(-l1, m - l2)
    n = min(l1, m + l2) - m1_min + 1
    diagonal = np.empty(n)
    off_diagonal = np.zeros(n + 1)
    workspace = np.empty((2, n))
    for k in range(1, n):
        m1 = m1_min + k
        m2 = m - m1
        off_diagonal[k] = math.sqrt(float((l1 + m1) * (l1 - m1 + 1)) * ((l2 - m2) * (l2 + m2 + 1)))
    out = np.empty((row_count, n))
    for row in range(row_count):
        l = lmin + row
        for k in range(n):
            diagonal[k] = (
                l1 * (l1 + 1) + l2 * (l2 + 1) + 2 * (m1_min + k) * (m - m1_min - k) - l * (l + 1)
            )
        _solve_null_vector(diagonal, off_diagonal, workspace, out[row])
        if (l1 + l2 + l) % 2 and (m == 0 or l1 == l2) and n % 2:
            out[row, n // 2] = 0.0  # the row is antisymmetric about its center
    return out


@jit_kernel
def compute_coupling(l1: int, m1: int, l2: int, m2: int, l: int) -> float:
    """Return one entry of `compute_coupling_rows`, without passing an array to Python."""
    return float(compute_coupling_rows(l1, l2, m1 + m2, l, np.intp(1))[0, min(l1 + m1, l2 - m2)])


@jit_kernel
def compute_d_half_pi(l: int) -> np.ndarray:
    """Return Wigner's ``d[m, n](pi/2)``. Column n is the eigenvector of Jx with eigenvalue n."""
    size = 2 * l + 1
    diagonal = np.empty(size)
    off_diagonal = np.zeros(size + 1)
    workspace = np.empty((2, size))
    for k in range(1, size):
        off_diagonal[k] = math.sqrt(k * (size - k)) / 2
    column = np.empty(size)
    out = np.empty((size, size))
    for n in range(l + 1):
        for k in range(size):
            diagonal[k] = -n
        _solve_null_vector(diagonal, off_diagonal, workspace, column)
        for k in range(size):
            # d[l, n] has the sign (-1)^(l-n), and d[m, -n] = (-1)^(l+m) d[m, n].
            out[k, l + n] = value = -column[k] if (l - n) % 2 else column[k]
            out[k, l - n] = (0.0 if n == 0 else -value) if k % 2 else value
    return out
