"""A mock of CuPy's array that runs without a GPU, and refuses what CuPy refuses.

It does not convert to NumPy implicitly, does not mix with NumPy arrays, gives 0-d arrays for
scalars, and lacks the functions and keywords that CuPy 14 lacks. If CuPy is installed, which needs
no GPU, each call must also fit the signature of its function there. `waits` lists the lines where
the host would have synchronised with a GPU, and `MockRecorder` imitates CUDA graphs.
"""

import functools
import inspect
import operator
import re
import sys
import weakref
from collections import deque
from contextvars import ContextVar
from types import SimpleNamespace
from unittest import mock

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from orthoharm.backend.jit import row_kernel
from orthoharm.tests.cuda_graph import CaptureError

try:
    import cupy
except ImportError:
    cupy = None

waits = deque(maxlen=10_000)
_owners = weakref.WeakValueDictionary()  # by the id of the NumPy array that owns the memory
_capture = ContextVar("capture", default=None)
_CUBLAS_FUNCTIONS = {"matmul", "dot", "vdot", "inner", "tensordot", "einsum"}
_SYNCHRONIZING_FUNCTIONS = {
    np.nonzero,
    np.flatnonzero,
    np.unique,
    np.allclose,
    np.array_equal,
    np.bincount,
}
_SYNCHRONIZING_FUNCTIONS |= {np.linalg.eigh, np.linalg.svd}
_UNSUPPORTED_FUNCTIONS = {np.vecdot, np.block, np.unstack, np.astype, np.matrix_transpose}
_UNSUPPORTED_FUNCTIONS |= {
    np.linalg.svdvals,
    np.linalg.multi_dot,
    np.linalg.vector_norm,
    np.linalg.matrix_norm,
}
_UNSUPPORTED_FUNCTIONS |= {np.linalg.vecdot, np.linalg.matmul, np.linalg.matrix_transpose}
_UNSUPPORTED_FUNCTIONS |= {
    np.eye,
    np.full,
    np.ones,
}  # with like=, NumPy passes them a keyword that CuPy refuses
_CREATION_FUNCTIONS = {np.array, np.asarray, np.arange, np.empty, np.zeros}
_METHODS = """all any argmax argmin astype clip conj conjugate copy cumsum diagonal dot flatten
max mean min prod ravel repeat reshape round squeeze std sum swapaxes take trace transpose var
view"""


def _list_library_lines():
    """The library's lines on the call stack, innermost first."""
    frame, lines = sys._getframe(), []
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("orthoharm.") and not module.startswith("orthoharm.tests"):
            lines.append(f"{module}:{frame.f_lineno}")
        frame = frame.f_back
    return lines


def _refuse_in_capture(action):
    if _capture.get() is not None:
        raise CaptureError(f"{action} during stream capture, at {_list_library_lines()[:4]}")


def _record_synchronization():
    """Record the library's line that synchronises, unless a CPU kernel is imitating a launch."""
    _refuse_in_capture("synchronisation")
    lines = _list_library_lines()
    if not any(line.startswith("orthoharm.backend.jit.row_kernel") for line in lines):
        waits.append(" < ".join(lines[:3]))


@functools.cache
def _find_cupy_function(function):
    """The function that CuPy's protocols find, or None."""
    member = cupy
    for name in [
        *(getattr(function, "__module__", None) or "numpy").split(".")[1:],
        function.__name__,
    ]:
        member = getattr(member, name, None)
    return None if member is function else member


@functools.cache
def _get_cupy_signature(function):
    """A compiled function has its signature in the first line of its docstring, with C types."""
    if inspect.isfunction(function):
        return inspect.signature(function)
    line = re.match(r"[\w.]+\((.*)\)", (function.__doc__ or "").strip())
    parameters = re.sub(r"\\|\w+ (?=\w)", "", line[1]) if line else "*args, **kwargs"
    return inspect.signature(eval(f"lambda {parameters}: None"))


def _check_against_cupy(function, args, kwargs):
    if cupy:
        if _find_cupy_function(function) is None:
            raise TypeError(f"CuPy has no {function.__name__}")
        _get_cupy_signature(_find_cupy_function(function)).bind(*args, **kwargs)


def _wrap_arrays(x):
    if isinstance(x, np.ndarray | np.generic):
        return StrictArray(np.asarray(x))
    if isinstance(x, list | tuple):
        return getattr(x, "_make", type(x))(map(_wrap_arrays, x))
    return x


def _unwrap_arrays(x, host_allowed=False):
    if isinstance(x, StrictArray):
        return x._data
    if isinstance(x, np.ndarray) and not host_allowed:
        raise TypeError("a NumPy array was mixed with a device array")
    if isinstance(x, np.ndarray) and (x.flags.writeable or host_allowed != "tables"):
        _refuse_in_capture("upload")
    if type(x) in (list, tuple):
        return type(x)(_unwrap_arrays(item, host_allowed) for item in x)
    return x


