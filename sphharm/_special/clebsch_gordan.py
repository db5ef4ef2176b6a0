"""Clebsch-Gordan coefficients and Wigner 3j symbols, for integer degrees."""

import math

import numpy as np

from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.backend.validation import check_count, check_integer, check_memory
from orthoharm.sphharm._coefficients.bases import compute_complex_weights
from orthoharm.sphharm._coefficients.layout import Basis, check_basis
from orthoharm.sphharm._special import tridiagonal_eigenvectors

_MAX_DEGREE = 10**6  # up to this degree, the integers in the recurrence are exact


def _check_degree(l: int, name: str) -> int:
    # Fast path: the general check takes as long as computing a coefficient.
    if type(l) is int and 0 <= l <= _MAX_DEGREE:
        return l
    l = check_count(l, f"the degree {name}")
    if l > _MAX_DEGREE:
        raise ValueError(f"the degree {name} must be at most {_MAX_DEGREE:,}; got {l:,}")
    return l


def _compute_coefficient(l1: int, m1: int, l2: int, m2: int, l: int, m: int) -> float:
    """Compute `clebsch_gordan` for an `l` and an `m` that are already validated."""
    l1, l2 = _check_degree(l1, "l1"), _check_degree(l2, "l2")
    m1, m2 = check_integer(m1, "the order m1"), check_integer(m2, "the order m2")
    is_coupled = m1 + m2 == m and abs(l1 - l2) <= l <= l1 + l2
    if not (is_coupled and -l1 <= m1 <= l1 and -l2 <= m2 <= l2 and -l <= m <= l):
        return 0.0
    value: float = tridiagonal_eigenvectors.compute_coupling(l1, m1, l2, m2, l)
    return value


def clebsch_gordan(l1: int, m1: int, l2: int, m2: int, l: int, m: int) -> float:
    """Compute the coefficient ``<l1 m1, l2 m2 | l m>``, with the Condon-Shortley phase.

    Parameters
    ----------
    l1, m1, l2, m2 : int
        The degrees and orders of the two factors. Degrees range from 0 to 1,000,000.
    l, m : int
        The degree and order of the product.

    Returns
    -------
    float
        Zero if a selection rule fails. The cost is O(min(l1, l2)).

    Examples
    --------
    >>> round(clebsch_gordan(1, 1, 1, -1, 0, 0) ** 2, 12)
    0.333333333333
    """
    l = _check_degree(l, "l")
    m = check_integer(m, "the order m")
    return _compute_coefficient(l1, m1, l2, m2, l, m)


def wigner_3j(l1: int, l2: int, l3: int, m1: int, m2: int, m3: int) -> float:
    """Compute a Wigner 3j symbol.

    Parameters
    ----------
    l1, l2, l3 : int
        The degrees, which form the upper row of the symbol. They range from 0 to 1,000,000.
    m1, m2, m3 : int
        The orders, which form the lower row.

    Returns
    -------
    float
        Zero if a selection rule fails. The cost is O(min(l1, l2)).

    Examples
    --------
    >>> round(wigner_3j(100, 300, 285, 2, -2, 0), 15)
    0.001979165708982
    """
    l3 = _check_degree(l3, "l3")
    m3 = check_integer(m3, "the order m3")
    value = _compute_coefficient(l1, m1, l2, m2, l3, -m3) / math.sqrt(2 * l3 + 1)
    return -value if value and (int(l1) - int(l2) - m3) % 2 else value


def clebsch_gordan_matrix(l1: int, l2: int, m: int) -> np.ndarray:
    """Compute the orthogonal matrix ``<l1 m1, l2 m-m1 | l m>`` of one order, in the complex basis.

    Parameters
    ----------
    l1, l2 : int
        The degrees of the two factors.
    m : int
        The order of the product.

    Returns
    -------
    numpy.ndarray, shape (n, n)
        Rows are the degrees l from ``max(|l1-l2|, |m|)`` to ``l1+l2``. Columns are the orders m1
        from ``max(-l1, m-l2)`` to ``min(l1, m+l2)``. The cost is O(1) per entry.
    """
    l1, l2 = _check_degree(l1, "l1"), _check_degree(l2, "l2")
    m = check_integer(m, "m")
    lmin = max(abs(l1 - l2), abs(m))
    if lmin > l1 + l2:
        return np.zeros((0, 0))
    size = l1 + l2 - lmin + 1
    check_memory(8.0 * size**2, f"the matrix of degrees {l1} and {l2}")
    matrix: np.ndarray = tridiagonal_eigenvectors.compute_coupling_rows(l1, l2, m, lmin, size)
    return matrix


