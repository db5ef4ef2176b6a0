"""Data sets in the text format of the TU Dortmund collection."""

import glob
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orthoharm.backend import PathLike
from orthoharm.graphs._items import Graph

# macOS adds a hidden ._ file beside each real one.
_EDGE_FILE_PATTERN = re.compile(r"(.*[/\\])?[^./\\][^/\\]*_A\.(?i:txt)")
_LINE_FORMAT = "each line needs equally many numbers, separated by commas, semicolons or spaces"
_TRAILING_CHARACTERS = ",; \t"  # a spreadsheet writes these for empty cells at the end of a line
_MAX_EXACT_INTEGER = 2**53  # in float64


class GraphData(NamedTuple):
    """A data set of graphs."""

    graphs: list[Graph]
    """The networkx graphs, in the order of the files."""
    labels: Any
    """The class of each graph, from 0, or None if the set has no classes."""
    classes: tuple[Any, ...]
    """The file's value for each class, in ascending order."""
    targets: Any
    """The graphs' attributes ``(graphs, columns)`` for regression, or None."""


class _DataSetFiles:
    """The tables of one data set among the files `paths`. Table `part` is ``NAME_part.txt``."""

    def __init__(
        self, source: Path, paths: Collection[str], read_bytes: Callable[[str], bytes]
    ) -> None:
        edge_files = sorted(filter(_EDGE_FILE_PATTERN.fullmatch, paths))
        if len(edge_files) != 1:
            names = ", ".join(edge_files) or "none"
            raise ValueError(f"{source} must hold one file named NAME_A.txt; found {names}")
        self.source = source
        self.read_bytes = read_bytes
        self.prefix = edge_files[0][: -len("A.txt")]
        self.paths: dict[str, str] = {}  # keyed by the part, in lower case
        for path in paths:
            if path.lower().startswith(self.prefix.lower()) and path.lower().endswith(".txt"):
                if (key := path[len(self.prefix) : -len(".txt")].lower()) in self.paths:
                    raise ValueError(f"{source} has both {self.paths[key]} and {path}")
                self.paths[key] = path

    def get_path(self, part: str) -> str:
        return self.paths.get(part.lower(), f"{self.prefix}{part}.txt")

    def get_file_name(self, part: str) -> str:
        return os.path.basename(self.get_path(part))

    def has_file(self, part: str) -> bool:
        return part.lower() in self.paths

    def make_error(self, part: str, cause: str) -> ValueError:
        return ValueError(f"{self.get_file_name(part)} in {self.source}: {cause}")

    def read_table(
        self, part: str, expected_rows: tuple[int, str] | None = None, *, allow_text: bool = False
    ) -> np.ndarray:
        """Read a file as a matrix. `expected_rows` is a count and a noun, like ``(5, "nodes")``."""
        if not self.has_file(part):
            raise self.make_error(part, "the file is missing")
        try:
            text = self.read_bytes(self.get_path(part)).decode("utf-8-sig")
            table = _parse_table(text, allow_text)
        except ValueError as error:
            raise self.make_error(part, str(error)) from None
        if expected_rows is not None:
            count, noun = expected_rows
            if len(table) != count:
                raise self.make_error(part, f"it has {len(table):,} lines for {count:,} {noun}")
        return table

    def read_indices(self, part: str, columns: int) -> np.ndarray:
        """Read one-based node or graph numbers as zero-based indices."""
        table = self.read_table(part)
        if len(table) and table.shape[1] != columns:
            raise self.make_error(part, f"a line needs {columns} numbers, and has {table.shape[1]}")
        for line in np.nonzero(~_is_integer_valued(table) | (table < 1))[0]:
            values = ", ".join(f"{x:g}" for x in table[line])
            cause = f"line {line + 1} has {values}, but numbering is 1, 2, 3, ..."
            raise self.make_error(part, cause)
        return table.reshape(-1, columns).astype(np.int64) - 1

    def read_labels(self, part: str, expected_rows: tuple[int, str]) -> list[Any]:
        """Read labels as integers if possible, else floats, else text. Ragged rows give tuples."""
        table = self.read_table(part, expected_rows, allow_text=True)
        if table.dtype == object:
            return list(table)
        if table.dtype.kind == "f":
            for line in np.nonzero(np.isnan(table))[0]:
                raise self.make_error(part, f"line {line + 1} has NaN for a label")
            table = table.astype(np.int64) if _is_integer_valued(table).all() else table
        return _convert_rows(table)

    def read_records(self, kind: str, expected_rows: tuple[int, str]) -> dict[str, list[Any]]:
        """Read the labels and the attributes of `kind`, "node" or "edge", if their files exist."""
        records = {}
        if self.has_file(part := f"{kind}_labels"):
            records["label"] = self.read_labels(part, expected_rows)
        if self.has_file(part := f"{kind}_attributes"):
            table = self.read_table(part, expected_rows)
            records["attributes"] = _convert_rows(table.astype(float))
        return records


