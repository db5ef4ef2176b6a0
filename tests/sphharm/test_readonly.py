"""No assignment to a transform, and no write to its arguments, changes what it computes."""

import copy
import pickle

import numpy as np
import pytest

from orthoharm import sphharm
from orthoharm.tests.support import assert_close, draw_normal

TRANSFORMS = {
    "sphere": lambda: sphharm.SphereTransform(3),
    "latlon": lambda: sphharm.LatLonTransform(3, np.linspace(-90, 90, 7), np.arange(0, 360, 40)),
    "healpix": lambda: sphharm.HealpixTransform(3, 2, nest=True),
    "scattered": lambda: sphharm.ScatteredTransform(
        2, draw_normal(np.random.default_rng(0), 99, 3)
    ),
    "so3": lambda: sphharm.SO3Transform(1),
}
COPIERS = {
    "original": lambda transform: transform,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda transform: pickle.loads(pickle.dumps(transform)),
}


def resize_value(value):
    if isinstance(value, np.ndarray):
        return np.resize(value, value.size + 1)
    return value * 2 if isinstance(value, int | tuple) else None


@pytest.mark.parametrize("make_transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("copy_transform", COPIERS.values(), ids=COPIERS)
def test_every_attribute_is_readonly(make_transform, copy_transform, rng):
    transform = copy_transform(make_transform())
    assert {"lmax", "shape", "basis"} < set(vars(transform))
    for name, value in vars(transform).items():
        with pytest.raises(AttributeError, match=f"{name} is read-only"):
            setattr(transform, name, resize_value(value))
        with pytest.raises(AttributeError, match=f"{name} is read-only"):
            delattr(transform, name)
        if isinstance(value, np.ndarray):
            with pytest.raises(ValueError, match="read-only"):
                value[...] = 0
    samples = draw_normal(rng, *transform.shape)
    assert_close(transform.analyze(samples), make_transform().analyze(samples))


def test_writes_to_constructor_arguments_have_no_effect(rng):
    latitude = np.linspace(-90, 90, 7)
    longitude = np.arange(0, 360, 40.0)
    points = draw_normal(rng, 50, 3)
    shape = [5, 9]
    transforms = [
        sphharm.LatLonTransform(3, latitude, longitude),
        sphharm.ScatteredTransform(3, points),
        sphharm.SphereTransform(3, shape=shape),
    ]
    coefficients = draw_normal(rng, 16)
    expected = [sphharm.harmonics(3, transform.points) @ coefficients for transform in transforms]
    for argument in latitude, longitude, points:
        argument[...] = 1
    shape[0] = 500
    assert_close([transform.synthesize(coefficients) for transform in transforms], expected)


def test_a_subclass_keeps_its_own_attributes_and_overrides(rng):
    class CountingTransform(sphharm.SO3Transform):
        def __init__(self, lmax):
            super().__init__(lmax)
            self.call_count = 0

        def synthesize(self, blocks):
            self.call_count += 1
            return 2 * super().synthesize(blocks)

    transform = CountingTransform(1)
    blocks = [draw_normal(rng, 1, 1), draw_normal(rng, 3, 3)]
    assert_close(transform.pointwise(np.negative, blocks), [-2 * block for block in blocks])
    assert transform.call_count == 1
