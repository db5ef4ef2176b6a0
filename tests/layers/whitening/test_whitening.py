import h5py
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from orthoharm import autodiff, layers
from orthoharm.tests.layers.conv.cases import compute_value_and_vjp
from orthoharm.tests.layers.whitening.cases import compute_reference_root
from orthoharm.tests.support import (
    PRECISIONS,
    assert_close,
    draw_normal,
    get_tolerance,
    trace_memory,
)


def make_symmetric_matrix(rng, values):
    """Return a random symmetric matrix with the eigenvalues `values`."""
    axes = np.linalg.qr(draw_normal(rng, len(values), len(values)))[0]
    return axes * values @ axes.T


@PRECISIONS
@pytest.mark.parametrize("iterations", [None, 15])
def test_root_and_gradient_satisfy_defining_equations(dtype, iterations, device, rng):
    a = np.stack([make_symmetric_matrix(rng, values) for values in ([1, 2, 3, 9], [1, 1, 4, 4])])
    roots = np.stack([np.linalg.inv(scipy.linalg.sqrtm(x)) for x in a])
    g = draw_normal(rng, 2, 4, 4)
    gradients = [
        scipy.linalg.solve_sylvester(z, z, -z @ z @ (h + h.T) / 2 @ z @ z)
        for z, h in zip(roots, g, strict=True)
    ]
    actual, pullback = autodiff.vjp(
        lambda a: layers.inverse_sqrt(a, iterations), device(a.astype(dtype))
    )
    expected = [roots.astype(dtype), np.array(gradients, dtype)]
    device.assert_close(
        [actual, *pullback(device(g.astype(dtype)))], expected, get_tolerance(dtype)
    )


@pytest.mark.parametrize(("size", "iterations"), [(5, 1), (5, 2), (5, 5), (301, 5)])
def test_newton_schulz_matches_coupled_iteration(size, iterations, rng):
    a = make_symmetric_matrix(rng, np.geomspace(1e-4, 1, size))
    expected = compute_value_and_vjp(lambda a: compute_reference_root((a + a.T) / 2, iterations), a)
    assert_close(compute_value_and_vjp(lambda a: layers.inverse_sqrt(a, iterations), a), expected)


def test_second_derivative_is_correct_or_raises(rng):
    a = make_symmetric_matrix(rng, [1, 1, 3])
    autodiff.check_gradients(lambda a: layers.inverse_sqrt(a, 4), a, order=2)
    with pytest.raises(TypeError, match="first derivatives only"):
        autodiff.check_gradients(layers.inverse_sqrt, a, order=2)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("iterations", [4 + round(1.23 * np.log(4e4)), 100])
def test_newton_schulz_converges_and_stays_converged(scale, iterations, rng):
    a = scale * make_symmetric_matrix(rng, np.geomspace(1e-4, 1, 300))
    root = layers.inverse_sqrt(a.astype(np.float32), iterations).astype(float)
    assert_close(root @ a @ root, np.eye(300), 1e-2)


@PRECISIONS
def test_root_of_singular_matrix_stays_bounded(dtype, rng):
    x = draw_normal(rng, 20, 300, dtype=dtype)
    a = layers.covariance(x)
    assert_close(a, np.cov(x.T, bias=True).astype(dtype), get_tolerance(dtype))
    exact = layers.inverse_sqrt(a)
    assert_close(exact @ exact, np.linalg.pinv(a, 1e-4), get_tolerance(dtype))
    assert np.abs(layers.inverse_sqrt(a, 100)).max() < np.finfo(dtype).eps ** -0.5
    assert np.isfinite(layers.inverse_sqrt(0 * a, 100)).all()


@pytest.mark.parametrize("iterations", [None, 3, 5, 50])
@pytest.mark.parametrize("values", [[1, 2, -0.5], [-1, -1, -1], [1, 0, -0.01]])
def test_negative_eigenvalue_raises(values, iterations, rng):
    with pytest.raises(ValueError, match="negative eigenvalue"):
        layers.inverse_sqrt(make_symmetric_matrix(rng, values), iterations)


@PRECISIONS
@given(st.integers(1, 12), st.integers(1, 6), st.integers(0, 3), st.sampled_from([0, 1e4]))
def test_zca_matches_polar_factor_at_any_rank(dtype, count, rank, nullity, offset):
    rng = np.random.default_rng(count)
    x = draw_normal(rng, count, rank) @ np.linalg.qr(draw_normal(rng, rank + nullity, rank))[0].T
    u, _, vh = np.linalg.svd(x - x.mean(axis=0))
    rank = min(rank, count - 1)
    x = (x + offset).astype(dtype)
    expected = (count**0.5 * u[:, :rank] @ vh[:rank]).astype(dtype)
    actual = [layers.whiten(x), layers.Whitening.fit(x).apply(x)]
    assert_close(actual, [expected] * 2, (100 + 10 * offset) * np.finfo(dtype).eps)


def test_gradients_of_degenerate_samples(rng):
    autodiff.check_gradients(
        layers.whiten, draw_normal(rng, 2, 4, 7)
    )  # fewer samples than features
    autodiff.check_gradients(layers.whiten, np.r_[np.eye(3), -np.eye(3)])  # equal eigenvalues
    autodiff.check_gradients(lambda x: layers.whiten(x[:, [0, 1, 0]]), draw_normal(rng, 9, 2))
    autodiff.check_gradients(lambda x: layers.whiten(x, eps=0.1), np.full((5, 3), 0.1))
    assert not autodiff.ravel(compute_value_and_vjp(layers.whiten, np.full((7, 3), 0.1)))[0].any()


