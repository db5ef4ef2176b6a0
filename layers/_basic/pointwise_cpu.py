"""CPU kernels that compute an activation, a softmax, a loss or its adjoint without temporaries.

The kernels take raveled arrays, and `start` and `stop` count blocks or, for the softmax, rows. A
function under `vectorize_loop` handles the `count` elements of one SIMD vector, from `index` on.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from orthoharm import backend
from orthoharm.backend import Array, simd
from orthoharm.backend.jit.decorators import as_kernel_input, jit_inline, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.simd import elementary
from orthoharm.backend.simd.vector_loops import vectorize_loop

_MIN_KERNEL_ELEMENTS = 512  # smaller arrays do not justify the compilation time
_BLOCK_ELEMENTS = 1024  # the most that a kernel sums in the input's precision
_ROW_OVERHEAD_ELEMENTS = 32  # the fixed cost of a row or block, as a number of elements
_EXPONENTIAL_COST_FACTOR = 3

RELU, SIGMOID, SOFTPLUS, SILU = range(4)  # kinds of activation
SQUARED, BERNOULLI = range(2)  # kinds of loss

_Vector: TypeAlias = Any


def supports_input(x: Array, other: Array | None = None) -> bool:
    """Return whether `x` is a large, real, untraced host array, and `other` one of its dtype."""
    if type(x) is not np.ndarray or x.size < _MIN_KERNEL_ELEMENTS or x.dtype.kind != "f":
        return False
    return other is None or (type(other) is np.ndarray and other.dtype == x.dtype)


@jit_inline
def _compute_relu(x: _Vector) -> _Vector:
    zero = simd.full(x, 0.0)
    return simd.where_less(x, zero, zero, x)


@jit_inline
def _compute_decay(x: _Vector) -> _Vector:
    """Return ``exp(-|x|)``, which cannot overflow."""
    return elementary.exp(simd.negative(simd.absolute(x)))


@jit_inline
def _compute_sigmoid(x: _Vector) -> tuple[_Vector, _Vector]:
    """Return the sigmoid and its derivative, both accurate in both tails."""
    decay = _compute_decay(x)
    upper = simd.divide(simd.full(x, 1.0), 1.0 + decay)
    lower = decay * upper
    return simd.where_less(x, simd.full(x, 0.0), lower, upper), lower * upper


@vectorize_loop
def _activate_span(
    index: int, count: int, _: None, x: np.ndarray, kind: int, out: np.ndarray
) -> None:
    value = simd.load_masked(x, index, count)
    if kind == RELU:
        value = _compute_relu(value)
    elif kind == SOFTPLUS:
        value = _compute_relu(value) + elementary.log1p(_compute_decay(value))
    else:
        sigmoid = _compute_sigmoid(value)[0]
        value = sigmoid if kind == SIGMOID else value * sigmoid
    simd.store_masked(out, index, count, value)


@jit_kernel
def _activate_blocks(start: int, stop: int, kind: int, x: np.ndarray, out: np.ndarray) -> None:
    end = min(stop * _BLOCK_ELEMENTS, len(x))
    _activate_span(start * _BLOCK_ELEMENTS, end, None, (x, kind, out))


@vectorize_loop
def _pull_back_span(
    index: int, count: int, _: None, source: np.ndarray, g: np.ndarray, kind: int, out: np.ndarray
) -> None:
    """`source` is the activation's output for RELU and SIGMOID, and otherwise its input."""
    value = simd.load_masked(source, index, count)
    zero = simd.zero(g)
    if kind == RELU:
        derivative = simd.where_less(zero, value, simd.full(zero, 1.0), zero)
    elif kind == SIGMOID:
        derivative = value * (1.0 - value)
    else:
        sigmoid, sigmoid_derivative = _compute_sigmoid(value)
        derivative = sigmoid if kind == SOFTPLUS else sigmoid + value * sigmoid_derivative
    simd.store_masked(out, index, count, derivative * simd.load_masked(g, index, count))


@jit_kernel
def _pull_back_blocks(
    start: int, stop: int, kind: int, source: np.ndarray, g: np.ndarray, out: np.ndarray
) -> None:
    end = min(stop * _BLOCK_ELEMENTS, len(g))
    _pull_back_span(start * _BLOCK_ELEMENTS, end, None, (source, g, kind, out))


