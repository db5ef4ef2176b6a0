"""The Fourier transform on the rotation group."""

import math
from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_float
from orthoharm.backend.tables import make_readonly
from orthoharm.backend.validation import check_choice, check_count, check_memory
from orthoharm.sphharm._coefficients.blocks import Blocks, check_blocks
from orthoharm.sphharm._coefficients.layout import Basis, check_basis
from orthoharm.sphharm._readonly import ReadOnlySettings
from orthoharm.sphharm._s2.coordinates import SPACING_TOLERANCE, Coordinate, check_coordinates
from orthoharm.sphharm._s2.quadrature import RULES, Grid, get_nodes_and_weights
from orthoharm.sphharm._so3 import primitives, tables

_BYTES_PER_SAMPLE = 64.0  # that a transform needs, its workspace included


class SO3Transform(ReadOnlySettings):
    """The transform between samples ``(..., beta, alpha, gamma)`` on SO(3) and blocks.

    Blocks are a list with one array F of shape ``(..., 2l+1, 2l+1)`` per degree. The function is
    the sum of ``F[m, n] * conj(D[m, n])`` over l, m and n, with the matrices of `wigner_D`. Both
    directions are exact for degrees up to `lmax`, are differentiable, and cost O(lmax^4) per
    signal. The settings, and their arrays, are read-only.

    Parameters
    ----------
    lmax : int
        The largest degree. The tables have O(lmax^4) elements. Above 1 GB they are not cached, but
        rebuilt in each call.
    grid : str
        The values of beta, as in `SphereTransform`. Gauss-Legendre needs ``lmax + 1`` of them, and
        the others twice as many. ``"cell-centred"`` is the grid of Kostelec and Rockmore.
    shape : (int, int, int), optional
        The numbers of values of beta, alpha and gamma. The default is the minimum for beta, and
        ``2 lmax + 2`` each for alpha and gamma, which need at least ``2 lmax + 1``.
    basis : {"real", "complex"}, optional
        Real by default. It must be given for blocks of complex dtype.

    Attributes
    ----------
    alpha, beta, gamma : ndarray
        The ZYZ Euler angles along each axis, in radians.
    weights : ndarray
        The Haar measure of one sample at each beta. All samples together have measure 1.

    Examples
    --------
    >>> so3 = SO3Transform(lmax=1)
    >>> trace = np.trace(so3.rotations, axis1=-2, axis2=-1)
    >>> so3.analyze(trace)[1].round(12) + 0
    array([[1., 0., 0.],
           [0., 1., 0.],
           [0., 0., 1.]])
    """

    def __init__(
        self,
        lmax: int,
        grid: Grid = "gauss-legendre",
        shape: tuple[int, int, int] | None = None,
        basis: Basis | None = None,
    ) -> None:
        self.lmax = lmax = check_count(lmax, "lmax")
        check_choice(grid, "grid", RULES)
        self.grid = grid
        self.basis = check_basis(basis)
        self._given_basis = basis
        min_beta_count = max(RULES[grid].count_exact_rings(lmax), RULES[grid].count_min_rings(lmax))
        if shape is None:
            shape = min_beta_count, 2 * lmax + 2, 2 * lmax + 2
        elif np.shape(shape) != (3,):
            raise ValueError(f"shape must be the counts of (beta, alpha, gamma); got {shape!r}")
        beta_count, alpha_count, gamma_count = (
            check_count(n, "each entry of shape") for n in shape
        )
        self.shape = beta_count, alpha_count, gamma_count
        if beta_count < min_beta_count or min(alpha_count, gamma_count) < 2 * lmax + 1:
            raise ValueError(
                f"lmax={lmax} on a {grid} grid needs at least {min_beta_count} values of beta, and "
                f"{2 * lmax + 1} each of alpha and gamma; got shape {self.shape}"
            )
        check_memory(_BYTES_PER_SAMPLE * math.prod(self.shape), f"one signal of shape {self.shape}")
        self._grid = tables.EulerGrid(grid, self.shape, lmax)
        self.beta = get_nodes_and_weights(grid, beta_count)[0].copy()  # the original is shared
        self.alpha = make_readonly(2 * np.pi * np.arange(alpha_count) / alpha_count)
        self.gamma = make_readonly(2 * np.pi * np.arange(gamma_count) / gamma_count)
        self.weights = make_readonly(tables.compute_haar_weights(self._grid))
        self._freeze_attributes()

    def __repr__(self) -> str:
        return f"SO3Transform({self.lmax}, {self.grid!r}, {self.shape}, {self.basis!r})"

    @property
    def rotations(self) -> np.ndarray:
        """The rotation matrix of each sample, with shape (beta, alpha, gamma, 3, 3)."""
        beta, alpha, gamma = np.meshgrid(self.beta, self.alpha, self.gamma, indexing="ij")
        angles = np.stack([alpha, beta, gamma], axis=-1).reshape(-1, 3)
        return np.reshape(Rotation.from_euler("ZYZ", angles).as_matrix(), (*self.shape, 3, 3))

    def analyze(self, samples: Array) -> list[Array]:
        """Compute the blocks of a sampled function f.

        Parameters
        ----------
        samples : array, shape (..., beta, alpha, gamma)
            Real or complex values of f.

        Returns
        -------
        blocks : list of arrays, shapes (..., 2l+1, 2l+1)
            For each degree l, ``2l+1`` times the mean of ``f D`` over all rotations.
        """
        check_coordinates(samples, "samples", self._get_coordinates)
        samples = as_float(samples, "samples")
        if samples.shape[-3:] != self.shape:
            raise ValueError(
                f"samples need shape (..., {', '.join(map(str, self.shape))}), which is "
                f"(beta, alpha, gamma); got {samples.shape}"
            )
        return list(primitives.to_blocks(samples, grid=self._grid, weighted=True, basis=self.basis))

    def synthesize(self, blocks: Blocks) -> Array:
        """Evaluate a function, given by its blocks, on the grid.

        Parameters
        ----------
        blocks : list of arrays, shapes (..., 2l+1, 2l+1)
            One block for each degree from 0 to `lmax`.

        Returns
        -------
        samples : array, shape (..., beta, alpha, gamma)
            In the complex basis, the dtype is complex.
        """
        blocks = self._check_blocks(blocks)
        return primitives.to_samples(*blocks, grid=self._grid, weighted=False, basis=self.basis)

    def pointwise(
        self, function: Callable[[Array], Array], blocks: Blocks, lmax: int | None = None
    ) -> list[Array]:
        """Compute ``analyze(function(synthesize(blocks)))``.

        For real signals, the samples of only a few signals are in memory at a time, in the backward
        pass too.

        Parameters
        ----------
        function : callable
            It must be elementwise. It must not capture values that are being differentiated,
            unless it is a module that holds them.
        blocks : list of arrays, shapes (..., 2l+1, 2l+1)
            One block for each degree of this transform.
        lmax : int, optional
            The largest degree of the result, by default that of this transform.

        Returns
        -------
        list of arrays, shapes (..., 2l+1, 2l+1)
            The blocks of the result, up to degree `lmax`.
        """
        output = self if lmax is None else SO3Transform(lmax, self.grid, self.shape, self.basis)
        blocks = self._check_blocks(blocks)
        is_complex = self.basis == "complex" or blocks[0].dtype.kind == "c"
        is_subclass = type(self) is not SO3Transform  # the fused path would bypass its overrides
        if is_complex or is_subclass or isinstance(function, autodiff.Module):
            return output.analyze(function(self.synthesize(blocks)))
        return list(
            primitives.apply_pointwise(
                *blocks, function=function, in_grid=self._grid, out_grid=output._grid
            )
        )

    def _get_coordinates(self) -> list[Coordinate]:
        """Return the coordinates that labelled samples must have."""
        tolerance = SPACING_TOLERANCE * np.pi / max(self.shape)
        return [
            Coordinate(("beta",), self.beta[:, None, None], tolerance, None, -3),
            Coordinate(("alpha",), self.alpha[:, None], tolerance, 2 * np.pi, -2),
            Coordinate(("gamma",), self.gamma, tolerance, 2 * np.pi, -1),
        ]

    def _check_blocks(self, blocks: Blocks) -> list[Array]:
        """Validate `blocks` against this transform, and return them in a common dtype."""
        arrays = check_blocks(blocks)
        if len(arrays) != self.lmax + 1:
            raise ValueError(f"lmax={self.lmax} has {self.lmax + 1} blocks; got {len(arrays)}")
        check_basis(self._given_basis, *arrays)
        dtypes = {block.dtype for block in arrays}
        if len(dtypes) == 1:
            return arrays
        return [block.astype(np.result_type(*dtypes)) for block in arrays]
