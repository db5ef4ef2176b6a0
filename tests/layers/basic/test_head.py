"""Dense layers, batch norm, dropout, activations and losses."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from orthoharm import autodiff, layers
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance

ORACLES = {
    layers.relu: lambda x: x * (x > 0),
    layers.sigmoid: scipy.special.expit,
    layers.softplus: scipy.special.softplus,
    layers.silu: lambda x: x * scipy.special.expit(x),
    layers.softmax: scipy.special.softmax,
    layers.log_softmax: scipy.special.log_softmax,
}


def build_head(dtype=np.float32):
    return layers.Sequential(
        layers.BatchNorm(3, dtype=dtype),
        layers.Dense(3, 8, dtype=dtype, rng=0),
        layers.silu,
        layers.Dropout(0.3, rng=0),
        layers.Dense(8, 4, bias=False, dtype=dtype, rng=1),
    )


@pytest.mark.parametrize("function", ORACLES)
def test_activations_match_scipy_without_overflow(function, device):
    x = np.array([-1e4, -3, 0, 0.5, 1e4])
    device.assert_close(function(device(x)), ORACLES[function](x), 1e-15)
    autodiff.check_gradients(function, device(np.array([-3, 0.1, 2])), order=2)


def test_losses_match_their_definitions(rng):
    logits = rng.standard_normal((2, 5, 3))
    labels = rng.integers(3, size=(2, 5))
    p = rng.random((2, 5, 3))
    log_p = scipy.special.log_softmax(logits, axis=-1)
    for smoothing in (0, 0.2):
        target = (1 - smoothing) * np.eye(3)[labels] + smoothing / 3
        assert_close(
            layers.cross_entropy(logits, labels, smoothing=smoothing), -(target * log_p).sum() / 10
        )
    q = scipy.special.expit(logits)
    assert_close(
        layers.binary_cross_entropy(logits, p), -np.mean(p * np.log(q) + (1 - p) * np.log(1 - q))
    )
    assert layers.mean_squared_error([1j, 3], [0, 1]) == 2.5
    assert layers.accuracy([[0, 1], [1, 0], [np.nan, 0], [2, 1]], [1, 1, 0, 0]) == 0.5
    assert (
        layers.cross_entropy([[0, -np.inf]], [0]) == layers.cross_entropy(np.ones((0, 3)), []) == 0
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: layers.cross_entropy(x, [0, 3]), r"0\.\.2.*got 3"),
        (lambda x: layers.cross_entropy(x, [-1, 0]), "got -1"),
        (lambda x: layers.cross_entropy(x, [0.0, 1.0]), "integers"),
        (lambda x: layers.cross_entropy(x, [[0], [1]]), r"\(2, 3\) and \(2, 1\)"),
        (lambda x: layers.mean_squared_error(x[:, :1], [0, 1]), r"\(2,\).*\(2, 1\)"),
        (lambda x: layers.binary_cross_entropy(x, 255 * x), r"\[0, 1\]"),
        (lambda x: layers.Dense(4, 2)(x), r"Dense needs shape \(\.\.\., 4\); got \(2, 3\)"),
        (lambda x: layers.Dropout(1.0), "rate"),
        (lambda x: layers.Dense(3, 3, dtype=int), "float32 or float64"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((2, 3)))


def test_batch_norm_standardises_and_stores_running_moments(rng):
    norm = layers.BatchNorm(3, eps=0)
    x = 5 + 2 * rng.standard_normal((4, 6, 3))
    assert_close(norm(x, training=True), scipy.stats.zscore(x, axis=(0, 1)))
    assert_close(norm(x), scipy.stats.zscore(x, axis=(0, 1), ddof=1))
    for small_batch in (x[0, :1], x[:0]):
        assert_close(norm(small_batch, training=True), norm(small_batch))


def test_dropout_preserves_the_mean_and_draws_independent_masks():
    dropout = layers.Dropout(0.25, rng=0)
    x = np.ones((300, 300))
    first = dropout(x, training=True)
    second = dropout(x, training=True)
    assert set(first.ravel()) == {0, 4 / 3}
    moments = [first.mean(), (first * second).mean(), (first[1:] * first[:-1]).mean()]
    assert moments == pytest.approx([1] * 3, abs=0.01)
    assert dropout(x) is x


def test_samples_are_uniform_and_keyed_by_example_index():
    stream = layers.RandomStream(0)
    assert scipy.stats.kstest(stream.uniform(np.empty(100_000)), "uniform").pvalue > 1e-3
    stream.seek(1, np.array([4, 9, 2]))
    samples = stream.uniform(np.empty((3, 5)))
    stream.seek(1, np.array([2, 4]))
    assert_close(stream.uniform(np.empty((2, 5))), samples[[2, 0]], 0)


def test_gradients_in_training(rng):
    labels = rng.integers(4, size=6)
    autodiff.check_gradients(
        lambda net, x: layers.cross_entropy(net(x, training=True), labels, smoothing=0.1),
        build_head(),
        draw_normal(rng, 6, 3),
        order=2,
    )


@PRECISIONS
def test_rematerialised_training_is_the_same_on_every_device(dtype, device, rng):
    def train_and_evaluate(net, x, wrap):
        loss = wrap(lambda net: layers.cross_entropy(net(x, training=True), np.arange(4)))
        return [autodiff.value_and_grad(loss)(net) for _ in range(2)], net(x)

    x = draw_normal(rng, 4, 3, dtype=dtype)
    expected = train_and_evaluate(build_head(dtype), x, lambda f: f)
    device.assert_close(
        train_and_evaluate(*device((build_head(dtype), x)), autodiff.remat),
        expected,
        get_tolerance(dtype),
    )


def test_training_is_required_only_when_parameters_are_differentiated():
    net = layers.Sequential(layers.Dense(3, 3), layers.Dropout())
    x = np.ones((2, 3))
    with pytest.raises(ValueError, match="Dropout acts differently"):
        autodiff.grad(lambda net: net(x).sum())(net)
    _, returned = autodiff.grad(lambda net: (0.0, net), has_aux=True)(net)
    assert_close(returned(x), net(x))
    assert_close(
        autodiff.grad(lambda x: net(x).sum())(x)[0], net.steps[0].weight.sum(axis=1, dtype=float)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("shape", [(9001, 2), (301, 5, 13), (0, 3)])
@pytest.mark.narrow_vectors
def test_segment_sum_of_long_segments_matches_add_at(shape, dtype, rng):
    values = draw_normal(rng, *shape, dtype=dtype)
    segment_count = min(shape[0], 40)
    segments = 2 * rng.integers(20, size=len(values))
    expected = np.zeros((segment_count, *shape[1:]), dtype)
    np.add.at(expected, segments, values)
    total, pullback = autodiff.vjp(
        lambda x: autodiff.segment_sum(x, segments, segment_count), values
    )
    np.testing.assert_array_equal(total, expected)
    np.testing.assert_array_equal(pullback(total)[0], expected[segments])