def _parse_table(text: str, allow_text: bool) -> np.ndarray:
    """Parse columns that are separated by commas, semicolons or whitespace.

    With `allow_text`, a line may be any text without a comma, and lines may differ in their number
    of integers, which gives a vector of tuples.
    """
    delimiter = next((mark for mark in ";," if mark in text), None)
    all_lines = [line.rstrip(_TRAILING_CHARACTERS) for line in text.splitlines()]
    lines = list(filter(str.strip, all_lines))
    if not lines:
        return np.empty((0, 1))
    load = partial(np.loadtxt, lines, delimiter=delimiter, comments=None, quotechar='"', ndmin=2)
    with suppress(ValueError):
        table = load(np.float64)  # with an integer dtype, NumPy 2.2 would truncate fractions
        with suppress(ValueError, OverflowError):
            if (abs(table) >= _MAX_EXACT_INTEGER).any():
                return load(str).astype(np.int64)
        return table
    if allow_text:
        with suppress(ValueError):
            return np.fromiter((tuple(map(int, line.split(delimiter))) for line in lines), object)
        if "," not in text:
            return np.array([[line.strip()] for line in lines])
    # Parsing failed, so report the first malformed line.
    column_count = len(lines[0].split(delimiter))
    for number, line in enumerate(all_lines, 1):
        with suppress(ValueError):
            if not line.strip() or len(list(map(float, line.split(delimiter)))) == column_count:
                continue
        raise ValueError(f"line {number} is {line[:60]!r}; {_LINE_FORMAT}")
    raise ValueError(_LINE_FORMAT)


def _is_integer_valued(table: np.ndarray) -> np.ndarray:
    return np.asarray((table == table.round()) & (abs(table) <= _MAX_EXACT_INTEGER))


def _convert_rows(table: np.ndarray) -> list[Any]:
    """Return each row as a Python scalar, or as a tuple if `table` has several columns."""
    return list(table[:, 0].tolist() if table.shape[1] == 1 else map(tuple, table.tolist()))


