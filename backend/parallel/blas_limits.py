"""Limits on the threads of BLAS, which has one setting for the whole process."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.RLock()
_limits: dict[object, tuple[int, int]] = {}  # for each open context, (thread id, thread count)
_original_counts: dict[tuple[Any, int], int] = {}
"""For a library and a thread count that was set here, the count without any of `_limits`.

A count that is not listed was set by the user, perhaps inside `limit_blas`, and is kept.
"""


@functools.cache
def _find_blas_libraries() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@functools.cache
def _get_ownership_scope() -> Any:
    """Return a reusable threadpoolctl context that limits no library.

    From threadpoolctl 3.8, the thread that sets OpenBLAS's count owns it, and calls from other
    threads are ignored until the owner leaves its outermost threadpoolctl context.
    """
    return ThreadpoolController().select(user_api=[]).limit()


def _apply_limits() -> None:
    """Apply the lowest open limit, or with none, the user's counts. It is idempotent."""
    counts = [count for _, count in _limits.values()]
    changes = []
    for library in _find_blas_libraries():
        current = library.get_num_threads()
        original = _original_counts.get((library, current), current)
        if (target := min([original, *counts])) != current:
            _original_counts.setdefault((library, target), original)
            changes.append((library, current, target))
    if changes:
        with _get_ownership_scope():
            for library, _, target in changes:
                library.set_num_threads(target)
    if not _limits:
        _original_counts.clear()
    for library, previous, _ in changes:
        # A change is ignored while another thread owns the count.
        if (library, previous) in _original_counts and library.get_num_threads() != previous:
            del _original_counts[library, previous]


def _remove_limit(token: object) -> None:
    with _lock:
        _limits.pop(token, None)
        _apply_limits()


@contextmanager
def limit_blas(count: int) -> Iterator[None]:
    """Limit BLAS to `count` threads inside a ``with`` block. Blocks may overlap in any order."""
    token = object()
    try:
        with _lock:
            _limits[token] = threading.get_ident(), count
            _apply_limits()
        yield
    finally:
        try:
            _remove_limit(token)
        except BaseException:  # a signal handler raised, as for Ctrl-C, before BLAS was restored
            _remove_limit(token)
            raise


def serial_blas() -> AbstractContextManager[None]:
    """Limit BLAS to one thread, in the whole process, inside a ``with`` block.

    After each call, BLAS threads busy-wait on the cores that the next kernel needs. A loop that
    alternates between matrix products and kernels can therefore be faster with serial BLAS.

    Returns
    -------
    context manager
        It restores the previous number of BLAS threads on exit.
    """
    return limit_blas(1)


def _remove_orphaned_limits() -> None:
    """In a forked child, remove the limits of the threads that no longer exist."""
    for token, (thread_id, _) in list(_limits.items()):
        if thread_id != threading.get_ident():
            _remove_limit(token)
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_remove_orphaned_limits
    )
