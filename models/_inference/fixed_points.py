"""The fixed points of repeated inference, and their stability."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import get_complex_dtype
from orthoharm.backend.validation import check_count, check_memory, check_range
from orthoharm.models._inference.trajectories import (
    Autoencoder,
    check_initial_data,
    get_encode_and_decode,
    inference_steps,
)

_BATCH_ROWS = 1024  # the rows that the model evaluates at once for Jacobians
_MAX_NEWTON_ITERATIONS = 50
_MAX_STEP_HALVINGS = 12


class FixedPoints(NamedTuple):
    """Latents with ``encode(decode(z)) = z``, starting with the one that most examples reach."""

    latents: Array
    """``(points, latent)``"""
    eigenvalues: Array
    """``(points, latent)``, complex: the eigenvalues of the map's Jacobian, by falling modulus."""
    reached: Array
    """``(n,)``: the index of the point that each example reached, or -1 if it reached none."""

    @property
    def spectral_radius(self) -> Array:
        """``(points,)``: the factor by which a step scales the most persistent perturbation."""
        return abs(self.eigenvalues[:, 0])

    @property
    def stable(self) -> Array:
        """``(points,)``: whether each point is an attractor, with `spectral_radius` below 1."""
        return self.spectral_radius < 1


def fixed_points(
    model: Autoencoder,
    x: Array,
    *,
    steps: int = 1000,
    separation: float = 1e-3,
    difference: float | None = None,
) -> FixedPoints:
    """Run repeated inference from the examples `x`, then solve for z by Newton's method in float64.

    A trajectory that has converged gives its attractor. From one that has not, as after few
    `steps`, Newton's method may reach any fixed point, including unstable ones. Each Newton
    iteration costs about as much as ``2 * latent`` inference steps, for each distinct point.

    Parameters
    ----------
    model, x
        As in `repeated_inference`.
    steps
        The number of inference steps before Newton's method starts.
    separation
        Latents that are closer than this count as one point.
    difference
        None differentiates the model exactly. For functions that `autodiff` cannot trace, give the
        step of central differences, such as 1e-5, or 1e-2 if they compute in float32.

    Returns
    -------
    FixedPoints
        The distinct fixed points ``(points, latent)``, the eigenvalues of their Jacobians, and the
        point that each example reached.

    Examples
    --------
    >>> bistable = lambda x: np.tanh(2 * x), lambda z: z
    >>> points = fixed_points(bistable, np.array([[0.5], [0.9], [0.0]]))
    >>> points.latents.ravel().round(3), points.stable, points.reached
    (array([0.958, 0.   ]), array([ True, False]), array([0, 0, 1]))
    """
    x = check_initial_data(model, x)
    encode, decode = get_encode_and_decode(model)
    separation = check_range(separation, "separation", np.finfo(float).tiny)
    if difference is not None:
        difference = check_range(difference, "difference", np.finfo(float).tiny)
    for state in inference_steps(model, x, check_count(steps, "steps", 1)):
        latents = state.latents
    if latents.ndim != 2 or not latents.size:
        raise ValueError(f"latents need shape (n, latent), with no empty axis; got {latents.shape}")
    latent_size = latents.shape[1]
    check_memory(64.0 * latent_size**2, f"a Jacobian for {latent_size:,} latents")

    latent_map = _LatentMap(lambda z: encode(decode(z)), latents, difference)
    batch_size = max(1, _BATCH_ROWS // latent_size)
    with np.errstate(all="ignore"):  # a search may diverge, and is then dropped
        host_latents = backend.to_host(latents).astype(np.float64)
        starts, start_indices = _group_nearby_points(host_latents, separation)
        solutions = [
            latent_map.find_fixed_points(starts[i : i + batch_size])
            for i in range(0, len(starts), batch_size)
        ]
    solved = np.concatenate([starts[:0], *solutions])
    points, point_indices = _group_nearby_points(solved, separation)

    # Appending -1 to an index table maps the index -1 to itself.
    reached = np.append(point_indices, -1)[start_indices]
    order = np.argsort(-np.bincount(reached[reached >= 0], minlength=len(points)), kind="stable")
    points = points[order]
    reached = np.append(np.argsort(order), -1)[reached]

    eigenvalues = np.empty(points.shape, get_complex_dtype(latents.dtype))
    for row, point in zip(eigenvalues, points, strict=True):
        values = np.linalg.eigvals(latent_map.compute_jacobians(point[None])[0])
        row[:] = values[np.argsort(-abs(values), kind="stable")]
    arrays = points.astype(latents.dtype), eigenvalues, reached
    return FixedPoints(*(np.asarray(array, like=latents) for array in arrays))


def _group_nearby_points(points: np.ndarray, separation: float) -> tuple[np.ndarray, np.ndarray]:
    """Return one point of each group, and each point's group index, or -1 if it is not finite."""
    # Sorting along the axis of greatest variance avoids comparing all pairs.
    finite = np.flatnonzero(np.isfinite(points).all(axis=1))
    axis = points[finite].var(axis=0).argmax() if len(finite) else 0
    order = finite[np.argsort(points[finite, axis])]
    keys = points[order, axis]
    groups = np.full(len(points), -1)
    representatives: list[int] = []
    for position, i in enumerate(order):
        if groups[i] < 0:
            stop = np.searchsorted(keys, keys[position] + separation, "right")
            candidates = order[position:stop]
            candidates = candidates[groups[candidates] < 0]
            distances = np.linalg.norm(points[candidates] - points[i], axis=1)
            groups[candidates[distances < separation]] = len(representatives)
            representatives.append(i)
    return points[representatives], groups


class _LatentMap:
    """The map `step` from z(t) to z(t + 1), on host arrays. It runs on the device of `like`."""

    def __init__(self, step: Callable[[Array], Array], like: Array, difference: float | None):
        self.step = step
        self.like = like
        self.difference = difference
        # A model that returns float32 for float64 input limits the attainable tolerance.
        epsilon = np.finfo(self(backend.to_host(like[:1]).astype(np.float64)).dtype).eps
        self.tolerance = float(epsilon) ** (2 / 3)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return backend.to_host(self.step(np.asarray(z, like=self.like)))

    def compute_jacobians(self, z: np.ndarray) -> np.ndarray:
        """Return the Jacobians ``(n, latent, latent)``, from one copy of `z` per row or column."""
        size = z.shape[1]
        copies = z.repeat(size, axis=0)
        unit_vectors = np.tile(np.eye(size), (len(z), 1))
        if (h := self.difference) is not None:
            columns = (self(copies + h * unit_vectors) - self(copies - h * unit_vectors)) / (2 * h)
            return np.asarray(columns).reshape(-1, size, size).swapaxes(1, 2)
        try:
            pullback = autodiff.vjp(self.step, np.asarray(copies, like=self.like))[1]
        except TypeError as error:
            raise TypeError(
                "autodiff cannot trace this encoder and decoder; pass difference=1e-5 for central "
                "differences"
            ) from error
        rows = pullback(np.asarray(unit_vectors, like=self.like))[0]
        return backend.to_host(rows).reshape(-1, size, size)

    def find_fixed_points(self, z: np.ndarray) -> np.ndarray:
        """Run Newton's method with backtracking from each row of `z`. Failed rows become NaN."""
        residuals = self(z) - z
        z = z.copy()
        is_active = np.ones(len(z), bool)
        for _ in range(_MAX_NEWTON_ITERATIONS):
            errors = np.linalg.norm(residuals, axis=1)
            is_converged = errors <= self.tolerance * np.maximum(np.linalg.norm(z, axis=1), 1)
            rows = np.flatnonzero(is_active & ~is_converged & np.isfinite(errors))
            if not len(rows):
                break
            matrices = np.eye(z.shape[1]) - self.compute_jacobians(z[rows])
            matrices = np.nan_to_num(matrices, posinf=0, neginf=0)
            updates = _solve_linear_systems(matrices, residuals[rows])
            for _ in range(_MAX_STEP_HALVINGS):
                trial = z[rows] + updates
                trial_residuals = self(trial) - trial
                is_improved = np.linalg.norm(trial_residuals, axis=1) < errors[rows]
                z[rows[is_improved]] = trial[is_improved]
                residuals[rows[is_improved]] = trial_residuals[is_improved]
                rows = rows[~is_improved]
                updates = updates[~is_improved] / 2
                if not len(rows):
                    break
            is_active[rows] = False  # no step length reduced their residuals
        return np.where((is_converged & np.isfinite(errors))[:, None], z, np.nan)


def _solve_linear_systems(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrices, vectors[..., None])[..., 0]
    except np.linalg.LinAlgError:  # singular, for example near a line of fixed points
        return np.asarray(np.linalg.pinv(matrices) @ vectors[..., None])[..., 0]
