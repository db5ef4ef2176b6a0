"""Covariances, their inverse square roots, and ZCA and PCA whitening."""

import math
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_array, as_real, cast_precision
from orthoharm.backend.validation import check_choice, check_count, check_memory, check_range
from orthoharm.layers._base import Layer, cast_parameter_like, check_features
from orthoharm.layers._whitening import moments, roots

_CHUNK_ELEMENTS = 2**20  # read at a time by `Whitening.fit`
_WORKSPACE_BYTES_PER_ENTRY = 48.0  # of a covariance matrix


def _check_finite(x: Array, name: str) -> None:
    if not np.isfinite(x).all():
        raise ValueError(f"{name} must be finite; got NaN or infinity")


def _check_samples(samples: Array) -> Array:
    """Return `samples` as a finite real array (..., n, features), or raise."""
    samples = as_real(samples, "the samples")
    if samples.ndim < 2 or 0 in samples.shape[-2:]:
        raise ValueError(f"samples need a nonempty shape (n, features); got {samples.shape}")
    *batch_shape, _, feature_count = samples.shape
    nbytes = _WORKSPACE_BYTES_PER_ENTRY * math.prod(batch_shape) * feature_count**2
    check_memory(nbytes, f"a covariance of {feature_count:,} features")
    _check_finite(samples, "the samples")
    return samples


def _compute_moments(samples: Any) -> tuple[Array, Array]:
    """Return the mean (..., 1, features) and the covariance (..., features, features)."""
    *batch_shape, sample_count, size = samples.shape
    set_count = math.prod(batch_shape)
    if not set_count:
        return samples[..., :1, :], samples.swapaxes(-1, -2) @ samples
    # Each sample becomes an image of one pixel, and each batch element a group of its channels.
    if batch_shape:
        samples = np.moveaxis(samples, -2, 0)
    pixels = samples.reshape(sample_count, 1, 1, -1)
    window = moments.PIXEL_WINDOW._replace(groups=set_count)
    _, mean, matrix = moments.compute_patch_covariance(pixels, window, set_count)
    return mean.reshape(*batch_shape, 1, size), matrix.reshape(*batch_shape, size, size)


def _bound_rounding_variance(mean: Array, covariance: Array, machine_eps: float) -> Array:
    """Return a bound on the variance that rounding adds to each feature, (..., 1, features)."""
    return machine_eps**2 * (mean**2 + np.diagonal(covariance, 0, -2, -1)[..., None, :])


