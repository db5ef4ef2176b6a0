import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from orthoharm import sphharm
from orthoharm.layers import strategies
from orthoharm.tests.support import BASES, assert_close, draw_normal


def compute_max_angle(a, b):
    return np.max((a * b.inv()).magnitude())


@BASES
@given(st.integers(2, 9), strategies.rotations(), st.integers(0, 999))
def test_a_rotation_is_recovered_up_to_rounding_error(basis, lmax, rotation, seed):
    x = draw_normal(np.random.default_rng(seed), (lmax + 1) ** 2, kind=basis)
    actual = sphharm.align(x, sphharm.rotate(x, rotation, basis), basis)
    assert compute_max_angle(actual, rotation) < 1e-9


@given(st.integers(1, 6), st.integers(0, 999))
def test_no_rotation_brings_unrelated_signals_closer(lmax, seed):
    rng = np.random.default_rng(seed)
    x, y = draw_normal(rng, 2, (lmax + 1) ** 2)
    best = sphharm.align(x, y)
    nearby = Rotation.from_rotvec(1e-4 * draw_normal(rng, 20, 3)) * best
    others = Rotation.concatenate([nearby, Rotation.random(3000, rng=rng)])
    assert (sphharm.rotate(x, others) @ y).max() <= sphharm.rotate(x, best) @ y + 1e-12


def test_channels_of_vectors_match_the_kabsch_algorithm(rng):
    a, b = draw_normal(rng, 2, 6, 3)
    x, y = (np.c_[np.zeros(6), v[:, [1, 2, 0]]] for v in (a, b))
    expected = Rotation.align_vectors(b, a)[0]
    assert compute_max_angle(sphharm.align(x, y, channels=True), expected) < 1e-9


def test_a_batch_of_any_scale_with_a_coarse_search(device, rng):
    rotations = Rotation.random(2, rng=rng)
    x = draw_normal(rng, 31**2) * 1e-150
    actual = sphharm.align(device(x), device(sphharm.rotate(x, rotations)), search_lmax=4)
    assert compute_max_angle(actual, rotations) < 1e-9


@pytest.mark.parametrize("nonzero_part", ["order 0", "degree 8", "degree 0"])
def test_symmetric_and_single_degree_signals_are_aligned(nonzero_part, rng):
    l, m = sphharm.degrees_and_orders(8)
    x = (
        draw_normal(rng, 81)
        * {"order 0": m == 0, "degree 8": l == 8, "degree 0": l == 0}[nonzero_part]
    )
    y = sphharm.rotate(x, Rotation.random(rng=rng))
    assert_close(sphharm.rotate(x, sphharm.align(x, y)), y, 1e-8)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones(9), "source has lmax=1, but target has lmax=2"),
        (np.full(4, np.nan), "finite"),
        (np.ones((2, 2, 4)), "one batch"),
    ],
)
def test_bad_input_is_rejected(y, message):
    with pytest.raises(ValueError, match=message):
        sphharm.align(np.ones(4), y)
