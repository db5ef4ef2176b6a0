"""The kernels of the activations, the softmax and the losses."""

import numpy as np
import pytest
import scipy.special
from scipy.special import expit

from orthoharm import autodiff, layers
from orthoharm.layers._basic import pointwise_cpu
from orthoharm.tests.support import PRECISIONS, assert_close, normal, run_python, tolerance

SLOPES = {
    pointwise_cpu.RELU: (lambda x: np.maximum(x, 0), lambda x: x > 0),
    pointwise_cpu.SIGMOID: (expit, lambda x: expit(x) * expit(-x)),
    pointwise_cpu.SOFTPLUS: (scipy.special.softplus, expit),
    pointwise_cpu.SILU: (lambda x: x * expit(x), lambda x: expit(x) * (1 + x * expit(-x))),
}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(pointwise_cpu, "_LEAST", 1)


@PRECISIONS
@pytest.mark.parametrize("kind", SLOPES)
@pytest.mark.narrow_vectors
def test_activations_give_the_direct_sums(kind, dtype, rng):
    (value, slope), info = SLOPES[kind], np.finfo(dtype)
    extremes = [0, np.nan, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal, -1e4]
    sweep = np.linspace(-1, 1, 20_001) * np.log(info.tiny)
    for x in (np.array(extremes, dtype), sweep.astype(dtype), 3 * normal(rng, 1031, dtype=dtype)):
        g, exact, ulp = normal(rng, len(x), dtype=dtype), x.astype(float), float(info.eps)
        with np.errstate(all="ignore"):
            y, pulled = value(exact), g * slope(exact)
        found = pointwise_cpu.activate(kind, x)
        np.testing.assert_allclose(found, y, 4 * ulp, info.tiny * ulp)
        cancels = kind in (pointwise_cpu.SIGMOID, pointwise_cpu.SILU)  # in 1 - y, and near a root
        found, floor = (
            pointwise_cpu.activate_adjoint(kind, x, found, g),
            1 if cancels else info.tiny,
        )
        np.testing.assert_allclose(found, pulled, 6 * ulp, 4 * ulp * floor)


@PRECISIONS
def test_the_sigmoid_underflows_gradually(dtype):
    least = np.finfo(dtype).smallest_subnormal
    x = np.linspace(np.log(least) - 3, np.log(least) + 12, 999, dtype=dtype)
    found = pointwise_cpu.activate(pointwise_cpu.SIGMOID, x)
    np.testing.assert_allclose(found, np.exp(x.astype(float)), 0, least)


@PRECISIONS
@pytest.mark.parametrize("shape", [(3, 1), (7, 3), (2, 5, 16), (9, 37), (2, 70_001)])
@pytest.mark.narrow_vectors
def test_the_softmax_gives_the_direct_sums(shape, dtype, rng):
    x, g = normal(rng, 2, *shape, dtype=dtype)
    x = 5 * x - 1000
    log_p = scipy.special.log_softmax(x.astype(float), axis=-1)
    p = np.exp(log_p)
    for logarithm, y, pulled in (
        (False, p, p * (g - (g * p).sum(-1, keepdims=True))),
        (True, log_p, g - p * g.sum(-1, float, keepdims=True)),
    ):
        found = pointwise_cpu.softmax(x, logarithm)
        ulp = np.finfo(dtype).eps
        np.testing.assert_allclose(found, y, 40 * ulp, 4 * ulp * logarithm)
        found = pointwise_cpu.softmax_adjoint(found, g, logarithm)
        assert_close(found, pulled.astype(dtype), tolerance(dtype))


@pytest.mark.parametrize("logarithm", [False, True])
def test_the_softmax_keeps_masks_and_spreads_nan_within_a_row(logarithm):
    inf, nan = np.inf, np.nan
    x = np.array([[0, -inf, 0], [1, nan, 2], [1, inf, 2], [-inf] * 3, [-1e308, 1e308, 0]])
    half, bad = np.log(0.5), [nan] * 3
    log_p = np.array([[half, -inf, half], bad, bad, bad, [-inf, 0, -1e308]])
    found = pointwise_cpu.softmax(x, logarithm)
    np.testing.assert_allclose(found, log_p if logarithm else np.exp(log_p), 1e-15)


@PRECISIONS
@pytest.mark.parametrize("shape", [(1,), (3, 7), (5, 1027)])
@pytest.mark.narrow_vectors
def test_losses_give_the_direct_sums(shape, dtype, at_any_size, rng):
    x, targets = 30 * normal(rng, *shape, dtype=dtype).T, rng.random(shape).astype(dtype).T
    for loss, each in (
        (layers.mean_squared_error, lambda x, t: (x - t) ** 2),
        (layers.binary_cross_entropy, lambda x, t: np.logaddexp(0, x) - x * t),
    ):
        expected = autodiff.value_and_grad(lambda x, t, f=each: f(x, t).mean(), (0, 1))(x, targets)
        assert_close(autodiff.value_and_grad(loss, (0, 1))(x, targets), expected, tolerance(dtype))
        assert np.isnan(loss(np.where(x == x.max(), np.nan, x), targets))


@pytest.mark.parametrize(
    "function",
    [
        *(layers.relu, layers.sigmoid, layers.softplus, layers.silu),
        *(layers.softmax, layers.log_softmax, lambda x: layers.softmax(x, axis=0)),
        lambda x: layers.cross_entropy(x, [4, 0, 0], smoothing=0.2) ** 2,
        lambda x: layers.mean_squared_error(x, x[::-1] ** 2) ** 2,
        lambda x: layers.binary_cross_entropy(x, layers.sigmoid(x[::-1])) ** 2,
    ],
)
def test_kernels_and_array_code_agree_and_have_higher_derivatives(function, monkeypatch, rng):
    def both_ways(x):
        y, pullback = autodiff.vjp(function, x)
        return y, pullback(np.cos(y))

    expected = both_ways(x := normal(rng, 5, 3).T)
    monkeypatch.setattr(pointwise_cpu, "_LEAST", 1)
    monkeypatch.setattr(layers._basic.activations, "_LARGE_RELU", 0)
    assert_close(both_ways(x), expected)
    autodiff.check_gradients(function, x, order=3)


def test_small_inputs_compile_nothing():
    script = """
    import numpy as np
    from orthoharm import autodiff, layers

    x = np.ones((8, 10))
    autodiff.grad(lambda x: layers.cross_entropy(layers.silu(x), np.arange(8)))(x)
    layers.binary_cross_entropy(layers.relu(x), layers.softmax(x))
    print(sum(len(getattr(x, "signatures", ())) for x in vars(layers._basic.pointwise_cpu).values()))
    """
    assert run_python(script) == "0\n"
