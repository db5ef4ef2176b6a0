"""Optimisers, learning-rate schedules and gradient clipping."""

import numpy as np
import pytest

from orthoharm import autodiff
from orthoharm.autodiff import SGD, Adam, RMSprop
from orthoharm.tests.support import assert_close

# The parameters that PyTorch's optimisers reach in five steps on sum(x^4) / 4 from (1, -2).
REFERENCES = [
    (lambda: SGD(0.1), [0.68670093, -0.78171262]),
    (lambda: SGD(0.1, momentum=0.9, weight_decay=0.1), [0.11907352, 1.70783678]),
    (lambda: SGD(0.1, momentum=0.5, nesterov=True), [0.53361985, -0.2837313]),
    (lambda: SGD(0.1, clip_norm=2.0), [0.79075981, -1.03546788]),
    (lambda: RMSprop(0.1), [0.43382177, -1.22353987]),
    (lambda: Adam(0.1, weight_decay=0.3), [0.52546365, -1.51110124]),
    (lambda: Adam(0.1, betas=(0.5, 0.9), decoupled_decay=0.3), [0.49210792, -1.30733267]),
]


@pytest.mark.parametrize(("make_optimizer", "expected"), REFERENCES)
def test_steps_match_an_independent_implementation(make_optimizer, expected, device):
    optimizer = make_optimizer()
    x = device({"x": np.array([1.0, -2.0])})
    for _ in range(5):
        x = optimizer.step(x, autodiff.grad(lambda p: np.sum(p["x"] ** 4) / 4)(x))
    device.assert_close(x, np.array(expected), 1e-6)


def test_a_complex_parameter_is_two_real_ones_and_inputs_stay_unchanged():
    z = np.array([1 + 2j], np.complex64)
    g = np.array([3 - 4j], np.complex64)
    assert_close(Adam(0.5).step(z, g), np.array([0.5 + 2.5j], np.complex64), 1e-6)
    assert (z, g) == (1 + 2j, 3 - 4j)


def test_clipping_scales_the_whole_tree_and_does_not_overflow():
    tree = [np.array([3e30], np.float32), np.array([4e30], np.float32)]
    assert_close(autodiff.clip_by_norm(tree, 10), list(np.array([[6], [8]], np.float32)), 1e-6)
    assert_close(autodiff.clip_by_norm([np.zeros(2), np.ones(1)], 2), [np.zeros(2), np.ones(1)])


def test_schedules_give_the_expected_rates():
    cosine = autodiff.CosineSchedule(2.0, steps=12, warmup=2, final=1.0)
    assert [cosine(step) for step in (0, 1, 2, 7, 12, 99)] == pytest.approx([1, 2, 2, 1.5, 1, 1])
    optimizer = SGD(autodiff.StepSchedule(1.0, [1, 3], factor=0.5))
    x = 0.0
    for _ in range(4):
        x = optimizer.step(x, 1.0)
    assert x == -(1 + 0.5 + 0.5 + 0.25)


def test_invalid_settings_and_mismatched_gradients_are_rejected():
    with pytest.raises(ValueError, match="rate"):
        Adam(-1.0)
    with pytest.raises(ValueError, match="momentum"):
        SGD(momentum=1.0)
    with pytest.raises(ValueError, match=r"shape \(2, 3\).*shape \(3, 2\)"):
        SGD().step(np.ones((2, 3)), np.ones((3, 2)))
    used_optimizer = Adam()
    used_optimizer.step(np.ones(1), np.ones(1))
    with pytest.raises(ValueError, match="a new one for each model"):
        used_optimizer.step(np.ones(3), np.ones(3))


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_clipping_handles_squares_outside_the_float32_range(scale, rng):
    large = rng.standard_normal(70_001)
    small = rng.standard_normal((3, 2)).view(complex)
    gradients = [(scale * large).astype(np.float32), (scale * small).astype(np.complex64)]
    factor = scale / np.hypot(np.linalg.norm(large), np.linalg.norm(small))
    clipped = autodiff.clip_by_norm(gradients, scale)
    for actual, x, g in zip(clipped, (large, small), gradients, strict=True):
        assert actual.dtype == g.dtype
        np.testing.assert_allclose(actual, factor * x, 2e-6)


def test_update_matches_step_and_does_not_write_into_the_old_arrays(rng):
    model = autodiff.Module()
    model.weights = old_weights = [rng.standard_normal(3)]
    initial_weight = old_weights[0].copy()
    gradients = autodiff.tree_map(np.cos, model)
    expected = autodiff.Adam().step(model, gradients)
    autodiff.Adam().update(model, gradients)
    np.testing.assert_array_equal(model.weights, expected.weights)
    np.testing.assert_array_equal(old_weights, [initial_weight])
    with pytest.raises(TypeError, match="got list"):
        autodiff.Adam().update(old_weights, old_weights)


def test_an_update_uses_the_step_of_a_subclass():
    class ProjectedSGD(autodiff.SGD):
        def step(self, parameters, gradients):
            return autodiff.tree_map(abs, super().step(parameters, gradients))

    model = autodiff.Module()
    model.weight = np.zeros(2)
    ProjectedSGD(1.0).update(model, np.array([1.0, -2.0]))
    np.testing.assert_array_equal(model.weight, [1, 2])