def _call_on_host_arrays(function, args, kwargs, host_allowed=False):
    if "where" in kwargs or "initial" in kwargs:
        raise TypeError("device arrays take neither where= nor initial=")
    kwargs = {name: _unwrap_arrays(value) for name, value in kwargs.items()}
    args = _unwrap_arrays(args, host_allowed)
    capture = _capture.get()
    if capture is None:
        return _wrap_arrays(function(*args, **kwargs))
    name = getattr(function, "__name__", "")
    if name in _CUBLAS_FUNCTIONS:
        is_direct = "".join(_list_library_lines()[:1]).startswith("orthoharm.backend.cuda.cublas")
        if not (is_direct and min(x.ndim for x in args[:2]) > 1):
            _refuse_in_capture("CuPy's call of cuBLAS")
    mutates_first_argument = function is operator.setitem or name == "at"
    targets = _list_arrays([args[0] if mutates_first_argument else None, kwargs.get("out")])
    capture.overwritten += [(target, target.copy()) for target in targets]
    result = _wrap_arrays(function(*args, **kwargs))
    capture.operations.append((function, args, kwargs, _list_arrays(result)))
    return result


def _list_arrays(x):
    if isinstance(x, list | tuple):
        return [array for item in x for array in _list_arrays(item)]
    x = x._data if isinstance(x, StrictArray) else x
    return [x] if isinstance(x, np.ndarray | np.generic) else []


class MockRecorder:
    """Imitates `GraphRecorder`. A replay repeats the recorded operations on the same memory."""

    def __init__(self, like):
        pass

    def record_graph(self, function):
        def launch_kernel(on_cpu, like, args):
            return _call_on_host_arrays(on_cpu, args, {}, host_allowed="tables")

        capture = SimpleNamespace(operations=[], overwritten=[])
        token = _capture.set(capture)
        try:
            with mock.patch.object(row_kernel, "_run_on_host", launch_kernel):
                function()
        finally:
            _capture.reset(token)
            for target, contents in reversed(capture.overwritten):  # a capture runs nothing
                target[...] = contents
        return functools.partial(self._replay_capture, capture)

    @staticmethod
    def _replay_capture(capture):
        for function, args, kwargs, results in capture.operations:
            values = _list_arrays(function(*args, **kwargs))
            for result, value in zip(results, values, strict=True):
                if not np.may_share_memory(result, value):
                    result[...] = value


class StrictArray(NDArrayOperatorsMixin):
    device = SimpleNamespace(id=0)
    __hash__ = None

    def __init__(self, data):
        self._data = data
        owner = data if data.base is None else data.base
        is_owner = _owners.setdefault(id(owner), self) is self
        self.base = None if is_owner else _owners[id(owner)]

    def get(self):
        _record_synchronization()
        return self._data.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed; use .get()")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if any(_is_foreign(x) for x in args) or ufunc in _UNSUPPORTED_FUNCTIONS:
            return NotImplemented
        if method == "at" and args[0].dtype.kind == "c":
            raise TypeError("device arrays have no complex ufunc.at")
        _check_against_cupy(ufunc, args[: ufunc.nin], kwargs if method == "__call__" else {})
        return _call_on_host_arrays(
            ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs
        )

    def __array_function__(self, function, types, args, kwargs):
        if function in _UNSUPPORTED_FUNCTIONS or not set(types) <= {StrictArray, np.ndarray}:
            return NotImplemented
        _check_against_cupy(function, args, kwargs)
        if function in _SYNCHRONIZING_FUNCTIONS:
            _record_synchronization()
        if function in _CREATION_FUNCTIONS:
            if function in (np.array, np.asarray) and not isinstance(args[0], StrictArray):
                _refuse_in_capture("upload")
            result = _call_on_host_arrays(function, args, kwargs, host_allowed=True)
            return result if args and isinstance(args[0], StrictArray) else result.copy()
        return _call_on_host_arrays(function, args, kwargs)

    def __getitem__(self, index):
        if any(isinstance(x, StrictArray) and x.dtype == bool for x in np.index_exp[index]):
            _record_synchronization()
        return _call_on_host_arrays(operator.getitem, (self, index), {}, host_allowed=True)

    def __setitem__(self, index, value):
        _unwrap_arrays(value)  # refuses a host array
        _call_on_host_arrays(operator.setitem, (self, index, value), {}, host_allowed=True)

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __repr__(self):
        return f"StrictArray({self._data!r})"


def _is_foreign(x):
    return hasattr(x, "__array_ufunc__") and not isinstance(x, StrictArray | np.ndarray)


def _make_attribute(name, convert_value):
    return property(lambda self: convert_value(getattr(self._data, name)))


def _make_method(name):
    def method(self, *args, **kwargs):
        if cupy:
            _get_cupy_signature(getattr(cupy.ndarray, name)).bind(self, *args, **kwargs)
        return _call_on_host_arrays(getattr(self._data, name), args, kwargs)

    return method


def _make_conversion(name):
    def convert_value(self):
        _record_synchronization()
        return getattr(self._data, name)()

    return convert_value


for _name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "flags"):
    setattr(StrictArray, _name, _make_attribute(_name, lambda x: x))
for _name in ("T", "real", "imag"):
    setattr(StrictArray, _name, _make_attribute(_name, _wrap_arrays))
for _name in _METHODS.split():
    setattr(StrictArray, _name, _make_method(_name))
for _name in ("__bool__", "__float__", "__int__", "__complex__"):
    setattr(StrictArray, _name, _make_conversion(_name))
