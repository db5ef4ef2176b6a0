"""Rotation on the CPU, in float64 and without forming Wigner matrices.

A rotation is ``Z(alpha + pi/2) Q Z(beta + pi) Q Z(gamma + pi/2)``, where Z rotates about z and Q
rotates by pi/2 about y. Q maps order n to order m with the factor ``2 d[n, m](pi/2)``: cosine to
cosine if l + m + n is even, and sine to sine otherwise. These factors come from a recurrence that
is stable from n = l downwards. It runs on a band of orders m at once, one order per SIMD lane.
"""

import math
from typing import Any

import numpy as np

from orthoharm import backend
from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.simd import blocks
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.sphharm._coefficients.layout import infer_lmax

_VECTORS_PER_BAND = 4
_HALF_BAND_ORDERS = _VECTORS_PER_BAND // 2 * simd.count_lanes(np.dtype(float))
_BAND_ORDERS = 2 * _HALF_BAND_ORDERS
# To avoid underflow, a band whose first value is below the threshold is multiplied by the factor.
_RESCALE_THRESHOLD = 2.0**-200
_RESCALE_FACTOR = 2.0**500
_SCALED_THRESHOLD = _RESCALE_THRESHOLD * _RESCALE_FACTOR
_MIN_SIN_BETA = 1e-150  # below it, the Euler angle alpha is taken as 0


