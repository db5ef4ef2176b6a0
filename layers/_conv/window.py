"""The geometry of a sliding window: which pixels a kernel reads at each output position.

A *tap* is one spatial element of the kernel, and a *position* is one pixel of the output.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from orthoharm.backend import Array
from orthoharm.backend.tables import cache_table, make_readonly
from orthoharm.backend.validation import check_choice, check_count, check_memory

Mode: TypeAlias = Literal["zeros", "circular"]
Pair: TypeAlias = int | tuple[int, int]
"""One number for both axes, or (rows, columns)."""
Padding: TypeAlias = Pair | Literal["same"]

_WORKSPACE_BYTES_PER_ENTRY = 24.0  # while `build_source_table` runs


class Axis(NamedTuple):
    """A sliding window along one axis of `size` pixels."""

    size: int
    tap_count: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int

    @property
    def span(self) -> int:
        """The number of pixels from the first tap to the last, inclusive."""
        return self.dilation * (self.tap_count - 1) + 1

    @property
    def output_size(self) -> int:
        """The number of output positions."""
        padded_size = self.pad_before + self.size + self.pad_after
        last_start = padded_size - self.dilation * (self.tap_count - 1) - 1
        return last_start // self.stride + 1

    @property
    def reads_padding(self) -> bool:
        """Whether any tap lies outside the image. A stride can skip the padding at the end."""
        return self.pad_before > 0 or self.stride * (self.output_size - 1) + self.span > self.size

    def compute_starts(self) -> np.ndarray:
        """Return the coordinate of the first tap at each position. It can lie in the padding."""
        return self.stride * np.arange(self.output_size) - self.pad_before

    def compute_sources(self, circular: bool) -> np.ndarray:
        """Return the pixel that each (position, tap) reads, or -1 for zero padding."""
        pixels = self.compute_starts()[:, None] + self.dilation * np.arange(self.tap_count)
        if circular:
            return pixels % self.size
        return np.where((pixels >= 0) & (pixels < self.size), pixels, -1)


class Window(NamedTuple):
    """A sliding window over images of one size. It is the cache key of every index table."""

    rows: Axis
    columns: Axis
    circular: bool
    groups: int

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    @property
    def image_shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def kernel_shape(self) -> tuple[int, int]:
        return self.rows.tap_count, self.columns.tap_count

    @property
    def output_shape(self) -> tuple[int, int]:
        return self.rows.output_size, self.columns.output_size

    @property
    def pixel_count(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def tap_count(self) -> int:
        return self.rows.tap_count * self.columns.tap_count

    @property
    def position_count(self) -> int:
        return self.rows.output_size * self.columns.output_size

    @property
    def reads_padding(self) -> bool:
        return self.rows.reads_padding or self.columns.reads_padding


def flatten_pixels(images: Array) -> Any:
    """Reshape `images` from (batch, height, width, channels) to (batch, pixels, channels)."""
    batch_size, height, width, channel_count = images.shape
    return images.reshape(batch_size, height * width, channel_count)


def as_pair(value: Any, name: str, minimum: int = 1) -> tuple[int, int]:
    """Validate one integer or a pair of integers, and return (rows, columns)."""
    if type(value) is int and value >= minimum:
        return value, value
    is_sequence = type(value) is tuple or (type(value) is not int and np.ndim(value) > 0)
    pair = value if is_sequence else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be an integer or a pair (rows, columns); got {value!r}")
    rows, columns = pair
    return check_count(rows, name, minimum), check_count(columns, name, minimum)


def make_window(
    image_shape: Sequence[int],
    kernel_shape: int | Sequence[int],
    stride: Pair = 1,
    padding: Padding = 0,
    mode: Mode = "zeros",
    dilation: Pair = 1,
    groups: int = 1,
) -> Window:
    """Validate the options of `conv2d`, and return the window for images of (height, width)."""
    check_choice(mode, "mode", ("zeros", "circular"))
    if isinstance(padding, str):
        check_choice(padding, "padding, if it is a string,", ("same",))
    return _build_window(
        as_pair(image_shape, "the size of the images"),
        as_pair(kernel_shape, "the size of the kernel"),
        as_pair(stride, "stride"),
        padding if isinstance(padding, str) else as_pair(padding, "padding", 0),
        mode == "circular",
        as_pair(dilation, "dilation"),
        check_count(groups, "groups", 1),
    )


@functools.lru_cache(maxsize=1024)
def _build_window(
    image_shape: tuple[int, int],
    kernel_shape: tuple[int, int],
    stride: tuple[int, int],
    padding: tuple[int, int] | str,
    circular: bool,
    dilation: tuple[int, int],
    groups: int,
) -> Window:
    if isinstance(padding, str):
        totals = [dilation[i] * (kernel_shape[i] - 1) for i in (0, 1)]
        pad_widths = [(total // 2, total - total // 2) for total in totals]
    else:
        pad_widths = [(width, width) for width in padding]
    rows, columns = (
        Axis(image_shape[i], kernel_shape[i], stride[i], dilation[i], *pad_widths[i])
        for i in (0, 1)
    )
    if min(rows.output_size, columns.output_size) < 1:
        raise ValueError(
            f"a kernel of {rows.tap_count}x{columns.tap_count}, with dilation {dilation}, does not "
            f"fit in images of {rows.size}x{columns.size}, with padding {padding!r}; images are "
            "(batch, height, width, channels) and kernels are (height, width, in, out)"
        )
    return Window(rows, columns, circular, groups)


@cache_table
def build_source_table(window: Window) -> np.ndarray:
    """Return the raveled pixel that each (position, tap) reads, or -1 for zero padding.

    The table has positions times taps entries, so kernels that take arbitrary windows use the
    tables of `indices` instead.
    """
    shape = window.position_count, window.tap_count
    description = f"indexing {shape[0]:,} patches of {shape[1]:,} pixels"
    check_memory(_WORKSPACE_BYTES_PER_ENTRY * math.prod(shape), description)
    rows = window.rows.compute_sources(window.circular)[:, None, :, None]
    columns = window.columns.compute_sources(window.circular)[None, :, None, :]
    pixels = np.where((rows < 0) | (columns < 0), -1, rows * window.columns.size + columns)
    return make_readonly(pixels.reshape(shape))
