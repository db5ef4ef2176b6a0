"""The associative memory and its overlaps."""

import numpy as np
import pytest
import scipy.integrate
import scipy.special

from orthoharm import models
from orthoharm.tests.support import assert_close


def test_patterns_have_the_stated_statistics():
    memory = models.AssociativeMemory(40_000, activity=0.2, turn_off=0.3, turn_on=0.05, rng=0)
    is_on = memory.centres[memory.hierarchy.membership] == 1
    actual = is_on.mean(), 1 - memory.members[is_on].mean(), memory.members[~is_on].mean()
    assert actual == pytest.approx((0.2, 0.3, 0.05), rel=0.03)
    assert models.AssociativeMemory(40_000, rng=0).members.mean() == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize("options", [{}, {"gain": 30.0, "tau": 0.05}])
def test_runs_solve_the_documented_equations(options, device):
    memory = models.AssociativeMemory(200, inhibitory_units=4, dtype=np.float64, rng=0, **options)
    weights = sum(np.outer(member, member) for member in memory.members) / (0.1 * 200)
    assert_close(memory.weights, weights)
    cue = models.flip_pixels(memory.members[5], 0.1, rng=0)
    thresholds = np.arange(1, 8, 2) / 8

    def compute_rates(u):
        return scipy.special.expit(memory.gain * u)

    def compute_derivative(_, state):
        u = state[:200]
        v = state[200:]
        du = weights @ compute_rates(u) - memory.inhibitory_weight * v.mean() - u
        return np.append(
            du, (np.maximum(compute_rates(u).mean() / 0.1 - thresholds, 0) - v) / memory.tau
        )

    start = np.append(
        4 * cue - 2, np.maximum(compute_rates(4 * cue - 2).mean() / 0.1 - thresholds, 0)
    )
    solution = scipy.integrate.solve_ivp(
        compute_derivative, (0, 2), start, t_eval=np.arange(5) / 2, rtol=1e-8
    )
    actual = memory.run(device(cue[None]), 5, interval=0.5)
    device.assert_close(actual[:, 0], compute_rates(solution.y[:200].T), 2e-3)


@pytest.mark.parametrize("seed", [101, 102, 103])
def test_the_state_approaches_the_cued_member_and_then_its_centre(seed):
    memory = models.AssociativeMemory(rng=seed)
    rng = np.random.default_rng(seed + 10)
    targets = memory.hierarchy.targets(rng.integers(12, size=20))
    states = memory.run(models.flip_pixels(targets["memory"], 0.1, rng=rng), 60)
    member, centre = (models.overlaps(states, targets[name]) for name in ("memory", "concept"))
    assert (member.argmax(axis=0) > 0).all()
    assert (member.argmax(axis=0) < centre.argmax(axis=0)).all()
    assert (centre[-1] > member[-1] + 0.05).all()
    steps = models.distances(states, targets).step
    assert (steps["memory"] < steps["concept"]).all()


def test_a_noise_sweep_runs_the_memory():
    memory = models.AssociativeMemory(300, rng=0)
    targets = memory.hierarchy.targets(np.arange(12))
    sweep = models.noise_sweep(memory, memory.members, targets, [0], steps=5)
    assert_close(sweep[0], models.distances(memory.run(memory.members, 5), targets))


def test_an_overlap_is_the_contrast_of_a_pattern(device, rng):
    states = rng.random((3, 2, 30))
    patterns = rng.random((2, 30)) < 0.3
    expected = [
        [r[is_on].mean() - r[~is_on].mean() for r, is_on in zip(step, patterns, strict=True)]
        for step in states
    ]
    device.assert_close(models.overlaps(device(states), patterns), np.array(expected))


def test_invalid_input_raises():
    memory = models.AssociativeMemory(100, rng=0)
    for call, message in [
        (lambda: models.AssociativeMemory(activity=0), "activity"),
        (lambda: models.AssociativeMemory(3, activity=0.01, rng=0), "too few"),
        (lambda: models.AssociativeMemory(10**13), "GB of memory"),
        (
            lambda: models.AssociativeMemory(100, tau=1e-9, rng=0).stream(memory.members),
            "raise tau",
        ),
        (lambda: memory.run(memory.members[0]), r"\(n, 100\)"),
        (lambda: memory.run(2 * memory.members - 1), r"in \[0, 1\]"),
        (lambda: memory.run(memory.members, interval=0), "interval"),
        (lambda: models.overlaps(np.ones((1, 1, 2)), [0.5, 1]), "zeros and ones"),
        (lambda: models.overlaps(np.ones((1, 1, 2)), [1, 1]), "some off"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
