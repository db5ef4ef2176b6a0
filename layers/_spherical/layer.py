"""The layers of Cohen et al.'s Spherical CNN.

Signals stay in Fourier space, as fragments in the real basis, so these layers and the CG layers
can be composed. With c channels, a signal on the sphere has c fragments of each degree,
and a signal on SO(3) has ``c * (2l+1)``; see `sphharm.blocks_to_fragments`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, sphharm
from orthoharm.backend import Array, Seed
from orthoharm.backend.arrays import as_real
from orthoharm.backend.cuda.cublas import matmul
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.backend.validation import check_choice, check_count, check_range
from orthoharm.layers._base import (
    Layer,
    cast_parameter_like,
    check_parameters,
    draw_random_weights,
)
from orthoharm.layers._basic.activations import relu
from orthoharm.layers._basic.batch_norm import BatchNorm
from orthoharm.layers._spherical import primitives
from orthoharm.layers.sublayers import call_sublayer
from orthoharm.sphharm import Fragments

Filters: TypeAlias = Literal["local", "spectral"]

# A local filter samples the pole and two rings around it; ring k has k * _FIRST_RING_POINTS points.
_FILTER_RINGS = 2
_FIRST_RING_POINTS = 6
_FILTER_ORIENTATIONS = 6  # rotations about each point, for filters on SO(3)
_DEFAULT_RADIUS_SCALE = 4  # radians, divided by lmax + 1
_MAX_DEFAULT_RADIUS = 2  # radians


def _check_signal(fragments: Fragments, channels: int | None, on_so3: bool) -> list[Array]:
    """Return real fragments after checking their counts. Degree 0 gives the default `channels`."""
    parts = sphharm.check_fragments(fragments)
    tau = [part.shape[-2] for part in parts]
    channels = tau[0] if channels is None else channels
    if tau != [channels * (2 * l + 1 if on_so3 else 1) for l in range(len(tau))]:
        domain = "SO(3)" if on_so3 else "the sphere"
        expected = f"{channels} * (2l+1)" if on_so3 else channels
        raise ValueError(
            f"a signal on {domain} with {channels} channels has {expected} fragments of degree l; "
            f"got {tau}"
        )
    return [as_real(part, "the signal") for part in parts]


@cache_table
def _make_local_basis(lmax: int, radius: float, on_so3: bool) -> tuple[np.ndarray, ...]:
    """Return per degree the spectra (points, rows, 2l+1) of delta functions near the identity."""
    points = [(0.0, 0.0)] + [
        (2 * np.pi * index / (ring * _FIRST_RING_POINTS), radius * ring / _FILTER_RINGS)
        for ring in range(1, _FILTER_RINGS + 1)
        for index in range(ring * _FIRST_RING_POINTS)
    ]
    orientation_count = _FILTER_ORIENTATIONS if on_so3 else 1
    orientations = 2 * np.pi * np.arange(orientation_count) / _FILTER_ORIENTATIONS
    euler_angles = [(phi, theta, angle - phi) for phi, theta in points for angle in orientations]
    rotations = Rotation.from_euler("ZYZ", euler_angles)
    if on_so3:
        matrices = (sphharm.wigner_D(l, rotations) for l in range(lmax + 1))
        return tuple(make_readonly(matrix.swapaxes(-1, -2)) for matrix in matrices)
    values = sphharm.harmonics(lmax, rotations.apply([0.0, 0, 1]))
    return tuple(map(make_readonly, sphharm.to_fragments(values)))


@autodiff.primitive
def _compute_filter_spectra(weight: Array, *tables: Array) -> tuple[Array, ...]:
    """Return each degree's matrix, from `weight` (in, points, out) and the local basis `tables`."""
    in_channels, point_count, out_channels = weight.shape
    filters = weight.swapaxes(1, 2).reshape(-1, point_count)
    matrices = []
    for table in tables:
        spectra = matmul(filters, table.reshape(point_count, -1))
        spectra = spectra.reshape(in_channels, out_channels, *table.shape[1:])
        matrices.append(spectra.swapaxes(1, 2).reshape(-1, out_channels * table.shape[2]))
    return tuple(matrices)


