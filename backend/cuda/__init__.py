"""CUDA kernels, cuBLAS and CUDA graphs. Nothing here imports CuPy before a GPU is used."""

from orthoharm.backend.cuda.launcher import (
    BLOCK_SIZE,
    is_cupy,
    launch,
    share,
    thread,
    to_device,
)

__all__ = ["BLOCK_SIZE", "is_cupy", "launch", "share", "thread", "to_device"]
