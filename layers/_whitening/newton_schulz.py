"""The Newton-Schulz iteration for the inverse square root of A = covariance + eps, (sets, d, d).

With A divided by its Frobenius norm, it takes ``M = Z A Z`` to the identity by ``Z <- T Z`` and
``M <- T M T``, where ``T = 3/2 + U`` and ``U = -M / 2``. Each U depends only on the previous U, so
errors in Z never feed back, and the gradient of ``Z @ weights`` needs only the factors T.
"""

import itertools
from typing import Any

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.backend.memory import allocate_aligned
from orthoharm.layers._whitening.padded_gemm import (
    FULL,
    SYMMETRIC,
    add_transpose,
    allocate_stacks,
    multiply_add,
)

# Asymmetric rounding errors in null directions grow 2.25 times per step. After this many steps,
# mirroring one triangle of a product would spread them into the other directions.
_MAX_SYMMETRIC_STEPS = 8


def _view_diagonals(a: Array) -> Array:
    """Return a writable view (sets, 1, d) of the diagonals of a contiguous stack."""
    return a.reshape(len(a), 1, a.shape[2] ** 2)[..., :: a.shape[2] + 1]


def _compute_inner_products(a: Array, b: Array) -> Array:
    """Return the Frobenius inner products of two stacks, (sets, 1, 1)."""
    if type(a) is type(b) is np.ndarray:  # row by row, because einsum's sums are not pairwise
        return np.einsum("sij,sij->si", a, b).sum(axis=1)[:, None, None]
    return (a * b).sum(axis=(1, 2), keepdims=True)


def _compute_max_diagonal(covariance: Array, eps: float) -> Array:
    """Return a nonzero divisor of A that keeps its squares from overflowing or underflowing."""
    maximum = abs(covariance.diagonal(0, 1, 2)).max(axis=1)[:, None, None] + eps
    return autodiff.stop_gradient(maximum + (maximum == 0))


def _compute_norms(a: Array) -> Array:
    """Return the Frobenius norms, with 1 for a zero matrix."""
    square = _compute_inner_products(a, a)
    return np.sqrt(square + (square == 0))


def _get_ridge(a: Array) -> float:
    """Return a shift for null eigenvalues, which would diverge if rounding made them negative."""
    return 2 * float(np.finfo(a.dtype).eps)


def _detect_divergence(u: Array, norm: Array) -> Array:
    """Test the eigenvalues u of U: if they are in [-1/2, 0], ``u (u + 1/2)`` is not positive."""
    shifted = u.copy()
    _view_diagonals(shifted)[...] += 0.5
    is_bounded = _compute_inner_products(shifted, u) <= _get_ridge(u) ** 0.5
    return ~is_bounded & np.isfinite(norm)  # NaN in A propagates, and is not a divergence


def _iterate_with_arrays(
    covariance: Array, weights: Array, eps: float, iterations: int
) -> tuple[Array, ...]:
    """Compute `apply_iteration` in array code, which is differentiable and runs on any device."""
    identity = backend.identity(covariance.shape[2], covariance.dtype, like=covariance)
    max_diagonal = _compute_max_diagonal(covariance, eps)
    shift = 1.5 * identity
    a = (covariance + eps * identity) / max_diagonal
    norm = _compute_norms(a)
    u = a * (-0.5 / norm) - _get_ridge(a) * identity
    scale = (norm * max_diagonal) ** -0.5
    t = u + shift
    root = autodiff.stop_gradient(scale * t)
    weights = matmul(t, weights)
    for _ in range(iterations - 1):
        u = matmul(matmul(t, t), u)
        t = u + shift
        root = matmul(autodiff.stop_gradient(t), root)
        weights = matmul(t, weights)
    return scale * weights, root, _detect_divergence(*autodiff.stop_gradient((u, norm)))


