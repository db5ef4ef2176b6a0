import numpy as np
import pytest

from orthoharm import autodiff, sphharm
from orthoharm.tests.support import PRECISIONS, assert_close, draw_normal, get_tolerance


@pytest.mark.parametrize(("channels", "shape"), [(False, (2, 3, 1, 5)), (True, (2, 3, 5))])
def test_fragments_split_coefficients_by_degree(channels, shape, rng):
    x = rng.standard_normal((2, 3, 9))
    fragments = sphharm.to_fragments(x, channels=channels)
    assert_close(fragments[2], x[..., 4:].reshape(shape))
    assert_close(sphharm.from_fragments(fragments, channels=channels), x)


def test_basis_change_preserves_the_function(rng):
    x_real = draw_normal(rng, 25, kind="complex")
    points = rng.standard_normal((30, 3))
    x_complex = sphharm.to_complex_basis(x_real)
    assert_close(
        sphharm.harmonics(4, points, "complex") @ x_complex, sphharm.harmonics(4, points) @ x_real
    )
    assert_close(sphharm.to_real_basis(x_complex), x_real)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sphharm.to_fragments(np.ones(8)), r"\(lmax\+1\)\*\*2.*\(8,\)"),
        (lambda: sphharm.rotate(np.ones(4, complex), np.eye(3)), "explicit basis"),
        (lambda: sphharm.from_fragments(np.ones((2, 4))), "to_fragments"),
        (lambda: sphharm.from_fragments([np.ones((2, 1))]), "one channel"),
        (
            lambda: sphharm.from_fragments([np.ones((1, 1)), np.ones((1, 4))]),
            r"degree 1 need shape \(1, 3\)",
        ),
        (lambda: sphharm.to_fragments(np.ma.masked_equal([1.0, 0, 0, 2], 2)), "masked"),
    ],
)
def test_invalid_layouts_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@PRECISIONS
@pytest.mark.parametrize("kind", ["real", "complex"])
def test_basis_change_is_unitary_and_differentiable(dtype, kind, device, rng):
    x = draw_normal(rng, 2, 16, kind=kind, dtype=dtype)
    round_trip = sphharm.to_real_basis(sphharm.to_complex_basis(device(x)))
    device.assert_close(round_trip, x + 0j, get_tolerance(dtype))
    for convert in (sphharm.to_complex_basis, sphharm.to_real_basis):
        autodiff.check_gradients(convert, draw_normal(rng, 2, 9, kind=kind), order=2)
