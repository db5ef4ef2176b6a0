"""Wigner's ``d[m, n]`` for fixed orders and all degrees, as the S2 and SO(3) transforms use it.

The order m = 0 gives the Legendre functions.
"""

import math

import numpy as np

from orthoharm import backend
from orthoharm.backend import Array
from orthoharm.backend.cuda import share
from orthoharm.sphharm._special.harmonics import UNDERFLOW_SCALE

MAX_CACHED_TABLE_BYTES = 2**28
"""Tables up to this size are cached. Larger ones are recomputed in chunks in each call."""


@backend.RowKernel
def _small_d_kernel(
    start: int, stop: int, orders: Array, beta: Array, lmax: int, out: Array
) -> None:
    for row in share(start, stop):
        m, n = orders[row // len(beta), 0], orders[row // len(beta), 1]
        angle = beta[row % len(beta)]
        cos_half, sin_half = math.cos(angle / 2), math.sin(angle / 2)
        lmin = max(abs(m), abs(n))
        common_power = min(abs(m + n), abs(m - n))
        # At degree lmin, d is the root of a binomial coefficient times powers of cos_half and
        # sin_half. Multiplied in this order, no unscaled partial product exceeds 1.
        signed_scale = -UNDERFLOW_SCALE if m > n and (m - n) % 2 else UNDERFLOW_SCALE
        value = signed_scale * math.sqrt(2.0 * lmin + 1)
        sin_angle = math.sin(angle)
        remaining_factor = cos_half if m * n > 0 else sin_half
        for k in range(1, common_power + 1):
            value *= sin_angle * math.sqrt(1 - 0.5 / k)
        for k in range(common_power + 1, 2 * lmin - common_power + 1):
            value *= remaining_factor * math.sqrt((common_power + k) / k)
        previous = coupling = 0.0
        for i in range(out.shape[1]):
            l = lmin + i
            if l > lmax:
                out[row, i] = 0
                continue
            out[row, i] = value * (1 / UNDERFLOW_SCALE)
            square = (l + 1.0) * (l + 1.0)
            next_coupling = math.sqrt(
                (square - m * m) * (square - n * n) / ((4 * square - 1) * square)
            )
            # 1 - 2 sin(beta/2)^2 retains the digits that cos(beta) loses near the pole.
            cosine_term = value - 2 * sin_half * sin_half * value
            leading_term = cosine_term - m * n / max(l * (l + 1.0), 1.0) * value
            previous, value = value, (leading_term - coupling * previous) * (1 / next_coupling)
            coupling = next_coupling


def compute_small_d_table(orders: np.ndarray, beta: np.ndarray, lmax: int, like: Array) -> Array:
    """Return ``sqrt(2l+1) d[m, n](beta)``, shape (orders, beta, degrees), with `like`'s dtype.

    `orders` has rows (m, n). The degree axis of each row starts at ``max(|m|, |n|)``, and is padded
    with zeros above `lmax`.
    """
    degree_count = lmax + 1 - int(abs(orders).max(axis=1).min())
    inputs = np.asarray(orders, like=like), np.asarray(beta, like=like), lmax
    shape = len(orders) * len(beta), degree_count
    table = _small_d_kernel(*inputs, like=like, shape=shape, dtype=like.dtype, cost=30 * lmax + 100)
    return table.reshape(len(orders), len(beta), degree_count)
