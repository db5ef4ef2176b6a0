"""The host state of a training step, declared so that a CUDA graph can record the step.

A graph repeats kernel launches with their recorded arguments, and runs no Python. Code that depends
on host state which changes between calls therefore declares it, through `upload_host_values` and
`branch_on_host`. Their callbacks run again, in the recorded order, before each replay.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from orthoharm.backend.array_type import Array
from orthoharm.backend.arrays import is_on_host

_SLOT_ALIGNMENT_BYTES = 16


class HostInputs:
    """The callbacks of one recorded call, and the buffer from which its kernels read their values.

    Without `device_buffer`, it only measures the `byte_count` that such a buffer needs.
    """

    def __init__(self, device_buffer: Array | None = None) -> None:
        self.device_buffer = device_buffer
        self.byte_count = 0
        self._host_buffer = np.zeros(0 if device_buffer is None else device_buffer.size, np.uint8)
        self._callbacks: list[tuple[Callable[[], Any], np.ndarray | bool]] = []

    def add_values(self, compute_values: Callable[[], np.ndarray], like: Array) -> Array:
        """Call `compute_values`, and return the device array that will hold its results."""
        values = compute_values()
        span = slice(self.byte_count, self.byte_count + values.nbytes)
        self.byte_count = span.stop + -span.stop % _SLOT_ALIGNMENT_BYTES
        if self.device_buffer is None:
            return np.asarray(values, like=like)
        self._callbacks.append((compute_values, self._host_buffer[span].view(values.dtype)))
        return self.device_buffer[span].view(values.dtype)

    def add_branch(self, predicate: Callable[[], bool]) -> bool:
        """Call `predicate`, and require the same result of each replay."""
        is_taken = predicate()
        self._callbacks.append((predicate, is_taken))
        return is_taken

    def upload_values(self) -> bool:
        """Run the callbacks and upload their values. Stop and return False at a changed branch."""
        for callback, target in self._callbacks:
            if isinstance(target, np.ndarray):
                target[:] = callback()
            elif callback() != target:
                return False
        if self.device_buffer is not None:
            # The upload is asynchronous, so its source must not change afterwards.
            self.device_buffer[...] = np.asarray(self._host_buffer.copy(), like=self.device_buffer)
        return True

    @contextmanager
    def record_callbacks(self) -> Iterator[None]:
        """A context in which `upload_host_values` and `branch_on_host` add to these inputs."""
        token = _host_inputs.set(self)
        try:
            yield
        finally:
            _host_inputs.reset(token)


_host_inputs: ContextVar[HostInputs | None] = ContextVar("host_inputs", default=None)


def is_recording() -> bool:
    """Whether this code is being recorded, and so cannot read the values of a device array."""
    return _host_inputs.get() is not None


def upload_host_values(compute_values: Callable[[], np.ndarray], like: Array) -> Array:
    """The vector ``compute_values()`` on the device of `like`.

    The callback may advance host state, such as a step count. Its result has the same length and
    dtype in every call.
    """
    if is_on_host(like):
        return compute_values()
    inputs = _host_inputs.get()
    if inputs is None:
        return np.asarray(compute_values(), like=like)
    return inputs.add_values(compute_values, like)


def branch_on_host(predicate: Callable[[], bool]) -> bool:
    """``predicate()``, for a condition on host state that selects which kernels run."""
    inputs = _host_inputs.get()
    return predicate() if inputs is None else inputs.add_branch(predicate)
