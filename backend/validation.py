"""Input validation for all packages. `name` is the argument's name in an error message."""

import functools
import importlib
import operator
import os
from collections.abc import Collection
from typing import Any

import numpy as np

from orthoharm.backend.array_type import Array
from orthoharm.backend.arrays import get_device_key, is_on_host
from orthoharm.backend.cgroups import read_memory_limit

_MIN_CHECKED_BYTES = 2**28  # `check_memory` accepts smaller sizes without reading the limit


def check_integer(value: Any, name: str) -> int:
    """Return `value` as an int, or raise TypeError."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {value!r}") from None


def check_count(value: Any, name: str, minimum: int = 0) -> int:
    """Return `value`, such as a degree or a size, as an int. Raise if it is below `minimum`."""
    count = check_integer(value, name)
    if count < minimum:
        bound = f"at least {minimum}" if minimum else "non-negative"
        raise ValueError(f"{name} must be {bound}; got {count}")
    return count


def check_range(value: float, name: str, low: float, high: float = np.inf) -> float:
    """Return `value` as a float. Raise ValueError unless ``low <= value < high``."""
    if not low <= value < high:
        raise ValueError(f"{name} must be in [{low:g}, {high:g}); got {value!r}")
    return float(value)


def check_choice(value: object, name: str, choices: Collection[str]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_precision(dtype: Any) -> np.dtype:
    """Return `dtype` as a NumPy dtype. Raise TypeError unless it is float32 or float64."""
    checked: np.dtype = np.dtype(dtype)
    if checked not in (np.float32, np.float64):
        raise TypeError(f"dtype sets the precision and must be float32 or float64; got {checked}")
    return checked


def check_same_device(**arrays: Array) -> None:
    """Raise TypeError unless all `arrays` are on one device. The message uses their keywords."""
    if all(map(is_on_host, arrays.values())):
        return
    (first_name, first), *others = arrays.items()
    for name, other in others:
        if get_device_key(other) != get_device_key(first):
            raise TypeError(
                f"{first_name} is on {first.device} but {name} is on {other.device}; move one "
                "with autodiff.to_device or autodiff.to_host"
            )


@functools.cache
def _measure_memory() -> tuple[float, str]:
    """Return the bytes that this process may use, and a phrase for the source of that limit."""
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cgroup_bytes = read_memory_limit()
    return min((physical_bytes, "this machine has"), (cgroup_bytes, "this job's cgroup allows"))


if hasattr(os, "register_at_fork"):  # a child may be moved to another cgroup
    os.register_at_fork(after_in_child=_measure_memory.cache_clear)


def check_memory(nbytes: float, description: str) -> None:
    """Raise ValueError if `nbytes` exceeds the physical memory or the limit of the cgroup."""
    if nbytes < _MIN_CHECKED_BYTES or not hasattr(os, "sysconf"):
        return
    limit_bytes, limit_source = _measure_memory()
    if nbytes > limit_bytes:
        raise ValueError(
            f"{description} needs about {nbytes / 1e9:,.1f} GB of memory; "
            f"{limit_source} {limit_bytes / 1e9:,.1f} GB"
        )


def import_extra(module: str, extra: str) -> Any:
    """Import an optional `module`, or raise an ImportError that says how to install its `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'this needs {module}; in a clone of Orthoharm, run pip install ".[{extra}]"'
        ) from error


def move_to_device_of(x: Array, data: Array, name: str) -> Array:
    """Return `x` on the device of `data`, uploading it if it is a host array.

    Raise TypeError if `x` is on a GPU and `data` is on another device.
    """
    if is_on_host(x) and not is_on_host(data):
        return np.asarray(x, like=data)
    check_same_device(**{name: x, "the data": data})
    return x
