"""Readers for the geometry in mesh files.

trimesh is used only for GLB. It triangulates polygons as fans, which is wrong for concave ones,
and it accepts truncated OFF and STL files.
"""

import re
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from orthoharm.backend.validation import check_choice, import_extra
from orthoharm.sphharm._meshes.ply import read_ply
from orthoharm.sphharm._meshes.truncation import check_last_face, check_obj_end

Polygons: TypeAlias = tuple[np.ndarray, list[np.ndarray]]
"""The vertices (n, 3), and the faces (m, k) for each corner count k, as indices from 0."""

_MAX_QUOTED_CHARACTERS = 80
_STL_HEADER_BYTES = 84  # 80 of free text, and the number of facets
_STL_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def import_mesh_extra(module: str) -> Any:
    """Import `module` of the extra ``mesh``, which is empty where embreex has no wheel."""
    try:
        return import_extra(module, "mesh")
    except ImportError as error:
        raise ImportError(f"{error}, on x86-64 or macOS: embreex has no other wheels") from error


def _read_without_comments(path: Path) -> str:
    return re.sub("#.*", " ", path.read_text("utf-8-sig", "replace"))


def _parse_columns(
    lines: list[str], start: int, count: int, dtype: type, description: str
) -> np.ndarray:
    """Parse `count` numbers from word `start` of each line, ignoring later ones such as colours."""
    if not lines:
        return np.empty((0, count), dtype)
    try:
        return np.loadtxt(lines, dtype, usecols=range(start, start + count), ndmin=2)
    except ValueError:
        if len(lines) == 1:
            excerpt = lines[0].strip()[:_MAX_QUOTED_CHARACTERS]
            raise ValueError(f"{excerpt!r} is not a valid {description}") from None
    halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]  # bisect to find the invalid line
    return np.vstack([_parse_columns(half, start, count, dtype, description) for half in halves])


def _parse_faces(lines: list[str], corner_counts: np.ndarray) -> list[np.ndarray]:
    """Parse the faces in `lines`, grouped by corner count."""
    return [
        _parse_columns(list(compress(lines, (corner_counts == k).tolist())), 1, k, int, "face")
        for k in np.unique(corner_counts)
    ]


def _read_off(path: Path) -> Polygons:
    text = _read_without_comments(path)
    # Some of ModelNet's files have no newline between OFF and the counts.
    if not (header := re.match(r"\s*(?:ST)?C?N?OFF\s*(\d+)[ \t]+(\d+).*", text)):
        raise ValueError("it does not start with OFF and the counts of vertices and faces")
    vertex_count, face_count = map(int, header.groups())
    lines = list(filter(str.strip, text[header.end() :].split("\n")))
    if len(lines) != vertex_count + face_count:
        raise ValueError(
            f"it declares {vertex_count:,} vertices and {face_count:,} faces, "
            f"but has {len(lines):,} lines"
        )
    corner_counts = _parse_columns(lines[vertex_count:], 0, 1, int, "face")[:, 0]
    if len(corner_counts) and not 0 < corner_counts.min() <= corner_counts.max() < len(text):
        raise ValueError(
            f"its faces declare from {corner_counts.min():,} to {corner_counts.max():,} corners"
        )
    vertices = _parse_columns(lines[:vertex_count], 0, 3, float, "vertex")
    groups = _parse_faces(lines[vertex_count:], corner_counts)
    if face_count and not text[-1].isspace():  # the last line has no newline
        words = lines[-1].split()
        if len(words) == 1 + corner_counts[-1]:
            check_last_face(np.array(words[1:], int), groups, vertex_count)
    return vertices, groups