def _compute_spectra_adjoint(g: list[Array], out: Any, weight: Array, *tables: Array) -> Array:
    in_channels, point_count, out_channels = weight.shape
    total: Any = 0
    for cotangent, table in zip(autodiff.fill_unused(g, out), tables, strict=True):
        spectra = cotangent.reshape(in_channels, -1, out_channels, table.shape[2]).swapaxes(1, 2)
        spectra = spectra.reshape(in_channels * out_channels, -1)
        total = total + matmul(spectra, table.reshape(point_count, -1).T)
    return total.reshape(in_channels, out_channels, point_count).swapaxes(1, 2)


_compute_filter_spectra.define_adjoints(_compute_spectra_adjoint)


class _Convolution(Layer):
    """Correlates each input channel with a filter for each output channel, and sums."""

    _on_so3: bool

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        lmax: int,
        *,
        filters: Filters = "local",
        radius: float | None = None,
        dtype: Any = np.float32,
        rng: Seed = None,
    ) -> None:
        self.in_channels = check_count(in_channels, "in_channels", 1)
        self.out_channels = check_count(out_channels, "out_channels", 1)
        self.lmax = check_count(lmax, "lmax")
        self.filters = filters
        check_choice(filters, "filters", ("local", "spectral"))
        if filters == "spectral" and radius is not None:
            raise ValueError("spectral filters have global support, so they take no radius")
        generator = np.random.default_rng(rng)
        if filters == "local":
            if radius is None:
                radius = min(_DEFAULT_RADIUS_SCALE / (lmax + 1), _MAX_DEFAULT_RADIUS)
            self.radius = check_range(radius, "radius", 0, np.pi)
            _, point_count, _ = self._list_weight_shapes()[0]
            weight = draw_random_weights(generator, in_channels * point_count, out_channels, dtype)
            self.weights = [weight.reshape(in_channels, point_count, out_channels)]
        else:
            self.weights = [
                draw_random_weights(generator, rows, columns, dtype)
                for rows, columns in self._list_weight_shapes()
            ]

    def _count_input_fragments(self, l: int) -> int:
        return self.in_channels * (2 * l + 1 if self._on_so3 else 1)

    def _list_weight_shapes(self) -> list[tuple[int, ...]]:
        degrees = range(check_count(self.lmax, "lmax") + 1)
        check_choice(self.filters, "filters", ("local", "spectral"))
        if self.filters == "spectral":
            return [
                (self._count_input_fragments(l), self.out_channels * (2 * l + 1)) for l in degrees
            ]
        point_count = len(_make_local_basis(self.lmax, self.radius, self._on_so3)[0])
        return [(self.in_channels, point_count, self.out_channels)]

    @property
    def matrices(self) -> list[Array]:
        """One matrix (input fragments, output fragments) for each degree."""
        shapes = self._list_weight_shapes()
        weights = check_parameters(self.weights, "weights", shapes)
        if self.filters == "spectral":
            return weights
        weight = weights[0]
        tables = _make_local_basis(self.lmax, self.radius, self._on_so3)
        return list(
            _compute_filter_spectra(weight, *(get_table_like(table, weight) for table in tables))
        )

    def __call__(self, fragments: Fragments, /, *, training: bool | None = None) -> list[Array]:
        parts = _check_signal(fragments, self.in_channels, self._on_so3)
        if len(parts) <= self.lmax:
            raise ValueError(f"the layer reads degrees to {self.lmax}; got 0 to {len(parts) - 1}")
        matrices = [
            cast_parameter_like(matrix, x) for matrix, x in zip(self.matrices, parts, strict=False)
        ]
        return list(primitives.mix_channels(*parts[: len(matrices)], *matrices))


