"""Coulomb potentials on a sphere, as exact spherical-harmonic coefficients."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.cuda import share
from orthoharm.backend.validation import check_memory, move_to_device_of
from orthoharm.sphharm._coefficients.bases import to_complex_basis
from orthoharm.sphharm._coefficients.layout import Basis, check_basis, check_vectors
from orthoharm.sphharm._coefficients.spectra import compute_degree_products, scale_degrees
from orthoharm.sphharm._molecules.batch import Atoms, Molecules, list_atoms
from orthoharm.sphharm._special.generators import compute_direction_gradient
from orthoharm.sphharm._special.harmonics import check_lmax, harmonics

_MAX_BLOCK_ELEMENTS = 2**18  # pair coefficients per block, so that a block fits the CPU cache


def _check_radius(radius: float) -> float:
    if not 0 < radius < math.inf:
        raise ValueError(f"radius must be positive and finite; got {radius!r}")
    return float(radius)


@backend.RowKernel
def _radial_kernel(start: int, stop: int, sources: Array, radius: float, out: Array) -> None:
    for row in share(start, stop):
        x, y = np.float64(sources[row, 0]), np.float64(sources[row, 1])
        z = np.float64(sources[row, 2])
        distance = math.sqrt(x * x + y * y + z * z)
        near, far = (distance, radius) if distance < radius else (radius, distance)
        ratio = near / far
        power = 4 * math.pi / far
        for l in range(out.shape[1]):
            out[row, l] = power / (2 * l + 1)
            power *= ratio


@autodiff.primitive
def _expand_unit_charges(sources: Array, lmax: int, radius: float) -> Array:
    """Return the multipoles of unit charges at the rows of `sources`."""
    angular = harmonics(lmax, sources)
    shape = len(sources), lmax + 1
    radial = _radial_kernel(
        sources, radius, like=sources, shape=shape, dtype=sources.dtype, cost=8 * lmax + 30
    )
    return scale_degrees(angular, radial, overwrite=True)


def _compute_expansion_adjoint(
    g: Array, out: Array, sources: Array, lmax: int, radius: float
) -> Array:
    """Multipoles rotate as harmonics do, and scale as r^l inside the sphere, r^-(l+1) outside."""
    l = np.arange(lmax + 1, dtype=g.dtype, like=g)
    r_squared = (sources * sources) @ backend.ones(3, g.dtype, l)
    products = compute_degree_products(g, out)
    radius_squared = radius * radius
    # The weight is 1 inside the sphere, 0 outside, and 1/2 on it.
    inside = ((r_squared < radius_squared).astype(g.dtype) + (r_squared <= radius_squared)) / 2
    grad_log_r = inside * (products @ l) - (1 - inside) * (products @ (l + 1))
    tangential = compute_direction_gradient(g, out, sources)
    return tangential + sources * (grad_log_r / (r_squared + (r_squared == 0)))[:, None]


_expand_unit_charges.define_adjoints(_compute_expansion_adjoint)


def multipoles(lmax: int, sources: Array, radius: float = 1.0, basis: Basis = "real") -> Array:
    """Compute the coefficients of ``1 / |x - source|`` on the sphere ``|x| = radius``.

    They are Laplace's expansion, ``4 pi / (2l+1) * near^l / far^(l+1) * conj(Y_lm(source))``, where
    near and far are the smaller and the larger of `radius` and ``|source|``. A potential is not
    band-limited, so analysing its samples instead would cause aliasing.

    Parameters
    ----------
    lmax : int
        The largest degree, at most 3,000.
    sources : array, shape (..., 3)
        The positions of unit charges, outside the sphere, inside it or on it. Where a charge
        crosses the sphere, the coefficients are continuous but their derivative is not. A charge at
        the centre has a zero gradient.
    radius : float
        The radius of the sphere, in the unit of `sources`.
    basis : {"real", "complex"}
        The basis of the result.

    Returns
    -------
    array, shape (..., (lmax+1)**2)
        Differentiable in `sources`. The cost is O(1) per value.

    Examples
    --------
    >>> potential = multipoles(30, [0, 0, 3])
    >>> float(np.round(potential @ harmonics(30, [0, 0, 1]), 12))  # at distance 2
    0.5
    """
    lmax = check_lmax(lmax)
    radius = _check_radius(radius)
    basis = check_basis(basis)
    sources = check_vectors(sources, "sources")
    rows = _expand_unit_charges(sources.reshape(-1, 3), lmax, radius)
    coefficients = rows.reshape(*sources.shape[:-1], rows.shape[1])
    return coefficients if basis == "real" else to_complex_basis(coefficients)


def _iterate_pair_blocks(
    atoms: Atoms, coefficient_count: int
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield a slice of atoms, and the pairs (i, j) of each with the other atoms of its molecule."""
    owners = atoms.owners
    molecule_starts = np.searchsorted(owners, owners)
    neighbor_counts = np.bincount(owners)[owners] - 1
    block_indices = np.cumsum(neighbor_counts) * coefficient_count // _MAX_BLOCK_ELEMENTS
    boundaries = np.flatnonzero(np.diff(block_indices)) + 1
    for start, stop in itertools.pairwise([0, *boundaries.tolist(), len(owners)]):
        counts = neighbor_counts[start:stop]
        i = np.repeat(np.arange(start, stop), counts)
        pair_starts = np.cumsum(counts) - counts
        j = np.arange(len(i)) + np.repeat(molecule_starts[start:stop] - pair_starts, counts)
        yield slice(start, stop), i, j + (j >= i)  # skip j == i


