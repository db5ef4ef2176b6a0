"""Convolutions of images with outliers, and of sequences that are long or have long kernels."""

import functools
from unittest import mock

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from orthoharm import autodiff, layers
from orthoharm.layers._conv import im2col_gemm, implicit_gemm, primitives
from orthoharm.tests.layers.conv.cases import (
    MODES,
    assume_kernel_fits,
    compute_value_and_vjp,
    convolve_directly,
    generate_pairs,
)
from orthoharm.tests.support import assert_close, draw_normal, trace_memory


def compute_value_and_gradients(x, kernel, grad_y, mode):
    """Return the convolution, both gradients computed jointly, and each computed separately."""
    convolve = functools.partial(layers.conv2d, padding="same", mode=mode)
    y, pullback = autodiff.vjp(convolve, x, kernel)
    (grad_x,) = autodiff.vjp(lambda x: convolve(x, kernel), x)[1](grad_y)
    (grad_kernel,) = autodiff.vjp(lambda kernel: convolve(x, kernel), kernel)[1](grad_y)
    return y, *pullback(grad_y), grad_x, grad_kernel


def assert_outlier_is_local(x, kernel, grad_y, mode, target, index, value):
    """Setting ``target[index] = value`` changes no result that is independent of that entry."""
    inputs = [np.float64(a) for a in (x, kernel, grad_y)]
    probe = inputs[0 if target is x else 2]
    before = compute_value_and_gradients(*inputs, mode)
    probe[index] += 1
    after = compute_value_and_gradients(*inputs, mode)
    target[index] = value
    for actual, old, new in zip(
        compute_value_and_gradients(x, kernel, grad_y, mode), before, after, strict=True
    ):
        scale = abs(old).max()
        is_independent = abs(new - old) < 1e-12 * max(scale, 1)
        assert is_independent.any()
        np.testing.assert_allclose(actual[is_independent], old[is_independent], atol=1e-5 * scale)
        if np.isnan(value):
            assert np.isnan(actual[~is_independent]).all()


@MODES
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e20, -9999.0])
@given(st.sampled_from([3, 5]), st.tuples(*(st.integers(0, n - 1) for n in (3, 9, 10, 19))))
def test_outlier_changes_only_windows_that_contain_it(mode, value, kernel_size, index):
    rng = np.random.default_rng(0)
    x, grad_y = np.float32(draw_normal(rng, 2, 3, 9, 10, 19))
    kernel = np.float32(draw_normal(rng, kernel_size, kernel_size, 19, 19))
    assert_outlier_is_local(x, kernel, grad_y, mode, (x, grad_y)[sum(index) % 2], index, value)


@pytest.mark.parametrize(
    ("scale", "fill_value", "fraction"),
    [(1, 1e20, 0.97), (1, -999, 0.1), (0, 1e20, 0.02), (1e-10, -1, 0.1), (1e4, 1e9, 0.1)],
)
def test_windows_between_many_fill_values_stay_accurate(scale, fill_value, fraction, rng):
    x = np.float32(scale * draw_normal(rng, 2, 12, 12, 16))
    kernel = np.float32(draw_normal(rng, 3, 3, 16, 16))
    expected = convolve_directly(x, kernel)[:, :3, :3]
    is_missing = rng.random(x.shape[:3]) < fraction
    is_missing[:, :5, :5] = False
    is_missing[:, 5, 5] = True
    x[is_missing] = fill_value
    np.testing.assert_allclose(layers.conv2d(x, kernel)[:, :3, :3], expected, atol=1e-4 * scale)


def test_masked_fill_value_does_not_change_gradients(rng):
    x, grad_y = np.float32(draw_normal(rng, 2, 2, 12, 12, 16))
    kernel = np.float32(draw_normal(rng, 3, 3, 16, 16))
    grad_y[1, 5:8, 5:8] = 0
    expected = compute_value_and_gradients(x, kernel, grad_y, "zeros")[1:]
    x[1, 6, 6] = 1e20
    assert_close(compute_value_and_gradients(x, kernel, grad_y, "zeros")[1:], expected, 1e-5)


@pytest.mark.parametrize("kind", ["normal", "bytes", "sparse", "zero", "offset", "tiny", "huge"])
@pytest.mark.narrow_vectors
def test_images_without_outliers_are_not_recomputed(kind, rng):
    x = np.float32(draw_normal(rng, 4, 16, 16, 16))
    kernel = np.float32(draw_normal(rng, 3, 3, 16, 16))
    is_foreground = x[..., :1] > 0
    x = {
        "normal": x,
        "bytes": np.float32(rng.integers(256, size=x.shape) * is_foreground),
        "sparse": np.maximum(x - 2, 0),
        "zero": 0 * x,
        "offset": x + 1e5,
        "tiny": 1e-12 * x,
        "huge": 1e12 * x,
    }[kind]
    with mock.patch.object(implicit_gemm, "build_stencils", side_effect=AssertionError):
        y = compute_value_and_gradients(x, kernel, x, "zeros")[0]
    assert_close(y, convolve_directly(x, kernel, padding="same"), 1e-5)


