"""Whitening of a convolution's patches, folded into its kernel and bias."""

from typing import Any

import numpy as np

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import as_real, cast_precision
from orthoharm.backend.cuda.replay import branch_on_host
from orthoharm.backend.mpi import is_distributed
from orthoharm.backend.validation import check_count, check_memory, check_range
from orthoharm.layers._base import check_shape
from orthoharm.layers._basic.running_mean import (
    RunningMean,
    average_over_ranks,
    combine_rank_moments,
)
from orthoharm.layers._conv.window import Axis, Window
from orthoharm.layers._whitening import moments, roots

_WORKSPACE_MATRICES = 12  # per set, in addition to those of the root
_MIN_VARIANCE = 1e-18  # avoids a division by zero if eps is 0


def _check_options(
    sampling: int, iterations: int | None, eps: float, interval: int, warmup: int
) -> tuple[int, int | None, float, int, int]:
    return (
        check_count(sampling, "sampling", 1),
        roots.check_iterations(iterations),
        check_range(eps, "eps", 0),
        check_count(interval, "interval", 1),
        check_count(warmup, "warmup"),
    )


class Whitener(autodiff.Module):
    """The options and statistics of one deconvolution layer. `Deconv2d` documents the options.

    The patch of a channel block has ``d = taps * block`` features, in the order of the kernel.
    Blocks that share their statistics form a *set*, and `sets` is the number of those.

    Attributes
    ----------
    mean, matrix : RunningMean
        The mean of the patches (sets, 1, d), in float64, and their whitening matrix (sets, d, d).
    latest : State
        The last refreshed matrix and the mean variance of its batch, if later calls may reuse them.
    """

    def __init__(
        self,
        kernel: Array,
        groups: int,
        block: int,
        shared: bool,
        sampling: int,
        iterations: int | None,
        eps: float,
        momentum: float,
        interval: int,
        warmup: int,
    ) -> None:
        height, width, group_size, _ = kernel.shape
        max_block = min(check_count(block, "block", 1), group_size)
        self.block = max(size for size in range(1, max_block + 1) if group_size % size == 0)
        self.groups = groups
        self.sets = groups if shared else groups * group_size // self.block
        options = _check_options(sampling, iterations, eps, interval, warmup)
        self.sampling, self.iterations, self.eps, self.interval, self.warmup = options
        size = height * width * self.block
        matrix_count = _WORKSPACE_MATRICES + roots.count_workspace_matrices(self.iterations)
        nbytes = matrix_count * self.sets * size**2 * kernel.dtype.itemsize
        check_memory(nbytes, f"whitening {size:,} features per block")
        self.mean = RunningMean(np.zeros((self.sets, 1, size)), momentum)
        identity = np.eye(size, dtype=kernel.dtype)
        self.matrix = RunningMean(np.tile(identity, (self.sets, 1, 1)), momentum)
        self.latest = autodiff.State(None)

    def __repr__(self) -> str:
        return f"Whitener(block={self.block}, sets={self.sets}, iterations={self.iterations})"

    def check_kernel(self, shape: tuple[int, ...], groups: int) -> None:
        """Raise unless the options and the statistics match a kernel of `shape` with `groups`."""
        _check_options(self.sampling, self.iterations, self.eps, self.interval, self.warmup)
        block = check_count(self.block, "block", 1)
        sets = check_count(self.sets, "sets", 1)
        block_count, remainder = divmod(shape[2], block)
        if remainder or self.groups != groups or sets not in (groups, groups * block_count):
            raise ValueError(
                f"a kernel of shape {shape} with groups={groups} does not match its whitener, with "
                f"block={block}, sets={sets} and groups={self.groups}; create a new layer"
            )
        size = shape[0] * shape[1] * block
        mean, _ = self.mean.value
        matrix, _ = self.matrix.value
        statistics = [("mean", mean, (sets, 1, size)), ("matrix", matrix, (sets, size, size))]
        if self.latest.value is not None:
            matrix, variance = self.latest.value
            statistics.append(("latest", matrix, (sets, size, size)))
            statistics.append(("latest", variance, (sets, 1, 1)))
        for name, array, expected_shape in statistics:
            check_shape(array, f"whitener.{name}", expected_shape)
            as_real(array, f"whitener.{name}")

    def __call__(
        self, x: Array, kernel: Array, window: Window, training: bool
    ) -> tuple[Array, Array, Array]:
        """Return images, a kernel and a bias whose convolution is that of the whitened patches."""
        local_batch_size: Any = len(x)
        batch_size: Any = autodiff.sum_over_ranks(local_batch_size) if training else 0
        training = batch_size * window.position_count > 1
        batch_fraction = local_batch_size / max(batch_size, 1)
        x, offset = self._subtract_offset(x, window, training, batch_fraction)
        if not training:
            return x, *self.fold(kernel, offset)

        rows, columns = map(self._subsample_axis, window.axes)
        sampled = Window(rows, columns, window.circular, x.shape[-1] // self.block)
        weights = self._as_weights(kernel)
        is_refresh_due = branch_on_host(self._is_refresh_due)
        whiten_weights = self._refresh_matrix if is_refresh_due else self._reuse_matrix
        x, weights, mean, matrix = whiten_weights(x, weights, sampled, batch_fraction)
        self.mean.update(autodiff.stop_gradient(mean).astype(np.float64) + offset)
        self.matrix.update(cast_precision(matrix, self.matrix.value[0].dtype))
        return x, *self._as_kernel_and_bias(weights, mean, kernel.shape)

    def fold(self, kernel: Array, offset: Array | float = 0.0) -> tuple[Array, Array]:
        """Return the kernel and bias that whiten ``images - offset`` by the running averages."""
        mean = (self.mean.value[0] - offset).astype(kernel.dtype)
        matrix = cast_precision(self.matrix.value[0], kernel.dtype)
        weights = roots.multiply_matrices(matrix, self._as_weights(kernel))
        return self._as_kernel_and_bias(weights, mean, kernel.shape)

    def _is_refresh_due(self) -> bool:
        call_count = self.mean.value[1]
        is_scheduled = call_count < self.warmup or call_count % self.interval == 0
        return is_scheduled or self.latest.value is None

    def _refresh_matrix(
        self, x: Array, weights: Array, window: Window, batch_fraction: float
    ) -> tuple[Array, Array, Array, Array]:
        """Return `x`, the whitened `weights`, and the batch's mean and whitening matrix."""
        x, mean, covariance = moments.compute_patch_covariance(x, window, self.sets)
        if is_distributed():
            local_mean = mean
            mean = average_over_ranks(local_mean, batch_fraction)
            mean_scatter = (local_mean - mean).swapaxes(1, 2) * (local_mean - mean)
            covariance = average_over_ranks(covariance + mean_scatter, batch_fraction)
        weights, matrix = roots.apply_root(
            covariance, self.eps, weights, self.iterations, allow_sync=False
        )
        if self.interval > 1:
            variance = self._average_variances(np.diagonal(covariance, 0, 1, 2)[:, None])
            self.latest.value = matrix, autodiff.stop_gradient(variance)
        return x, weights, mean, matrix

    def _reuse_matrix(
        self, x: Array, weights: Array, window: Window, batch_fraction: float
    ) -> tuple[Array, Array, Array, Array]:
        """Like `_refresh_matrix`, but rescale the latest matrix to the variance of the batch."""
        # Gradients flow through the batch's mean and scale. Otherwise earlier layers would learn
        # changes that the next refresh undoes.
        x, mean, variances = moments.compute_patch_variance(x, window, self.sets)
        mean, variances = combine_rank_moments(mean, variances, batch_fraction)
        matrix, latest_variance = (cast_precision(a, x.dtype) for a in self.latest.value)
        scale = np.sqrt(latest_variance / self._average_variances(variances))
        weights = scale * roots.multiply_matrices(matrix, weights)
        return x, weights, mean, autodiff.stop_gradient(scale) * matrix

    def _subtract_offset(
        self, x: Array, window: Window, training: bool, batch_fraction: float
    ) -> tuple[Array, Array | float]:
        """Return `x` minus a constant near its mean, and that constant as a patch (sets, 1, d).

        This avoids the cancellation of a large offset in the products. With zero padding it would
        change the result, and it is unnecessary, because an offset then counts as variance.
        """
        if not window.circular and window.reads_padding:
            return x, 0.0
        pixel_shape = self.sets, x.shape[-1] // (self.sets * self.block), self.block
        if training:
            block_means = x.mean(axis=0).reshape(-1, *pixel_shape).mean(axis=(0, 2))
            offset = average_over_ranks(
                autodiff.stop_gradient(block_means[:, None]), batch_fraction
            )
        else:
            offset = self.mean.value[0][..., : self.block].astype(x.dtype)
        pixel = np.broadcast_to(offset, pixel_shape).reshape(-1)
        return x - np.tile(pixel, (x.shape[2], 1)), np.tile(offset, (1, 1, window.tap_count))

    def _average_variances(self, variances: Array) -> Array:
        return variances.mean(axis=2, keepdims=True) + max(self.eps, _MIN_VARIANCE)

    def _subsample_axis(self, axis: Axis) -> Axis:
        """Keep every `sampling`-th position, but at least three, so not only the corners remain."""
        step = max(1, min(self.sampling, (axis.output_size - 1) // 2))
        return axis._replace(stride=step * axis.stride)

    def _as_weights(self, kernel: Array) -> Array:
        """Reshape `kernel` to (sets, d, columns), with the columns that each set whitens."""
        height, width, _, out_channels = kernel.shape
        tap_count = height * width
        sets_per_group = self.sets // self.groups
        split = kernel.reshape(
            tap_count, sets_per_group, -1, self.block, self.groups, out_channels // self.groups
        )
        return split.transpose(4, 1, 0, 3, 2, 5).reshape(self.sets, tap_count * self.block, -1)

    def _as_kernel_and_bias(
        self, weights: Array, mean: Array, shape: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """Invert `_as_weights`, and also return the bias that subtracts `mean` from the patches."""
        tap_count = shape[0] * shape[1]
        group_outputs = shape[3] // self.groups
        split = weights.reshape(
            self.groups, self.sets // self.groups, tap_count, self.block, -1, group_outputs
        )
        shifts = roots.multiply_matrices(mean, weights).reshape(self.groups, -1, group_outputs)
        return split.transpose(2, 1, 4, 3, 0, 5).reshape(shape), -shifts.sum(axis=1).ravel()
