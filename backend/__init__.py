"""Devices, the thread pool, and custom kernels.

The other packages import their building blocks from the modules of this package. Only the names
exported here are for users.
"""

from orthoharm.backend.array_type import Array
from orthoharm.backend.arrays import Seed, identity, ones, to_host
from orthoharm.backend.cuda import to_device
from orthoharm.backend.files import PathLike
from orthoharm.backend.jit.row_kernel import RowKernel
from orthoharm.backend.memory import empty
from orthoharm.backend.parallel.blas_limits import serial_blas
from orthoharm.backend.parallel.pool import limit_threads, thread_count

__all__ = [
    "Array",
    "PathLike",
    "RowKernel",
    "Seed",
    "empty",
    "identity",
    "limit_threads",
    "ones",
    "serial_blas",
    "thread_count",
    "to_device",
    "to_host",
]
