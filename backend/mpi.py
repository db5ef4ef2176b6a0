"""Sums over the MPI ranks of a distributed batch. The caller imports mpi4py, not this module."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from orthoharm.backend.arrays import as_contiguous, to_host
from orthoharm.backend.memory import empty
from orthoharm.backend.validation import move_to_device_of

_communicator: ContextVar[Any] = ContextVar("communicator", default=None)


@contextmanager
def distribute_batches(comm: Any) -> Iterator[None]:
    """Declare that each rank of the mpi4py communicator `comm` holds a part of the batch.

    Inside the ``with`` block, layers compute batch statistics over all ranks. With None for `comm`,
    they use only this process's batch.
    """
    token = _communicator.set(comm if comm is not None and comm.size > 1 else None)
    try:
        yield
    finally:
        _communicator.reset(token)


def is_distributed() -> bool:
    """Return whether other ranks hold parts of the batch."""
    return _communicator.get() is not None


def all_reduce(x: Any) -> Any:
    """Return the sum of the array or Python number `x` over all ranks.

    It is staged on the host, since an MPI library without CUDA support crashes on device memory.
    """
    local = as_contiguous(to_host(x))
    total = empty(local.shape, local.dtype)
    _communicator.get().Allreduce(local, total)
    return total.item() if type(x) in (int, float) else move_to_device_of(total, x, "the sum")
