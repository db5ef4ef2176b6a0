"""Other libraries' coefficients raise an error even where their shape is valid here."""

import numpy as np
import pytest

from orthoharm import sphharm
from orthoharm.tests.support import assert_close, draw_normal

CONSUMERS = [
    sphharm.power_spectrum,
    sphharm.to_real_basis,
    sphharm.to_fragments,
    sphharm.lift,
    lambda x: sphharm.rotate(x, np.eye(3), "complex"),
    lambda x: sphharm.correlate_s2(x, x),
]


@pytest.mark.parametrize("consume", CONSUMERS)
@pytest.mark.parametrize(
    ("export", "lmax", "converter_name"),
    [
        (sphharm.to_healpy, 7, "from_healpy"),
        (sphharm.to_healpy, 48, "from_healpy"),
        (sphharm.to_shtools, 3, "from_shtools"),
        (sphharm.to_shtools, 63, "from_shtools"),
    ],
)
def test_exported_coefficients_are_rejected(consume, export, lmax, converter_name, rng):
    with pytest.raises(ValueError, match=converter_name):
        consume(export(draw_normal(rng, (lmax + 1) ** 2)))


@pytest.mark.parametrize("lmax", [5, 34])
def test_native_coefficients_of_the_same_size_are_accepted(lmax, rng):
    degrees, orders = sphharm.degrees_and_orders(lmax)
    real = draw_normal(rng, degrees.size)
    for mask in degrees >= 0, orders == 0, (degrees == 0) | (degrees**2 > 1.5 * lmax), degrees < 0:
        expected = np.bincount(degrees, (real * mask) ** 2)
        assert_close(sphharm.power_spectrum(sphharm.to_complex_basis(real * mask)), expected)
    general = draw_normal(rng, degrees.size, kind="complex")
    assert_close(sphharm.power_spectrum(general), np.bincount(degrees, abs(general) ** 2))
    assert_close(sphharm.power_spectrum(np.stack([np.eye(4)] * 2)).sum(axis=-1), np.ones((2, 4)))


def test_ambiguous_spectrum_requires_a_basis():
    ones = np.ones(36, complex)
    with pytest.raises(ValueError, match="basis='complex'"):
        sphharm.power_spectrum(ones)
    assert_close(sphharm.power_spectrum(ones, basis="complex"), np.arange(1.0, 12, 2))


def test_from_healpy_rejects_native_coefficients(rng):
    native = draw_normal(rng, 36)
    for coefficients in native, sphharm.to_complex_basis(native):
        with pytest.raises(ValueError, match="layout already"):
            sphharm.from_healpy(coefficients)
    assert_close(sphharm.from_healpy(native, lmax=7), sphharm.from_healpy(native + 0j))


def test_array_with_irreps_is_rejected():
    class IrrepsArray(np.ndarray):
        irreps = "16x0e+16x1o"

    for consume in sphharm.power_spectrum, sphharm.from_e3nn:
        with pytest.raises(TypeError, match=r"16x0e\+16x1o"):
            consume(np.ones(64).view(IrrepsArray))
