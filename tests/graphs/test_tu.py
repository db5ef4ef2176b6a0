"""The TU format, as it is published and as editors and spreadsheets save it."""

import re
import zipfile

import numpy as np
import pytest

from orthoharm import graphs
from orthoharm.tests.graphs.support import load_data_set

FILES = {
    "A": "1, 2\n2, 1\n2, 3\n3, 2\n5, 5\n",
    "graph_indicator": "1\n1\n1\n2\n2\n",
    "graph_labels": "7\n-1\n",
    "node_labels": "0\n3\n0\n1\n1\n",
    "node_attributes": "0.5, 1\n1.5, 2\n2.5, 3\n3.5, 4\n4.5, 5\n",
    "edge_labels": "1\n1\n2\n2\n0\n",
    "edge_attributes": "0.25\n0.25\n-1\n-1\n8\n",
}


def write_data_set(directory, **changes):
    for part, text in (FILES | changes).items():
        if text is not None:
            (directory / f"TOY_{part}.txt").write_bytes(text.encode())
    return directory


def assert_is_toy(data):
    assert (data.labels.tolist(), data.classes, data.targets) == ([1, 0], (-1, 7), None)
    assert [list(graph.nodes(data="label")) for graph in data.graphs] == [
        [(0, 0), (1, 3), (2, 0)],
        [(0, 1), (1, 1)],
    ]
    assert data.graphs[1].nodes[0]["attributes"] == (3.5, 4)
    assert [list(graph.edges(data=True)) for graph in data.graphs] == [
        [(0, 1, {"label": 1, "attributes": 0.25}), (1, 2, {"label": 2, "attributes": -1})],
        [(1, 1, {"label": 0, "attributes": 8})],
    ]


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: text.replace("\n", "\n \n", 1) + "\n \n\n",
        lambda text: text.replace(", ", ","),
        lambda text: text.replace(", ", "\t"),
        lambda text: text.replace(", ", ";"),
        lambda text: text.replace("\n", ",,\n") + ",,,\n",
        lambda text: text.replace(", ", " ,  ").replace("\n", " \n  "),
        lambda text: re.sub(r"[-\d.]+", r'"\g<0>"', text.replace(", ", ",")),
        lambda text: re.sub(r"[-\d.]+", lambda number: f"{float(number[0]):e}", text),
    ],
)
def test_text_format_variants_are_read(tmp_path, reformat):
    assert_is_toy(
        graphs.read_tu(write_data_set(tmp_path, **{k: reformat(x) for k, x in FILES.items()}))
    )


def test_a_zip_and_its_extracted_directory_are_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "toy.zip", "w") as archive:
        archive.writestr("__MACOSX/TOY/._TOY_A.txt", b"\0")
        for part, text in FILES.items():
            archive.writestr(f"TOY//TOY_{part}.txt", text)
        archive.extractall(tmp_path / "unpacked")
    assert_is_toy(graphs.read_tu(tmp_path / "toy.zip"))
    assert_is_toy(graphs.read_tu(str(tmp_path / "unpacked")))


def test_edges_may_be_listed_once_or_often_in_any_order(tmp_path):
    edges = {"edge_labels": "0\n2\n1\n2\n", "edge_attributes": "8\n-1\n.25\n-1\n"}
    assert_is_toy(graphs.read_tu(write_data_set(tmp_path, A="5,5\n3,2\n1,2\n3,2\n", **edges)))


def test_text_labels_targets_and_graphs_without_nodes_or_edges(tmp_path):
    no_edges = {"A": "", "edge_labels": None, "edge_attributes": None}
    graph_tables = {"graph_labels": "toxic\nnot toxic\ntoxic\n", "graph_attributes": "1\n2\n3.5\n"}
    data = graphs.read_tu(
        write_data_set(tmp_path, graph_indicator="3\n1\n3\n1\n1\n", **no_edges, **graph_tables)
    )
    assert (data.labels.tolist(), data.classes) == ([1, 0, 1], ("not toxic", "toxic"))
    assert data.targets.tolist() == [[1], [2], [3.5]]
    labels = [[label for _, label in graph.nodes(data="label")] for graph in data.graphs]
    assert labels == [[3, 1, 1], [], [0, 0]]