@vectorize_loop
def _accumulate_losses(
    index: int, count: int, sums: _Vector, x: np.ndarray, targets: np.ndarray, kind: int
) -> _Vector:
    value = simd.load_masked(x, index, count)
    target = simd.load_masked(targets, index, count)
    if kind == SQUARED:
        return sums + (value - target) * (value - target)
    loss = _compute_relu(value) - value * target + elementary.log1p(_compute_decay(value))
    return sums + simd.pad(loss, count, 0.0)


@jit_kernel
def _sum_block_losses(
    start: int, stop: int, kind: int, x: np.ndarray, targets: np.ndarray, out: np.ndarray
) -> None:
    for block in range(start, stop):
        end = min((block + 1) * _BLOCK_ELEMENTS, len(x))
        sums = _accumulate_losses(block * _BLOCK_ELEMENTS, end, simd.zero(x), (x, targets, kind))
        out[block] = simd.reduce_sum(sums)


@vectorize_loop
def _write_residual_span(
    index: int,
    count: int,
    _: None,
    x: np.ndarray,
    targets: np.ndarray,
    kind: int,
    scale: float,
    out: np.ndarray,
) -> None:
    value = simd.load_masked(x, index, count)
    prediction = value if kind == SQUARED else _compute_sigmoid(value)[0]
    residual = prediction - simd.load_masked(targets, index, count)
    simd.store_masked(out, index, count, scale * residual)


