"""Labelings against networkx, ties by rounding, and the choice of a labeling."""

import functools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given

from orthoharm import graphs
from orthoharm.tests.graphs.support import LABELS, assert_same_tensors, load_data_set, tied_graphs

ORACLES = {
    "degree": lambda graph: dict(graph.degree),
    "betweenness": nx.betweenness_centrality,
    "closeness": nx.closeness_centrality,
    "eigenvector": functools.partial(nx.eigenvector_centrality, max_iter=10**5, tol=1e-13),
    "pagerank": functools.partial(nx.pagerank, max_iter=1000, tol=1e-14),
}


@pytest.mark.parametrize("name", ORACLES)
@given(tied_graphs().filter(len))
def test_centralities_match_networkx(name, graph):
    assert graphs.label_nodes(graph, name) == pytest.approx(ORACLES[name](graph), abs=1e-8)


def group_by_color(colors):
    return {frozenset(v for v in colors if colors[v] == color) for color in colors.values()}


@given(tied_graphs())
def test_wl_colours_are_the_stable_refinement_in_order_of_degree(graph):
    colors = {v: (graph.degree[v], label) for v, label in graph.nodes(data="label")}
    for _ in graph:
        signatures = {
            u: (colors[u], *sorted((colors[v], u == v, e["label"]) for v, e in row.items()))
            for u, row in graph.adjacency()
        }
        colors = {v: sorted(signatures.values()).index(signatures[v]) for v in graph}
    actual = graphs.label_nodes(graph, "wl", **LABELS)
    assert group_by_color(actual) == group_by_color(colors)
    degrees = [graph.degree[v] for v in sorted(graph, key=actual.get)]
    assert degrees == sorted(degrees)


@pytest.mark.parametrize(("dtype", "noise"), [(float, 1e-14), (np.float32, 3e-7)])
def test_values_that_differ_by_rounding_tie(rng, dtype, noise):
    molecules = load_data_set("MUTAG").graphs[:30]

    def label_by_noisy_degree(graph):
        # Multiples of 1/8 lie on the boundaries of rounding to a fixed number of digits.
        return {v: dtype(d / 8 * (1 + noise * rng.uniform(-1, 1))) for v, d in graph.degree}

    compute_fields = functools.partial(graphs.receptive_fields, molecules, 12, 6, **LABELS)
    expected = compute_fields(labeling="degree")
    assert_same_tensors(compute_fields(labeling=label_by_noisy_degree), expected)


@pytest.mark.parametrize(
    "values", [[1.0, 1 + 1e-8, 2], [10**30, 10**30 + 1, 10**30 + 2], "abc", [(0, 5), (1,), (1, 0)]]
)
def test_greater_values_come_first(values):
    def label_by_values(graph):
        return dict(enumerate(values))

    assert graphs.select_nodes(nx.empty_graph(3), 3, 1, labeling=label_by_values) == [2, 1, 0]


@pytest.mark.parametrize(
    ("labeling", "error", "message"),
    [
        ("katz", ValueError, "one of 'wl', 'degree'"),
        (lambda g: [1, 2, 3], TypeError, "a mapping from nodes to values; got list"),
        (lambda g: {"a": 1}, ValueError, "no value for node 'b' of graph 1"),
        (lambda g: dict.fromkeys(g, np.nan), ValueError, "nan for node 'a' of graph 1"),
        (lambda g: {v: [v] for v in g}, TypeError, "values for graph 1 cannot be ordered"),
        (lambda g: {"a": 0.5, "b": "x", "c": 1}, ValueError, "values for graph 1 cannot be ord"),
    ],
)
def test_invalid_labelings_raise(labeling, error, message):
    with pytest.raises(error, match=message):
        graphs.receptive_fields([nx.Graph(), nx.path_graph("abc")], 2, 2, labeling=labeling)


def test_shortest_paths_on_a_huge_graph_raise():
    graph = nx.empty_graph(400_000)
    graph.add_edges_from(nx.complete_graph(720).edges)
    with pytest.raises(ValueError, match=r"1.0e\+11 for graph 0; the limit"):
        graphs.label_nodes(graph, "closeness")


def test_the_estimator_is_the_mean_distance_over_all_pairs_of_fields():
    sample = [nx.gnp_random_graph(n, 0.3, seed=n) for n in range(4, 14)]
    distances = graphs.compare_labelings(sample, 5)
    assert set(distances) == set(graphs.LABELINGS)
    assert list(distances.values()) == sorted(distances.values())
    for labeling, distance in distances.items():
        fields = graphs.receptive_fields(sample, 13, 5, labeling=labeling)
        matrices = fields.edges[fields.mask[..., 0]]
        pairs = abs(matrices[:, None] - matrices).sum(axis=(2, 3, 4))
        assert distance == pytest.approx(pairs.mean())


def test_the_estimator_takes_an_encoding_and_many_graphs():
    sample = load_data_set("MUTAG").graphs[:20]
    expected = graphs.compare_labelings(sample, 4, "wl", **LABELS)
    encoding = graphs.Encoding.fit(sample, **LABELS)
    assert graphs.compare_labelings(sample * 60, 4, "wl", encoding=encoding) == expected


def test_the_estimator_prefers_structure_to_noise(rng):
    def label_randomly(graph):
        return {v: rng.random() for v in graph}

    sample = [nx.barabasi_albert_graph(10, 3, seed) for seed in range(50)]
    scores = graphs.compare_labelings(sample, 10, [label_randomly, "degree"])
    assert list(scores) == ["degree", label_randomly]
