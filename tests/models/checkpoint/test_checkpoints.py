import dataclasses
import functools
import json
import pickle
import types
import zlib
from unittest import mock

import h5py
import networkx as nx
import numpy as np
import pytest
import scipy.interpolate

from orthoharm import autodiff, graphs, layers, models, sphharm
from orthoharm.models._checkpoint.api import Checkpoint
from orthoharm.tests.models.cases import (
    CASE_NAMES,
    assert_models_close,
    build_case,
)
from orthoharm.tests.support import assert_close, run_python

EVERY_MODEL = pytest.mark.parametrize("name", CASE_NAMES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.h5"


@EVERY_MODEL
def test_a_loaded_or_pickled_model_trains_like_the_original(name, path):
    case = build_case(name)
    optimizers = [autodiff.Adam(), autodiff.Adam()]
    case.fit(optimizer=optimizers[0], batch_size=20)
    models.save(case.model, path, optimizer=optimizers[0])
    loaded = models.load(path, optimizer=optimizers[1]), optimizers[1]
    pickled = pickle.loads(pickle.dumps((case.model, optimizers[0])))
    for model, optimizer in ((case.model, optimizers[0]), loaded, pickled):
        models.train_step(model, optimizer, case.inputs, case.targets, **case.options)
        assert_models_close(model, case.model, 0)
        assert repr(model) == repr(case.model)


def test_a_device_model_loads_on_the_host_or_on_the_device_of_its_template(device, path):
    case = build_case("dense")
    on_device = case._replace(model=device(case.model))
    on_device.fit()
    models.save(on_device.model, path)
    assert_close(models.load(path)(case.inputs), on_device.model(device(case.inputs)))
    loaded = models.load(path, like=device(build_case("dense", 1).model))
    device.assert_close(loaded(device(case.inputs)), models.load(path)(case.inputs))


def test_an_encoding_is_stored_with_its_model(path):
    attributes = {"node_attrs": ["club"], "edge_attrs": {"weight": "standardized"}}
    fields = graphs.receptive_fields([nx.karate_club_graph()], 5, 4, **attributes)
    models.save((net := models.PatchySan.for_fields(fields, 2), fields.encoding), path)
    loaded, encoding = models.load(path)
    assert encoding == fields.encoding
    assert_close(loaded(fields), net(fields), 0)


@dataclasses.dataclass
class Settings:
    power: complex

    def __post_init__(self):
        self.power *= 2


class CustomLayer(layers.Layer):
    def __init__(self, seed, features=3):
        self.rng = np.random.default_rng(seed)
        self.first = self.tied = layers.Dense(features, 3, rng=self.rng)
        self.parts = {
            "a/b": self.rng.random(()),
            1: self.rng.permutation(3),
            "": [np.float32(seed)],
        }
        self.transposed = self.rng.random((3, 3)).T
        self.function = lambda x: x**2
        self.settings = Settings(seed + 1j)
        self.plan = sphharm.SphereTransform(1)
        self.dtype = float
        self.pool = functools.partial(np.sum, axis=seed)
        self.größe = "名前"

    def __call__(self, x, *, training=None):
        x = self.function(self.tied(self.first(x)))[..., self.parts[1]] @ self.transposed
        return self.pool(x * self.settings.power * self.parts[""][0] + self.rng.random(3))


def test_a_custom_class_loads_with_a_template(path):
    net = layers.Sequential(CustomLayer(1))
    template = layers.Sequential(CustomLayer(0))
    x = np.ones((2, 3))
    models.save(net, path)
    with pytest.raises(ValueError, match=r"net\.h5: model/steps/0 is CustomLayer.*like="):
        models.load(path)
    loaded = models.load(path, like=template)
    assert_close(loaded(x), net(x), 0)
    assert_close(template(x), CustomLayer(0)(x), 0)
    custom = loaded.steps[0]
    assert custom.first is custom.tied
    assert custom.größe == "名前"
    assert custom.transposed.flags.f_contiguous
    message = r"first/weight: the checkpoint has .*\[3, 3\], but the model has .*\[4, 3\]"
    with pytest.raises(ValueError, match=message):
        models.load(path, like=layers.Sequential(CustomLayer(0, 4)))
    template.steps[0].gain = np.ones(3)
    with pytest.raises(
        ValueError, match="gain: the checkpoint has nothing, but the model has array"
    ):
        models.load(path, like=template)


def test_an_unserializable_attribute_is_refused_and_not_dropped(path):
    net = CustomLayer(0)
    net.visited = {1, 2}
    with pytest.raises(TypeError, match="model/visited is a set"):
        models.save(net, path)
    spline = scipy.interpolate.CubicSpline([0, 1], [2, 3])
    with pytest.raises(TypeError, match="model/steps/0 is a CubicSpline"):
        models.save(layers.Sequential(spline), path)
    assert not list(path.parent.iterdir())


def test_a_method_is_stored_with_its_layer(path, rng):
    x = rng.random((9, 2))
    models.save(net := layers.Sequential(layers.Whitening.fit(x).invert), path)
    assert_close(models.load(path)(x), net(x), 0)


def test_an_optimizer_loads_only_the_state_of_its_class(path):
    models.save(build_case("dense").model, path, optimizer=autodiff.SGD())
    with pytest.raises(ValueError, match="holds the state of SGD, but optimizer is Adam"):
        models.load(path, optimizer=autodiff.Adam())


def test_plain_h5py_reads_a_checkpoint(path):
    net = build_case("dense").model
    models.save(net, path)
    with h5py.File(path) as file:
        assert dict(file.attrs) == {"format": b"orthoharm checkpoint", "version": 1}
        assert_close(file["model/steps/0/weight"][...], net.steps[0].weight, 0)
        steps = json.loads(file["contents"][()])["model"]["fields"]["steps"]["items"]
    assert [step["name"] for step in steps] == ["Dense", "BatchNorm", "relu", "Dropout", "Dense"]
    assert b"orthoharm." not in path.read_bytes()


def test_arrays_of_every_kind_are_stored_as_h5py_stores_them(path, rng):
    x = 9 * rng.random((3, 4))
    arrays = {
        f"as_{i}": x.astype(dtype) for i, dtype in enumerate(["?", "u1", ">i4", "e", "F", ">D"])
    }
    arrays |= {"größe": x.T, "strided": x[:, ::2], "empty": x[:0], "scalar": np.array(2.5)}
    models.save(arrays, path)
    loaded = models.load(path)
    with h5py.File(path, "r+") as file:
        for name, array in arrays.items():
            actual = file["model"][name]
            expected = file.create_dataset(name, data=array)
            assert (actual.id.get_type(), actual.shape) == (expected.id.get_type(), expected.shape)
            little_endian = array.astype(array.dtype.newbyteorder("<"))
            assert actual.attrs["crc32"] == zlib.crc32(little_endian.tobytes())
            np.testing.assert_array_equal(actual[...], array, strict=True)
            np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_an_array_cannot_come_from_another_file(path):
    np.ones(3).tofile(external_path := path.with_name("other"))
    models.save(np.ones(3), path)
    with h5py.File(path, "r+") as file:
        checksum = file.pop("model").attrs["crc32"]
        file.create_dataset("model", (3,), float, external=str(external_path)).attrs["crc32"] = (
            checksum
        )
    with pytest.raises(ValueError, match="model is stored in another file"):
        models.load(path)


def test_a_file_cannot_name_code_to_run(path):
    checkpoint = Checkpoint.from_model(layers.Sequential(layers.relu), None)
    checkpoint.contents["model"]["fields"]["steps"]["items"][0]["name"] = "os.system"
    checkpoint.write_file(path)
    with pytest.raises(ValueError, match=r"os\.system, which this version does not have"):
        models.load(path)


def test_damage_anywhere_is_an_error_or_harmless(path, rng):
    net = layers.Sequential(layers.Dense(20, 20, rng=0), layers.BatchNorm(20))
    models.save(net, path)
    content = path.read_bytes()
    refusal_count = 0
    for trial, offset in enumerate(rng.integers(len(content), size=300)):
        damaged = bytearray(content)
        if trial % 2:  # flip one bit
            damaged[offset] ^= 1 << trial % 8
        else:  # zero a sector
            length = min(512, len(content) - offset)
            damaged[offset : offset + length] = bytes(length)
        path.write_bytes(damaged)
        try:
            loaded = models.load(path)
        except ValueError as error:
            refusal_count += 1
            assert str(path) in str(error)  # noqa: PT017
        else:
            assert_models_close(loaded, net, 0)
    assert refusal_count > 100


def test_the_error_for_an_invalid_file_gives_its_path_and_the_cause(path):
    def assert_refused(cause):
        with pytest.raises(ValueError, match=rf"net\.h5 {cause}"):
            models.load(path)

    models.save(build_case("dense").model, path)
    content = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 2
    assert_refused("has checkpoint format 2")
    for length in (0, 5, 100, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        assert_refused("is truncated or damaged")
    with h5py.File(path, "w") as file:
        file["x"] = [1, 2]
    assert_refused("is not an Orthoharm checkpoint, but some other HDF5 file")
    path.write_bytes(pickle.dumps([1]))
    assert_refused("is not an Orthoharm checkpoint: it is not an HDF5 file")


def test_a_full_disk_leaves_the_previous_file_intact(path):
    pytest.importorskip("resource")
    models.save(np.arange(3.0), path)
    script = """
        import resource, sys, numpy as np
        from orthoharm import models
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        try:
            models.save(np.ones(10**5), sys.argv[1])
        except OSError as error:
            print(error)
    """
    assert str(path) in run_python(script, path)
    assert_close(models.load(path), np.arange(3.0), 0)
    assert list(path.parent.iterdir()) == [path]


def test_only_a_file_is_replaced(tmp_path):
    with pytest.raises(ValueError, match="is a directory or a device"):
        models.save(np.zeros(1), tmp_path)


def test_saving_keeps_links_and_permissions(path):
    models.save(np.zeros(1), path)
    path.chmod(0o600)
    (link := path.with_name("latest.h5")).symlink_to(path)
    models.save(np.ones(1), link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, models.load(path)) == (True, 0o600, 1)


@pytest.mark.parametrize(
    "plan",
    [
        sphharm.SphereTransform(3),
        sphharm.HealpixTransform(3, 2),
        sphharm.LatLonTransform(3, np.linspace(-90, 90, 9), np.arange(0, 360, 40)),
        sphharm.ScatteredTransform(1, np.random.default_rng(0).standard_normal((9, 3))),
        sphharm.SO3Transform(2),
    ],
    ids=repr,
)
def test_plans_pickle(plan, rng):
    samples = rng.standard_normal(plan.shape)
    assert_close(pickle.loads(pickle.dumps(plan)).analyze(samples), plan.analyze(samples), 0)


def test_saving_keeps_a_file_private_where_chmod_is_refused(path):
    models.save(np.zeros(1), path)
    path.chmod(0o600)
    with mock.patch("os.chmod", side_effect=PermissionError):
        models.save(np.ones(1), path)
    assert (path.stat().st_mode & 0o777, models.load(path)) == (0o600, 1)


def test_classes_and_layers_as_keys_are_loaded(path):
    dense = layers.Dense(1, 1, rng=0)
    models.save([layers.BatchNorm, {dense: dense}], path)
    loaded_class, mapping = models.load(path)
    assert loaded_class is layers.BatchNorm
    assert [key is value for key, value in mapping.items()] == [True]


def test_an_optimizer_without_moments_is_loaded(path):
    saved = autodiff.Adam()
    loaded = autodiff.Adam()
    saved.steps = np.int64(5)
    models.save(np.zeros(1), path, optimizer=saved)
    models.load(path, optimizer=loaded)
    assert (loaded.steps, loaded.moments) == (5, ())


def test_a_model_that_could_not_be_loaded_is_not_saved(path):
    class CustomBits(np.random.PCG64):
        pass

    dense = layers.Dense(1, 1, rng=0)
    for model in (types.MethodType(lambda self, x: x, dense), np.random.Generator(CustomBits(0))):
        with pytest.raises(TypeError, match="could not be loaded"):
            models.save(model, path)
    assert not list(path.parent.iterdir())
