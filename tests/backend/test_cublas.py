"""Matrix products through cuBLAS: on a GPU, and with its addressing imitated in NumPy."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from orthoharm.backend.cuda import cublas, replay
from orthoharm.tests.support import assert_close, draw_normal, get_tolerance

VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "fortran": lambda x: x.T.copy().T,
    "padded": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: x[..., ::-1, :].copy()[..., ::-1, :],
}
BATCH_SHAPES = [((), ()), ((3,), (3,)), ((2, 3), ()), ((2, 1), (3,)), ((1, 2), (1, 2))]
SIZES = st.tuples(*[st.sampled_from([1, 2, 5])] * 3)


def view_as_cublas_does(x, operand):
    rows, columns = x.shape[-2:]
    assert operand.leading_stride >= (rows if operand.is_transposed else columns)
    strides = (1, operand.leading_stride) if operand.is_transposed else (operand.leading_stride, 1)
    byte_strides = [stride * x.itemsize for stride in (operand.batch_stride, *strides)]
    return as_strided(x, (x.size // (rows * columns), rows, columns), byte_strides)


def imitate_gemm(a, left, b, right, out, to):
    assert not to.is_transposed
    view_as_cublas_does(out, to)[...] = view_as_cublas_does(a, left) @ view_as_cublas_does(b, right)


@pytest.mark.parametrize("dtype", list("fdFD"))
@given(st.sampled_from(BATCH_SHAPES), SIZES, st.tuples(*[st.sampled_from(list(VIEWS))] * 3))
def test_products_of_any_layout_equal_numpys(dtype, device, batch_shapes, sizes, view_names):
    rng = np.random.default_rng(0)
    kind = "complex" if dtype.isupper() else "real"
    a = draw_normal(rng, *batch_shapes[0], *sizes[:2], kind=kind).astype(dtype)
    b = draw_normal(rng, *batch_shapes[1], *sizes[1:], kind=kind).astype(dtype)
    expected = a @ b
    arrays = device([a, b, np.full_like(expected, np.nan)])
    a, b, out = (VIEWS[name](x) for name, x in zip(view_names, arrays, strict=True))
    if device.name == "numpy":
        with mock.patch.object(cublas, "_call_gemm", imitate_gemm):
            results = cublas.multiply_stacks(a, b), cublas.multiply_stacks(a, b, out), out
    else:
        if device.name == "cupy":
            pytest.importorskip("nvmath")
        with replay.HostInputs().record_callbacks():
            results = cublas.matmul(a, b), cublas.matmul(a, b, out), out
    assert_close(results, [expected] * 3, get_tolerance(dtype))
