"""The fused parameter update that all optimisers share, for the CPU and the GPU."""

import math
from typing import NamedTuple

import numpy as np

from orthoharm import backend
from orthoharm.backend.cuda import share


class UpdateRule(NamedTuple):
    """The coefficients of one step for a gradient g, with running averages m and v.

    ::

        m = mean_decay * m + mean_weight * g
        v = square_decay * v + square_weight * g**2
        direction = (gradient_factor * g + mean_factor * m) / (sqrt(v) + eps)

    An average whose weight is 0 is not stored. Without v, the direction is the numerator alone.
    """

    gradient_factor: float = 0.0
    mean_factor: float = 0.0
    mean_decay: float = 0.0
    mean_weight: float = 0.0
    square_decay: float = 0.0
    square_weight: float = 0.0
    eps: float = 0.0


def pack_constants(
    rule: UpdateRule, rate: float, weight_decay: float, decoupled_decay: float, dtype: np.dtype
) -> np.ndarray:
    """Return the scalars of one step in the order that `update_parameters` reads them."""
    parameter_factor = 1 - rate * decoupled_decay
    return np.array([*rule, rate, weight_decay, parameter_factor, np.finfo(dtype).tiny], dtype)


@backend.RowKernel
def update_parameters(
    start: int,
    stop: int,
    constants: np.ndarray,
    parameters: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    new_mean: np.ndarray,
    new_square: np.ndarray,
    out: np.ndarray,
) -> None:
    """Apply an `UpdateRule` to vectors. `mean` and `square` are empty if the rule omits them."""
    gradient_factor = constants[0]
    mean_factor = constants[1]
    mean_decay = constants[2]
    mean_weight = constants[3]
    square_decay = constants[4]
    square_weight = constants[5]
    eps = constants[6]
    rate = constants[7]
    weight_decay = constants[8]
    parameter_factor = constants[9]
    smallest_normal = constants[10]  # smaller averages are flushed to 0, since denormals are slow
    zero = out.dtype.type(0)
    for signed_index in share(start, stop):
        i = np.uint64(signed_index)  # an unsigned index needs no wraparound check
        g = gradient[i] + weight_decay * parameters[i]
        direction = gradient_factor * g
        if len(mean):
            m = mean_decay * mean[i] + mean_weight * g
            new_mean[i] = zero if abs(m) < smallest_normal else m
            direction += mean_factor * m
        if len(square):
            v = square_decay * square[i] + square_weight * g * g
            new_square[i] = zero if v < smallest_normal else v
            # v - v makes an overflow of v give NaN, which callers detect, instead of a zero step.
            direction /= math.sqrt(v) + eps + (v - v)
        out[i] = parameter_factor * parameters[i] - rate * direction
