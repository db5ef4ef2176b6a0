"""A checkpoint is resumed by the run that wrote it, and by no other."""

import copy
import functools
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthoharm import autodiff, layers, models
from orthoharm.models._checkpoint.api import Checkpoint
from orthoharm.models._resumption import fingerprints
from orthoharm.models._resumption.fingerprints import fingerprint_data, is_close
from orthoharm.tests.models.cases import CASE_NAMES, build_case
from orthoharm.tests.models.checkpoint.test_format import FORMAT_1_DIRECTORY
from orthoharm.tests.models.checkpoint.test_resumption import make_terminating_penalty
from orthoharm.tests.support import assert_close

X = np.random.default_rng(0).standard_normal((200, 4))
LABELS = (X[:, 0] > 0).astype(int)
LABELS[101] = 2  # a rare class, which no evenly spaced sample holds


def build_model(*steps, rng=0):
    return layers.Sequential(*steps, layers.Dense(4, 3, dtype=float, rng=rng))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


@pytest.fixture
def run_fit(path):
    def run_fit(model=None, inputs=X, targets=LABELS, rate=0.01, **options):
        defaults = {"epochs": 2, "checkpoint": path, "progress": False, "rng": 0}
        defaults["optimizer"] = autodiff.Adam(rate)
        return models.fit(model or build_model(), inputs, targets, **defaults | options)

    return run_fit


