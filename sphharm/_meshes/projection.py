"""Parallel conversion of mesh files to coefficients, with a disk cache and failure reports."""

import hashlib
import inspect
import os
import warnings
import zlib
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from orthoharm import backend
from orthoharm.backend.files import write_atomically
from orthoharm.backend.progress import make_progress_bar
from orthoharm.sphharm._meshes import ply, ray_casting, readers, triangulation, truncation
from orthoharm.sphharm._s2.base import Transform

# Cache keys include the source of these modules, so that a change to them invalidates the cache.
_CASTING_MODULES = readers, ply, triangulation, ray_casting, truncation


class Projections(NamedTuple):
    """The result of `project_meshes`."""

    coefficients: np.ndarray
    """Shape ``(len(paths), ..., 6, (lmax+1)**2)``, in single precision."""
    paths: list[Path]
    """The files that were projected, in the input order."""
    failures: dict[Path, str]
    """The error message for each file that could not be projected."""


def project_meshes(
    paths: Iterable[str | os.PathLike[str]],
    s2: Transform,
    *,
    rotation: Any = None,
    shift: ArrayLike = (0, 0, 0),
    cache: str | os.PathLike[str] | bool = True,
    executor: Executor | None = None,
    progress: bool = True,
) -> Projections:
    """Compute ``s2.analyze(cast_rays(path, s2))`` for many files in parallel.

    Files that cannot be cast are omitted, with a warning. Each result is cached as soon as it is
    computed, so an interrupted run resumes where it stopped.

    Parameters
    ----------
    paths : iterable of paths
        The mesh files.
    s2 : Transform
        Defines the grid of rays, and the lmax and basis of the coefficients.
    rotation, shift : optional
        As in `cast_rays`: one for all files, or one per file. Shifts of shape
        ``(files, views, 3)`` give several views of each file.
    cache : path or bool
        The cache directory, or False to disable caching. The default is ``orthoharm/meshes`` in
        ``$XDG_CACHE_HOME`` or ``~/.cache``. The key of an entry covers the content of the file, the
        settings and the source code of the ray casting.
    executor : concurrent.futures.Executor, optional
        A process pool or mpi4py's ``MPICommExecutor``, for example. By default the files are cast
        on `backend.thread_count` threads.
    progress : bool
        Whether to show a progress bar on a terminal.

    Returns
    -------
    Projections
        The coefficients ``(files, ..., 6, (lmax+1)**2)``, their paths, and the failures.
    """
    if isinstance(paths, str | os.PathLike):
        raise TypeError("paths must list the files, as in sorted(Path(directory).rglob('*.off'))")
    files = [Path(path) for path in paths]
    matrices, shifts = ray_casting.check_settings(s2, rotation, shift)
    matrices = _broadcast_to_files(matrices.reshape(-1, 3, 3), len(files), "rotation")
    shifts = _broadcast_to_files(np.atleast_2d(shifts), len(files), "shift")
    projector = _Projector(s2, shifts.shape[1:-1], cache)
    pool = ThreadPoolExecutor(backend.thread_count())
    with backend.serial_blas():
        try:
            jobs = (executor or pool).map(projector, files, matrices, shifts)
            bar = make_progress_bar(jobs, shown=progress, total=len(files), unit="mesh")
            results = list(bar)
        finally:  # on Ctrl-C, wait only for the files in progress
            pool.shutdown(cancel_futures=True)

    failures = {path: x for path, x in zip(files, results, strict=True) if isinstance(x, str)}
    if failures:
        summary = f"left out {len(failures):,} of {len(files):,} meshes:"
        warnings.warn("\n  ".join([summary, *failures.values()]), stacklevel=2)
    rows = np.array([x for x in results if not isinstance(x, str)], projector.dtype)
    successful_paths = [path for path in files if path not in failures]
    return Projections(
        rows.reshape(len(successful_paths), *projector.shape), successful_paths, failures
    )


def _broadcast_to_files(values: np.ndarray, file_count: int, name: str) -> np.ndarray:
    if len(values) not in (1, file_count):
        raise ValueError(
            f"expected one {name}, or one for each of {file_count} files; got {len(values)}"
        )
    return np.broadcast_to(values, (file_count, *values.shape[1:]))


class _Projector:
    """A picklable function from a file to its coefficients, or to an error message."""

    def __init__(
        self, s2: Transform, view_shape: tuple[int, ...], cache: str | os.PathLike[str] | bool
    ) -> None:
        self.s2 = s2
        self.shape = (*view_shape, ray_casting.CHANNEL_COUNT, (s2.lmax + 1) ** 2)
        self.dtype = np.dtype("<f4" if s2.basis == "real" else "<c8")
        if cache is True:
            cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "orthoharm", "meshes")
        self.cache_directory = Path(cache).expanduser() if cache else None
        sources = list(map(inspect.getsource, _CASTING_MODULES))
        self.key_prefix = repr([sources, s2.lmax, s2.basis, type(s2).__name__]).encode()
        self.key_prefix += hashlib.sha256(s2.points.tobytes()).digest()

    def __call__(self, path: Path, matrix: np.ndarray, shift: np.ndarray) -> np.ndarray | str:
        try:
            if cache_path := self._compute_cache_path(path, np.append(matrix, shift)):
                with suppress(OSError, zlib.error):  # a missing or corrupt entry is recomputed
                    content = zlib.decompress(cache_path.read_bytes())
                    return np.frombuffer(content, self.dtype).reshape(self.shape)
            samples = ray_casting.cast_rays(path, self.s2, rotation=matrix, shift=shift)
        except OSError as error:
            return f"cannot open {path}: {error.strerror}"
        except ValueError as error:
            return str(error)
        coefficients: np.ndarray = self.s2.analyze(samples).astype(self.dtype)
        if cache_path:
            with suppress(OSError):  # on a read-only or full disk, continue without caching
                cache_path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(cache_path, zlib.compress(coefficients.tobytes(), level=0))
        return coefficients

    def _compute_cache_path(self, path: Path, pose: np.ndarray) -> Path | None:
        if self.cache_directory is None:
            return None
        key = hashlib.sha256(self.key_prefix + repr([pose.tolist(), path.suffix.lower()]).encode())
        key.update(path.read_bytes())
        return self.cache_directory / key.hexdigest()
