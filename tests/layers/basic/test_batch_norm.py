"""Batch normalisation, below and above the size at which its kernels apply."""

import numpy as np
import pytest

from orthoharm import autodiff, layers
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance


def apply_formula(norm, x, skip, rectify, training):
    axes = tuple(range(x.ndim - 1))
    mean, variance = (x.mean(axes), x.var(axes)) if training else norm.moments.value[0]
    y = (x - mean) / np.sqrt(variance + norm.eps) * norm.gain + norm.bias
    y = y if skip is None else y + skip
    return np.maximum(y, 0) if rectify else y


def apply_layer(norm, x, skip, rectify, training):
    return norm.rectified(x, skip, training=training) if rectify else norm(x, training=training)


def make_random_norm(rng, features):
    norm = layers.BatchNorm(features, dtype=np.float64)
    norm.gain, norm.bias = draw_normal(rng, 2, features)
    norm(draw_normal(rng, 9, features), training=True)
    return norm


MODES = pytest.mark.parametrize(
    ("has_skip", "rectify"), [(False, False), (False, True), (True, True)]
)


@MODES
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(5, 4), (37, 12, 10, 16), (8191, 9), (130, 600)])
@pytest.mark.narrow_vectors
def test_values_and_gradients_match_the_formula(has_skip, rectify, training, shape, device, rng):
    norm = make_random_norm(rng, shape[-1])
    x, skip, g = draw_normal(rng, 3, *shape)
    inputs = norm, x, [skip] if has_skip else []

    def compute_value_and_vjp(function, inputs, g):
        def apply_norm(norm, x, skips):
            return function(norm, x, skips[0] if skips else None, rectify, training)

        out, pullback = autodiff.vjp(apply_norm, *inputs)
        return out, pullback(g)

    actual = compute_value_and_vjp(apply_layer, device(inputs), device(g))
    device.assert_close(actual, compute_value_and_vjp(apply_formula, inputs, g))


@MODES
@pytest.mark.parametrize("training", [True, False])
def test_kernels_have_second_derivatives(has_skip, rectify, training, monkeypatch, rng):
    monkeypatch.setattr(layers._basic.batch_norm, "_MIN_KERNEL_ELEMENTS", 0)
    autodiff.check_gradients(
        lambda norm, x, skip: apply_layer(norm, x, skip if has_skip else None, rectify, training),
        make_random_norm(rng, 3),
        *draw_normal(rng, 2, 6, 3),
        order=2,
    )


@PRECISIONS
def test_large_offset_and_constant_feature_are_accurate(dtype, rng):
    x = (draw_normal(rng, 2**15, 3) * [1, 0, 1e-3] + [1e3, 7, 0]).astype(dtype)
    norm = layers.BatchNorm(3, dtype=dtype)
    x_float64 = x.astype(float)
    y = norm(x, training=True)
    assert_close(
        y, apply_formula(norm, x_float64, None, False, True).astype(dtype), 3 * get_tolerance(dtype)
    )
    np.testing.assert_allclose(
        norm.moments.value[0], [x_float64.mean(0), x_float64.var(0, ddof=1)], rtol=1e-5, atol=1e-10
    )


@pytest.mark.parametrize("row_count", [2, 100, 204, 205, 3000])  # kernels start at 205 rows
def test_constant_batch_gives_the_bias_at_every_size(row_count, device):
    x = device(np.full((row_count, 5), 10000.1, np.float32))
    y = device(layers.BatchNorm(5))(x, training=True)
    device.assert_close(y, np.zeros(x.shape, np.float32), 1e-6)


@pytest.mark.parametrize("row_count", [2, 2000])
@pytest.mark.parametrize(("momentum", "weights"), [(0.1, [0.81, 0.19]), (0, [1 / 3, 2 / 3])])
def test_assigned_moments_count_as_a_complete_average(row_count, momentum, weights, device, rng):
    norm = layers.BatchNorm(1, momentum=momentum)
    x = draw_normal(rng, row_count, 1)
    norm.moments.value[0][:] = [[5.0], [4.0]]
    norm = device(norm)
    for _ in range(2):
        norm(device(x), training=True)
    expected = np.array([[5.0, x.mean()], [4.0, x.var(ddof=1)]]) @ weights
    device.assert_close(norm.moments.value[0], expected[:, None])


@pytest.mark.parametrize("row_count", [4, 400])
@pytest.mark.parametrize("shape", [(1,), (9,), (8, 1), (1, 8), (2, 4)])
@pytest.mark.parametrize("name", ["gain", "bias", "moments"])
def test_resized_attribute_is_rejected(name, shape, row_count):
    norm = layers.BatchNorm(8)
    if name == "moments":
        norm.moments.value = np.ones(shape), 1
    else:
        setattr(norm, name, np.ones(shape, np.float32))
    for training in (True, False):
        with pytest.raises(ValueError, match="shape"):
            norm(np.ones((row_count, 8), np.float32), training=training)


def test_rectified_uses_an_overridden_call(rng):
    class NegatedNorm(layers.BatchNorm):
        def __call__(self, x, *, training=None):
            return -super().__call__(x, training=training)

    norm = NegatedNorm(8)
    x = draw_normal(rng, 200, 8)
    assert_close(norm.rectified(x, x), np.maximum(norm(x) + x, 0))