@autodiff.primitive
def _iterate_on_cpu(
    covariance: np.ndarray, weights: np.ndarray, eps: float, iterations: int
) -> tuple[Array, ...]:
    """Return the results of `apply_iteration`, then every U and the norm of A for the adjoint."""
    _, size, column_count = weights.shape
    max_diagonal = _compute_max_diagonal(covariance, eps)
    stacks = allocate_stacks(iterations + 2, covariance, max_diagonal)
    iterates = stacks[:-2]
    root, scratch = stacks[-2:]

    first_u = iterates[0]
    diagonals = _view_diagonals(first_u)[..., :size]
    diagonals += eps / max_diagonal
    norm = _compute_norms(first_u)
    first_u *= -0.5 / norm
    diagonals -= _get_ridge(first_u)
    scale = (norm * max_diagonal) ** -0.5
    np.multiply(first_u, scale, out=root)
    _view_diagonals(root)[..., :size] += 1.5 * scale

    for step, (u, next_u) in enumerate(itertools.pairwise(iterates)):
        form = SYMMETRIC if step < _MAX_SYMMETRIC_STEPS else FULL
        multiply_add(scratch, u, u, 1.5, u, form)  # T U
        multiply_add(next_u, u, scratch, 1.5, scratch, form)  # T T U
        multiply_add(scratch, next_u, root, 1.5, root, form)  # T Z, with the next T
        root, scratch = scratch, root

    padded_weights, whitened = allocate_stacks(2, weights)
    multiply_add(whitened, root, padded_weights, 0.0, padded_weights)
    return (
        whitened[:, :size, :column_count],
        root[:, :size, :size],
        _detect_divergence(iterates[-1], norm),
        iterates,
        norm * max_diagonal,
    )


def _backpropagate_steps(
    iterates: np.ndarray, weights: np.ndarray, grad_whitened: np.ndarray, norm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the padded cotangents of the first U, divided by ``-2 * norm``, and of ``weights.T``.

    Only the symmetric part is needed, so a step takes two square products instead of four.
    """
    operands = allocate_stacks(len(iterates), weights, -2 * norm)  # what each factor T multiplies
    for u, operand, next_operand in zip(iterates, operands, operands[1:], strict=False):
        multiply_add(next_operand, u, operand, 1.5, operand)
    grad_rows, next_grad_rows = allocate_stacks(2, grad_whitened.swapaxes(1, 2), np.sqrt(norm))
    grad_u, symmetrized, p = allocate_aligned((3, *iterates.shape[1:]), grad_whitened.dtype)
    for step, (u, operand) in enumerate(zip(iterates[::-1], operands[::-1], strict=True)):
        if step:  # grad_u = T (P + P.T / 2), where P = (T - 1) (grad_u + grad_u.T)
            add_transpose(symmetrized, grad_u, 1.0)
            multiply_add(p, u, symmetrized, 0.5, symmetrized)
            add_transpose(symmetrized, p, 0.5)
            multiply_add(grad_u, u, symmetrized, 1.5, symmetrized)
        multiply_add(grad_u, operand, grad_rows, 1.0 if step else 0.0, grad_u)
        multiply_add(next_grad_rows, grad_rows, u, 1.5, grad_rows)
        grad_rows, next_grad_rows = next_grad_rows, grad_rows
    return grad_u, grad_rows


def _compute_adjoint(
    g: list[Any], out: Any, covariance: Array, weights: Any, eps: float, iterations: int
) -> tuple[Array, ...]:
    grad_whitened = g[0]
    if autodiff.is_traced(grad_whitened, covariance, weights):
        _, pullback = autodiff.vjp(
            lambda a, w: _iterate_with_arrays(a, w, eps, iterations)[0], covariance, weights
        )
        return pullback(grad_whitened)
    whitened, _, _, iterates, norm = out
    _, size, column_count = weights.shape
    grad_a, grad_rows = _backpropagate_steps(iterates, weights, grad_whitened, norm)
    # The norm of A scales both the result and the first U.
    result_term = _compute_inner_products(grad_whitened, whitened) / norm
    grad_a += (result_term - 4 * _compute_inner_products(grad_a, iterates[0])) * iterates[0]
    return grad_a[:, :size, :size], grad_rows[:, :column_count, :size].swapaxes(1, 2)


_iterate_on_cpu.define_joint_adjoint(_compute_adjoint)


def apply_iteration(
    covariance: Array, weights: Array, eps: float, iterations: int
) -> tuple[Array, Array, Array]:
    """Return ``A ** -0.5 @ weights`` and, untraced, the root and divergence flags (sets, 1, 1)."""
    iterate = _iterate_on_cpu if is_on_host(covariance) else _iterate_with_arrays
    with np.errstate(over="ignore", invalid="ignore"):
        whitened, root, diverges, *_ = iterate(covariance, weights, eps, iterations)
    return whitened, autodiff.stop_gradient(root), autodiff.stop_gradient(diverges)
