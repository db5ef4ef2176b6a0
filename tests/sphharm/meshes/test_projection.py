import inspect
import multiprocessing
import pkgutil
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from orthoharm import backend, sphharm
from orthoharm.backend.arrays import cast_precision
from orthoharm.sphharm import _meshes, project_meshes
from orthoharm.sphharm._meshes import ray_casting
from orthoharm.tests.support import BASES, assert_close

trimesh = pytest.importorskip("trimesh")
pytest.importorskip("embreex")

S2 = sphharm.SphereTransform(3)


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """The paths of four box meshes. The default cache is in a sibling directory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "data").mkdir()
    box_paths = [tmp_path / "data" / f"{i}.off" for i in range(4)]
    for i, path in enumerate(box_paths):
        trimesh.creation.box([1, 2, 3 + i]).export(path)
    return box_paths


@pytest.fixture
def cast_paths(monkeypatch):
    """The paths that `cast_rays` has been called with."""
    recorded_paths = []

    def record_cast(path, *args, **kwargs):
        recorded_paths.append(path)
        return sphharm.cast_rays(path, *args, **kwargs)

    monkeypatch.setattr(ray_casting, "cast_rays", record_cast)
    return recorded_paths


@BASES
def test_each_file_uses_its_own_rotation_and_shift_on_any_thread(basis, paths, rng, monkeypatch):
    monkeypatch.setattr(backend, "thread_count", lambda: 3)
    s2 = sphharm.SphereTransform(3, basis=basis)
    rotations = Rotation.random(4, rng=rng)
    shifts = rng.uniform(-0.2, 0.2, (4, 2, 3))
    samples = [
        sphharm.cast_rays(paths[i], s2, rotation=rotations[i], shift=shifts[i]) for i in range(4)
    ]
    expected = cast_precision(s2.analyze(np.array(samples)), np.dtype(np.float32))
    for _ in ("cast", "cached"):
        result = project_meshes(paths, s2, rotation=rotations, shift=shifts)
        assert_close(result.coefficients, expected, 1e-6)
    assert sorted(paths[0].parent.iterdir()) == result.paths == paths


def test_process_pool_matches_threads(paths):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = project_meshes(paths, S2, cache=False, executor=pool).coefficients
    assert_close(result, project_meshes(paths, S2, cache=False).coefficients, 0)


def test_unwritable_cache_does_not_affect_results(paths):
    result = project_meshes(paths, S2, cache=paths[0] / "cache").coefficients
    assert_close(result, project_meshes(paths, S2, cache=False).coefficients, 0)


def test_cache_key_depends_on_content_and_settings(paths, cast_paths):
    first = project_meshes(paths, S2).coefficients
    paths[0] = paths[0].rename(paths[0].with_stem("renamed"))
    paths[1].write_text(paths[1].read_text().replace("2.0", "9.0"))
    cast_paths.clear()
    changed = (project_meshes(paths, S2).coefficients != first).any(axis=(1, 2))
    assert (cast_paths, changed.tolist()) == ([paths[1]], [False, True, False, False])

    base = sphharm.SphereTransform(3, shape=(8, 8))
    for s2, options in (
        (base, {}),
        (base, {"cache": False}),
        (base, {"shift": [0, 0, 0.1]}),
        (base, {"rotation": Rotation.random(rng=0)}),
        (sphharm.SphereTransform(2, shape=(8, 8)), {}),
        (sphharm.SphereTransform(3, shape=(8, 9)), {}),
        (sphharm.SphereTransform(3, "driscoll-healy", (8, 8)), {}),
        (sphharm.SphereTransform(3, shape=(8, 8), basis="complex"), {}),
    ):
        cast_paths.clear()
        project_meshes(paths[:1], s2, **options)
        assert cast_paths == paths[:1]


def test_cache_key_depends_on_the_source_of_every_casting_module(paths, cast_paths, monkeypatch):
    names = {module.name for module in pkgutil.iter_modules(_meshes.__path__)} - {"projection"}
    for name in [None, *names]:

        def get_edited_source(module, name=name):
            return f"edited {name}" if module.__name__ == f"{_meshes.__name__}.{name}" else ""

        monkeypatch.setattr(inspect, "getsource", get_edited_source)
        project_meshes(paths[:1], S2)
    assert len(cast_paths) == 1 + len(names)


def test_corrupt_cache_entries_are_recomputed(paths, cast_paths, tmp_path):
    first = project_meshes(paths, S2, cache=tmp_path / "custom").coefficients
    empty, truncated, zeroed, _ = (tmp_path / "custom").iterdir()
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-9])
    zeroed.write_bytes(zeroed.read_bytes()[:30] + bytes(50) + zeroed.read_bytes()[80:])
    for _ in range(2):
        assert_close(project_meshes(paths, S2, cache=tmp_path / "custom").coefficients, first, 0)
    assert len(cast_paths) == 4 + 3


def test_invalid_files_are_reported_and_skipped(paths):
    expected = project_meshes(paths, S2, cache=False).coefficients
    paths[1].write_text("OFF\n8 12 0\n")
    paths[2].unlink()
    with pytest.warns(UserWarning, match=r"(?s)2 of 4.*1\.off: it declares.*2\.off: No such file"):
        result = project_meshes(paths, S2)
    assert (result.paths, list(result.failures)) == (paths[::3], paths[1:3])
    assert_close(result.coefficients, expected[::3], 0)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="sends a POSIX signal")
def test_interrupt_stops_the_run_and_keeps_cached_results(paths, cast_paths, monkeypatch):
    def cast_with_interrupt(path, *args, **kwargs):
        if path == paths[1]:
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.3)
        return sphharm.cast_rays(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(backend, "thread_count", lambda: 1)
        patch.setattr(ray_casting, "cast_rays", cast_with_interrupt)
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            project_meshes(paths, S2)
        signal.signal(signal.SIGINT, previous_handler)
    project_meshes(paths, S2)
    assert sorted(cast_paths) == paths[2:]


def test_empty_file_list_and_invalid_arguments(paths):
    assert project_meshes([], S2).coefficients.shape == (0, 6, 16)
    with pytest.raises(TypeError, match="list the files"):
        project_meshes(paths[0].parent, S2)
    with pytest.raises(ValueError, match="each of 4 files; got 3"):
        project_meshes(paths, S2, rotation=Rotation.random(3, rng=0))
