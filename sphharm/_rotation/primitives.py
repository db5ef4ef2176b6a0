"""Rotation as a differentiable primitive, and the selection of its real-basis implementation.

A rotation about z mixes only the orders m and -m. A rotation about y is a rotation about z between
two fixed rotations by pi/2. On a GPU, those are products with cached matrices. The module `cpu`
has the CPU algorithm.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import cast_precision, is_on_host
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.backend.validation import check_memory
from orthoharm.sphharm._coefficients.bases import (
    change_basis,
    join_complex_parts,
    split_complex_parts,
)
from orthoharm.sphharm._coefficients.layout import Basis, infer_lmax
from orthoharm.sphharm._rotation import cpu
from orthoharm.sphharm._special import tridiagonal_eigenvectors
from orthoharm.sphharm._special.generators import contract_generators

_Rotator: TypeAlias = Callable[[Array, int], Array]
"""A function that rotates real rows ``(..., rows, coefficients)``, given their lowest degree."""

# Forming a Wigner matrix costs as much as rotating its 2l+1 rows, plus a fixed overhead per call.
# It is done if the input has more than this many rows for each row of that cost.
_MIN_ROWS_PER_MATRIX_ROW = 2
_MATRIX_OVERHEAD_ROTATIONS = 10


def _compute_euler_angles(r: Array) -> tuple[Array, Array, Array]:
    """Return the ZYZ angles of `r`. Reading gamma after undoing alpha is accurate at the poles."""
    alpha = np.arctan2(r[..., 1, 2], r[..., 0, 2])
    beta = np.arctan2(np.hypot(r[..., 0, 2], r[..., 1, 2]), r[..., 2, 2])
    row = np.cos(alpha)[..., None] * r[..., 1, :] - np.sin(alpha)[..., None] * r[..., 0, :]
    return alpha, beta, np.arctan2(row[..., 0], row[..., 1])


@cache_table
def get_d_half_pi(l: int) -> np.ndarray:
    """Return Wigner's ``d(pi/2)`` of degree `l`, in the complex basis."""
    check_memory(64.0 * (2 * l + 1) ** 2, f"a Wigner matrix of degree {l}")
    return make_readonly(tridiagonal_eigenvectors.compute_d_half_pi(l))


@cache_table
def _get_z_to_y_matrix(l: int) -> np.ndarray:
    """Return the real Wigner matrix of ``Rz(pi/2) Ry(pi/2)``, which maps the z axis to y."""
    matrix = np.array([1, -1j, -1, 1j])[np.arange(-l, l + 1) % 4, None] * get_d_half_pi(l)
    rows_changed = change_basis(matrix.T, l, "real").T
    return make_readonly(change_basis(rows_changed.conj(), l, "real").real)


def _get_degree_slices(x: Array, lmin: int) -> dict[int, slice]:
    """Return the slice of each degree in the last axis of `x`, which starts at degree `lmin`."""
    degrees = range(lmin, infer_lmax(x.shape[-1], lmin) + 1)
    return {l: slice(l * l - lmin * lmin, (l + 1) ** 2 - lmin * lmin) for l in degrees}


def _rotate_about_z(x: Array, cos_sin: Array) -> Array:
    """Rotate rows of one degree, given ``cos(m angle)`` and ``sin(m angle)`` for each order m."""
    cosines, sines = cos_sin
    return cosines * x - sines * x[..., ::-1]


def _multiply_rows(x: Array, matrix: Array) -> Array:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(x.shape)


def _make_array_rotator(matrices: Array, lmax: int) -> _Rotator:
    """Return a rotator in array code, for degrees up to `lmax`."""
    orders = np.arange(-lmax, lmax + 1, like=matrices)
    phases = np.stack(_compute_euler_angles(matrices))[..., None, None] * orders
    cos_sin = np.stack([np.cos(phases), np.sin(phases)], axis=1)

    def rotate_degree(x: Array, l: int) -> Array:
        degree_cos_sin = cast_precision(cos_sin[..., lmax - l : lmax + l + 1], x.dtype)
        z_to_y = get_table_like(_get_z_to_y_matrix(l), x)
        x = _rotate_about_z(x, degree_cos_sin[2])  # gamma
        x = _multiply_rows(x, z_to_y)
        x = _rotate_about_z(x, degree_cos_sin[1])  # beta
        x = _multiply_rows(x, z_to_y.T)
        return _rotate_about_z(x, degree_cos_sin[0])  # alpha

    def rotate_all_degrees(x: Array, lmin: int) -> Array:
        slices = _get_degree_slices(x, lmin)
        parts = [rotate_degree(x[..., columns], l) for l, columns in slices.items()]
        return np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]

    return rotate_all_degrees


def _rotate_on_host(matrices: Array, x: Array, lmin: int) -> Array:
    if matrices.ndim > 2:
        batch_shape = np.broadcast_shapes(matrices.shape[:-2], x.shape[:-2])
        matrices, x = (np.broadcast_to(y, batch_shape + y.shape[-2:]) for y in (matrices, x))
    rows = x.reshape(-1, x.shape[-1])
    return cpu.rotate_rows(matrices.reshape(-1, 3, 3), rows, lmin).reshape(x.shape)


@cache_table
def _get_stacked_identities(lmin: int, lmax: int) -> np.ndarray:
    """Return the identity matrices of all degrees side by side, padded with rows of zeros."""
    return make_readonly(
        np.hstack([np.eye(2 * lmax + 1, 2 * l + 1) for l in range(lmin, lmax + 1)])
    )


