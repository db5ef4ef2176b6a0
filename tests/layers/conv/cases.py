"""Reference convolutions, their dense matrices, and Hypothesis strategies for random cases."""

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from orthoharm import autodiff
from orthoharm.tests.support import draw_normal

MODES = pytest.mark.parametrize("mode", ["zeros", "circular"])


def convolve_directly(
    x, kernel, stride=(1, 1), padding=(0, 0), mode="zeros", dilation=(1, 1), groups=1
):
    """The reference for `conv2d`: a sum over taps of shifted copies of the padded images."""
    extents = compute_extents(kernel.shape[:2], dilation)
    if padding == "same":
        pad_widths = [(extent // 2, extent - extent // 2) for extent in extents]
    else:
        pad_widths = [(width, width) for width in padding]
    padded = np.pad(x, [(0, 0), *pad_widths, (0, 0)], "wrap" if mode == "circular" else "constant")
    rows, columns = np.subtract(padded.shape[1:3], extents)
    out = 0
    for i, j in np.ndindex(kernel.shape[:2]):
        shifted = padded[:, i * dilation[0] :, j * dilation[1] :][:, :rows, :columns]
        pairs = zip(np.split(shifted, groups, -1), np.split(kernel[i, j], groups, -1), strict=True)
        out = out + np.concatenate([pixels @ weights for pixels, weights in pairs], axis=-1)
    return out[:, :: stride[0], :: stride[1]]


def compute_extents(kernel_shape, dilation):
    """Return the distance in pixels from the first tap to the last, along each axis."""
    return np.multiply(dilation, np.subtract(kernel_shape, 1))


def assume_kernel_fits(image_shape, kernel_shape, padding, dilation):
    """Reject a Hypothesis example whose dilated kernel is larger than the padded image."""
    extents = compute_extents(kernel_shape, dilation)
    assume(padding == "same" or all(np.add(image_shape, np.multiply(2, padding)) > extents))


def compute_value_and_vjp(function, *args):
    """Return ``function(*args)``, and its pullback of a fixed cotangent."""
    out, pullback = autodiff.vjp(function, *args)
    return out, pullback(np.cos(np.arange(out.size, like=out)).reshape(out.shape).astype(out.dtype))


def build_dense_matrix(kernel, image_shape, **options):
    """Return the matrix of a convolution, from its outputs for all unit vectors."""
    shape = *image_shape, kernel.shape[2] * options.get("groups", 1)
    unit_images = np.eye(np.prod(shape)).reshape(-1, *shape)
    return convolve_directly(unit_images, kernel, **options).reshape(len(unit_images), -1).T


def build_circular_matrix(kernel, image_shape, **options):
    return build_dense_matrix(kernel, image_shape, padding="same", mode="circular", **options)


def generate_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


@st.composite
def generate_kernels(draw):
    """Generate a kernel, and the options stride, dilation and groups."""
    groups, group_inputs, group_outputs = (draw(st.integers(1, maximum)) for maximum in (2, 2, 9))
    options = {
        "stride": draw(generate_pairs(1, 3)),
        "dilation": draw(generate_pairs(1, 2)),
        "groups": groups,
    }
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return draw_normal(
        rng, *draw(generate_pairs(1, 4)), group_inputs, groups * group_outputs
    ) / 3, options


@st.composite
def generate_convolutions(draw):
    """Generate a kernel, an image shape, and every option except the mode."""
    kernel, options = draw(generate_kernels())
    image_shape = draw(generate_pairs(1, 7))
    padding = draw(st.just("same") | generate_pairs(0, 3))
    assume_kernel_fits(image_shape, kernel.shape[:2], padding, options["dilation"])
    return kernel, image_shape, options | {"padding": padding}
