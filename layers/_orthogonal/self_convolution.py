"""The squared distance of a kernel's self-convolution from the identity, and its gradient."""

import itertools
import math
from typing import Any

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.jit.decorators import as_kernel_input, jit_kernel
from orthoharm.backend.parallel.pool import run_blas_tasks
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.backend.validation import check_memory
from orthoharm.layers._orthogonal.self_convolution_terms import (
    Terms,
    build_coupled_terms,
    build_orthogonal_terms,
)

_MIN_PARALLEL_MULTIPLY_ADDS = 2**23
# Toom-Cook terms cannot be split among threads, so larger problems are faster without them.
_MAX_TOOM_COOK_MULTIPLY_ADDS = 2**25
_MAX_TOOM_COOK_TAPS = 3  # per axis; the rounding error grows fast with more
_PART_COUNT = 4  # partial sums of the gradient, independent of the thread count
_WORKSPACE_KERNEL_COPIES = 16


def _compute_with_arrays(kernel: Array, stride: tuple[int, int], groups: int) -> Array:
    """Compute the distance in array code, which is differentiable and runs on any device."""
    taps = kernel.reshape(math.prod(kernel.shape[:2]), -1)
    group_outputs = kernel.shape[3] // groups
    identity = backend.identity(group_outputs, kernel.dtype, like=kernel)
    total: Any = 0
    for terms in build_orthogonal_terms(kernel.shape[:2], stride):
        left_table, right_table, targets = (get_table_like(table, kernel) for table in terms)
        tables = left_table, right_table
        stacks = (taps[None] if len(taps) == 1 else table @ taps for table in tables)
        left, right = (stack.reshape(len(stack), -1, groups, group_outputs) for stack in stacks)
        products = left.transpose(2, 0, 3, 1) @ right.transpose(2, 0, 1, 3)
        residual = products - targets[:, None, None] * identity
        total = total + np.vdot(residual, residual)
    return total


@cache_table
def _plan_parts(
    shape: tuple[int, ...], stride: tuple[int, int], groups: int, dtype: np.dtype
) -> tuple[tuple[np.ndarray, ...], ...]:
    """Split the terms into parts of similar cost, and return each part's `_sum_terms` tables."""
    batches: tuple[Terms, ...] = build_orthogonal_terms(shape[:2], stride)
    product_count = sum(terms.left[..., 0].size for terms in batches)
    cost = 3 * product_count * shape[2] * shape[3] ** 2 // groups
    part_count = _PART_COUNT if cost >= _MIN_PARALLEL_MULTIPLY_ADDS else 1
    coupling = np.zeros((0, 0))
    is_small = max(shape[:2]) <= _MAX_TOOM_COOK_TAPS and cost < _MAX_TOOM_COOK_MULTIPLY_ADDS
    if stride == (1, 1) and is_small:
        terms, coupling = build_coupled_terms(shape[:2])
        batches = (terms,)
        part_count = 1

    stacks = [stack for terms in batches for stack in np.hstack([terms.left, terms.right])]
    targets = np.concatenate([terms.targets for terms in batches])
    table = np.vstack(stacks)
    starts = np.cumsum([0, *map(len, stacks)])
    # Each term goes to the part that contains its middle row.
    row_bounds = np.linspace(0, len(table), part_count + 1)
    term_bounds = np.unique(np.searchsorted(starts[:-1] + starts[1:], 2 * row_bounds))
    return tuple(
        (
            make_readonly(table[starts[first] : starts[stop]], dtype),
            make_readonly(starts[first : stop + 1] - starts[first]),
            make_readonly(targets[first:stop], dtype),
            make_readonly(coupling, dtype),
        )
        for first, stop in itertools.pairwise(term_bounds)
    )


