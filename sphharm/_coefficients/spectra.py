"""Power spectra, and the per-degree inner products and scaling that they are built from."""

from typing import Literal, TypeAlias, cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array, simd
from orthoharm.backend.arrays import is_on_host, view_as_real
from orthoharm.backend.jit.decorators import as_kernel_input, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.tables import get_table_like
from orthoharm.backend.validation import check_choice, check_same_device
from orthoharm.sphharm._coefficients.bases import to_real_basis
from orthoharm.sphharm._coefficients.foreign_layouts import may_be_healpy
from orthoharm.sphharm._coefficients.layout import (
    Basis,
    check_basis,
    check_coefficients,
    degrees_and_orders,
    infer_lmax,
)

Per: TypeAlias = Literal["degree", "order"]


@jit_kernel
def _degree_products_kernel(
    start: int, stop: int, x: np.ndarray, y: np.ndarray, out: np.ndarray
) -> None:
    lanes = simd.get_lane_count(x)
    part_count = x.shape[1] // out.shape[1] ** 2  # 2 for complex coefficients, else 1
    for row in range(start, stop):
        for l in range(out.shape[1]):
            total = simd.zero(x)
            offset = row * x.shape[1] + part_count * l * l
            remaining = part_count * (2 * l + 1)
            while remaining > 0:
                count = min(lanes, remaining)
                total += simd.load_masked(x, offset, count) * simd.load_masked(y, offset, count)
                offset += lanes
                remaining -= lanes
            out[row, l] = simd.reduce_sum(total)


