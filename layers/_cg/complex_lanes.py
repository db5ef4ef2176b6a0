"""Complex arithmetic on SIMD vectors.

A lane array has one vector per row. Its complex entry e occupies rows 2e (real) and 2e+1
(imaginary).
"""

from typing import Any, TypeAlias

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.simd import load, store, zero

Vector: TypeAlias = Any
LaneArray: TypeAlias = np.ndarray
Complex: TypeAlias = tuple[Vector, Vector]
"""A vector of real parts and a vector of imaginary parts."""


@jit_inline
def load_complex(array: LaneArray, entry: int) -> Complex:
    return load(array, 2 * entry), load(array, 2 * entry + 1)


@jit_inline
def store_complex(array: LaneArray, entry: int, z: Complex) -> None:
    store(array, 2 * entry, z[0])
    store(array, 2 * entry + 1, z[1])


@jit_inline
def clear_rows(array: LaneArray, row_count: int) -> None:
    for row in range(row_count):
        store(array, row, zero(array))


@jit_inline
def multiply_complex(u: Complex, v: Complex) -> Complex:
    return u[0] * v[0] - u[1] * v[1], u[0] * v[1] + u[1] * v[0]


@jit_inline
def scale_complex(a: Vector, z: Complex) -> Complex:
    return a * z[0], a * z[1]


@jit_inline
def axpy(a: Vector, z: Complex, total: Complex) -> Complex:
    """Return ``a * z + total``, for a real `a`."""
    return a * z[0] + total[0], a * z[1] + total[1]


@jit_inline
def add_conjugate_product(g: Complex, z: Complex, total: Complex) -> Complex:
    """Return ``total + g * conj(z)``."""
    return total[0] + g[0] * z[0] + g[1] * z[1], total[1] + g[1] * z[0] - g[0] * z[1]


@jit_inline
def accumulate_conjugate_product(array: LaneArray, entry: int, g: Complex, z: Complex) -> None:
    """Add ``g * conj(z)`` to a complex `entry` of `array`."""
    store_complex(array, entry, add_conjugate_product(g, z, load_complex(array, entry)))


@jit_inline
def accumulate_real_product(array: LaneArray, row: int, g: Complex, z: Complex) -> None:
    """Add the real part of ``g * conj(z)`` to a `row` of `array`."""
    store(array, row, load(array, row) + g[0] * z[0] + g[1] * z[1])
