"""The convolution and its two adjoints. Each is bilinear, and its adjoints are the other two.

The algorithm is selected here. Each algorithm is a module with the functions ``compute_output``,
``compute_input_gradient`` and ``compute_kernel_gradient``.
"""

import functools
from types import ModuleType
from typing import Any, cast

import numpy as np

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import is_on_host
from orthoharm.layers._conv import depthwise, im2col_gemm, implicit_gemm, stencils, winograd
from orthoharm.layers._conv.window import Window


def _select_algorithm(
    images: Array, window: Window, in_channels: int, out_channels: int
) -> ModuleType:
    """Return the algorithm for the device and the batch size of `images`."""
    if is_on_host(images):
        return _select_cpu_algorithm(window, len(images), in_channels, out_channels)
    return im2col_gemm


@functools.lru_cache(maxsize=1024)
def _select_cpu_algorithm(
    window: Window, batch_size: int, in_channels: int, out_channels: int
) -> ModuleType:
    terms_per_tap = max(in_channels, out_channels) // window.groups
    if not (batch_size and stencils.fits_table_limit(window, terms_per_tap)):
        return im2col_gemm
    if window.groups == in_channels == out_channels:
        return depthwise
    if winograd.supports_input(window, in_channels, out_channels, batch_size):
        return winograd
    return implicit_gemm


def _compute_output(x: Array, kernel: Array, window: Window, bias: Array | None) -> Array:
    algorithm = _select_algorithm(x, window, x.shape[3], kernel.shape[3])
    return algorithm.compute_output(x, kernel, window, bias)


# The same function, with separate adjoints and with one that computes both gradients together.
_convolve_separately = autodiff.primitive(_compute_output)
_convolve_jointly = autodiff.primitive(_compute_output)


def convolve_images(x: Array, kernel: Array, window: Window, bias: Array | None = None) -> Array:
    """Convolve `x` (..., height, width, in) with `kernel` (kh, kw, in / groups, out).

    The arguments are not validated, and must have the same dtype.
    """
    if x.ndim != 4:
        y = convolve_images(x.reshape(-1, *x.shape[-3:]), kernel, window, bias)
        return y.reshape(x.shape[:-3] + y.shape[1:])
    if autodiff.is_traced(x) and autodiff.is_traced(kernel):
        return _convolve_jointly(x, kernel, window, bias)
    return _convolve_separately(x, kernel, window, bias)


@autodiff.primitive
def compute_input_gradient(grad_y: Array, kernel: Array, window: Window) -> Array:
    """Apply the transposed convolution to the output cotangent `grad_y`."""
    algorithm = _select_algorithm(grad_y, window, window.groups * kernel.shape[2], grad_y.shape[3])
    return algorithm.compute_input_gradient(grad_y, kernel, window)


@autodiff.primitive
def compute_kernel_gradient(x: Array, grad_y: Array, window: Window) -> Array:
    """Correlate the images `x` with the output cotangent `grad_y`."""
    algorithm = _select_algorithm(grad_y, window, x.shape[3], grad_y.shape[3])
    return algorithm.compute_kernel_gradient(x, grad_y, window)


def _compute_bias_gradient(grad_y: Array) -> Array:
    # NumPy sums whole rows of pixels several times as fast as rows of a few channels.
    batch_size, height, width, channel_count = grad_y.shape
    rows = grad_y.reshape(batch_size * height, width * channel_count)
    return rows.sum(axis=0).reshape(width, channel_count).sum(axis=0)


def _compute_all_gradients(
    grad_y: Array, y: Array, x: Array, kernel: Array, window: Window, bias: Array | None
) -> tuple[Any, ...]:
    grad_bias = None if bias is None else _compute_bias_gradient(grad_y)
    is_traced = autodiff.is_traced(grad_y, x, kernel)
    if not is_traced and _select_algorithm(grad_y, window, x.shape[3], grad_y.shape[3]) is winograd:
        # The joint kernel transforms `grad_y` only once.
        arrays = cast("tuple[np.ndarray, np.ndarray, np.ndarray]", (grad_y, x, kernel))
        return *winograd.compute_gradients(*arrays, window), None, grad_bias
    grad_x = compute_input_gradient(grad_y, kernel, window)
    grad_kernel = compute_kernel_gradient(x, grad_y, window)
    return grad_x, grad_kernel, None, grad_bias


_convolve_jointly.define_joint_adjoint(_compute_all_gradients)
_convolve_separately.define_adjoints(
    lambda grad_y, y, x, kernel, window, bias: compute_input_gradient(grad_y, kernel, window),
    lambda grad_y, y, x, kernel, window, bias: compute_kernel_gradient(x, grad_y, window),
    None,
    lambda grad_y, *_: _compute_bias_gradient(grad_y),
)
compute_input_gradient.define_adjoints(
    lambda g, out, grad_y, kernel, window: convolve_images(g, kernel, window),
    lambda g, out, grad_y, kernel, window: compute_kernel_gradient(g, grad_y, window),
)
compute_kernel_gradient.define_adjoints(
    lambda g, out, x, grad_y, window: compute_input_gradient(grad_y, g, window),
    lambda g, out, x, grad_y, window: convolve_images(x, g, window),
)
