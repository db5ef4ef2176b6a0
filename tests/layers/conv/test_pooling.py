import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from orthoharm import autodiff, layers
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance

POOLS = pytest.mark.parametrize("pool", [layers.max_pool2d, layers.average_pool2d])


@given(st.integers(2, 4), st.integers(2, 3), st.integers(1, 3), st.integers(0, 1))
@pytest.mark.narrow_vectors
def test_pooling_matches_reference_and_excludes_padding(height, width, stride, padding):
    x = draw_normal(np.random.default_rng(0), 2, 7, 6, 3) - 5
    padded = np.pad(x, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)], constant_values=np.nan)
    windows = sliding_window_view(padded, (height, width), (1, 2))[:, ::stride, ::stride]
    options = (height, width), stride, padding
    assert_close(layers.max_pool2d(x, *options), np.nanmax(windows, axis=(-2, -1)))
    assert_close(layers.average_pool2d(x, *options), np.nanmean(windows, axis=(-2, -1)))


@POOLS
def test_derivatives(pool, rng):
    autodiff.check_gradients(
        lambda x: pool(x, 3, 2, "same") ** 2, draw_normal(rng, 2, 5, 6, 2), order=2
    )


@POOLS
@PRECISIONS
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.narrow_vectors
def test_every_device_and_batch_shape(pool, dtype, batch, device, rng):
    x = draw_normal(rng, *batch, 4, 6, 5, dtype=dtype)
    gradient = autodiff.grad(lambda x: np.sum(pool(x)))
    windows = x.reshape(*batch, 2, 2, 3, 2, 5)
    means, maxima = (f(windows, axis=(-4, -2), keepdims=True) for f in (np.mean, np.max))
    is_max = pool is layers.max_pool2d
    y = maxima if is_max else means
    grad_x = windows == maxima if is_max else np.full(windows.shape, 0.25)
    expected = y.reshape(*batch, 2, 3, 5), grad_x.astype(dtype).reshape(x.shape)
    device.assert_close((pool(device(x)), gradient(device(x))), expected, get_tolerance(dtype))


def test_first_maximum_gets_gradient_and_nan_propagates():
    gradient = autodiff.grad(lambda x: layers.max_pool2d(x).sum())(np.zeros((2, 2, 1)))
    assert gradient.ravel().tolist() == [1, 0, 0, 0]
    assert np.isnan(layers.max_pool2d(np.array([[[1], [np.nan]], [[3], [2]]])))


@POOLS
def test_invalid_input_raises(pool):
    with pytest.raises(ValueError, match="without a pixel"):
        pool(np.ones((4, 4, 1)), 2, padding=2)
    with pytest.raises(ValueError, match="does not fit"):
        pool(np.ones((4, 1, 1)))
    with pytest.raises(ValueError, match="height, width, channels"):
        pool(np.ones((4, 4)))


def test_crops_and_flips_are_uniform_and_apply_only_in_training(device, rng):
    image = draw_normal(rng, 5, 4, 2)
    layer = layers.CropAndFlip(1, rng=0)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [
        padded[i : i + 5, j : j + 4][:, ::step] for i, j in np.ndindex(3, 3) for step in (1, -1)
    ]
    batch = np.broadcast_to(image, (1800, 5, 4, 2))
    actual = autodiff.to_host(layer(device(batch), training=True))
    counts = [(actual == crop).all(axis=(1, 2, 3)).sum() for crop in crops]
    assert sum(counts) == 1800
    assert 60 < min(counts) <= max(counts) < 140
    device.assert_close(layer(device(batch)), batch, 0)
    assert_close(layers.CropAndFlip(0, flip=False)(batch, training=True), batch, 0)
