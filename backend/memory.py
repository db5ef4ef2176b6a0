"""A memory pool for large results.

The C allocator returns large blocks to the operating system, which zeroes every page again when it
is next used. In a loop of fast kernels, those page faults take a quarter of the time.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from orthoharm.backend.array_type import Array
from orthoharm.backend.validation import check_memory

FREE_LIST_BYTES = 2**28
"""The bound on the free list, and on the blocks that were released since its last use."""
_MIN_POOLED_BYTES = 2**17
_MAX_POOLED_BYTES = FREE_LIST_BYTES // 4
_SLOT_BYTES = 2**18  # the memory that one slot of the release queue accounts for
_CACHE_LINE_BYTES = 64
# Block sizes are rounded up to whole pages and to a few significant bits, so that they recur.
_PAGE_BITS = 12
_SIGNIFICANT_BITS = 5

_Block = tuple[np.ndarray, int]  # a buffer, and the address of its first whole cache line


class _FreeList:
    """Unused blocks by their size. It takes no lock, so it is safe across a fork.

    Python discards an exception that is raised in a finalizer, so Ctrl-C is lost if it arrives
    while one runs Python code. Finalizers therefore only extend the queue `released`, in C, and
    `take_block` moves its blocks to `blocks_by_size`. A block is followed by one None for each
    further `_SLOT_BYTES` of its size, so the queue's `maxlen` bounds its memory.
    """

    def __init__(self) -> None:
        self.blocks_by_size: dict[int, list[_Block]] = {}  # the most recently released size is last
        self.released: deque[_Block | None] = deque(maxlen=FREE_LIST_BYTES // _SLOT_BYTES)
        self.nbytes = 0

    def take_block(self, size: int) -> _Block:
        """Remove and return a block of `size` bytes, or allocate one."""
        self._collect_released()
        if self.nbytes > FREE_LIST_BYTES:
            self.trim(FREE_LIST_BYTES)
        try:
            block = self.blocks_by_size[size].pop()  # the most recent may still be in the CPU cache
        except LookupError:
            buffer = np.empty(size, np.uint8)
            return buffer, -(-buffer.ctypes.data // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        self.nbytes -= size
        return block

    def make_finalizer(self, block: _Block) -> Callable[[], None]:
        """Return a callable that releases `block` without running Python code."""
        padding = (None,) * ((len(block[0]) - 1) // _SLOT_BYTES)
        return functools.partial(self.released.extend, (block, *padding))

    def _collect_released(self) -> None:
        while self.released:
            try:
                block = self.released.popleft()
            except IndexError:  # another thread took the last slot
                return
            if block:
                size = len(block[0])
                blocks = self.blocks_by_size.pop(size, [])
                self.blocks_by_size[size] = blocks  # moves `size` to the end
                blocks.append(block)
                self.nbytes += size

    def trim(self, max_bytes: int) -> None:
        """Free the oldest blocks, until at most `max_bytes` are left."""
        self._collect_released()
        snapshot = self.blocks_by_size.copy()
        self.nbytes = sum(size * len(blocks) for size, blocks in snapshot.items())
        for size, blocks in snapshot.items():
            excess_count = -((max_bytes - self.nbytes) // size)  # rounded up
            count = min(len(blocks), max(0, excess_count))
            del blocks[:count]
            self.nbytes -= count * size


_free_list = _FreeList()


class _BufferOwner:
    """The base of a pooled array. It outlives all views, and then releases the block."""

    __slots__ = ("__array_interface__", "__del__")

    def __init__(self, block: _Block, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.__del__ = _free_list.make_finalizer(block)  # also keeps the block alive
        self.__array_interface__ = {
            "data": (block[1], False),
            "shape": shape,
            "typestr": dtype.str,
            "version": 3,
        }


def empty(shape: tuple[int, ...], dtype: Any, like: Array | None = None) -> np.ndarray:
    """Return an uninitialised array, as ``np.empty`` does, on any device.

    On the host, an array of 128 KiB to 64 MiB reuses the memory of earlier results, which avoids
    page faults, and starts on a cache line.

    Parameters
    ----------
    shape : tuple of int
        The shape of the result.
    dtype : dtype
        The dtype of the result.
    like : array, optional
        An array on the device to allocate on. The default is the host.

    Returns
    -------
    array
        A new array in C order.

    Raises
    ------
    ValueError
        If a host array would exceed the memory of the machine or the limit of the cgroup.
    """
    if like is not None and type(like) is not np.ndarray:
        return np.empty(shape, dtype, like=like)
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype)
    if nbytes <= _MAX_POOLED_BYTES:
        return allocate_aligned(shape, dtype)
    check_memory(nbytes, "the result")
    return np.empty(shape, dtype)


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised host array from the pool, of any size, aligned to a cache line."""
    size = int(math.prod(shape)) * dtype.itemsize + _CACHE_LINE_BYTES
    granularity = 1 << max(_PAGE_BITS, size.bit_length() - _SIGNIFICANT_BITS)
    block = _free_list.take_block(size + -size % granularity)
    return np.asarray(_BufferOwner(block, tuple(shape), dtype))


def copy_contiguous(x: np.ndarray) -> np.ndarray:
    """Return ``x.copy()``, allocated by `empty`."""
    out = empty(x.shape, x.dtype)
    out[...] = x
    return out


def pop_and_check_unshared(arrays: dict[Any, Any], key: Any) -> tuple[Array, bool]:
    """Return ``arrays.pop(key)``, and whether it is certain that nothing else refers to its memory.

    That can be decided only for an array that covers a whole allocation of the pool.
    """
    x = arrays.pop(key)
    root = x.base if type(x) is np.ndarray and type(x.base) is np.ndarray else x
    owner = getattr(root, "base", None)
    if type(owner) is not _BufferOwner:
        return x, False
    if x.size != root.size or x.dtype != root.dtype or not x.flags.c_contiguous:
        return x, False
    shape = x.shape
    root_reference = weakref.ref(root)  # every view keeps `root` alive
    del x, root
    return np.asarray(owner).reshape(shape), root_reference() is None