@jit_kernel
def _scale_degrees_kernel(
    start: int, stop: int, x: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    lanes = simd.get_lane_count(x)
    part_count = x.shape[1] // factors.shape[1] ** 2  # 2 for complex coefficients, else 1
    for row in range(start, stop):
        for l in range(factors.shape[1]):
            factor = factors[row, l]
            offset = row * x.shape[1] + part_count * l * l
            remaining = part_count * (2 * l + 1)
            while remaining > 0:
                count = min(lanes, remaining)
                simd.store_masked(out, offset, count, factor * simd.load_masked(x, offset, count))
                offset += lanes
                remaining -= lanes


def _flatten_to_real_rows(x: Array) -> np.ndarray:
    return as_kernel_input(view_as_real(x.reshape(-1, x.shape[-1])))


@autodiff.primitive
def compute_degree_products(x: Array, y: Array) -> Array:
    """Return the real part of each degree's inner product; `x` and `y` share shape and dtype."""
    lmax = infer_lmax(x.shape[-1])
    if not is_on_host(x):
        products = np.moveaxis((x * y.conj()).real if x.dtype.kind == "c" else x * y, -1, 0)
        # The segment indices stay on the host, where validating them needs no synchronisation.
        degrees = degrees_and_orders(lmax)[0]
        sums = cast(np.ndarray, autodiff.segment_sum(products, degrees, lmax + 1))
        return np.moveaxis(sums, 0, -1)
    rows = _flatten_to_real_rows(x)
    other_rows = rows if y is x else _flatten_to_real_rows(y)
    out = np.empty((len(rows), lmax + 1), rows.dtype)
    cost = rows.shape[1] // 2 + 4 * lmax
    run_rows(_degree_products_kernel, len(rows), cost, rows, other_rows, out)
    return out.reshape(*x.shape[:-1], lmax + 1)


@autodiff.primitive
def scale_degrees(x: Array, factors: Array, *, overwrite: bool = False) -> Array:
    """Multiply each degree of `x` by real `factors` ``(..., lmax+1)`` of its batch and precision.

    With `overwrite`, `x` must be a real 2-D array that the caller owns. It may hold the result.
    """
    lmax = factors.shape[-1] - 1
    if not is_on_host(x):
        return x * np.take(factors, get_table_like(degrees_and_orders(lmax)[0], x), axis=-1)
    rows = _flatten_to_real_rows(x)
    out = cast(np.ndarray, x) if overwrite else backend.empty(rows.shape, rows.dtype)
    cost = rows.shape[1] // 2 + 4 * lmax
    run_rows(_scale_degrees_kernel, len(rows), cost, rows, _flatten_to_real_rows(factors), out)
    return out.view(x.dtype).reshape(x.shape)


@autodiff.primitive
def _compute_degree_power(x: Array) -> Array:
    """Return the power per degree. With one argument, the backward pass reads `x` only once."""
    return compute_degree_products.function(x, x)


compute_degree_products.define_adjoints(
    lambda g, out, x, y: scale_degrees(y, g), lambda g, out, x, y: scale_degrees(x, g)
)
scale_degrees.define_adjoints(
    lambda g, out, x, factors: scale_degrees(g, factors),
    lambda g, out, x, factors: compute_degree_products(g, x),
)
_compute_degree_power.define_adjoints(lambda g, out, x: scale_degrees(x, 2 * g))


def _check_unambiguous(coefficients: Array, basis: Basis | None) -> tuple[Array, int]:
    """Apply `check_coefficients`, and require a `basis` if the array could be healpy's ``alm``."""
    x, lmax = check_coefficients(coefficients)
    if basis is not None:
        check_basis(basis)
    elif may_be_healpy(x):
        converted = to_real_basis(autodiff.stop_gradient(x))
        tolerance = np.sqrt(np.finfo(x.dtype).eps) * abs(converted).max(axis=-1, keepdims=True)
        if (abs(converted.imag) > tolerance).any():  # a real function would be unambiguous
            raise ValueError(
                f"the {x.shape[-1]:,} complex coefficients may be in healpy's layout; convert "
                f"them with sphharm.from_healpy or, if they are this library's for lmax={lmax}, "
                "pass basis='complex' or basis='real'"
            )
    return x, lmax


def power_spectrum(
    coefficients: Array,
    other: Array | None = None,
    *,
    per: Per = "degree",
    basis: Basis | None = None,
) -> Array:
    """Compute the power of a signal in each degree, which is invariant under rotation.

    Parameters
    ----------
    coefficients : array, shape (..., (lmax+1)**2)
        In either basis.
    other : array, shape (..., (lmax+1)**2), optional
        A second signal in the same basis, whose leading axes broadcast against those of
        `coefficients`. If given, the result is the real part of the cross spectrum.
    per : {"degree", "order"}
        With ``"degree"``, the result is the sum of ``|a_lm|^2`` over m, and its total is the
        integral of ``|f|^2``. With ``"order"``, it is the mean over m, which cosmologists call
        ``C_l``.
    basis : {"real", "complex"}, optional
        Does not affect the result. It is required only for complex coefficients whose size and
        values are also consistent with healpy's ``alm``.

    Returns
    -------
    real array, shape (..., lmax+1)
        Differentiable in both signals.

    Examples
    --------
    >>> power_spectrum([2.0, 1.0, 0.0, 3.0])
    array([ 4., 10.])
    """
    check_choice(per, "per", ("degree", "order"))
    x, lmax = _check_unambiguous(coefficients, basis)
    if other is None:
        power = _compute_degree_power(x)
    else:
        y, other_lmax = _check_unambiguous(other, basis)
        if other_lmax != lmax:
            raise ValueError(f"a cross spectrum needs one lmax; got {lmax} and {other_lmax}")
        check_same_device(coefficients=x, other=y)
        shape = np.broadcast_shapes(x.shape, y.shape)
        dtype = np.result_type(x.dtype, y.dtype)
        x, y = (z if z.dtype == dtype else z.astype(dtype) for z in (x, y))
        power = compute_degree_products(np.broadcast_to(x, shape), np.broadcast_to(y, shape))
    if per == "degree":
        return power
    return power / np.arange(1, 2 * lmax + 2, 2, dtype=power.dtype, like=x)
