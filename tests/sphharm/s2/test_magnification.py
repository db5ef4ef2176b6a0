"""A fit that magnifies noise or unresolved degrees is rejected, and a reliable one is not."""

import numpy as np
import pytest

from orthoharm import autodiff, sphharm
from orthoharm.tests.support import BASES, PRECISIONS, assert_close, draw_normal, get_data_directory

HIGH_DEGREE_SKY = sphharm.HealpixTransform(16, 8)
SKY = sphharm.HealpixTransform(8, 8)
OUTSIDE_BAND = abs(SKY.points[:, 2]) > 0.45
ERROR_PATTERN = "magnify that power.*Lower lmax.*damping"


def draw_red_noise_map(rng):
    degrees = sphharm.degrees_and_orders(HIGH_DEGREE_SKY.lmax)[0]
    return HIGH_DEGREE_SKY.synthesize(draw_normal(rng, degrees.size) / (1 + degrees))


def solve_directly(samples, is_observed):
    harmonics = sphharm.harmonics(SKY.lmax, SKY.points[is_observed])
    return np.linalg.lstsq(harmonics, samples[is_observed])[0]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e-200, 0), (1e200, 0)])
def test_rejection_does_not_depend_on_units_or_on_the_mean(scale, offset, rng):
    with pytest.raises(ValueError, match=ERROR_PATTERN):
        SKY.analyze(scale * draw_red_noise_map(rng) + offset, weights=1e-6 * OUTSIDE_BAND)


@BASES
def test_one_unreliable_map_in_a_batch_is_rejected(basis, device, rng):
    sky = sphharm.HealpixTransform(8, 8, basis=basis)
    samples = np.stack([SKY.synthesize(draw_normal(rng, 81)), draw_red_noise_map(rng)])
    samples = samples * 1j if basis == "complex" else samples
    all_observed = np.ones_like(OUTSIDE_BAND)
    actual = sky.analyze(device(samples), weights=np.stack([OUTSIDE_BAND, all_observed]))
    device.assert_close(actual, sky.analyze(samples), 1e-9)
    with pytest.raises(ValueError, match=ERROR_PATTERN):
        sky.analyze(device(samples), weights=np.stack([all_observed, OUTSIDE_BAND]))


def test_scattered_points_and_traced_samples_are_checked(rng):
    stations = sphharm.ScatteredTransform(8, SKY.points[OUTSIDE_BAND])
    expected = draw_normal(rng, 81)
    assert_close(stations.analyze(stations.synthesize(expected)), expected, 1e-9)
    with pytest.raises(ValueError, match=ERROR_PATTERN):
        autodiff.grad(lambda x: stations.analyze(x).sum())(draw_red_noise_map(rng)[OUTSIDE_BAND])


@PRECISIONS
@pytest.mark.parametrize("signal_lmax", [0, 3, 8])
def test_band_limited_samples_are_accepted_despite_a_wide_gap(dtype, signal_lmax, rng):
    expected = draw_normal(rng, 81, dtype=dtype) * (sphharm.degrees_and_orders(8)[0] <= signal_lmax)
    assert_close(SKY.analyze(SKY.synthesize(expected), weights=OUTSIDE_BAND), expected, 1e-4)


def test_weak_noise_and_small_gaps_give_the_least_squares_solution(rng):
    noisy = SKY.synthesize(draw_normal(rng, 81)) + 1e-2 * draw_normal(rng, *SKY.shape)
    for samples, is_observed in (
        (noisy, OUTSIDE_BAND),
        (draw_red_noise_map(rng), SKY.points[:, 2] < 0.95),
    ):
        assert_close(
            SKY.analyze(samples, weights=is_observed), solve_directly(samples, is_observed), 1e-9
        )


def test_negligible_damping_gives_the_unchecked_solution(rng):
    samples = draw_red_noise_map(rng)
    actual = SKY.analyze(samples, weights=OUTSIDE_BAND, damping=1e-12)
    assert_close(actual, solve_directly(samples, OUTSIDE_BAND), 1e-7)


def test_a_cmb_sky_with_the_wmap_mask_is_rejected_and_damping_recovers_its_spectrum(rng):
    healpy = pytest.importorskip("healpy")
    directory = get_data_directory("fields")
    mask_path = next(directory.glob("wmap_temperature_analysis_mask*.fits"))
    is_observed = healpy.read_map(mask_path) > 0.5
    degrees = sphharm.degrees_and_orders(64)[0]
    band_powers = np.loadtxt(directory / "cmb" / "totcls.dat")[degrees, 1]
    variances = 2 * np.pi * band_powers / np.maximum(degrees * (degrees + 1), 1)
    expected = draw_normal(rng, degrees.size) * np.sqrt(variances)
    samples = np.ma.array(sphharm.HealpixTransform(64, 32).synthesize(expected), mask=~is_observed)
    sky = sphharm.HealpixTransform(24, 32)
    with pytest.raises(ValueError, match=r"damping=0\.03"):
        sky.analyze(samples)
    actual = sphharm.power_spectrum(sky.analyze(samples, damping=0.03))
    ratios = actual[2:] / sphharm.power_spectrum(expected)[2:25]
    assert np.median(ratios) == pytest.approx(1, abs=0.15)
