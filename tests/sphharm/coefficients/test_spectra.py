import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, sphharm
from orthoharm.tests.support import BASES, PRECISIONS, assert_close, draw_normal, get_tolerance


@BASES
@pytest.mark.narrow_vectors
def test_power_sums_to_the_integral_and_is_rotation_invariant(basis, rng):
    s2 = sphharm.SphereTransform(6, basis=basis)
    x, y = draw_normal(rng, 2, 3, 49, kind=basis)
    integral = (s2.synthesize(x) * s2.synthesize(y).conj()).real.sum(axis=-1) @ s2.weights
    power = sphharm.power_spectrum(x, y)
    assert_close(power.sum(axis=-1), integral)
    rotated = sphharm.rotate(np.stack([x, y]), Rotation.random(rng=rng), basis)
    assert_close(sphharm.power_spectrum(*rotated), power)


@BASES
@PRECISIONS
def test_power_per_order_on_every_device(basis, dtype, device, rng):
    x = draw_normal(rng, 2, 16, kind=basis, dtype=dtype)
    means = [np.mean(abs(part[..., 0, :]) ** 2, axis=-1) for part in sphharm.to_fragments(x)]
    actual = sphharm.power_spectrum(device(x), per="order")
    device.assert_close(actual, np.stack(means, axis=-1), get_tolerance(dtype))


@BASES
def test_derivatives(basis, rng):
    autodiff.check_gradients(sphharm.power_spectrum, draw_normal(rng, 2, 9, kind=basis), order=2)


def test_cross_spectrum_rejects_different_lmax():
    with pytest.raises(ValueError, match="one lmax; got 1 and 2"):
        sphharm.power_spectrum(np.ones(4), np.ones(9))


def test_cross_spectrum_broadcasts_and_promotes_dtypes(device, rng):
    x, y = draw_normal(rng, 2, 1, 9, kind="complex"), draw_normal(rng, 3, 9)
    expected = np.add.reduceat((x * y).real, [0, 1, 4], axis=-1)
    device.assert_close(sphharm.power_spectrum(device(x), device(y)), expected)
    autodiff.check_gradients(sphharm.power_spectrum, x, y, order=2)
