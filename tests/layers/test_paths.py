"""A result does not depend on the code path that a size, a batch or a subclass selects."""

import numpy as np
import pytest

from orthoharm import autodiff, backend, layers
from orthoharm.tests.layers.attribute_cases import move_to_array_code
from orthoharm.tests.support import BASES, assert_close, draw_fragments, draw_normal

EXTREME_VALUES = [
    np.nan,
    np.inf,
    -np.inf,
    1e30,
    -1e30,
    10000.1,
    80.0,
    -80.0,
    12.0,
    -12.0,
    1e-30,
    0.0,
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluate_with_pullback(function, x):
    """Return the value, and the gradient for a cotangent that is the same in every example."""
    y, pullback = autodiff.vjp(function, x)
    cotangent = np.cos(np.arange(y.shape[-1], dtype=y.dtype, like=y)) + np.zeros_like(y)
    return y, pullback(cotangent)[0]


def assert_equal_where_finite(actual, expected, rtol=1e-4, atol=1e-5):
    """Assert that two trees are finite at the same indices, and close there."""
    for a, b in zip(*map(autodiff.tree_leaves, (actual, expected)), strict=True):
        a, b = (np.where(np.isfinite(x), x, np.nan) for x in map(backend.to_host, (a, b)))
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)


def assert_batch_independent(function, examples, batch):
    """Assert that each of `examples` has the same result alone as in a batch of size `batch`."""
    batched = evaluate_with_pullback(function, np.resize(examples, (batch, examples.shape[1])))
    for index, example in enumerate(examples):
        alone = evaluate_with_pullback(function, example[None])
        assert_equal_where_finite([x[index : index + 1] for x in batched], alone)


def make_extreme_examples(rng, width, index=0):
    """Return a row for each extreme value, placed at column `index`, and two constant rows."""
    examples = draw_normal(rng, len(EXTREME_VALUES), width)
    examples[:, index] = EXTREME_VALUES
    return np.float32([*examples, np.zeros(width), np.full(width, 0.1)])


@pytest.mark.parametrize("name", ["relu", "sigmoid", "softplus", "silu", "softmax", "log_softmax"])
def test_activation_kernels_equal_their_formulas(name, rng):
    assert_batch_independent(getattr(layers, name), make_extreme_examples(rng, 5), 14_000)


