"""The layers of the Spherical CNN."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, layers, sphharm
from orthoharm.layers import strategies
from orthoharm.tests.support import PRECISIONS, assert_close, draw_fragments, get_tolerance

FILTERS = pytest.mark.parametrize("filters", ["local", "spectral"])
# The fragment counts of signals with two channels.
S2_TAU = [2, 2, 2, 2]
SO3_TAU = [2, 6, 10, 14]


def sample_signal(fragments, shape=None):
    """Return an SO(3) transform, and the samples of the signal on its grid."""
    so3 = sphharm.SO3Transform(len(fragments) - 1, shape=shape)
    return so3, so3.synthesize(sphharm.fragments_to_blocks(fragments, channels=True))


@FILTERS
@given(st.data(), strategies.rotations(), st.integers(0, 3))
def test_convolutions_and_batch_norm_commute_with_rotation(filters, data, rotation, lmax):
    for layer_type, tau in ((layers.S2Convolution, S2_TAU), (layers.SO3Convolution, SO3_TAU)):
        layer = layer_type(2, 3, lmax, filters=filters, rng=0)
        layers.assert_equivariant(layer, data.draw(strategies.fragments(tau)), rotation)
    norm = layers.SO3BatchNorm(2)
    x = draw_fragments(np.random.default_rng(lmax), SO3_TAU, 3)
    layers.assert_equivariant(lambda x: norm(x, training=True), x, rotation)


@FILTERS
def test_convolution_is_a_sum_of_correlations(filters, rng):
    layer = layers.SO3Convolution(2, 1, 3, filters=filters, rng=0)
    x = draw_fragments(rng, SO3_TAU)
    kernels = [(2 * l + 1) * w.reshape(2, 2 * l + 1, -1).mT for l, w in enumerate(layer.matrices)]
    blocks = sphharm.correlate_so3(sphharm.fragments_to_blocks(x, channels=True), kernels)
    assert_close(sphharm.fragments_to_blocks(layer(x)), [f.sum(axis=0) for f in blocks], 1e-6)
    layer = layers.S2Convolution(2, 1, 3, filters=filters, rng=0)
    x = draw_fragments(rng, S2_TAU)
    pair = (sphharm.from_fragments(parts, channels=True) for parts in (x, layer.matrices))
    assert_close(
        sphharm.fragments_to_blocks(layer(x)), sphharm.correlate_s2(*pair, channels=True), 1e-6
    )


def test_each_local_weight_samples_one_point_within_the_radius(rng):
    layer = layers.S2Convolution(1, 19, 1, radius=0.5, dtype=np.float64)
    layer.weights = [np.eye(19)[None]]
    s2 = sphharm.SphereTransform(1)
    coordinates = sphharm.to_fragments(s2.analyze(np.moveaxis(s2.points, -1, 0)))
    so3, samples = sample_signal(layer(coordinates))
    offsets = np.einsum("bagji,jpbag->pbagi", so3.rotations, samples)
    assert_close(offsets, np.broadcast_to(offsets[:, :1, :1, :1], offsets.shape))
    assert_close(np.sort(offsets[:, 0, 0, 0, 2]), np.cos(np.repeat([0.5, 0.25, 0], [12, 6, 1])))

    layer = layers.SO3Convolution(1, 1, 2, dtype=np.float64)
    x = draw_fragments(rng, [1, 3, 5])
    layer.weights = [np.eye(114, 1, -1)[None]]  # the pole, rotated by 60 degrees
    assert_close(sample_signal(layer(x))[1], np.roll(sample_signal(x)[1], -1, axis=-1))


@pytest.mark.parametrize("batch", [1, 4])
def test_batch_norm_standardises_the_samples(batch, rng):
    norm = layers.SO3BatchNorm(2, eps=0, dtype=np.float64)
    x = draw_fragments(rng, SO3_TAU, batch)
    norm.gain = np.array([2.0, 3])
    norm.bias = np.array([5.0, -1])
    so3, samples = sample_signal(norm(x, training=True))
    mean, square = (np.einsum("ncbag,b->c", samples**k, so3.weights) / batch for k in (1, 2))
    assert_close([mean, square - mean**2], [norm.bias, norm.gain**2])
    assert_close(sample_signal(norm(x))[1], samples, 0.02)


@pytest.mark.parametrize(
    ("layer_type", "tau"), [(layers.S2Activation, S2_TAU), (layers.SO3Activation, SO3_TAU)]
)
def test_activations_are_exact_for_squares_and_converge_for_relu(layer_type, tau, rng):
    x = draw_fragments(rng, tau, 5)
    rotation = Rotation.random(rng=rng)
    layers.assert_equivariant(layer_type(np.square, lmax=6, oversampling=1), x)
    assert_close(layer_type(np.negative)(x), [-part for part in x])

    def compute_equivariance_error(layer):
        actual, _ = autodiff.ravel(layer(sphharm.rotate_fragments(x, rotation)))
        expected, _ = autodiff.ravel(sphharm.rotate_fragments(layer(x), rotation))
        return np.linalg.norm(actual - expected) / np.linalg.norm(actual)

    assert (
        compute_equivariance_error(layer_type(oversampling=4))
        < 0.01
        < compute_equivariance_error(layer_type(oversampling=1))
        < 0.3
    )


def test_pooling_matches_the_mean_and_maximum_of_samples(rng):
    x = draw_fragments(rng, SO3_TAU, 3)
    so3, samples = sample_signal(x, (40, 80, 80))
    assert_close(layers.so3_pool(x), np.einsum("ncbag,b->nc", samples, so3.weights))
    assert layers.so3_pool(x, "max") == pytest.approx(samples.max(axis=(2, 3, 4)), rel=0.15)


def build_mixed_network(filters, dtype):
    """Build a network that alternates between spherical and CG layers."""
    options = {"dtype": dtype, "rng": 0}
    return layers.Sequential(
        layers.S2Activation(np.square, oversampling=2),
        layers.S2Convolution(2, 2, 2, filters=filters, **options),
        layers.SO3BatchNorm(2, dtype=dtype),
        layers.CGLayer([2, 6, 10], [1, 3], normalize=False, **options),
        layers.SO3Convolution(1, 3, 1, filters=filters, **options),
        layers.SO3Activation(np.square, lmax=0),
        layers.so3_pool,
    )


@FILTERS
def test_mixed_network_is_invariant_and_twice_differentiable(filters, rng):
    net = build_mixed_network(filters, np.float64)
    x = draw_fragments(rng, S2_TAU, 3)
    layers.assert_invariant(net, x)
    autodiff.check_gradients(lambda net, x: net(x, training=True), net, x, order=2)


@PRECISIONS
@pytest.mark.parametrize("batch", [(), (0,), (2, 9)])
@pytest.mark.narrow_vectors
def test_every_device_and_batch_shape(dtype, batch, device, rng):
    net = build_mixed_network("local", dtype)
    x = draw_fragments(rng, S2_TAU, 18, dtype=dtype)
    example_count = int(np.prod(batch))
    batched = [part[:example_count].reshape(batch + part.shape[1:]) for part in x]
    expected = net(x)[:example_count].reshape(*batch, 3)
    device.assert_close(device(net)(device(batched)), expected, get_tolerance(dtype))


@pytest.mark.parametrize(
    ("make_layer", "tau", "message"),
    [
        (lambda: layers.SO3Convolution(2, 2, 3), S2_TAU, r"SO\(3\) with 2 channels"),
        (lambda: layers.S2Convolution(3, 2, 3), S2_TAU, "sphere with 3 channels"),
        (lambda: layers.S2Convolution(2, 2, 4), S2_TAU, "reads degrees to 4; got 0 to 3"),
        (lambda: layers.S2Convolution(2, 2, 3, filters="spectral", radius=1), S2_TAU, "no radius"),
        (lambda: layers.SO3Activation(oversampling=0.5), SO3_TAU, "oversampling"),
        (lambda: layers.SO3Activation(3), SO3_TAU, "callable"),
    ],
)
def test_invalid_input_is_rejected(make_layer, tau, message, rng):
    with pytest.raises((ValueError, TypeError), match=message):
        make_layer()(draw_fragments(rng, tau))
