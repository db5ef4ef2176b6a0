"""The binary files in which CIFAR-10 and CIFAR-100 are published."""

import os
import re
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from orthoharm.backend import PathLike
from orthoharm.backend.validation import check_choice, check_memory

_FILE_PATTERNS = {"train": r"data_batch_\d+\.bin|train\.bin", "test": r"test_batch\.bin|test\.bin"}
_IMAGE_BYTES = 3 * 32 * 32
_CHUNK_BYTES = 2**20


def read_cifar(
    path: PathLike, split: Literal["train", "test"] = "train"
) -> tuple[np.ndarray, np.ndarray]:
    """Read one split of the binary version of CIFAR-10 or CIFAR-100.

    Parameters
    ----------
    path
        The tar archive, or a directory into which it was extracted.
    split
        ``"train"`` or ``"test"``. All training batches that are present are read, in order.

    Returns
    -------
    images : numpy.ndarray
        uint8, of shape ``(n, 32, 32, 3)``.
    labels : numpy.ndarray
        int64, of shape ``(n,)``. For CIFAR-100, these are the fine labels.

    Raises
    ------
    ValueError
        If the files are missing or malformed. An archive is always read to its end, so truncation
        or a wrong checksum raises too.
    """
    check_choice(split, "split", _FILE_PATTERNS)
    try:
        files = _read_files(Path(path).expanduser(), re.compile(_FILE_PATTERNS[split]))
        if not files:
            raise ValueError(
                f"it has no {split} files of the binary version, whose names end in .bin; the "
                "pickles of the Python version are not read"
            )
        if len({(name.parent, "batch" in name.name) for name in files}) > 1:
            raise ValueError(f"it holds several data sets: {', '.join(map(str, sorted(files)))}")
        names = sorted(files, key=lambda name: (len(name.name), name))
        records = np.concatenate([_parse_records(name.name, files[name]) for name in names])
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        if getattr(error, "errno", None):  # a file system error; gzip and bz2 set no errno
            raise
        cause = f"it is not a directory, nor a whole tar archive ({str(error).splitlines()[0]})"
    except ValueError as error:
        cause = str(error)
    else:
        planes = records[:, 1:].reshape(-1, 3, 32, 32).swapaxes(0, 1)
        return np.stack(list(planes), axis=-1), records[:, 0].astype(np.int64)
    raise ValueError(f"cannot read CIFAR from {os.fspath(path)}: {cause}")


def _read_files(path: Path, pattern: re.Pattern[str]) -> dict[PurePosixPath, bytes]:
    """Return the contents of the files in a directory or an archive whose names match `pattern`."""
    if path.is_dir():
        matches = (
            file for file in [*path.glob("*"), *path.glob("*/*")] if pattern.fullmatch(file.name)
        )
        return {PurePosixPath(file.relative_to(path)): file.read_bytes() for file in matches}
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if pattern.fullmatch(name.name) and (stream := archive.extractfile(member)):
                check_memory(3.0 * member.size, f"its file {name}")
                files[name] = stream.read()
        _check_archive_end(archive.fileobj)
    return files


def _check_archive_end(stream: Any) -> None:
    """Read what follows the last member, since a decompressor verifies its checksum at the end.

    tarfile treats a missing or damaged header as the end of the archive. A true end has only zeros.
    """
    byte_count = 0
    while chunk := stream.read(_CHUNK_BYTES):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("the header of a member is damaged")
        byte_count += len(chunk)
    if not byte_count:
        raise tarfile.ReadError("its end-of-archive marker is missing")


def _parse_records(name: str, data: bytes) -> np.ndarray:
    """Return one row per image: its label, followed by its red, green and blue planes."""
    is_cifar10 = "batch" in name
    class_count = 10 if is_cifar10 else 100
    record_bytes = (1 if is_cifar10 else 2) + _IMAGE_BYTES  # CIFAR-100 starts with a coarse label
    if not data or len(data) % record_bytes:
        raise ValueError(
            f"{name} has {len(data):,} bytes, which are not whole records of {record_bytes:,}"
        )
    records = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)[:, -1 - _IMAGE_BYTES :]
    if records[:, 0].max() >= class_count:
        raise ValueError(f"{name} has the label {records[:, 0].max()}, for {class_count} classes")
    return records
