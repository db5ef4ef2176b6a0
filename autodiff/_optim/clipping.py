"""Gradient clipping by the Euclidean norm."""

import functools
import operator
from typing import TypeVar

import numpy as np

from orthoharm.autodiff._optim.norms import compute_global_norm
from orthoharm.autodiff._trees import tree_leaves, tree_map
from orthoharm.backend import Array
from orthoharm.backend.arrays import cast_precision
from orthoharm.backend.validation import check_range

T = TypeVar("T")


def compute_clip_factor(leaves: list[Array], limit: float) -> Array:
    """Return the scalar factor that scales `leaves` to a joint norm of at most `limit`."""
    check_range(limit, "limit", np.finfo(float).tiny)
    return limit / np.maximum(compute_global_norm(leaves), limit)


def clip_by_norm(gradients: T, limit: float) -> T:
    """Scale a tree of gradients so that its Euclidean norm is at most `limit`.

    Parameters
    ----------
    gradients
        An array, a module or a tree. The norm is taken over all of its elements together.
    limit
        The maximum norm, which must be positive.

    Returns
    -------
    tree
        ``gradients * min(1, limit / norm)``, with the same structure, shapes and dtypes.
    """
    factor = compute_clip_factor(tree_leaves(gradients), limit)
    if isinstance(factor, np.floating):  # a Python number takes the precision of each leaf
        return tree_map(functools.partial(operator.mul, float(factor)), gradients)
    return tree_map(lambda g: g * cast_precision(factor, np.result_type(g, 1.0)), gradients)
