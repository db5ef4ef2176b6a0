"""Encoded edges have nonzero channels, and an encoding's description identifies it."""

import dataclasses
import functools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given

from orthoharm import graphs
from orthoharm.tests.graphs.support import assert_same_tensors, tied_graphs


def make_path(node_values):
    graph = nx.path_graph(len(node_values))
    nx.set_node_attributes(graph, dict(enumerate(node_values)), "x")
    return graph


@pytest.mark.parametrize("kind", ["continuous", "standardized", "categorical"])
@given(tied_graphs())
def test_edge_channels_are_nonzero_exactly_at_edges(kind, graph):
    training = nx.Graph([(0, 1, {"x": -1}), (1, 2, {"x": 1})])
    encoding = graphs.Encoding.fit([training], edge_attrs={"x": kind})
    for index, record in enumerate(graph.edges.values()):
        record["x"] = index % 2  # 0 is the mean, and an unknown category
    fields = graphs.receptive_fields([graph], 4, 5, encoding=encoding)
    for field, edges in zip(fields.members(0, graph), fields.edges[0], strict=False):
        expected = nx.to_numpy_array(graph, field, weight=None) != 0
        assert np.array_equal(edges.any(axis=-1), np.pad(expected, (0, 5 - len(field))))

    # Stored models have encodings without the edge markers, and need the same node order.
    unmarked = graphs.Encoding((), (dataclasses.replace(encoding.edges[0], unknown_value=0.0),))
    stored = graphs.receptive_fields([graph], 4, 5, encoding=unmarked)
    assert np.array_equal(stored.slots, fields.slots)


def test_an_encoding_without_edge_channels_rejects_edges():
    encoding = graphs.Encoding.fit([nx.empty_graph(2)], edge_attrs=["x"])
    with pytest.raises(ValueError, match="no edge channels"):
        graphs.receptive_fields([nx.Graph([(0, 1, {"x": 1})])], 2, 2, encoding=encoding)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200, 5e307])
def test_standardization_does_not_depend_on_the_unit(unit):
    graph = make_path([unit, 3 * unit])
    fields = graphs.pad_fields(graph, [[0, 1]], 1, 2, node_attrs={"x": "standardized"})
    assert fields.nodes.ravel() == pytest.approx([-1, 1])


@pytest.mark.parametrize("name", ["categories", "shift", "scale"])
def test_an_attribute_with_a_resized_field_is_rejected(name):
    (attribute,) = graphs.Encoding.fit([make_path([1, 3])], {"x": "standardized"}).nodes
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(attribute, name, (1.0, 2.0, 3.0))
    with pytest.raises(ValueError, match=name):
        dataclasses.replace(attribute, **{name: (1.0, 2.0, 3.0)})


def test_writes_to_constructor_arguments_have_no_effect():
    scale = [2.0]
    attributes = [graphs.Attribute("x", "standardized", shift=[1.0], scale=scale)]
    encoding = graphs.Encoding(attributes)
    scale.append(3.0)
    attributes.clear()
    fields = graphs.pad_fields(make_path([1, 3]), [[0, 1]], 1, 2, encoding=encoding)
    assert fields.nodes.ravel().tolist() == [0, 1]


def test_descriptions_differ_exactly_where_the_channels_do():
    def describe_values(values, kind):
        graphs._encoding._describe_encoding.cache_clear()
        return graphs.Encoding.fit([make_path(values)], {"x": kind}).describe()

    for kind in "categorical", "standardized":
        expected = describe_values([1, 2], kind)
        assert describe_values(np.array([2.0, 1.0]), kind) == expected
        assert describe_values([1, 3], kind) != expected
    assert describe_values([1, 2 + 1e-15], "standardized") == expected


def test_orderings_distinguish_labelings():
    def make_labeling(sign):
        return lambda graph: {node: sign * degree for node, degree in graph.degree}

    def get_orderings():
        labelings = [
            "wl",
            "degree",
            nx.pagerank,
            functools.partial(nx.pagerank, alpha=0.5),
            functools.partial(nx.pagerank, alpha=0.6),
            lambda graph: nx.clustering(graph),
            lambda graph: nx.triangles(graph),
            make_labeling(1),
            make_labeling(-1),
        ]
        path = nx.path_graph(3)
        return [graphs.receptive_fields([path], 1, 1, labeling=x).ordering for x in labelings]

    orderings = get_orderings()
    assert len(set(orderings)) == len(orderings)
    assert get_orderings() == orderings


def test_fields_do_not_depend_on_the_chunk_boundaries():
    graph = nx.gnp_random_graph(9, 0.4, seed=0)
    filler = nx.empty_graph(16_380)  # the graphs around it are in different chunks
    for index, record in enumerate(graph.edges.values()):
        record["x"] = (0.0, -0.0, 1e20)[index % 3]
    options = {"edge_attrs": {"x": "continuous"}}
    alone = graphs.receptive_fields([graph, graph], 9, 5, **options)
    chunked = graphs.receptive_fields([graph, filler, graph], 9, 5, **options)
    assert_same_tensors(chunked.take([0, 2]), alone)