class S2Convolution(_Convolution):
    """Correlate a signal on the sphere with learned filters, giving a signal on SO(3).

    It maps real fragments ``(..., in_channels, 2l+1)`` to ``(..., out_channels * (2l+1), 2l+1)`` as
    `sphharm.correlate_s2` does, and is equivariant up to rounding error. Per example, it costs
    O(in_channels out_channels lmax^3).

    Parameters
    ----------
    in_channels, out_channels : int
        The channel counts of the input and of the output.
    lmax : int
        The largest degree of the output. Higher degrees of the input are dropped.
    filters : {"local", "spectral"}
        A local filter is a weighted sum of the signal at 19 points around the north pole. A
        spectral filter has a weight for every coefficient.
    radius : float, optional
        The angular radius of a local filter in radians, by default ``min(4 / (lmax + 1), 2)``.
    dtype : dtype
        The precision of the weights. The output has the precision of the input.
    rng : int or Generator, optional
        The seed of the initial weights.

    References
    ----------
    Cohen, Geiger, Koehler and Welling, "Spherical CNNs", ICLR 2018.

    Examples
    --------
    >>> signal = sphharm.to_fragments(np.ones((10, 16)))
    >>> [x.shape for x in S2Convolution(1, 4, lmax=2, rng=0)(signal)]
    [(10, 4, 1), (10, 12, 3), (10, 20, 5)]
    """

    _on_so3 = False


class SO3Convolution(_Convolution):
    """Correlate a signal on SO(3) with learned filters.

    It maps real fragments ``(..., in_channels * (2l+1), 2l+1)`` to
    ``(..., out_channels * (2l+1), 2l+1)`` as `sphharm.correlate_so3` does. Per example, it costs
    O(in_channels out_channels lmax^4).

    Parameters
    ----------
    in_channels, out_channels, lmax, filters, radius, dtype, rng
        As in `S2Convolution`. A local filter samples each of its points in 6 orientations.

    References
    ----------
    Cohen, Geiger, Koehler and Welling, "Spherical CNNs", ICLR 2018.
    """

    _on_so3 = True


class SO3BatchNorm(BatchNorm):
    """Standardise each channel of a signal on SO(3), over the examples and all rotations.

    Input and output are real fragments ``(..., features * (2l+1), 2l+1)``. The mean and variance
    come from Parseval's theorem, not from samples, so it is equivariant up to rounding error.

    Parameters
    ----------
    features : int
        The number of channels.
    momentum, eps, dtype
        As in `BatchNorm`.
    """

    def __call__(  # type: ignore[override]  # takes fragments, not an array
        self, fragments: Fragments, /, *, training: bool | None = None
    ) -> list[Array]:
        channels = len(self.gain)
        parts = _check_signal(fragments, channels, on_so3=True)
        means = parts[0][..., 0]
        higher_degrees = parts[1:]

        def compute_inner_variance() -> Array | float:
            if not higher_degrees:
                return 0.0
            dimensions = np.arange(3, 2 * len(parts), 2, dtype=means.dtype, like=means)
            squared_norms = primitives.compute_squared_norms(*higher_degrees, channels=channels)
            return matmul(1 / dimensions[None], squared_norms)[0] / math.prod(means.shape[:-1])

        batch = self._measure_batch(means, training)
        scale, scalars = self._standardize_features(means, training, batch, compute_inner_variance)
        if not higher_degrees:
            return [scalars[..., None]]
        scales = np.broadcast_to(scale, (len(higher_degrees), channels))
        return [scalars[..., None], *primitives.scale_channels(scales, *higher_degrees)]


@functools.lru_cache(maxsize=256)
def _get_s2_transform(lmax: int, ring_count: int) -> sphharm.SphereTransform:
    return sphharm.SphereTransform(lmax, shape=(ring_count, 2 * ring_count))


@functools.lru_cache(maxsize=256)
def _get_so3_transform(lmax: int, ring_count: int) -> sphharm.SO3Transform:
    return sphharm.SO3Transform(lmax, shape=(ring_count, 2 * ring_count, 2 * ring_count))


