"""A mixed-radix FFT of any length, with an independent signal in each vector lane.

A complex number is a block of two rows. The transform is in place and has the sign ``exp(+i..)``.
Its input is in digit-reversed order, which the transposes that fill the lanes produce at no cost.

A butterfly combines the numbers at ``row + j * stride``, each times the twiddle factor
``roots[j * root]``.
"""

from typing import Any, NamedTuple

import numpy as np

from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.simd import blocks
from orthoharm.backend.simd.blocks import multiply_by_i
from orthoharm.backend.tables import cache_table, make_readonly


class Plan(NamedTuple):
    """The tables of one transform length."""

    radices: np.ndarray
    roots: np.ndarray
    """The roots of unity, with shape (length, cosine or sine)."""
    input_rows: np.ndarray
    output_rows: np.ndarray
    """The buffer row of each element, with shape (real or imaginary, length)."""


def factorize_length(length: int) -> list[int]:
    """Return the radix of each pass: odd primes in descending order, at most one 2, then 4s."""
    primes = []
    factor = 2
    while length > 1:
        if length % factor:
            factor = factor + 1 if factor * factor < length else length
        else:
            primes.append(factor)
            length //= factor
    two_count = primes.count(2)
    return primes[two_count:][::-1] + [2] * (two_count % 2) + [4] * (two_count // 2)


@cache_table
def get_plan(length: int, dtype: np.dtype) -> Plan:
    """Return the plan of a transform of `length` complex elements."""
    radices = factorize_length(length)
    indices = np.arange(length)
    angles = 2 * np.pi / length * np.where(2 * indices > length, indices - length, indices)
    digit_reversed = indices.reshape(radices[::-1]).T.ravel()
    return Plan(
        radices=make_readonly(radices, np.intp),
        roots=make_readonly(np.stack([np.cos(angles), np.sin(angles)], axis=1), dtype),
        input_rows=make_readonly([2 * digit_reversed, 2 * digit_reversed + 1], np.int32),
        output_rows=make_readonly([2 * indices, 2 * indices + 1], np.int32),
    )


@jit_inline
def _load_twiddled(buffer: np.ndarray, row: int, roots: np.ndarray, root: int) -> Any:
    z = blocks.load(buffer, row, 2)
    return simd.splat(roots, 2 * root) * z + simd.splat(roots, 2 * root + 1) * multiply_by_i(z)


@jit_inline
def _apply_radix_2(buffer: np.ndarray, row: int, stride: int, roots: np.ndarray, root: int) -> None:
    a = blocks.load(buffer, row, 2)
    b = _load_twiddled(buffer, row + stride, roots, root)
    blocks.store(buffer, row, a + b)
    blocks.store(buffer, row + stride, a - b)


@jit_inline
def _apply_radix_4(buffer: np.ndarray, row: int, stride: int, roots: np.ndarray, root: int) -> None:
    a = blocks.load(buffer, row, 2)
    b = _load_twiddled(buffer, row + stride, roots, root)
    c = _load_twiddled(buffer, row + 2 * stride, roots, 2 * root)
    d = _load_twiddled(buffer, row + 3 * stride, roots, 3 * root)
    blocks.store(buffer, row, (a + c) + (b + d))
    blocks.store(buffer, row + stride, (a - c) + multiply_by_i(b - d))
    blocks.store(buffer, row + 2 * stride, (a + c) - (b + d))
    blocks.store(buffer, row + 3 * stride, (a - c) - multiply_by_i(b - d))


@jit_inline
def _apply_odd_radix(
    buffer: np.ndarray,
    row: int,
    stride: int,
    roots: np.ndarray,
    root: int,
    radix: int,
    root_step: int,
) -> None:
    """A direct DFT over the sums and differences of opposite inputs, four outputs at a time."""
    length = len(roots)
    half_radix = radix // 2
    scratch_row = 2 * length
    first_input = blocks.load(buffer, row, 2)
    for j in range(1, half_radix + 1):
        a = _load_twiddled(buffer, row + j * stride, roots, j * root)
        b = _load_twiddled(buffer, row + (radix - j) * stride, roots, (radix - j) * root)
        blocks.store(buffer, scratch_row + 4 * j, a + b)
        blocks.store(buffer, scratch_row + 4 * j + 2, multiply_by_i(a - b))
    for k in range(0, half_radix + 1, 2):
        even = next_even = first_input
        odd = next_odd = blocks.zero(buffer, 2)
        angle = next_angle = 0
        for j in range(1, half_radix + 1):
            angle += k * root_step
            next_angle += (k + 1) * root_step
            angle -= length if angle >= length else 0
            next_angle -= length if next_angle >= length else 0
            pair_sum = blocks.load(buffer, scratch_row + 4 * j, 2)
            pair_difference = blocks.load(buffer, scratch_row + 4 * j + 2, 2)
            even += simd.splat(roots, 2 * angle) * pair_sum
            odd += simd.splat(roots, 2 * angle + 1) * pair_difference
            next_even += simd.splat(roots, 2 * next_angle) * pair_sum
            next_odd += simd.splat(roots, 2 * next_angle + 1) * pair_difference
        blocks.store(buffer, row + k * stride, even + odd)
        blocks.store(buffer, row + (radix - k if k else 0) * stride, even - odd)
        blocks.store(buffer, row + (k + 1) * stride, next_even + next_odd)
        blocks.store(buffer, row + (radix - k - 1) * stride, next_even - next_odd)


@jit_inline
def count_buffer_rows(plan: Plan) -> int:
    """Return the number of lane array rows that `transform_in_place` needs, scratch included."""
    return 4 * len(plan.roots) + 4


@jit_inline
def transform_in_place(plan: Plan, buffer: np.ndarray) -> None:
    """Transform the elements at ``plan.input_rows`` into those at ``plan.output_rows``."""
    roots = plan.roots
    length = len(roots)
    span = 1  # the length of the sub-transforms that are complete
    for radix in plan.radices:
        group_count = length // (span * radix)
        root_step = length // radix
        stride = 2 * span
        for group in range(group_count):
            row = group * radix * stride
            if radix == 4:
                for k in range(span):
                    _apply_radix_4(buffer, row + 2 * k, stride, roots, k * group_count)
            elif radix == 2:
                for k in range(span):
                    _apply_radix_2(buffer, row + 2 * k, stride, roots, k * group_count)
            elif radix == 3:  # a constant radix lets the compiler unroll the sums
                for k in range(span):
                    root = k * group_count
                    _apply_odd_radix(buffer, row + 2 * k, stride, roots, root, 3, root_step)
            elif radix == 5:
                for k in range(span):
                    root = k * group_count
                    _apply_odd_radix(buffer, row + 2 * k, stride, roots, root, 5, root_step)
            else:
                for k in range(span):
                    root = k * group_count
                    _apply_odd_radix(buffer, row + 2 * k, stride, roots, root, radix, root_step)
        span *= radix
