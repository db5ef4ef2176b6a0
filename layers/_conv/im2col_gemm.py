"""Any convolution on either device, as matrix products with one chunk of patches at a time.

A chunk is a few whole images or, if the patches of one image exceed the limit, a tile of one image.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orthoharm import backend
from orthoharm.backend import Array
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.layers._conv.im2col import apply_col2im, apply_im2col
from orthoharm.layers._conv.window import Axis, Window

# The maximum size of the patch matrix of one chunk.
_HOST_CHUNK_ELEMENTS = 2**21
_GPU_CHUNK_ELEMENTS = 2**27


class _Chunk(NamedTuple):
    """A convolution by `window` from ``images[source]`` to ``output[target]``."""

    source: tuple[slice, ...]
    target: tuple[slice, ...]
    window: Window


def _count_chunk_positions(like: Array, window: Window, channel_count: int) -> int:
    """Count the output positions whose patches fit in one chunk on the device of `like`."""
    max_elements = _HOST_CHUNK_ELEMENTS if is_on_host(like) else _GPU_CHUNK_ELEMENTS
    return max(1, max_elements // (window.tap_count * channel_count))


def _separate_padding(window: Window, max_positions: int) -> tuple[Window | None, Window]:
    """Return a one-tap window that pads the images, or None, and the window to apply after it.

    Padding first makes every tile a plain slice. Whole images need no such copy.
    """
    if window.position_count <= max_positions or not window.reads_padding:
        return None, window
    rows, columns = (axis._replace(tap_count=1, stride=1, dilation=1) for axis in window.axes)
    padding = Window(rows, columns, window.circular, 1)
    rows, columns = (
        axis._replace(size=size, pad_before=0, pad_after=0)
        for axis, size in zip(window.axes, padding.output_shape, strict=True)
    )
    return padding, Window(rows, columns, False, window.groups)


def _split_axis(axis: Axis, max_positions: int) -> Iterator[tuple[slice, slice, Axis]]:
    """Yield the pixels, positions and geometry of each tile of an `axis` that reads no padding."""
    for start in range(0, axis.output_size, max_positions):
        count = min(max_positions, axis.output_size - start)
        tile = axis._replace(size=(count - 1) * axis.stride + axis.span, pad_after=0)
        first_pixel = start * axis.stride
        yield slice(first_pixel, first_pixel + tile.size), slice(start, start + count), tile


def _iterate_chunks(batch_size: int, window: Window, max_positions: int) -> Iterator[_Chunk]:
    """Yield chunks that partition the output. Targets are contiguous, so they reshape to views."""
    if images_per_chunk := max_positions // window.position_count:
        for start in range(0, batch_size, images_per_chunk):
            images = (slice(start, start + images_per_chunk),)
            yield _Chunk(images, images, window)
        return
    row_tiles = _split_axis(window.rows, max(1, max_positions // window.columns.output_size))
    column_tiles = _split_axis(window.columns, max_positions)
    for index, rows, columns in itertools.product(range(batch_size), row_tiles, column_tiles):
        image = slice(index, index + 1)
        pixels, positions, axes = zip(rows, columns, strict=True)
        yield _Chunk((image, *pixels), (image, *positions), Window(*axes, False, window.groups))


def _prepare_chunks(x: Array, window: Window) -> tuple[Array, Iterator[_Chunk]]:
    """Return the images `x`, padded if they are to be tiled, and the chunks that read them."""
    max_positions = _count_chunk_positions(x, window, x.shape[-1])
    padding, window = _separate_padding(window, max_positions)
    if padding is not None:
        x = apply_im2col(x, padding).reshape(len(x), *window.image_shape, x.shape[-1])
    return x, _iterate_chunks(len(x), window, max_positions)


def _split_groups(x: Array, groups: int) -> Array:
    """Reshape (..., channels) to (groups, product of the other axes, channels per group)."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _build_patch_matrices(x: Array, window: Window) -> Array:
    """Return the patches as (groups, batch * positions, taps * channels per group)."""
    if all(axis == Axis(axis.size, 1, 1, 1, 0, 0) for axis in window.axes):  # a patch is a pixel
        return _split_groups(x, window.groups)
    patches = apply_im2col(x, window)
    return patches.reshape(-1, window.groups, math.prod(patches.shape[3:])).swapaxes(0, 1)


def compute_output(x: Array, kernel: Array, window: Window, bias: Array | None) -> Array:
    """Convolve `x` with `kernel`, and add `bias`."""
    out = backend.empty((len(x), *window.output_shape, kernel.shape[-1]), x.dtype, like=x)
    matrices = _split_groups(kernel, window.groups)
    x, chunks = _prepare_chunks(x, window)
    for source, target, tile in chunks:
        result = _split_groups(out[target], window.groups)
        matmul(_build_patch_matrices(x[source], tile), matrices, out=result)
    if bias is not None:
        out += bias
    return out


def compute_input_gradient(grad_y: Array, kernel: Array, window: Window) -> Array:
    """Return the gradient with respect to the images."""
    batch_size = len(grad_y)
    groups = window.groups
    group_size = kernel.shape[2]
    channel_count = groups * group_size
    max_positions = _count_chunk_positions(grad_y, window, channel_count)
    padding, window = _separate_padding(window, max_positions)
    out = backend.empty((batch_size, *window.image_shape, channel_count), grad_y.dtype, like=grad_y)
    is_tiled = window.position_count > max_positions
    if is_tiled:  # the sources of tiles overlap, so their gradients are accumulated
        out[...] = 0
    matrices = _split_groups(kernel, groups).swapaxes(1, 2)
    for source, target, tile in _iterate_chunks(batch_size, window, max_positions):
        patches = matmul(_split_groups(grad_y[target], groups), matrices).swapaxes(0, 1)
        shape = -1, tile.position_count, groups, tile.tap_count, group_size
        grad_source = apply_col2im(patches.reshape(shape), tile)
        out[source] = out[source] + grad_source if is_tiled else grad_source
    if padding is None:
        return out
    return apply_col2im(out.reshape(batch_size, window.pixel_count, 1, 1, channel_count), padding)


def compute_kernel_gradient(x: Array, grad_y: Array, window: Window) -> Array:
    """Return the gradient with respect to the kernel."""
    groups = window.groups
    group_size = x.shape[-1] // groups
    out_channels = grad_y.shape[-1]
    shape = groups, window.tap_count * group_size, out_channels // groups
    total = np.zeros(shape, x.dtype, like=x)
    x, chunks = _prepare_chunks(x, window)
    for source, target, tile in chunks:
        total += matmul(
            _build_patch_matrices(x[source], tile).swapaxes(1, 2),
            _split_groups(grad_y[target], groups),
        )
    return total.swapaxes(0, 1).reshape(*window.kernel_shape, group_size, out_channels)