class _Activation(Layer):
    """Samples a signal, applies a function to each sample, and analyses the result."""

    def __init__(
        self,
        function: Callable[[Array], Array] = relu,
        *,
        lmax: int | None = None,
        oversampling: float = 1.5,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, as layers.relu is; got {function!r}")
        self.function = function
        self.lmax = lmax if lmax is None else check_count(lmax, "lmax")
        self.oversampling = check_range(oversampling, "oversampling", 1)

    def _choose_resolution(self, in_lmax: int) -> tuple[int, int]:
        """Return the largest degree of the output, and the number of rings in the grid."""
        out_lmax = in_lmax if self.lmax is None else check_count(self.lmax, "lmax")
        oversampling = check_range(self.oversampling, "oversampling", 1)
        return out_lmax, math.ceil(oversampling * (max(in_lmax, out_lmax) + 1))


class SO3Activation(_Activation):
    """Apply a pointwise function to a signal on SO(3).

    Input and output are real fragments ``(..., channels * (2l+1), 2l+1)``. The function creates
    degrees that the grid aliases, so the layer is only approximately equivariant. The error
    decreases with a finer grid, a smoother function and a lower `lmax`.

    Parameters
    ----------
    function : callable or Layer
        Applied to the samples.
    lmax : int, optional
        The largest degree of the output, by default the input's. A lower one reduces the bandwidth,
        as a stride does in the plane, and 0 gives each channel's mean.
    oversampling : float
        The grid's resolution along each axis, relative to what the signal needs. The cost grows
        with its cube. At 1, a network trained on unrotated signals overfits to the grid, and is
        less accurate on rotated ones.
    """

    def __call__(self, fragments: Fragments, /, *, training: bool | None = None) -> list[Array]:
        parts = _check_signal(fragments, None, on_so3=True)
        in_lmax = len(parts) - 1
        out_lmax, ring_count = self._choose_resolution(in_lmax)
        transform = _get_so3_transform(in_lmax, ring_count)
        blocks = primitives.to_blocks(*parts)
        if isinstance(self.function, Layer):  # `pointwise` would not forward `training`
            samples = self.function(transform.synthesize(blocks), training=training)
            out_blocks = _get_so3_transform(out_lmax, ring_count).analyze(samples)
        else:
            out_blocks = transform.pointwise(self.function, blocks, out_lmax)
        return list(primitives.from_blocks(*out_blocks))


class S2Activation(_Activation):
    """Apply a pointwise function to a signal on the sphere.

    Input and output are real fragments ``(..., channels, 2l+1)``. Like `SO3Activation`, it is only
    approximately equivariant.

    Parameters
    ----------
    function, lmax, oversampling
        As in `SO3Activation`. The cost grows with the square of `oversampling`.
    """

    def __call__(self, fragments: Fragments, /, *, training: bool | None = None) -> list[Array]:
        parts = _check_signal(fragments, None, on_so3=False)
        in_lmax = len(parts) - 1
        out_lmax, ring_count = self._choose_resolution(in_lmax)
        in_transform = _get_s2_transform(in_lmax, ring_count)
        out_transform = _get_s2_transform(out_lmax, ring_count)
        samples = in_transform.synthesize(sphharm.from_fragments(parts, channels=True))
        samples = call_sublayer(self.function, samples, training)
        return sphharm.to_fragments(out_transform.analyze(samples), channels=True)


def so3_pool(fragments: Fragments, kind: Literal["mean", "max"] = "mean") -> Array:
    """Reduce each channel of a signal on SO(3) to one invariant.

    Parameters
    ----------
    fragments : list of arrays, shape (..., channels * (2l+1), 2l+1)
        The signal, in the real basis.
    kind : {"mean", "max"}
        The mean over SO(3) is exact. The maximum is taken on a grid twice as fine as the signal
        needs, so it varies with rotation by a few per cent.

    Returns
    -------
    array, shape (..., channels)
        The pooled values.
    """
    check_choice(kind, "kind", ("mean", "max"))
    parts = _check_signal(fragments, None, on_so3=True)
    if kind == "mean":
        return parts[0][..., 0]
    transform = _get_so3_transform(len(parts) - 1, 2 * len(parts))
    samples = transform.synthesize(sphharm.fragments_to_blocks(parts, channels=True))
    return samples.max(axis=(-3, -2, -1))
