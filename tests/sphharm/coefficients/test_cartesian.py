import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, layers, sphharm
from orthoharm.tests.support import draw_normal


def test_rotation_matrix_matches_scipy(device, rng):
    q = draw_normal(rng, 5, 4)
    device.assert_close(sphharm.rotation_matrix(device(q)), Rotation.from_quat(q).as_matrix())
    autodiff.check_gradients(sphharm.rotation_matrix, device(q[0]), order=2)
    autodiff.check_gradients(sphharm.rotation_matrix, device(q))
    with pytest.raises(ValueError, match="length zero"):
        sphharm.rotation_matrix(np.zeros(4))


def test_vectors_rotate_as_degree_one_fragments(device, rng):
    vectors = draw_normal(rng, 5, 3)
    rotation = Rotation.random(rng=rng)
    rotated = sphharm.from_vectors(device(vectors)) @ device(sphharm.wigner_D(1, rotation).T)
    device.assert_close(sphharm.to_vectors(rotated), rotation.apply(vectors))
    for function in (sphharm.from_vectors, sphharm.to_vectors):
        autodiff.check_gradients(function, vectors[::2, ::-1])
        assert function(np.ones((0, 3))).shape == (0, 3)


def test_symmetry_assertions_accept_functions_of_points(rng):
    clouds = draw_normal(rng, 4, 9, 3)
    layers.assert_equivariant(lambda x: sphharm.harmonics(2, x).sum(axis=1), clouds, points=True)
    layers.assert_invariant(lambda x: np.linalg.det(x[:, :3]), clouds, points=True)
    with pytest.raises(AssertionError, match="not equivariant"):
        layers.assert_equivariant(lambda x: sphharm.harmonics(2, x**3), clouds, points=True)
