"""Recording and replaying device work."""

import itertools

import numpy as np
import pytest

from orthoharm.backend.cuda import cublas, replay
from orthoharm.tests.cuda_graph import CaptureError


def test_a_replay_reads_new_host_values_and_stops_at_a_changed_branch(device, make_recorder):
    matrix, out = device([np.eye(2)[::-1].copy(), np.array([[1.0, 0.0]])])
    counter = itertools.count(1)
    flags = [True]

    def step():
        factor = replay.upload_host_values(lambda: np.array([float(next(counter))]), like=out)
        if replay.branch_on_host(lambda: flags[0]):
            out[...] = cublas.matmul(factor * out, matrix)

    with (warm_up := replay.HostInputs()).record_callbacks():
        step()
    inputs = replay.HostInputs(np.empty(warm_up.byte_count, np.uint8, like=out))
    recorder = make_recorder(out)
    with inputs.record_callbacks():
        launch = recorder.record_graph(step)
    for _ in range(2):
        assert inputs.upload_values()
        launch()
    device.assert_close(out, np.array([[0.0, 1 * 3 * 4]]))
    flags[0] = False
    assert not inputs.upload_values()


@pytest.mark.parametrize(
    "function",
    [lambda x: float(x.sum()), lambda x: np.asarray(np.ones(2), like=x), lambda x: x @ x],
    ids=["download", "upload", "cupy_blas"],
)
def test_work_that_a_graph_cannot_repeat_is_refused(function, device, make_recorder):
    x = device(np.ones((2, 2)))
    function(x)
    with pytest.raises(CaptureError):
        make_recorder(x).record_graph(lambda: function(x))
    device.assert_close(2 * x, np.full((2, 2), 2.0))
