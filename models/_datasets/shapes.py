"""Labelled directories of meshes, as ModelNet and the SHREC contests publish them."""

import csv
import gzip
import os
import zlib
from collections import Counter
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.spatial.transform import Rotation

from orthoharm import sphharm
from orthoharm.backend import PathLike, Seed
from orthoharm.backend.validation import check_choice, check_count, check_range

_SPLITS = "train", "val", "test"
_LABEL_FILE_NAMES = "all.csv", "all.csv.gz", "train.csv", "val.csv", "test.csv"
_COLUMNS = "id", "synsetId", "subSynsetId"
_TEST_INTERVAL = 5  # without split directories, every fifth mesh of a class is a test mesh

_Listing: TypeAlias = tuple[dict[Path, tuple[str, int]], list[str]]
"""The class and subclass of each file of one split, and the classes of all splits."""


class Shapes(NamedTuple):
    """The projected meshes of one split and their labels, as `read_shapes` returns them."""

    coefficients: np.ndarray
    """``(shapes, 6, (lmax+1)**2)``, or ``(shapes, views, 6, (lmax+1)**2)``."""
    labels: np.ndarray
    """Indices into `classes`."""
    sublabels: np.ndarray
    """SHREC'17's subclasses, or -1 for none, as `retrieval_scores` takes them."""
    classes: list[str]
    """The names of the classes, sorted, and the same for every split."""
    paths: list[Path]
    """The file of each shape."""
    failures: dict[Path, str]
    """The error message for each file that was skipped."""


