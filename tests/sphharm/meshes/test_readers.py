import re
import struct
import sys

import numpy as np
import pytest

from orthoharm import sphharm
from orthoharm.tests.support import assert_close, get_data_directory

trimesh = pytest.importorskip("trimesh")
pytest.importorskip("embreex")

S2 = sphharm.SphereTransform(7)

# A pyramid whose base is concave, so that a fan about the first corner would be wrong.
VERTICES = "2 -1 0\n1 0 0\n2 1 0\n0 0 0\n0.5 0 1\n"
FACES = "4 0 1 2 3\n3 0 1 4\n3 1 2 4\n3 2 3 4\n3 3 0 4\n"
TRIANGLES = [[1, 2, 3], [3, 0, 1], [0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]]
PYRAMID = trimesh.Trimesh(np.array(VERTICES.split(), float).reshape(-1, 3), TRIANGLES)
OFF = f"OFF\n5 5 0\n{VERTICES}{FACES}"
OBJ = re.sub("(?m)^(?=.)", "v ", VERTICES) + "f 1 2 3 4\nf 1 2 5\nf 2 3 5\nf 3 4 5\nf 4 1 5\n"
PLY = (
    "ply\nformat ascii 1.0\nelement vertex 5\nproperty float x\nproperty float y\n"
    "property float z\nelement face 5\nproperty list uchar int vertex_indices\nend_header\n"
    f"{VERTICES}{FACES}"
)
STRIPS = PLY.replace("face 5", "tristrips 2").replace("uchar", "int").removesuffix(FACES)
STRIP_ROWS = "9 0 1 3 2 -1 0 1 4 2\n5 2 3 4 0 -1\n"
TEXT_STL = PYRAMID.export(file_type="stl_ascii")
VALID_FILES = {
    "plain.off": OFF,
    "joined.off": OFF.replace("OFF\n", "OFF"),
    "windows.OFF": "\ufeff" + OFF.replace("\n", "\r\n"),
    "coloured.off": "# à la main\nCOFF\n\n5 5\n"
    + (VERTICES + FACES).replace("\n", " 1 .5 0 # red\n"),
    "plain.obj": OBJ,
    "tabs.obj": "\ufeff" + OBJ.replace(" ", "\t").replace("\n", "\r  "),
    "textured.obj": "mtllib lost.mtl\nvt 0 0\nvn 0 0 1\n"
    + OBJ.replace(" 5\n", " \\\n5/1/1\nl 1 2\n"),
    "relative.obj": OBJ.replace("f 1 2 3 4\n", "").replace("v 0.5", "f -4 -3 -2 -1\nv 0.5"),
    "unused.obj": OBJ.replace("f 1 2 3 4", "v 9 9 9\nf 1 2 3 4").rstrip(),
    "plain.ply": PLY,
    "windows.ply": PLY.replace("\nel", "\ncomment é\nel").replace("\n", "\r\n").encode("cp1252"),
    "mixed.ply": PLY.partition(VERTICES)[0].replace("ascii", "binary_big_endian").encode()
    + struct.pack(">15f", *PYRAMID.vertices.flat)
    + struct.pack(">B4i" + "B3i" * 4, *map(int, FACES.split())),
    "binary.ply": PYRAMID.export(file_type="ply"),
    "binary.STL": PYRAMID.export(file_type="stl"),
    "text.stl": TEXT_STL,
    "solids.stl": TEXT_STL.replace("endfacet", "endfacet\nendsolid a\n\nsolid vertex 2", 1),
    "windows.stl": "\ufeff" + TEXT_STL.upper().replace("\n", "\r\n  "),
    "solid-binary.stl": b"solid" + PYRAMID.export(file_type="stl")[5:],
    "binary.glb": PYRAMID.export(file_type="glb"),
    "strips.ply": STRIPS + STRIP_ROWS,
    "binary-strips.ply": STRIPS.partition(VERTICES)[0]
    .replace("ascii", "binary_big_endian")
    .encode()
    + struct.pack(">15f16i", *PYRAMID.vertices.flat, *map(int, STRIP_ROWS.split())),
    "keywords.ply": PLY.replace("\nformat", "\ncomment format binary_big end_header\nformat"),
}
INVALID_FILES = {
    "empty.stl": ("", "empty"),
    "notes.txt": (OFF, "suffix must be one of"),
    "page.off": ("<html>", "does not start with OFF"),
    "truncated.off": (OFF[:-8], "5 vertices and 5 faces, but has 9 lines"),
    "huge-count.off": (OFF.replace("5 5", f"{10**15} 5"), "but has 10 lines"),
    "corners.off": (OFF.replace("4 0 1 2", f"{10**15} 0 1 2"), "corners"),
    "short.off": (OFF[:-3], "'3 3 0' is not a valid face"),
    "comma.off": (OFF.replace(".", ","), "'0,5 0 1' is not a valid vertex"),
    "points.off": (f"OFF\n5 0 0\n{VERTICES}", "no faces"),
    "zero.obj": (OBJ + "f 0 1 2", "not among its 5"),
    "flat.obj": (OBJ + "v 1 2", "'v 1 2' is not a valid vertex"),
    "nan.obj": (OBJ.replace("0.5", "nan"), "finite"),
    "truncated.ply": (PLY[:-8], "less data"),
    "long.ply": (PLY.replace("face 5", "face 4"), "more data"),
    "huge-count.ply": (PLY.replace("vertex 5", f"vertex {10**15}"), "less data"),
    "type.ply": (PLY.replace("float y", "real y"), "'property real y' is not a valid line"),
    "half.ply": (PLY.rstrip() + ".5\n", "not an integer"),
    "points.ply": (trimesh.PointCloud(np.eye(3)).export(file_type="ply"), "no faces"),
    "truncated-binary.ply": (VALID_FILES["binary.ply"][:-5], "less data"),
    "truncated.stl": (VALID_FILES["text.stl"][:-50], "truncated"),
    "truncated-solid.stl": (VALID_FILES["solids.stl"][:-50], "truncated"),
    "truncated-keyword.stl": (TEXT_STL + "\nsol", "truncated"),
    "corner.stl": (re.sub("vertex.*", "", TEXT_STL, count=3), "15 vertices for 6 facets"),
    "twice.ply": (PLY.replace("float z", "float x"), "two properties named x"),
    "no-z.ply": (PLY.replace("float z", "float w"), "no scalar z"),
    "truncated-face.obj": (OBJ[:-3], "truncated: its last face has 2 corners"),
    "truncated-faces.obj": (OBJ.partition("\nf 1 2 5")[0], "1 of its vertices are in no face"),
    "truncated-part.obj": (OBJ + "o second\nv 5 5 5", "1 of its vertices are in no face"),
    "page.glb": ("<html>" * 9, "trimesh cannot read"),
}


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", VALID_FILES)
def test_every_format_variant_gives_the_same_surface(name, tmp_path):
    path = write_file(tmp_path / name, VALID_FILES[name])
    assert_close(sphharm.cast_rays(str(path), S2), sphharm.cast_rays(PYRAMID, S2), 1e-7)


