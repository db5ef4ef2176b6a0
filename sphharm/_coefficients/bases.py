"""Conversion between the real and the complex basis, and splitting of complex functions.

For m > 0, the complex coefficients c follow from the real coefficients a by::

    c[m] = (-1)^m (a[m] - i a[-m]) / sqrt(2)        c[-m] = (a[m] + i a[-m]) / sqrt(2)

The last axis of an array holds the degrees from `lmin` upwards. Kernels take real arrays, so they
process a complex function as two real functions: see `split_complex_parts`.
"""

import math
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.array_type import PlainArray
from orthoharm.backend.arrays import get_complex_dtype, is_on_host, view_as_real
from orthoharm.backend.cuda import share
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.sphharm._coefficients.layout import Basis, check_coefficients, infer_lmax

_SQRT_HALF = math.sqrt(0.5)

_Storage: TypeAlias = Literal["real", "complex", "split"]
"""A row has a real dtype, a complex dtype, or all real parts followed by all imaginary parts."""


def compute_complex_weights(m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of the real orders m and -m in each complex order `m`."""
    sign = 1 - 2 * (m % 2)
    same_order = np.where(m > 0, sign * _SQRT_HALF, np.where(m < 0, 1j * _SQRT_HALF, 1))
    opposite_order = np.where(m > 0, -1j * sign * _SQRT_HALF, np.where(m < 0, _SQRT_HALF, 0))
    return same_order, opposite_order


@jit_inline
def _load_complex(x: Array, row: int, i: int, stride: int, imag_offset: int) -> Any:
    """Return the real and imaginary part of element `i`. `imag_offset` is 0 in a real row."""
    imaginary = x[row, np.uint64(stride * i + imag_offset)] if imag_offset else x.dtype.type(0)
    return x[row, np.uint64(stride * i)], imaginary


@jit_inline
def _store_complex(
    x: Array, row: int, i: int, stride: int, imag_offset: int, real: Any, imaginary: Any
) -> None:
    # If imag_offset is 0, the second store overwrites the first and leaves the real part.
    x[row, np.uint64(stride * i + imag_offset)] = imaginary
    x[row, np.uint64(stride * i)] = real


@backend.RowKernel
def _basis_kernel(
    start: int,
    stop: int,
    x: Array,
    x_stride: int,
    x_imag_offset: int,
    stride: int,
    imag_offset: int,
    lmin: int,
    lmax: int,
    to_complex: bool,
    conjugate: bool,
    out: Array,
) -> None:
    """Change the basis of rows; (a, b) is the input of order m, and (c, d) of order -m."""
    scale = out.dtype.type(_SQRT_HALF)
    sine_scale = -scale if conjugate else scale
    for row in share(start, stop):
        for l in range(lmin, lmax + 1):
            center = l * (l + 1) - lmin * lmin  # index of order 0
            sign = out.dtype.type(1)
            a, b = _load_complex(x, row, center, x_stride, x_imag_offset)
            _store_complex(out, row, center, stride, imag_offset, a, b)
            for m in range(1, l + 1):
                a, b = _load_complex(x, row, center + m, x_stride, x_imag_offset)
                c, d = _load_complex(x, row, center - m, x_stride, x_imag_offset)
                sign = -sign
                if to_complex:
                    a, b = scale * a, scale * b
                    c, d = sine_scale * c, sine_scale * d
                    real, imag = sign * (a + d), sign * (b - c)
                    _store_complex(out, row, center + m, stride, imag_offset, real, imag)
                    _store_complex(out, row, center - m, stride, imag_offset, a - d, b + c)
                else:
                    a, b = sign * a, sign * b
                    real, imag = scale * (a + c), scale * (b + d)
                    _store_complex(out, row, center + m, stride, imag_offset, real, imag)
                    real, imag = sine_scale * (d - b), sine_scale * (a - c)
                    _store_complex(out, row, center - m, stride, imag_offset, real, imag)


def _get_storage(x: Array) -> _Storage:
    return "complex" if x.dtype.kind == "c" else "real"


def _view_as_complex(x: Array) -> Array:
    return cast(PlainArray, x).view(get_complex_dtype(x.dtype))


def _convert_rows(
    x: Array,
    x_storage: _Storage,
    out_storage: _Storage,
    lmin: int,
    to: Basis,
    conjugate: bool = False,
) -> Array:
    """Convert the rows `x` to the basis `to`, and from `x_storage` to `out_storage`."""
    size = x.shape[1] // 2 if x_storage == "split" else x.shape[1]
    layouts = {"real": (1, 0), "complex": (2, 1), "split": (1, size)}  # (stride, imag_offset)
    x = view_as_real(x)
    lmax = infer_lmax(size, lmin)
    inputs = x, *layouts[x_storage], *layouts[out_storage], lmin, lmax, to == "complex", conjugate
    shape = len(x), size if out_storage == "real" else 2 * size
    out = _basis_kernel(*inputs, like=x, shape=shape, dtype=x.dtype, cost=4 * size)
    return _view_as_complex(out) if out_storage == "complex" else out


@autodiff.primitive
def change_basis(
    x: Array, lmin: int, to: Basis, *, is_real: bool = False, conjugate: bool = False
) -> Array:
    """Return `x` in the basis `to`, as a complex array, or only its real part if `is_real`.

    Set `conjugate` for values of harmonics, which transform as the conjugates of coefficients.
    """
    rows = x.reshape(-1, x.shape[-1])
    out_storage: _Storage = "real" if is_real else "complex"
    return _convert_rows(rows, _get_storage(x), out_storage, lmin, to, conjugate).reshape(x.shape)


def _compute_basis_change_adjoint(
    g: Array, out: Array, x: Array, lmin: int, to: Basis, is_real: bool = False, **options: bool
) -> Array:
    original_basis: Basis = "real" if to == "complex" else "complex"
    return change_basis(g, lmin, original_basis, is_real=x.dtype.kind != "c", **options)


change_basis.define_adjoints(_compute_basis_change_adjoint)


@jit_kernel
def _regroup_kernel(
    start: int, stop: int, x: np.ndarray, deinterleave: bool, out: np.ndarray
) -> None:
    size = x.shape[1] // 2
    for row in range(start, stop):
        if deinterleave:
            pairs = x[row]
            real, imag = out[row, :size], out[row, size:]
            for i in range(size):
                real[i], imag[i] = pairs[2 * i], pairs[2 * i + 1]
        else:
            pairs = out[row]
            real, imag = x[row, :size], x[row, size:]
            for i in range(size):
                pairs[2 * i], pairs[2 * i + 1] = real[i], imag[i]


def _regroup_parts(x: Array, deinterleave: bool) -> Array:
    """Convert rows of (real, imag) pairs to split storage if `deinterleave`, else the reverse."""
    if not is_on_host(x):
        axes = (x.shape[1] // 2, 2) if deinterleave else (2, x.shape[1] // 2)
        return x.reshape(len(x), *axes).swapaxes(1, 2).copy(order="C").reshape(x.shape)
    out = backend.empty(x.shape, x.dtype)
    run_rows(_regroup_kernel, len(x), x.shape[1], as_kernel_input(x), deinterleave, out)
    return out


def split_complex_parts(x: Array, basis: Basis = "real", lmin: int = 0) -> Array:
    """Split functions ``(..., n)`` into their real and imaginary parts, ``(..., 2, n)``.

    `x` is in `basis`, and the result is in the real basis. If `basis` is real, `x` must have a
    complex dtype.
    """
    rows = x.reshape(-1, x.shape[-1])
    if basis == "real":
        parts = _regroup_parts(view_as_real(rows), deinterleave=True)
    else:
        parts = _convert_rows(rows, _get_storage(x), "split", lmin, "real")
    return parts.reshape(*x.shape[:-1], 2, x.shape[-1])


def join_complex_parts(parts: Array, basis: Basis = "real", lmin: int = 0) -> Array:
    """Combine `parts` ``(..., 2, n)`` into complex functions. Inverts `split_complex_parts`."""
    rows = parts.reshape(-1, 2 * parts.shape[-1])
    if basis == "real":
        x = _view_as_complex(_regroup_parts(rows, deinterleave=False))
    else:
        x = _convert_rows(rows, "split", "complex", lmin, "complex")
    return x.reshape(*parts.shape[:-2], parts.shape[-1])


def to_complex_basis(coefficients: Array) -> Array:
    """Convert coefficients of real harmonics to coefficients of complex harmonics.

    Parameters
    ----------
    coefficients : array, shape (..., (lmax+1)**2)
        In the real basis, with a real or a complex dtype.

    Returns
    -------
    complex array, shape (..., (lmax+1)**2)
        The same function in the complex basis. The conversion is unitary and differentiable.
    """
    return change_basis(check_coefficients(coefficients)[0], 0, "complex")


def to_real_basis(coefficients: Array) -> Array:
    """Convert coefficients of complex harmonics to coefficients of real harmonics.

    Parameters
    ----------
    coefficients : array, shape (..., (lmax+1)**2)
        In the complex basis.

    Returns
    -------
    complex array, shape (..., (lmax+1)**2)
        The same function in the real basis. For a real function the imaginary parts are zero, so
        take ``.real``. The conversion is unitary and differentiable.
    """
    return change_basis(check_coefficients(coefficients)[0], 0, "real")
