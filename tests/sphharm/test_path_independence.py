"""The kernel that a size or a batch selects does not change a result, even on extreme values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, sphharm
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance

UNSEEN = -1.6375e30
NETCDF_FILL_VALUE = 9.97e36
ROTATION = Rotation.from_euler("ZYZ", [0.3, 1.0, -0.5])


def analyze_so3(samples):
    return sphharm.SO3Transform(2).analyze(samples)[2]


# By name: a linear function, the shape of one input, and batch sizes around its thresholds.
OPERATIONS = {
    "matrix": (sphharm.SphereTransform(7).analyze, (8, 16), (4, 5)),
    "small": (sphharm.SphereTransform(20).analyze, (21, 42), (2, 3)),
    "large": (sphharm.SphereTransform(64).analyze, (65, 130), (5, 6)),
    "few rings": (sphharm.SphereTransform(20, "equiangular").analyze, (22, 42), (2, 3)),
    "synthesis": (sphharm.SphereTransform(20).synthesize, (441,), (2, 3)),
    "healpix": (sphharm.HealpixTransform(6, 4).synthesize, (49,), (3, 4)),
    "scattered": (sphharm.ScatteredTransform(3, np.eye(3)).synthesize, (16,), (2, 3)),
    "so3": (analyze_so3, (3, 6, 6), (2, 3)),
    "rotation": (lambda x: sphharm.rotate(x, ROTATION), (9,), (110, 111)),
}


@PRECISIONS
@pytest.mark.parametrize("value", [np.nan, 1e20])
@pytest.mark.parametrize(("function", "shape", "batch_sizes"), OPERATIONS.values(), ids=OPERATIONS)
def test_each_input_of_a_batch_gives_its_own_result(
    function, shape, batch_sizes, value, dtype, rng
):
    inputs = draw_normal(rng, max(batch_sizes), *shape, dtype=dtype)
    inputs[1].flat[1] = value
    expected = [function(x) for x in inputs[:2]]
    for batch_size in batch_sizes:
        for actual, unbatched in zip(function(inputs[:batch_size]), expected, strict=False):
            scale = abs(np.nan_to_num(unbatched)).max()
            assert_allclose(actual, unbatched, rtol=0, atol=get_tolerance(dtype) * scale)


@pytest.mark.parametrize("batch_size", [2, 3])
def test_float32_fill_values_do_not_overflow_in_a_batch(batch_size):
    s2 = sphharm.SphereTransform(20)
    actual = s2.analyze(np.full((batch_size, *s2.shape), NETCDF_FILL_VALUE, np.float32))
    expected = np.tile(np.eye(1, 441, dtype=np.float32), (batch_size, 1))
    assert_close(actual / np.float32(NETCDF_FILL_VALUE * np.sqrt(4 * np.pi)), expected, 1e-5)


def test_a_gap_in_one_map_does_not_change_the_quadrature_of_the_others(device, rng):
    # With this few rings, the quadrature of aliased samples differs from their least-squares fit.
    s2 = sphharm.SphereTransform(4, "equiangular")
    samples = draw_normal(rng, 3, *s2.shape)
    samples[1, 0, 0] = UNSEEN
    samples[2, 3, 3] = np.nan
    actual = autodiff.to_host(s2.analyze(device(samples)))
    assert_allclose(actual, [s2.analyze(one_map) for one_map in samples], atol=1e-11)
    autodiff.check_gradients(lambda x: s2.analyze(x + samples[:2]), draw_normal(rng, 2, *s2.shape))


@PRECISIONS
@pytest.mark.parametrize("lmax", [1, 16, 17, 127, 128])
def test_harmonics_of_extreme_vectors(lmax, dtype):
    limits = np.finfo(dtype)
    vectors = np.array(
        [[limits.max] * 3, [limits.smallest_subnormal] * 3, [0, 0, -1], [0, 0, 0], [0, np.inf, 0]],
        dtype,
    )
    directions = np.array([[3**-0.5] * 3, [3**-0.5] * 3, [0, 0, -1], [0, 0, 0], [np.nan] * 3])
    expected = np.sqrt(3 / (4 * np.pi)) * directions[:, [1, 2, 0]]
    assert_allclose(sphharm.harmonics(lmax, vectors)[:, 1:4], expected, atol=get_tolerance(dtype))


@pytest.mark.parametrize("lmax", [63, 64])
def test_the_gradient_of_harmonics_vanishes_at_a_huge_vector(lmax):
    length = 7e307  # three times this overflows
    with np.errstate(over="ignore"):
        gradient = autodiff.grad(lambda x: sphharm.harmonics(lmax, x)[2])(np.full(3, length))
    assert (abs(gradient) < 1 / length).all()


@PRECISIONS
def test_quaternions_of_any_length(dtype, device):
    limits = np.finfo(dtype)
    lengths = np.array([1, limits.max / 2, limits.max**0.5 * 1.1, limits.tiny**0.5 / 1e3], dtype)
    quaternions = lengths[:, None] * ROTATION.as_quat().astype(dtype)
    expected = np.tile(ROTATION.as_matrix().astype(dtype), (4, 1, 1))
    device.assert_close(
        sphharm.rotation_matrix(device(quaternions)), expected, get_tolerance(dtype)
    )


@pytest.mark.parametrize("rotation", [None, np.eye(3)])
def test_a_nan_pixel_beyond_the_south_pole_affects_only_its_image(rotation, rng):
    images = draw_normal(rng, 2, 8, 8)
    images[1, 0, 0] = np.nan
    actual = sphharm.project_images(images, 3, extent=3.1, rotation=rotation)
    assert np.isnan(actual[1]).all()
    assert_close(actual[0], sphharm.project_images(images[0], 3, extent=3.1))
