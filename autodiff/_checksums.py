"""Checksums of the constants that primitives receive, for comparing two runs of a function."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

active_logs: ContextVar[tuple[list[int], ...]] = ContextVar("active_logs", default=())
"""The checksum list of each enclosing `record_checksums` context."""


@contextmanager
def record_checksums() -> Iterator[list[int]]:
    """Collect a checksum for each constant that a tape records, in order."""
    checksums: list[int] = []
    token = active_logs.set((*active_logs.get(), checksums))
    try:
        yield checksums
    finally:
        active_logs.reset(token)


def log_constant(constant: Any) -> None:
    """Append the checksums of the numbers and writable host arrays in `constant` to each log."""
    if type(constant) in (list, tuple):
        for item in constant:
            log_constant(item)
        return
    if type(constant) is np.ndarray and constant.flags.writeable and not constant.dtype.hasobject:
        checksum = zlib.crc32(np.ascontiguousarray(constant).data)
    elif isinstance(constant, int | float | complex | slice | np.generic):
        checksum = zlib.crc32(repr(constant).encode())
    else:
        return
    for checksums in active_logs.get():
        checksums.append(checksum)
