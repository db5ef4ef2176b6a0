"""CPU kernels for the covariance of patches and its adjoint. They gather a few patches at a time.

A *sample* is the patch of one channel block. Two vectors, `centre` (sets, 2, d), are subtracted
from each: first one pixel of the images, and then the mean of the differences. That is exact for
constant images, and a large offset costs no digits.
"""

from typing import TypeAlias

import numpy as np

from orthoharm import backend
from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.memory import allocate_aligned
from orthoharm.backend.parallel.pool import count_threads_for, run_parts
from orthoharm.backend.simd.vector_loops import copy_or_add_span
from orthoharm.layers._conv.indices import build_patch_index, find_pixel
from orthoharm.layers._conv.window import Window
from orthoharm.layers._whitening import padded_gemm

Layout: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray, int, int]
"""The tables of `build_patch_index`, the channels per block, and the blocks per set."""

_CHUNK_SAMPLES = 256  # gathered at a time
_MAX_PARTS = 16  # partial sums, independent of the thread count


@jit_inline
def _locate_sample(layout: Layout, set_index: int, sample: int) -> tuple[int, int, int]:
    """Return the first pixel of a sample's image, its position, and its first channel."""
    corners, _, bounds, block_size, blocks_per_set = layout
    patch, block = divmod(sample, blocks_per_set)
    image, position = divmod(patch, len(corners))
    first_channel = (set_index * blocks_per_set + block) * block_size
    return image * bounds[0] * bounds[1], position, first_channel