def _read_obj(path: Path) -> Polygons:
    text = _read_without_comments(path)
    ends_in_index = text[-1:].isdecimal() and text.rsplit(maxsplit=1)[-1].isdecimal()
    text = re.sub(r"/\S*", "", text.replace("\\\n", " "))  # drop texture and normal indices
    lines = re.findall(r"\n[ \t]*([vf]\b.*)", "\n" + text)
    is_face = np.array(lines, "U1") == "f"
    face_lines = list(compress(lines, is_face.tolist()))
    corner_counts = np.fromiter(map(len, map(str.split, face_lines)), int) - 1
    # A negative index is relative to the number of vertices that precede its face.
    preceding_vertex_counts = np.cumsum(~is_face)[is_face, None]
    vertices = _parse_columns(list(compress(lines, (~is_face).tolist())), 1, 3, float, "vertex")
    groups = [
        np.where(
            group < 0, group + preceding_vertex_counts[corner_counts == group.shape[1]], group - 1
        )
        for group in _parse_faces(face_lines, corner_counts)
    ]
    if face_lines and (words := text.rpartition("\n")[2].split()):  # the last line has no newline
        check_obj_end(words, groups, len(vertices))
        if words[0] == "f" and ends_in_index:
            check_last_face(np.array(words[1:], int) - 1, groups, len(vertices), first_index=1)
    return vertices, groups


def _read_stl(path: Path) -> Polygons:
    content = path.read_bytes()
    facet_count = int.from_bytes(content[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    # The size identifies a binary file, whose header may also start with "solid".
    if len(content) == _STL_HEADER_BYTES + facet_count * _STL_FACET.itemsize:
        corners = np.frombuffer(content, _STL_FACET, offset=_STL_HEADER_BYTES)["corners"]
    else:
        corners = _parse_text_stl(path.read_text("utf-8-sig", "replace").lower())
    return corners.reshape(-1, 3), [np.arange(corners.size // 3).reshape(-1, 3)]


def _parse_text_stl(text: str) -> np.ndarray:
    """Return the corners (3 * facets, 3) of all solids in the lower-case `text`."""
    # The parts repeat in fours: the text before a solid, "solid", its facets and "endsolid".
    parts = re.split(r"\n[ \t]*(solid|endsolid).*", "\n" + text)
    delimiters = parts[1::2]
    outside = "".join(parts[::4]).strip("\0\x1a \t\n")
    if outside or delimiters != ["solid", "endsolid"] * (len(delimiters) // 2):
        raise ValueError(
            "it is truncated or not an STL file: it has neither the size that a binary header "
            "declares, nor text in which each solid has its endsolid"
        )
    facets = "".join(parts[2::4])
    lines = re.findall("vertex.*", facets)
    if len(lines) != 3 * facets.count("endfacet"):
        raise ValueError(f"it has {len(lines):,} vertices for {facets.count('endfacet'):,} facets")
    return _parse_columns(lines, 1, 3, float, "vertex")


def _read_with_trimesh(path: Path) -> Polygons:
    trimesh = import_mesh_extra("trimesh")
    with path.open("rb") as file, np.errstate(all="ignore"):
        try:
            scene = trimesh.load_scene(file, path.suffix[1:], process=False, skip_materials=True)
        except Exception as error:  # trimesh's parsers raise many exception types
            raise ValueError(f"trimesh cannot read it ({error!r})") from error
        if not scene.geometry:
            raise ValueError("it has no faces, or is truncated")
        return extract_polygons(scene)


def extract_polygons(mesh: Any) -> Polygons:
    """Return the triangles of a ``trimesh.Trimesh``, or of all transformed parts of a ``Scene``."""
    trimesh = import_mesh_extra("trimesh")
    mesh = mesh.to_mesh() if isinstance(mesh, trimesh.Scene) else mesh
    if not isinstance(mesh, trimesh.Trimesh):
        raise TypeError(f"mesh must be a path, a Trimesh or a Scene; got {type(mesh).__name__}")
    return mesh.vertices, [mesh.faces.reshape(-1, 3)]


_READERS: dict[str, Callable[[Path], Polygons]] = {
    ".glb": _read_with_trimesh,
    ".obj": _read_obj,
    ".off": _read_off,
    ".ply": read_ply,
    ".stl": _read_stl,
}
MESH_SUFFIXES = tuple(_READERS)


def read_polygons(path: Path) -> Polygons:
    """Read the polygons of a mesh file. Raise ValueError with the cause if it is invalid."""
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    check_choice(path.suffix.lower(), "its suffix", _READERS)
    return _READERS[path.suffix.lower()](path)
