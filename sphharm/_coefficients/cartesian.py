"""Differentiable conversion of vectors to fragments, and of quaternions to rotation matrices."""

import math

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.cuda import share
from orthoharm.sphharm._coefficients.layout import check_vectors

# Quaternions within these bounds need no rescaling, in either precision.
_MIN_SQUARED_LENGTH = 1e-30
_MAX_SQUARED_LENGTH = 1e30


@autodiff.primitive
def _roll_triples(x: Array, forward: bool) -> Array:
    """Roll a last axis of length 3 by one element, mostly with one contiguous copy."""
    flat = x.reshape(-1)
    out = backend.empty((x.size,), x.dtype, like=x)
    if forward:
        out[1:] = flat[:-1]
        out[::3] = flat[2::3]
    else:
        out[:-1] = flat[1:]
        out[2::3] = flat[::3]
    return out.reshape(x.shape)


_roll_triples.define_adjoints(lambda g, out, x, forward: _roll_triples(g, not forward))


def to_vectors(fragments: Array) -> Array:
    """Convert fragments of degree 1 to the Cartesian vectors that rotate in the same way.

    Parameters
    ----------
    fragments : array, shape (..., 3)
        In the real basis, whose orders -1, 0 and 1 correspond to y, z and x.

    Returns
    -------
    array, shape (..., 3)
        The components (x, y, z). They are differentiable.
    """
    return _roll_triples(check_vectors(fragments, "fragments of degree 1"), True)


def from_vectors(vectors: Array) -> Array:
    """Convert Cartesian vectors to fragments of degree 1. This is the inverse of `to_vectors`.

    Parameters
    ----------
    vectors : array, shape (..., 3)
        The components (x, y, z).

    Returns
    -------
    array, shape (..., 3)
        Fragments in the real basis, with the components (y, z, x). They are differentiable.

    Examples
    --------
    >>> from_vectors([1.0, 2.0, 3.0])
    array([2., 3., 1.])
    """
    return _roll_triples(check_vectors(vectors, "vectors"), False)


@backend.RowKernel
def _matrix_kernel(start: int, stop: int, q: Array, out: Array) -> None:
    one, two = out.dtype.type(1), out.dtype.type(2)
    lower_bound = out.dtype.type(_MIN_SQUARED_LENGTH)
    upper_bound = out.dtype.type(_MAX_SQUARED_LENGTH)
    for n in share(start, stop):
        x, y, z, w = q[n, 0], q[n, 1], q[n, 2], q[n, 3]
        squared_length = x * x + y * y + z * z + w * w
        is_in_range = lower_bound < squared_length < upper_bound
        s = two / squared_length if is_in_range else out.dtype.type(math.nan)
        out[n, 0, 0] = one - s * (y * y + z * z)
        out[n, 1, 1] = one - s * (z * z + x * x)
        out[n, 2, 2] = one - s * (x * x + y * y)
        out[n, 0, 1], out[n, 1, 0] = s * (x * y - z * w), s * (x * y + z * w)
        out[n, 1, 2], out[n, 2, 1] = s * (y * z - x * w), s * (y * z + x * w)
        out[n, 2, 0], out[n, 0, 2] = s * (z * x - y * w), s * (z * x + y * w)


@autodiff.primitive
def _compute_matrices(q: Array) -> Array:
    """Return the matrices of quaternions `q`, with NaN where the squared length is out of range."""
    rows = q.reshape(-1, 4)
    out = _matrix_kernel(rows, like=q, shape=(len(rows), 3, 3), dtype=q.dtype, cost=20)
    return out.reshape(*q.shape[:-1], 3, 3)


def _compute_matrices_adjoint(g: Array, out: Array, q: Array) -> Array:
    """Multiply the torque (a, b, c) of `g` on the matrices by the quaternion ``2 q / |q|^2``."""
    moment = g @ out.swapaxes(-1, -2)
    a, b, c = (moment[..., j, i] - moment[..., i, j] for i, j in ((1, 2), (2, 0), (0, 1)))
    x, y, z, w = (q[..., i] for i in range(4))
    vector = w * a + b * z - c * y, w * b + c * x - a * z, w * c + a * y - b * x
    product = np.stack([*vector, -(a * x + b * y + c * z)], axis=-1)
    return product * (2 / (x * x + y * y + z * z + w * w))[..., None]


_compute_matrices.define_adjoints(_compute_matrices_adjoint)


def rotation_matrix(quaternion: Array) -> Array:
    """Convert quaternions to rotation matrices.

    Unlike SciPy's ``Rotation``, this function is differentiable. Its only singularity is the zero
    quaternion.

    Parameters
    ----------
    quaternion : array, shape (..., 4)
        The components (x, y, z, w), in SciPy's order, with any nonzero length.

    Returns
    -------
    array, shape (..., 3, 3)

    Raises
    ------
    ValueError
        If a quaternion has length zero.
    """
    q = check_vectors(quaternion, "a quaternion", 4)
    matrices = _compute_matrices(q)
    if np.isfinite(autodiff.stop_gradient(matrices)[..., 0, 0]).all():
        return matrices
    scale = abs(autodiff.stop_gradient(q)).max(axis=-1, keepdims=True)
    if (scale == 0).any():
        raise ValueError("a quaternion of length zero does not define a rotation")
    return _compute_matrices(q / scale)
