import numpy as np
import pytest
from hypothesis import given
from scipy.sparse.linalg import lsqr, svds

from orthoharm import autodiff, layers
from orthoharm.tests.layers.conv.cases import MODES, build_dense_matrix, generate_convolutions
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance


@MODES
@given(generate_convolutions())
def test_operator_adjoint_and_exports_match_dense_matrix(mode, case):
    kernel, image_shape, options = case
    operator = layers.conv_operator(kernel, image_shape, mode=mode, **options)
    matrix = build_dense_matrix(kernel, image_shape, mode=mode, **options)
    rng = np.random.default_rng(0)
    x = draw_normal(rng, *operator.input_shape)
    y = draw_normal(rng, operator.shape[0], 2, kind="complex")
    assert_close(operator @ x.ravel(), layers.conv2d(x, kernel, mode=mode, **options).ravel())
    assert_close(
        [operator @ x.ravel(), operator.H @ y, operator.T @ y],
        [matrix @ x.ravel(), *[matrix.T @ y] * 2],
    )
    assert_close([operator.tocsr().toarray(), operator.toarray()], [matrix, matrix])
    autodiff.assert_adjoint(operator.matvec, operator.rmatvec, x.ravel())


@PRECISIONS
def test_scipy_solvers_accept_kernel_on_any_device(dtype, device, rng):
    kernel = draw_normal(rng, 3, 3, 2, 5, dtype=dtype)
    x = draw_normal(rng, 40)
    operator = layers.conv_operator(device(kernel), (4, 5), 1, 1)
    matrix = build_dense_matrix(kernel, (4, 5), padding=(1, 1))
    assert operator.dtype == operator.tocsr().dtype == (operator @ x.astype(dtype)).dtype == dtype
    assert_close(lsqr(operator, matrix @ x, atol=1e-14, btol=1e-14)[0], x)
    largest = svds(operator, 1, return_singular_vectors=False, v0=np.ones(40, dtype))
    assert largest == pytest.approx(np.linalg.norm(matrix, 2), rel=get_tolerance(dtype))


def test_invalid_input_raises():
    kernel = np.ones((5, 3, 2, 64))
    with pytest.raises(ValueError, match=r"\(8, 8, 3\).*\(5, 3, 2, 64\).*\(height, width, in"):
        layers.conv_operator(kernel, (8, 8, 3))
    with pytest.raises(ValueError, match=r"5x3.*images of 4x4.*\(height, width, in, out\)"):
        layers.conv_operator(kernel, (4, 4))
    with pytest.raises(ValueError, match=r"\(5, 3, 2, 64\).*\(8, 8, 2\).*\(8, 8, 3\)"):
        layers.conv_operator(kernel, (8, 8)) @ np.ones((8, 8, 3))
    large_operator = layers.conv_operator(kernel, (10**5, 10**5))
    for export in (large_operator.tocsr, layers.conv_operator(kernel, (500, 500)).toarray):
        with pytest.raises(ValueError, match="GB"):
            export()
