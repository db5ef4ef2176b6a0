"""Discrete Fourier transforms."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from orthoharm.autodiff._rules.registry import register_rule
from orthoharm.autodiff._tape import Primitive
from orthoharm.autodiff._traced import RULES
from orthoharm.backend import Array

# The adjoint of a transform is its inverse, with the factor 1/n moved to the other direction.
_ADJOINT_NORMS = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _resize_axis(x: Array, size: int, axis: int) -> Array:
    """Truncate or zero-pad `axis` of `x` to `size`, which is the adjoint of the argument `n`."""
    padding = size - x.shape[axis]
    if padding > 0:
        zeros = np.zeros_like(x, shape=(*x.shape[:axis], padding, *x.shape[axis + 1 :]))
        return np.concatenate([x, zeros], axis)
    return x[(slice(None),) * axis + (slice(size),)] if padding else x


def _compute_multiplicities(spectrum: Array, n: int, axis: int) -> Array:
    """Count how often each element of a half `spectrum` occurs in the full one, of length `n`."""
    frequencies = np.arange(spectrum.shape[axis], like=spectrum)
    counts = 2 - (2 * frequencies % n == 0).astype(spectrum.dtype.char.lower())
    return counts.reshape(-1, *(1,) * (spectrum.ndim - axis - 1))


def _compute_rfft_adjoint(g: Array, x: Array, n: int | None, axis: int, norm: Any) -> Array:
    n = n or x.shape[axis]
    return np.fft.irfft(g / _compute_multiplicities(g, n, axis), n, axis, norm)


def _compute_irfft_adjoint(g: Array, x: Array, n: int | None, axis: int, norm: Any) -> Array:
    spectrum = np.fft.rfft(g, None, axis, norm)
    return spectrum * _compute_multiplicities(spectrum, g.shape[axis], axis)


def _register_1d(function: Any, adjoint: Any) -> None:
    """Register a transform along one axis. `adjoint` receives the adjoint's `norm`."""

    def compute_adjoint(g: Array, y: Array, x: Array, n: int | None, axis: int, norm: Any) -> Array:
        return _resize_axis(adjoint(g, x, n, axis, _ADJOINT_NORMS[norm]), x.shape[axis], axis)

    operation = Primitive(function).define_adjoints(compute_adjoint)
    RULES[function] = lambda a, n=None, axis=-1, norm=None: operation(
        a, n, normalize_axis_index(axis, a.ndim), norm
    )


_register_1d(np.fft.fft, lambda g, x, n, axis, norm: np.fft.ifft(g, None, axis, norm))
_register_1d(np.fft.ifft, lambda g, x, n, axis, norm: np.fft.fft(g, None, axis, norm))
_register_1d(np.fft.rfft, _compute_rfft_adjoint)
_register_1d(np.fft.irfft, _compute_irfft_adjoint)


def _register_nd(function_nd: Any, function_2d: Any, last_axis_fft: Any, other_fft: Any) -> None:
    """Register an n-D transform and its 2-D form as sequences of transforms along one axis."""

    def transform_axes(a: Array, s: Any = None, axes: Any = None, norm: Any = None) -> Array:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        sizes = [None] * len(axes) if s is None else s
        stages = []
        for i, (n, axis) in enumerate(zip(sizes, axes, strict=True)):
            fft = last_axis_fft if i == len(axes) - 1 else other_fft
            stages.append((fft, a.shape[axis] if n == -1 else n, axis))
        # rfft must come first, for its real input, and irfft last, for its real output.
        for fft, n, axis in stages if last_axis_fft is np.fft.irfft else reversed(stages):
            a = fft(a, n, axis, norm)
        return a

    RULES[function_nd] = transform_axes
    RULES[function_2d] = lambda a, s=None, axes=(-2, -1), norm=None: transform_axes(
        a, s, axes, norm
    )


_register_nd(np.fft.fftn, np.fft.fft2, np.fft.fft, np.fft.fft)
_register_nd(np.fft.ifftn, np.fft.ifft2, np.fft.ifft, np.fft.ifft)
_register_nd(np.fft.rfftn, np.fft.rfft2, np.fft.rfft, np.fft.fft)
_register_nd(np.fft.irfftn, np.fft.irfft2, np.fft.irfft, np.fft.ifft)


def _register_shift(function: Any, sign: int) -> None:
    @register_rule(function)
    def shift_spectrum(x: Array, axes: Any = None) -> Array:
        axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


_register_shift(np.fft.fftshift, 1)
_register_shift(np.fft.ifftshift, -1)
