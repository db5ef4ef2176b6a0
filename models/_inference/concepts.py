"""Memories, concepts and the abstract concept, and the distances of trajectories to them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array, simd
from orthoharm.backend.arrays import as_real, cast_precision, is_array
from orthoharm.backend.jit.decorators import as_kernel_input, jit_kernel
from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.validation import move_to_device_of
from orthoharm.models._inference.trajectories import Trajectory
from orthoharm.models._training.batching import iterate_slices

_BLOCK_ELEMENTS = 2**20  # a stored trajectory is processed in blocks of this size


class Hierarchy(NamedTuple):
    """Three levels of points in a latent space: memories, concepts and the abstract concept.

    A memory is the latent of one example, a concept is the mean of the memories of one class, and
    the abstract concept is the mean of the concepts. Create one with `from_labels`.

    Examples
    --------
    >>> levels = Hierarchy.from_labels(np.array([[0.0], [2.0], [7.0]]), ["cat", "cat", "dog"])
    >>> levels.concepts.ravel(), levels.abstract
    (array([1., 7.]), array([4.]))
    """

    memories: Array
    """``(n, latent)``"""
    concepts: Array
    """``(classes, latent)``"""
    abstract: Array
    """``(latent,)``: the mean of the concepts, in which every class has the same weight."""
    classes: np.ndarray
    """The label of each concept."""
    membership: np.ndarray
    """For each memory, the row of its concept."""

    @classmethod
    def from_labels(cls, memories: Array, labels: Any) -> Self:
        """Build a hierarchy whose concepts are the means of the memories of each label.

        Parameters
        ----------
        memories
            Finite points of shape ``(n, latent)``, such as ``vae.encode(x)``.
        labels
            Integers or strings, of shape ``(n,)``.

        Returns
        -------
        Hierarchy
            Its `classes` are the distinct labels in sorted order.
        """
        memories = check_points(memories, "the memories")
        labels = backend.to_host(labels)
        if labels.shape != memories.shape[:1]:
            raise ValueError(f"{len(memories)} memories need a label each; got {labels.shape}")
        if labels.dtype.kind not in "biuUSO":
            raise TypeError(f"labels must be integers or strings; got dtype {labels.dtype}")
        classes, membership, counts = np.unique(labels, return_inverse=True, return_counts=True)
        segments = move_to_device_of(membership, memories, "labels")
        sums = autodiff.segment_sum(memories.astype(np.float64), segments, len(classes))
        means = sums / move_to_device_of(counts, sums, "counts")[:, None]
        concepts = means.astype(memories.dtype)
        return cls(memories, concepts, concepts.mean(axis=0), classes, membership)

    def targets(self, cues: Any) -> dict[str, Array]:
        """Look up the memory, the concept and the abstract concept of each trial.

        Parameters
        ----------
        cues
            For each of n trials, the index of the memory that it started from.

        Returns
        -------
        dict
            The targets for `distances`: ``"memory"``, ``"concept"`` and ``"abstract concept"``,
            each of shape ``(n, latent)``.
        """
        cues = backend.to_host(cues)
        if cues.ndim != 1 or cues.dtype.kind not in "iu":
            raise TypeError(
                f"cues must be a vector of memory indices; got {cues.dtype} {cues.shape}"
            )
        if ((cues < 0) | (cues >= len(self.memories))).any():
            raise ValueError(f"cues must be in 0..{len(self.memories) - 1}, to index the memories")
        memories = self.memories[cues]
        return {
            "memory": memories,
            "concept": self.concepts[self.membership[cues]],
            "abstract concept": np.broadcast_to(self.abstract, memories.shape),
        }


class Distances(NamedTuple):
    """Euclidean distances from trajectories to targets, by the targets' names."""

    curves: dict[str, Array]
    """``(steps, n)`` for each target."""

    @property
    def minimum(self) -> dict[str, Array]:
        """For each target, each trial's minimum distance, ``(n,)``."""
        return {name: curve.min(axis=0) for name, curve in self.curves.items()}

    @property
    def step(self) -> dict[str, Array]:
        """For each target, the first step at which each trial has its minimum, ``(n,)``."""
        return {name: cast(np.ndarray, curve).argmin(axis=0) for name, curve in self.curves.items()}

    @property
    def shares(self) -> dict[str, float]:
        """For each target, the fraction of the trials that came nearer to it than to any other."""
        nearest_indices = np.stack(list(self.minimum.values())).argmin(axis=0)
        return {name: float((nearest_indices == i).mean()) for i, name in enumerate(self.curves)}

    @property
    def nearest(self) -> str:
        """The name of the target with the smallest `minimum`, averaged over the trials."""
        means = {name: float(minimum.mean()) for name, minimum in self.minimum.items()}
        return min(means, key=means.__getitem__)


@jit_kernel
def _compute_row_distances(
    start: int, stop: int, states: np.ndarray, points: np.ndarray, out: np.ndarray
) -> None:
    """Set ``out[row]`` to the distance from ``states[row]`` to ``points[row % len(points)]``."""
    lanes = simd.get_lane_count(states)
    latent = states.shape[1]
    for row in range(start, stop):
        state_offset = row * latent
        point_offset = row % len(points) * latent
        squares = simd.zero(states)
        for column in range(0, latent, lanes):
            count = min(lanes, latent - column)
            state = simd.load_masked(states, state_offset + column, count)
            point = simd.load_masked(points, point_offset + column, count)
            difference = state - point
            squares += difference * difference
        out[row] = math.sqrt(simd.reduce_sum(squares))