def _compute_offsets(positions: Array, i: np.ndarray, j: np.ndarray) -> Array:
    centers, neighbors = (move_to_device_of(index, positions, "atoms") for index in (i, j))
    # take is several times faster than indexing.
    return positions.take(neighbors, 0) - positions.take(centers, 0)


def _compute_charge_products(atoms: Atoms, like: Array) -> Array:
    """Return the charge of each atom times the charge of each element, as (atoms, elements, 1)."""
    charges = np.array(atoms.elements, like.dtype)
    return move_to_device_of(np.outer(charges[atoms.species], charges)[..., None], like, "charges")


@autodiff.primitive
def _compute_potentials(positions: Array, atoms: Atoms, lmax: int, radius: float) -> Array:
    """Return the potentials (slots, elements, coefficients), one block of pairs at a time."""
    channel_count = len(atoms.elements)
    size = (lmax + 1) ** 2
    out = np.zeros((math.prod(atoms.shape), channel_count, size), positions.dtype, like=positions)
    charges = _compute_charge_products(atoms, positions)
    for block, i, j in _iterate_pair_blocks(atoms, size):
        slots = atoms.slots[block]
        segments = (i - block.start) * channel_count + atoms.species[j]
        terms = _expand_unit_charges(_compute_offsets(positions, i, j), lmax, radius)
        sums = autodiff.segment_sum(terms, segments, len(slots) * channel_count)
        sums *= charges[block].reshape(-1, 1)
        out[slots] = sums.reshape(len(slots), channel_count, size)
    return out


def _compute_potentials_adjoint(
    g: Array, out: Array, positions: Array, atoms: Atoms, lmax: int, radius: float
) -> Array:
    """Recompute the expansion of each block, so that only one block is in memory at a time."""
    charges = _compute_charge_products(atoms, positions)
    grad_positions: Array | int = 0
    for block, i, j in _iterate_pair_blocks(atoms, g.shape[-1]):
        grad_terms = (g[atoms.slots[block]] * charges[block])[i - block.start, atoms.species[j]]
        offsets = _compute_offsets(positions, i, j)
        terms = _expand_unit_charges(offsets, lmax, radius)
        grad_offsets = _compute_expansion_adjoint(grad_terms, terms, offsets, lmax, radius)
        del terms  # release the block before the next one is allocated
        contributions = np.concatenate([grad_offsets, -grad_offsets])
        atom_indices = np.concatenate([j, i])
        grad_positions = grad_positions + autodiff.segment_sum(
            contributions, atom_indices, len(positions)
        )
    return cast(Array, grad_positions)  # there is always at least one block


_compute_potentials.define_adjoints(_compute_potentials_adjoint)


def atomic_potentials(
    molecules: Molecules,
    lmax: int,
    *,
    radius: float = 0.5,
    elements: Iterable[str | int] | None = None,
    basis: Basis = "real",
) -> Array:
    """Compute, on a sphere around each atom, its Coulomb energy with the nuclei of each element.

    For atom i and element z, the result is the `multipoles` of ``sum_j z_i z / |x - p_j|``, summed
    over the atoms j of that element other than i (Cohen et al., 2018).

    Parameters
    ----------
    molecules : Molecules or pair of arrays
        Atomic numbers (..., atoms) and positions (..., atoms, 3).
    lmax : int
        The largest degree, at most 3,000.
    radius : float
        The radius of the spheres, in the unit of the positions. In angstroms, the default is
        shorter than any bond.
    elements : iterable of str or int, optional
        The channels, as symbols or atomic numbers. The default is the elements that are present, in
        ascending order of atomic number. Pass it so that different batches have the same channels.
    basis : {"real", "complex"}
        The basis of the result.

    Returns
    -------
    array, shape (..., atoms, elements, (lmax+1)**2)
        Zero for padding, and differentiable in the positions.

    Notes
    -----
    The time is proportional to the number of atom pairs, and the memory to the size of the result.
    """
    lmax = check_lmax(lmax)
    radius = _check_radius(radius)
    basis = check_basis(basis)
    atoms = list_atoms(molecules, elements)
    shape = (*atoms.shape, len(atoms.elements), (lmax + 1) ** 2)
    positions = atoms.positions
    check_memory(math.prod(shape) * positions.dtype.itemsize, "the array of potentials")
    potentials = _compute_potentials(positions, atoms, lmax, radius).reshape(shape)
    return potentials if basis == "real" else to_complex_basis(potentials)