@pytest.mark.parametrize(
    ("part", "text", "cause"),
    [
        ("A", "1, 2\n2, 6\n", "line 2 has node 6, but the last is 5"),
        ("A", "0, 1\n", "line 1 has 0, 1, but numbering is 1, 2"),
        ("A", "1, 2\n3, 4\n", "line 2 joins graph 1 to graph 2"),
        ("A", "1, 2, 3\n", "a line needs 2 numbers, and has 3"),
        ("A", "1, 2\n2\n", "line 2 is '2'; each line needs equally many"),
        ("A", "from, to\n1, 2\n", "line 1 is 'from, to'"),
        ("graph_indicator", None, "the file is missing"),
        ("graph_indicator", "1\n1.5\n", "line 2 has 1.5"),
        ("graph_labels", "1\n", "1 lines for 2 graphs"),
        ("graph_labels", "1\nnan\n", "line 2 has NaN"),
        ("node_labels", "1\n2\n", "2 lines for 5 nodes"),
        ("node_attributes", "1\n2\n3, 4\n5\n6\n", "line 3 is '3, 4'"),
        ("edge_labels", "1\n2\n0\n", "3 lines for 5 lines of TOY_A.txt"),
        ("edge_labels", "1\n1\n2\n1\n0\n", "lines 3 and 4 differ, but are for the same edge"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, part, text, cause):
    with pytest.raises(ValueError, match=rf"TOY_{part}\.txt in .*{cause}"):
        graphs.read_tu(write_data_set(tmp_path, **{part: text}))


def test_file_names_in_upper_case(tmp_path):
    (directory := tmp_path / "TOY").mkdir()
    for path in list(write_data_set(directory).iterdir()):
        path.rename(path.with_name(path.name.upper()))
    assert_is_toy(graphs.read_tu(directory))
    assert_is_toy(graphs.read_tu(tmp_path))


def test_a_zip_with_two_versions_of_a_file_or_a_wrong_checksum(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "toy.zip", "w") as archive:
        for part, text in FILES.items():
            archive.writestr(f"TOY_{part}.txt", text)
    (damaged := tmp_path / "damaged.zip").write_bytes(path.read_bytes().replace(b"3.5,", b"3.6,"))
    with pytest.raises(ValueError, match=r"damaged\.zip .*CRC"):
        graphs.read_tu(damaged)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("TOY_graph_labels.TXT", "1\n2\n")
    with pytest.raises(ValueError, match=r"both TOY_graph_labels\.txt and TOY_graph_labels\.TXT"):
        graphs.read_tu(path)


@pytest.mark.parametrize("separator", [", ", " "])
def test_ragged_labels_are_tuples(separator, tmp_path):
    tables = {"node_labels": "0,0\n0,0,7,1\n3\n1,1\n1,1\n", "edge_labels": "1,2\n1,2\n2\n2\n0\n"}
    data = graphs.read_tu(
        write_data_set(tmp_path, **{k: x.replace(",", separator) for k, x in tables.items()})
    )
    assert [x for _, x in data.graphs[0].nodes(data="label")] == [(0, 0), (0, 0, 7, 1), (3,)]
    assert [x for *_, x in data.graphs[0].edges(data="label")] == [(1, 2), (2,)]
    assert graphs.Encoding.fit(data.graphs, ["label"], ["label"]).node_channels == 4


@pytest.mark.parametrize("arcs", ["3, 4\n4, 3\n", "4, 3\n3, 4\n"])
def test_attributes_that_depend_on_the_direction(arcs, tmp_path):
    tables = {"graph_indicator": "1\n1\n2\n2\n2\n", "edge_labels": None}
    path = write_data_set(
        tmp_path, A=f"{arcs}2, 1\n", edge_attributes="-1.5, 2\n1.5, -2\n7, 8\n", **tables
    )
    first, second = graphs.read_tu(path).graphs
    arc = (0, 1) if arcs.startswith("3") else (1, 0)
    directed = {arc: (-1.5, 2), arc[::-1]: (1.5, -2)}
    assert second.edges[0, 1] == {"attributes": (1.5, -2), "directed_attributes": directed}
    assert first.edges[0, 1] == {"attributes": (7, 8), "directed_attributes": {(1, 0): (7, 8)}}
    write_data_set(tmp_path, A=f"{arcs}3, 4\n", edge_attributes="1\n2\n3\n", **tables)
    with pytest.raises(ValueError, match=r"and 3 differ, .* no parallel edges"):
        graphs.read_tu(path)


def test_paths_without_a_data_set_raise(tmp_path):
    with pytest.raises(FileNotFoundError):
        graphs.read_tu(tmp_path / "absent.zip")
    with pytest.raises(ValueError, match=r"one file named NAME_A\.txt; found none"):
        graphs.read_tu(tmp_path)
    with pytest.raises(ValueError, match="neither a directory nor a valid zip archive"):
        graphs.read_tu(write_data_set(tmp_path) / "TOY_A.txt")


@pytest.mark.parametrize(
    ("name", "classes", "nodes", "edges"),
    [("MUTAG", [63, 125], 17.93, 19.79), ("IMDB-BINARY", [500, 500], 19.77, 96.53)],
)
def test_published_statistics(name, classes, nodes, edges):
    data = load_data_set(name)
    assert np.bincount(data.labels).tolist() == classes
    means = np.mean([(len(graph), graph.number_of_edges()) for graph in data.graphs], axis=0)
    assert means == pytest.approx([nodes, edges], abs=0.005)