@jit_kernel
def _write_residual_blocks(
    start: int,
    stop: int,
    kind: int,
    scale: float,
    x: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    end = min(stop * _BLOCK_ELEMENTS, len(x))
    _write_residual_span(start * _BLOCK_ELEMENTS, end, None, (x, targets, kind, scale, out))


@vectorize_loop
def _accumulate_maxima(index: int, count: int, maxima: _Vector, x: np.ndarray) -> _Vector:
    value = simd.pad(simd.load_masked(x, index, count), count, -np.inf)
    return simd.where_less(value, maxima, maxima, value)


@vectorize_loop
def _accumulate_exponentials(
    index: int,
    count: int,
    sums: _Vector,
    x: np.ndarray,
    maximum: _Vector,
    store_terms: bool,
    out: np.ndarray,
) -> _Vector:
    term = elementary.exp(simd.pad(simd.load_masked(x, index, count) - maximum, count, -np.inf))
    if store_terms:
        simd.store_masked(out, index, count, term)
    return sums + term


@vectorize_loop
def _scale_span(index: int, count: int, _: None, out: np.ndarray, factor: float) -> None:
    simd.store_masked(out, index, count, factor * simd.load_masked(out, index, count))


@vectorize_loop
def _write_log_probabilities(
    index: int,
    count: int,
    _: None,
    x: np.ndarray,
    maximum: _Vector,
    log_total: float,
    out: np.ndarray,
) -> None:
    shifted = simd.load_masked(x, index, count) - maximum
    simd.store_masked(out, index, count, -log_total + shifted)


@jit_kernel
def _write_softmax_rows(
    start: int, stop: int, width: int, logarithm: bool, x: np.ndarray, out: np.ndarray
) -> None:
    zero = simd.zero(x)
    for row in range(start, stop):
        row_start = row * width
        row_end = (row + 1) * width
        maxima = _accumulate_maxima(row_start, row_end, simd.full(zero, -np.inf), (x,))
        maximum = simd.full(zero, simd.reduce_max(maxima))
        total = 0.0
        for index in range(row_start, row_end, _BLOCK_ELEMENTS):
            end = min(index + _BLOCK_ELEMENTS, row_end)
            sums = _accumulate_exponentials(index, end, zero, (x, maximum, not logarithm, out))
            total += simd.reduce_sum(sums)
        if logarithm:
            _write_log_probabilities(row_start, row_end, None, (x, maximum, math.log(total), out))
        else:
            _scale_span(row_start, row_end, None, (out, 1 / total))


@vectorize_loop
def _accumulate_cotangents(
    index: int, count: int, sums: _Vector, y: np.ndarray, g: np.ndarray, logarithm: bool
) -> _Vector:
    term = simd.load_masked(g, index, count)
    return sums + (term if logarithm else term * simd.load_masked(y, index, count))


@vectorize_loop
def _pull_back_softmax_span(
    index: int,
    count: int,
    _: None,
    y: np.ndarray,
    g: np.ndarray,
    total: float,
    logarithm: bool,
    out: np.ndarray,
) -> None:
    value = simd.load_masked(y, index, count)
    term = simd.load_masked(g, index, count)
    term = term - total * elementary.exp(value) if logarithm else (-total + term) * value
    simd.store_masked(out, index, count, term)


@jit_kernel
def _pull_back_softmax_rows(
    start: int,
    stop: int,
    width: int,
    logarithm: bool,
    y: np.ndarray,
    g: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(start, stop):
        row_start = row * width
        row_end = (row + 1) * width
        total = 0.0
        for index in range(row_start, row_end, _BLOCK_ELEMENTS):
            end = min(index + _BLOCK_ELEMENTS, row_end)
            sums = _accumulate_cotangents(index, end, simd.zero(y), (y, g, logarithm))
            total += simd.reduce_sum(sums)
        _pull_back_softmax_span(row_start, row_end, None, (y, g, total, logarithm, out))


def _run_kernel(
    kernel: Callable[..., None],
    *arguments: Any,
    has_exponentials: bool,
    width: int = _BLOCK_ELEMENTS,
    shape: tuple[int, ...] | None = None,
) -> np.ndarray:
    """Run `kernel` over rows of `width` elements of the raveled array arguments.

    The result has the dtype of the last argument and, by default, its shape.
    """
    x = arguments[-1]
    out = backend.empty(shape or x.shape, x.dtype)
    inputs = [as_kernel_input(a).ravel() if type(a) is np.ndarray else a for a in arguments]
    cost = (width + _ROW_OVERHEAD_ELEMENTS) * x.itemsize // 4  # in float32 elements
    cost *= _EXPONENTIAL_COST_FACTOR if has_exponentials else 1
    run_rows(kernel, -(-x.size // width), cost, *inputs, out.ravel())
    return out


def compute_activation(kind: int, x: Array) -> np.ndarray:
    """Apply the activation `kind` to `x`."""
    return _run_kernel(_activate_blocks, kind, x, has_exponentials=kind != RELU)


def compute_activation_adjoint(kind: int, x: Array, y: Array, g: Array) -> np.ndarray:
    """Return `g` times the derivative of the activation `kind` at `x`, where its value is `y`."""
    needs_input = kind in (SOFTPLUS, SILU)  # the other derivatives are functions of y
    source = x if needs_input else y
    return _run_kernel(_pull_back_blocks, kind, source, g, has_exponentials=needs_input)


def compute_mean_loss(kind: int, x: Array, targets: Array) -> Array:
    """Return the mean of the elementwise loss `kind`."""
    block_count = -(-x.size // _BLOCK_ELEMENTS)
    block_sums = _run_kernel(
        _sum_block_losses, kind, x, targets, has_exponentials=kind != SQUARED, shape=(block_count,)
    )
    return block_sums.sum() / x.size


def compute_loss_gradient(kind: int, x: Array, targets: Array, scale: float) -> np.ndarray:
    """Return ``scale * (prediction - targets)``, where the prediction is `x` or its sigmoid."""
    return _run_kernel(
        _write_residual_blocks, kind, scale, x, targets, has_exponentials=kind != SQUARED
    )


def compute_softmax(x: Array, logarithm: bool) -> np.ndarray:
    """Return the softmax along the last axis, or its `logarithm`."""
    width = x.shape[-1]
    return _run_kernel(_write_softmax_rows, width, logarithm, x, has_exponentials=True, width=width)


def compute_softmax_adjoint(y: Array, g: Array, logarithm: bool) -> np.ndarray:
    """Return the cotangent of the input of `compute_softmax`, given its output `y`."""
    width = y.shape[-1]
    return _run_kernel(
        _pull_back_softmax_rows, width, logarithm, y, g, has_exponentials=logarithm, width=width
    )
