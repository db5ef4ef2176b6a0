"""Detection of images with a value that Winograd's method would spread to other windows.

The method's rounding error is relative to the largest value of a 6x6 tile, so NaN, an infinity or a
fill value such as -9999 or 1e20 corrupts the whole tile. A pixel's *magnitude* is its largest
absolute value over the channels. A pixel is an *outlier* if its magnitude is not finite, or exceeds

- `_FILL_RATIO` times both 1 and the smallest magnitude in its image,
- `_MAX_RATIO` times the smallest nonzero magnitude in its image, or
- `_MAX_MAGNITUDE`.

Measuring every pixel would take another pass over memory. So the kernels record two estimates per
tile from data that is in the cache, and only images with inconclusive estimates are measured.
"""

from typing import Any

import numpy as np

from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.parallel.pool import run_rows

_FILL_RATIO = 2.0**9
_MAX_RATIO = 2.0**20  # the small pixels would keep no digit in float32
_MAX_MAGNITUDE = 2.0**100  # the transforms could overflow in float32
_PEAK, _SAMPLE = range(2)
# Of the 36 points of a transformed tile, these five together depend on every pixel, for images and
# for cotangents, with a coefficient of at least 0.77 in magnitude.
_PROBED_POINTS = (0, 5, 21, 30, 35)
_INPUT_TILE_AREA = 36  # tiles of cotangents are smaller, and have no padding at their start
_SAMPLED_PIXEL = 14  # (2, 2) in a tile of images, which the usual padding leaves inside the image


@jit_inline
def _update_maxima(maxima: Any, magnitudes: Any) -> Any:
    """Return the lane-wise maximum, in which NaN counts as infinity."""
    infinity = simd.full(maxima, np.inf)
    magnitudes = simd.where_less(magnitudes, infinity, magnitudes, infinity)
    return simd.where_less(maxima, magnitudes, magnitudes, maxima)


@jit_inline
def _measure_pixel(images: np.ndarray, image: int, pixel: int) -> Any:
    """Return the magnitude of one pixel of `images` (n, pixels, channels)."""
    lanes = simd.get_lane_count(images)
    channels = images.shape[2]
    start = (image * images.shape[1] + pixel) * channels
    maxima = simd.zero(images)
    for channel in range(0, channels, lanes):
        values = simd.load_masked(images, start + channel, min(lanes, channels - channel))
        maxima = _update_maxima(maxima, simd.absolute(values))
    return simd.reduce_max(maxima)


@jit_inline
def record_estimates(
    images: np.ndarray,
    pixels: np.ndarray,
    first: int,
    count: int,
    values: np.ndarray,
    estimates: np.ndarray,
) -> None:
    """Fill `count` rows of `estimates` (n, tiles, 2) from tile `first`, transformed in `values`.

    A row holds a bound on the tile's largest magnitude, and the magnitude of one of its pixels.
    """
    lanes = simd.get_lane_count(values)
    tile_stride = values.shape[2] // lanes
    point_stride = values.shape[1] * tile_stride
    vector_count = -(-images.shape[2] // lanes)
    sampled = _SAMPLED_PIXEL if pixels.shape[1] == _INPUT_TILE_AREA else 0
    image, tile = divmod(first, len(pixels))
    for i in range(count):
        maxima = simd.zero(values)
        for vector in range(i * tile_stride, i * tile_stride + vector_count):
            sums = simd.zero(values)
            for point in _PROBED_POINTS:
                sums += simd.absolute(simd.load(values, point * point_stride + vector))
            maxima = _update_maxima(maxima, sums)
        row = estimates[np.uint64(image), np.uint64(tile)]
        row[_PEAK] = simd.reduce_max(maxima)
        pixel = pixels[np.uint64(tile), np.uint64(sampled)]
        row[_SAMPLE] = _measure_pixel(images, image, pixel) if pixel >= 0 else 0
        tile += 1
        if tile == len(pixels):
            image += 1
            tile = 0


@jit_inline
def _is_outlier(peak: float, minimum: float, nonzero_minimum: float) -> bool:
    return peak > min(_FILL_RATIO * max(minimum, 1), _MAX_RATIO * nonzero_minimum, _MAX_MAGNITUDE)


@jit_kernel
def _screen_images(estimates: np.ndarray, flags: np.ndarray) -> int:
    """Flag and count the images whose `estimates` do not rule out an outlier."""
    for image in range(len(estimates)):
        peak = 0.0
        nonzero_minimum = np.inf
        for tile in range(estimates.shape[1]):
            peak = max(peak, estimates[image, tile, _PEAK])
            sample = estimates[image, tile, _SAMPLE]
            nonzero_minimum = min(nonzero_minimum, sample if sample else np.inf)
        flags[image] = _is_outlier(peak, 0.0, nonzero_minimum)
    return int(flags.sum())


@jit_kernel
def _confirm_flags(start: int, stop: int, images: np.ndarray, flags: np.ndarray) -> None:
    """Measure every pixel of the flagged images, and clear the flags of those without outliers."""
    for image in range(start, stop):
        if not flags[image]:
            continue
        peak = 0.0
        minimum = np.inf
        nonzero_minimum = np.inf
        for pixel in range(images.shape[1]):
            magnitude = _measure_pixel(images, image, pixel)
            peak = max(peak, magnitude)
            minimum = min(minimum, magnitude)
            nonzero_minimum = min(nonzero_minimum, magnitude if magnitude else np.inf)
        flags[image] = _is_outlier(peak, minimum, nonzero_minimum)


def find_outlier_images(images: np.ndarray, estimates: np.ndarray) -> list[int]:
    """Return the indices of the `images` (n, pixels, channels) that hold an outlier."""
    flags = np.empty(len(estimates), bool)
    if not _screen_images(estimates, flags):
        return []
    cost = images.shape[1] * (16 + images.shape[2] // 4)
    run_rows(_confirm_flags, len(images), cost, as_kernel_input(images), flags)
    return list(np.flatnonzero(flags))
