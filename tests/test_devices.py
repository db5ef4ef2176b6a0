"""Synchronisation and error handling on a GPU, and calls that no other test runs on a device."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from orthoharm import autodiff, backend, layers, models, sphharm
from orthoharm.autodiff._trees import transfer_tree
from orthoharm.layers._whitening import roots
from orthoharm.tests import mock_device
from orthoharm.tests.models.cases import CASE_NAMES, build_case, collect_parameters_and_state
from orthoharm.tests.support import assert_close, draw_normal

S2 = sphharm.SphereTransform(2)
CALLS = {  # a function, and the shapes of its arguments
    "adjoint_analyze": (S2.adjoint_analyze, (2, 9)),
    "adjoint_synthesize": (S2.adjoint_synthesize, S2.shape),
    "correlate_so3": (lambda *x: sphharm.correlate_so3(x, x), (2, 1, 1), (2, 3, 3)),
    "to_real_basis": (lambda x: sphharm.to_real_basis(1j * x), (2, 9)),
    "from_rows": (lambda x: layers.from_rows(x, (1, 2)), (2, 7)),
    "conv1d": (lambda x, k: layers.conv1d(x, k, 2, "same"), (2, 7, 3), (3, 3, 2)),
    "kernel_orthogonality_loss": (layers.kernel_orthogonality_loss, (3, 3, 2, 4)),
    "binary_cross_entropy": (lambda x: layers.binary_cross_entropy(x, np.eye(3)), (3, 3)),
    "clip_by_norm": (lambda *x: autodiff.clip_by_norm(x, 0.1), (3,), (2, 2)),
    "remat": (autodiff.remat(np.sin), (3,)),
}


@pytest.mark.smoke
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_equal_those_on_the_host(name, device, rng):
    function, *shapes = CALLS[name]

    def compute_value_and_vjp(*args):
        out, pullback = autodiff.vjp(function, *args)
        return out, pullback(out)

    args = [draw_normal(rng, *shape) for shape in shapes]
    device.assert_close(compute_value_and_vjp(*device(args)), compute_value_and_vjp(*args))


def test_work_on_the_host_takes_device_arrays(device, rng):
    x, rotation, kernel = (
        draw_normal(rng, 16),
        Rotation.random(rng=rng),
        draw_normal(rng, 3, 3, 1, 2),
    )
    assert sphharm.align(*device([x, sphharm.rotate(x, rotation)])).approx_equal(
        rotation, atol=1e-6
    )
    matrices = [layers.conv_operator(k, (4, 4)).toarray() for k in (device(kernel), kernel)]
    assert_close(*matrices)
    assert_close(models.retrieve(device(kernel[0, :, 0])), models.retrieve(kernel[0, :, 0]))
    layers.assert_equivariant(lambda x: 2 * x, device(x))
    whitening = layers.Whitening.fit(device(x.reshape(8, 2)))
    device.assert_close(whitening.invert(whitening(device(x[:2]))), x[:2])


@pytest.mark.parametrize("name", CASE_NAMES)
def test_every_model_trains_as_on_the_host(name, device):
    case = build_case(name)
    moved = case._replace(model=device(case.model))
    histories = [x.fit(optimizer=autodiff.SGD(0.02, clip_norm=5)) for x in (moved, case)]
    device.assert_close(
        collect_parameters_and_state(moved.model)[0],
        collect_parameters_and_state(case.model)[0],
        1e-8,
    )
    assert_close(
        [collect_parameters_and_state(moved.model), histories[0]],
        [collect_parameters_and_state(case.model), histories[1]],
        1e-8,
    )


def move_to_mock_device(case):
    return case._replace(
        model=transfer_tree(case.model, lambda x: mock_device.StrictArray(np.array(x)))
    )


@pytest.mark.parametrize("name", [name for name in CASE_NAMES if name != "force_field"])
def test_fit_synchronizes_equally_often_for_any_step_count(name):
    counts = []
    for batch_size in (20, 4):
        mock_device.waits.clear()
        move_to_mock_device(build_case(name)).fit(batch_size=batch_size)
        counts.append(len(mock_device.waits))
    assert counts[0] == counts[1] > 0, set(mock_device.waits)


def test_asynchronous_steps_are_rolled_back_to_the_failing_step(device):
    cases = [build_case("dense"), build_case("dense")]
    cases[1], messages = cases[1]._replace(model=device(cases[1].model)), []
    for case in cases:
        case.inputs[5, 0] = np.inf
        with pytest.raises(models.NonFiniteError, match="example 5 ") as stop:
            case.fit(batch_size=3)
        messages.append(str(stop.value))
    assert messages[0] == messages[1]
    assert "step 1 of" not in messages[0]
    device.assert_close(cases[1].model, cases[0].model, 1e-7)


def test_newton_schulz_never_diverges_silently_where_it_cannot_raise(device):
    if device.name != "numpy":
        matrices = device(np.array([np.diag([1.0, -1.0]), np.eye(2)]))
        roots_on_host = backend.to_host(
            roots.apply_root(matrices, 0.0, matrices, 9, allow_sync=False)[0]
        )
        assert np.isnan(roots_on_host).sum(axis=(1, 2)).tolist() == [4, 0]
    with pytest.raises(ValueError, match="diverges"):
        layers.inverse_sqrt(device(np.diag([1.0, -1.0])), 9)


def test_host_and_device_arrays_do_not_mix():
    x = mock_device.StrictArray(np.ones((4, 4, 1)))
    with pytest.raises(TypeError, match=r"the images is on .* but the kernel is on cpu"):
        layers.conv2d(x, np.ones((1, 1, 1, 1)))
    with pytest.raises(TypeError, match="the layer is on cpu but its input is on"):
        layers.Dense(1, 1)(x)