def _accumulate_moments(samples: Any) -> tuple[Array, Array, float]:
    """Return the mean, the covariance and the largest machine epsilon of an array or its chunks."""
    count = 0
    machine_eps = 0.0
    mean: Any = 0.0
    matrix: Any = 0.0
    for chunk in [samples] if hasattr(samples, "shape") else samples:
        chunk = chunk if hasattr(chunk, "shape") else as_array(chunk, "a chunk")
        if len(chunk.shape) != 2 or (count and chunk.shape[1] != len(matrix)):
            expected = len(matrix) if count else "features"
            raise ValueError(
                f"samples, or each of its chunks, needs shape (n, {expected}); got {chunk.shape}"
            )
        row_count, feature_count = chunk.shape
        part_rows = max(feature_count, _CHUNK_ELEMENTS // max(feature_count, 1))
        for start in range(0, row_count, part_rows):
            part = _check_samples(chunk[start : start + part_rows])
            part_mean, part_matrix = _compute_moments(part.astype(np.float64, copy=False))
            machine_eps = max(machine_eps, float(np.finfo(part.dtype).eps))
            count += len(part)
            weight = len(part) / count
            delta = part_mean - mean
            mean = mean + weight * delta
            matrix = (1 - weight) * (matrix + weight * delta.T @ delta) + weight * part_matrix
    if not count:
        raise ValueError("there are no samples to fit")
    return mean, matrix, machine_eps


def covariance(samples: Array) -> Array:
    """Compute the covariance matrix of samples. It is differentiable.

    Parameters
    ----------
    samples : (..., n, features) array

    Returns
    -------
    (..., features, features) array
        The covariance about the mean, divided by n and not by n - 1.

    Examples
    --------
    >>> covariance(np.array([[0.0, 1.0], [2.0, 5.0]]))
    array([[1., 2.],
           [2., 4.]])
    """
    return _compute_moments(_check_samples(samples))[1]


def inverse_sqrt(covariance: Array, iterations: int | None = None) -> Array:
    """Compute the symmetric inverse square root of positive semidefinite matrices.

    It is differentiable, also at repeated eigenvalues.

    Parameters
    ----------
    covariance : (..., d, d) array
        The matrices. Only their symmetric part is used.
    iterations : int, optional
        By default the root is exact, from an eigendecomposition. It is then 0 in directions that
        are null up to rounding error, and has first derivatives only. An integer selects that many
        Newton-Schulz steps, each of which costs less than two matrix products. An eigenvalue that
        is a fraction r of the Frobenius norm needs about ``4 + 1.23 * log(1 / r)`` steps; with
        fewer, its direction is amplified too little.

    Returns
    -------
    (..., d, d) array

    Raises
    ------
    ValueError
        If a negative eigenvalue exceeds the rounding error, or makes the iteration diverge.

    Examples
    --------
    >>> inverse_sqrt(np.diag([4.0, 0.0]))
    array([[0.5, 0. ],
           [0. , 0. ]])
    """
    matrix = as_real(covariance, "covariance")
    iterations = roots.check_iterations(iterations)
    if matrix.ndim < 2 or not 0 < matrix.shape[-1] == matrix.shape[-2]:
        raise ValueError(f"covariance needs shape (..., d, d); got {matrix.shape}")
    nbytes = roots.count_workspace_matrices(iterations) * matrix.size * matrix.dtype.itemsize
    check_memory(nbytes, "the inverse square root")
    _check_finite(matrix, "covariance")
    matrix = (matrix + matrix.swapaxes(-1, -2)) / 2
    if iterations is None:
        return roots.compute_exact_root(matrix)
    stack = matrix.reshape(-1, *matrix.shape[-2:])
    identities = np.broadcast_to(roots.get_identity_like(stack), stack.shape)
    return roots.apply_root(stack, 0.0, identities, iterations)[0].reshape(matrix.shape)


def whiten(samples: Array, *, eps: float = 0.0) -> Array:
    """Apply ZCA whitening: return the closest samples with mean 0 and identity covariance.

    It computes in float64, and has first derivatives only.

    Parameters
    ----------
    samples : (..., n, features) array
    eps : float
        Added to the eigenvalues of the covariance, which is divided by n.

    Returns
    -------
    (..., n, features) array
        The whitened samples, in the precision of `samples`. They are 0 in directions whose variance
        is only rounding error.

    Examples
    --------
    >>> whiten(np.array([[1.0, 7.0], [5.0, 7.0]]))
    array([[-1.,  0.],
           [ 1.,  0.]])
    """
    samples = _check_samples(samples)
    eps = check_range(eps, "eps", 0)
    samples64 = cast_precision(samples, np.dtype(np.float64))
    mean, matrix = _compute_moments(samples64)
    machine_eps = float(np.finfo(samples.dtype).eps)
    noise = _bound_rounding_variance(*autodiff.stop_gradient((mean, matrix)), machine_eps)
    root = roots.compute_exact_root(matrix + eps * roots.get_identity_like(matrix), noise)
    return cast_precision(roots.multiply_matrices(samples64 - mean, root), samples.dtype)


class Whitening(Layer):
    """A fitted, invertible whitening transform. Create one with `fit`.

    In a model, it is a layer that calls `apply` and has no trainable parameters.

    Parameters
    ----------
    mean : (features,) array
    matrix : (features, outputs) array
        `apply` computes ``(x - mean) @ matrix``.
    inverse : (outputs, features) array
        `invert` computes ``y @ inverse + mean``.

    Attributes
    ----------
    fitted : State
        Its value is ``(mean, matrix, inverse)``, which `fit` gives in float64.

    Examples
    --------
    >>> pca = Whitening.fit(np.array([[1.0, 7.0], [5.0, 7.0]]), "pca", components=1)
    >>> pca.apply(np.array([9.0, 7.0])), pca.invert(np.array([3.0]))
    (array([3.]), array([9., 7.]))
    """

    def __init__(self, mean: Array, matrix: Array, inverse: Array) -> None:
        self.fitted = autodiff.State((mean, matrix, inverse))

    @classmethod
    def fit(
        cls,
        samples: Array | Iterable[Array],
        method: Literal["zca", "pca"] = "zca",
        *,
        eps: float = 0.0,
        components: int | None = None,
    ) -> Self:
        """Fit a whitening transform in one pass, with one chunk of samples in memory at a time.

        Parameters
        ----------
        samples : (n, features) array, or an iterable of such chunks
            An array may be a memory map or an HDF5 data set.
        method : {"zca", "pca"}
            ``"zca"`` keeps the axes of the features. ``"pca"`` gives the principal components in
            order of decreasing variance, each with the sign that makes its largest entry positive.
        eps : float
            As in `whiten`.
        components : int, optional
            The number of directions of largest variance to keep; by default, all.

        Returns
        -------
        Whitening
            The transform. It has `components` outputs for ``"pca"``, and otherwise one per feature.
        """
        check_choice(method, "method", ("zca", "pca"))
        eps = check_range(eps, "eps", 0)
        count = None if components is None else check_count(components, "components", 1)
        mean, covariance, machine_eps = _accumulate_moments(samples)
        if count and count > len(covariance):
            raise ValueError(f"components={count} exceeds the {len(covariance)} features")
        noise = _bound_rounding_variance(mean, covariance, machine_eps)
        regularized = covariance + eps * roots.get_identity_like(covariance)
        gains, axes = roots.compute_root_spectrum(regularized, noise)
        gains = gains[::-1][:count]
        axes = axes[:, ::-1][:, :count]
        axes = axes * np.sign(np.take_along_axis(axes, abs(axes).argmax(axis=0)[None], 0))
        matrix = axes * gains
        inverse = (axes * (gains > 0) / (gains + (gains == 0))).T
        if method == "zca":
            matrix = matrix @ axes.T
            inverse = axes @ inverse
        return cls(mean[0], matrix, inverse)

    def apply(self, x: Array) -> Array:
        """Whiten samples. It is differentiable.

        Parameters
        ----------
        x : (..., features) array

        Returns
        -------
        (..., outputs) array
        """
        mean, matrix, _ = self.fitted.value
        x = check_features(x, len(matrix), self)
        # Subtract the float64 mean in two parts, so that a large offset costs float32 no digits.
        rounded_mean = cast_parameter_like(mean, x)
        return (
            x - rounded_mean - cast_parameter_like(mean - rounded_mean, x)
        ) @ cast_parameter_like(matrix, x)

    def invert(self, y: Array) -> Array:
        """Map whitened samples back to the original features.

        Parameters
        ----------
        y : (..., outputs) array

        Returns
        -------
        (..., features) array
            The input of `apply`, except that null and dropped directions have the value of the
            mean.
        """
        mean, _, inverse = self.fitted.value
        y = check_features(y, len(inverse), self)
        return y @ cast_parameter_like(inverse, y) + cast_parameter_like(mean, y)

    def __call__(self, x: Array, /, *, training: bool | None = None) -> Array:
        """Return ``self.apply(x)``. `training` is ignored."""
        return self.apply(x)
