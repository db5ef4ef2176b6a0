"""Differentiable statistics of patches.

The groups of the window are the channel blocks, which are pooled into `set_count` sets. Both public
functions also return their images, for the caller to use instead of `x`. The cotangent of the
convolution then reaches their adjoints, which add it in the same pass.
"""

from typing import Any, cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.cuda import share
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.layers._conv import primitives
from orthoharm.layers._conv.im2col import apply_col2im, apply_im2col
from orthoharm.layers._conv.window import Window, make_window
from orthoharm.layers._whitening import covariance_cpu

PIXEL_WINDOW = make_window((1, 1), 1)
"""The window for which each example is one sample."""


def _gather_samples(x: Array, window: Window, set_count: int) -> Array:
    """Return the samples of each set, (sets, n, d)."""
    size = window.tap_count * x.shape[-1] // window.groups
    patches = apply_im2col(x, window).reshape(-1, set_count, window.groups // set_count, size)
    return patches.swapaxes(0, 1).reshape(set_count, -1, size)


def _scatter_samples(samples: Array, window: Window) -> Array:
    """Apply the adjoint of `_gather_samples`."""
    set_count, _, size = samples.shape
    patches = samples.reshape(set_count, -1, window.groups // set_count, size).swapaxes(0, 1)
    shape = -1, window.position_count, window.groups, window.tap_count, size // window.tap_count
    return apply_col2im(patches.reshape(shape), window)


def _centre_samples(x: Array, window: Window, set_count: int) -> tuple[Array, Array]:
    """Return the samples minus their mean, and that mean."""
    samples = _gather_samples(x, window, set_count)
    differences = samples - samples[:, :1]  # exact for constants, and for large offsets
    mean_difference = differences.mean(axis=1, keepdims=True)
    return differences - mean_difference, samples[:, :1] + mean_difference


@autodiff.primitive
def _compute_covariance(x: Array, window: Window, set_count: int) -> tuple[Array, ...]:
    """Return `x`, the mean and the covariance, and on the CPU also the centre for the adjoint."""
    if not is_on_host(x):
        centred, mean = _centre_samples(x, window, set_count)
        return x, mean, matmul(centred.swapaxes(1, 2), centred) / centred.shape[1]
    centre, covariance = covariance_cpu.compute_moments(cast("np.ndarray", x), window, set_count)
    size = covariance.shape[2]
    return x, centre[:, :1, :size] + centre[:, 1:, :size], covariance, centre


def _compute_covariance_adjoint(
    g: list[Any], out: Any, x: Any, window: Window, set_count: int
) -> Array:
    """Use one matrix product, since the covariance is symmetric and stationary in the mean."""
    grad_images = g[0]
    grad_mean, grad_covariance = autodiff.fill_unused(g[1:3], out[1:3])
    if is_on_host(x) and not autodiff.is_traced(grad_images, grad_mean, grad_covariance, x):
        cotangents: tuple[Any, Any, Any] = grad_mean, grad_covariance, grad_images
        return covariance_cpu.compute_gradient(x, window, out[3], *cotangents)
    centred = _centre_samples(x, window, set_count)[0]
    sample_count = centred.shape[1]
    matrices = (grad_covariance + grad_covariance.swapaxes(1, 2)) / sample_count
    biases = grad_mean / sample_count
    grad_x = _scatter_samples(matmul(centred, matrices) + biases, window)
    return grad_x if grad_images is None else grad_images + grad_x


_compute_covariance.define_adjoints(_compute_covariance_adjoint)


def compute_patch_covariance(x: Array, window: Window, set_count: int) -> tuple[Array, ...]:
    """Return `x`, and the mean (sets, 1, d) and the covariance (sets, d, d) of its patches."""
    return tuple(_compute_covariance(x, window, set_count)[:3])


@autodiff.primitive
def _compute_batch_moments(x: Array) -> tuple[Array, Array]:
    """Return `x` (batch, n), and the batch means of `x` and of its square, (2, n)."""
    squares = np.einsum("bi,bi->i", x, x) if is_on_host(x) else (x * x).sum(axis=0)
    return x, np.stack([x.sum(axis=0), squares]) / len(x)


@backend.RowKernel
def _add_affine(
    start: int, stop: int, g: np.ndarray, x: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> None:
    for row in share(start, stop):
        for i in range(x.shape[1]):
            out[row, i] = g[row, i] + coefficients[0, i] + coefficients[1, i] * x[row, i]


def _compute_batch_moments_adjoint(g: list[Array], out: tuple[Array, ...], x: Array) -> Array:
    grad_x, grad_moments = autodiff.fill_unused(g, out)
    coefficients = np.stack([grad_moments[0], 2 * grad_moments[1]]) / len(x)
    if autodiff.is_traced(grad_x, coefficients, x):
        return grad_x + coefficients[0] + coefficients[1] * x
    row_cost = x.shape[1] // 4
    return _add_affine(grad_x, x, coefficients, like=x, shape=x.shape, dtype=x.dtype, cost=row_cost)


_compute_batch_moments.define_adjoints(_compute_batch_moments_adjoint)


def compute_patch_variance(x: Array, window: Window, set_count: int) -> tuple[Array, Array, Array]:
    """Return `x`, and the mean and the variances of its patches, both (sets, 1, d).

    It averages `x` and its square over the batch first. Correlating those two images with a
    constant then sums them over the positions, without building any patches.
    """
    flat_x, batch_moments = _compute_batch_moments(x.reshape(len(x), -1))
    channel_count = 2 * x.shape[3]
    pixels = batch_moments.reshape(2, -1, x.shape[3]).swapaxes(0, 1)
    image = pixels.reshape(1, *window.image_shape, channel_count)
    ones = backend.ones((1, *window.output_shape, channel_count), x.dtype, like=x)
    sums = primitives.compute_kernel_gradient(image, ones, window._replace(groups=channel_count))
    blocks_per_set = window.groups // set_count
    sums = sums.reshape(window.tap_count, 2, set_count, blocks_per_set, -1).sum(axis=3)
    sums = sums.transpose(1, 2, 0, 3).reshape(2, set_count, 1, -1)
    mean, mean_square = sums / (window.position_count * blocks_per_set)
    return flat_x.reshape(x.shape), mean, np.maximum(mean_square - mean * mean, 0)