@jit_kernel
def _split_in_half(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


@jit_kernel
def _sum_terms(
    kernel: np.ndarray,
    table: np.ndarray,
    starts: np.ndarray,
    targets: np.ndarray,
    coupling: np.ndarray,
    is_first_part: bool,
    out: np.ndarray,
) -> float:
    """Return one part of the distance, for a `kernel` of shape (groups, taps, in, out).

    Half of its gradient is written to `out`, unless that is empty. Each term has the rows of
    `table` between two `starts`: its left stack, then its right stack.
    """
    groups, tap_count, inputs, outputs = kernel.shape
    term_count = len(targets)
    stacks = np.empty((len(table) * inputs, outputs), kernel.dtype)
    scratch = np.empty((np.diff(starts).max() // 2 * inputs, outputs), kernel.dtype)
    residuals = np.empty((term_count + len(coupling), outputs, outputs), kernel.dtype)
    weighted = np.empty_like(residuals[:term_count]) if len(coupling) else residuals
    total = 0.0
    for group in range(groups):
        np.dot(table, kernel[group].reshape(tap_count, -1), stacks.reshape(len(table), -1))
        for term in range(term_count):
            left, right = _split_in_half(stacks[starts[term] * inputs : starts[term + 1] * inputs])
            residual = np.dot(left.T, right, residuals[term])
            for i in range(outputs):
                residual[i, i] -= targets[term]
            if len(coupling):
                for i in range(outputs):
                    for j in range(outputs):
                        residuals[term_count + term, i, j] = residual[j, i]
        if len(coupling):
            flat_residuals = residuals.reshape(2 * term_count, -1)
            np.dot(coupling, flat_residuals, weighted.reshape(term_count, -1))
        for term in range(term_count):
            total += np.dot(residuals[term].ravel(), weighted[term].ravel())
        if not len(out):
            continue
        for term in range(term_count):  # overwrite each stack with its cotangent
            left, right = _split_in_half(stacks[starts[term] * inputs : starts[term + 1] * inputs])
            grad_left = right  # the very first term is symmetric, so its cotangents are equal
            if term or not is_first_part:
                grad_left = np.dot(right, weighted[term].T, scratch[: len(left)])
            np.dot(left, weighted[term], right)
            target = left.ravel()
            source = grad_left.ravel()
            for i in range(len(target)):
                target[i] = source[i]
        np.dot(table.T, stacks.reshape(len(table), -1), out[group].reshape(tap_count, -1))
    return total


def _compute_on_cpu(
    kernel: Array, stride: tuple[int, int], groups: int, needs_gradient: bool
) -> tuple[Any, np.ndarray]:
    """Return the distance and, if `needs_gradient`, the partial sums of half its gradient."""
    parts = _plan_parts(kernel.shape, stride, groups, kernel.dtype)
    split = kernel.reshape(-1, kernel.shape[2], groups, kernel.shape[3] // groups)
    grouped = as_kernel_input(split.transpose(2, 0, 1, 3))
    totals = [0.0] * len(parts)
    gradients = np.empty((len(parts), groups * needs_gradient, *grouped.shape[1:]), kernel.dtype)

    def compute_part(part: int) -> None:
        totals[part] = _sum_terms(grouped, *parts[part], part == 0, gradients[part])

    run_blas_tasks(compute_part, len(parts))
    return kernel.dtype.type(sum(totals)), gradients


@autodiff.primitive
def _compute_with_gradient(
    kernel: Array, stride: tuple[int, int], groups: int
) -> tuple[Array, Array]:
    """Return the distance and half its gradient, from one pass."""
    distance, parts = _compute_on_cpu(kernel, stride, groups, needs_gradient=True)
    half_gradient = parts.sum(axis=0) if len(parts) > 1 else parts[0]
    return distance, half_gradient.transpose(1, 2, 0, 3).reshape(kernel.shape)


def _compute_adjoint(
    g: list[Any], out: tuple[Array, Array], kernel: Array, stride: tuple[int, int], groups: int
) -> Any:
    grad_distance, grad_half_gradient = g
    grad_kernel = 0 if grad_distance is None else 2 * grad_distance * out[1]
    if grad_half_gradient is None:
        return grad_kernel
    compute_gradient = autodiff.grad(_compute_with_arrays)
    _, apply_hessian = autodiff.vjp(lambda k: compute_gradient(k, stride, groups), kernel)
    return grad_kernel + apply_hessian(grad_half_gradient / 2)[0]


_compute_with_gradient.define_adjoints(_compute_adjoint)


def compute_distance_from_identity(kernel: Array, stride: tuple[int, int], groups: int) -> Array:
    """Return the squared distance, summed over groups. `stride` is at most the kernel's size."""
    nbytes = _WORKSPACE_KERNEL_COPIES * kernel.dtype.itemsize * kernel.size
    check_memory(nbytes, "the self-convolution of this kernel")
    if is_on_host(kernel) and autodiff.is_traced(kernel):
        return _compute_with_gradient(kernel, stride, groups)[0]
    if is_on_host(kernel) and kernel.shape[:2] != (1, 1):  # one tap is one symmetric product
        return _compute_on_cpu(kernel, stride, groups, needs_gradient=False)[0]
    return _compute_with_arrays(kernel, stride, groups)
