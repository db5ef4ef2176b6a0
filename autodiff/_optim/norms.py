"""The Euclidean norm of many parameters, computed without copying them."""

import math
from typing import Any

import numpy as np

from orthoharm.autodiff._trees import ravel
from orthoharm.backend import Array, simd
from orthoharm.backend.arrays import view_as_real
from orthoharm.backend.jit.decorators import as_kernel_input, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.simd.vector_loops import vectorize_loop

_BLOCK_ELEMENTS = 2**13  # a block is summed in its own precision, and the blocks in double
_MAX_BLAS_ELEMENTS = 2**16  # up to here, BLAS finishes before the thread pool could start
_MIN_ACCURATE_SQUARED_NORM = 1e-20  # below this, float32 squares may have underflowed


@vectorize_loop
def _accumulate_squares(offset: int, count: int, sums: Any, x: Any) -> Any:
    values = simd.load_masked(x, offset, count)
    return sums + values * values


@jit_kernel
def _sum_squares_by_block(start: int, stop: int, x: np.ndarray, out: np.ndarray) -> None:
    for block in range(start, stop):
        begin = block * _BLOCK_ELEMENTS
        end = min(begin + _BLOCK_ELEMENTS, len(x))
        out[block] = simd.reduce_sum(_accumulate_squares(begin, end, simd.zero(x), (x,)))


def compute_squared_norm(x: np.ndarray) -> float:
    """Return the sum of the squared magnitudes of `x`. It overflows to infinity silently."""
    if x.size <= _MAX_BLAS_ELEMENTS:
        return float(np.vdot(x, x).real)
    elements = as_kernel_input(view_as_real(x)).ravel()
    block_count = math.ceil(len(elements) / _BLOCK_ELEMENTS)
    block_sums = np.empty(block_count)
    run_rows(_sum_squares_by_block, block_count, _BLOCK_ELEMENTS // 2, elements, block_sums)
    return sum(block_sums.tolist(), 0.0)


def compute_global_norm(leaves: list[Any]) -> Array | np.floating:
    """Return the norm of all elements of `leaves`, as a float64 scalar on their device."""
    if all(type(x) is np.ndarray and x.dtype.char in "fdFD" and x.dtype.isnative for x in leaves):
        squared_norm = sum(map(compute_squared_norm, leaves))
        if _MIN_ACCURATE_SQUARED_NORM < squared_norm < math.inf:
            return np.sqrt(squared_norm)
    return np.linalg.norm(ravel(leaves)[0].astype(float))
