"""The on-disk cache of compiled kernels, which any number of processes may share."""

import functools
import hashlib
import pickle
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

from orthoharm.backend import simd
from orthoharm.backend.files import write_atomically

_DECORATORS_MODULE = "orthoharm.backend.jit.decorators"  # holds the options of every CPU kernel
_IMPORT_PATTERN = re.compile(r"^from (orthoharm[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_LENGTH = 20  # hexadecimal digits in a file name
_COMPRESSION_LEVEL = 1


@functools.cache
def _scan_module(name: str) -> tuple[int, frozenset[str]]:
    """Return the checksum of a loaded module's source, and the Orthoharm modules it imports."""
    path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    source = path.read_bytes() if path.is_file() else b""
    imported = set()
    for parent, members in _IMPORT_PATTERN.findall(source.decode(errors="replace")):
        for member in re.findall(r"\w+", re.sub(r" as \w+|#.*", "", members)):
            imported.add(f"{parent}.{member}" if f"{parent}.{member}" in sys.modules else parent)
    return zlib.crc32(source), frozenset(imported)


@functools.cache
def _hash_sources(module: str) -> str:
    """Hash the compiler settings, and all that `module` imports from Orthoharm, transitively.

    Numba's cache checks only the kernel's own file, although imported constants and functions are
    compiled into the kernel.
    """
    checksums: dict[str, int] = {}
    pending = {module, _DECORATORS_MODULE}
    while pending:
        name = pending.pop()
        checksums[name], imported = _scan_module(name)
        pending |= imported - checksums.keys()
    settings = simd.REGISTER_BYTES, bool(numba.config.BOUNDSCHECK), int(numba.config.OPT)
    return f"{zlib.crc32(repr([settings, sorted(checksums.items())]).encode()):x}"


class _KernelCacheStore:
    """The machine code of one kernel on disk, in one file for each signature and processor.

    It replaces Numba's store, in which two processes can claim the same numbered file, so that the
    index points to code for other types. A corrupt file or a full disk only causes a compilation.
    """

    def __init__(self, numba_store: Any) -> None:
        self.path_prefix = numba_store._index_path.removesuffix("nbi")
        self.source_stamp = numba_store._source_stamp
        self.serialize = numba_store._dump

    def _get_path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((numba.__version__, self.source_stamp, key)).encode())
        return Path(f"{self.path_prefix}{digest.hexdigest()[:_DIGEST_LENGTH]}.nbc")

    def load(self, key: Any) -> Any:
        with suppress(OSError, zlib.error):
            return pickle.loads(zlib.decompress(self._get_path(key).read_bytes()))
        return None

    def save(self, key: Any, entry: Any) -> None:
        with suppress(OSError):
            data = zlib.compress(self.serialize(entry), _COMPRESSION_LEVEL)
            write_atomically(self._get_path(key), data)


def jit_with_disk_cache(jit: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Return ``jit(function)``, cached on disk if any cache directory is writable."""
    function.__qualname__ += f"_{_hash_sources(function.__module__)}"
    dispatcher = jit(function)
    # RuntimeError: no directory is writable. AttributeError: the CUDA simulator has no cache.
    with suppress(RuntimeError, AttributeError):
        dispatcher.enable_caching()
        dispatcher._cache._cache_file = _KernelCacheStore(dispatcher._cache._cache_file)
    return dispatcher
