"""The Clebsch-Gordan kernels as differentiable operations on rows of fragments.

The inner product of the mixed product with its cotangent is linear in each of `x`, `y`, the weights
and the cotangent, so the product and its pullback give derivatives of every order.
"""

from collections.abc import Callable
from typing import Any

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import view_as_real
from orthoharm.backend.jit.row_kernel import dispatch_by_device
from orthoharm.backend.tables import get_table_like
from orthoharm.layers._cg import cpu_launch, cuda_launch
from orthoharm.layers._cg.plan import Plan


def _launch_kernels(
    on_cpu: Callable[..., Any],
    on_gpu: Callable[..., Any],
    plan: Plan,
    x: Array,
    *others: Array | None,
) -> Any:
    """Call the launcher for the device of `x`, with complex arrays viewed as real ones."""
    arrays = [None if array is None else view_as_real(array) for array in (x, *others)]
    return dispatch_by_device(on_cpu, on_gpu, x, plan, *arrays)


def _reorder_weights(weights: Array, plan: Plan) -> Array:
    """Return `weights` as the kernels read them: complex ones as separate real channels."""
    if not len(plan.weight_order):
        return weights
    return view_as_real(weights)[get_table_like(plan.weight_order, weights)]


@autodiff.primitive
def compute_product(x: Array, y: Array | None, weights: Array, scale: Array, plan: Plan) -> Array:
    """Return the product of rows `x` and `y`, or of `x` with itself, scaled per channel and mixed.

    `scale` ends with a zero, which omitted pairs index. All arrays have the same precision.
    """
    inputs = plan, x, y, _reorder_weights(weights, plan), scale
    rows = _launch_kernels(cpu_launch.compute_product, cuda_launch.compute_product, *inputs)
    return rows.view(x.dtype)


@autodiff.primitive
def _compute_gradients(
    x: Array, y: Array | None, weights: Array, g: Array, scale: Array, plan: Plan
) -> tuple[Array, ...]:
    """Return the cotangents of `x`, of `y` unless it is None, and of `weights`."""
    inputs = plan, x, y, _reorder_weights(weights, plan), scale, g
    gradients = _launch_kernels(
        cpu_launch.compute_gradients, cuda_launch.compute_gradients, *inputs
    )
    if len(plan.weight_order):
        grad_weights = gradients[-1]
        grad_weights[get_table_like(plan.weight_order, x)] = grad_weights.copy()
    return tuple(gradient.view(x.dtype) for gradient in gradients)


def compute_power(x: Array, plan: Plan) -> Array:
    """Return the squared norm of each channel of `x` times itself, summed over the rows."""
    x = autodiff.stop_gradient(x)
    return _launch_kernels(cpu_launch.compute_power, cuda_launch.compute_power, plan, x)


def _compute_product_adjoint(
    g: Array, out: Array, x: Array, y: Array | None, weights: Array, scale: Array, plan: Plan
) -> tuple[Array, Array | None, Array]:
    gradients = _compute_gradients(x, y, weights, g, scale, plan)
    return gradients[0], None if y is None else gradients[1], gradients[-1]


def _compute_gradients_adjoint(
    cotangents: list[Array | None],
    out: Any,
    x: Array,
    y: Array | None,
    weights: Array,
    g: Array,
    scale: Array,
    plan: Plan,
) -> list[Array | None]:
    """Substitute each of `cotangents` for its argument of the multilinear form, and sum."""
    arguments = [x, x if y is None else y, weights]
    # Without y, index -2 is also the cotangent of the gradient of x.
    substitutes = [cotangents[0], cotangents[-2], cotangents[-1] if plan.has_mixing else None]
    argument_terms: list[list[Array]] = [[], [], []]
    g_terms: list[Array] = []
    for index, substitute in enumerate(substitutes):
        if substitute is None:
            continue
        substituted = [*arguments[:index], substitute, *arguments[index + 1 :]]
        g_terms.append(compute_product(*substituted, scale, plan))
        for other_index, gradient in enumerate(_compute_gradients(*substituted, g, scale, plan)):
            if other_index != index:
                argument_terms[other_index].append(gradient)
    x_terms, y_terms, weight_terms = argument_terms
    if y is None:
        x_terms += y_terms
        y_terms = []
    all_terms = x_terms, y_terms, weight_terms, g_terms
    return [sum(terms[1:], terms[0]) if terms else None for terms in all_terms]


compute_product.define_joint_adjoint(_compute_product_adjoint)
_compute_gradients.define_joint_adjoint(_compute_gradients_adjoint)
