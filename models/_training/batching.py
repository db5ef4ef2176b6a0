"""Data sets in memory or on disk, read one batch at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array, Seed
from orthoharm.backend.arrays import as_array, is_on_disk_array
from orthoharm.backend.validation import check_count
from orthoharm.models._training.containers import (
    STACKING_ADVICE,
    check_example_labels,
    iterate_nodes,
    normalize_containers,
)

_SCAN_CHUNK_ELEMENTS = 2**20
_MAX_REPORTED_SHAPES = 5


class Dataset(NamedTuple):
    """Validated inputs and targets: arrays or trees with `example_count` rows in each array."""

    inputs: Any
    targets: Any
    """None if the loss takes the inputs."""
    example_count: int

    @property
    def data(self) -> tuple[Any, Any]:
        """The tree ``(inputs, targets)``."""
        return self.inputs, self.targets


def batches(count: int, batch_size: int, *, rng: Seed = None) -> list[np.ndarray]:
    """Shuffle the indices of `count` examples into the batches of one epoch.

    Parameters
    ----------
    count
        The number of examples.
    batch_size
        The maximum number of examples in a batch.
    rng
        A seed or generator for the shuffle.

    Returns
    -------
    list of numpy.ndarray
        ``ceil(count / batch_size)`` integer vectors, which hold each index below `count` once.
        Their lengths differ by at most one, so the last batch is never much smaller than the rest.
    """
    batch_count = count_batches(check_count(count, "count"), batch_size)
    return shuffle_into_batches(count, batch_count, rng) if count else []


def count_batches(example_count: int, batch_size: int) -> int:
    """Return ``ceil(example_count / batch_size)``, the number of steps in an epoch."""
    return -(-example_count // check_count(batch_size, "batch_size", 1))


def shuffle_into_batches(example_count: int, batch_count: int, rng: Seed) -> list[np.ndarray]:
    """Split a random permutation of the examples into `batch_count` batches of even size."""
    return np.array_split(np.random.default_rng(rng).permutation(example_count), batch_count)


def iterate_slices(start: int, stop: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` indices that cover ``range(start, stop)``."""
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def as_examples(data: Any, name: str) -> tuple[Any, int]:
    """Validate an array or a tree of arrays, and return it with the length of its first axes.

    Nothing is read from arrays on disk. `name` is the argument's name in error messages.
    """
    check_example_labels(data)
    data = normalize_containers(data)
    leaves = autodiff.tree_leaves(data)
    if not leaves or not all(getattr(x, "shape", ()) for x in leaves):
        data = as_array(data, name)
        leaves = [data]
    shapes = [x.shape for x in leaves]
    if len({shape[:1] for shape in shapes}) > 1 or not shapes[0]:
        advice = f"; {STACKING_ADVICE}" if len(shapes) > 1 else ""
        raise ValueError(
            f"{name} need one first axis, over the examples; got shapes "
            f"{shapes[:_MAX_REPORTED_SHAPES]}{advice}"
        )
    example_count = shapes[0][0]
    for x in iterate_nodes(data):
        if isinstance(x, list | range) and len(x) == example_count and not autodiff.tree_leaves(x):
            raise TypeError(
                f"{name} hold a {type(x).__name__} with an item for each example, which cannot be "
                "batched; convert it to a numeric array"
            )

    def check_leaf(x: Any) -> Any:
        if type(x) in (np.ndarray, np.memmap) or is_on_disk_array(x):
            as_array(x[:0], name)  # checks the dtype without reading or converting any element
            return x
        return as_array(x, name)

    return autodiff.tree_map(check_leaf, data), example_count


def as_dataset(inputs: Any, targets: Any) -> Dataset:
    """Validate `inputs` and optional `targets`, which need the same non-zero number of examples."""
    check_example_labels((inputs, targets))
    inputs, input_count = as_examples(inputs, "inputs")
    target_count = input_count
    if targets is not None:
        targets, target_count = as_examples(targets, "targets")
    if input_count != target_count or not input_count:
        has_sequence = isinstance(inputs, list | tuple) or isinstance(targets, list | tuple)
        advice = f"; {STACKING_ADVICE}" if has_sequence else ""
        raise ValueError(
            "inputs and targets need the same non-zero number of examples; got "
            f"{input_count} and {target_count}{advice}"
        )
    return Dataset(inputs, targets, input_count)


def select_examples(data: Any, indices: slice | np.ndarray) -> Any:
    """Return the examples at `indices` of an array or a tree of arrays, in memory."""

    def read_rows(x: Any) -> Array:
        if isinstance(indices, slice) or not is_on_disk_array(x):
            return as_array(x[indices], "the data")
        # HDF5 accepts only increasing indices.
        sorted_indices, inverse = np.unique(indices, return_inverse=True)
        return as_array(np.asarray(x[sorted_indices])[inverse], "the data")

    return autodiff.tree_map(read_rows, data)


def find_extreme_examples(x: Any) -> list[int]:
    """Return the indices of the examples that hold the minimum and the maximum of the array `x`."""
    row_size = math.prod(x.shape[1:])
    if not row_size:
        return []
    candidates = []  # (value, example index)
    for chunk in iterate_slices(0, len(x), max(1, _SCAN_CHUNK_ELEMENTS // row_size)):
        values = backend.to_host(select_examples(x, chunk)).real.ravel()
        for index in (values.argmin(), values.argmax()):
            candidates.append((values[index], chunk.start + index // row_size))
    return [min(candidates)[1], max(candidates)[1]] if candidates else []
