"""Copies and sums whose large results go to reused memory, and are computed on the thread pool."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from orthoharm.backend.array_type import Array
from orthoharm.backend.memory import empty, pop_and_check_unshared
from orthoharm.backend.parallel.pool import run_rows

_LARGE_BYTES = 2**18  # smaller arrays are left to NumPy


def _is_large(x: object) -> TypeGuard[np.ndarray]:
    """Return whether `x` is a large NumPy array of native floats in C order."""
    if type(x) is not np.ndarray or x.nbytes < _LARGE_BYTES:
        return False
    return x.flags.c_contiguous and x.dtype.char in "fdFD" and x.dtype.isnative


def _copy_range(start: int, stop: int, source: np.ndarray, target: np.ndarray) -> None:
    target[start:stop] = source[start:stop]


def _add_range(start: int, stop: int, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    np.add(a[start:stop], b[start:stop], out=out[start:stop])


def copy_array(x: Array) -> Array:
    """Return ``x.copy(order="K")``."""
    if not _is_large(x):
        return x.copy(order="K")
    out = empty(x.shape, x.dtype)
    run_rows(_copy_range, x.size, 1, x.ravel(), out.ravel())
    return out


def add_arrays(a: Any, b: Any) -> Any:
    """Return ``a + b``."""
    if not (_is_large(a) and _is_large(b) and (a.shape, a.dtype) == (b.shape, b.dtype)):
        return a + b
    out = empty(a.shape, a.dtype)
    run_rows(_add_range, out.size, 1, a.ravel(), b.ravel(), out.ravel())
    return out


def concatenate_vectors(vectors: Sequence[Array]) -> Array:
    """Return ``np.concatenate(vectors)``."""
    dtype = vectors[0].dtype
    if not all(type(x) is np.ndarray and x.dtype == dtype for x in vectors):
        return np.concatenate(vectors)
    out = empty((sum(map(len, vectors)),), dtype)
    if not any(map(_is_large, vectors)):
        return np.concatenate(vectors, out=out)
    start = 0
    for x in vectors:
        run_rows(_copy_range, len(x), 1, x, out[start : start + len(x)])
        start += len(x)
    return out


def pop_unshared(arrays: dict[Any, Array], key: Any) -> Array:
    """Return ``arrays.pop(key).copy()``, without the copy if nothing else refers to its memory."""
    x, is_unshared = pop_and_check_unshared(arrays, key)
    if is_unshared:
        return x
    return copy_array(x) if _is_large(x) else x.copy()
