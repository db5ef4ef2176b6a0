import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthoharm import autodiff, sphharm
from orthoharm.sphharm import LatLonTransform
from orthoharm.tests.support import BASES, assert_close, draw_normal, read_geoid

LATITUDES = {
    "equiangular": np.linspace(-90, 90, 10),
    "cell-centred": np.arange(-80, 90, 20),
    "gauss-legendre": np.degrees(np.arcsin(np.polynomial.legendre.leggauss(8)[0])),
    "driscoll-healy": np.arange(90, -90, -15),
    "mirrored driscoll-healy": np.arange(-90, 90, 15),
}


def compute_directions(latitude, longitude):
    lat, lon = np.meshgrid(np.radians(latitude), np.radians(longitude), indexing="ij")
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


@pytest.mark.parametrize("kind", LATITUDES)
@given(st.floats(-400, 400), st.sampled_from([11, 12]), st.booleans(), st.integers(0, 99))
def test_any_order_and_origin_gives_the_same_coefficients(
    kind, origin, longitude_count, repeats_first, seed
):
    rng = np.random.default_rng(seed)
    latitude = rng.permutation(LATITUDES[kind])
    offsets = rng.permutation(longitude_count) * 360 / longitude_count
    longitude = (origin + offsets + 180) % 360 - 180
    longitude = np.r_[longitude, longitude[0] + 360] if repeats_first else longitude
    transform = LatLonTransform(5, latitude, longitude)
    coefficients = draw_normal(rng, 2, 36)
    directions = compute_directions(latitude, longitude)
    samples = np.einsum("tpi,ni->ntp", sphharm.harmonics(5, directions), coefficients)
    assert_close(transform.points, directions)
    assert_close(
        [transform.synthesize(coefficients), transform.analyze(samples)], [samples, coefficients]
    )
    assert transform.areas.sum() == pytest.approx(4 * np.pi)


@pytest.mark.parametrize("kind", LATITUDES)
@pytest.mark.parametrize("step", [1, -1])
def test_latitudes_may_ascend_or_descend(kind, step, rng):
    coordinates = LATITUDES[kind][::step], np.arange(-175, 180, 30)
    transform = LatLonTransform(5, *coordinates)
    coefficients = draw_normal(rng, 36)
    samples = sphharm.harmonics(5, compute_directions(*coordinates)) @ coefficients
    assert_close(
        [transform.synthesize(coefficients), transform.analyze(samples)], [samples, coefficients]
    )


@BASES
def test_adjoints_and_masks_with_a_repeated_longitude(basis, device, rng):
    transform = LatLonTransform(
        3, LATITUDES["mirrored driscoll-healy"], np.linspace(190, -170, 10), basis
    )
    coefficients = draw_normal(rng, 2, 16, kind=basis)
    samples = draw_normal(rng, 2, *transform.shape, kind=basis)
    autodiff.assert_adjoint(transform.synthesize, transform.adjoint_synthesize, coefficients)
    autodiff.assert_adjoint(transform.analyze, transform.adjoint_analyze, samples)
    autodiff.check_gradients(transform.analyze, samples)
    is_observed = rng.random(transform.shape) < 0.8
    incomplete = transform.synthesize(device(coefficients)) * device(is_observed * 1.0)
    device.assert_close(transform.analyze(incomplete, weights=is_observed), coefficients)


def test_rounded_coordinates_are_recognised():
    latitude = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(94)[0])).round(3)
    transform = LatLonTransform(None, latitude, np.arange(192, dtype=np.float32) * 1.875)
    assert (transform.grid, transform.lmax) == ("gauss-legendre", 93)


def test_the_geoid_has_its_known_coefficients():
    heights, latitude, longitude = read_geoid()
    transform = LatLonTransform(None, latitude, longitude)
    coefficients = transform.analyze(heights)
    assert (transform.lmax, coefficients.dtype) == (719, np.float32)
    cilm = sphharm.to_shtools(coefficients)
    # EGM96's C22, S22 and C31, times the Earth's radius.
    assert [cilm[0, 2, 2], cilm[1, 2, 2], cilm[0, 3, 1]] == pytest.approx(
        6.378e6 * np.array([2.439e-6, -1.400e-6, 2.030e-6]), rel=0.01
    )
    power = sphharm.power_spectrum(coefficients)
    assert power[361:380].sum() < 0.1 * power[342:361].sum()  # the model stops at degree 360
    assert np.std(transform.synthesize(coefficients) - heights) < 1e-3


@pytest.mark.parametrize(
    ("latitude", "longitude", "message"),
    [
        (np.arange(-60, 61, 10), np.arange(0, 360, 10), "from -60 to 60 are not those of a global"),
        (np.linspace(-1.57, 1.57, 19), np.arange(0, 360, 10), "in degrees"),
        (np.linspace(0, 180, 19), np.arange(0, 360, 10), "from 0 to 180"),
        (np.linspace(-90, 90, 19), np.arange(0, 180, 10), "do not cover 360 degrees once"),
        (np.linspace(-90, 90, 19), np.arange(0, 720, 20), "do not cover 360 degrees once"),
        (np.linspace(-90, 90, 19), np.ones((2, 2)), r"one axis.*\(2, 2\)"),
        (np.linspace(-90, 90, 4), np.arange(0, 360, 10), "at least 5 latitudes"),
    ],
)
def test_unsupported_grids_are_rejected(latitude, longitude, message):
    with pytest.raises(ValueError, match=message):
        LatLonTransform(3, latitude, longitude)
