import numpy as np
import pytest
from hypothesis import given
from scipy.special import eval_legendre

from orthoharm import autodiff, sphharm
from orthoharm.layers import strategies
from orthoharm.sphharm import atomic_potentials, multipoles
from orthoharm.tests.support import BASES, PRECISIONS, assert_close, get_tolerance, trace_memory

NUMBERS = np.array([[8, 1, 0, 1, 6], [0, 0, 0, 0, 0], [0, 6, 0, 0, 0], [1, 1, 8, 0, 0]])
# At radius 1, the first atom has a neighbour inside its sphere.
POSITIONS = 2 * np.random.default_rng(0).standard_normal((4, 5, 3))
POSITIONS[0, 1] = POSITIONS[0, 0] + [0.3, -0.2, 0.4]


@BASES
def test_potentials_match_samples_on_a_fine_grid(basis):
    s2 = sphharm.SphereTransform(4, shape=(90, 180), basis=basis)
    expected = []
    for numbers, positions in zip(NUMBERS, POSITIONS, strict=True):
        samples = np.zeros((5, 3, *s2.points.shape[:2]))
        for i, j in np.argwhere(np.outer(numbers, numbers) * (1 - np.eye(5))):
            distances = np.linalg.norm(positions[i] + 0.9 * s2.points - positions[j], axis=-1)
            samples[i, [1, 6, 8].index(numbers[j])] += numbers[i] * numbers[j] / distances
        expected.append(s2.analyze(samples))
    actual = atomic_potentials((NUMBERS, POSITIONS), 4, radius=0.9, basis=basis)
    assert_close(actual, np.stack(expected), 1e-10)


@BASES
@pytest.mark.parametrize("distance", [0, 0.5, 2, 7])
def test_series_matches_the_legendre_generating_function(distance, basis, rng):
    source, point = (x / np.linalg.norm(x) for x in rng.standard_normal((2, 3)))
    terms = multipoles(60, distance * source, 2, basis) * sphharm.harmonics(60, point, basis)
    l = np.arange(61)
    near, far = sorted([distance, 2.0])
    degree_sums = np.add.reduceat(terms, l * l)
    assert degree_sums == pytest.approx((near / far) ** l / far * eval_legendre(l, source @ point))
    if near < far:
        assert terms.sum() == pytest.approx(1 / np.linalg.norm(2 * point - distance * source))


def test_samples_on_the_smallest_grid_alias():
    s2 = sphharm.SphereTransform(4)
    source = np.array([0.9, 0.6, 0.3])
    sampled = s2.analyze(1 / np.linalg.norm(s2.points - source, axis=-1))
    exact = multipoles(4, source)
    assert np.linalg.norm(sampled - exact) > 0.01 * np.linalg.norm(exact)


@given(strategies.rotations())
def test_potentials_rotate_with_the_molecule(rotation):
    moved = POSITIONS @ rotation.as_matrix().T + [3, -1, 2]
    expected = sphharm.rotate(atomic_potentials((NUMBERS, POSITIONS), 3), rotation)
    assert_close(atomic_potentials((NUMBERS, moved), 3), expected)


@pytest.mark.parametrize("block_size", [1, 50, 2**18])
def test_values_and_gradients_for_any_block_size(block_size, monkeypatch):
    def compute_potentials(positions):
        return atomic_potentials((NUMBERS, positions), 2, radius=1)

    expected = compute_potentials(POSITIONS)
    monkeypatch.setattr("orthoharm.sphharm._molecules.multipoles._MAX_BLOCK_ELEMENTS", block_size)
    assert_close(compute_potentials(POSITIONS), expected)
    autodiff.check_gradients(compute_potentials, POSITIONS, order=2)


@BASES
def test_derivatives_inside_the_sphere_and_outside(basis):
    sources = np.array([[0.1, -0.2, 0.3], [0, 0, 0.9], [1.0, 2, -1]])
    autodiff.check_gradients(lambda x: multipoles(3, x, 1.2, basis), sources, order=2)


def test_gradients_are_finite_at_the_centre_and_on_the_sphere():
    gradient = autodiff.grad(lambda x: multipoles(3, x)[:, 0].sum())(np.diag([0.0, 1, 2]))
    assert_close(gradient, -np.sqrt(4 * np.pi) * np.diag([0, 1 / 2, 1 / 4]))


@PRECISIONS
@BASES
def test_on_every_device(dtype, basis, device):
    def compute_value_and_gradient(numbers, positions):
        def compute_potentials(x):
            return atomic_potentials((numbers, x), 2, elements=["O", "N", "C", "H"], basis=basis)

        return compute_potentials(positions), autodiff.grad(
            lambda x: compute_potentials(x).real.sum()
        )(positions)

    molecules = NUMBERS, POSITIONS.astype(dtype)
    expected = compute_value_and_gradient(*molecules)
    assert expected[0].real.dtype == expected[1].dtype == dtype
    device.assert_close(
        compute_value_and_gradient(*device(molecules)), expected, get_tolerance(dtype)
    )


@pytest.mark.parametrize("index", [2, 1, slice(0), (slice(None), slice(0))])
def test_potential_is_zero_with_fewer_than_two_atoms(index):
    actual = atomic_potentials((NUMBERS[index], POSITIONS[index]), 1, elements=[6, 1])
    assert_close(actual, np.zeros((*NUMBERS[index].shape, 2, 4)))


def test_memory_scales_with_atoms_rather_than_pairs(rng):
    molecule = np.ones(1000, int), rng.standard_normal((1000, 3))
    atomic_potentials((NUMBERS, POSITIONS), 3)  # loads the kernel
    with trace_memory() as trace:
        atomic_potentials(molecule, 3)
    assert trace.peak < 16e6  # the pairs' coefficients are 128 MB


def test_invalid_arguments_raise():
    for radius in (0, -1, np.nan, np.inf):
        with pytest.raises(ValueError, match="radius"):
            multipoles(2, [1, 2, 3], radius)
    with pytest.raises(ValueError, match="GB"):
        atomic_potentials((np.tile(NUMBERS, (1000, 1)), np.tile(POSITIONS, (1000, 1, 1))), 3000)
