"""The pool's worker threads, which have lower latency than ``concurrent.futures``.

They start on first use, also in a forked child.
"""

import os
import queue
import threading
from collections.abc import Callable
from contextvars import copy_context

import numpy as np

from orthoharm.backend.jit.decorators import jit_kernel
from orthoharm.backend.parallel.fork_join import (
    mailboxes,
    poll_mailbox,
    wait_for_gil_release,
    yield_core,
)

_MAX_POLLS = 2500  # before a thread blocks; about one millisecond
_workers: dict[int, "_Worker"] = {}


def _reset_workers() -> None:
    _workers.clear()
    mailboxes[:, 0] = 0


if hasattr(os, "register_at_fork"):  # a child inherits none of the threads
    os.register_at_fork(after_in_child=_reset_workers)


@jit_kernel
def _poll_flag(flag: np.ndarray, max_polls: int) -> None:
    """Spin until `flag` is set, since blocking and waking take as long as a small task."""
    for _ in range(max_polls):
        yield_core()
        if flag[0]:
            break
    wait_for_gil_release()


class PythonJob:
    """The call ``function(thread)``, submitted to worker `thread` with the caller's context."""

    def __init__(self, function: Callable[[int], None], thread: int) -> None:
        self.error: BaseException | None = None
        self._function: Callable[[int], None] | None = function
        self._context = copy_context()
        self._claim_lock = threading.Lock()  # acquired by `run` or `cancel_or_join`, never released
        self._done_flag = np.zeros(1, np.uint8)
        self._pending_lock = threading.Lock()  # held until `function` has returned
        self._pending_lock.acquire()
        _get_worker(thread).submit_job(self)

    def run(self, thread: int) -> None:
        """Call the function and store any exception in `error`, unless the job is cancelled."""
        if self._claim_lock.acquire(blocking=False) and self._function:
            try:
                self._context.run(self._function, thread)
            except BaseException as error:
                self.error = error
            self._function = None
            self._done_flag[0] = 1
            self._pending_lock.release()

    def cancel_or_join(self) -> None:
        """Cancel the job if it has not started, and otherwise wait until it is done."""
        if self._claim_lock.acquire(blocking=False):
            self._function = None
            return
        if self._pending_lock.locked():
            _poll_flag(self._done_flag, _MAX_POLLS)
        self._pending_lock.acquire()


class _Worker:
    """A thread's queue of Python jobs. After each job it polls its mailbox, and then blocks."""

    def __init__(self, thread: int) -> None:
        self.is_awake = False
        self._thread = thread
        self._jobs = queue.SimpleQueue[PythonJob | None]()
        self._has_job_flag = np.zeros(1, np.uint8)
        self._poll_mailbox(0)  # compiles now, so that no daemon thread is compiling at exit

    def _poll_mailbox(self, max_polls: int) -> None:
        poll_mailbox(mailboxes[self._thread], self._thread, self._has_job_flag, max_polls)

    def submit_job(self, job: PythonJob | None) -> None:
        """Queue `job`. None only wakes the thread."""
        self.is_awake = True
        self._jobs.put(job)
        self._has_job_flag[0] = job is not None

    def serve_forever(self) -> None:
        while True:
            if job := self._jobs.get():
                job.run(self._thread)
            self._has_job_flag[0] = 0
            self.is_awake = True
            job = None  # releases the job's context and exception
            if self._jobs.empty():
                self._poll_mailbox(_MAX_POLLS)
            self.is_awake = False


def _get_worker(thread: int) -> _Worker:
    """Return the worker with index `thread`, and start it if necessary."""
    if thread not in _workers:
        worker = _Worker(thread)
        if _workers.setdefault(thread, worker) is worker:  # another caller may have been first
            name = f"orthoharm-{thread}"
            threading.Thread(target=worker.serve_forever, name=name, daemon=True).start()
    return _workers[thread]


def wake_workers(thread_count: int) -> None:
    """Make the workers from 1 to ``thread_count - 1`` poll their mailboxes. 0 is the caller."""
    for thread in range(1, thread_count):
        worker = _workers.get(thread) or _get_worker(thread)
        if not worker.is_awake:
            worker.submit_job(None)
