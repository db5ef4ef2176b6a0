"""The thread pool, with 1, 2 and 5 threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from orthoharm.backend.jit.decorators import jit_kernel
from orthoharm.backend.parallel import pool
from orthoharm.backend.parallel.pool import run_parts, run_rows, run_tasks


@pytest.fixture(params=[1, 2, 5], autouse=True)
def thread_count(request, monkeypatch):
    monkeypatch.setattr(pool, "_get_max_threads", lambda: request.param)
    return request.param


def test_every_task_runs_once_and_errors_reach_the_caller():
    done = []
    run_tasks(done.append, 100)
    assert sorted(done) == list(range(100))
    with pytest.raises(ZeroDivisionError):
        run_tasks(lambda i: 1 / (i - 57), 100)


def test_tasks_run_in_the_callers_error_state():
    seen = []
    with np.errstate(over="ignore"):
        run_tasks(lambda _: (time.sleep(0.01), seen.append(np.geterr()["over"])), 8)
    assert seen == ["ignore"] * 8


def test_no_task_starts_after_an_error():
    started = []
    with pytest.raises(ZeroDivisionError):
        run_tasks(lambda i: (started.append(i), 1 / i, time.sleep(0.01)), 1000)
    assert len(started) < 500


@jit_kernel
def _add_to_rows(start, stop, increment, out):
    for row in range(start, stop):
        out[row] += increment


@jit_kernel
def _record_thread(part, thread, iteration_count, out):
    for _ in range(iteration_count):
        out[part, 0] = np.sqrt(out[part, 0] + 2)
    out[part, 1] = thread


@jit_kernel
def _raise_at_row(start, stop, row):
    if start <= row < stop:
        raise ValueError("bad row", row)


def _add_repeatedly(row_count, dtype=np.int64):
    out = np.zeros(row_count, dtype)
    for _ in range(2000):
        run_rows(_add_to_rows, row_count, 10**6, 1, out)
    return out


@pytest.mark.parametrize("row_count", [0, 1, 2, 7, 1000])
def test_a_compiled_kernel_gets_every_row_once(row_count):
    for dtype in (np.int64, np.float32, np.int64):  # each has its own machine code
        np.testing.assert_array_equal(_add_repeatedly(row_count, dtype), np.full(row_count, 2000))


def test_several_callers_share_the_workers():
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(_add_repeatedly, [50] * 4))
    np.testing.assert_array_equal(results, np.full((4, 50), 2000))


def test_all_threads_run_parts_after_they_have_blocked(thread_count):
    for _ in range(2):
        time.sleep(0.05)
        seen = set()
        deadline = time.monotonic() + 60
        while len(seen) < thread_count and time.monotonic() < deadline:
            run_parts(_record_thread, 40, 10**5, out := np.zeros((40, 2)))
            np.testing.assert_allclose(out[:, 0], 2)
            seen.update(out[:, 1])
        assert seen == set(range(thread_count))


@pytest.mark.parametrize("row", [0, 99])
def test_an_error_in_a_compiled_kernel_reaches_the_caller(row):
    with pytest.raises(ValueError, match=f"'bad row', {row}"):
        run_rows(_raise_at_row, 100, 10**6, row)
