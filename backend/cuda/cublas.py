"""Matrix products that a CUDA graph can record, and that read strided operands in place.

CuPy refuses every cuBLAS call during stream capture, so a recorded step calls it through
nvmath-python. All other calls of `matmul` go to NumPy or CuPy.
"""

import functools
import math
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from orthoharm.backend.array_type import Array, PlainArray
from orthoharm.backend.cuda import is_cupy
from orthoharm.backend.cuda.replay import is_recording
from orthoharm.backend.validation import import_extra

_WORKSPACE_BYTES = 2**25  # cuBLAS's recommendation for Hopper, the largest of any architecture
_GEMM_NAMES = {"f": "sgemm", "d": "dgemm", "F": "cgemm", "D": "zgemm"}
_ONE_AND_ZERO = {char: np.array([1, 0], char) for char in _GEMM_NAMES}
_ONE_ADDRESSES = {char: scalars.ctypes.data for char, scalars in _ONE_AND_ZERO.items()}

_thread_state = threading.local()


class Operand(NamedTuple):
    """How cuBLAS reads a stack of matrices. Strides count elements."""

    is_transposed: bool
    """Whether the elements of a column, and not those of a row, are adjacent."""
    leading_stride: int
    batch_stride: int


@functools.lru_cache(maxsize=4096)
def describe_operand(
    shape: tuple[int, ...], byte_strides: tuple[int, ...], itemsize: int
) -> Operand | None:
    """The layout of an array ``(..., rows, columns)``, or None if cuBLAS needs a copy."""
    if any(stride < 0 or stride % itemsize for stride in byte_strides):
        return None
    *batch_strides, row_stride, column_stride = (stride // itemsize for stride in byte_strides)
    *batch_shape, rows, columns = shape
    axes = [axis for axis in zip(batch_shape, batch_strides, strict=True) if axis[0] > 1]
    batch_stride = axes[-1][1] if axes else 0
    expected_stride = batch_stride
    for size, stride in reversed(axes):
        if stride != expected_stride:
            return None
        expected_stride *= size
    if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
        return Operand(False, row_stride if rows > 1 else columns, batch_stride)
    if (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1):
        return Operand(True, column_stride if columns > 1 else rows, batch_stride)
    return None


def _prepare_operand(x: PlainArray, batch_shape: tuple[int, ...]) -> tuple[PlainArray, Operand]:
    """`x` broadcast to `batch_shape`, copied if its strides demand that, and its layout."""
    if x.shape[:-2] != batch_shape:
        x = np.broadcast_to(x, batch_shape + x.shape[-2:])
    operand = describe_operand(x.shape, x.strides, x.itemsize)
    return (x, operand) if operand else _prepare_operand(x.copy(), batch_shape)


@functools.cache
def _import_cublas() -> Any:
    return import_extra("nvmath.bindings.cublas", "gpu")


def _get_handle(device_id: int) -> int:
    """This thread's cuBLAS handle for the current device."""
    handles: dict[int, int] = vars(_thread_state).setdefault("handles", {})
    if device_id not in handles:
        handles[device_id] = _import_cublas().create()
    return handles[device_id]


def _call_gemm(
    a: PlainArray, left: Operand, b: PlainArray, right: Operand, out: PlainArray, to: Operand
) -> None:
    """``out = a @ b`` for a row-major `out`. cuBLAS is column-major, so it gets the transposes."""
    cublas = _import_cublas()
    cuda = sys.modules["cupy"].cuda
    one = _ONE_ADDRESSES[out.dtype.char]
    gemm = getattr(cublas, _GEMM_NAMES[out.dtype.char] + "_strided_batched")
    with out.device as device:
        handle = _get_handle(device.id)
        # CuPy's pool is ordered by stream, so the workspace may be freed before the kernel ends.
        workspace = cuda.alloc(_WORKSPACE_BYTES)
        cublas.set_stream(handle, cuda.get_current_stream().ptr)  # this resets the workspace
        cublas.set_workspace(handle, workspace.ptr, _WORKSPACE_BYTES)
        gemm(
            handle,
            *(int(right.is_transposed), int(left.is_transposed)),
            *(out.shape[-1], out.shape[-2], a.shape[-1]),
            one,
            *(b.data.ptr, right.leading_stride, right.batch_stride),
            *(a.data.ptr, left.leading_stride, left.batch_stride),
            one + out.itemsize,
            *(out.data.ptr, to.leading_stride, to.batch_stride),
            math.prod(out.shape[:-2]),
        )


def multiply_stacks(a: PlainArray, b: PlainArray, out: PlainArray | None = None) -> PlainArray:
    """`matmul` for non-empty device arrays of one floating-point dtype and at least two axes."""
    batch_shape = a.shape[:-2]
    if b.shape[:-2] != batch_shape:
        batch_shape = np.broadcast_shapes(batch_shape, b.shape[:-2])
    shape = (*batch_shape, a.shape[-2], b.shape[-1])
    if a.shape[-1] != b.shape[-2] or not (out is None or out.shape == shape):
        expected = "" if out is None else f" into shape {out.shape}"
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}{expected}")
    if out is None:
        out = np.empty_like(a, shape=shape, order="C")
    to = describe_operand(shape, out.strides, out.itemsize)
    if to is None or out.dtype != a.dtype:
        out[...] = multiply_stacks(a, b)
    elif to.is_transposed:
        multiply_stacks(b.swapaxes(-1, -2), a.swapaxes(-1, -2), out.swapaxes(-1, -2))
    else:
        _call_gemm(*_prepare_operand(a, batch_shape), *_prepare_operand(b, batch_shape), out, to)
    return out


def matmul(a: Array, b: Array, out: Any = None) -> Any:
    """``np.matmul`` of host, device or traced arrays with at least two axes.

    `out` must not overlap `a` or `b`.
    """
    if not (is_recording() and is_cupy(a) and is_cupy(b) and a.device == b.device):
        return a @ b if out is None else np.matmul(a, b, out=out)
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype.char not in _GEMM_NAMES or not (a.size and b.size):
        return np.matmul(a, b, out=out)
    return multiply_stacks(a.astype(dtype, copy=False), b.astype(dtype, copy=False), out)
