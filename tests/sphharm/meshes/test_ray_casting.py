import itertools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from orthoharm import sphharm
from orthoharm.sphharm import cast_rays
from orthoharm.sphharm._meshes import ray_casting
from orthoharm.tests.support import assert_close

trimesh = pytest.importorskip("trimesh")
pytest.importorskip("embreex")

S2 = sphharm.SphereTransform(7, "driscoll-healy")  # many of its rays lie in planes of symmetry
SEEDS = st.integers(0, 2**32)


def make_mesh(vertices, faces):
    return trimesh.Trimesh(vertices, faces, process=False)


def cast_by_brute_force(triangles, points):
    """Compute three channels by solving ``a + u (b - a) + v (c - a) = (1 - t) x`` for all rays."""
    channels = np.zeros((3, len(points)))
    channels[0] = np.inf
    for a, b, c in triangles:
        systems = np.stack(np.broadcast_arrays(b - a, c - a, points), axis=-1)
        u, v, t = np.linalg.solve(systems, (points - a)[..., None])[..., 0].T
        normal = np.cross(b - a, c - a) / np.linalg.norm(np.cross(b - a, c - a))
        values = np.array(
            [t, abs(points @ normal), np.linalg.norm(np.cross(normal, points), axis=1)]
        )
        channels = np.where(
            (u >= 0) & (v >= 0) & (u + v <= 1) & (t < channels[0]), values, channels
        )
    return np.where(np.isinf(channels), 1, channels)


@given(SEEDS)
def test_random_triangles_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    s2 = sphharm.SphereTransform(3, shape=(5, 9))
    mesh = make_mesh(rng.standard_normal((9, 3)), np.arange(9).reshape(3, 3))
    rotation = Rotation.random(rng=rng)
    shifts = rng.uniform(-0.7, 0.7, (2, 3))
    centred = rotation.apply(mesh.vertices - mesh.centroid)
    views = cast_rays(mesh, s2, rotation=rotation, shift=shifts)
    for shift, view in zip(shifts, views, strict=True):
        vertices = centred / np.linalg.norm(centred, axis=1).max() + shift
        vertices *= 0.99 / np.linalg.norm(vertices, axis=1).max()
        all_triangles = vertices[list(itertools.combinations(range(9), 3))]  # includes the hull
        expected = [
            cast_by_brute_force(t, s2.points.reshape(-1, 3))
            for t in (vertices[mesh.faces], all_triangles)
        ]
        is_mismatch = abs(view - np.reshape(expected, view.shape)).max(axis=0) > 1e-7
        assert is_mismatch.sum() <= 1  # a ray within 1e-5 of an edge may hit the adjacent face


@pytest.mark.parametrize("s2", [S2, sphharm.SphereTransform(2, shape=(7, 13))], ids=repr)
def test_box_matches_its_closed_form(s2):
    half_extents = 0.99 * np.array([2, 3, 6]) / 7
    axis = np.argmax(abs(s2.points) / half_extents, axis=-1)
    cosine = np.take_along_axis(abs(s2.points), axis[..., None], axis=-1)[..., 0]
    expected = np.array([1 - half_extents[axis] / cosine, cosine, np.sqrt(1 - cosine**2)] * 2)
    assert_close(cast_rays(trimesh.creation.box([2, 3, 6]), s2), expected, 1e-7)


def test_sphere_has_small_distances_and_radial_normals():
    distance, cosine, sine = (
        cast_rays(trimesh.creation.icosphere(4), S2).reshape(2, 3, -1).swapaxes(0, 1)
    )
    assert 0.01 - 1e-9 <= distance.min() <= distance.max() < 0.012
    assert cosine.min() > 0.998
    assert sine.max() < 0.05


def test_rays_hit_flat_meshes_at_the_center_or_miss():
    s2 = sphharm.SphereTransform(3)
    cosine = abs(s2.points[..., 2])
    plane = np.array([1 + 0 * cosine, cosine, np.sqrt(1 - cosine**2)])
    assert_close(
        cast_rays(make_mesh(np.eye(3, k=1)[:, [1, 2, 0]], [[0, 1, 2]]), s2),
        np.vstack([plane] * 2),
        1e-7,
    )
    ring = trimesh.creation.annulus(1, 2, height=1).apply_transform(np.diag([1, 1, 0, 1]))
    missed = np.zeros_like(plane) + np.reshape([1, 0, 0], (3, 1, 1))
    assert_close(cast_rays(ring, s2), np.vstack([missed, plane]), 1e-7)


def make_two_boxes():
    box = trimesh.creation.box
    return box().apply_translation([1, 0, 0.5]) + box().apply_translation([-1, 0, -0.5])