def _iterate_attribute_dicts(
    records: dict[str, list[Any]], lines: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Return the networkx attribute dict for each of the line indices `lines`."""
    if not records:
        return repeat({}, len(lines))
    columns = [zip(repeat(name), map(x.__getitem__, lines.tolist())) for name, x in records.items()]
    return map(dict, zip(*columns, strict=True))


def _read_distinct_edges(
    files: _DataSetFiles, graph_indices: np.ndarray, local_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[str, list[Any]]]:
    """Return each edge's endpoints and first line index, and the records of all lines.

    `graph_indices` and `local_indices` hold each node's graph, and its index in that graph.
    """
    endpoints = files.read_indices("A", 2)
    for line in np.nonzero(endpoints >= len(graph_indices))[0]:
        node = endpoints[line].max() + 1
        last = len(graph_indices)
        raise files.make_error("A", f"line {line + 1} has node {node:,}, but the last is {last:,}")
    for line in np.flatnonzero(graph_indices[endpoints[:, 0]] != graph_indices[endpoints[:, 1]]):
        a, b = graph_indices[endpoints[line]] + 1
        raise files.make_error("A", f"line {line + 1} joins graph {a} to graph {b}")
    keys = np.minimum(*endpoints.T) * len(graph_indices) + np.maximum(*endpoints.T)
    _, lines, inverse = np.unique(keys, return_index=True, return_inverse=True)
    records = files.read_records("edge", (len(endpoints), f"lines of {files.get_file_name('A')}"))
    if "label" in records:
        labels = np.fromiter(records["label"], object)
        for line in np.flatnonzero(labels != labels[lines[inverse]]):
            cause = f"lines {lines[inverse[line]] + 1} and {line + 1} differ"
            raise files.make_error("edge_labels", f"{cause}, but are for the same edge")
    if "attributes" in records:
        values = records["attributes"]
        if _find_differences(np.array(values), lines[inverse]).size:
            records |= _merge_directions(files, endpoints, local_indices, values)
    return endpoints[lines], lines, records


def _find_differences(table: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return the rows in which `table` differs from ``table[other_rows]``. NaN equals NaN."""
    others = table[other_rows]
    return np.nonzero((table != others) & ~(np.isnan(table) & np.isnan(others)))[0]


def _merge_directions(
    files: _DataSetFiles, endpoints: np.ndarray, local_indices: np.ndarray, values: list[Any]
) -> dict[str, list[Any]]:
    """Return the records of all lines, for edge attributes `values` that depend on the direction.

    The greater of an edge's two values represents it, since that is the same in any node order.
    """
    arcs = list(map(tuple, endpoints.tolist()))
    first_lines: dict[tuple[int, ...], int] = {}
    firsts = np.array([first_lines.setdefault(arc, line) for line, arc in enumerate(arcs)])
    for line in _find_differences(np.array(values), firsts):
        cause = (
            f"lines {firsts[line] + 1} and {line + 1} differ, but are for the same edge in the "
            "same direction, and graphs have no parallel edges"
        )
        raise files.make_error("edge_attributes", cause)
    local_arcs = list(map(tuple, local_indices[endpoints].tolist()))
    directed = [
        {local_arcs[line]: values[line] for line in (first, first_lines.get(arc[::-1], first))}
        for arc, first in zip(arcs, firsts, strict=True)
    ]
    return {"attributes": [max(x.values()) for x in directed], "directed_attributes": directed}


def _build_graphs(files: _DataSetFiles, graph_indices: np.ndarray) -> list[Graph]:
    """Build the networkx graphs. `graph_indices` holds the graph of each node."""
    import networkx as nx

    node_order = graph_indices.argsort(kind="stable")
    node_counts = np.bincount(graph_indices)
    node_offsets = node_counts.cumsum() - node_counts
    local_indices = np.empty_like(node_order)
    local_indices[node_order] = np.arange(len(node_order)) - node_offsets.repeat(node_counts)
    node_records = files.read_records("node", (len(graph_indices), "nodes"))
    nodes = _iterate_attribute_dicts(node_records, node_order)

    endpoints, lines, edge_records = _read_distinct_edges(files, graph_indices, local_indices)
    edge_graph_indices = graph_indices[endpoints[:, 0]]
    edge_order = edge_graph_indices.argsort(kind="stable")
    edge_counts = np.bincount(edge_graph_indices, minlength=len(node_counts))
    sources, targets = local_indices[endpoints[edge_order]].T.tolist()
    edge_dicts = _iterate_attribute_dicts(edge_records, lines[edge_order])
    edges = zip(sources, targets, edge_dicts, strict=True)

    graphs: list[Graph] = []
    for node_count, edge_count in zip(node_counts.tolist(), edge_counts.tolist(), strict=True):
        graph: Graph = nx.Graph()
        graph.add_nodes_from(
            enumerate(islice(nodes, node_count)) if node_records else range(node_count)
        )
        graph.add_edges_from(islice(edges, edge_count))
        graphs.append(graph)
    return graphs


def _read_data_set(files: _DataSetFiles) -> GraphData:
    graph_indices = files.read_indices("graph_indicator", 1)[:, 0]
    if not len(graph_indices):
        raise files.make_error("graph_indicator", "the file is empty")
    expected_rows = int(graph_indices.max()) + 1, "graphs"
    labels = None
    classes: tuple[Any, ...] = ()
    targets = None
    if files.has_file("graph_labels") or not files.has_file("graph_attributes"):
        values = files.read_labels("graph_labels", expected_rows)
        classes = tuple(sorted(set(values)))
        class_indices = {value: i for i, value in enumerate(classes)}
        labels = np.array([class_indices[value] for value in values])
    if files.has_file("graph_attributes"):
        targets = files.read_table("graph_attributes", expected_rows).astype(float)
    return GraphData(_build_graphs(files, graph_indices), labels, classes, targets)


def read_tu(path: PathLike) -> GraphData:
    """Read a data set of graphs in the text format of the TU Dortmund collection.

    Each graph is a ``networkx.Graph`` with nodes from 0, in the file's order. Nodes and edges have
    ``"label"`` and ``"attributes"`` if the set does: one value, or a tuple for several columns. An
    edge may be listed once, in both directions or repeatedly. If lines differ in their number of
    labels, every label is a tuple.

    If attributes depend on the direction, as in Cuneiform, every edge also has
    ``"directed_attributes"``, a dict from ``(source, target)`` to the value. Its ``"attributes"``
    is then the greater of its two values, which does not depend on the order of the nodes.

    Parameters
    ----------
    path
        A directory or a zip archive with ``NAME_A.txt``, ``NAME_graph_indicator.txt`` and the other
        tables of one data set.

    Returns
    -------
    GraphData
        The graphs, their class indices of shape ``(graphs,)``, the classes, and any regression
        targets.

    Raises
    ------
    ValueError
        If a file is missing, malformed or inconsistent with another. The message names the file
        and the cause.
    """
    source = Path(path).expanduser()
    if source.is_dir():
        paths = os.listdir(source)
        if not any(map(_EDGE_FILE_PATTERN.fullmatch, paths)):
            paths = glob.glob("*/*", root_dir=source)
        return _read_data_set(
            _DataSetFiles(source, paths, lambda name: (source / name).read_bytes())
        )
    try:
        with zipfile.ZipFile(source) as archive:
            members = {posixpath.normpath(name): name for name in archive.namelist()}
            paths = list(map(posixpath.normpath, archive.namelist()))  # with any duplicates
            return _read_data_set(
                _DataSetFiles(source, paths, lambda name: archive.read(members[name]))
            )
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(
            f"{source} is neither a directory nor a valid zip archive: {error}"
        ) from None
