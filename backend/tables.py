"""Read-only tables: built once, kept in a bounded cache, uploaded once per device."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np

from orthoharm.backend.array_type import Array
from orthoharm.backend.arrays import cast_precision, get_device_key, is_on_host

P = ParamSpec("P")
T = TypeVar("T")

CACHE_BYTES = 2**30
"""The bound on the tables of all cached functions together.

A transform's table takes up to 2**28 bytes, and each direction and each adjoint has its own.
"""
_ENTRY_BYTES = 2**12  # added to the size of each entry, which bounds the number of tiny tables

_copies: dict[int, dict[Hashable, Array]] = {}  # by id(table), then by (device, precision)
# CuPy arrays have no read-only flag, so the device copies of tables are listed by id.
_device_tables: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def make_readonly(array: Any, dtype: Any = None) -> np.ndarray:
    """Return `array` in C order with `dtype`, marked read-only. It is copied only if necessary."""
    table = np.asarray(array, dtype, order="C")
    table.flags.writeable = False
    return table


def _count_bytes(table: Any) -> int:
    """Return the size of the arrays in `table`, through tuples, lists, dicts and dataclasses."""
    if is_dataclass(table):
        table = [getattr(table, field.name) for field in fields(table)]
    elif isinstance(table, dict):
        table = list(table.values())
    if isinstance(table, tuple | list):
        return sum(map(_count_bytes, table))
    return getattr(table, "nbytes", 0)


@dataclass(eq=False, slots=True)
class _Entry:
    """A cached table, which is ``index[key]`` in the index of its function."""

    table: Any
    nbytes: int
    index: dict[Hashable, "_Entry"]
    key: Hashable


class _TableCache:
    """The entries of all cached functions, least recently used first.

    It takes no lock, so it is safe across a fork. Entries hash by identity, which makes each
    operation on `entries` atomic.
    """

    def __init__(self) -> None:
        self.entries: OrderedDict[_Entry, None] = OrderedDict()
        self.nbytes = 0

    def add_entry(self, entry: _Entry) -> None:
        """Store `entry`, and evict others until all fit in `CACHE_BYTES`."""
        if entry.nbytes > CACHE_BYTES:  # it would evict every other table, and then itself
            return
        entry.index[entry.key] = entry
        self.entries[entry] = None
        self.nbytes += entry.nbytes
        with suppress(KeyError):  # other threads have emptied the cache
            while self.nbytes > CACHE_BYTES:
                oldest, _ = self.entries.popitem(last=False)
                self.nbytes -= oldest.nbytes
                oldest.index.pop(oldest.key, None)


_cache = _TableCache()


def cache_table(build: Callable[P, T]) -> Callable[P, T]:
    """Cache a function from hashable arguments to a table, or to a container of tables.

    All such functions share one bound, `CACHE_BYTES`, and a larger table is built in every call.
    Two threads may build one table twice.
    """
    index: dict[Hashable, _Entry] = {}

    @functools.wraps(build)
    def get_table(*args: P.args, **kwargs: P.kwargs) -> T:
        key = (args, *kwargs.items())
        try:
            entry = index[key]
            _cache.entries.move_to_end(entry)
        except KeyError:
            pass  # built outside the handler, so that its errors have no KeyError as context
        else:
            return entry.table
        table = build(*args, **kwargs)
        _cache.add_entry(_Entry(table, _count_bytes(table) + _ENTRY_BYTES, index, key))
        return table

    return get_table


def get_table_like(table: np.ndarray, like: Array, *, cast: bool = True) -> Array:
    """Return the read-only host `table` on the device of `like` and, if `cast`, in its precision.

    Integer tables keep their dtype. The copy is made once and lives as long as `table`.
    """
    cast = cast and table.dtype.kind in "fc"
    if is_on_host(like) and not (cast and table.dtype.char.lower() != like.dtype.char.lower()):
        return table
    if id(table) not in _copies:
        _copies[id(table)] = {}
        weakref.finalize(table, _copies.pop, id(table), None)
    copies = _copies[id(table)]
    key = get_device_key(like), cast and like.dtype.char.lower()
    if key not in copies:
        copy = cast_precision(table, like.dtype) if cast else table
        if is_on_host(like):
            copies[key] = make_readonly(copy)
        else:
            copies[key] = np.asarray(copy, like=like)
            _device_tables[id(copies[key])] = copies[key]
    return copies[key]


def is_device_table(x: Array) -> bool:
    """Return whether `x` is a constant device array from `get_table_like`, or a view of one."""
    base = x.base  # type: ignore[attr-defined]
    return id(x if base is None else base) in _device_tables
