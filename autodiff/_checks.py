"""Numerical checks of derivatives and adjoints, for the tests of this library and of its users."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from orthoharm import backend
from orthoharm.autodiff._state import frozen_state
from orthoharm.autodiff._transforms import vjp
from orthoharm.autodiff._trees import Structure, tree_leaves, tree_map
from orthoharm.backend import Array, Seed
from orthoharm.backend.arrays import as_float, cast_precision
from orthoharm.backend.validation import check_count

_ADJOINT_TRIAL_COUNT = 3
_ADJOINT_TOLERANCE_IN_EPS = 1e3
_DIRECTIONS_PER_ARRAY = 2
# Relative to the largest element. The shorter step is for steep or non-smooth functions.
_RELATIVE_STEPS = 1e-5, 1e-7
_RELATIVE_ROUNDING_ERROR = 1e-15  # of a function value in double precision


def _draw_normal_like(tree: Any, rng: np.random.Generator) -> Any:
    """Draw a tree of normal samples with the shapes, dtypes and devices of `tree`."""

    def draw_leaf(leaf: Any) -> Array:
        x = as_float(leaf, "a leaf")
        samples = rng.standard_normal(x.shape)
        samples = samples + 1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else samples
        return np.asarray(samples, x.dtype, like=x)

    return tree_map(draw_leaf, tree)


def _download_leaves(tree: Any) -> list[np.ndarray]:
    """Return the leaves of `tree` as NumPy arrays in double precision."""
    leaves = map(backend.to_host, tree_leaves(tree))
    return [x.astype(np.result_type(x, np.float64), copy=False) for x in leaves]


def _compute_inner_product(a: Any, b: Any) -> tuple[float, float]:
    """Return the real inner product of two trees, and its typical size if signs were random."""
    pairs = zip(_download_leaves(a), _download_leaves(b), strict=True)
    terms = np.concatenate([np.zeros(0), *((x.conj() * y).ravel() for x, y in pairs)])
    return float(terms.real.sum()), float(np.linalg.norm(terms))


def _get_largest_epsilon(tree: Any) -> float:
    leaves = (as_float(x, "a leaf") for x in tree_leaves(tree))
    return max((float(np.finfo(x.dtype).eps) for x in leaves), default=0.0)


def _get_shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in tree_leaves(tree)]


def assert_adjoint(
    linear: Callable[[Any], Any],
    adjoint: Callable[[Any], Any],
    x: Any,
    *,
    rtol: float | None = None,
    rng: Seed = 0,
) -> None:
    """Assert that ``<linear(u), v> = <u, adjoint(v)>`` for random `u` and `v`.

    The inner product is the real part of the Hermitian one. Each map is called three times.

    Parameters
    ----------
    linear, adjoint
        Linear maps between arrays or trees.
    x
        An array or a tree that gives the shapes, dtypes and device of `u`.
    rtol
        The relative tolerance; by default, 1,000 times the machine epsilon.
    rng
        The seed or the generator of `u` and `v`.

    Raises
    ------
    AssertionError
        If the inner products differ, or if `adjoint` returns other shapes than those of `x`.
    """
    generator = np.random.default_rng(rng)
    for _ in range(_ADJOINT_TRIAL_COUNT):
        u = _draw_normal_like(x, generator)
        linear_u = linear(u)
        v = _draw_normal_like(linear_u, generator)
        adjoint_v = adjoint(v)
        if _get_shapes(adjoint_v) != _get_shapes(u):
            raise AssertionError(
                f"adjoint returned shapes {_get_shapes(adjoint_v)}, but x has {_get_shapes(u)}"
            )
        left, left_scale = _compute_inner_product(linear_u, v)
        right, right_scale = _compute_inner_product(u, adjoint_v)
        tolerance = rtol
        if tolerance is None:
            tolerance = _ADJOINT_TOLERANCE_IN_EPS * _get_largest_epsilon([u, linear_u])
        if not abs(left - right) <= tolerance * max(left_scale, right_scale) < np.inf:
            raise AssertionError(f"not adjoint: <A u, v> = {left:.12g}, <u, A* v> = {right:.12g}")


def check_gradients(
    function: Callable[..., Any], *args: Any, order: int = 1, rtol: float = 1e-6, rng: Seed = 0
) -> None:
    """Assert that the derivatives of `function` at `args` agree with finite differences.

    Each array in `args` is checked separately, along two random directions, so a large gradient
    cannot hide an error in a small one. The first order costs eight calls of `function` for each
    array. `State` cells are left unchanged, and dropout uses one mask throughout.

    Parameters
    ----------
    function
        Maps `args` to an array or a tree.
    *args
        Arrays, layers or trees, real or complex. They are converted to double precision.
    order
        The highest derivative to check: 2 also checks the derivative of the pullback, and so on.
    rtol
        The relative tolerance of each directional derivative.
    rng
        The seed or the generator of the directions and cotangents.

    Raises
    ------
    AssertionError
        If a derivative is wrong. The message gives its order and the index of the array.
    """
    generator = np.random.default_rng(rng)
    point = tree_map(lambda x: cast_precision(as_float(x, "an argument"), np.dtype(float)), args)
    if not tree_leaves(point):
        raise ValueError("there is nothing to check: args contains no arrays")
    for current_order in range(1, check_count(order, "order", 1) + 1):
        with frozen_state():
            output, pullback = vjp(function, *point)
            cotangent = _draw_normal_like(output, generator)
            gradients = tree_leaves(pullback(cotangent))
        for index, gradient in list(enumerate(gradients)) * _DIRECTIONS_PER_ARRAY:
            direction = _draw_normal_like(gradient, generator)
            actual, scale = _compute_inner_product(gradient, direction)
            estimates = _compute_central_differences(function, point, index, direction, cotangent)
            expected, rounding_error = min(
                estimates, key=lambda estimate: abs(estimate[0] - actual) - estimate[1]
            )
            tolerance = rtol * max(abs(actual), scale) + rounding_error
            if not abs(expected - actual) <= tolerance < np.inf:
                raise AssertionError(
                    f"derivative {current_order} is wrong for array {index} of the arguments, of "
                    f"shape {gradient.shape}: along a random direction the adjoint gives "
                    f"{actual:.10g} and finite differences {expected:.10g}"
                )
        # The cotangent becomes an argument, so the rules are differentiated in it too.
        function = _make_pullback_function(function)
        point = point, cotangent


def _make_pullback_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda args, cotangent: vjp(function, *args)[1](cotangent)


def _compute_central_differences(
    function: Callable[..., Any], point: Sequence[Any], index: int, direction: Array, cotangent: Any
) -> list[tuple[float, float]]:
    """Estimate the derivative of ``<function, cotangent>`` along `direction` in leaf `index`.

    Returns an (estimate, rounding error) pair for each of `_RELATIVE_STEPS`.
    """
    structure = Structure(point)
    leaves = list(structure.leaves)
    x = leaves[index]
    x_scale = float(np.abs(backend.to_host(x)).max(initial=0)) or 1.0

    def evaluate_at(step: float) -> tuple[float, float]:
        leaves[index] = x + step * direction
        with frozen_state():
            return _compute_inner_product(function(*structure.build(leaves)), cotangent)

    estimates = []
    for relative_step in _RELATIVE_STEPS:
        step = relative_step * x_scale
        above, value_scale = evaluate_at(step)
        below, _ = evaluate_at(-step)
        rounding_error = _RELATIVE_ROUNDING_ERROR * value_scale / step
        estimates.append(((above - below) / (2 * step), rounding_error))
    return estimates