@pytest.mark.parametrize("target", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("loss", [layers.binary_cross_entropy, layers.mean_squared_error])
def test_loss_kernels_equal_their_formulas(loss, target):
    for value in EXTREME_VALUES:
        results = []
        for size in (511, 512):  # the kernels start at 512 elements
            x = np.full(size, value, np.float32)
            targets = np.full(size, target, np.float32)
            mean, gradient = autodiff.value_and_grad(loss)(x, targets)
            results.append((mean, size * gradient[0]))
        assert_equal_where_finite(results[0][0], results[1][0], atol=0)
        assert_equal_where_finite(results[0][1], results[1][1], atol=2e-7)


def test_binary_cross_entropy_is_accurate_for_large_logits():
    loss = layers.binary_cross_entropy(np.float32([20]), np.float32([1]))
    np.testing.assert_allclose(loss, np.exp(-20), rtol=1e-6)


def test_dense_kernels_equal_the_matrix_product(rng):
    layer = layers.Dense(40, 33, rng=0)
    examples = make_extreme_examples(rng, 40)
    assert_batch_independent(layer, examples, 200)
    assert_equal_where_finite(layer.frozen(np.float32)(examples), layer(examples), atol=1e-3)


@BASES
@pytest.mark.parametrize("index", [0, 3, 12])
def test_small_batch_and_batched_cg_kernels_agree(basis, index, rng):
    layer = layers.CGLayer((2, 2, 1), (2, 3, 1), basis=basis, rng=0)
    examples = make_extreme_examples(rng, 13, index)
    examples[5, index] = 30  # cancellation in the products of 10000.1 would exceed the tolerance

    def apply_layer(rows):
        return layer.apply_rows(rows, training=False).real

    assert_batch_independent(apply_layer, examples[[0, 1, 2, 5, 10, 11, 12, 13]], 70)


def test_tiled_mixing_equals_the_matrix_product(rng):
    layer = layers.DegreeMixing((0, 2), (0, 3), rng=0)

    def apply_layer(rows):
        return layers.to_rows(layer(layers.from_rows(rows, (0, 2))))

    assert_batch_independent(apply_layer, make_extreme_examples(rng, 6), 70)


@pytest.mark.parametrize("tau", [(5,), (2, 1)], ids=str)
def test_degree_norm_equals_its_formula_and_never_overflows_to_zero(tau, rng):
    norm = layers.DegreeNorm(tau)
    examples = make_extreme_examples(rng, 5)
    expected = evaluate_with_pullback(norm.apply_rows, move_to_array_code(examples))
    assert_equal_where_finite(evaluate_with_pullback(norm.apply_rows, examples), expected)
    assert np.isnan(norm.apply_rows(examples)[EXTREME_VALUES.index(1e30)]).all()


@pytest.mark.parametrize("iterations", [5, None])
@pytest.mark.parametrize(("offset", "scale"), [(1e4, 1), (10000.1, 0), (0, 0), (np.nan, 1)])
def test_whitening_kernels_equal_array_code(offset, scale, iterations, rng):
    layer = layers.Deconv2d(3, 2, 2, iterations=iterations, interval=2, warmup=0, rng=0)
    x = np.float32(offset + scale * draw_normal(rng, 9, 7, 7, 3))
    reference, images = move_to_array_code((layer, x))
    for training in (True, True, False):  # a refresh, a reuse, and the running averages
        expected = reference(images, training=training)
        assert_equal_where_finite(layer(x, training=training), expected, atol=1e-3)


def test_padding_skipped_by_the_stride_loses_no_precision(rng):
    x = np.float32(1e5 + draw_normal(rng, 9, 8, 8, 3))
    padded, unpadded = (layers.Deconv2d(3, 2, 2, stride=2, padding=p, rng=0) for p in ("same", 0))
    assert_close(padded(x, training=True), unpadded(x, training=True), 1e-5)


@pytest.mark.parametrize("batch", [1, 50])
@pytest.mark.parametrize("offset", [5, 1e5])
def test_frozen_deconvolution_matches_the_layer(offset, batch, rng):
    layer = layers.DeconvDense(8, 4, block=4, rng=0)
    x = np.float32(offset + draw_normal(rng, 50, 8))
    layer(x, training=True)
    frozen = layer.frozen(np.float32)
    expected = layer(x[:batch])
    layer(2 * x, training=True)
    assert_close(frozen(x[:batch]), expected, 1e-5)


def make_negated(base, *args, **options):
    """Return an instance of a subclass of `base` whose ``__call__`` negates the result."""

    class Negated(base):
        def __call__(self, x, /, *, training=None):
            return autodiff.tree_map(np.negative, super().__call__(x, training=training))

    return Negated(*args, **options)


@pytest.mark.parametrize("base", [layers.Dense, layers.DeconvDense])
def test_frozen_uses_an_overridden_call(base, rng):
    layer = make_negated(base, 3, 2, rng=0)
    x = draw_normal(rng, 5, 3, dtype=np.float32)
    frozen = layer.frozen(np.float32)
    layer.weight[:] = 0
    assert_close(frozen(x), -base(3, 2, rng=0)(x), 1e-6)


def test_fold_rejects_an_overridden_call():
    for layer in make_negated(layers.DeconvDense, 3, 2), make_negated(layers.Deconv2d, 3, 2, 1):
        with pytest.raises(TypeError, match="Negated overrides __call__"):
            layer.fold()


def test_apply_rows_uses_an_overridden_call(rng):
    rows = draw_normal(rng, 3, 8)
    expected = -layers.DegreeNorm((2, 2)).apply_rows(rows)
    assert_close(make_negated(layers.DegreeNorm, (2, 2)).apply_rows(rows), expected)
    expected = -layers.CGLayer((2, 2), (1, 3), rng=0).apply_rows(rows)
    assert_close(make_negated(layers.CGLayer, (2, 2), (1, 3), rng=0).apply_rows(rows), expected)


@BASES
def test_cg_layer_calls_a_custom_norm(basis, rng):
    fused, custom = (layers.CGLayer((2, 2), (1, 3), basis=basis, rng=0) for _ in range(2))
    custom.norm = make_negated(layers.FragmentNorm, custom.rule.tau)
    x = draw_fragments(rng, (2, 2), 5, basis=basis)
    assert_close(custom(x, training=True), [-y for y in fused(x, training=True)])


@pytest.mark.parametrize(
    ("activation", "tau"), [(layers.S2Activation, (2, 2)), (layers.SO3Activation, (2, 6))]
)
def test_activation_passes_training_to_its_sublayer(activation, tau, rng):
    class Scaling(layers.Layer):
        def __call__(self, x, /, *, training=None):
            return 2 * x if training else x

    x = draw_fragments(rng, tau, 3)
    assert_close(activation(Scaling())(x, training=True), [2 * part for part in x])
    assert_close(activation(Scaling(), lmax=0)(x), x[:1])


def test_extra_newton_schulz_steps_still_whiten_a_singular_covariance(device, rng):
    x = draw_normal(rng, 20, 9, 36)
    matrices = layers.covariance(x)
    roots = backend.to_host(layers.inverse_sqrt(device(np.float32(matrices)), 40)).astype(float)
    projections = roots.mT @ matrices @ roots
    assert_close(projections @ projections, projections, 1e-3)
