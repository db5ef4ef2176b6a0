"""The Clebsch-Gordan product, its fusion rule, and the layers built on them."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthoharm import autodiff, layers, sphharm
from orthoharm.layers import CGLayer, FusionRule, cg_product, strategies
from orthoharm.tests.support import (
    BASES,
    PRECISIONS,
    assert_close,
    draw_fragments,
    get_tolerance,
    trace_memory,
)

PAPER_TAU = (12, 7, 6, 5, 4, 4, 4, 4, 3, 3, 3)


def compute_reference_product(rule, x, y, basis):
    """Compute the product with one einsum per channel."""
    dtype = x[0].dtype
    parts = []
    for l in range(rule.lmax + 1):
        channels = [np.zeros((*x[0].shape[:-2], 0, 2 * l + 1), dtype)]
        for l1, a, l2, b in rule.channels(l).tolist():
            table = sphharm.clebsch_gordan_table(l1, l2, l, basis).astype(dtype)
            channels.append(
                np.einsum("...i,...j,ijk", x[l1][..., [a], :], y[l2][..., [b], :], table)
            )
        parts.append(np.concatenate(channels, axis=-2))
    return parts


def compute_value_and_vjp(function, *args):
    """Return the value of `function`, and its pullback of a cotangent derived from that value."""
    out, pullback = autodiff.vjp(function, *args)
    return out, pullback(autodiff.tree_map(np.cos, autodiff.tree_map(np.real, out)))


def apply_unfused(layer, x, training):
    """Apply the product, the normalisation and the mixing of a CGLayer as separate steps."""
    mixing = layers.DegreeMixing(layer.rule.tau, layer.tau_out, basis=layer.basis)
    mixing.weights = layer.weights
    options = {"channel_pairs": layer.rule.channel_pairs, "degree_pairs": layer.rule.degree_pairs}
    product = cg_product(x, lmax=layer.rule.lmax, basis=layer.basis, **options)
    return mixing(layer.norm(product, training=training) if layer.norm else product)


@BASES
@given(data=st.data())
@pytest.mark.narrow_vectors
def test_product_and_gradients_match_einsum(basis, data):
    batch = (data.draw(st.integers(0, 19)),)
    lmax = data.draw(st.integers(0, 5))
    factors = st.lists(strategies.taus(3, 3), min_size=1, max_size=2)
    rule = FusionRule(*data.draw(factors), lmax=lmax)
    args = [
        data.draw(strategies.fragments(tau, batch=batch, basis=basis))
        for tau in (rule.left, rule.right)
        if tau
    ]
    expected = compute_value_and_vjp(
        lambda *xs: compute_reference_product(rule, xs[0], xs[-1], basis), *args
    )
    assert_close(
        compute_value_and_vjp(lambda *xs: cg_product(*xs, lmax=lmax, basis=basis), *args), expected
    )


@BASES
@PRECISIONS
@given(data=st.data())
@pytest.mark.narrow_vectors
def test_fused_layer_matches_unfused_steps(basis, dtype, data):
    tau_in = data.draw(strategies.taus(4, 7))
    tau_out = data.draw(strategies.taus(5, 5))
    options = data.draw(
        st.fixed_dictionaries(
            {
                "channel_pairs": st.sampled_from(["all", "matching"]),
                "degree_pairs": st.sampled_from(["all", "sparse"]),
                "normalize": st.booleans(),
            }
        )
    )
    if options["channel_pairs"] == "matching":
        tau_in = tuple(max(tau_in) * bool(count) for count in tau_in)
    layer = CGLayer(tau_in, tau_out, basis=basis, dtype=dtype, rng=0, **options)
    training = data.draw(st.booleans())
    x = data.draw(strategies.fragments(tau_in, basis=basis, dtype=dtype))
    expected = compute_value_and_vjp(
        lambda layer, x: apply_unfused(layer, x, training), copy.deepcopy(layer), x
    )
    assert_close(
        compute_value_and_vjp(lambda layer, x: layer(x, training=training), layer, x),
        expected,
        20 * get_tolerance(dtype),
    )


@BASES
@PRECISIONS
@pytest.mark.parametrize(
    ("tau", "batch"),
    [(PAPER_TAU, 1), (PAPER_TAU, 37), ((17, 0, 9), 3), ((3, 2), 8300), ((2, 1), 0)],
)
def test_large_and_ragged_sizes_on_every_device(basis, dtype, tau, batch, device, rng):
    layer = CGLayer(tau, tau, basis=basis, dtype=dtype, rng=0)
    x = draw_fragments(rng, tau, batch, basis=basis, dtype=dtype)
    expected = compute_value_and_vjp(
        lambda layer, x: apply_unfused(layer, x, True), copy.deepcopy(layer), x
    )
    for function in (CGLayer.__call__, apply_unfused):
        actual = compute_value_and_vjp(
            lambda layer, x, f=function: f(layer, x, training=True), *device((layer, x))
        )
        device.assert_close(actual, expected, 10 * get_tolerance(dtype))


@BASES
@given(data=st.data())
def test_each_layer_is_equivariant(basis, data):
    tau = data.draw(strategies.taus())
    rotation = data.draw(strategies.rotations())
    x = data.draw(strategies.fragments(tau, basis=basis))
    layer = CGLayer(tau, data.draw(strategies.taus()), basis=basis, rng=0)
    norm = layers.FragmentNorm(tau)
    for function in (
        lambda x: cg_product(x, basis=basis, degree_pairs="sparse"),
        lambda x: cg_product(x, x[:2], basis=basis),
        lambda x: layer(x, training=True),
        lambda x: norm(x, training=True),
        layers.DegreeNorm(tau),
        layers.DegreeMixing(tau, tau[::-1], basis=basis, rng=0),
    ):
        layers.assert_equivariant(function, x, rotation, basis=basis)


@BASES
@pytest.mark.parametrize("batch", [1, 20])
def test_derivatives_to_third_order(basis, batch, device, rng):
    x, y = device([draw_fragments(rng, tau, batch, basis=basis) for tau in ((2, 3, 1), (1, 2))])
    layer = device(CGLayer((2, 3, 1), (2, 0, 1, 2), basis=basis, rng=0))
    layer(x, training=True)
    autodiff.check_gradients(lambda layer, x: layer(x, training=False), layer, x, order=3)
    autodiff.check_gradients(lambda x, y: cg_product(x, y, basis=basis), x, y, order=2)
    autodiff.check_gradients(layers.DegreeNorm((2, 3, 1)), x, order=2)


def test_rule_counts_each_distinct_product_once(rng):
    rule = FusionRule((2, 3, 2), lmax=4)
    for l, part in enumerate(cg_product(draw_fragments(rng, rule.left, 200), lmax=4)):
        assert np.linalg.matrix_rank(part[..., 0]) == rule.tau[l] == len(rule.channels(l))
    x = draw_fragments(rng, rule.left, 200)
    full_product = cg_product(x, x, lmax=4)
    assert tuple(np.linalg.matrix_rank(part[..., 0]) for part in full_product) == rule.tau


def test_sparse_degree_pairs_are_a_minimum_spanning_tree_plus_the_diagonal():
    rule = FusionRule((1,) * 5, lmax=4, channel_pairs="matching", degree_pairs="sparse")
    pairs = {(l1, l2) for l1, _, l2, _ in rule.channels(2).tolist()}
    assert pairs == {(2, 0), (2, 1), (3, 1), (4, 2), (1, 1), (2, 2), (3, 3), (4, 4)}


def test_normalised_channels_have_unit_mean_square(rng):
    x = [1e3 * part for part in draw_fragments(rng, (2, 3), 50)]
    norm = layers.FragmentNorm((2, 3), momentum=0)
    for part in norm(x, training=True):
        np.testing.assert_allclose((part**2).mean(axis=(0, 2)), 1, rtol=1e-3)
    first_mean_square = norm.mean_square.value[0]
    norm([3 * part for part in x], training=True)
    assert_close(norm.mean_square.value[0], 5 * first_mean_square)
    for part in layers.DegreeNorm((2, 3))([x[0] * 0 + 900, x[1]]):
        np.testing.assert_allclose((part**2).mean(axis=(1, 2)), 1, rtol=1e-2)


def test_normalisation_does_not_amplify_vanishing_products(rng):
    scalar, vector = draw_fragments(rng, (1, 1), 30, dtype=np.float32)
    parallel = np.concatenate([vector, 0.3 * vector], axis=1)  # cross product: rounding error
    layer = CGLayer((1, 2), (2, 2), rng=0)
    layers.assert_equivariant(lambda x: layer(x, training=True), [scalar, parallel])


def test_zero_input_has_finite_gradients():
    x = [np.zeros((4, 2, 1)), np.zeros((4, 2, 3))]
    stack = layers.Sequential(CGLayer((2, 2), (2, 2), rng=0), layers.DegreeNorm((2, 2)))
    results = compute_value_and_vjp(lambda stack, x: stack(x, training=True), stack, x)
    assert np.isfinite(autodiff.ravel(results)[0]).all()


def test_layer_does_not_allocate_the_product(rng):
    layer = CGLayer(PAPER_TAU, PAPER_TAU, rng=0)
    x = draw_fragments(rng, PAPER_TAU, 1000, dtype=np.float32)
    product_bytes = 4 * 1000 * sum(count * (2 * l + 1) for l, count in enumerate(layer.rule.tau))
    compute_value_and_vjp(
        lambda layer, x: layer(x, training=True), layer, [part[:20] for part in x]
    )
    with trace_memory() as trace:
        compute_value_and_vjp(lambda layer, x: layer(x, training=True), layer, x)
    assert trace.peak < product_bytes / 5


def test_any_stride_byte_order_and_precision_of_input(rng):
    layer = CGLayer((2, 2), (1, 2), rng=0)
    x = draw_fragments(rng, (2, 2), 40)
    strided = [np.asfortranarray(part).astype(">f8")[::-2] for part in x]
    for part in strided:
        part.flags.writeable = False
    assert_close(layer(strided), [part[::-2] for part in layer(x)])
    assert layer([part.astype(int) for part in x])[0].dtype == np.float64
    assert_close(pickle.loads(pickle.dumps(layer))(x), layer(x))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_complex_layer_accepts_a_real_or_complex_dtype(dtype):
    assert CGLayer((1,), (1,), basis="complex", dtype=dtype).weight.dtype == np.complex128


def test_apply_rows_matches_call(rng):
    layer = CGLayer((2, 2), (1, 2), rng=0)
    x = draw_fragments(rng, (2, 2), 5)
    assert_close(layers.from_rows(layer.apply_rows(layers.to_rows(x)), (1, 2)), layer(x))


def test_nan_does_not_propagate_to_other_examples(rng):
    layer = CGLayer((3, 2), (2, 2), rng=0)
    x = draw_fragments(rng, (3, 2), 20)
    x[1][7] = np.nan
    assert np.isnan(layers.to_rows(layer(x))).any(axis=1).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(x[:1]), "degrees 0 to 1; got 0 to 0"),
        (lambda f, x: f([x[0], x[1][:, :1]]), r"degree 1 need shape \(3, 2, 3\); got \(3, 1, 3\)"),
        (lambda f, x: f([x[0], x[1][:2]]), "degree 1 need shape"),
        (lambda f, x: f([1j * part for part in x]), "basis='complex'"),
        (lambda f, x: f.apply_rows(np.ones((3, 7))), r"\(examples, 8\)"),
        (lambda f, x: autodiff.vjp(lambda f: f(x), f), "training=True or training=False"),
        (lambda f, x: CGLayer((2, -1), (1,)), "non-negative; got -1"),
        (lambda f, x: CGLayer(4, 4), "one count of channels per degree"),
        (lambda f, x: CGLayer((2, 3), (1,), channel_pairs="matching"), "equally many"),
        (lambda f, x: CGLayer((10**6, 10**6), (1, 1)), "GB"),
        (lambda f, x: cg_product([np.ones((1, 2 * l + 1)) for l in range(100)]), "GB|the limit"),
        (lambda f, x: cg_product(x, lmax=-1), "lmax"),
    ],
)
def test_invalid_input_is_rejected(call, message, rng):
    with pytest.raises((ValueError, TypeError), match=message):
        call(CGLayer((2, 2), (1, 2), rng=0), draw_fragments(rng, (2, 2), 3))


def test_device_mismatch_error_names_both_devices(device, rng):
    if device.name == "numpy":
        pytest.skip("needs a second device")
    with pytest.raises(TypeError, match="the layer is on cpu but its input is on"):
        CGLayer((2, 2), (1, 2))(device(draw_fragments(rng, (2, 2), 3)))
