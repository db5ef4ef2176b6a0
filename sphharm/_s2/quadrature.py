"""The colatitudes of the supported grids, and their quadrature weights."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import scipy.fft
import scipy.special

from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.backend.validation import check_memory

Grid: TypeAlias = Literal["gauss-legendre", "driscoll-healy", "equiangular", "cell-centred"]

_NEWTON_STEPS = 2  # that refine SciPy's Gauss-Legendre nodes


class Rule(NamedTuple):
    """A quadrature rule in colatitude, for any number of rings."""

    compute_nodes: Callable[[int], tuple[np.ndarray, np.ndarray]]
    """Maps a ring count to the colatitudes and their weights, which sum to 2."""
    count_exact_rings: Callable[[int], int]
    """Maps lmax to the minimum ring count that integrates a product of two signals exactly."""
    count_min_rings: Callable[[int], int]
    """Maps lmax to the minimum ring count from which a signal can be recovered."""


def _compute_gauss_legendre(ring_count: int) -> tuple[np.ndarray, np.ndarray]:
    check_memory(12.0 * ring_count**2, f"finding {ring_count:,} Gauss-Legendre nodes")
    theta = np.arccos(scipy.special.roots_legendre(ring_count)[0][::-1][: (ring_count + 1) // 2])
    # Near the poles, arccos and SciPy's weights both lose digits. Newton's method in theta, on the
    # cosine series of the Legendre polynomial, restores them.
    k = np.arange(1, ring_count + 1)
    binomials = np.cumprod(np.concatenate([[1.0], (k - 0.5) / k]))
    series = binomials * binomials[::-1]
    frequencies = np.arange(ring_count, -ring_count - 1, -2)
    for _ in range(_NEWTON_STEPS):
        phases = theta[:, None] * frequencies
        derivative = -np.sin(phases) @ (series * frequencies)
        theta = theta - np.cos(phases) @ series / derivative
    weights = 2 / derivative**2
    mirrored = slice(ring_count // 2)
    return np.r_[theta, np.pi - theta[mirrored][::-1]], np.r_[weights, weights[mirrored][::-1]]


def _compute_driscoll_healy(ring_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Fejer's second rule, preceded by a ring of weight zero at the north pole."""
    theta = np.pi * np.arange(ring_count) / ring_count
    k = np.arange(1, ring_count)
    sine_sums = np.r_[0.0, scipy.fft.dst(k % 2 / k, type=1)]
    return theta, 2 / ring_count * np.sin(theta) * sine_sums


def compute_cosine_moments(k: np.ndarray) -> np.ndarray:
    """Return the integrals of ``cos(k theta) sin(theta)`` from 0 to pi."""
    is_even = k % 2 == 0
    return np.where(is_even, 2 / (1 - (k * is_even) ** 2), 0)


def _compute_equiangular(ring_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The Clenshaw-Curtis rule."""
    moments = compute_cosine_moments(np.arange(ring_count))
    weights = scipy.fft.dct(moments, type=1) / (ring_count - 1)
    weights[[0, -1]] /= 2
    return np.linspace(0, np.pi, ring_count), weights


def _compute_cell_centred(ring_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Fejer's first rule."""
    k = np.arange(ring_count)
    weights = scipy.fft.dct(compute_cosine_moments(k), type=3) / ring_count
    return np.pi * (k + 0.5) / ring_count, weights


RULES: dict[str, Rule] = {
    "gauss-legendre": Rule(_compute_gauss_legendre, lambda l: l + 1, lambda l: l + 1),
    "driscoll-healy": Rule(_compute_driscoll_healy, lambda l: 2 * l + 2, lambda l: 2 * l + 2),
    "equiangular": Rule(_compute_equiangular, lambda l: 2 * l + 1, lambda l: l + 2),
    "cell-centred": Rule(_compute_cell_centred, lambda l: 2 * l + 1, lambda l: l + 1),
}


@cache_table
def get_nodes_and_weights(grid: str, ring_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the read-only colatitudes and weights of `ring_count` rings."""
    theta, weights = RULES[grid].compute_nodes(ring_count)
    return make_readonly(theta), make_readonly(weights)


def compute_unit_vectors(theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
    """Return the points ``(..., 3)`` at colatitudes `theta` and longitudes `phi`, broadcast."""
    components = np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)
    return np.stack(np.broadcast_arrays(*components), axis=-1)