def replace_element(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def make_decay(weight):
    return lambda model: weight * np.sum(model.steps[-1].weight ** 2)


def make_hinge(limit):
    return lambda model: np.maximum(np.sum(model.steps[-1].weight ** 2) - limit, 0)


def compute_weighted_loss(outputs, labels, weights):
    return np.mean(weights[labels] * (outputs[np.arange(len(labels)), labels] - 1) ** 2)


def make_weighted_loss(weight):
    return functools.partial(compute_weighted_loss, weights=np.array([1, 1, weight]))


def make_noisy_loss(scale):
    rng = np.random.default_rng()
    return lambda x, labels: layers.cross_entropy(x + rng.normal(0, scale, x.shape), labels)


def make_noisy_step(scale):
    rng = np.random.default_rng()
    return lambda x: x + rng.normal(0, scale, x.shape)


def make_annealed_options(weight):
    optimizer = autodiff.Adam()
    decay = make_decay(weight)
    return {"optimizer": optimizer, "penalty": lambda x: min(1, optimizer.steps / 9) * decay(x)}


def make_normalized_model(mean):
    return build_model(layers.Whitening(np.full(4, float(mean)), np.eye(4), np.eye(4)))


def make_until(epoch_count):
    return lambda history: len(history["loss"]) >= epoch_count


# The subject of the expected error, and a function from a variant, 1 or 2, to a run's arguments.
FIXED_ARGUMENTS = [
    ("data", lambda n: {"inputs": replace_element(X, (101, 2), 1 + n * 1e-6)}),
    ("data", lambda n: {"targets": replace_element(LABELS, 101, n)}),
    ("validation", lambda n: {"validation": (X, replace_element(LABELS, 101, n))}),
    ("initial", lambda n: {"model": build_model(rng=n)}),
    ("initial", lambda n: {"model": build_model(rng=n), "rng": None}),
    ("initial", lambda n: {"model": make_normalized_model(n)}),
    ("penalty", lambda n: {"penalty": make_decay(n * 1e-9)}),
    ("penalty", lambda n: {"penalty": make_hinge(50 * n)}),
    ("penalty", make_annealed_options),
    ("loss", lambda n: {"loss": make_weighted_loss(n)}),
    ("loss", lambda n: {"loss": make_noisy_loss(n)}),
    ("model", lambda n: {"model": build_model(lambda x: np.maximum(x, x * n / 100))}),
    ("model", lambda n: {"model": build_model(make_noisy_step(n))}),
]
ADJUSTABLE_ARGUMENTS = [
    ("rate", lambda n: {"rate": n / 100}),
    ("rate", lambda n: {"rate": lambda step: 0.01 / n if step == 3 else 0.01}),
    ("rate", lambda n: {"rate": autodiff.StepSchedule(0.01, [n])}),
    ("validation", lambda n: {"validation": (X, LABELS) if n == 2 else None}),
]


@pytest.mark.parametrize(("subject", "make_arguments"), FIXED_ARGUMENTS + ADJUSTABLE_ARGUMENTS)
def test_only_the_same_arguments_get_the_stored_run(subject, make_arguments, run_fit, path):
    history = run_fit(**make_arguments(1))
    content = path.read_bytes()
    assert run_fit(**make_arguments(1)) == history
    arguments = {"model": build_model()} | make_arguments(2)
    parameters = copy.deepcopy(autodiff.tree_leaves(arguments["model"]))
    with pytest.raises(ValueError, match=f"differs in its {subject}"):
        run_fit(**arguments)
    assert path.read_bytes() == content
    assert_close(autodiff.tree_leaves(arguments["model"]), parameters, 0)
    if (subject, make_arguments) in FIXED_ARGUMENTS:
        with pytest.raises(ValueError, match=f"differs in its {subject}"):
            run_fit(**make_arguments(2), epochs=3)
    else:
        extended = run_fit(**make_arguments(2), epochs=3)
        assert extended["loss"][:2] == history["loss"]
        assert run_fit(**make_arguments(2), epochs=3)["loss"] == extended["loss"]


def test_a_run_is_not_returned_for_an_until_that_ends_it_sooner(run_fit):
    history = run_fit(epochs=9, until=make_until(3))
    assert run_fit(epochs=99, until=make_until(3)) == history
    with pytest.raises(ValueError, match="differs in its until"):
        run_fit(epochs=9, until=make_until(2))
    assert len(run_fit(epochs=9, until=make_until(4))["loss"]) == 4


def test_equal_functions_are_the_same_whatever_their_code(run_fit):
    def compute_decay(model):
        return np.linalg.norm(model.steps[-1].weight) ** 2 / 2

    history = run_fit(build_model(lambda x: x + x), penalty=make_decay(0.5))
    arguments = {"penalty": compute_decay, "loss": lambda x, y: layers.cross_entropy(x, y)}
    assert run_fit(build_model(lambda x: 2 * x), rate=lambda _: 0.01, **arguments) == history


class Noise(layers.Layer):
    def __init__(self, gain_rng=0):
        self.gain = np.random.default_rng(gain_rng).random(4)
        self.generator = np.random.default_rng(0)

    def __call__(self, x, *, training=None):
        return self.gain * x + (self.generator.random(x.shape) if training else 0)


def test_identifying_a_run_does_not_change_it(run_fit, device):
    def build_stateful_model():
        steps = layers.BatchNorm(4, dtype=float), layers.Dropout(0.5, rng=0), lambda x: x * x
        return build_model(*steps)

    options = {"penalty": make_decay(0.1), "checkpoint_interval": 0}
    expected = run_fit(build_stateful_model(), epochs=3, checkpoint=None, **options)
    run_fit(device(build_stateful_model()), **options)
    assert_close(run_fit(build_stateful_model(), epochs=3, **options), expected, 1e-9)


def test_identifying_a_run_draws_nothing_from_the_generator_of_a_layer(run_fit):
    expected = run_fit(build_model(Noise()), checkpoint=None)
    assert run_fit(build_model(Noise()), checkpoint_interval=0) == expected


def test_the_trained_model_resumes_its_own_run(run_fit, path):
    expected = run_fit(epochs=4, checkpoint=None)
    model = build_model()
    run_fit(model)
    run_fit(model, epochs=3)
    assert run_fit(models.load(path), epochs=4) == expected == run_fit(epochs=4)


def test_a_custom_layer_without_any_seed_resumes(run_fit):
    history = run_fit(build_model(Noise(None)), rng=None)
    assert run_fit(build_model(Noise(None)), rng=None, epochs=3)["loss"][:2] == history["loss"]
    with pytest.raises(ValueError, match=r"initial parameters \(model/steps/0/gain\)"):
        run_fit(build_model(Noise(None)), rng=None, epochs=3)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_every_model_resumes_without_a_seed(name, path):
    options = {"checkpoint": path, "batch_size": 13}
    assert build_case(name, seed=None).fit(**options) == build_case(name, seed=None).fit(**options)


@pytest.mark.parametrize("make_rng", [lambda: None, np.random.default_rng])
def test_unseeded_parameters_are_not_compared_but_assigned_ones_are(make_rng, run_fit, device):
    history = run_fit(build_model(rng=make_rng()))
    assert run_fit(device(build_model(rng=make_rng()))) == history
    assigned = build_model(rng=make_rng())
    assigned.steps[0].bias = assigned.steps[0].bias + 1
    for model in (assigned, build_model(rng=0), build_model(rng=np.random.default_rng(0))):
        with pytest.raises(ValueError, match="initial parameters"):
            run_fit(model)


def test_a_run_without_a_signature_is_compared_as_it_was_written_and_gains_one(path):
    shutil.copy(FORMAT_1_DIRECTORY / "run.h5", path)
    case = build_case("dense")
    options = {"epochs": 2, "checkpoint": path, "penalty": make_terminating_penalty(0)}
    with pytest.raises(ValueError, match=r"penalty \(penalty, not None"):
        case.fit(**options | {"penalty": None})
    with pytest.raises(ValueError, match="differs in its data"):
        case._replace(inputs=-case.inputs).fit(**options)
    assert case.fit(**options) == build_case("dense", seed=1).fit(**options)
    with pytest.raises(ValueError, match="differs in its rate"):
        case.fit(**options, optimizer=autodiff.Adam(0.1))


@given(
    shape=st.sampled_from([(1,), (40,), (700, 3), (3, 5, 40)]),
    dtype=st.sampled_from(["f4", "f8", "c8", "i1"]),
    fill_value=st.sampled_from([1.0, np.nan, np.inf, 1e20]),
    seed=st.integers(0, 999),
)
def test_a_fingerprint_shows_one_element_but_not_rounding(shape, dtype, fill_value, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-9, 9, shape).astype(dtype)
    rounded = x
    changed = x.copy()
    if x.dtype.kind != "i":
        x.flat[1::7] = fill_value
        rounded = x.copy()
        is_small = abs(x) < 10
        rounded[is_small] *= 1 + np.finfo(dtype).eps * rng.integers(-4, 5, is_small.sum())
        changed = x.copy()
    changed.flat[7 * rng.integers(-(-x.size // 7))] += 1
    expected = fingerprint_data(x)
    other_layout = np.asfortranarray(rounded).astype(x.dtype.newbyteorder())
    assert is_close(fingerprint_data(other_layout), expected)
    assert not is_close(fingerprint_data(changed), expected)


def test_keys_belong_to_the_data():
    assert not is_close(fingerprint_data({"a": X, "b": -X}), fingerprint_data({"b": X, "a": -X}))


def test_only_large_arrays_on_disk_are_sampled(tmp_path, monkeypatch):
    xarray = pytest.importorskip("xarray")
    monkeypatch.setattr(fingerprints, "_DATA_BLOCK_COUNT", 2)
    on_disk = np.memmap(tmp_path / "x", float, "w+", shape=X.shape)
    on_disk[:] = X
    expected = fingerprint_data(X)
    assert fingerprint_data(on_disk) == expected
    monkeypatch.setattr(fingerprints, "_MAX_DISK_BYTES", X.nbytes // 10)
    assert fingerprint_data(X) == fingerprint_data(xarray.DataArray(X)) == expected
    sampled = fingerprint_data(on_disk)
    on_disk[110] += 1  # the first ten rows of each half are read
    assert fingerprint_data(on_disk) == sampled
    on_disk[109] += 1
    assert not is_close(fingerprint_data(on_disk), sampled)


@pytest.mark.parametrize("schedule", [autodiff.CosineSchedule(0.01, 4), lambda n: (4 - n) / 400])
def test_an_exhausted_schedule_is_an_error(schedule, run_fit):
    optimizer = autodiff.Adam(schedule)
    history = run_fit(optimizer=optimizer)
    assert run_fit(rate=schedule) == history
    for arguments in (
        {"optimizer": optimizer, "checkpoint": None},
        {"rate": schedule, "epochs": 4},
    ):
        with pytest.raises(ValueError, match=r"schedule is exhausted.*steps 4 to 7"):
            run_fit(**arguments)


def test_a_run_resumes_in_steps_that_its_schedule_leaves_at_zero(run_fit):
    schedule = autodiff.CosineSchedule(0.01, 3)
    with pytest.raises(SystemExit):
        run_fit(rate=schedule, penalty=make_terminating_penalty(2))
    assert len(run_fit(rate=schedule, penalty=make_terminating_penalty(0))["loss"]) == 2


def test_a_second_job_is_refused_and_deletes_nothing(run_fit, path):
    pytest.importorskip("fcntl")
    partial = path.with_name(".run.h5.0123abcd.partial")

    def start_second_job(history):
        partial.touch()
        with pytest.raises(RuntimeError, match=r"run\.h5 is in use"):
            run_fit()
        partial.unlink()

    assert run_fit(until=start_second_job) == run_fit(checkpoint=None)
    assert list(path.parent.iterdir()) == [path]


def test_without_locks_a_job_does_not_overwrite_another(run_fit, path):
    pytest.importorskip("fcntl")

    def start_second_job(history):
        run_fit(epochs=5)
        return True

    with mock.patch("fcntl.flock", side_effect=OSError(38, "Function not implemented")):
        with pytest.raises(RuntimeError, match=r"run\.h5 was replaced"):
            run_fit(until=start_second_job)
        assert Checkpoint.from_file(path).contents["position"]["step"] == 10
    assert list(path.parent.iterdir()) == [path]
