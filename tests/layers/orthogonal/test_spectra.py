import functools

import numpy as np
import pytest
from hypothesis import given
from scipy.linalg import svdvals

from orthoharm import autodiff, layers
from orthoharm.tests.layers.conv.cases import (
    MODES,
    build_circular_matrix,
    build_dense_matrix,
    generate_convolutions,
    generate_kernels,
    generate_pairs,
)
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance

IMAGE_SHAPE = 13, 12  # with two channels, large enough for Lanczos iteration


@given(generate_kernels(), generate_pairs(1, 5))
def test_circular_spectrum_matches_dense_svd(case, output_shape):
    kernel, options = case
    image_shape = np.multiply(output_shape, options["stride"])
    actual = layers.conv_singular_values(kernel, image_shape, mode="circular", **options)
    assert_close(actual, svdvals(build_circular_matrix(kernel, image_shape, **options)))


@MODES
@given(generate_convolutions())
def test_spectrum_matches_dense_svd_for_any_padding_and_size(mode, case):
    kernel, image_shape, options = case
    actual = layers.conv_singular_values(kernel, image_shape, mode=mode, **options)
    assert_close(actual, svdvals(build_dense_matrix(kernel, image_shape, mode=mode, **options)))


@PRECISIONS
@MODES
@pytest.mark.parametrize(("outputs", "stride"), [(3, 1), (7, 2)])
def test_largest_values_on_every_device(dtype, mode, outputs, stride, device, rng):
    kernel = draw_normal(rng, 3, 2, 2, outputs, dtype=dtype)
    options = {"mode": mode, "stride": (stride,) * 2}
    matrix = build_dense_matrix(kernel, IMAGE_SHAPE, padding="same", **options)
    expected = svdvals(matrix)[:4].astype(dtype)
    actual = layers.conv_singular_values(device(kernel), IMAGE_SHAPE, count=4, **options)
    device.assert_close(actual, expected, get_tolerance(dtype))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(("outputs", "groups"), [(2, 1), (8, 2)])
def test_count_selects_largest_values_of_full_spectrum(count, outputs, groups, device, rng):
    def differentiate_sum(kernel, requested_count):
        options = {"mode": "circular", "groups": groups, "count": requested_count}
        return autodiff.value_and_grad(
            lambda k: layers.conv_singular_values(k, (8, 7), **options)[:count].sum()
        )(kernel)

    kernel = draw_normal(rng, 3, 3, 3, outputs)
    device.assert_close(differentiate_sum(device(kernel), count), differentiate_sum(kernel, None))


def test_lanczos_finds_every_copy_of_a_repeated_value(rng):
    channel_kernel = draw_normal(rng, 3, 3, 1, 1)
    channel_matrix = build_dense_matrix(channel_kernel, (7, 6), padding="same")
    expected = svdvals(channel_matrix)[:2].repeat(8)[:10]
    actual = layers.conv_singular_values(channel_kernel * np.eye(8), (7, 6), mode="zeros", count=10)
    assert_close(actual, expected)


@pytest.mark.parametrize("noise", [1e-8, 1e-5])
def test_lanczos_converges_for_clustered_values_of_nearly_orthogonal_kernel(noise, rng):
    kernel = layers.orthogonal_kernel(4, 4, 3, dtype=float, rng=0) + noise * draw_normal(
        rng, 3, 3, 4, 4
    )
    actual = layers.conv_singular_values(kernel, (9, 9), mode="zeros", count=2)
    assert_close(actual, svdvals(build_dense_matrix(kernel, (9, 9), padding="same"))[:2], 2e-6)


@given(generate_convolutions())
def test_bound_is_at_least_spectral_norm(case):
    kernel, image_shape, options = case
    for k in (kernel, abs(kernel), kernel[:1, :1].astype(np.float32)):
        bound = layers.conv_norm_bound(k, image_shape, **options)
        assert bound.dtype == k.dtype
        assert float(bound) >= svdvals(build_dense_matrix(k, image_shape, **options))[0]


def test_bound_is_tight_on_large_images_and_accounts_for_wraparound(device):
    box = device(np.ones((3, 3, 1, 1)))
    norm = layers.conv_spectral_norm(box, (30, 30), mode="zeros")
    assert float(norm) == pytest.approx((1 + 2 * np.cos(np.pi / 31)) ** 2)
    assert float(layers.conv_norm_bound(box, (30, 30))) == pytest.approx(9)
    difference = device(np.array([1.0, 0, -1]).reshape(1, 3, 1, 1))  # vanishes with a period of 2
    assert float(layers.conv_norm_bound(difference, (1, 2))) == pytest.approx(3**0.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda k: layers.conv_singular_values(k, (4, 6), 2, mode="circular"),
        lambda k: layers.conv_spectral_norm(k, (3, 4), mode="zeros"),
        lambda k: layers.conv_spectral_norm(k, IMAGE_SHAPE, mode="zeros"),
        lambda k: layers.conv_norm_bound(k, (4, 5)),
    ],
)
def test_gradients(function, device, rng):
    autodiff.check_gradients(function, device(draw_normal(rng, 3, 3, 2, 3)))


@MODES
@pytest.mark.parametrize("scale", [0, 2])
def test_repeated_largest_value_has_subgradient(mode, scale, rng):
    def compute_norm(kernel):
        return layers.conv_spectral_norm(kernel, IMAGE_SHAPE, mode=mode)

    kernel = scale * layers.orthogonal_kernel(2, 2, 3, dtype=np.float64, rng=0)
    value, gradient = autodiff.value_and_grad(compute_norm)(kernel)
    # A subgradient g of a norm has <g, kernel> == norm(kernel), and <g, k> <= norm(k) for all k.
    assert [value, np.vdot(gradient, kernel)] == pytest.approx([scale, scale])
    for other in (gradient, gradient + draw_normal(rng, *kernel.shape) / 100):
        assert np.vdot(gradient, other) <= compute_norm(other) + 1e-9


@pytest.mark.parametrize(
    ("entry", "size", "options", "message"),
    [
        (1, 64, {"mode": "zeros"}, "limit is 4,096.*count="),
        (1, 10**6, {"mode": "circular"}, "GB"),
        (1, 10**6, {"mode": "zeros", "count": 1}, "GB"),
        (1, 2, {"mode": "circular", "count": 17}, "count=17 exceeds the 16 singular values"),
        (np.nan, 2, {"mode": "circular"}, "NaN"),
    ],
)
def test_invalid_input_raises(entry, size, options, message):
    with pytest.raises(ValueError, match=message):
        layers.conv_singular_values(np.full((3, 3, 4, 4), entry), (size, size), **options)


def test_second_derivative_is_correct_or_raises(rng):
    kernel = draw_normal(rng, 3, 3, 2, 2)
    for mode in ("circular", "zeros"):
        norm = functools.partial(layers.conv_spectral_norm, image=(3, 3), mode=mode)
        autodiff.check_gradients(norm, kernel, order=2)
    gradient = autodiff.grad(lambda k: layers.conv_spectral_norm(k, (16, 16), mode="zeros"))
    with pytest.raises(TypeError, match="Lanczos iteration have first derivatives only"):
        autodiff.grad(lambda k: gradient(k).sum())(kernel)
