import numpy as np
import pytest
import scipy.ndimage
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, sphharm
from orthoharm.sphharm import project_images
from orthoharm.tests.support import PRECISIONS, assert_close, get_tolerance, trace_memory


@pytest.fixture
def images(rng):
    return scipy.ndimage.gaussian_filter(
        np.pad(rng.random((3, 10, 14)), ((0, 0), (3, 3), (3, 3))), (0, 1, 1)
    )


@pytest.mark.parametrize(
    ("projection", "profile"), [("equidistant", np.positive), ("stereographic", np.tan)]
)
@pytest.mark.narrow_vectors
def test_projection_is_the_integral_of_the_interpolated_image(images, projection, profile):
    s2 = sphharm.SphereTransform(4, shape=(200, 400))
    radius = 10 * profile(s2.theta[:, None] / 2) / profile(1.5 / 2)
    pixel_coordinates = 7.5 - radius * np.sin(s2.phi), 9.5 + radius * np.cos(s2.phi)
    samples = scipy.ndimage.map_coordinates(
        images[0], pixel_coordinates, order=1, mode="grid-constant"
    )
    assert_close(
        project_images(images[0], 4, projection=projection, extent=1.5), s2.analyze(samples), 2e-3
    )


def test_rotating_before_sampling_agrees_with_rotating_coefficients(images):
    rotations = Rotation.random(3, rng=0)
    expected = sphharm.rotate(project_images(images, 6), rotations)
    assert_close(project_images(images, 6, rotation=rotations), expected, 5e-3)


def test_rotation_by_90_degrees_about_the_pole_matches_rot90(images):
    rotated = project_images(images, 3, rotation=Rotation.from_euler("z", 90, degrees=True))
    assert_close(rotated, project_images(np.rot90(images, axes=(1, 2)), 3), 2e-3)


def test_cached_matrix_matches_sampling(rng):
    images = rng.integers(256, size=(2, 20, 5, 5), dtype=np.uint8)
    sampled = project_images(
        images[1, 7].astype(np.float32) / 255, 2, rotation=np.eye(3), basis="complex"
    )
    assert_close(project_images(images, 2, basis="complex")[1, 7], sampled, 1e-6)
    assert project_images(images[:0], 2).shape == (0, 20, 9)


def test_small_image_at_a_high_degree_uses_little_memory(rng):
    project_images(rng.random((8, 8)), 1)
    with trace_memory() as trace:
        project_images(rng.random((8, 8)), 50)
    assert trace.peak < 8 * 51**4 / 2  # half of an identity over the coefficients


def test_derivatives(rng):
    rotations = Rotation.random(2, rng=0)
    autodiff.check_gradients(
        lambda x: project_images(x, 2, rotation=rotations), rng.random((2, 4, 3)), order=2
    )


@PRECISIONS
@pytest.mark.parametrize("rotation", [None, Rotation.random(30, rng=0)])
def test_every_device(dtype, rotation, device, rng):
    images = rng.random((30, 6, 6)).astype(dtype)
    expected = project_images(images, 2, rotation=rotation)
    assert expected.dtype == dtype
    device.assert_close(
        project_images(device(images), 2, rotation=rotation), expected, get_tolerance(dtype)
    )


def test_invalid_input_raises(images):
    with pytest.raises(ValueError, match="height, width"):
        project_images(np.ones(784), 2)
    with pytest.raises(ValueError, match="one per image"):
        project_images(images, 2, rotation=Rotation.random(2, rng=0))
    with pytest.raises(ValueError, match="extent"):
        project_images(images, 2, extent=90)
