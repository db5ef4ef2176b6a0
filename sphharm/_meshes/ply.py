"""A reader for the polygons of text and binary PLY files."""

import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from orthoharm.sphharm._meshes.truncation import check_last_face

_C_TYPE_NAMES = "char", "uchar", "short", "ushort", "int", "uint", "float", "double"
_SIZED_TYPE_NAMES = "int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64"
_DTYPES = dict(
    zip(_C_TYPE_NAMES + _SIZED_TYPE_NAMES, map(np.dtype, _SIZED_TYPE_NAMES * 2), strict=True)
)
_HEADER_PATTERN = (
    rb"(?s)\W*ply.*?[\r\n][ \t]*format[ \t]+(ascii|binary_little|binary_big)"
    rb"(.*?[\r\n])[ \t]*end_header[ \t]*(?:\r\n|\s)"
)
_REQUIRED_PROPERTIES = {  # for each element: property name -> whether it is a list
    "vertex": dict.fromkeys("xyz", False),
    "face": {"vertex_indices": True},
    "tristrips": {"vertex_indices": True},
}
_STRIP_RESTART = -1
_MAX_ROWS_PER_READ = 4096
_MAX_HEADER_BYTES = 2**16
_MAX_QUOTED_CHARACTERS = 80


class _Element(NamedTuple):
    """An element that the header declares."""

    name: str
    row_count: int
    properties: dict[str, list[np.dtype]]
    """A scalar property has one dtype. A list has two: of its length and of its entries."""


def read_ply(path: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the vertices (n, 3), and an array of faces (m, k) for each corner count k."""
    content = path.read_bytes()
    if not (header := re.match(_HEADER_PATTERN, content[:_MAX_HEADER_BYTES])):
        raise ValueError("it does not start with a complete PLY header")
    body = content[header.end() :]
    is_big_endian = header[1] == b"binary_big"
    byte_order: Literal["<", ">"] = ">" if is_big_endian else "<"
    dtypes = {name: dtype.newbyteorder(byte_order) for name, dtype in _DTYPES.items()}
    if header[1] == b"ascii":  # convert to a binary body in which every value is float64
        body = np.array(body.split(), float).tobytes()
        dtypes = dict.fromkeys(dtypes, np.dtype(float))

    vertices = [np.empty((0, 3))]
    faces = defaultdict(list)  # by corner count
    offset = 0
    last_face = np.empty(0)  # the face that ends at the last value read, if there is one
    for element, remaining_rows, properties in _parse_elements(header[2].decode("latin-1"), dtypes):
        while remaining_rows:
            rows = _read_uniform_rows(
                body, offset, properties, min(remaining_rows, _MAX_ROWS_PER_READ)
            )
            remaining_rows -= len(rows)
            offset += rows.nbytes
            last_face = np.empty(0)
            if element == "vertex":
                vertices.append(np.column_stack([rows[axis] for axis in "xyz"]))
            elif element in ("face", "tristrips"):
                indices = rows["vertex_indices"]
                polygons = indices if element == "face" else _split_strips(indices)
                faces[polygons.shape[1]].append(polygons)
                are_indices_last = list(properties)[-1] == "vertex_indices"
                if are_indices_last and polygons.size and indices[-1, -1] != _STRIP_RESTART:
                    last_face = polygons[-1]
    if body[offset:].strip():
        raise ValueError("it has more data than its header declares")
    points = np.vstack(vertices)
    groups = [np.vstack(chunks) for chunks in faces.values()]
    if header[1] == b"ascii" and not content[-1:].isspace():
        check_last_face(last_face, groups, len(points))
    return points, groups


def _split_strips(strips: np.ndarray) -> np.ndarray:
    """Return the triangles (m, 3) of `strips` (n, k). An index of -1 restarts a strip.

    Their winding alternates, which does not affect ray casting.
    """
    triangles = np.stack([strips[:, :-2], strips[:, 1:-1], strips[:, 2:]], axis=-1).reshape(-1, 3)
    return np.asarray(triangles[(triangles != _STRIP_RESTART).all(axis=1)])


def _parse_elements(header: str, dtypes: dict[str, np.dtype]) -> list[_Element]:
    """Parse and validate the elements that `header` declares."""
    elements: list[_Element] = []
    for line in re.findall(r"[\r\n]\s*((?:element|property)\b[^\r\n]*)", header):
        match line.replace("vertex_index", "vertex_indices").split():
            case ["element", name, count] if count.isdecimal():
                elements.append(_Element(name, int(count), {}))
            case ["property", *_, name] if elements and name in elements[-1].properties:
                raise ValueError(f"its element {elements[-1].name} has two properties named {name}")
            case ["property", type_name, name] if elements and type_name in dtypes:
                elements[-1].properties[name] = [dtypes[type_name]]
            case ["property", "list", length_type, entry_type, name] if elements and {
                length_type,
                entry_type,
            } <= set(dtypes):
                elements[-1].properties[name] = [dtypes[length_type], dtypes[entry_type]]
            case _:
                raise ValueError(
                    f"{line[:_MAX_QUOTED_CHARACTERS]!r} is not a valid line of a header"
                )
    _check_required_properties(elements)
    return elements


def _check_required_properties(elements: list[_Element]) -> None:
    for name, required in _REQUIRED_PROPERTIES.items():
        declared = [element for element in elements if element.name == name and element.row_count]
        if len(declared) > 1:
            raise ValueError(f"it has {len(declared)} elements named {name}")
        for element, (key, is_list) in itertools.product(declared, required.items()):
            if len(element.properties.get(key, ())) != 1 + is_list:
                kind = "list" if is_list else "scalar"
                raise ValueError(f"its element {name} has no {kind} {key}")


def _read_uniform_rows(
    body: bytes, offset: int, properties: dict[str, list[np.dtype]], max_count: int
) -> np.ndarray:
    """Read the row at `offset`, and the consecutive rows whose lists have the same lengths."""
    fields: list[tuple[str, np.dtype, tuple[int, ...]]] = []
    list_lengths = {}
    row_end = offset
    for name, dtypes in properties.items():
        length = 1
        if len(dtypes) == 2:  # a list, which is preceded by its length
            length_dtype = dtypes[0]
            length_bytes = _read_bytes(body, row_end, length_dtype.itemsize)
            length = np.frombuffer(length_bytes, length_dtype).item()
            if not 0 <= length <= len(body) or length % 1:
                raise ValueError(f"a list of {name} has the length {length}")
            list_lengths[f"{name} length"] = length
            fields.append((f"{name} length", length_dtype, ()))
            row_end += length_dtype.itemsize
        fields.append((name, dtypes[-1], (int(length),)))
        row_end += int(length) * dtypes[-1].itemsize
    first_row = _read_bytes(body, offset, row_end - offset)
    count = min(max_count, (len(body) - offset) // len(first_row))
    rows = np.frombuffer(body, fields, count, offset)
    for name, length in list_lengths.items():
        # The first row always matches, so an argmax of 0 means that all rows match.
        rows = rows[: np.argmax(rows[name] != length) or None]
    return rows


def _read_bytes(body: bytes, start: int, size: int) -> bytes:
    if not 0 < size <= len(body) - start:
        raise ValueError("it has less data than its header declares")
    return body[start : start + size]
