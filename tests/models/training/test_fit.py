import copy

import numpy as np
import pytest

from orthoharm import autodiff, layers, models
from orthoharm.tests.support import assert_close


@pytest.fixture
def data(rng):
    x = rng.standard_normal((90, 3))
    return x, (x[:, 0] > x[:, 1]).astype(np.uint8)


def build_classifier():
    return layers.Sequential(
        layers.BatchNorm(3, dtype=float),
        layers.Dense(3, 16, dtype=float, rng=0),
        layers.relu,
        layers.Dropout(0.1),
        layers.Dense(16, 2, dtype=float, rng=0),
    )


def test_fit_learns_in_place_and_reports(data, capsys):
    net = build_classifier()
    x, y = data
    last_layer = net.steps[-1]
    history = models.fit(
        net,
        x[:60],
        y[:60],
        epochs=40,
        batch_size=16,
        validation=(x[60:], y[60:]),
        optimizer=autodiff.Adam(0.02),
        rng=0,
    )
    assert list(history) == ["loss", "accuracy", "validation_loss", "validation_accuracy"]
    assert history["validation_accuracy"][-1] == layers.accuracy(net(x[60:]), y[60:]) > 0.85
    assert net.steps[-1] is last_layer
    captured = capsys.readouterr()
    assert (captured.out, captured.err.count("\n"), "\r" in captured.err) == ("", 40, False)


def test_a_seed_fixes_the_result_on_every_device_whatever_the_validation(data, device):
    nets = [
        build_classifier(),
        device(build_classifier()),
        device(build_classifier()),
        build_classifier(),
    ]
    runs = [(data, 0, None), (data, 0, data), (device(data), 0, device(data)), (data, 1, None)]
    for net, (training_data, seed, validation) in zip(nets, runs, strict=True):
        models.fit(
            net,
            *training_data,
            epochs=2,
            batch_size=32,
            validation=validation,
            progress=False,
            rng=seed,
        )
    device.assert_close(nets[1:3], [nets[0], copy.deepcopy(nets[0])], 1e-9)
    assert_close(models.predict(nets[1], data[0], batch_size=7), nets[0](data[0]), 1e-9)
    assert not np.allclose(nets[0](data[0]), nets[3](data[0]))


def test_until_ends_a_run_where_fewer_epochs_would(data, device):
    nets = [device(build_classifier()), build_classifier()]
    epoch_counts = []

    def stop_after_three_epochs(history):
        epoch_counts.append(len(history["validation_loss"]))
        return epoch_counts[-1] == 3

    options = {"batch_size": 32, "validation": data, "progress": False, "rng": 0}
    actual = models.fit(
        nets[0],
        *data,
        epochs=9,
        until=stop_after_three_epochs,
        optimizer=autodiff.Adam(),
        **options,
    )
    expected = models.fit(nets[1], *data, epochs=3, optimizer=autodiff.Adam(), **options)
    assert epoch_counts == [1, 2, 3]
    assert_close(actual, expected, 1e-9)
    device.assert_close(nets[0], nets[1], 1e-9)


def test_a_custom_loop_converges_to_least_squares(rng):
    x, y = rng.standard_normal((2, 30, 3))
    net = layers.Dense(3, 3, bias=False, dtype=float, rng=0)
    optimizer = autodiff.SGD(0.5, momentum=0.5)
    for _ in range(200):
        for batch in models.batches(30, 30, rng=rng):
            models.train_step(net, optimizer, x[batch], y[batch], loss=layers.mean_squared_error)
    assert_close(net.weight, np.linalg.lstsq(x, y)[0], 1e-9)
    assert list(models.evaluate(net, x, y, loss=layers.mean_squared_error)) == ["loss"]


def test_integer_targets_need_not_be_classes(data):
    def compute_poisson_loss(outputs, counts):
        return np.mean(np.exp(outputs[:, 0]) - counts * outputs[:, 0])

    for output_count in (1, 2):
        net = layers.Dense(3, output_count, rng=0)
        counts = 7 * data[1]
        history = models.fit(
            net, data[0], counts, epochs=3, loss=compute_poisson_loss, progress=False, rng=0
        )
        assert history["loss"][-1] < history["loss"][0]
        assert ("accuracy" in history) == (output_count > 1)


def test_moments_that_overflow_are_reported(data):
    x = 1e11 * data[0].astype(np.float32)
    with pytest.raises(models.NonFiniteError, match=r"step is not finite.*smaller inputs"):
        models.fit(layers.Dense(3, 3, rng=0), x, loss=layers.mean_squared_error, progress=False)


