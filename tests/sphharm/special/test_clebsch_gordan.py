import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthoharm import sphharm
from orthoharm.layers import strategies
from orthoharm.tests.support import BASES, assert_close


@st.composite
def draw_coupled_degrees(draw, lmax):
    l1, l2 = draw(st.integers(0, lmax)), draw(st.integers(0, lmax))
    return l1, l2, draw(st.integers(abs(l1 - l2), l1 + l2))


def test_wigner_3j_matches_a_published_value():
    assert sphharm.wigner_3j(100, 300, 285, 2, -2, 0) == pytest.approx(
        0.001979165708981953, rel=1e-13
    )


@pytest.mark.parametrize("lmax", [4, 300])
@given(data=st.data())
def test_values_match_sympy(lmax, data):
    exact = pytest.importorskip("sympy.physics.wigner")
    l1, l2, l = data.draw(draw_coupled_degrees(lmax))
    m = data.draw(st.integers(-l, l))
    m1 = data.draw(st.integers(max(-l1, m - l2), min(l1, m + l2)))
    expected = float(exact.clebsch_gordan(l1, l2, l, m1, m - m1, m))
    assert abs(sphharm.clebsch_gordan(l1, m1, l2, m - m1, l, m) - expected) < 1e-13
    expected = float(exact.wigner_3j(l1, l2, l, m1, m - m1, -m))
    assert abs(sphharm.wigner_3j(l1, l2, l, m1, m - m1, -m) - expected) < 1e-13


@pytest.mark.parametrize("l", range(240, 301, 4))
def test_worst_conditioned_couplings_match_closed_forms(l):
    m = np.arange(-l, l + 1)
    sign = (-1.0) ** (l - m)
    matrix = sphharm.clebsch_gordan_matrix(l, l, 0)
    assert_close(matrix[0], sign / np.sqrt(2 * l + 1), 1e-13)
    assert_close(matrix[1], sign * m * np.sqrt(3 / (l * (l + 1) * (2 * l + 1))), 1e-13)


@given(draw_coupled_degrees(300), st.integers(-600, 600))
def test_matrix_of_one_order_is_orthogonal(degrees, m):
    l1, l2, _ = degrees
    matrix = sphharm.clebsch_gordan_matrix(l1, l2, m % (l1 + l2 + 1))
    assert_close(matrix @ matrix.T, np.eye(len(matrix)), 1e-12)


@pytest.mark.parametrize(
    "arguments",
    [
        (1, 0, 1, 1, 2, 0),
        (1, 0, 1, 0, 3, 0),
        (1, 2, 2, 0, 2, 2),
        (2, 2, 2, 1, 2, 3),
        (3, 0, 2, 0, 2, 0),
        (2, 1, 2, 1, 3, 2),
    ],
)
def test_selection_rules_give_exact_zeros(arguments):
    assert sphharm.clebsch_gordan(*arguments) == 0


@BASES
@given(st.integers(0, 5), st.integers(0, 5))
def test_tables_of_two_degrees_form_an_orthogonal_matrix(basis, l1, l2):
    tables = [
        sphharm.clebsch_gordan_table(l1, l2, l, basis) for l in range(abs(l1 - l2), l1 + l2 + 1)
    ]
    matrix = np.concatenate(tables, axis=-1).reshape((2 * l1 + 1) * (2 * l2 + 1), -1)
    assert_close(matrix @ matrix.T, np.eye(len(matrix)), 1e-14)


@BASES
@given(draw_coupled_degrees(5), strategies.rotations())
def test_tables_intertwine_and_3j_tensors_are_invariant(basis, degrees, rotation):
    d1, d2, d = (sphharm.wigner_D(l, rotation, basis) for l in degrees)
    table = sphharm.clebsch_gordan_table(*degrees, basis)
    tensor = sphharm.wigner_3j_table(*degrees, basis)
    assert_close(np.einsum("ia,jb,ijk->abk", d1, d2, table), table @ d.T, 1e-13)
    assert (
        abs(np.einsum("ia,jb,kc,ijk->abc", d1, d2, d, tensor, optimize=True) - tensor).max() < 1e-13
    )


def test_complex_tables_match_the_scalar_functions():
    table = sphharm.clebsch_gordan_table(2, 1, 2, "complex")
    tensor = sphharm.wigner_3j_table(2, 1, 2, "complex")
    for i, j, k in np.ndindex(table.shape):
        assert table[i, j, k] == sphharm.clebsch_gordan(2, i - 2, 1, j - 1, 2, k - 2)
        assert tensor[i, j, k] == sphharm.wigner_3j(2, 1, 2, i - 2, j - 1, k - 2)


def test_real_tables_of_vectors_are_the_dot_and_cross_products(rng):
    a, b = rng.standard_normal((2, 3))  # (y, z, x) is a cyclic order
    dot, cross = (np.einsum("i,j,ijk", a, b, sphharm.clebsch_gordan_table(1, 1, l)) for l in (0, 1))
    assert_close([dot[0], cross], [a @ b / np.sqrt(3), np.cross(a, b) / np.sqrt(2)])


def test_tables_are_cached_and_read_only():
    table = sphharm.clebsch_gordan_table(2, 3, 4)
    assert table is sphharm.clebsch_gordan_table(np.int64(2), 3, 4, "real")
    with pytest.raises(ValueError, match="read-only"):
        table[0, 0, 0] = 1


def test_invalid_degrees_raise():
    with pytest.raises(ValueError, match="degree l2 must be non-negative; got -1"):
        sphharm.clebsch_gordan(1, 0, -1, 0, 1, 0)
    with pytest.raises(TypeError, match=r"integer; got 0\.5"):
        sphharm.wigner_3j(0.5, 0.5, 1, 0, 0, 0)
    with pytest.raises(ValueError, match="GB"):
        sphharm.clebsch_gordan_table(10**5, 10**5, 10**5)
