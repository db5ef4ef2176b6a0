"""Data in a container is batched along its examples, or refused."""

import numpy as np
import pytest

from orthoharm import layers, models
from orthoharm.tests.support import assert_close


class Difference(layers.Layer):
    """A model of two inputs with one shape."""

    def __init__(self):
        self.dense = layers.Dense(4, 2, dtype=float, rng=0)

    def __call__(self, pair, *, training=None):
        first, second = pair.values() if isinstance(pair, dict) else pair
        return self.dense(first - second)


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("example_count", [1, 4, 5])  # with 4, the first axes match the labels
def test_one_array_per_example_is_refused(container, example_count, rng):
    net = layers.Dense(4, 2, rng=0)
    labels = np.arange(example_count) % 2
    for shape in ((4,), (4, 4)):
        examples = container(rng.standard_normal((example_count, *shape)))
        for call in (models.fit, models.evaluate):
            with pytest.raises((TypeError, ValueError), match=r"np\.stack"):
                call(net, examples, labels)
        with pytest.raises(TypeError, match=r"np\.stack"):
            models.predict(net, examples, batch_size=2)


def test_one_target_array_per_example_is_refused(rng):
    x = rng.standard_normal((4, 4))
    for loss in (layers.mean_squared_error, lambda a, b: np.mean((a - b) ** 2)):
        with pytest.raises(TypeError, match=r"np\.stack"):
            models.fit(layers.Dense(4, 4, rng=0), x, list(x), loss=loss)


@pytest.mark.parametrize("container", [list, tuple, lambda pair: dict(enumerate(pair))])
def test_a_model_can_unpack_inputs_of_one_shape(container, device, rng):
    net = device(Difference())
    pair = rng.standard_normal((2, 7, 4))
    labels = np.arange(7) % 2
    reference = Difference().dense
    options = {"batch_size": 3, "progress": False, "rng": 0}
    models.fit(net, container(pair), labels, **options)
    models.fit(reference, pair[0] - pair[1], labels, **options)
    assert_close(models.predict(net, container(pair), batch_size=2), reference(pair[0] - pair[1]))


def test_per_example_items_that_are_not_numbers_are_refused(rng):
    with pytest.raises(TypeError, match="list with an item for each example"):
        models.predict(Difference(), (rng.random((3, 4)), ["a", "b", "c"]))


@pytest.fixture(params=["pandas", "xarray"])
def make_labelled(request):
    """A function from a matrix or vector, and the labels of its axes, to a labelled array."""
    library = pytest.importorskip(request.param)

    def make_array(x, rows, columns=tuple("abcd")):
        if request.param == "xarray":
            return library.DataArray(x, [("row", rows), ("column", list(columns))][: x.ndim])
        return library.DataFrame(x, rows, list(columns)) if x.ndim == 2 else library.Series(x, rows)

    return make_array


def test_labelled_arrays_in_a_tree_are_batched(make_labelled, rng):
    net = Difference()
    first, second = rng.standard_normal((2, 6, 4))
    rows = rng.permutation(6)
    for pair in (
        (first, make_labelled(second, rows)),
        [make_labelled(x, rows) for x in (first, second)],
    ):
        assert_close(models.predict(net, pair, batch_size=2), net((first, second)))


def test_labelled_arrays_that_are_not_aligned_are_refused(make_labelled, rng):
    net = layers.Dense(4, 2, rng=0)
    x = rng.standard_normal((6, 4))
    rows = np.arange(6)
    inputs = make_labelled(x, rows)
    labels = make_labelled(rows % 2, rows)
    history = models.fit(net, inputs, labels, validation=(inputs, labels), progress=False)
    assert history["validation_loss"] == [models.evaluate(net, x, rows % 2)["loss"]]
    for call in (models.fit, models.evaluate, models.cross_validate):
        with pytest.raises(ValueError, match="first axis; align them"):
            call(net, inputs, labels[::-1])
    with pytest.raises(ValueError, match=r"validation differs .* in its columns"):
        models.fit(net, inputs, labels, validation=(make_labelled(x, rows, "dcba"), labels))