@pytest.mark.parametrize("name", INVALID_FILES)
def test_errors_name_the_file_and_the_cause(name, tmp_path):
    content, cause = INVALID_FILES[name]
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        sphharm.cast_rays(write_file(tmp_path / name, content), S2)


@pytest.mark.parametrize(
    "name",
    ["plain.off", "plain.ply", "binary.ply", "binary.STL", "text.stl", "strips.ply", "binary.glb"],
)
def test_truncated_files_raise(name, tmp_path):
    content = VALID_FILES[name]
    for length in range(0, len(content) - 2, 1 + len(content) // 250):
        with pytest.raises(ValueError, match=name):
            sphharm.cast_rays(write_file(tmp_path / name, content[:length]), S2)


@pytest.mark.parametrize("suffix", ["off", "obj", "ply"])
def test_truncated_last_index_is_distinguished_from_a_missing_newline(suffix, tmp_path):
    sphere = trimesh.creation.icosphere(2)
    options = {"encoding": "ascii"} if suffix == "ply" else {}
    for faces in (sphere.faces, sphere.faces[::-1, ::-1]):  # the last index is high, and then low
        trimesh.Trimesh(sphere.vertices, faces).export(path := tmp_path / f"a.{suffix}", **options)
        content = path.read_bytes().rstrip()
        expected = sphharm.cast_rays(write_file(path, content + b"\n"), S2)
        assert_close(sphharm.cast_rays(write_file(path, content), S2), expected, 0)
        with pytest.raises(ValueError, match=rf"a\.{suffix}: "):
            sphharm.cast_rays(write_file(path, content[:-1]), S2)


def test_missing_embree_error_names_the_platforms(monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex.rtcore_scene", None)
    with pytest.raises(ImportError, match=r'"\.\[mesh\]", on x86-64 or macOS'):
        sphharm.cast_rays(PYRAMID, S2)


def test_irregular_public_files():
    paths = sorted(get_data_directory("meshes/awkward").rglob("*.*"))
    with pytest.warns(UserWarning, match="left out 5 of 29"):
        result = sphharm.project_meshes(paths, S2, cache=False)
    invalid_paths = {
        path for path in paths if path.parent.name == "invalid" or "cloud" in path.name
    }
    assert set(result.failures) == invalid_paths
    assert np.isfinite(result.coefficients).all()
    coefficients = {
        path.name: row for path, row in zip(result.paths, result.coefficients, strict=True)
    }
    for first, *equivalents in (
        ["monitor_0284.off", "monitor_0284_joined_header.off"],
        ["Spider_ascii.stl", "Spider_binary.stl"],
        ["comments.off", "whitespace.off"],
        ["Cube.off", "cube.ply", "cube_binary.ply", "negative_indices.obj"],
    ):
        assert_close(
            [coefficients[name] for name in equivalents],
            [coefficients[first]] * len(equivalents),
            1e-4,
        )
    assert (
        abs(coefficients["concave_polygon.obj"][1:3]).max() == 0
    )  # every ray goes through the ring
