"""grad, value_and_grad, vjp, stop_gradient and remat."""

from dataclasses import dataclass

import numpy as np
import pytest

from orthoharm import autodiff
from orthoharm.autodiff import grad, remat, value_and_grad, vjp
from orthoharm.tests.support import assert_close, trace_memory


def test_gradients_have_the_structure_and_dtype_of_the_arguments():
    def compute_loss(tree, scale, *, power):
        return scale * np.sum(tree["a"][0] ** power) + tree["b"]

    tree = {"a": [np.ones(2, np.float32), np.ones(1, complex)], "b": 3, "name": "x"}
    value, (grad_tree, grad_scale) = value_and_grad(compute_loss, (0, -1))(tree, 2.0, power=3)
    assert (value, grad_scale, grad_tree["name"]) == (7, 2, "x")
    assert_close(grad_tree, [np.full(2, 6, np.float32), np.zeros(1, complex), np.float64(1)])


def test_gradients_do_not_share_memory():
    a, b = grad(lambda a, b: np.sum(a + b), (0, 1))(np.ones(2), np.ones(2))
    a *= 2
    assert (a.tolist(), b.tolist()) == ([2, 2], [1, 1])


def test_any_byte_order_is_accepted():
    assert grad(lambda x: np.sum(x**2))(np.arange(2, dtype=">f4")).tolist() == [0, 2]


def test_auxiliary_outputs_are_untraced():
    gradient, aux = grad(lambda x: (x**2, {"twice": 2 * x, "note": "hi"}), has_aux=True)(3.0)
    assert (gradient, aux) == (6, {"twice": 6, "note": "hi"})
    assert isinstance(aux["twice"], np.float64)


def test_stop_gradient_hides_a_value_from_every_tape():
    def compute_loss(x):
        constant = autodiff.stop_gradient(x)
        product = np.sum(x * x * constant)
        constant[:] = 0
        return product

    assert grad(lambda x: grad(compute_loss)(x).sum())(np.array([3.0])).tolist() == [6]


def test_a_pullback_is_unaffected_by_writes_to_its_input_and_output():
    x = np.array([1.0, 2.0])
    y, pullback = vjp(lambda x: np.exp(x * x), x)
    expected = 2 * x * y
    x[:] = y[:] = 0
    for _ in range(2):
        assert_close(pullback(np.ones(2)), expected)


@dataclass
class UnsupportedContainer:
    x: np.ndarray


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(np.sin)(np.ones(2)), r"real scalar.*shape \(2,\)"),
        (lambda: grad(lambda x: 1j * x)(1.0), "real scalar.*complex"),
        (lambda: grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: grad(np.sin, has_aux=True)(1.0), "pair"),
        (lambda: grad(np.sin, 1)(1.0), "argnums"),
        (lambda: grad(np.add, (0, 0))(1.0, 2.0), "distinct"),
        (
            lambda: grad(lambda p: p[0].x.sum())([UnsupportedContainer(np.ones(2))]),
            "got UnsupportedContainer",
        ),
        (lambda: vjp(UnsupportedContainer, np.ones(2)), "got UnsupportedContainer"),
        (lambda: vjp(np.sin, np.ones(2))[1](np.ones((2, 2))), "cotangent has shape"),
    ],
)
def test_invalid_calls_raise_specific_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_remat_keeps_derivatives_through_arguments_and_closures(rng, device):
    def compute_loss(wrap, x, w):
        inner = wrap(lambda x: {"y": np.tanh(x @ w), "same": x, "unused": x * 2})
        outer = wrap(lambda x: inner(inner(x)["y"])["y"] + inner(x)["same"])
        return np.sum(outer(x) ** 2)

    x, w = rng.standard_normal((2, 3, 3))
    expected = grad(compute_loss, (1, 2))(lambda f: f, x, w)
    device.assert_close(grad(compute_loss, (1, 2))(remat, *device((x, w))), expected)
    autodiff.check_gradients(lambda x, w: compute_loss(remat, x, w), *device((x, w)), order=2)


def test_remat_saves_memory():
    def apply_sines(x):
        for _ in range(15):
            x = np.sin(x)
        return x

    def measure_peak_bytes(block):
        def compute_loss(x):
            for _ in range(15):
                x = block(x)
            return x.sum()

        with trace_memory() as trace:
            grad(compute_loss)(np.ones(20_000))
        return trace.peak

    assert measure_peak_bytes(remat(apply_sines)) < measure_peak_bytes(apply_sines) / 5


def test_remat_updates_state_once_and_replays_what_it_read():
    cell = autodiff.State(1.0)

    @remat
    def scale_by_counter(x):
        cell.value = cell.value + 1
        return x * cell.value

    assert grad(lambda x: scale_by_counter(remat(scale_by_counter)(x)))(1.0) == 6
    assert cell.value == 3


def test_remat_rejects_a_nondeterministic_function(rng):
    with pytest.raises(ValueError, match="random numbers"):
        grad(remat(lambda x: np.sum(x * rng.random(3))))(np.ones(3))


@pytest.mark.parametrize("wrap", [remat, lambda function: remat(remat(function))])
@pytest.mark.parametrize("index", [0, slice(1)])
def test_remat_rejects_a_changed_constant_that_leaves_the_result_unchanged(wrap, index):
    def compute_loss(x):
        buffer = np.ones(1)
        loss = wrap(lambda x: np.sum(x * buffer[index]))(x)
        buffer[:] = 2
        return loss

    with pytest.raises(ValueError, match="other constants"):
        grad(compute_loss)(np.zeros(2))


def test_remat_compares_results_that_hold_an_infinity():
    offsets = iter([0.0, 1.0])
    shift = autodiff.primitive(lambda x: x + next(offsets)).define_adjoints(lambda g, out, x: g)
    x = np.array([-np.inf, 0.0])
    assert grad(lambda x: remat(np.negative)(x)[1])(x).tolist() == [0, -1]
    with pytest.raises(ValueError, match="another result"):
        grad(lambda x: remat(shift)(x)[1])(x)
