"""Recording a function of CuPy arrays as a CUDA graph."""

import sys
from collections.abc import Callable
from contextlib import suppress

from orthoharm.backend import Array
from orthoharm.backend.tables import _device_tables


class CaptureError(RuntimeError):
    """A function cannot be recorded as a CUDA graph."""


class GraphRecorder:
    """Records CUDA graphs on the device of `like`. They share memory, so they never run at once."""

    def __init__(self, like: Array) -> None:
        self._cuda = sys.modules["cupy"].cuda
        self._device = like.device
        # A private pool keeps other code from reusing memory that each replay writes.
        self._pool = self._cuda.MemoryPool()
        with self._device:
            self._stream = self._cuda.Stream(non_blocking=True)
        self._tables: list[Array] = []

    def record_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the launches of `function` without running them, and return their replay.

        `function` must have run before, so that its kernels are compiled and its tables uploaded.
        It leaves its results in arrays that existed before the call. A replay is asynchronous on
        the current stream, and is valid while this recorder lives.
        """
        with self._device, self._stream, self._cuda.using_allocator(self._pool.malloc):
            self._stream.begin_capture()
            try:
                function()
            except BaseException as error:
                with suppress(RuntimeError):  # the error may have invalidated the capture
                    self._stream.end_capture()
                if isinstance(error, RuntimeError | MemoryError):
                    raise CaptureError(str(error)) from error
                raise
            graph = self._stream.end_capture()
        self._tables += _device_tables.values()  # the table cache may evict them
        return graph.launch
