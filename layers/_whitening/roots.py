"""Inverse square roots of symmetric matrices: exact, or by `newton_schulz`."""

from contextlib import nullcontext

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import cast_precision, is_on_host
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.backend.parallel.pool import run_tasks
from orthoharm.backend.validation import check_count
from orthoharm.layers._whitening import newton_schulz
from orthoharm.layers._whitening.graded import decompose_graded

_MIN_PANEL_ROWS = 144  # keep BLAS near its peak speed
_MAX_PANELS = 16
_MIN_TASK_MULTIPLICATIONS = 2**23  # outweigh waking a thread
_MIN_THREADED_BLAS_MULTIPLICATIONS = 2**18  # below this, BLAS starts no threads
_SERIAL_EIGH_SIDES = range(32, 320)  # LAPACK starts threads for these sizes, but gains nothing
_EXACT_ROOT_WORKSPACE_MATRICES = 8
# A variance within this factor of the rounding floor, or below this fraction of the largest
# eigenvalue, would lose its digits in an ordinary eigendecomposition.
_GRADED_MARGIN = 2**6
_GRADED_VARIANCE = 2.0**-36
_INDEFINITE_MESSAGE = "the covariance must be positive semidefinite, but has a negative eigenvalue"


def check_iterations(iterations: int | None) -> int | None:
    """Validate a number of Newton-Schulz steps. None selects the exact root."""
    return None if iterations is None else check_count(iterations, "iterations", 1)


def count_workspace_matrices(iterations: int | None) -> int:
    """Estimate how many matrices of its own size the computation of a root allocates."""
    return iterations or _EXACT_ROOT_WORKSPACE_MATRICES


def get_identity_like(a: Array) -> Array:
    """Return the identity matrix with the size, dtype and device of the matrices `a`."""
    return backend.identity(a.shape[-1], a.dtype, like=a)


