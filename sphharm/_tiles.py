"""Distribution of a batch over threads, for kernels with one signal in each vector lane."""

from collections.abc import Callable
from typing import Any

from orthoharm.backend import Array, simd
from orthoharm.backend.memory import allocate_aligned
from orthoharm.backend.parallel.pool import count_threads_for, run_parts

_MIN_PART_SAMPLES = 2**13  # a smaller part costs less than handing it to a thread


def run_tiles(kernel: Callable[..., None], samples: Array, workspace_rows: int, *args: Any) -> None:
    """Call ``kernel(part, thread, part_size, workspace, *args)`` for each part of `samples`.

    A part is `part_size` consecutive rows, which fill whole vectors except in the last part.
    ``workspace[thread]`` is a lane array of `workspace_rows` rows.
    """
    signal_count, sample_count = samples.shape
    lanes = simd.count_lanes(samples.dtype)
    part_size = lanes * -(-_MIN_PART_SAMPLES // (lanes * sample_count))
    thread_count = count_threads_for(-(-signal_count // part_size))
    if thread_count < 2:
        part_size = signal_count
    workspace = allocate_aligned((thread_count, workspace_rows, lanes), samples.dtype)
    run_parts(kernel, -(-signal_count // part_size), part_size, workspace, *args)
