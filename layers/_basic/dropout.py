"""Dropout."""

from orthoharm.backend import Array, Seed
from orthoharm.backend.arrays import as_float
from orthoharm.backend.validation import check_range
from orthoharm.layers._base import Layer
from orthoharm.layers._basic.random_stream import RandomStream


class Dropout(Layer):
    """In training, set random elements to zero and scale the others to preserve the mean.

    The input may have any shape, and evaluation returns it unchanged. Dropout breaks equivariance,
    so apply it to invariant features only.

    Parameters
    ----------
    rate : float
        The probability that an element is set to zero, in [0, 1).
    rng : int or Generator, optional
        The seed of the layer's `RandomStream`.
    """

    def __init__(self, rate: float = 0.5, *, rng: Seed = None) -> None:
        self.rate = check_range(rate, "rate", 0, 1)
        self.stream = RandomStream(rng)

    def __call__(self, x: Array, /, *, training: bool | None = None) -> Array:
        x = as_float(x, "the input")
        if not (self.is_training(training) and self.rate):
            return x
        samples = self.stream.uniform(x)
        return x * ((samples >= self.rate).astype(samples.dtype) / (1 - self.rate))