@jit_inline
def _get_lane_index(m: int) -> Any:
    """Return the index of order `m` in a row of bands, where even orders precede odd ones."""
    band_start = m // _BAND_ORDERS * _BAND_ORDERS
    return np.uint64(band_start + m % 2 * _HALF_BAND_ORDERS + m % _BAND_ORDERS // 2)


@jit_kernel
def _fill_recurrence_table(lmin: int, table: np.ndarray) -> None:
    for l in range(lmin, lmin + len(table)):
        initial_values, slopes, scales, rescale_counts = table[l - lmin]
        value = 1.0
        rescale_count = 0
        for k in range(1, l + 1):
            value *= -math.sqrt(1 - 0.5 / k)
        for m in range(l + 1):
            if m % _BAND_ORDERS == 0 and abs(value) < _RESCALE_THRESHOLD:
                value *= _RESCALE_FACTOR
                rescale_count += 1
            initial_values[_get_lane_index(m)] = value
            rescale_counts[m] = rescale_count
            value *= -math.sqrt((l - m) / (l + m + 1))
        scales[l] = 1.0
        previous_coupling = 0.0
        for n in range(l, 0, -1):
            coupling = math.sqrt((l + n) * (l - n + 1.0))
            scales[n - 1] = scales[n + 1] * previous_coupling / coupling if n < l else 1.0
            slopes[n] = 2 * scales[n] / (coupling * scales[n - 1])
            previous_coupling = coupling


@cache_table
def _get_recurrence_table(lmin: int, lmax: int) -> np.ndarray:
    """Return four rows per degree: ``d[l, m]`` by lane index, slopes, scales and rescale counts.

    ``d[n, m] = scales[n] q[n]``, with ``q[n-1] = slopes[n] m q[n] - q[n+1]``.
    """
    table = np.zeros((lmax + 1 - lmin, 4, (lmax // _BAND_ORDERS + 1) * _BAND_ORDERS))
    _fill_recurrence_table(lmin, table)
    return make_readonly(table)


@jit_inline
def _set_phases(r: np.ndarray, phases: np.ndarray) -> None:
    """Fill `phases` with ``exp(i m angle)`` for the three rotations about z in the matrix `r`."""
    sin_beta = math.hypot(r[0, 2], r[1, 2])
    alpha = complex(r[0, 2] / sin_beta, r[1, 2] / sin_beta) if sin_beta > _MIN_SIN_BETA else 1 + 0j
    # Reading gamma after undoing alpha keeps the rotation accurate at the poles.
    gamma = alpha.real * complex(r[1, 1], r[1, 0]) - alpha.imag * complex(r[0, 1], r[0, 0])
    for angle_index, z in enumerate((1j * gamma, -complex(r[2, 2], sin_beta), 1j * alpha)):
        step = z * (1 / abs(z))
        power = 1 + 0j
        for m in range(phases.shape[1]):
            phases[angle_index, m] = power
            power *= step


@jit_inline
def _apply_half_pi_rotation(
    table: np.ndarray, degree_index: int, l: int, terms: np.ndarray, sums: np.ndarray
) -> None:
    """Apply Q to the scaled (cosine, sine) pairs in `terms`. `_get_sum` reads the result.

    `terms` starts with zeros for order -1. The third row of `sums` holds the order of each lane.
    """
    width = table.shape[2]
    vectors_per_row = width // simd.get_lane_count(sums)
    slopes_offset = (4 * degree_index + 1) * width
    for band in range(l // _BAND_ORDERS + 1):
        orders = blocks.load(
            sums, 2 * vectors_per_row + _VECTORS_PER_BAND * band, _VECTORS_PER_BAND
        )
        q = blocks.load(
            table, 4 * degree_index * vectors_per_row + _VECTORS_PER_BAND * band, _VECTORS_PER_BAND
        )
        q_previous = blocks.zero(sums, _VECTORS_PER_BAND)
        n = l
        rescale_count = table[degree_index, 3, band * _BAND_ORDERS]
        while rescale_count:  # while the band is rescaled, its terms are negligible
            q_previous = simd.splat(table, slopes_offset + n) * orders * q - q_previous
            q = simd.splat(table, slopes_offset + n - 1) * orders * q_previous - q
            n -= 2
            if not simd.all_between(blocks.unstack(q)[0], -_SCALED_THRESHOLD, _SCALED_THRESHOLD):
                inverse_scale = 1 / _RESCALE_FACTOR + simd.zero(sums)
                q, q_previous = inverse_scale * q, inverse_scale * q_previous
                rescale_count -= 1
        # For even l + n, even orders sum cosines and odd orders sines. Odd l + n is the reverse.
        even_sum = odd_sum = blocks.zero(sums, _VECTORS_PER_BAND)
        while n >= 0:
            even_sum += _broadcast_by_parity(terms, 2 * n + 2, 2 * n + 3) * q
            q_previous = simd.splat(table, slopes_offset + n) * orders * q - q_previous
            odd_sum += _broadcast_by_parity(terms, 2 * n + 1, 2 * n) * q_previous
            q = simd.splat(table, slopes_offset + n - 1) * orders * q_previous - q
            n -= 2
        blocks.store(sums, _VECTORS_PER_BAND * band, even_sum)
        blocks.store(sums, vectors_per_row + _VECTORS_PER_BAND * band, odd_sum)


@jit_inline
def _broadcast_by_parity(terms: np.ndarray, even: int, odd: int) -> Any:
    """Return a band with element `even` of `terms` in even orders, and `odd` in odd orders."""
    a, b = simd.splat(terms, even), simd.splat(terms, odd)
    return blocks.stack((a, a, b, b))


@jit_inline
def _get_sum(sums: np.ndarray, m: int) -> complex:
    """Return the output of `_apply_half_pi_rotation` for an order m > 0, as cosine + i sine."""
    odd = np.uint64(m % 2)
    return complex(sums[odd, _get_lane_index(m)], sums[np.uint64(1) - odd, _get_lane_index(m)])


@jit_inline
def _set_term(terms: np.ndarray, n: int, scale: float, z: complex) -> None:
    """Set the input of `_apply_half_pi_rotation` for an order n > 0 to `z`, cosine + i sine."""
    terms[n + 1, 0], terms[n + 1, 1] = 2 * scale * z.real, 2 * scale * z.imag


@jit_kernel
def _rotate_kernel(
    start: int,
    stop: int,
    matrices: np.ndarray,
    x: np.ndarray,
    lmin: int,
    table: np.ndarray,
    out: np.ndarray,
) -> None:
    """Rotate the (row, degree) pairs of `x` whose flat indices are from `start` to `stop`."""
    degree_count = len(table)
    width = table.shape[2]
    rows_per_matrix = len(x) // len(matrices)
    phases = np.empty((3, lmin + degree_count), np.complex128)
    terms = np.zeros((width + 1, 2))
    sums = simd.allocate_lane_array(3 * width // simd.get_lane_count(table), table).reshape(
        3, width
    )
    matrix_index = -1  # the matrix whose angles are in phases
    for m in range(width):
        sums[2, _get_lane_index(m)] = m
    row, degree_index = divmod(start, degree_count)
    for _ in range(start, stop):
        if row >= (matrix_index + 1) * rows_per_matrix:
            matrix_index = row // rows_per_matrix
            _set_phases(matrices[matrix_index], phases)
        l = lmin + degree_index
        center = l * (l + 1) - lmin * lmin
        terms[1, 0] = math.sqrt(2) * table[degree_index, 2, 0] * x[row, center]
        for n in range(1, l + 1):
            coefficient = complex(x[row, np.uint64(center + n)], x[row, np.uint64(center - n)])
            _set_term(terms, n, table[degree_index, 2, n], coefficient * phases[0, n])
        _apply_half_pi_rotation(table, degree_index, l, terms, sums)
        terms[1, 0] = table[degree_index, 2, 0] * sums[0, 0]
        for n in range(1, l + 1):
            _set_term(terms, n, table[degree_index, 2, n], _get_sum(sums, n) * phases[1, n])
        _apply_half_pi_rotation(table, degree_index, l, terms, sums)
        out[row, center] = math.sqrt(0.5) * sums[0, 0] if l else x[row, center]
        for m in range(1, l + 1):
            z = _get_sum(sums, m) * phases[2, m]
            out[row, np.uint64(center + m)], out[row, np.uint64(center - m)] = z.real, z.imag
        degree_index += 1
        if degree_index == degree_count:
            row += 1
            degree_index = 0


def rotate_rows(matrices: np.ndarray, x: np.ndarray, lmin: int) -> np.ndarray:
    """Rotate the real rows `x`, whose degrees start at `lmin`.

    Each of `matrices` applies to ``len(x) // len(matrices)`` consecutive rows.
    """
    lmax = infer_lmax(x.shape[1], lmin)
    out = backend.empty(x.shape, x.dtype)
    if len(x):
        table = _get_recurrence_table(lmin, lmax)
        inputs = as_kernel_input(matrices), as_kernel_input(x), lmin, table
        cost = 100 + x.shape[1] * (30 + lmax // 4) // len(table)
        run_rows(_rotate_kernel, len(x) * len(table), cost, *inputs, out)
    return out


@jit_kernel
def measure_rotation_errors(matrices: np.ndarray) -> tuple[float, bool]:
    """Return the largest entry of ``|R^T R - I|``, or NaN, and whether any R is a reflection."""
    error = 0.0
    has_reflection = False
    for r in matrices:
        determinant = 0.0
        for i in range(3):
            j, k = (i + 1) % 3, (i + 2) % 3
            determinant += r[0, i] * (r[1, j] * r[2, k] - r[1, k] * r[2, j])
            for other in (i, j):
                dot = r[0, i] * r[0, other] + r[1, i] * r[1, other] + r[2, i] * r[2, other]
                error = np.maximum(error, abs(dot - (other == i)))
        has_reflection |= determinant < 0
    return error, has_reflection