@MODES
@given(
    generate_pairs(1, 9),
    generate_pairs(1, 5),
    generate_pairs(1, 4),
    generate_pairs(0, 11) | st.just("same"),
    generate_pairs(1, 4),
    st.sampled_from([1, 100, 1000]),
)
@pytest.mark.narrow_vectors
def test_stencils_and_tiled_im2col_match_reference(
    mode, image_shape, kernel_shape, stride, padding, dilation, chunk_size
):
    assume_kernel_fits(image_shape, kernel_shape, padding, dilation)
    rng = np.random.default_rng(0)
    x = draw_normal(rng, 2, *image_shape, 4)
    kernel = draw_normal(rng, *kernel_shape, 2, 6)

    def compute_results(convolve):
        options = {"dilation": dilation, "groups": 2}
        return compute_value_and_vjp(
            lambda x, k: convolve(x, k, stride, padding, mode, **options), x, kernel
        )

    expected = compute_results(convolve_directly)
    assert_close(compute_results(layers.conv2d), expected)
    with (
        mock.patch.object(primitives, "_select_cpu_algorithm", return_value=im2col_gemm),
        mock.patch.object(im2col_gemm, "_HOST_CHUNK_ELEMENTS", chunk_size),
    ):
        assert_close(compute_results(layers.conv2d), expected)


def test_tiled_im2col_on_every_device(device, rng):
    x = draw_normal(rng, 2, 5, 6, 2)
    kernel = draw_normal(rng, 3, 2, 2, 3)
    expected = compute_value_and_vjp(
        lambda x, k: convolve_directly(x, k, padding="same"), x, kernel
    )
    with mock.patch.object(im2col_gemm, "_GPU_CHUNK_ELEMENTS", 50):
        actual = compute_value_and_vjp(
            lambda x, k: layers.conv2d(x, k, 1, "same"), *device((x, kernel))
        )
    device.assert_close(actual, expected)


def measure_peak_bytes(function, size):
    """Return the peak memory of ``function(size)``, after a small call has loaded its kernels."""
    function(size // 20)
    with trace_memory() as trace:
        function(size)
    return trace.peak


@pytest.mark.parametrize(
    ("mode", "tap_count"), [("zeros", 401), ("circular", 401), ("circular", 801)]
)
def test_long_convolution_needs_no_table_of_positions_times_taps(mode, tap_count, rng):
    x = draw_normal(rng, 20_000, 1)
    kernel = draw_normal(rng, tap_count, 1, 1)

    def convolve_prefix(length):
        return compute_value_and_vjp(
            lambda x, k: layers.conv1d(x, k, 1, "same", mode), x[:length], kernel
        )[0]

    assert (
        measure_peak_bytes(convolve_prefix, len(x)) < 8 * len(x) * tap_count * 0.6
    )  # less than one such table
    padded = np.pad(x[:, 0], tap_count // 2, "wrap" if mode == "circular" else "constant")
    assert_close(
        convolve_prefix(len(x))[:, 0], scipy.signal.correlate(padded, kernel[:, 0, 0], "valid")
    )


@pytest.mark.parametrize("pool", [layers.max_pool2d, layers.average_pool2d])
def test_long_pooling_window_has_bounded_memory_at_second_order(pool, rng):
    x = draw_normal(rng, 1, 20_000, 1)
    gradient = autodiff.grad(lambda x: np.sum(pool(x, (1, 301), 1, "same") ** 2))
    assert (
        measure_peak_bytes(lambda length: compute_value_and_vjp(gradient, x[:, :length]), 20_000)
        < 20e6
    )


def test_max_pooling_above_stencil_table_limit(rng):
    x = draw_normal(rng, 1, 1200, 1)
    gradient = autodiff.grad(lambda x: layers.max_pool2d(x, (1, 1101), 1, "same").sum())(x)
    argmax = [max(i - 550, 0) + x[0, max(i - 550, 0) : i + 551].argmax() for i in range(1200)]
    np.testing.assert_array_equal(gradient.ravel(), np.bincount(argmax, minlength=1200))


def test_long_deconvolution_has_bounded_memory(rng):
    x = draw_normal(rng, 1, 1, 30_000, 1)

    def train_layer(length):
        layer = layers.Deconv2d(1, 2, (1, 101), sampling=1, interval=2, warmup=0, rng=0)
        for _ in range(2):  # a refresh and a reuse
            compute_value_and_vjp(lambda x, layer=layer: layer(x, training=True), x[:, :, :length])

    assert measure_peak_bytes(train_layer, 30_000) < 18e6  # the patches would take 24 MB
