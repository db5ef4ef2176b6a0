"""Averages of batch statistics, over training steps and over MPI ranks."""

import numpy as np

from orthoharm import autodiff
from orthoharm.backend import Array
from orthoharm.backend.arrays import is_on_host
from orthoharm.backend.cuda.replay import upload_host_values
from orthoharm.backend.mpi import is_distributed
from orthoharm.backend.validation import check_range


class RunningMean(autodiff.State):
    """The running average of a statistic. Its value is ``(mean, batch_count)``.

    The first ``1 / momentum`` batches have equal weights, so `initial` does not bias the result.
    After that, the average is exponential.

    Parameters
    ----------
    initial : array
        The mean before the first update.
    momentum : float
        The weight of each new batch, in [0, 1). With 0, all batches have equal weights.
    """

    def __init__(self, initial: np.ndarray, momentum: float) -> None:
        super().__init__((initial, 0))
        self.momentum = check_range(momentum, "momentum", 0, 1)

    def update(self, statistic: Array) -> None:
        """Add one batch to the average.

        Parameters
        ----------
        statistic : array
            The batch's statistic, with the shape of the mean. No gradient flows through it.
        """
        mean = self.value[0]
        statistic = autodiff.stop_gradient(statistic)
        if is_on_host(mean):
            old_weight, new_weight = self._count_batch()
        else:
            dtype = np.result_type(mean.real.dtype, np.float32)
            weights = upload_host_values(lambda: np.array(self._count_batch(), dtype), like=mean)
            old_weight, new_weight = weights
        self.value = old_weight * mean + new_weight * statistic, self.value[1]

    def _count_batch(self) -> tuple[float, float]:
        """Increment the batch count, and return the weights of the old mean and the new batch."""
        mean, batch_count = self.value
        self.value = mean, batch_count + 1
        weight = max(self.momentum, 1 / (batch_count + 1))
        return 1 - weight, weight


def average_over_ranks(mean: Array, batch_fraction: float) -> Array:
    """Return the global batch's mean, given the `mean` of this rank's `batch_fraction` of it."""
    return autodiff.sum_over_ranks(batch_fraction * mean) if is_distributed() else mean


def combine_rank_moments(
    mean: Array, variance: Array, batch_fraction: float
) -> tuple[Array, Array]:
    """Return the global batch's mean and variance, given those of this rank's examples."""
    if not is_distributed():
        return mean, variance
    global_mean = average_over_ranks(mean, batch_fraction)
    return global_mean, average_over_ranks(variance + (mean - global_mean) ** 2, batch_fraction)