def _multiply_by_degree(x: Array, matrices: Array, lmin: int) -> Array:
    """Multiply each degree of `x` by its matrix, laid out as in `_get_stacked_identities`."""
    shape = (*np.broadcast_shapes(x.shape[:-2], matrices.shape[:-2]), *x.shape[-2:])
    out = target = backend.empty(shape, x.dtype, like=x)
    if matrices.ndim == 2:
        x, target = (y.reshape(-1, shape[-1]) for y in (x, out))
    for l, columns in _get_degree_slices(x, lmin).items():
        np.matmul(x[..., columns], matrices[..., : 2 * l + 1, columns], out=target[..., columns])
    return out


def _select_rotator(matrices: Array, last_part: Array, lmin: int) -> _Rotator:
    """Return the rotator for the device of `matrices`, up to the last degree of `last_part`."""
    if is_on_host(matrices):
        return functools.partial(_rotate_on_host, matrices)
    return _make_array_rotator(matrices, infer_lmax(last_part.shape[-1], lmin))


def _rotate_rows(
    x: Array, lmin: int, basis: Basis, rotator: _Rotator, rotation_count: int
) -> Array:
    """Rotate `x` ``(..., rows, coefficients)`` in either basis, with a real or complex dtype."""
    if basis == "complex" or x.dtype.kind == "c":
        *batch_shape, row_count, size = x.shape
        parts = split_complex_parts(x, basis, lmin).reshape(*batch_shape, 2 * row_count, size)
        rotated = _rotate_rows(parts, lmin, "real", rotator, rotation_count)
        return join_complex_parts(
            rotated.reshape(*rotated.shape[:-2], row_count, 2, size), basis, lmin
        )
    lmax = infer_lmax(x.shape[-1], lmin)
    matrix_row_count = (rotation_count + _MATRIX_OVERHEAD_ROTATIONS) * (2 * lmax + 1)
    if x.size // x.shape[-1] > _MIN_ROWS_PER_MATRIX_ROW * matrix_row_count:
        identities = get_table_like(_get_stacked_identities(lmin, lmax), x)
        return _multiply_by_degree(x, rotator(identities, lmin), lmin)
    return rotator(x, lmin)


def _compute_matrix_cotangent(
    g: Sequence[Array], out: Sequence[Array], matrices: Array, lmins: Sequence[int], basis: Basis
) -> Array:
    """Return the cotangent of `matrices`, given the rotated rows `out` and their cotangents `g`."""
    torque: Array | int = 0
    for l, h, y in zip(lmins, g, out, strict=True):
        if basis == "complex":
            h, y = change_basis(h, l, "real"), change_basis(y, l, "real")
        for component in (np.real, np.imag) if y.dtype.kind == "c" else (np.real,):
            torque = torque + contract_generators(component(h), component(y), l).sum(
                axis=-2, keepdims=True
            )
    # A rotation by the small vector w changes each column c of the matrix by w x c.
    return np.cross(torque, matrices.swapaxes(-1, -2)).swapaxes(-1, -2) / 2


@autodiff.primitive
def rotate_flat(x: Array, matrices: Array, basis: Basis) -> Array:
    """Rotate the flat coefficients `x` by validated `matrices`."""
    rotator = _select_rotator(matrices, x, 0)
    return _rotate_rows(x[..., None, :], 0, basis, rotator, matrices.size // 9)[..., 0, :]


rotate_flat.define_adjoints(
    lambda g, out, x, matrices, basis: rotate_flat(g, matrices.swapaxes(-1, -2), basis),
    lambda g, out, x, matrices, basis: _compute_matrix_cotangent(
        [g[..., None, :]], [out[..., None, :]], matrices, [0], basis
    ),
)


@autodiff.primitive
def _rotate_degrees(
    matrices: Array, *parts: Array, lmin: int, basis: Basis, is_traced: bool
) -> tuple[Array, ...]:
    rotator = _select_rotator(matrices, parts[-1], lmin + len(parts) - 1)
    rotation_count = matrices.size // 9
    return tuple(
        _rotate_rows(x, l, basis, rotator, rotation_count) for l, x in enumerate(parts, lmin)
    )


def rotate_degrees(matrices: Array, parts: Sequence[Array], lmin: int, basis: Basis) -> list[Array]:
    """Rotate `parts`, one array ``(..., rows, 2l+1)`` for each degree from `lmin`."""
    is_traced = autodiff.is_traced(matrices)
    return list(_rotate_degrees(matrices, *parts, lmin=lmin, basis=basis, is_traced=is_traced))


def _compute_degrees_adjoint(
    g: list[Array], out: Any, matrices: Array, *_: Array, lmin: int, basis: Basis, is_traced: bool
) -> list[Array]:
    g = autodiff.fill_unused(g, out)
    degrees = range(lmin, lmin + len(g))
    grad_matrices = (
        _compute_matrix_cotangent(g, out, matrices, degrees, basis) if is_traced else None
    )
    grad_parts = rotate_degrees(matrices.swapaxes(-1, -2), g, lmin, basis)
    return [cast(Array, grad_matrices), *grad_parts]  # an untraced input's cotangent is ignored


_rotate_degrees.define_joint_adjoint(_compute_degrees_adjoint)