@jit_kernel
def _gather_samples(
    images: np.ndarray,
    layout: Layout,
    centre: np.ndarray,
    set_index: int,
    start: int,
    stop: int,
    workspace: np.ndarray,
) -> np.ndarray:
    """Return a set's centred samples `start` to `stop`, as a padded stack in `workspace`."""
    corners, offsets, bounds, block_size, _ = layout
    count = stop - start
    size = len(offsets) * block_size
    padded_size = centre.shape[2]
    lanes = simd.get_lane_count(workspace)
    samples = workspace[:count]
    for row in range(count):
        first_pixel, position, channel = _locate_sample(layout, set_index, start + row)
        for tap in range(len(offsets)):
            pixel = find_pixel(corners, offsets, bounds, position, tap)
            source = first_pixel + pixel if pixel >= 0 else -1
            column = tap * block_size
            copy_or_add_span(samples, row, column, images, source, channel, block_size, False)
    for row in range(count):
        for j in range(0, padded_size, lanes):
            value = simd.zero(workspace)
            if j < size:
                value = simd.load_masked(samples, row * padded_size + j, min(lanes, size - j))
                value = value - simd.load(centre, (2 * set_index * padded_size + j) // lanes)
                value = value - simd.load(centre, ((2 * set_index + 1) * padded_size + j) // lanes)
            simd.store(samples, (row * padded_size + j) // lanes, value)
    return samples.reshape(1, count, padded_size)


@jit_kernel
def _sum_samples(
    task: int,
    thread: int,
    images: np.ndarray,
    layout: Layout,
    centre: np.ndarray,
    sample_count: int,
    workspace: np.ndarray,
    is_second_moment: bool,
    out: np.ndarray,
) -> None:
    """Sum one part of one set's samples, or of their outer products, into ``out[task]``.

    Each chunk is summed separately, which limits the growth of the rounding error.
    """
    lanes = simd.get_lane_count(out)
    padded_size = centre.shape[2]
    part_count = len(out) // len(centre)
    set_index, part = divmod(task, part_count)
    part_start = sample_count * part // part_count
    part_stop = sample_count * (part + 1) // part_count
    total = out[task : task + 1]
    scratch = workspace[thread]
    for start in range(part_start, part_stop, _CHUNK_SAMPLES):
        stop = min(start + _CHUNK_SAMPLES, part_stop)
        samples = _gather_samples(images, layout, centre, set_index, start, stop, scratch)
        accumulate = start > part_start
        if is_second_moment:
            padded_gemm.multiply_in_kernel(
                total, samples, samples, 1.0 * accumulate, padded_gemm.GRAM
            )
            continue
        for j in range(padded_size // lanes):
            sums = simd.zero(out)
            for row in range(samples.shape[1]):
                sums += simd.load(samples, row * padded_size // lanes + j)
            simd.store(total, j, sums + simd.load(total, j) if accumulate else sums)


@jit_kernel
def _compute_gradient_part(
    part: int,
    thread: int,
    images: np.ndarray,
    layout: Layout,
    centre: np.ndarray,
    part_count: int,
    workspace: np.ndarray,
    matrices: np.ndarray,
    biases: np.ndarray,
    grad_images: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill one range of images of `out` with `grad_images`, if any, plus the samples' cotangents.

    The cotangent of a centred sample is ``sample @ matrices[set_index] + biases[set_index]``.
    """
    corners, offsets, bounds, block_size, blocks_per_set = layout
    set_count, _, padded_size = centre.shape
    pixel_count = bounds[0] * bounds[1]
    batch_size = len(out) // pixel_count
    first_image = batch_size * part // part_count
    stop_image = batch_size * (part + 1) // part_count
    samples_per_image = len(corners) * blocks_per_set
    part_stop = stop_image * samples_per_image
    scratch = workspace[thread]
    for pixel in range(first_image * pixel_count, stop_image * pixel_count):
        source = pixel if len(grad_images) else -1  # row -1 reads as zeros
        copy_or_add_span(out, pixel, 0, grad_images, source, 0, out.shape[1], False)
    for set_index in range(set_count):
        for start in range(first_image * samples_per_image, part_stop, _CHUNK_SAMPLES):
            count = min(_CHUNK_SAMPLES, part_stop - start)
            stop = start + count
            samples = _gather_samples(images, layout, centre, set_index, start, stop, scratch)
            grad_samples = scratch[_CHUNK_SAMPLES : _CHUNK_SAMPLES + count]
            for row in range(count):
                copy_or_add_span(grad_samples, row, 0, biases, set_index, 0, padded_size, False)
            matrix = matrices[set_index : set_index + 1]
            result = grad_samples.reshape(samples.shape)
            padded_gemm.multiply_in_kernel(result, samples, matrix, 1.0, padded_gemm.FULL)
            for row in range(count):
                first_pixel, position, channel = _locate_sample(layout, set_index, start + row)
                for tap in range(len(offsets)):
                    target = first_pixel + find_pixel(corners, offsets, bounds, position, tap)
                    if target >= first_pixel:
                        column = tap * block_size
                        copy_or_add_span(
                            out, target, channel, grad_samples, row, column, block_size, True
                        )


def _as_rows(x: np.ndarray) -> np.ndarray:
    """Return images as a kernel input of shape (batch * pixels, channels)."""
    return as_kernel_input(x).reshape(-1, x.shape[-1])


def _plan_samples(
    x: np.ndarray, window: Window, set_count: int, padded_size: int
) -> tuple[Layout, int, int]:
    """Return the layout of the samples, their number per set, and the number of partial sums."""
    blocks_per_set = window.groups // set_count
    layout = *build_patch_index(window), x.shape[3] // window.groups, blocks_per_set
    sample_count = len(x) * window.position_count * blocks_per_set
    max_parts = min(max(1, sample_count // max(_CHUNK_SAMPLES, padded_size)), _MAX_PARTS)
    return layout, sample_count, 1 << (max_parts.bit_length() - 1)  # a power of two


def compute_moments(x: np.ndarray, window: Window, set_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the padded `centre` of the patches of `x`, and their covariance (sets, d, d)."""
    block_size = x.shape[3] // window.groups
    size = window.tap_count * block_size
    padded_size = padded_gemm.get_padded_size(size, x.dtype)
    layout, sample_count, part_count = _plan_samples(x, window, set_count, padded_size)
    task_count = set_count * part_count
    centre = np.zeros((set_count, 2, padded_size), x.dtype)
    first_pixel = x[0, 0, 0].reshape(set_count, 1, -1)[..., :block_size]
    centre[:, 0, :size].reshape(set_count, window.tap_count, block_size)[...] = first_pixel
    workspace_shape = count_threads_for(task_count), _CHUNK_SAMPLES, padded_size
    inputs = _as_rows(x), layout, centre, sample_count, allocate_aligned(workspace_shape, x.dtype)

    def compute_moment(is_second_moment: bool, sums: np.ndarray) -> np.ndarray:
        run_parts(_sum_samples, task_count, *inputs, is_second_moment, sums)
        if part_count > 1:
            sums = sums.reshape(set_count, part_count, -1, padded_size).sum(axis=1)
        return sums[:, :size, :size] / sample_count

    centre[:, 1:, :size] = compute_moment(False, np.empty((task_count, 1, padded_size), x.dtype))
    products = allocate_aligned((task_count, padded_size, padded_size), x.dtype)
    return centre, compute_moment(True, products)


def compute_gradient(
    x: np.ndarray,
    window: Window,
    centre: np.ndarray,
    grad_mean: np.ndarray,
    grad_covariance: np.ndarray,
    grad_images: np.ndarray | None,
) -> np.ndarray:
    """Return the adjoint of `compute_moments`, plus `grad_images` unless that is None."""
    set_count, _, padded_size = centre.shape
    layout, sample_count, part_count = _plan_samples(x, window, set_count, padded_size)
    part_count = min(part_count, len(x))
    scaled, matrices = padded_gemm.allocate_stacks(2, grad_covariance, sample_count)
    padded_gemm.add_transpose(matrices, scaled, 1.0)
    biases = np.zeros((set_count, padded_size), x.dtype)
    biases[:, : grad_mean.shape[2]] = grad_mean[:, 0] / sample_count
    images = _as_rows(x)
    out = backend.empty(x.shape, x.dtype)
    workspace_shape = count_threads_for(part_count), 2 * _CHUNK_SAMPLES, padded_size
    workspace = allocate_aligned(workspace_shape, x.dtype)
    addend = images[:0] if grad_images is None else _as_rows(grad_images)
    inputs = images, layout, centre, part_count, workspace, matrices, biases, addend
    run_parts(_compute_gradient_part, part_count, *inputs, out.reshape(images.shape))
    return out
