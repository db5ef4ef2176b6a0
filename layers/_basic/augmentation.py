"""Random crops and flips of images."""

import math

import numpy as np

from orthoharm.backend import Array, Seed
from orthoharm.backend.arrays import as_float
from orthoharm.backend.validation import check_count
from orthoharm.layers._base import Layer
from orthoharm.layers._basic.random_stream import RandomStream


class CropAndFlip(Layer):
    """In training, shift each image at random and mirror it with probability 1/2.

    The shift equals a random crop of the zero-padded image. Input and output have shape
    ``(..., height, width, channels)``. Make it the first step of a `Sequential`; in `models.fit`,
    each example then gets independent samples in each step.

    Parameters
    ----------
    padding : int
        The largest shift along each axis, in pixels.
    flip : bool
        Whether to mirror images horizontally.
    rng : int or Generator, optional
        The seed of the layer's `RandomStream`.
    """

    def __init__(self, padding: int = 4, *, flip: bool = True, rng: Seed = None) -> None:
        self.padding = check_count(padding, "padding")
        self.flip = bool(flip)
        self.stream = RandomStream(rng)

    def __call__(self, x: Array, /, *, training: bool | None = None) -> Array:
        x = as_float(x, "the images")
        if x.ndim < 3:
            raise ValueError(f"images need shape (..., height, width, channels); got {x.shape}")
        if not self.is_training(training) or not x.size:
            return x
        height, width, channels = x.shape[-3:]
        image_count = math.prod(x.shape[:-3])
        # Each image has three samples: for its vertical shift, its horizontal shift and its flip.
        template: np.ndarray = np.empty((image_count, 3, 1), like=x.real[..., :0] > 0)
        samples = self.stream.uniform(template)
        padding = check_count(self.padding, "padding")
        shifts = (samples[:, :2] * (2 * padding + 1)).astype(np.intp) - padding
        rows = np.arange(height, like=samples) + shifts[:, 0]
        columns = np.arange(width, like=samples) + shifts[:, 1]
        columns = np.where(samples[:, 2] < bool(self.flip) / 2, columns[:, ::-1], columns)
        is_valid_row = (rows >= 0) & (rows < height)
        is_valid_column = (columns >= 0) & (columns < width)
        is_valid = is_valid_row[:, :, None] & is_valid_column[:, None]

        # Gather from the pixels of all images, followed by one zero pixel for the padding.
        rows = rows + height * np.arange(image_count, like=samples)[:, None]
        zero_pixel_index = image_count * height * width
        indices = np.where(is_valid, width * rows[:, :, None] + columns[:, None], zero_pixel_index)
        pixels = np.pad(x.reshape(-1, channels), [(0, 1), (0, 0)])
        return np.take(pixels, indices.ravel(), axis=0).reshape(x.shape)
