"""The checkers must reject derivatives that are slightly wrong."""

import numpy as np
import pytest

from orthoharm import autodiff
from orthoharm.autodiff import assert_adjoint, check_gradients
from orthoharm.tests.support import draw_normal


def make_sine_primitive(rule):
    return autodiff.primitive(np.sin).define_adjoints(lambda g, y, x: rule(g, x))


@pytest.mark.parametrize("size", [4, 10_000])
@pytest.mark.parametrize(
    "rule",
    [
        lambda g, x: g * np.cos(x).conj() * 1.0001,
        lambda g, x: g * np.cos(x),
        lambda g, x: (g * np.cos(x).conj())[::-1],
        lambda g, x: g * np.cos(x).conj() * (np.arange(len(x)) > 0),
        lambda g, x: np.cos(x).conj(),
        lambda g, x: 0 * g,
        lambda g, x: np.nan * g,
    ],
    ids=["scale", "conjugate", "order", "one element", "no cotangent", "zero", "nan"],
)
def test_wrong_first_derivatives_fail(rule, size, rng):
    x = draw_normal(rng, size, kind="complex")
    check_gradients(make_sine_primitive(lambda g, x: g * np.cos(x).conj()), x)
    with pytest.raises(AssertionError, match="derivative 1 is wrong"):
        check_gradients(make_sine_primitive(rule), x)


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, x: g * np.cos(autodiff.stop_gradient(x)),
        lambda g, x: autodiff.stop_gradient(g) * np.cos(x),
    ],
)
def test_wrong_second_derivatives_fail(rule, rng):
    check_gradients(make_sine_primitive(rule), rng.random(3))
    with pytest.raises(AssertionError, match="derivative 2 is wrong"):
        check_gradients(make_sine_primitive(rule), rng.random(3), order=2)


def test_a_small_argument_is_not_hidden_by_a_large_one(rng):
    wrong_sine = make_sine_primitive(lambda g, x: 2 * g * np.cos(x))
    with pytest.raises(AssertionError, match="array 1"):
        check_gradients(lambda a, b: np.sum(1e3 * a) + 1e-3 * wrong_sine(b), rng.random(3), 0.5)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_step_size_scales_with_the_input(scale, rng):
    check_gradients(np.log, (scale * (1 + rng.random(3))).astype(np.float32), order=2)


def test_assert_adjoint_accepts_only_the_conjugate_transpose(rng, device):
    matrix, x = device([draw_normal(rng, 4, 4, kind="complex"), np.zeros(4, complex)])
    assert_adjoint(lambda u: matrix @ u, lambda v: matrix.conj().T @ v, x)
    for wrong_matrix in (matrix.T, matrix.conj(), (1 + 1e-8) * matrix.conj().T):
        with pytest.raises(AssertionError, match="not adjoint"):
            assert_adjoint(
                lambda u: matrix @ u, lambda v, wrong_matrix=wrong_matrix: wrong_matrix @ v, x
            )
