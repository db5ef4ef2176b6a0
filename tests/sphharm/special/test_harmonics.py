import numpy as np
import pytest
import scipy.special
from hypothesis import given

from orthoharm import autodiff, sphharm
from orthoharm.layers import strategies
from orthoharm.tests.support import BASES, PRECISIONS, assert_close, draw_normal, get_tolerance

POLES = np.array([[0.0, 0, 1], [0, 0, -2]])


@pytest.mark.parametrize("lmax", [0, 2, 16, 25])
def test_both_bases_match_scipy(lmax, rng):
    vectors = np.concatenate([rng.standard_normal((50, 3)), POLES, np.eye(3)])
    x, y, z = vectors.T[..., None]
    l, m = sphharm.degrees_and_orders(lmax)
    angles = np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)
    assert_close(
        sphharm.harmonics(lmax, vectors, "complex"), scipy.special.sph_harm_y(l, m, *angles), 1e-13
    )
    nonnegative_orders = (
        np.where(m, np.sqrt(2), 1) * (-1.0) ** m * scipy.special.sph_harm_y(l, abs(m), *angles)
    )
    assert_close(
        sphharm.harmonics(lmax, vectors),
        np.where(m < 0, nonnegative_orders.imag, nonnegative_orders.real),
        1e-13,
    )


@pytest.mark.parametrize(
    ("theta", "m"), [(0.38, 735), (0.38, 0), (1.5, 1990), (0.01, 15), (2.9, 400)]
)
def test_degree_2000_matches_exact_arithmetic(theta, m):
    mpmath = pytest.importorskip("mpmath")
    values = sphharm.harmonics(2000, [np.sin(theta), 0, np.cos(theta)])
    with mpmath.workdps(40):
        exact = mpmath.spherharm(2000, m, theta, 0, maxprec=40_000, maxterms=10**5).real
    assert np.isfinite(values).all()
    assert values[2000 * 2001 + m] == pytest.approx(
        float(exact) * (np.sqrt(2) * (-1) ** m if m else 1), abs=1e-10
    )


@PRECISIONS
def test_addition_theorem_holds_at_the_largest_degree(dtype):
    vectors = np.array([[0.3, 0.22, 0.93], [1e-3, 0, 1], [1, 1, 0.01]], dtype)
    last_degree = sphharm.harmonics(3000, vectors)[:, 3000**2 :]
    np.testing.assert_allclose(
        (last_degree**2).sum(axis=1, dtype=float), 6001 / (4 * np.pi), 100 * get_tolerance(dtype)
    )


@given(strategies.rotations())
def test_harmonics_are_rotation_equivariant(rotation):
    vectors = np.random.default_rng(0).standard_normal((4, 3))
    rotated = sphharm.harmonics(8, rotation.apply(vectors))
    assert_close(rotated, sphharm.rotate(sphharm.harmonics(8, vectors), rotation), 1e-13)


@BASES
def test_derivatives_including_at_the_poles(basis, rng):
    vectors = np.concatenate([rng.standard_normal((3, 3)), POLES])
    autodiff.check_gradients(lambda v: sphharm.harmonics(5, v, basis), vectors, order=3)


@PRECISIONS
@pytest.mark.parametrize("lmax", [0, 1, 2, 3, 17, 127])
@pytest.mark.narrow_vectors
def test_tile_kernels_match_the_scalar_kernel_for_any_batch_size(lmax, dtype, rng):
    vectors = rng.standard_normal((70, 3)).astype(dtype)
    vectors[[20, 41, 42]] *= np.array([[0], [1e-25], [1e25]], dtype)
    expected = sphharm.harmonics(128, vectors)[:, : (lmax + 1) ** 2]
    for count in (1, 15, 16, 17, 33, 70):
        assert_close(
            sphharm.harmonics(lmax, vectors[:count]), expected[:count], get_tolerance(dtype)
        )


