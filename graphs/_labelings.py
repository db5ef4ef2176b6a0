"""Labelings: the measures of importance that order a graph's nodes."""

import functools
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from orthoharm.backend.parallel.pool import run_rows
from orthoharm.backend.validation import check_choice
from orthoharm.graphs import _centrality
from orthoharm.graphs._canonical.field_kernels import compute_stable_colors
from orthoharm.graphs._encoding import make_sort_key
from orthoharm.graphs._items import Graph, Items
from orthoharm.graphs._packing import PackedGraphs

Labeling: TypeAlias = str | Callable[[Graph], Any]
"""One of `LABELINGS`, or a function from a graph to a mapping from its nodes to values."""

# Float labels tie if they differ by at most this fraction of the graph's largest magnitude.
_FLOAT64_TIE_TOLERANCE = 1e-10
_FLOAT32_TIE_TOLERANCE = 1e-5
_REFINEMENT_COST_PER_EDGE = 100  # in the cost unit of `run_rows`


def _compute_wl_colors(packed: PackedGraphs) -> np.ndarray:
    """Return the stable Weisfeiler-Lehman colours, ordered by degree and then by attributes."""
    out = np.empty_like(packed.degrees)
    count = packed.graph_count
    cost = _REFINEMENT_COST_PER_EDGE * len(packed.adjacency.neighbors) // max(count, 1)
    keys = -packed.degrees, packed.node_colors
    run_rows(compute_stable_colors, count, cost, packed.adjacency, packed.offsets, *keys, out)
    return out


_BUILT_IN_LABELINGS: dict[str, Callable[[PackedGraphs], np.ndarray]] = {
    "wl": _compute_wl_colors,
    "degree": lambda packed: packed.degrees,
    "betweenness": _centrality.compute_betweenness,
    "closeness": _centrality.compute_closeness,
    "eigenvector": _centrality.compute_eigenvector_centrality,
    "pagerank": _centrality.compute_pagerank,
}
LABELINGS = tuple(_BUILT_IN_LABELINGS)
"""The names of the built-in labelings."""


def check_labeling(labeling: Labeling) -> None:
    """Raise unless `labeling` is a function or a known name."""
    if not callable(labeling):
        check_choice(labeling, "labeling, if not a function,", LABELINGS)


def _describe_value(value: Any) -> str:
    """Format `value` without memory addresses or hashes, which vary between runs."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, types.CodeType):
        return _describe_value((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe_value, value))})"
    if value is None or isinstance(value, int | float | str | bytes):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def describe_labeling(labeling: Labeling) -> str:
    """Return a name for `labeling` that is the same in every run.

    It includes the scalar arguments that a partial or a closure binds, and a checksum of the
    bytecode of a lambda.
    """
    if isinstance(labeling, str):
        return repr(labeling)
    if isinstance(labeling, functools.partial):
        arguments = labeling.args + tuple(sorted(labeling.keywords.items()))
        return describe_labeling(labeling.func) + _describe_value(arguments)
    name = _describe_value(labeling)
    if not isinstance(labeling, types.FunctionType):
        return name
    if name == "<lambda>":
        body = _describe_value((labeling.__code__, labeling.__defaults__))
        name += f" {zlib.crc32(body.encode()):08x}"
    if labeling.__closure__:
        name += _describe_value(tuple(cell.cell_contents for cell in labeling.__closure__))
    return name


def _split_nodes_by_graph(packed: PackedGraphs) -> Iterator[Items]:
    for index, graph in enumerate(packed.nodes.graphs, packed.nodes.first_index):
        yield Items([graph], "node", index)


def _call_labeling(labeling: Callable[[Graph], Any], nodes: Items) -> list[Any]:
    """Return the values of the function `labeling` at the `nodes` of one graph."""
    (graph,) = nodes.graphs
    result = labeling(graph) if len(graph) else {}
    try:
        if isinstance(result, np.ndarray):  # dict() would accept two columns as pairs
            raise TypeError
        values = dict(result)
    except (TypeError, ValueError):
        raise TypeError(
            f"a labeling must return a mapping from nodes to values; got {type(result).__name__}"
        ) from None
    for i, node in enumerate(graph):
        if node not in values:
            raise ValueError(f"the labeling returned no value for {nodes.describe_item(i)}")
    return [values[node] for node in graph]


def compute_label_values(packed: PackedGraphs, labeling: Labeling) -> list[Any]:
    """Return the value of `labeling` at each node."""
    if isinstance(labeling, str):
        return list(_BUILT_IN_LABELINGS[labeling](packed).tolist())
    return [
        value
        for nodes in _split_nodes_by_graph(packed)
        for value in _call_labeling(labeling, nodes)
    ]


def _rank_floats(values: np.ndarray, graph_indices: np.ndarray, nodes: Items) -> np.ndarray:
    """Rank `values` within each graph. Adjacent values tie if they differ by rounding error.

    Rounding to a fixed number of digits would instead separate values around a rounding boundary.
    """
    for i in np.flatnonzero(~np.isfinite(values)).tolist():
        raise ValueError(
            f"the labeling returned {values[i]} for {nodes.describe_item(i)}; it must be finite"
        )
    tolerance = _FLOAT64_TIE_TOLERANCE if values.itemsize >= 8 else _FLOAT32_TIE_TOLERANCE
    max_magnitudes = np.zeros(graph_indices[-1] + 1 if len(graph_indices) else 0)
    np.maximum.at(max_magnitudes, graph_indices, abs(values))
    order = np.lexsort((-values, graph_indices))
    starts_new_rank = -np.diff(values[order]) > tolerance * max_magnitudes[graph_indices[1:]]
    ranks = np.zeros(len(values), np.int64)
    ranks[order[1:]] = np.cumsum(starts_new_rank)
    return ranks


def _rank_values(values: list[Any], nodes: Items) -> np.ndarray:
    """Rank the `values` that a labeling function returned for the `nodes` of one graph."""
    try:
        if not any(isinstance(value, float | np.floating) for value in values):
            distinct = sorted(set(values), key=make_sort_key, reverse=True)
            rank_by_value = {value: rank for rank, value in enumerate(distinct)}
            return np.fromiter(map(rank_by_value.__getitem__, values), np.int64)
        has_float32 = any(isinstance(value, np.float32) for value in values)
        floats = np.fromiter(values, np.float32 if has_float32 else np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"the labeling's values for {nodes.describe_graph(0)} cannot be ordered ({error}); "
            "return numbers, strings or tuples"
        ) from None
    return _rank_floats(floats, np.zeros(len(values), np.int64), nodes)


def compute_label_ranks(packed: PackedGraphs, labeling: Labeling) -> np.ndarray:
    """Return an integer per node that is lower for a greater label within the same graph."""
    if not isinstance(labeling, str):
        ranks = [
            _rank_values(_call_labeling(labeling, nodes), nodes)
            for nodes in _split_nodes_by_graph(packed)
        ]
        return np.concatenate(ranks)
    values = _BUILT_IN_LABELINGS[labeling](packed)
    if values.dtype.kind == "i":
        return -values
    return _rank_floats(values, packed.graph_indices, packed.nodes)
