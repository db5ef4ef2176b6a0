"""Dense layers at sizes that use the GEMM kernels, normal samples, and Sequential."""

import functools

import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import example, given
from hypothesis import strategies as st

from orthoharm import autodiff, backend, layers
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance


def make_dense(rng, in_features, out_features, dtype):
    layer = layers.Dense(in_features, out_features, dtype=dtype, rng=rng)
    layer.bias = draw_normal(rng, out_features, dtype=dtype)
    return layer


@PRECISIONS
@given(sizes=st.lists(st.integers(40, 150), min_size=3, max_size=3), order=st.sampled_from("CF"))
@example(sizes=[25, 1500, 17], order="C")
@example(sizes=[700, 3, 131], order="F")
@example(sizes=[700, 400, 2], order="C")
@example(sizes=[250, 260, 270], order="C")
@example(sizes=[270, 260, 250], order="C")
@pytest.mark.narrow_vectors
def test_dense_and_its_adjoints_match_matmul(sizes, order, dtype):
    row_count, in_features, out_features = sizes
    rng = np.random.default_rng(0)
    layer = make_dense(rng, in_features, out_features, dtype)
    weight = layer.weight
    x = draw_normal(rng, row_count, in_features, dtype=dtype).copy(order)
    g = draw_normal(rng, row_count, out_features, dtype=dtype)
    y, pullback = autodiff.vjp(lambda layer, x: layer(x), layer, x)
    expected = x @ weight + layer.bias, x.T @ g, g.sum(axis=0), g @ weight.T
    assert_close((y, pullback(g)), expected, get_tolerance(dtype))
    for prefix_length in (0, 1, 5, row_count):
        assert_close(
            layer.frozen(dtype)(x[:prefix_length]),
            expected[0][:prefix_length],
            get_tolerance(dtype),
        )


def test_dense_has_second_derivatives_and_batch_axes(device, rng):
    layer = make_dense(rng, 70, 65, np.float64)
    x = draw_normal(rng, 2, 33, 70)
    device.assert_close(device(layer)(device(x)), x @ layer.weight + layer.bias)
    autodiff.check_gradients(lambda f, x: np.tanh(f(x)), device(layer), device(x), order=2)


def test_row_is_independent_of_other_rows_and_thread_count(rng):
    layer = make_dense(rng, 300, 290, np.float32)
    x = draw_normal(rng, 250, 300, dtype=np.float32)
    with backend.limit_threads(1):
        expected = layer(x)
    x[20] = np.nan
    np.testing.assert_array_equal(layer(x)[21:], expected[21:])
    np.testing.assert_array_equal(layer.frozen(np.float32)(x[7:10]), expected[7:10])


def test_frozen_layer_rejects_a_wrong_shape_or_dtype(rng):
    frozen = make_dense(rng, 3, 2, np.float32).frozen(np.float32)
    for x in (np.ones((20, 4), np.float32), np.ones((20, 3)), np.ones(3, np.float32)):
        with pytest.raises(TypeError, match=r"\(n, 3\) of float32"):
            frozen(x)


def test_sigmoid_is_accurate_in_the_negative_tail():
    x = np.array([-700.0, -40, -1])
    np.testing.assert_allclose(layers.sigmoid(x), scipy.special.expit(x), rtol=1e-14)


@PRECISIONS
def test_normal_samples_are_independent_and_keyed_by_example_index(dtype, device):
    stream = layers.RandomStream()
    like = device(np.empty((4, 5000), dtype))
    stream.seek(0, np.array([3, 9, 4, 1]))
    samples, next_samples = (backend.to_host(stream.normal(like)) for _ in range(2))
    assert scipy.stats.kstest(samples.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(np.concatenate([samples, next_samples])) - np.eye(8)).max() < 0.05
    stream.seek(0, np.array([1, 9]))
    device.assert_close(stream.normal(like[:2]), samples[[3, 1]].astype(dtype), 1e-6)


@pytest.mark.parametrize("wrap", [autodiff.remat, functools.partial])
def test_sequential_rejects_a_layer_wrapped_in_a_function(wrap):
    assert layers.Sequential(wrap(np.tanh))(np.zeros(1)) == 0
    with pytest.raises(TypeError, match="hide its parameters"):
        layers.Sequential(wrap(layers.Dense(2, 2)))