@autodiff.primitive
def multiply_matrices(a: Array, b: Array) -> Array:
    """Compute ``a @ b`` on the pool, because BLAS threads would spin during the next kernels."""
    cost = a.size * b.shape[-1]
    if cost < _MIN_THREADED_BLAS_MULTIPLICATIONS or not is_on_host(a):
        return matmul(a, b)
    row_count = a.shape[-2]
    out = backend.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    max_panels = min(row_count // _MIN_PANEL_ROWS, cost // _MIN_TASK_MULTIPLICATIONS, _MAX_PANELS)
    panel_count = max(1, max_panels)

    def multiply_panel(index: int) -> None:
        rows = slice(row_count * index // panel_count, row_count * (index + 1) // panel_count)
        np.matmul(a[..., rows, :], b, out=out[..., rows, :])

    with backend.serial_blas():
        run_tasks(multiply_panel, panel_count)
    return out


multiply_matrices.define_adjoints(
    lambda g, out, a, b: multiply_matrices(g, b.swapaxes(-1, -2)),
    lambda g, out, a, b: multiply_matrices(a.swapaxes(-1, -2), g),
)


def compute_root_spectrum(covariance: Array, noise: Array | None = None) -> tuple[Array, Array]:
    """Return the *gains* ``eigenvalue ** -0.5`` and the eigenvectors as columns, in float64.

    A direction is null, and has gain 0, if rounding explains its variance: either the rounding of
    the matrix, or that of the samples, which adds the variance `noise` (..., 1, d) to each feature.
    The units of the features do not matter: widely different ones take a slower method on the host.
    """
    size = covariance.shape[-1]
    with backend.serial_blas() if size in _SERIAL_EIGH_SIDES else nullcontext():
        values, axes = np.linalg.eigh(covariance.astype(np.float64, copy=False))
    largest = abs(values).max(axis=-1, keepdims=True)
    machine_eps = float(np.finfo(covariance.dtype).eps)
    relative_floor = 4 * machine_eps + size * 2.0**-52  # of the input, and of the float64 solver
    tolerance = machine_eps**0.5
    variances = np.diagonal(covariance, 0, -2, -1)
    noise = np.zeros_like(variances[..., None, :]) if noise is None else noise
    resolution = max(_GRADED_MARGIN * relative_floor, _GRADED_VARIANCE) * largest
    is_graded = ((variances > noise[..., 0, :]) & (variances < resolution)).any(axis=-1)
    is_indefinite = (values < -tolerance * largest).any()
    floor = relative_floor * largest + (noise @ axes**2)[..., 0, :]
    resolved = np.where(values > floor, values, 0)
    if is_indefinite | is_graded.any():  # one synchronisation for both
        if is_indefinite:
            raise ValueError(f"{_INDEFINITE_MESSAGE}, {float(values.min()):.3g}")
        matrices, host_noise = (backend.to_host(x).astype(np.float64) for x in (covariance, noise))
        for index in map(tuple, np.argwhere(backend.to_host(is_graded))):
            result = decompose_graded(
                matrices[index], host_noise[index][0], relative_floor, tolerance
            )
            if result is not None:
                resolved[index], axes[index] = (np.asarray(x.copy(), like=axes) for x in result)
    return (resolved > 0) / np.sqrt(np.where(resolved > 0, resolved, 1)), axes


@autodiff.primitive
def _compute_root_with_spectrum(
    covariance: Array, noise: Array | None
) -> tuple[Array, Array, Array]:
    is_finite = np.isfinite(covariance)  # NaN propagates, for the training loop to report
    gains, axes = compute_root_spectrum(np.where(is_finite, covariance, 0), noise)
    root = multiply_matrices(axes * gains[..., None, :], axes.swapaxes(-1, -2))
    return np.where(is_finite, root, np.nan).astype(covariance.dtype), gains, axes


def _compute_root_adjoint(g: list[Array], out: tuple[Array, ...], *_: Array) -> Array:
    """Use divided differences of the gains, in a form that never divides by an eigenvalue gap."""
    if g[1] is not None or g[2] is not None:
        raise TypeError("the exact inverse square root has first derivatives only; use iterations=")
    gains, axes = out[1:]
    a = gains[..., None]
    b = gains[..., None, :]
    differences = np.where(a * b > 0, -((a * b) ** 2) / (a + b + (a + b == 0)), (a + b) ** 3)
    transposed = axes.swapaxes(-1, -2)
    grad_root = cast_precision(g[0], axes.dtype)
    in_eigenbasis = multiply_matrices(multiply_matrices(transposed, grad_root), axes)
    return multiply_matrices(multiply_matrices(axes, differences * in_eigenbasis), transposed)


_compute_root_with_spectrum.define_adjoints(_compute_root_adjoint)


def compute_exact_root(covariance: Array, noise: Array | None = None) -> Array:
    """Return the square root of the pseudo-inverse. Its derivative holds the rank fixed."""
    return _compute_root_with_spectrum(covariance, noise)[0]


def apply_root(
    covariance: Array, eps: float, weights: Array, iterations: int | None, allow_sync: bool = True
) -> tuple[Array, Array]:
    """Return ``(covariance + eps) ** -0.5 @ weights`` for stacks (sets, d, ...), and the root.

    The root is untraced, and the gradient is correct along symmetric directions. If Newton-Schulz
    diverges, raise ValueError. That needs a host-device synchronisation on a GPU, so there the
    result is NaN instead unless `allow_sync`.
    """
    if iterations is None:
        root = compute_exact_root(covariance + eps * get_identity_like(covariance))
        return multiply_matrices(root, weights), autodiff.stop_gradient(root)
    whitened, root, diverges = newton_schulz.apply_iteration(covariance, weights, eps, iterations)
    if not (allow_sync or is_on_host(diverges)):
        return np.where(diverges, np.nan, whitened), np.where(diverges, np.nan, root)
    if diverges.any():
        raise ValueError(
            f"Newton-Schulz diverges: {_INDEFINITE_MESSAGE}; add a multiple of the identity"
        )
    return whitened, root