def clebsch_gordan_table(l1: int, l2: int, l: int, basis: Basis = "real") -> np.ndarray:
    """Return the real tensor C that couples fragments of degrees `l1` and `l2` to degree `l`.

    ``np.einsum("i,j,ijk->k", a, b, C)`` rotates as a fragment of degree `l`.

    Parameters
    ----------
    l1, l2, l : int
        The degrees of the two factors and of the product.
    basis : {"real", "complex"}
        In the complex basis the entries are `clebsch_gordan`. In the real basis they are converted
        and multiplied by ``i^(l1+l2-l)``, so that 1 x 1 -> 0 is ``a . b / sqrt(3)`` and 1 x 1 -> 1
        is ``a x b / sqrt(2)``.

    Returns
    -------
    numpy.ndarray, shape (2 l1 + 1, 2 l2 + 1, 2 l + 1)
        Cached and read-only. It is zero if the degrees violate the triangle rule.
    """
    degrees = _check_degree(l1, "l1"), _check_degree(l2, "l2"), _check_degree(l, "l")
    return _get_coupling_table(*degrees, check_basis(basis))


@cache_table
def _get_coupling_table(l1: int, l2: int, l: int, basis: Basis) -> np.ndarray:
    shape = 2 * l1 + 1, 2 * l2 + 1, 2 * l + 1
    check_memory(8 * math.prod(shape), f"the table of degrees {l1}, {l2} and {l}")
    table = np.zeros(shape)
    if not abs(l1 - l2) <= l <= l1 + l2:
        return make_readonly(table)
    for m in range(-l, l + 1):
        m1 = np.arange(max(-l1, m - l2), min(l1, m + l2) + 1)
        values = tridiagonal_eigenvectors.compute_coupling_rows(l1, l2, m, l, 1)[0]
        if basis == "complex":
            table[l1 + m1, l2 + m - m1, l + m] = values
            continue
        # A complex order combines the real orders m and -m, so each value adds to eight entries.
        for a, weight1 in _list_real_terms(l1, m1):
            for b, weight2 in _list_real_terms(l2, m - m1):
                for c, weight in _list_real_terms(l, np.array([m])):
                    phases = 1j ** ((l1 + l2 - l) % 4) * weight1 * weight2 * weight.conj()
                    np.add.at(table, (a, b, c), values * phases.real)
    return make_readonly(table)


def _list_real_terms(l: int, m: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices and weights of the two real coefficients in each complex order `m`."""
    same_order, opposite_order = compute_complex_weights(m)
    return [(l + m, same_order), (l - m, opposite_order)]


def wigner_3j_table(l1: int, l2: int, l3: int, basis: Basis = "real") -> np.ndarray:
    """Return the rotation-invariant tensor of unit norm for three degrees.

    Parameters
    ----------
    l1, l2, l3 : int
        The degrees of the three axes.
    basis : {"real", "complex"}
        In the complex basis the entries are `wigner_3j`. In the real basis the tensor is
        `clebsch_gordan_table` divided by ``sqrt(2 l3 + 1)``.

    Returns
    -------
    numpy.ndarray, shape (2 l1 + 1, 2 l2 + 1, 2 l3 + 1)
        Cached and read-only. It is zero if the degrees violate the triangle rule.
    """
    degrees = _check_degree(l1, "l1"), _check_degree(l2, "l2"), _check_degree(l3, "l3")
    return _get_3j_table(*degrees, check_basis(basis))


@cache_table
def _get_3j_table(l1: int, l2: int, l3: int, basis: Basis) -> np.ndarray:
    table = _get_coupling_table(l1, l2, l3, basis) / math.sqrt(2 * l3 + 1)
    if basis == "complex":
        table = table[..., ::-1] * (-1.0) ** (l1 - l2 - np.arange(-l3, l3 + 1))
    return make_readonly(table)
