"""Principal components and active units, which measure how much of a latent space is used."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from orthoharm import layers
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_real, cast_precision, is_array
from orthoharm.backend.validation import check_count, check_range, move_to_device_of
from orthoharm.models._inference.concepts import check_points, iterate_blocks


class PrincipalComponents(NamedTuple):
    """The principal axes of a set of points, in descending order of variance, in float64."""

    mean: Array
    """``(latent,)``"""
    axes: Array
    """``(latent, latent)``, in rows. A direction without variance has a row of zeros."""
    variances: Array
    """``(latent,)``"""

    @property
    def explained(self) -> Array:
        """``(latent,)``: the fraction of the variance in the first 1, 2, ... components."""
        totals = np.cumsum(self.variances)
        return totals / totals[-1]

    def needed(self, share: float) -> int:
        """Count the components that are needed to explain a fraction of the variance.

        Parameters
        ----------
        share
            The fraction of the variance, in (0, 1].

        Returns
        -------
        int
            The smallest number of leading components whose variances reach that fraction.
        """
        if not 0 < share <= 1:
            raise ValueError(f"share must be in (0, 1], such as 0.7 for 70%; got {share!r}")
        return int((self.explained < share).sum()) + 1

    def project(self, points: Array, components: int = 2) -> Array:
        """Project points onto the leading principal axes.

        Parameters
        ----------
        points
            Shape ``(..., latent)``.
        components
            The number of axes.

        Returns
        -------
        Array
            The coordinates relative to `mean`, of shape ``(..., components)``, with the precision
            and the device of `points`.
        """
        points = as_real(points, "the points")
        if points.shape[-1:] != self.mean.shape:
            raise ValueError(f"points need shape (..., {len(self.mean)}); got {points.shape}")
        if check_count(components, "components", 1) > len(self.axes):
            raise ValueError(f"components={components} exceeds the {len(self.axes)} principal axes")
        mean, axes = (
            cast_precision(move_to_device_of(x, points, "the components"), points.dtype)
            for x in (self.mean, self.axes[:components])
        )
        return (points - mean) @ axes.T


def principal_components(states: Iterable[Any]) -> PrincipalComponents:
    """Compute the principal components of points or of trajectories, in one pass.

    All steps and trials are pooled. The covariance is divided by the number of points.

    Parameters
    ----------
    states
        Points of shape ``(..., latent)``, a `Trajectory`, or an iterator of steps such as
        `inference_steps` returns.

    Returns
    -------
    PrincipalComponents
        The mean ``(latent,)``, the axes ``(latent, latent)`` and the variances ``(latent,)``.

    Examples
    --------
    >>> components = principal_components(np.array([[3.0, 0], [-3, 0], [0, 1], [0, -1]]))
    >>> components.explained.round(2), components.needed(0.7)
    (array([0.9, 1. ]), 1)
    """
    chunks: Any = states
    if not is_array(chunks) or chunks.ndim > 2:
        chunks = (x.reshape(-1, x.shape[-1]) for x in iterate_blocks(states, "latents"))
    mean, _, inverse = layers.Whitening.fit(chunks, "pca").fitted.value
    variances = (inverse * inverse).sum(axis=1)  # each row is an axis times its standard deviation
    if not variances.any():
        raise ValueError("all the points are equal, so they have no principal components")
    deviations = np.sqrt(variances + (variances == 0))
    return PrincipalComponents(mean, inverse / deviations[:, None], variances)


def active_units(memories: Array, threshold: float = 0.01) -> Array:
    """Find the active latent units, as Burda et al. define them.

    Parameters
    ----------
    memories
        The posterior means of the data, such as ``vae.encode(x)``, of shape ``(n, latent)``.
    threshold
        A unit is active if the variance of its mean over the data exceeds this.

    Returns
    -------
    Array
        A boolean mask of shape ``(latent,)``.
    """
    points = cast(np.ndarray, check_points(memories, "the memories"))
    variances = points.var(axis=0, dtype=np.float64)
    return variances > check_range(threshold, "threshold", 0)
