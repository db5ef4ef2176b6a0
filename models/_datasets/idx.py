"""The IDX files in which MNIST and its relatives are published."""

import gzip
import math
import os
import struct
import zlib
from io import BufferedIOBase

import numpy as np

from orthoharm.backend import PathLike
from orthoharm.backend.validation import check_memory

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 2**24
_GZIP_MAGIC = b"\x1f\x8b"


def read_idx(path: PathLike) -> np.ndarray:
    """Read the array in an IDX file, the format of MNIST and Fashion-MNIST.

    Parameters
    ----------
    path
        The file, plain or gzipped. Its content decides which, because browsers may decompress a
        download and keep the ``.gz`` in its name.

    Returns
    -------
    numpy.ndarray
        An array with the file's shape and dtype, in native byte order.

    Raises
    ------
    ValueError
        If the file is truncated, too long, damaged or of another format.
    """
    with open(os.path.expanduser(path), "rb") as file:
        try:
            is_gzipped = file.peek(2)[:2] == _GZIP_MAGIC
            return _parse_idx(gzip.GzipFile(fileobj=file) if is_gzipped else file)
        except EOFError:
            cause = "it is truncated: its gzip stream ends early"
        except (gzip.BadGzipFile, zlib.error) as error:
            cause = f"its gzip stream is damaged ({error})"
        except ValueError as error:
            cause = str(error)
    raise ValueError(f"cannot read the IDX file {os.fspath(path)}: {cause}")


def _parse_idx(stream: BufferedIOBase) -> np.ndarray:
    magic = _read_exactly(stream, 4, "header")
    zeros, dtype_code, ndim = struct.unpack(">HBB", magic)
    if zeros or dtype_code not in _DTYPES:
        raise ValueError(f"it is not in IDX format: it starts with {bytes(magic)!r}")
    shape = struct.unpack(f">{ndim}I", _read_exactly(stream, 4 * ndim, "header"))
    dtype = np.dtype(_DTYPES[dtype_code])
    byte_count = math.prod(shape) * dtype.itemsize
    check_memory(byte_count, f"its header's shape {shape}")
    data = _read_exactly(stream, byte_count, f"data, of shape {shape},")
    if stream.read(1):
        raise ValueError(f"it has more bytes than its header's shape {shape} accounts for")
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read_exactly(stream: BufferedIOBase, byte_count: int, description: str) -> bytearray:
    """Read `byte_count` bytes in chunks, so that a wrong header cannot cause a huge allocation."""
    data = bytearray()
    while chunk := stream.read(min(byte_count - len(data), _CHUNK_BYTES)):
        data += chunk
    if len(data) < byte_count:
        raise ValueError(
            f"it is truncated: its {description} needs {byte_count:,} bytes and has {len(data):,}"
        )
    return data