@given(
    st.sampled_from(
        [make_two_boxes(), trimesh.creation.icosphere(1), trimesh.creation.cone(1, 2, 8)]
    ),
    st.floats(-200, 200),
    SEEDS,
)
def test_result_is_independent_of_units_and_position(mesh, exponent, seed):
    position = np.random.default_rng(seed).uniform(-1e4, 1e4, 3)
    moved = make_mesh((mesh.vertices + position) * 10**exponent, mesh.faces)
    assert_close(cast_rays(moved, S2), cast_rays(mesh, S2), 1e-7)


def test_result_depends_only_on_the_surface_and_the_mesh_is_unmodified(rng):
    clean = make_two_boxes()
    corners = np.array([rng.permutation(t) for t in clean.triangles[np.r_[:24, :7]]])
    line = np.outer([0, 1, 50], [0.1, 0.2, 0.7])
    unused = [[np.nan, 0, 0], [1e300, 0, 0]]
    faces = np.r_[np.arange(32 * 3).reshape(-1, 3), [[0, 0, 1]]]
    degenerate = make_mesh(np.vstack([*corners, line, unused]), rng.permutation(faces))
    before = degenerate.vertices.tobytes(), degenerate.faces.tobytes()
    assert_close(cast_rays(degenerate, S2), cast_rays(clean, S2), 1e-7)
    assert (degenerate.vertices.tobytes(), degenerate.faces.tobytes()) == before


def test_scene_matches_the_union_of_its_transformed_parts(tmp_path):
    scene = trimesh.Scene()
    box = trimesh.creation.box()
    for translation in ([1, 0, 0.5], [-1, 0, -0.5]):
        scene.add_geometry(box, transform=trimesh.transformations.translation_matrix(translation))
    scene.export(tmp_path / "scene.glb")
    for source in (scene, tmp_path / "scene.glb"):
        assert_close(cast_rays(source, S2), cast_rays(make_two_boxes(), S2), 1e-7)


def test_no_ray_passes_through_an_edge_or_a_vertex(monkeypatch):
    """The vertices of this globe lie on rays, and half of the other rays cross its meridians."""
    monkeypatch.setattr(ray_casting, "_RAY_ORIGIN_OFFSET", np.zeros(3))
    s2 = sphharm.SphereTransform(1, "driscoll-healy", (64, 64))
    globe = trimesh.convex.convex_hull(np.vstack([[0, 0, 1], [0, 0, -1], *s2.points[2::2]]))
    assert cast_rays(globe, s2)[[0, 3]].max() < 0.02


def test_coefficients_are_rotation_equivariant(rng):
    s2 = sphharm.SphereTransform(4, shape=(100, 200))
    rotation = Rotation.random(rng=rng)
    mesh = trimesh.creation.cone(1, 2, 5).apply_scale([1, 2, 1])
    rotated = s2.analyze(cast_rays(make_mesh(rotation.apply(mesh.vertices + 0), mesh.faces), s2))
    assert_close(rotated, sphharm.rotate(s2.analyze(cast_rays(mesh, s2)), rotation), 2e-3)


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        (trimesh.Trimesh(), {}, "the mesh: it has no faces"),
        (make_mesh(np.zeros((3, 3)), [[0, 1, 2]]), {}, "any area"),
        (make_mesh(np.diag([1, 1, np.nan]), [[0, 1, 2]]), {}, "nan.*finite"),
        (make_mesh(np.eye(3), [[0, 1, -1]]), {}, "not among its 3"),
        (make_two_boxes(), {"rotation": Rotation.random(2, rng=0)}, "one rotation"),
        (make_two_boxes(), {"shift": [0, 0]}, r"\(\.\.\., 3\)"),
        (make_two_boxes(), {"shift": [0, 0, np.nan]}, "radius"),
    ],
)
def test_invalid_values_raise(mesh, options, message):
    with pytest.raises(ValueError, match=message):
        cast_rays(mesh, S2, **options)


def test_invalid_types_raise():
    with pytest.raises(TypeError, match="PointCloud"):
        cast_rays(trimesh.PointCloud(np.eye(3)), S2)
    with pytest.raises(TypeError, match="SphereTransform; got int"):
        cast_rays(make_two_boxes(), 14)


def test_missing_embree_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex.rtcore_scene", None)
    with pytest.raises(ImportError, match=r"pip install .*\[mesh\]"):
        cast_rays(make_two_boxes(), S2)


def test_scattered_points_match_the_grid():
    grid = sphharm.SphereTransform(5)
    box = trimesh.creation.box([1, 2, 3])
    scattered = sphharm.ScatteredTransform(1, grid.points[::-1, 3])
    np.testing.assert_allclose(
        sphharm.cast_rays(box, scattered), sphharm.cast_rays(box, grid)[:, ::-1, 3], atol=1e-12
    )
