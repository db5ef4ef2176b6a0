"""Collective operations and error handling for the MPI ranks that train one model."""

import atexit
import itertools
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from orthoharm import autodiff, backend
from orthoharm.backend import Array
from orthoharm.backend.mpi import all_reduce, distribute_batches
from orthoharm.backend.parallel.pool import count_usable_cores, get_cpu_affinity
from orthoharm.backend.validation import import_extra
from orthoharm.models._resumption.fingerprints import is_close

T = TypeVar("T")

_ABORT_DELAY_SECONDS = 0.5  # mpiexec drops output that it has not forwarded before the abort


class Communicator:
    """Wraps the mpi4py communicator `comm`, or stands for a single process if it is None.

    Attributes
    ----------
    rank, size
        The index of this process, and the number of processes.
    comm
        The mpi4py communicator, or None if there is only one process.
    is_error_collective
        Set before an error that every rank raises, which therefore need not abort the job.
    """

    def __init__(self, comm: Any) -> None:
        if comm is not None and not (hasattr(comm, "Allreduce") and comm):
            raise TypeError(
                f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD; got {comm!r}"
            )
        self.rank = 0 if comm is None else int(comm.rank)
        self.size = 1 if comm is None else int(comm.size)
        self.comm = comm if self.size > 1 else None
        self.is_error_collective = False

    def get_local_range(self, item_count: int) -> tuple[int, int]:
        """Return ``(start, stop)`` of this rank's contiguous part of `item_count` items."""
        return item_count * self.rank // self.size, item_count * (self.rank + 1) // self.size

    def all_gather(self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        return list(self.comm.allgather(value)) if self.comm else [value]

    def broadcast_value(self, value: T) -> T:
        """Return the `value` of rank 0."""
        return self.comm.bcast(value) if self.comm else value

    def sum_gradient_and_scalars(
        self, gradient: Array, scalars: list[Any]
    ) -> tuple[Array, list[Any]]:
        """Sum the vector `gradient` and each of `scalars` over the ranks, in one all-reduce."""
        if not self.comm:
            return gradient, scalars
        scalar_vector = np.array(list(map(float, scalars)), gradient.dtype, like=gradient)
        with distribute_batches(self.comm):
            total = all_reduce(autodiff.ravel([gradient, scalar_vector])[0])
        return total[: len(gradient)], backend.to_host(total[len(gradient) :]).tolist()

    def choose_thread_count(self) -> int:
        """Divide this rank's usable cores by the number of ranks that may run on them."""
        if not self.comm:
            return backend.thread_count()
        node = import_extra("mpi4py.MPI", "mpi").Get_processor_name()
        cores = get_cpu_affinity()
        colocated_rank_count = sum(
            other_node == node and bool(cores & other_cores)
            for other_node, other_cores in self.all_gather((node, cores))
        )
        return max(1, count_usable_cores() // colocated_rank_count)

    def check_equal(self, settings: dict[str, Any]) -> None:
        """Raise ValueError on all ranks unless their `settings` are equal up to rounding error."""
        first, *others = self.all_gather(settings)
        for (rank, other), name in itertools.product(enumerate(others, 1), settings):
            if not is_close(first[name], other[name]):
                self.is_error_collective = True
                raise ValueError(
                    f"ranks 0 and {rank} differ in their {name.replace('_', ' ')}; each must call "
                    "fit with all the data and the same settings"
                )

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on every rank if the body raises on any. The body must not communicate."""
        try:
            yield
        except Exception as error:
            self.all_gather(f"{type(error).__name__}: {error}")
            self.is_error_collective = True
            raise
        for rank, message in enumerate(self.all_gather("")):
            if message:
                self.is_error_collective = True
                raise RuntimeError(f"rank {rank} failed with {message}")

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """Abort the job if the body raises on this rank alone, since the others would deadlock."""
        try:
            yield
        except BaseException:
            if self.comm and not self.is_error_collective:
                print(f"rank {self.rank} failed:\n{traceback.format_exc()}", file=sys.stderr)
                sys.stderr.flush()
                time.sleep(_ABORT_DELAY_SECONDS)
                self.comm.Abort(1)
            raise


def finalize_mpi_at_exit() -> None:
    """Preserve the exit status of a process that stops in an orderly way, if it uses MPI.

    ``python -m mpi4py`` calls ``MPI_Abort`` on any non-zero status, unless MPI is finalized.
    Slurm then kills the other ranks, which may still be saving, and reports status 137.
    """

    def finalize_mpi() -> None:
        has_failed = hasattr(sys, "last_value")  # the script continued, and ended in an exception
        if mpi.Is_initialized() and not mpi.Is_finalized() and not has_failed:
            mpi.Finalize()

    mpi: Any = sys.modules.get("mpi4py.MPI")
    if mpi is not None:
        atexit.register(finalize_mpi)
