import numpy as np
import pytest

from orthoharm import autodiff, sphharm
from orthoharm.sphharm import HealpixTransform
from orthoharm.tests.support import (
    BASES,
    PRECISIONS,
    assert_close,
    draw_normal,
    get_data_directory,
    get_tolerance,
)


@pytest.mark.parametrize(("nside", "nest"), [(1, True), (2, False), (3, False), (8, True)])
def test_pixels_and_maps_match_healpy(nside, nest, rng):
    healpy = pytest.importorskip("healpy")
    sky = HealpixTransform(4 * nside, nside, nest=nest)
    assert_close(sky.points, np.stack(healpy.pix2vec(nside, np.arange(12 * nside**2), nest), -1))
    coefficients = draw_normal(rng, (sky.lmax + 1) ** 2)
    expected = healpy.alm2map(sphharm.to_healpy(coefficients), nside)
    if nest:
        expected = healpy.reorder(expected, r2n=True)
    assert_close(sky.synthesize(coefficients), expected)


@pytest.mark.parametrize(
    ("nside", "lmax"), [(1, 4), (5, 20), (9, 18), (11, 7), (37, 148), (64, 99)]
)
@pytest.mark.narrow_vectors
def test_caps_and_belt_match_direct_sums(nside, lmax, rng):
    sky = HealpixTransform(lmax, nside)
    coefficients = draw_normal(rng, 2, (lmax + 1) ** 2)
    pixels = np.unique(np.r_[:12, rng.integers(12 * nside**2, size=400), -12:0] % sky.shape[0])
    harmonics = sphharm.harmonics(lmax, sky.points[pixels])
    samples = np.zeros((2, *sky.shape))
    assert_close(sky.synthesize(coefficients)[:, pixels], coefficients @ harmonics.T)
    samples[:, pixels] = draw_normal(rng, 2, len(pixels))
    assert_close(sky.adjoint_synthesize(samples), samples[:, pixels] @ harmonics)


@pytest.mark.parametrize(("nside", "lmax"), [(1, 4), (2, 0), (3, 6), (5, 20), (37, 148), (64, 99)])
def test_normal_operator_matches_synthesis_followed_by_its_adjoint(nside, lmax, rng):
    sky = HealpixTransform(lmax, nside)
    coefficients = draw_normal(rng, 2, (lmax + 1) ** 2)
    assert_close(
        sky._apply_normal_operator(coefficients),
        sky.adjoint_synthesize(sky.synthesize(coefficients)),
    )


@BASES
@PRECISIONS
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.narrow_vectors
def test_synthesis_matches_direct_sums_and_analysis_inverts_it(basis, dtype, batch, device, rng):
    sky = HealpixTransform(9, 4, nest=True, basis=basis)
    coefficients = draw_normal(rng, *batch, 100, kind=basis, dtype=dtype)
    samples = (coefficients @ sphharm.harmonics(9, sky.points, basis).T).astype(coefficients.dtype)
    device.assert_close(sky.synthesize(device(coefficients)), samples, get_tolerance(dtype))
    device.assert_close(sky.analyze(device(samples)), coefficients, get_tolerance(dtype))


def test_derivatives_and_adjoints(rng):
    sky = HealpixTransform(4, 2, nest=True)
    coefficients = draw_normal(rng, 25)
    samples = draw_normal(rng, 2, 48)
    autodiff.assert_adjoint(sky.synthesize, sky.adjoint_synthesize, coefficients)
    autodiff.assert_adjoint(sky.analyze, sky.adjoint_analyze, samples)
    autodiff.check_gradients(sky.analyze, samples, order=2)


def test_wmap_analysis_with_and_without_mask():
    healpy = pytest.importorskip("healpy")
    directory = get_data_directory("fields")
    temperature, mask = (
        healpy.read_map(next(directory.glob(f"wmap_{name}*.fits")), dtype=float)
        for name in ("band", "temperature_analysis_mask")
    )
    sky = HealpixTransform(64, 32)
    alm = healpy.map2alm(temperature, 64, iter=30)
    assert_close(sphharm.to_healpy(sky.analyze(temperature)), alm)
    assert_close(sphharm.power_spectrum(sky.analyze(temperature), per="order"), healpy.alm2cl(alm))

    sky = HealpixTransform(12, 32)
    is_observed = mask > 0.5
    harmonics = sphharm.harmonics(12, sky.points[is_observed])
    expected = np.linalg.lstsq(harmonics, temperature[is_observed])[0]
    unseen = np.where(is_observed, temperature, healpy.UNSEEN)
    assert_close(sky.analyze(np.stack([unseen, unseen.astype(np.float32)]))[0], expected, 1e-9)
    assert_close(sky.analyze(healpy.ma(unseen)), expected, 1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HealpixTransform(9, 2), "at most 8"),
        (lambda: HealpixTransform(2, 3, nest=True), "power of two"),
        (lambda: HealpixTransform(2, 2**20), "GB"),
        (lambda: HealpixTransform(2, 2).analyze(np.ones(12)), r"\(\.\.\., 48\)"),
        (lambda: HealpixTransform(8, 2).analyze(np.ones(48)), "do not determine"),
    ],
)
def test_bad_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