def test_a_step_refuses_to_untie_weights(data):
    first = layers.Dense(3, 3)
    second = layers.Dense(3, 3)
    second.weight = first.weight
    with pytest.raises(ValueError, match="one array twice"):
        models.train_step(layers.Sequential(first, second), autodiff.SGD(), *data)


def test_batches_cover_the_examples_evenly():
    actual = models.batches(101, 50, rng=0)
    assert [len(batch) for batch in actual] == [34, 34, 33]
    assert sorted(np.concatenate(actual)) == list(range(101))
    assert models.batches(0, 5) == []


def test_non_finite_data_stops_training_and_keeps_the_earlier_steps(data):
    x, y = data
    net = build_classifier()
    reference = build_classifier()
    batch_sizes = []

    def record_loss_call(outputs, targets):
        batch_sizes.append(len(targets))
        return layers.cross_entropy(outputs, targets)

    x[41, 1] = np.nan
    optimizer = autodiff.Adam()
    with pytest.raises(
        models.NonFiniteError, match=r"loss is nan in epoch 1, step \d+ of 18: example 41"
    ) as error_info:
        models.fit(
            net, x, y, epochs=3, batch_size=5, optimizer=optimizer, loss=record_loss_call, rng=0
        )
    assert f"step {optimizer.steps + 1} of" in str(error_info.value)
    assert batch_sizes.count(5) == optimizer.steps + 1 == net.steps[0].moments.value[1] + 1 > 1
    assert np.isfinite(net(x[:5])).all()
    assert not np.allclose(net.steps[1].weight, reference.steps[1].weight)


def test_divergence_rolls_back_to_parameters_with_a_finite_loss(data):
    net = layers.Dense(3, 3, rng=0)
    x = data[0].astype(np.float32)
    with pytest.raises(models.NonFiniteError, match="learning rate") as error_info:
        models.fit(
            net,
            x,
            x,
            epochs=99,
            optimizer=autodiff.SGD(1e3),
            loss=layers.mean_squared_error,
            progress=False,
        )
    assert layers.mean_squared_error(net(x), x) == pytest.approx(
        error_info.value.history["loss"][-1], rel=1e-4
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"targets": np.r_[y[1:], 2]}, r"0\.\.1.*got 2"),
        (lambda x, y: {"validation": (x, np.append(y[1:], [-1]))}, "got -1"),
        (lambda x, y: {"validation": 0.1}, "pair"),
        (lambda x, y: {"targets": y[1:]}, "got 90 and 89"),
        (lambda x, y: {"inputs": x[:0], "targets": y[:0]}, "got 0 and 0"),
        (lambda x, y: {"inputs": x[:, :2]}, "needs shape"),
        (lambda x, y: {"optimizer": autodiff.Adam}, "such as autodiff.Adam"),
        (lambda x, y: {"batch_size": 0}, "batch_size"),
        (lambda x, y: {"until": 0.9}, "until must be a function"),
        (lambda x, y: {"checkpoint_interval": np.nan}, "checkpoint_interval"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(change, message, data):
    net = build_classifier()
    with pytest.raises((ValueError, TypeError), match=message):
        models.fit(net, **{"inputs": data[0], "targets": data[1], "batch_size": 5} | change(*data))
    assert_close(net, build_classifier(), 0)


def test_until_cannot_change_the_history(data):
    def mutate_history(history):
        history["loss"].sort()
        history["accuracy"].clear()
        history["best"] = 1.0

    options = {"epochs": 3, "progress": False, "rng": 0}
    nets = [layers.Dense(3, 2, rng=0) for _ in range(2)]
    assert models.fit(nets[0], *data, until=mutate_history, **options) == models.fit(
        nets[1], *data, **options
    )


@pytest.mark.parametrize("batch_size", [1, 4])
def test_no_call_of_the_model_exceeds_batch_size(batch_size, data):
    sizes = set()

    def record_size(x):
        sizes.add(len(x))
        return x

    def build_model(rng):
        return layers.Sequential(record_size, layers.Dense(3, 2, rng=rng))

    x = data[0][:24]
    labels = data[1][:24]
    options = {"batch_size": batch_size, "progress": False}
    models.fit(build_model(0), x, labels, validation=data, **options)
    models.cross_validate(build_model, x, labels, settings=[{}, {}], folds=2, **options)
    assert max(sizes) == batch_size
