"""Primitives that process all degrees of a spherical signal in one step of the tape.

At the sizes of a network, recording each reshape of each degree would cost more than the
arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from orthoharm import autodiff, sphharm
from orthoharm.backend import Array
from orthoharm.backend.cuda.cublas import matmul


def _to_matrix(fragments: Array, row_count: int) -> Array:
    """Reshape one degree to a matrix, with the examples innermost as the transforms store them."""
    batch_ndim = fragments.ndim - 2
    transposed = fragments.transpose(batch_ndim, batch_ndim + 1, *range(batch_ndim))
    return transposed.reshape(row_count, fragments.size // row_count)


def _from_matrix(matrix: Array, tau: int, l: int, batch_shape: tuple[int, ...]) -> Array:
    """Invert `_to_matrix`, for `tau` fragments of degree `l`."""
    fragments = matrix.reshape(tau, 2 * l + 1, *batch_shape)
    return fragments.transpose(*range(2, len(batch_shape) + 2), 0, 1)


@autodiff.primitive
def mix_channels(*arrays: Array) -> tuple[Array, ...]:
    """Return ``matrix.T @ x`` per degree. `arrays` holds all the fragments, then all matrices."""
    degree_count = len(arrays) // 2
    results = []
    for l, (x, matrix) in enumerate(zip(arrays[:degree_count], arrays[degree_count:], strict=True)):
        product = matmul(matrix.T, _to_matrix(x, len(matrix)))
        results.append(_from_matrix(product, matrix.shape[1], l, x.shape[:-2]))
    return tuple(results)


def _compute_mixing_adjoint(
    g: list[Array], out: tuple[Array, ...], *arrays: Array
) -> tuple[Array, ...]:
    g = autodiff.fill_unused(g, out)
    fragments = arrays[: len(out)]
    matrices = arrays[len(out) :]
    grad_matrices = (
        matmul(_to_matrix(x, x.shape[-2]), _to_matrix(cotangent, cotangent.shape[-2]).T)
        for x, cotangent in zip(fragments, g, strict=True)
    )
    return *mix_channels(*g, *(matrix.T for matrix in matrices)), *grad_matrices


def _compute_inner_products(left: Sequence[Array], right: Sequence[Array], channels: int) -> Array:
    """Return the inner products (degrees, channels) of two signals, summed over the batch."""
    pairs = (
        (_to_matrix(x, channels), _to_matrix(y, channels)) for x, y in zip(left, right, strict=True)
    )
    return np.stack([matmul(x[:, None], y[:, :, None])[:, 0, 0] for x, y in pairs])


@autodiff.primitive
def compute_squared_norms(*fragments: Array, channels: int) -> Array:
    """Return the squared norms (degrees, channels) of a signal, summed over the batch."""
    return _compute_inner_products(fragments, fragments, channels)


@autodiff.primitive
def scale_channels(scales: Array, *fragments: Array) -> tuple[Array, ...]:
    """Multiply a signal by the factors `scales`, of shape (degrees, channels)."""
    results = []
    for factors, x in zip(scales, fragments, strict=True):
        matrix = _to_matrix(x, len(factors)) * factors[:, None]
        results.append(_from_matrix(matrix, x.shape[-2], x.shape[-1] // 2, x.shape[:-2]))
    return tuple(results)


def _compute_scaling_adjoint(
    g: list[Array], out: Any, scales: Array, *fragments: Array
) -> tuple[Array, ...]:
    g = autodiff.fill_unused(g, out)
    return _compute_inner_products(g, fragments, scales.shape[1]), *scale_channels(scales, *g)


@autodiff.primitive
def to_blocks(*fragments: Array) -> tuple[Array, ...]:
    """Return blocks (channels, ..., 2l+1, 2l+1). With channels first, the batch stays innermost."""
    ndim = fragments[0].ndim - 2
    blocks = sphharm.fragments_to_blocks(fragments, channels=True)
    return tuple(x.transpose(ndim, *range(ndim), ndim + 1, ndim + 2) for x in blocks)


@autodiff.primitive
def from_blocks(*blocks: Array) -> tuple[Array, ...]:
    """Invert `to_blocks`."""
    ndim = blocks[0].ndim - 3
    batch_first = [x.transpose(*range(1, ndim + 1), 0, ndim + 1, ndim + 2) for x in blocks]
    return tuple(sphharm.blocks_to_fragments(batch_first, channels=True))


mix_channels.define_joint_adjoint(_compute_mixing_adjoint)
compute_squared_norms.define_joint_adjoint(
    lambda g, out, *fragments, channels: scale_channels(2 * g, *fragments)
)
scale_channels.define_joint_adjoint(_compute_scaling_adjoint)
to_blocks.define_joint_adjoint(lambda g, out, *_: from_blocks(*autodiff.fill_unused(g, out)))
from_blocks.define_joint_adjoint(lambda g, out, *_: to_blocks(*autodiff.fill_unused(g, out)))