@PRECISIONS
@pytest.mark.parametrize("lmax", [1, 6, 17])
def test_result_is_bitwise_independent_of_the_thread_partition(lmax, dtype, rng, monkeypatch):
    vectors = rng.standard_normal((205, 3)).astype(dtype)
    expected = sphharm.harmonics(lmax, vectors)
    monkeypatch.setattr("orthoharm.backend.parallel.pool._TASK_COST", 1)
    np.testing.assert_array_equal(sphharm.harmonics(lmax, vectors), expected)


@PRECISIONS
@pytest.mark.parametrize("lmax", [0, 1, 2, 5])
def test_gradient_is_independent_of_the_rest_of_the_batch(lmax, dtype, rng):
    vectors = draw_normal(rng, 70, 3, dtype=dtype)
    g = draw_normal(rng, 70, (lmax + 1) ** 2, dtype=dtype)

    def compute_vjp(rows):
        return autodiff.vjp(lambda v: sphharm.harmonics(lmax, v), vectors[rows])[1](g[rows])[0]

    assert_close(
        compute_vjp(slice(None)), np.array(list(map(compute_vjp, range(70)))), get_tolerance(dtype)
    )


def test_single_precision_is_accurate_near_the_poles(rng):
    vectors = (rng.standard_normal((500, 3)) * [0.05, 0.05, 1]).astype(np.float32)
    for lmax in (16, 40, 130):
        assert_close(
            sphharm.harmonics(lmax, vectors).astype(float),
            sphharm.harmonics(lmax, vectors.astype(float)),
            3e-5,
        )


def test_zero_vector_has_only_degree_zero_and_a_zero_gradient():
    assert not sphharm.harmonics(30, [0, 0, 0])[1:].any()
    assert_close(sphharm.harmonics(3, [0, 0, 0]), np.eye(16)[0] / np.sqrt(4 * np.pi))
    gradient = autodiff.grad(lambda v: sphharm.harmonics(3, v).sum())
    assert not gradient(np.zeros(3)).any()
    assert np.isfinite(autodiff.grad(lambda v: gradient(v).sum())(np.zeros(3))).all()


def test_extreme_and_nan_components():
    vectors = np.array([[3e38, 3e38, 0], [1e-45, 1e-45, 0], [1, 1, 0]], np.float32)
    values = sphharm.harmonics(2, vectors)
    assert_close(values, values[[2, 2, 2]], 1e-6)
    for axis in range(3):
        assert np.isnan(sphharm.harmonics(1, np.roll([np.nan, 0, 0], axis))).any()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_harmonics_are_independent_of_vector_length(scale, rng):
    value_and_grad = autodiff.value_and_grad(lambda v: sphharm.harmonics(4, v).sum())
    vector = rng.standard_normal(3)
    value, gradient = value_and_grad(scale * vector)
    assert_close((value, scale * gradient), value_and_grad(vector))


@BASES
@PRECISIONS
@pytest.mark.parametrize("batch", [(), (0,), (2, 300)])
@pytest.mark.narrow_vectors
def test_every_device_and_batch_shape(basis, dtype, batch, device, rng):
    def compute_value_and_vjp(vectors):
        values, pullback = autodiff.vjp(
            lambda v: sphharm.harmonics(6, v[..., ::-1], basis), vectors
        )
        return values, pullback(values + 1)

    vectors = draw_normal(rng, *batch, 3, dtype=dtype)
    assert compute_value_and_vjp(vectors)[0].real.dtype == dtype
    device.assert_close(
        compute_value_and_vjp(device(vectors)), compute_value_and_vjp(vectors), get_tolerance(dtype)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, [0, 0, 1]), "lmax must be non-negative"),
        ((3001, [0, 0, 1]), "at most 3000"),
        ((2, np.ones((3, 2))), r"\(\.\.\., 3\); got \(3, 2\)"),
        ((2, [0, 0, 1j]), "must be real"),
        ((2, [0, 0, 1], "Real"), "basis must be one of"),
        ((3000, np.broadcast_to(1.0, (10**6, 3))), "GB"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sphharm.harmonics(*arguments)