def _compute_distances(states: Array, point: Array) -> Array:
    """Return the Euclidean norm of ``states - point`` along the last axis."""
    if not (type(states) is type(point) is np.ndarray and states.size):
        return np.sqrt(((states - point) ** 2).sum(axis=-1))
    latent = states.shape[-1]
    out = np.empty(states.shape[:-1], states.dtype)
    matrices = (as_kernel_input(x).reshape(-1, latent) for x in (states, point))
    run_rows(_compute_row_distances, out.size, latent, *matrices, out.ravel())
    return out


def distances(states: Iterable[Any], targets: Mapping[str, Array]) -> Distances:
    """Compute the Euclidean distance of each trial to each of its targets, at every step.

    Parameters
    ----------
    states
        A `Trajectory`, an array of shape ``(steps, n, latent)``, or an iterator of steps such as
        `inference_steps` returns. The steps of an iterator are not stored.
    targets
        Points by name, each of shape ``(n, latent)`` or ``(latent,)``, such as `Hierarchy.targets`
        returns.

    Returns
    -------
    Distances
        A curve of shape ``(steps, n)`` for each target.

    Examples
    --------
    >>> result = distances(np.array([[[5.0]], [[2.0]], [[0.0]]]), {"home": np.array([1.5])})
    >>> result.minimum, result.step
    ({'home': array([0.5])}, {'home': array([1])})
    """
    if not isinstance(targets, Mapping) or not targets:
        raise TypeError("targets must be a dict of points by name, as Hierarchy.targets returns")
    points = {name: as_real(x, f"the target {name!r}") for name, x in targets.items()}
    curve_blocks: dict[str, list[Array]] = {name: [] for name in points}
    for block in iterate_blocks(states, "latents"):
        for name, point in points.items():
            if block.ndim != 3 or point.shape not in (block.shape[1:], block.shape[2:]):
                raise ValueError(
                    f"a step needs shape (n, latent), and a target the same or (latent,); "
                    f"got {block.shape[1:]}, and {point.shape} for {name!r}"
                )
            points[name] = cast_precision(move_to_device_of(point, block, name), block.dtype)
            curve_blocks[name].append(_compute_distances(block, points[name]))
    curves: dict[str, Array] = {
        name: np.concatenate(blocks) for name, blocks in curve_blocks.items()
    }
    if not all(np.isfinite(curve).all() for curve in curves.values()):
        raise ValueError("some distances are not finite: a target is not finite, or states diverge")
    return Distances(curves)


def concept_orthogonality(concepts: Array) -> float:
    """Measure how far the concepts are from being mutually orthogonal.

    Parameters
    ----------
    concepts
        Nonzero vectors, of shape ``(classes, latent)``.

    Returns
    -------
    float
        The squared Frobenius norm of ``C - I``, where C is the matrix of the cosines between the
        concepts. It is 0 for orthogonal concepts.

    Examples
    --------
    >>> concept_orthogonality(np.array([[2.0, 0.0], [0.0, 1.0], [-3.0, 0.0]]))
    2.0
    """
    concepts = check_points(concepts, "the concepts").astype(np.float64)
    lengths = np.linalg.norm(concepts, axis=1, keepdims=True)
    if not lengths.all():
        raise ValueError(f"concept {int(lengths.argmin())} is zero, so it has no direction")
    directions = concepts / lengths
    cosines = (directions @ directions.T).ravel()
    cosines[:: len(directions) + 1] = 0  # the diagonal
    return float(cosines @ cosines)


def check_points(x: Array, name: str) -> Array:
    """Return `x` as a real, finite and non-empty array of shape ``(n, latent)``."""
    x = as_real(x, name)
    if x.ndim != 2 or not x.size:
        raise ValueError(f"{name} need shape (n, latent), with no empty axis; got {x.shape}")
    if not np.isfinite(x).all():
        raise ValueError(f"{name} must be finite; got NaN or infinity")
    return x


def iterate_blocks(states: Iterable[Any], field: str) -> Iterator[Array]:
    """Yield `states` in blocks ``(steps, n, ...)``: many steps of an array, or one of an iterator.

    `field` is the attribute to read from a `Trajectory`: "latents" or "images".
    """

    def get_field(x: Any) -> Any:
        return getattr(x, field) if isinstance(x, Trajectory) else x

    steps = get_field(states)
    if steps is None:
        raise ValueError(
            "this Trajectory has no images; compute it with images=True, or use inference_steps"
        )
    if is_array(steps):
        block_steps = max(1, _BLOCK_ELEMENTS // max(steps[:1].size, 1))
        blocks = (
            as_real(steps[span], field) for span in iterate_slices(0, len(steps), block_steps)
        )
    else:
        blocks = (as_real(get_field(step), field)[None] for step in steps)
    block = None
    for block in blocks:
        if block.ndim < 2 or not block.shape[1]:
            raise ValueError(f"each step needs shape (n, ...) with n > 0; got {block.shape[1:]}")
        yield block
    if block is None:
        raise ValueError("there are no steps; an iterator can be read only once")


def iterate_steps(states: Iterable[Any], field: str) -> Iterator[Array]:
    """Yield the steps ``(n, ...)`` of `states`, with the arguments of `iterate_blocks`."""
    return itertools.chain.from_iterable(iterate_blocks(states, field))
