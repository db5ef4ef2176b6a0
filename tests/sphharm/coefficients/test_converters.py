import numpy as np
import pytest

from orthoharm import autodiff, sphharm
from orthoharm.tests.support import (
    BASES,
    PRECISIONS,
    assert_close,
    draw_normal,
    get_data_directory,
    get_tolerance,
)


@PRECISIONS
@pytest.mark.parametrize("library", ["healpy", "shtools", "e3nn"])
def test_conversions_round_trip(library, dtype, device, rng):
    to_library = getattr(sphharm, f"to_{library}")
    from_library = getattr(sphharm, f"from_{library}")
    x = draw_normal(rng, 2, 3, 25, dtype=dtype)
    device.assert_close(from_library(to_library(device(x))), x, get_tolerance(dtype))


def test_conversions_are_differentiable(rng):
    autodiff.check_gradients(sphharm.from_healpy, draw_normal(rng, 2, 6, kind="complex"), order=2)
    autodiff.check_gradients(lambda alm: sphharm.from_healpy(alm, lmax=2), draw_normal(rng, 2, 5))
    autodiff.check_gradients(sphharm.from_shtools, draw_normal(rng, 2, 3, 3))
    for function in (sphharm.to_healpy, sphharm.to_shtools, sphharm.to_e3nn):
        autodiff.check_gradients(function, draw_normal(rng, 2, 9))


def test_healpy_layout_in_the_complex_basis_and_with_a_low_mmax(rng):
    x = draw_normal(rng, 25)
    alm = sphharm.to_healpy(x)
    x_complex = sphharm.to_complex_basis(x)
    assert_close(alm[[0, 4, 5, 14]], x_complex[[0, 20, 3, 24]])
    assert_close(
        [sphharm.to_healpy(x_complex, "complex"), sphharm.from_healpy(alm, "complex")],
        [alm, x_complex],
    )
    assert_close(
        sphharm.from_healpy(alm[:9], lmax=4), x * (abs(sphharm.degrees_and_orders(4)[1]) < 2)
    )


@BASES
@pytest.mark.parametrize("normalization", ["4pi", "schmidt", "ortho"])
@pytest.mark.parametrize("csphase", [1, -1])
def test_shtools_conversion_preserves_the_function(basis, normalization, csphase, rng):
    shtools = pytest.importorskip("pyshtools")
    x = draw_normal(rng, 36, kind=basis)
    options = {"normalization": normalization, "csphase": csphase}
    cilm = sphharm.to_shtools(x, basis, **options)
    expected = shtools.SHCoeffs.from_array(cilm, **options).expand(grid="DH", extend=False).data
    assert_close(sphharm.SphereTransform(5, "driscoll-healy", basis=basis).synthesize(x), expected)
    assert_close(sphharm.from_shtools(cilm, basis, **options), x)


def test_igrf_gives_the_known_magnetic_pole():
    text = (get_data_directory("fields") / "IGRF14.shc").read_text()
    _, epochs, *rows = (line.split() for line in text.splitlines() if not line.startswith("#"))
    cilm = np.zeros((2, 14, 14))
    for l, m, *values in rows:
        cilm[int(int(m) < 0), int(l), abs(int(m))] = values[epochs.index("2020.0")]
    potential = sphharm.from_shtools(cilm, normalization="schmidt")
    # The geomagnetic north pole of 2020 is at 80.6 N, 72.7 W, in geocentric coordinates.
    y, z, x = -potential[1:4]
    assert np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]) == pytest.approx(
        [80.6, -72.7], abs=0.05
    )
    # Schmidt's harmonics of order 0 are 1 at the pole, and the others vanish there.
    assert sphharm.harmonics(13, [0, 0, 1]) @ potential == pytest.approx(cilm[0, :, 0].sum())


def test_e3nn_conversion_preserves_the_function(rng):
    coefficients = draw_normal(rng, 9)
    point = np.array([2, -3, 6]) / 7
    x, y, z = point
    sqrt3 = np.sqrt(3)
    degree_two = [sqrt3 * x * z, sqrt3 * x * y, y * y - (x * x + z * z) / 2, sqrt3 * y * z]
    norm = np.array([1, x, y, z, *degree_two, sqrt3 / 2 * (z * z - x * x)])
    component = norm * np.sqrt([1, 3, 3, 3, 5, 5, 5, 5, 5])
    bases = {"norm": norm, "component": component, "integral": component / np.sqrt(4 * np.pi)}
    for name, values in bases.items():
        actual = sphharm.to_e3nn(coefficients, normalization=name) @ values
        assert actual == pytest.approx(sphharm.harmonics(2, point) @ coefficients, abs=1e-13)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sphharm.to_healpy(np.ones(4) * 1j, "complex"), "real functions only"),
        (lambda: sphharm.from_healpy(np.ones(5)), "lmax= if mmax is lower"),
        (lambda: sphharm.from_healpy(np.ones(4), lmax=2), "whole orders"),
        (lambda: sphharm.from_healpy(np.ones(0)), "last axis"),
        (lambda: sphharm.from_shtools(np.ones((3, 3))), r"\(\.\.\., 2, lmax\+1"),
        (lambda: sphharm.to_shtools(np.ones(4), csphase=0), "csphase"),
        (lambda: sphharm.to_e3nn(np.ones(4), normalization="4pi"), "'integral'"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