def test_large_offset_does_not_reduce_float32_accuracy(device, rng):
    x = (draw_normal(rng, 200, 3) * [1, 1, 1e-3] + [1e5, -1e4, 0]).astype(np.float32)
    centred = (x - x.mean(axis=0, dtype=float)).astype(np.float32)
    fits = layers.Whitening.fit(device(x)), layers.Whitening.fit(centred)
    for apply_to_shifted, apply_to_centred in [layers.whiten] * 2, [layers.covariance] * 2, fits:
        device.assert_close(
            compute_value_and_vjp(apply_to_shifted, device(x)),
            compute_value_and_vjp(apply_to_centred, centred),
            1e-5,
        )
    assert_close(layers.covariance(layers.whiten(x)), np.eye(3, dtype=np.float32), 1e-5)


@pytest.mark.parametrize("method", ["zca", "pca"])
@given(st.lists(st.integers(0, 30), max_size=5).map(sorted))
def test_fit_is_invertible_and_independent_of_chunking(method, split_indices):
    x = draw_normal(np.random.default_rng(0), 30, 4).cumsum(axis=0) + 1e6
    unchunked, chunked = (
        layers.Whitening.fit(data, method) for data in (x, iter(np.split(x, split_indices)))
    )
    assert_close(chunked.fitted.value, unchunked.fitted.value, 1e-8)
    assert not chunked.parameter_count
    assert_close(np.cov(chunked.apply(x).T, bias=True), np.eye(4), 1e-8)
    assert_close(chunked.invert(chunked.apply(x + 1)), x + 1, 1e-14)


def test_pca_keeps_directions_of_largest_variance(rng):
    x = draw_normal(rng, 50, 5) @ draw_normal(rng, 5, 5) + 3
    u, s, vh = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    pca = layers.Whitening.fit(x, "pca", components=2, eps=0.5)
    signs = np.sign(vh[[0, 1], abs(vh[:2]).argmax(axis=1)])
    assert_close(pca.apply(x), (u * s / np.sqrt(s**2 / 50 + 0.5))[:, :2] * signs)
    assert_close(pca.invert(pca.apply(x)), u[:, :2] * s[:2] @ vh[:2] + x.mean(axis=0))


def test_files_are_read_in_chunks(tmp_path, monkeypatch, rng):
    monkeypatch.setattr("orthoharm.layers._whitening.api._CHUNK_ELEMENTS", 2**12)
    np.save(tmp_path / "x.npy", x := draw_normal(rng, 2**16, 4))
    with trace_memory() as trace:
        fitted = layers.Whitening.fit(np.load(tmp_path / "x.npy", "r"))
    assert trace.peak < x.nbytes / 4
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = layers.Whitening.fit(file.create_dataset("x", data=x))
    assert_close([fitted.apply(x), stored.apply(x)], [layers.whiten(x)] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.whiten(np.ones(3)), r"\(n, features\).*\(3,\)"),
        (lambda: layers.whiten([[1, np.nan]]), "finite"),
        (lambda: layers.whiten(np.ones((2, 10**6))), "GB"),
        (lambda: layers.inverse_sqrt(np.ones((2, 3))), r"\(2, 3\)"),
        (lambda: layers.inverse_sqrt([[np.inf]], 5), "finite"),
        (lambda: layers.Whitening.fit([]), "no samples"),
        (lambda: layers.Whitening.fit([np.eye(2), np.eye(3)]), r"\(n, 2\).*\(3, 3\)"),
        (lambda: layers.Whitening.fit(np.eye(2), "svd"), "'zca'"),
        (lambda: layers.Whitening.fit(np.eye(2), components=3), "2 features"),
        (lambda: layers.Whitening.fit(np.eye(2)).apply(np.ones(3)), r"\(\.\.\., 2\).*\(3,\)"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("exponent", [-3, -5, -6, -9, -30])
def test_feature_in_small_units_is_whitened_and_not_null(exponent, device, rng):
    scales = 10.0 ** (exponent * np.array([0.5, 0, 1, 0.9, 0]))
    x = (draw_normal(rng, 200, 5) @ (np.eye(5) + draw_normal(rng, 5, 5) / 4) + 3) * scales
    padded = np.c_[x, np.full(200, 0.1)]  # a constant feature stays null
    for method in ("zca", "pca"):
        whitening = layers.Whitening.fit(device(padded), method)
        y = whitening(device(padded))
        assert_close(layers.covariance(y), np.diag([1.0, 1, 1, 1, 1, 0]), 1e-5)
        assert_close(autodiff.to_host(whitening.invert(y))[:, :5] / scales, x / scales, 1e-5)
    stacked = device(np.stack([x / scales, x]))
    assert_close(layers.covariance(layers.whiten(stacked)), np.stack([np.eye(5)] * 2), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_root_of_graded_matrix_matches_closed_form(dtype):
    a = 4.0
    b = 1e-10
    c = 1e-20
    root_determinant = np.sqrt(a * c - b * b)
    adjugate = np.array([[c + root_determinant, -b], [-b, a + root_determinant]])
    expected = adjugate / (root_determinant * np.sqrt(a + c + 2 * root_determinant))
    actual = layers.inverse_sqrt(np.array([[a, b], [b, c]], dtype))
    np.testing.assert_allclose(actual, expected, rtol=100 * np.finfo(dtype).eps)


def test_graded_covariance_has_correct_rank_and_gradient(rng):
    x = draw_normal(rng, 30, 3)
    scales = np.array([1, 1e-7, 1e-4])
    duplicated = (x * scales)[:, [0, 1, 2, 0, 1]]
    spectrum = np.linalg.eigvalsh(layers.covariance(layers.whiten(duplicated)))
    assert_close(spectrum, np.array([0.0, 0, 1, 1, 1]), 1e-6)
    autodiff.check_gradients(lambda x: layers.whiten(x * scales), x, order=1)
