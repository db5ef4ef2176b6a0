"""The few largest singular values of any convolution, by Lanczos iteration."""

from typing import Any

import numpy as np
from scipy.sparse import eye_array
from scipy.sparse.linalg import ArpackNoConvergence, aslinearoperator, eigsh

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.validation import check_memory
from orthoharm.layers._conv import primitives
from orthoharm.layers._conv.window import Window
from orthoharm.layers._orthogonal.block_svd import normalize_in_double
from orthoharm.layers._orthogonal.operator import ConvOperator

_TOLERANCE = 1e-10
_MAX_RESTARTS = 20
# The fallback for clustered eigenvalues, such as those of a nearly orthogonal kernel.
_CLUSTERED_TOLERANCE = 1e-6
_CLUSTERED_MAX_RESTARTS = 1000
_EXTRA_BASIS_VECTORS = 60


def _find_top_eigenvectors(operator: Any, count: int) -> np.ndarray:
    """Return at least `count` leading eigenvectors of a positive definite operator, as columns."""
    size = operator.shape[0]
    rng = np.random.default_rng(0)
    is_clustered = False
    values = np.zeros(0)
    vectors = np.zeros((size, 0))
    # Lanczos iteration can miss copies of a repeated eigenvalue, so deflate and search again.
    while len(values) < count or count > 1:
        deflated = operator - aslinearoperator(vectors * values) @ aslinearoperator(vectors.T)
        new_count = 1 if len(values) or is_clustered else count
        tolerance = _CLUSTERED_TOLERANCE if is_clustered else _TOLERANCE
        try:
            new_values, new_vectors = eigsh(
                deflated,
                new_count,
                v0=rng.standard_normal(size),
                ncv=2 * new_count + _EXTRA_BASIS_VECTORS,
                maxiter=_CLUSTERED_MAX_RESTARTS if is_clustered else _MAX_RESTARTS,
                tol=tolerance,
            )
        except ArpackNoConvergence:
            if is_clustered:
                raise
            is_clustered = True
            continue
        if len(values) >= count and new_values[0] <= (1 + tolerance) * np.sort(values)[-count]:
            break
        values = np.append(values, new_values)
        vectors = np.hstack([vectors, new_vectors])
    return vectors


@autodiff.primitive
def _limit_to_first_order(kernel: Array) -> Array:
    """Return `kernel`, for a computation that holds its singular vectors constant."""
    return kernel


def _compute_first_order_adjoint(g: Array, out: Array, kernel: Array) -> Array:
    if autodiff.is_traced(kernel):
        raise TypeError(
            "singular values from Lanczos iteration have first derivatives only; use "
            "mode='circular', or conv_singular_values without count="
        )
    return g


_limit_to_first_order.define_adjoints(_compute_first_order_adjoint)


def compute_largest_singular_values(kernel: Array, window: Window, count: int) -> Array:
    """Return at least the `count` largest singular values, unsorted.

    They are the norms of the convolved singular vectors, which makes them differentiable.
    """
    a = ConvOperator(normalize_in_double(kernel), window)
    vector_count = 6 * count + 80  # the Lanczos basis, the results and their copies
    check_memory(8.0 * max(a.shape) * vector_count, f"finding {count} singular values")
    is_wide = a.shape[0] < a.shape[1]
    gram = a @ a.H if is_wide else a.H @ a
    vectors = _find_top_eigenvectors(gram + aslinearoperator(eye_array(min(a.shape))), count)
    image_shape = a.output_shape if is_wide else a.input_shape
    images = np.asarray(vectors.T.reshape(-1, *image_shape), kernel.dtype, like=kernel)
    apply_kernel = primitives.compute_input_gradient if is_wide else primitives.convolve_images
    outputs = apply_kernel(images, _limit_to_first_order(kernel), window)
    return np.linalg.norm(outputs.reshape(len(images), -1), axis=1)
