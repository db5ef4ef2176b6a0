"""Rematerialisation: recomputing intermediate values in the backward pass to save memory."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from orthoharm.autodiff._checksums import record_checksums
from orthoharm.autodiff._state import record_state, replay_state
from orthoharm.autodiff._tape import Box, backpropagate, box_outputs, next_sequence_number, unbox
from orthoharm.autodiff._trees import Structure, tree_leaves, tree_map
from orthoharm.backend import Array

P = ParamSpec("P")
T = TypeVar("T")

_TOLERANCE_IN_EPS = 1e3  # between two runs, since a GPU sums in no fixed order


def remat(function: Callable[P, T]) -> Callable[P, T]:
    """Discard the intermediate values of `function`, and recompute them in the backward pass.

    Parameters
    ----------
    function
        NumPy code that returns an array or a tree. It may use traced values from its closure.

    Returns
    -------
    callable
        A function with the same arguments, results and derivatives. Its gradient needs less memory
        and costs one more forward pass.

    Notes
    -----
    `State` cells update once, and dropout repeats its mask. Any other difference between the two
    runs, such as a draw from a NumPy generator, raises ValueError in the backward pass.
    """

    @functools.wraps(function)
    def call_rematerialized(*args: P.args, **kwargs: P.kwargs) -> T:
        start = next_sequence_number()
        with record_state() as journal, record_checksums() as checksums:
            result = function(*args, **kwargs)
        structure = Structure(result)
        leaves: list[Any] = structure.leaves
        # Only the results that this call recorded on the innermost tape are recomputed.
        indices = [
            i for i, y in enumerate(leaves) if isinstance(y, Box) and y._sequence_number > start
        ]
        if not indices:
            return result
        tape = max((leaves[i]._tape for i in indices), key=lambda tape: tape.sequence_number)
        indices = [i for i in indices if leaves[i]._tape is tape]
        values = [leaves[i]._value for i in indices]
        inputs = _find_inputs([leaves[i] for i in indices], start)
        saved_args, saved_kwargs = tree_map(tape.snapshot_constant, (args, kwargs))

        def recompute_and_backpropagate(cotangents: list[Array | None]) -> list[Array | None]:
            restart = next_sequence_number()
            with replay_state(journal):
                with record_checksums() as new_checksums:
                    new_leaves: list[Any] = tree_leaves(function(*saved_args, **saved_kwargs))
                outputs = [new_leaves[i] for i in indices]
                gradients = backpropagate(list(zip(outputs, cotangents, strict=True)), restart)
            # Equal results are not enough: at x = 0, x * constant is the same for any constant.
            has_same_inputs = gradients.keys() <= inputs.keys() and new_checksums == checksums
            if not (has_same_inputs and all(map(_are_close, outputs, values))):
                raise ValueError(
                    "a rematerialised function used other constants or gave another result when "
                    "run again; pass its random numbers, and all else that changes, as arguments"
                )
            return [gradients.get(number) for number in inputs]

        boxes = box_outputs(values, list(inputs.values()), recompute_and_backpropagate, tape)
        replacements = dict(zip(indices, boxes, strict=True))
        return structure.build([replacements.get(i, y) for i, y in enumerate(leaves)])

    return call_rematerialized


def _find_inputs(outputs: list[Box], start: int) -> dict[int, Box]:
    """Return the boxes from before `start` that `outputs` depend on, by sequence number."""
    visited: dict[int, Box] = {}
    stack = list(outputs)
    while stack:
        box = stack.pop()
        if box._sequence_number > start and box._sequence_number not in visited:
            stack.extend(box._parents)
        visited[box._sequence_number] = box
    return {number: box for number, box in visited.items() if number < start}


def _are_close(a: Array, b: Array) -> bool:
    """Whether `a` and `b` are equal up to rounding error."""
    a, b = unbox(a), unbox(b)
    if a.shape != b.shape:
        return False
    # One NaN or infinity in a sum would hide every other difference.
    is_finite = np.isfinite(a) & np.isfinite(b)
    is_consistent = is_finite | (a == b) | (np.isnan(a) & np.isnan(b))
    a, b = np.where(is_finite, a, 0), np.where(is_finite, b, 0)
    tolerance = _TOLERANCE_IN_EPS * np.finfo(a.dtype).eps
    return bool(is_consistent.all() & (np.sum(abs(a - b)) <= np.sum(tolerance * abs(b))))
