"""The Fourier stage times its adjoint on the CPU, which a least-squares fit needs in every step.

It needs no FFT. A ring of n samples adds up the aliases of each order m, which are the orders
equal to m or to -m modulo n, and multiplies the sum by n / 2.
"""

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.sphharm._s2.rings import geometry, legendre_cpu
from orthoharm.sphharm._s2.rings.geometry import Rings

_LENGTH, _SHIFT, _ORDER_COUNT = range(3)  # the columns of the table of pairs


@cache_table
def _get_tables(rings: Rings) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's length, shift and count of active orders, and its scale factor."""
    _, north, south = geometry.get_pairs(rings)
    layout = geometry.get_layout(rings)
    lengths = layout.lengths[north]
    order_counts = legendre_cpu.count_active_orders(rings)[north]
    pairs = np.stack([lengths, layout.shifts[north], order_counts], axis=1)
    return make_readonly(pairs), make_readonly(lengths / np.where(north == south, 2, 1))


@jit_inline
def _sum_aliases(spectrum: np.ndarray, m: int, pair: np.ndarray, mirror_sign: float) -> None:
    """Replace the aliases of order `m` by their sum. Negative orders count with `mirror_sign`."""
    length = pair[_LENGTH]
    order_count = pair[_ORDER_COUNT]
    sign_step = 1.0 - 2 * pair[_SHIFT]  # a shifted ring negates every second alias
    aliases = range(m - (m + order_count - 1) // length * length, order_count, length)
    total = 0.0
    sign = 1.0
    for k in aliases:
        total += sign * (mirror_sign if k < 0 else 1.0 if k else 2.0) * spectrum[abs(k)]
        sign *= sign_step
    sign = 1.0
    for k in aliases:
        spectrum[abs(k)] = sign * (mirror_sign if k < 0 else 1.0) * total
        sign *= sign_step


@jit_kernel
def _apply_aliasing(
    start: int, stop: int, pairs: np.ndarray, factors: np.ndarray, spectra: np.ndarray
) -> None:
    for task in range(start, stop):
        n = task // 4
        parity = task // 2 % 2
        is_sine = task % 2
        mirror_sign = 1.0 - 2 * is_sine
        for m in range(spectra.shape[1]):
            row = spectra[n, m, parity, is_sine]
            for j in range(len(factors)):
                row[j] *= factors[j]
        for j, pair in enumerate(pairs):
            spectrum = spectra[n, :, parity, is_sine, j]
            _sum_aliases(spectrum, 0, pair, mirror_sign)
            first_aliased = max(1, pair[_LENGTH] - pair[_ORDER_COUNT] + 1)
            for m in range(first_aliased, pair[_LENGTH] // 2 + 1):
                _sum_aliases(spectrum, m, pair, mirror_sign)


def apply_normal_operator(spectra: np.ndarray, rings: Rings) -> None:
    """Replace `spectra` by the spectra of the samples that they synthesize."""
    cost = spectra.shape[1] * spectra.shape[-1] * 2
    run_rows(_apply_aliasing, 4 * len(spectra), cost, *_get_tables(rings), spectra)
