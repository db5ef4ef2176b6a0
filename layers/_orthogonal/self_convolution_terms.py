"""Tables that express a kernel's self-convolution with few matrix products.

With the taps K[t] as (in, out) matrices, the self-convolution at shift u is the sum over t of
``K[t].T @ K[t + u * stride]``. Its squared distance from the identity follows from terms
``left.T @ right - target * I``, where `left` and `right` are stacks of combinations of taps. There
is one term for each shift, each frequency or each evaluation point. Opposite terms are transposes
of each other, so half of them suffice. The first is its own opposite, and has ``left == right``.

Dividing a tap's coordinates by the stride gives its *cell* (the quotient) and its *phase* (the
remainder). Only taps of the same phase are multiplied.
"""

import math
from typing import NamedTuple

import numpy as np

from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.backend.validation import check_memory

_WORKSPACE_BYTES_PER_ENTRY = 48.0  # while the tables are built


class Terms(NamedTuple):
    """A batch of terms whose stacks have the same height."""

    left: np.ndarray
    """(terms, height, taps): the coefficients of the taps in each left stack."""
    right: np.ndarray
    """(terms, height, taps): the same for each right stack."""
    targets: np.ndarray
    """(terms,): the multiples of the identity to subtract."""


def _build_shift_terms(cells: np.ndarray, phases: np.ndarray) -> list[Terms]:
    """Return one term per shift, with only the pairs of taps that overlap at that shift."""
    offsets = cells @ [2 * cells[:, 1].max() + 1, 1]
    shifts = np.where(phases[:, None] == phases, offsets - offsets[:, None], -1)
    unique_shifts, heights = np.unique(shifts[shifts >= 0], return_counts=True)
    identity = np.eye(len(cells))
    batches = []
    for height in np.unique(heights)[::-1]:
        batch = unique_shifts[heights == height]
        pairs = np.nonzero(shifts == batch[:, None, None])
        _, left_taps, right_taps = np.reshape(pairs, (3, -1, height))
        weight = math.sqrt(2) if batch[0] else 1.0  # shift 0 has the tallest stack, so is alone
        targets = 1.0 * (batch == 0)
        batches.append(Terms(identity[left_taps], weight * identity[right_taps], targets))
    return batches


def _build_frequency_terms(cells: np.ndarray, phases: np.ndarray) -> list[Terms]:
    """Return one real term per frequency.

    The real and imaginary parts of a Hermitian matrix are orthogonal, so their sum has its norm.
    """
    max_shift = cells.max(axis=0)
    period = 2 * max_shift + 1
    frequencies = np.indices(period).reshape(2, -1).T - max_shift
    count = len(frequencies)
    angles = 2 * np.pi * frequencies[count // 2 + 1 :] / period @ cells.T
    phase_masks = phases == np.unique(phases)[:, None]
    weight = math.sqrt(2 / count)
    cos, sin = (function(angles)[:, None] * phase_masks for function in (np.cos, np.sin))
    zero_frequency = phase_masks[None] / count**0.25
    left = np.hstack([cos, sin])
    right = weight * np.hstack([cos + sin, sin - cos])
    return [
        Terms(zero_frequency, zero_frequency, np.array([count**-0.5])),
        Terms(left, right, np.full(len(cos), weight)),
    ]


@cache_table
def build_orthogonal_terms(
    kernel_shape: tuple[int, ...], stride: tuple[int, int]
) -> tuple[Terms, ...]:
    """Return terms whose squares sum to the distance: per shift or per frequency, by cost."""
    cells, remainders = np.divmod(np.indices(kernel_shape).reshape(2, -1).T, stride)
    phases = remainders @ [stride[1], 1]
    phase_sizes = np.bincount(phases)
    shift_cost = phase_sizes @ (phase_sizes + 1) // 2
    frequency_cost = len(phase_sizes) * np.prod(2 * cells.max(axis=0) + 1)
    nbytes = _WORKSPACE_BYTES_PER_ENTRY * int(min(shift_cost, frequency_cost)) * len(cells)
    check_memory(nbytes, f"the self-convolution of {kernel_shape[0]}x{kernel_shape[1]} taps")
    build_terms = _build_shift_terms if shift_cost <= frequency_cost else _build_frequency_terms
    return tuple(Terms(*map(make_readonly, terms)) for terms in build_terms(cells, phases))


def _evaluate_monomials(tap_count: int, monomial_count: int) -> np.ndarray:
    """Evaluate the monomials of one degree in (x, y), at points that swapping x and y reverses."""
    angles = np.pi / 4 + np.pi * np.arange(1 - tap_count, tap_count)[:, None] / (2 * tap_count - 1)
    powers = np.arange(monomial_count)
    return np.asarray(np.cos(angles) ** powers[::-1] * np.sin(angles) ** powers)


def build_coupled_terms(kernel_shape: tuple[int, ...]) -> tuple[Terms, np.ndarray]:
    """Return the Toom-Cook terms for stride 1, and their coupling matrix.

    Real points cost half as much as frequencies, but are not orthogonal. The distance is the inner
    product of the terms with their combinations by the coupling matrix, whose columns are for the
    terms and then for their transposes. The rounding error grows fast with the number of taps.
    """
    left = np.kron(*(_evaluate_monomials(n, n) for n in kernel_shape))[:, None]
    values = np.kron(*(_evaluate_monomials(n, 2 * n - 1) for n in kernel_shape))
    metric = np.linalg.inv(values @ values.T)
    middle = len(values) // 2
    kept = np.s_[middle:]
    opposite = np.s_[middle::-1]
    weights = np.where(np.arange(middle + 1), 1, 0.5)  # the middle point is its own opposite
    halves = [metric[kept, columns] * weights for columns in (kept, opposite)]
    terms = Terms(left[kept], left[opposite], values[kept, middle])
    return terms, 2 * weights[:, None] * np.hstack(halves)
