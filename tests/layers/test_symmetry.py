"""`assert_equivariant` and `assert_invariant` detect even small violations of symmetry."""

import numpy as np
import pytest

from orthoharm import layers
from orthoharm.tests.support import BASES, PRECISIONS, draw_fragments

SYMMETRY_VIOLATIONS = {
    "a bias": lambda y: y + 1e-2,
    "a pointwise nonlinearity": np.tanh,
    "reversed orders": lambda y: y[..., ::-1],
    "a non-invariant norm": lambda y: y / abs(y).std(axis=-1, keepdims=True),
    "nan": lambda y: y * np.nan,
}


@BASES
@PRECISIONS
@pytest.mark.parametrize("violate", SYMMETRY_VIOLATIONS.values(), ids=SYMMETRY_VIOLATIONS)
def test_error_names_the_non_equivariant_degree(violate, basis, dtype, rng):
    layer = layers.CGLayer((2, 2, 2), (2, 2, 2), basis=basis, rng=0)
    x = draw_fragments(rng, (2, 2, 2), 5, basis=basis, dtype=dtype)
    layers.assert_equivariant(layer, x)
    with pytest.raises(AssertionError, match="not equivariant in degree 2"):
        layers.assert_equivariant(lambda x: [*layer(x)[:2], violate(layer(x)[2])], x, basis=basis)


def test_tolerance_is_relative_to_each_degree(rng):
    with pytest.raises(AssertionError, match="degree 1"):
        layers.assert_equivariant(
            lambda x: [1e12 * x[0], abs(x[1])], draw_fragments(rng, (1, 1), 3)
        )


def test_constant_offset_does_not_inflate_the_invariance_tolerance(rng, device):
    x = device(rng.standard_normal((6, 9)))
    layers.assert_invariant(lambda x: 1e4 + (x**2).sum(axis=-1), x)
    layers.assert_invariant(lambda x: (x**2).sum(axis=-1, keepdims=True), x[0])
    with pytest.raises(AssertionError, match="not invariant"):
        layers.assert_invariant(lambda x: 1e4 + (x**2).sum(axis=-1) + 1e-7 * x[:, 3], x)


def test_assertion_does_not_modify_state(rng):
    norm = layers.FragmentNorm((2, 2))
    layers.assert_equivariant(lambda x: norm(x, training=True), draw_fragments(rng, (2, 2), 3))
    assert norm.mean_square.value[1] == 0
