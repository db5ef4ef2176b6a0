"""Pointwise nonlinearities and the softmax, for invariant features. None of them overflows."""

from collections.abc import Callable

import numpy as np

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_real
from orthoharm.layers._basic import pointwise_cpu

# NumPy also computes the ReLU in one pass, so its kernel is only faster when it uses threads.
_MIN_RELU_KERNEL_BYTES = 2**18


def _make_activation(
    kind: int, formula: Callable[[Array], Array], derivative: Callable[[Array, Array], Array]
) -> autodiff.Primitive[Array]:
    """Build a primitive from the CPU kernels `kind`, or ``formula(x)`` and ``derivative(x, y)``."""

    def apply_activation(x: Array) -> Array:
        if pointwise_cpu.supports_input(x) and (
            kind != pointwise_cpu.RELU or x.size * x.dtype.itemsize >= _MIN_RELU_KERNEL_BYTES
        ):
            return pointwise_cpu.compute_activation(kind, x)
        return formula(x)

    def compute_adjoint(g: Array, y: Array, x: Array) -> Array:
        if pointwise_cpu.supports_input(x, g):
            return pointwise_cpu.compute_activation_adjoint(kind, x, y, g)
        return g * derivative(x, y)

    return autodiff.primitive(apply_activation).define_adjoints(compute_adjoint)


def _compute_relu(x: Array) -> Array:
    return x.clip(0, np.inf)  # three times as fast as np.maximum with a scalar


def _compute_sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):  # overflow to infinity gives the correct limit, 0
        return 1 / (1 + np.exp(-x))


def _compute_softplus(x: Array) -> Array:
    return _compute_relu(x) + np.log1p(np.exp(-abs(x)))


def _compute_silu(x: Array) -> Array:
    return x * _compute_sigmoid(x)


def _compute_silu_derivative(x: Array, y: Array) -> Array:
    gate = _sigmoid(x)
    return gate + y * (1 - gate)


_relu = _make_activation(pointwise_cpu.RELU, _compute_relu, lambda x, y: x > 0)
_sigmoid = _make_activation(pointwise_cpu.SIGMOID, _compute_sigmoid, lambda x, y: y * (1 - y))
_softplus = _make_activation(pointwise_cpu.SOFTPLUS, _compute_softplus, lambda x, y: _sigmoid(x))
_silu = _make_activation(pointwise_cpu.SILU, _compute_silu, _compute_silu_derivative)


def relu(x: Array) -> Array:
    """Apply the rectified linear unit. Its derivative at 0 is taken to be 0.

    Parameters
    ----------
    x : array
        Real values, of any shape.

    Returns
    -------
    array
        ``max(x, 0)``, with the shape of `x`.
    """
    return _relu(as_real(x, "x"))


def sigmoid(x: Array) -> Array:
    """Apply the logistic function.

    Parameters
    ----------
    x : array
        Real values, of any shape.

    Returns
    -------
    array
        ``1 / (1 + exp(-x))``, with the shape of `x`.
    """
    return _sigmoid(as_real(x, "x"))


def softplus(x: Array) -> Array:
    """Apply the softplus, a smooth and positive approximation of `relu`.

    Parameters
    ----------
    x : array
        Real values, of any shape.

    Returns
    -------
    array
        ``log(1 + exp(x))``, with the shape of `x`.
    """
    return _softplus(as_real(x, "x"))


def silu(x: Array) -> Array:
    """Apply the sigmoid linear unit, which is smooth enough for second derivatives.

    Parameters
    ----------
    x : array
        Real values, of any shape.

    Returns
    -------
    array
        ``x * sigmoid(x)``, with the shape of `x`.
    """
    return _silu(as_real(x, "x"))


@autodiff.primitive
def _apply_softmax(x: Array, axis: int, logarithm: bool) -> Array:
    if axis in (-1, x.ndim - 1) and pointwise_cpu.supports_input(x):
        return pointwise_cpu.compute_softmax(x, logarithm)
    shifted = x - x.max(axis=axis, keepdims=True)
    exponentials = np.exp(shifted)
    total = exponentials.sum(axis=axis, keepdims=True)
    return shifted - np.log(total) if logarithm else exponentials / total


def _compute_softmax_adjoint(g: Array, y: Array, x: Array, axis: int, logarithm: bool) -> Array:
    if axis in (-1, x.ndim - 1) and pointwise_cpu.supports_input(y, g):
        return pointwise_cpu.compute_softmax_adjoint(y, g, logarithm)
    if logarithm:
        return g - np.exp(y) * g.sum(axis=axis, keepdims=True)
    return y * (g - (g * y).sum(axis=axis, keepdims=True))


_apply_softmax.define_adjoints(_compute_softmax_adjoint)


def log_softmax(logits: Array, axis: int = -1) -> Array:
    """Convert logits to log-probabilities.

    Parameters
    ----------
    logits : array
        Real, unnormalised log-probabilities.
    axis : int
        The axis that indexes the classes.

    Returns
    -------
    array
        ``log(softmax(logits, axis))``, with the shape of `logits`.
    """
    return _apply_softmax(as_real(logits, "logits"), axis, True)


def softmax(logits: Array, axis: int = -1) -> Array:
    """Convert logits to probabilities.

    Parameters
    ----------
    logits : array
        Real, unnormalised log-probabilities.
    axis : int
        The axis that indexes the classes.

    Returns
    -------
    array
        Values that sum to one along `axis`, with the shape of `logits`.
    """
    return _apply_softmax(as_real(logits, "logits"), axis, False)
