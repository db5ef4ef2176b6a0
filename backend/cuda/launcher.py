"""Compiling and launching CUDA kernels. CuPy and numba-cuda are imported when a GPU is first used.

A CUDA kernel is a plain Python function that names this module's `thread` and `share` for its
index in the grid. `launch` compiles it, with the helpers that it calls.
"""

import array
import functools
import struct
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
import numpy as np

from orthoharm.backend.array_type import Array
from orthoharm.backend.arrays import as_contiguous, to_host
from orthoharm.backend.jit.disk_cache import jit_with_disk_cache
from orthoharm.backend.tables import get_table_like
from orthoharm.backend.validation import import_extra

BLOCK_SIZE = 128
"""Threads per block."""
_MAX_BLOCK_COUNT = 2**31 - 1  # CUDA's limit on the first dimension of a grid
_WORD_BYTES = 8
_INTEGER_KIND = (np.dtype(np.int64),)
_FLOAT_KIND = (np.dtype(np.float64),)

thread: Any = None
"""Inside a CUDA kernel, ``numba.cuda``."""


def share(start: int, stop: int) -> range:
    """The rows from `start` to `stop` that fall to this thread; on the CPU, all of them."""
    return range(start, stop)


def is_cupy(x: Array) -> bool:
    """Whether `x` is a CuPy array. Imports nothing."""
    return "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray)


def to_device(x: Array) -> Array:
    """Move one array to the current GPU. `autodiff.to_device` moves trees and models.

    Parameters
    ----------
    x
        A host or device array of any shape.

    Returns
    -------
    Array
        A CuPy array with the shape and dtype of `x`. It is `x` itself if that is on this GPU.
    """
    cupy = import_extra("cupy", "gpu")
    try:
        return cupy.asarray(x)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(f"CuPy found no usable GPU or driver: {error}") from error


@functools.cache
def _import_numba_cuda() -> Any:
    # Without numba-cuda, numba.cuda still imports, as Numba's deprecated target.
    import_extra("numba_cuda", "gpu")
    # numba-cuda 0.30 looks for this alias, which NumPy 2.5 removed, when it first compiles.
    vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))
    return import_extra("numba.cuda", "gpu")


@functools.cache
def _import_driver() -> Any:
    return import_extra("cuda.bindings.driver", "gpu")


def _check_status(result: tuple[Any, ...]) -> Any:
    """The last item of a driver call's `result`, whose first item is its status."""
    if result[0] != 0:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


def _stride_over_grid(start: int, stop: int) -> range:
    return range(start + thread.grid(1), stop, thread.gridsize(1))


