import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from orthoharm.sphharm._meshes.triangulation import triangulate_polygons

COMB = [0, 5, 5 + 3j, 4 + 3j, 4 + 1j, 3 + 1j, 3 + 3j, 2 + 3j, 2 + 1j, 1 + 1j, 1 + 3j, 3j, 2j]
FRAME = [0, 3, 3 + 3j, 3j, 0, 1 + 1j, 1 + 2j, 2 + 2j, 2 + 1j, 1 + 1j]  # a hole with a bridge


def assert_tiled(outline, seed):
    """Triangles with the polygon's boundary tile it if their unsigned areas sum to its area."""
    z = np.array(outline, complex)
    rng = np.random.default_rng(seed)
    vertices = Rotation.random(rng=rng).apply(np.c_[z.real, z.imag, 0 * z.real])
    starts = np.array([np.roll(np.arange(len(z)), k) for k in range(len(z))])
    polygons = np.vstack([starts, starts[:, ::-1]])
    a, b, c = z[triangulate_polygons(vertices * 10 ** rng.uniform(-30, 30), polygons).T]
    areas = abs(((b - a).conj() * (c - a)).imag).reshape(len(polygons), len(z) - 2).sum(axis=1)
    np.testing.assert_allclose(areas, (z.conj() * np.roll(z, -1)).imag.sum(), rtol=1e-9)


@given(st.lists(st.floats(0.1, 1), min_size=3, max_size=9), st.integers(0, 99))
def test_star_polygons_are_tiled(radii, seed):
    assert_tiled(radii * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii)), seed)


@pytest.mark.parametrize("outline", [COMB, FRAME, [0, 2 - 1j, 1, 2 + 1j]])
@pytest.mark.parametrize("seed", range(3))
def test_concave_polygons_are_tiled(outline, seed):
    assert_tiled(outline, seed)


def test_self_intersecting_polygon_is_triangulated(rng):
    triangles = triangulate_polygons(rng.standard_normal((30, 3)), np.arange(30)[None])
    assert triangles.shape == (28, 3)
    assert set(triangles.flat) == set(range(30))
