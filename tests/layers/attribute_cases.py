"""Assigns invalid values to each attribute of a model and compares kernels with array code."""

import copy
import warnings

import numpy as np

from orthoharm import autodiff
from orthoharm.autodiff._trees import transfer_tree
from orthoharm.tests.mock_device import StrictArray
from orthoharm.tests.support import assert_close


def iterate_replacements(value):
    """Yield pairs of a description and a resized, broadcastable or retyped form of `value`."""
    if isinstance(value, np.ndarray) and value.size:
        for axis in {0, value.ndim - 1}:
            yield f"halved along {axis}", value.take(range(value.shape[axis] // 2), axis)
            yield f"doubled along {axis}", np.concatenate([value, value], axis)
            yield f"of length 1 along {axis}", value.take([0], axis)
        yield "with a new axis", value[None]
        yield "transposed", value.T
        yield "in float32", value.astype(np.complex64 if value.dtype.kind == "c" else np.float32)
        yield "complex", value * (1 + 1j)
    elif type(value) is int:
        yield from ((f"= {count}", count) for count in {-1, 0, value + 1, 2 * value} - {value})
    elif type(value) is str:
        yield "misspelled", value + "?"
    elif type(value) in (list, tuple) and value:
        yield "shortened", value[:-1]
        yield "lengthened", value + value[-1:]
        for description, first in iterate_replacements(value[0]):
            yield f"[0] {description}", type(value)([first, *value[1:]])


def iterate_assignments(model):
    """Yield pairs of a description and a copy of `model` with one attribute replaced."""
    for index, owner in enumerate(list_owners(model)):
        for name in ["value"] if isinstance(owner, autodiff.State) else vars(owner):
            for description, value in iterate_replacements(getattr(owner, name)):
                modified = copy.deepcopy(model)
                setattr(list_owners(modified)[index], name, copy.deepcopy(value))
                yield f"{type(owner).__name__}.{name} {description}", modified


def list_owners(model):
    """Return the modules and state cells of `model`."""
    return autodiff.tree_modules(model) + autodiff.tree_states(model)


def evaluate_with_gradients(model, x):
    """Return the outputs in evaluation and in training, and the gradient in training."""
    evaluated = model(x, training=False)
    outputs, pullback = autodiff.vjp(lambda model: model(x, training=True), model)
    return evaluated, outputs, pullback(outputs)


def move_to_array_code(tree):
    """Move `tree` to the mock GPU, where array code or other kernels replace the host kernels."""
    return transfer_tree(tree, lambda x: StrictArray(np.array(x)))


def assert_assignments_are_safe(model, x):
    """Assert that each assignment gives a ValueError, a TypeError or the result of array code."""
    rejection_count = 0
    for description, modified in iterate_assignments(model):
        reference = move_to_array_code(modified)
        try:
            with warnings.catch_warnings(action="error"):
                try:
                    actual = evaluate_with_gradients(modified, x)
                except (ValueError, TypeError):
                    rejection_count += 1
                    continue
            assert_close(actual, evaluate_with_gradients(reference, move_to_array_code(x)), 1e-5)
        except Exception as error:
            error.add_note(f"after assigning {description}")
            raise
    assert rejection_count