def translate_for_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` in which `thread`, `share` and its helpers are their CUDA versions."""
    cuda = _import_numba_cuda()
    names = dict(function.__globals__, thread=cuda)
    for name in function.__code__.co_names:
        helper = _stride_over_grid if names.get(name) is share else names.get(name)
        if isinstance(helper, types.FunctionType):
            names[name] = cuda.jit(translate_for_gpu(helper), device=True)
    return types.FunctionType(function.__code__, names)


@functools.cache
def _make_dispatcher(function: Callable[..., Any]) -> Any:
    cuda_function = translate_for_gpu(function)
    cuda_function.__qualname__ += "_cuda"
    return jit_with_disk_cache(_import_numba_cuda().jit, cuda_function)


def _make_signature(kinds: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Numba's types for `kinds`: ``(dtype,)`` is a scalar and ``(dtype, ndim)`` a C-order array."""
    scalars = [(numba.from_dtype(dtype), ndim) for dtype, *ndim in kinds]
    return tuple(
        numba.types.Array(scalar, *ndim, "C") if ndim else scalar for scalar, ndim in scalars
    )


def _encode_arguments(args: Iterable[Any]) -> tuple[tuple[Any, ...], list[int]]:
    """The kind of each argument, and the 64-bit kernel parameters of all of them.

    Numba passes an array as two unused pointers, its size, item size, address, shape and strides.
    """
    kinds: list[tuple[Any, ...]] = []
    words: list[int] = []
    for arg in args:
        if isinstance(arg, int | np.integer | np.bool_):
            kinds.append(_INTEGER_KIND)
            words.append(int(arg))
        elif isinstance(arg, float | np.floating):
            kinds.append(_FLOAT_KIND)
            words += struct.unpack("q", struct.pack("d", arg))
        else:
            kinds.append((arg.dtype, arg.ndim))
            words += 0, 0, arg.size, arg.itemsize, arg.data.ptr, *arg.shape, *arg.strides
    return tuple(kinds), words


@functools.cache
def _load_kernel(function: Callable[..., Any], kinds: tuple[Any, ...], device_id: int) -> Any:
    """The driver's handle of `function`, compiled for arguments of these `kinds`."""
    driver = _import_driver()
    with _import_numba_cuda().gpus[device_id]:
        compiled = _make_dispatcher(function).compile(_make_signature(kinds))
        module = _check_status(driver.cuModuleLoadData(bytes(compiled.library.get_cubin().code)))
    return _check_status(driver.cuModuleGetFunction(module, compiled.entry_name.encode()))


def _launch_on_current_device(
    function: Callable[..., Any], thread_count: int, args: Sequence[Any], device_id: int
) -> None:
    kinds, parameters = _encode_arguments(args)
    kernel = _load_kernel(function, kinds, device_id)
    words = array.array("q", parameters)
    start = words.buffer_info()[0]
    pointers = array.array("q", range(start, start + _WORD_BYTES * len(words), _WORD_BYTES))
    block_count = min(-(-thread_count // BLOCK_SIZE), _MAX_BLOCK_COUNT)
    stream = sys.modules["cupy"].cuda.get_current_stream().ptr
    _check_status(
        _import_driver().cuLaunchKernel(
            kernel, block_count, 1, 1, BLOCK_SIZE, 1, 1, 0, stream, pointers.buffer_info()[0], 0
        )
    )


def _echo_arguments(
    integer: int, real: float, flag: bool, indices: Array, cube: Array, out: Array
) -> None:
    for row in share(0, len(out)):
        out[row, 0] = integer
        out[row, 1] = real
        out[row, 2] = flag
        out[row, 3] = cube[indices[row], 2, 1] + cube.shape[2] + cube.size


@functools.cache
def _verify_launcher(device_id: int) -> None:
    """Raise unless each kind of argument arrives intact, since Numba's ABI may change."""
    scalars = (-(2**40) - 3, 0.1, True)
    indices = np.arange(BLOCK_SIZE + 1, dtype=np.int32) % 2
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    expected = np.array([[*scalars, cube[index, 2, 1] + 4 + 24] for index in indices])
    out = to_device(np.zeros_like(expected))
    args = (*scalars, to_device(indices), to_device(cube), out)
    _launch_on_current_device(_echo_arguments, len(out), args, device_id)
    if not np.array_equal(to_host(out), expected):
        raise RuntimeError(
            "a test kernel received wrong arguments, so this version of numba-cuda cannot be "
            'used; in a clone of Orthoharm, run pip install ".[gpu]"'
        )


def _prepare_argument(arg: Any, like: Array) -> Any:
    """`arg` as a scalar or a C-order array on the device of `like`."""
    if type(arg) is np.ndarray:
        is_table = not arg.flags.writeable
        arg = get_table_like(arg, like, cast=False) if is_table else np.asarray(arg, like=like)
    if type(arg) is not type(like):
        return arg
    if arg.device != like.device:
        raise TypeError(f"a kernel on {like.device} got an array on {arg.device}")
    return as_contiguous(arg)


def launch(function: Callable[..., Any], thread_count: int, *args: Any) -> None:
    """Run a kernel with at least `thread_count` threads on CuPy's current stream, asynchronously.

    Arguments are numbers and arrays. The last is a result, a CuPy array, and every result is in C
    order. Read-only NumPy arrays are tables, and are uploaded once.

    Numba compiles the kernel and the CUDA driver's binding launches it. Numba's own launch inspects
    each array anew, which takes longer than most of these kernels run.
    """
    like = args[-1]
    if not (thread_count and like.size):
        return
    with like.device as device:
        device.use()  # gives a new thread its context
        _verify_launcher(device.id)
        prepared = [_prepare_argument(arg, like) for arg in args]
        _launch_on_current_device(function, thread_count, prepared, device.id)
