"""The rotation that best aligns one signal on the sphere with another."""

import numpy as np
import scipy
from scipy.spatial.transform import Rotation

from orthoharm import backend
from orthoharm.backend import Array
from orthoharm.backend.validation import check_count
from orthoharm.sphharm._coefficients.bases import to_real_basis
from orthoharm.sphharm._coefficients.blocks import correlate_s2
from orthoharm.sphharm._coefficients.layout import Basis, check_basis, check_coefficients
from orthoharm.sphharm._rotation.api import rotate
from orthoharm.sphharm._so3.transform import SO3Transform
from orthoharm.sphharm._special.generators import apply_generators, contract_generators

_MAX_CANDIDATES = 32  # the global maximum need not be next to the largest sample
_THRESHOLD_MARGIN = 0.2  # in standard deviations of the correlation
_MAX_NEWTON_STEPS = 60
_CONVERGED_STEP_RADIANS = 1e-8
_MIN_RELATIVE_CURVATURE = 1e-7  # of the largest curvature
_MIN_CURVATURE = 1e-300  # prevents a division by zero for constant signals


def _find_local_maxima(source: np.ndarray, target: np.ndarray, lmax: int) -> np.ndarray:
    """Return rotation matrices at the correlation's largest local maxima on an oversampled grid."""
    beta_count = 3 * lmax // 2 + 3
    so3 = SO3Transform(lmax, shape=(beta_count, 2 * beta_count, 2 * beta_count))
    size = (lmax + 1) ** 2
    blocks = correlate_s2(target[:, :size], source[:, :size], channels=True)
    values = np.asarray(so3.synthesize(blocks))
    neighborhood_max = scipy.ndimage.maximum_filter(values, 3, mode=("nearest", "wrap", "wrap"))
    # At this bandwidth, the sample next to a maximum has over half of its height above the mean.
    threshold = values.max() / 2 - _THRESHOLD_MARGIN * values.std()
    maxima = np.flatnonzero((values == neighborhood_max) & (values >= threshold))
    candidates = maxima[np.argsort(-values.flat[maxima], kind="stable")[:_MAX_CANDIDATES]]
    beta, alpha, gamma = np.unravel_index(candidates, so3.shape)
    angles = np.stack([so3.alpha[alpha], so3.beta[beta], so3.gamma[gamma]], axis=-1)
    return np.asarray(Rotation.from_euler("ZYZ", angles).as_matrix())


def _refine_by_newton(
    source: np.ndarray, target: np.ndarray, rotations: np.ndarray, max_step_radians: float
) -> np.ndarray:
    """Maximise the correlation from each of `rotations`, in place, and return the best result."""
    correlations = np.empty(len(rotations))
    active = np.arange(len(rotations))
    for _ in range(_MAX_NEWTON_STEPS):
        rotated = rotate(source, rotations[active, None])
        targets = np.broadcast_to(target, rotated.shape)
        axes = np.broadcast_to(np.eye(3), (*rotated.shape[:2], 3, 3))
        correlations[active] = np.sum(rotated * target, axis=(1, 2))
        gradient = contract_generators(targets, rotated, 0).sum(axis=1)
        hessian_columns = [
            contract_generators(targets, apply_generators(axes[..., k], rotated, 0), 0).sum(axis=1)
            for k in range(3)
        ]
        hessian = np.stack(hessian_columns, axis=-1)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian + hessian.mT)
        # Absolute values make the step ascend from a saddle point too. The floor suppresses steps
        # along a symmetry axis, where the curvature is zero.
        floor = _MIN_RELATIVE_CURVATURE * abs(eigenvalues).max(axis=1, keepdims=True)
        curvatures = abs(eigenvalues) / 2 + floor + _MIN_CURVATURE
        steps = np.matvec(eigenvectors, np.vecmat(gradient, eigenvectors) / curvatures)
        step_lengths = np.hypot.reduce(steps, axis=1)
        steps *= max_step_radians / np.maximum(step_lengths, max_step_radians)[:, None]
        rotations[active] = Rotation.from_rotvec(steps).as_matrix() @ rotations[active]
        active = active[step_lengths > _CONVERGED_STEP_RADIANS]
        if not len(active):
            break
    return np.asarray(rotations[np.argmax(correlations)])


def _align_pair(source: np.ndarray, target: np.ndarray, lmax: int, search_lmax: int) -> np.ndarray:
    """Return the best rotation matrix for real signals of shape (channels, coefficients)."""
    degree = min(search_lmax, lmax)
    rotations = _find_local_maxima(source, target, degree)
    while degree < lmax:  # Newton's method still converges after the bandwidth is doubled
        size = (degree + 1) ** 2
        refined = [
            _refine_by_newton(source[:, :size], target[:, :size], rotation[None], 1 / (degree + 1))
            for rotation in rotations
        ]
        rotations = np.stack(refined)
        degree = 2 * degree + 1
    return _refine_by_newton(source, target, rotations, 1 / (lmax + 1))


def align(
    source: Array,
    target: Array,
    basis: Basis | None = None,
    *,
    channels: bool = False,
    search_lmax: int | None = None,
) -> Rotation:
    """Find the rotation R for which ``rotate(source, R)`` is closest to `target`.

    It samples their correlation on all of SO(3), which costs O(lmax^4), and refines the largest
    local maxima up to rounding error. If a symmetry makes several rotations equally good, it
    returns one of them.

    Parameters
    ----------
    source, target : array, shape (..., (lmax+1)**2)
        Coefficients, with at most one batch axis after broadcasting.
    basis : {"real", "complex"}, optional
        Real by default. It must be given for coefficients of complex dtype.
    channels : bool
        Whether the second-to-last axis holds channels that rotate together.
    search_lmax : int, optional
        The largest degree in the sampled correlation; the refinement uses all degrees. That saves
        time at high lmax, if the low degrees are enough to determine the orientation.

    Returns
    -------
    scipy.spatial.transform.Rotation
        A single rotation, or one for each entry of the batch axis.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal(25)
    >>> align(x, rotate(x, Rotation.from_rotvec([0.1, 0.2, 0.3]))).as_rotvec().round(10)
    array([0.1, 0.2, 0.3])
    """
    source, lmax = check_coefficients(source)
    target, target_lmax = check_coefficients(target)
    if target_lmax != lmax:
        raise ValueError(f"source has lmax={lmax}, but target has lmax={target_lmax}")
    pair = np.array(np.broadcast_arrays(backend.to_host(source), backend.to_host(target)))
    if check_basis(basis, pair) == "complex":
        pair = np.asarray(to_real_basis(pair))
    if not channels:
        pair = pair[..., None, :]
    if pair.ndim not in (3, 4):
        raise ValueError(
            f"align takes at most one batch axis; got shapes {source.shape} and {target.shape}"
        )
    if not np.isfinite(pair).all():
        raise ValueError("source and target must be finite")
    if pair.dtype.kind == "c":
        pair = np.concatenate([pair.real, pair.imag], axis=-2)
    pair = pair.astype(float)
    pair[..., 0] = 0  # the means are invariant, and would only reduce the precision
    scales = abs(pair).max(axis=(-2, -1), keepdims=True, initial=0)
    pair /= np.where(scales > 0, scales, 1)
    search_lmax = lmax if search_lmax is None else check_count(search_lmax, "search_lmax")

    batch_shape = pair.shape[1:-2]
    matrices = np.empty((*batch_shape, 3, 3))
    for index in np.ndindex(batch_shape):
        matrices[index] = _align_pair(pair[0][index], pair[1][index], lmax, search_lmax)
    return Rotation.from_matrix(matrices)
