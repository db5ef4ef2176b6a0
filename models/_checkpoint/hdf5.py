"""The checkpoint file: JSON and arrays in HDF5, each with a checksum.

Arrays use the low-level API of h5py, since constructing a `Dataset` takes longer than writing or
reading a small array. h5py is slow to import, so each function imports it on first use.
"""

import functools
import io
import json
import math
import os
import zlib
from typing import Any

import numpy as np

from orthoharm.backend import PathLike
from orthoharm.backend.files import write_atomically
from orthoharm.backend.validation import check_memory

_FORMAT_NAME = b"orthoharm checkpoint"
_FORMAT_VERSION = 1
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def _compute_checksum(array: np.ndarray) -> int:
    """Return the CRC-32 of the little-endian bytes of `array` in C order."""
    return zlib.crc32(array.astype(array.dtype.newbyteorder("<"), order="C", copy=False).data)


@functools.lru_cache(32)
def _get_hdf5_type(dtype_string: str) -> Any:
    """Return the HDF5 type that h5py uses for the dtype whose ``str`` is `dtype_string`."""
    from h5py import h5t

    return h5t.py_create(np.dtype(dtype_string), logical=True)


def _write_arrays(file_id: Any, arrays: dict[str, np.ndarray]) -> None:
    from h5py import h5a, h5d, h5p, h5s, h5t

    link_properties = h5p.create(h5p.LINK_CREATE)
    link_properties.set_create_intermediate_group(True)
    link_properties.set_char_encoding(h5t.CSET_UTF8)
    dataset_properties = h5p.create(h5p.DATASET_CREATE)
    dataset_properties.set_obj_track_times(False)
    get_dataspace = functools.cache(h5s.create_simple)
    for name, array in arrays.items():
        values = np.asarray(array, order="C")
        hdf5_type = _get_hdf5_type(array.dtype.str)
        dataspace = get_dataspace(array.shape)
        dataset = h5d.create(
            file_id, name.encode(), hdf5_type, dataspace, dataset_properties, link_properties
        )
        dataset.write(h5s.ALL, h5s.ALL, values, hdf5_type)
        attribute = h5a.create(dataset, b"crc32", h5t.STD_I64LE, get_dataspace(()))
        attribute.write(np.array(_compute_checksum(values), np.int64), h5t.NATIVE_INT64)


def _read_arrays(file_id: Any) -> dict[str, np.ndarray]:
    from h5py import h5a, h5d, h5o, h5s, h5t

    dataset_paths: list[bytes] = []

    def collect_dataset_path(path: bytes, info: Any) -> None:
        if info.type == h5o.TYPE_DATASET:
            dataset_paths.append(path)

    h5o.visit(file_id, collect_dataset_path, info=True)
    arrays = {}
    stored_checksum = np.empty((), np.int64)
    for path in dataset_paths:
        name = path.decode()
        dataset = h5d.open(file_id, path)
        properties = dataset.get_create_plist()
        if properties.get_external_count() or properties.get_layout() == h5d.VIRTUAL:
            raise ValueError(f"{name} is stored in another file")
        shape = dataset.shape
        dtype = dataset.dtype
        if dtype.kind not in "biufcS":
            raise ValueError(f"{name} has dtype {dtype}, which is neither numeric nor a string")
        check_memory(math.prod(shape) * dtype.itemsize, name)
        array = arrays[name] = np.empty(shape, dtype)
        dataset.read(h5s.ALL, h5s.ALL, array, _get_hdf5_type(dtype.str))
        h5a.open(dataset, b"crc32").read(stored_checksum, h5t.NATIVE_INT64)
        if _compute_checksum(array) != stored_checksum:
            raise ValueError(f"{name} fails its checksum")
    return arrays


def write_file(path: PathLike, contents: Any, arrays: dict[str, np.ndarray]) -> None:
    """Write the JSON value `contents` and `arrays` to `path` atomically."""
    import h5py

    json_text = np.array(json.dumps(contents).encode())
    # The file is assembled in memory, so that HDF5 never has to handle a full disk.
    file_image = io.BytesIO()
    # From the format of HDF5 1.10 on, metadata and fixed-size string attributes have checksums.
    with h5py.File(file_image, "w", libver=("v110", "v110")) as file:
        file.attrs.update(format=np.bytes_(_FORMAT_NAME), version=_FORMAT_VERSION)
        _write_arrays(file.id, {"contents": json_text, **arrays})
    write_atomically(path, file_image.getbuffer())


def read_file(path: PathLike) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the JSON contents and the arrays in `path`. An invalid file raises ValueError."""
    import h5py

    name = os.fspath(path)
    # Python opens the file, since HDF5 would take a lock, which many cluster file systems refuse.
    with open(path, "rb") as stream:
        if not _HDF5_SIGNATURE.startswith(stream.read(len(_HDF5_SIGNATURE))):
            raise ValueError(f"{name} is not an Orthoharm checkpoint: it is not an HDF5 file")
        try:
            with h5py.File(stream, "r") as file:
                format_name = file.attrs.get("format")
                version = file.attrs.get("version")
                is_checkpoint = isinstance(format_name, bytes) and format_name == _FORMAT_NAME
                if is_checkpoint and version == _FORMAT_VERSION:
                    arrays = _read_arrays(file.id)
                    return json.loads(arrays.pop("contents").item()), arrays
        except (OSError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{name} is truncated or damaged: {error}") from error
    if not is_checkpoint:
        raise ValueError(f"{name} is not an Orthoharm checkpoint, but some other HDF5 file")
    raise ValueError(
        f"{name} has checkpoint format {version}, and this version of Orthoharm reads only up to "
        f"format {_FORMAT_VERSION}; upgrade Orthoharm"
    )
