"""Fragments as rows: all degrees of one example, raveled and concatenated.

An operation on rows is one array operation, whereas a list of fragments needs one per degree.
"""

import abc
import math
from collections.abc import Sequence

import numpy as np

from orthoharm import autodiff, sphharm
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_float
from orthoharm.layers._base import Layer
from orthoharm.layers._cg.rule import compute_row_size


@autodiff.primitive
def join_fragments(*fragments: Array) -> Array:
    """Convert fragments ``(..., tau[l], 2l+1)`` to rows ``(examples, size)``."""
    example_count = math.prod(fragments[0].shape[:-2])
    columns = [x.reshape(example_count, x.shape[-2] * x.shape[-1]) for x in fragments]
    return np.concatenate(columns, axis=1)


@autodiff.primitive
def split_rows(rows: Array, batch_shape: tuple[int, ...], tau: Sequence[int]) -> tuple[Array, ...]:
    """Convert rows to fragments with the leading axes `batch_shape`."""
    parts = []
    start = 0
    for l, count in enumerate(tau):
        stop = start + count * (2 * l + 1)
        parts.append(rows[:, start:stop].reshape((*batch_shape, count, 2 * l + 1)))
        start = stop
    return tuple(parts)


join_fragments.define_joint_adjoint(
    lambda g, rows, *parts: split_rows(g, parts[0].shape[:-2], tuple(x.shape[-2] for x in parts))
)
split_rows.define_adjoints(lambda g, parts, *_: join_fragments(*autodiff.fill_unused(g, parts)))


def to_rows(fragments: sphharm.Fragments) -> Array:
    """Concatenate the fragments of each example into one row, as ``apply_rows`` expects.

    Parameters
    ----------
    fragments : list of arrays, shape (..., tau[l], 2l+1)
        One array per degree.

    Returns
    -------
    array, shape (examples, size)
        The leading axes are raveled into one. A row is sorted by degree, channel and order.
    """
    return join_fragments(*sphharm.check_fragments(fragments))


def from_rows(rows: Array, tau: Sequence[int]) -> list[Array]:
    """Split rows into fragments. This is the inverse of `to_rows`.

    Parameters
    ----------
    rows : array, shape (examples, size)
        One row per example.
    tau : sequence of int
        The channel count of each degree.

    Returns
    -------
    list of arrays, shape (examples, tau[l], 2l+1)
        One array per degree.
    """
    rows = check_rows(rows, compute_row_size(tau))
    return list(split_rows(rows, rows.shape[:1], tuple(tau)))


def check_rows(rows: Array, size: int) -> Array:
    """Return `rows` as a floating-point array of shape ``(examples, size)``."""
    rows = as_float(rows, "rows")
    if rows.shape[1:] != (size,):
        raise ValueError(f"rows need shape (examples, {size}); got {rows.shape}")
    return rows


class RowLayer(Layer):
    """A layer on fragments that is implemented on rows, and exposes that form as `apply_rows`."""

    @abc.abstractmethod
    def _get_taus(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the channel counts per degree of the input and of the output."""

    @abc.abstractmethod
    def _compute_rows(self, rows: Array, training: bool | None) -> Array:
        """Compute the output rows, regardless of any override of ``__call__``."""

    def __call__(
        self, fragments: sphharm.Fragments, /, *, training: bool | None = None
    ) -> list[Array]:
        tau_in, tau_out = self._get_taus()
        parts = sphharm.check_fragments(fragments, tau_in)
        if self.has_fast_path("apply_rows"):
            rows = self.apply_rows(join_fragments(*parts), training=training)
        else:  # apply_rows would call the overriding method again
            rows = self._compute_rows(join_fragments(*parts), training)
        return list(split_rows(rows, parts[0].shape[:-2], tau_out))

    def apply_rows(self, rows: Array, *, training: bool | None = None) -> Array:
        """Apply the layer to fragments in the form that `to_rows` returns.

        A stack of layers that stays in this form makes fewer array operations, which matters on a
        GPU and in small batches. A subclass that overrides ``__call__`` is applied by that method.

        Parameters
        ----------
        rows : array, shape (examples, input size)
            The input fragments.
        training : bool, optional
            Whether to run in training mode.

        Returns
        -------
        array, shape (examples, output size)
            The output fragments.
        """
        if self.has_fast_path("apply_rows"):
            return self._compute_rows(rows, training)
        return to_rows(self(from_rows(rows, self._get_taus()[0]), training=training))