def read_shapes(
    folder: PathLike,
    split: str,
    s2: sphharm.Transform,
    *,
    rotate: bool = False,
    views: int | None = None,
    spread: float = 0.12,
    cache: PathLike | bool = True,
    executor: Executor | None = None,
    progress: bool = True,
    rng: Seed = 0,
) -> Shapes:
    """Project one split of a labelled directory of meshes, with `sphharm.project_meshes`.

    Parameters
    ----------
    folder
        A directory with the layout ``class/split/mesh``, ``split/class/mesh`` or ``class/mesh``. In
        the last case, every fifth mesh of a class is a test mesh. SHREC'17's layout is also read:
        ``split_perturbed/id.obj``, with labels in ``train.csv`` and ``val.csv``, or in the
        evaluator's ``all.csv(.gz)``.
    split
        ``"train"``, ``"val"`` or ``"test"``. For SHREC'17 these mean the perturbed shapes if they
        exist; ``"test_normal"`` and so on select the others.
    s2
        The transform whose grid gives the directions of the rays.
    rotate
        Give each mesh a uniform random rotation before it is projected.
    views, spread
        Project each mesh `views` times, with normally distributed shifts whose standard deviation
        is `spread` times its radius.
    cache, executor, progress
        As in `sphharm.project_meshes`.
    rng
        A seed or a NumPy generator. The draws for a mesh depend only on the seed and the file's
        name, so adding files leaves the cache valid.

    Returns
    -------
    Shapes
        The coefficients, of shape ``(shapes, 6, (lmax+1)**2)`` or
        ``(shapes, views, 6, (lmax+1)**2)``, with their labels and paths.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise ValueError(f"{root} is not a directory; an archive must be extracted first")
    shift_shape = (3,) if views is None else (check_count(views, "views", 1), 3)
    spread = 0 if views is None else check_range(spread, "spread", 0, 1)
    files, classes = _list_shrec17(root, split) or _list_class_directories(root, split)
    if not files:
        suffixes = ", ".join(sphharm.MESH_SUFFIXES)
        raise ValueError(f"{root} has no meshes ({suffixes}) for the split {split!r}")

    seed = int(np.random.default_rng(rng).integers(2**62))
    names = (os.fsencode(path.relative_to(root).as_posix()) for path in files)
    generators = [np.random.default_rng([seed, zlib.crc32(name)]) for name in names]
    shifts: np.ndarray = np.clip([g.normal(0, spread, shift_shape) for g in generators], -1, 1)
    rotations = [Rotation.random(rng=g).as_matrix() for g in generators] if rotate else None
    coefficients, paths, failures = sphharm.project_meshes(
        files,
        s2,
        rotation=rotations,
        shift=shifts,
        cache=cache,
        executor=executor,
        progress=progress,
    )
    if not paths:
        raise ValueError(
            f"no mesh of the split could be projected; {next(iter(failures.values()))}"
        )
    labels, sublabels = np.array([(classes.index(files[p][0]), files[p][1]) for p in paths]).T
    return Shapes(coefficients, labels, sublabels, classes, paths, failures)


def _find_meshes(directory: Path) -> list[Path]:
    """List the mesh files at any depth, except hidden ones such as macOS adds to archives."""
    paths = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in paths if path.suffix.lower() in sphharm.MESH_SUFFIXES)


def _list_class_directories(root: Path, split: str) -> _Listing:
    """List `split` for the layouts in which directory names give the classes."""
    check_choice(split, "split", _SPLITS)
    classes: dict[Path, str] = {}
    splits: dict[Path, str] = {}
    for path in _find_meshes(root):
        parents = path.relative_to(root).parts[:-1]
        class_names = [name for name in parents if name.lower() not in _SPLITS]
        if len(class_names) != 1 or len(parents) > 2:
            raise ValueError(
                f"cannot determine the class of {path}: under {root}, a mesh belongs in class/, "
                "class/split/ or split/class/, where the split is train, val or test"
            )
        classes[path] = class_names[0]
        for name in parents:
            if name.lower() in _SPLITS:
                splits[path] = name.lower()
    unsplit = [path for path in classes if path not in splits]
    if unsplit and splits:
        raise ValueError(
            f"{unsplit[0]} is in no train, val or test directory, but other meshes are"
        )
    mesh_counts = Counter[str]()
    for path in unsplit:
        mesh_counts[classes[path]] += 1
        splits[path] = "train" if mesh_counts[classes[path]] % _TEST_INTERVAL else "test"
    files = {path: (name, -1) for path, name in classes.items() if splits[path] == split}
    return files, sorted(set(classes.values()))


def _list_shrec17(root: Path, split: str) -> _Listing | None:
    """List `split` for SHREC'17's layout, or return None if `root` has another layout."""
    variants = "_perturbed", "_normal"
    names = [name + variant for name in _SPLITS for variant in variants]
    if not any((root / name).is_dir() for name in names):
        return None
    check_choice(split, "split", [*_SPLITS, *names])
    directories = [root / (split + variant) for variant in (*variants, "")]
    paths = next(filter(None, map(_find_meshes, directories)), [])
    table: dict[str, tuple[str, int]] = {}
    for name in _LABEL_FILE_NAMES:
        for key, row in _read_table(root / name):
            if table.setdefault(key, row) != row:
                raise ValueError(f"{root / name} gives the id {key} a second, different label")
    if unknown := [path for path in paths if path.stem not in table]:
        raise ValueError(
            f"{unknown[0]} has no label in any of {', '.join(_LABEL_FILE_NAMES)} in {root}; the "
            "test labels are in all.csv.gz, which comes with SHREC'17's evaluator"
        )
    by_id = {path.stem: path for path in paths}
    if duplicates := [path for path in paths if by_id[path.stem] != path]:
        raise ValueError(f"{duplicates[0]} and {by_id[duplicates[0].stem]} have the same id")
    files = {by_id[key]: row for key, row in table.items() if key in by_id}
    return files, sorted({name for name, _ in table.values()})


def _read_table(path: Path) -> list[tuple[str, tuple[str, int]]]:
    """Return each id with its class and subclass, with any leading zeros restored."""
    if not path.exists():
        return []
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
            stripped = ([cell.strip() for cell in row] for row in csv.reader(file))
            numbers = _select_columns(list(filter(any, stripped)))
    except (ValueError, EOFError, csv.Error, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is not a table of integers under the header {','.join(_COLUMNS)} ({error})"
        ) from None
    # A spreadsheet drops the leading zeros of the identifiers.
    return [
        (f"{mesh_id:06}", (f"{synset:08}", -1 if subsynset == synset else subsynset))
        for mesh_id, synset, subsynset in numbers
    ]


def _select_columns(rows: list[list[str]]) -> list[list[int]]:
    """Return the integers in the columns `_COLUMNS`. The first of `rows` is the header."""
    header, *records = rows or [[]]
    names = [name.lower() for name in header]
    for name in _COLUMNS:
        if (count := names.count(name.lower())) != 1:
            raise ValueError(f"{count} of the columns {header[:9]} are named {name}")
    indices = [names.index(name.lower()) for name in _COLUMNS]
    for record in records:
        # The last cell of a truncated row may have lost digits.
        if len(record) < len(header) and len(record) <= max(indices) + 1:
            raise ValueError(f"the row {','.join(record)} is shorter than the header")
    return [[int(record[index]) for index in indices] for record in records]
