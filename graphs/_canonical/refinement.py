"""Ordered partitions of a graph's nodes, and colour refinement.

A partition is an integer array of shape ``(4, nodes)``. A cell is identified by its last position.

- ``partition[ORDER, position]`` is the node at a position.
- ``partition[POSITION, node]`` is the position of a node.
- ``partition[CELL, node]`` is the cell of a node.
- ``partition[FIRST, cell]`` is the first position of a cell.

Only the order of the nodes inside a cell depends on how the graph is numbered.
"""

from typing import NamedTuple

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel

ORDER, POSITION, CELL, FIRST = range(4)
SCRATCH_ROWS = 4
"""The number of rows in the scratch buffer of `refine_partition`."""
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class Adjacency(NamedTuple):
    """An undirected graph in compressed sparse rows, with each edge in both directions."""

    starts: np.ndarray
    """The edges of node u are ``starts[u]`` to ``starts[u + 1] - 1``."""
    neighbors: np.ndarray
    """The target node of each edge."""
    colors: np.ndarray
    """For each edge, the rank of its attributes. Ranks start at 1, and 0 means no edge."""
    weights: np.ndarray
    """For each colour, 2**32 plus a hash of its attributes, so that sums identify multisets."""


@jit_inline
def combine_hash(state: int, value: int) -> int:
    """Hash two integers. A collision can slow a search, but cannot change its result."""
    z = (state ^ value) * _HASH_MULTIPLIER + 1
    return z ^ (z >> 29)


@jit_inline
def _sort_nodes(nodes: np.ndarray, major: np.ndarray, minor: np.ndarray) -> None:
    """Shell sort by ``(major[node], minor[node])``, which is an insertion sort for a few nodes."""
    gap = 1
    while 9 * gap < len(nodes):
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, len(nodes)):
            v = nodes[i]
            j = i
            while j >= gap:
                u = nodes[j - gap]
                if major[u] < major[v] or (major[u] == major[v] and minor[u] <= minor[v]):
                    break
                nodes[j] = u
                j -= gap
            nodes[j] = v
        gap //= 3


@jit_kernel
def partition_by_keys(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """Return the partition into nodes with equal keys, in ascending order of the keys."""
    node_count = len(major)
    partition = np.empty((4, node_count), np.int64)
    order = partition[ORDER]
    for v in range(node_count):
        order[v] = v
    _sort_nodes(order, major, minor)
    last = node_count - 1
    for i in range(node_count - 1, -1, -1):
        v = order[i]
        if major[v] != major[order[last]] or minor[v] != minor[order[last]]:
            last = i
        partition[POSITION, v] = i
        partition[CELL, v] = last
        partition[FIRST, last] = i
    return partition


@jit_inline
def _move_node(partition: np.ndarray, v: int, position: int) -> None:
    """Swap node `v` with the node at `position`."""
    displaced = partition[ORDER, position]
    old_position = partition[POSITION, v]
    partition[ORDER, old_position] = displaced
    partition[POSITION, displaced] = old_position
    partition[ORDER, position] = v
    partition[POSITION, v] = position


@jit_inline
def individualize_node(partition: np.ndarray, v: int) -> int:
    """Move `v` to a singleton cell before the rest of its cell, and return its position."""
    last = partition[CELL, v]
    begin: int = partition[FIRST, last]
    _move_node(partition, v, begin)
    partition[FIRST, last] = begin + 1
    partition[CELL, v] = partition[FIRST, begin] = begin
    return begin


@jit_inline
def _split_cell(partition: np.ndarray, begin: int, last: int, weight: np.ndarray) -> int:
    """Split a cell that is sorted by `weight` where that changes, and return the largest part.

    The part with zero weight comes last and keeps the cell's identifier, so it is not visited.
    """
    order = partition[ORDER]
    largest_cell = last
    largest_span = 0
    while begin <= last:
        end = begin if weight[order[begin]] else last
        while end < last and weight[order[end + 1]] == weight[order[begin]]:
            end += 1
        partition[FIRST, end] = begin
        if end < last:
            for i in range(begin, end + 1):
                partition[CELL, order[i]] = end
        if end - begin >= largest_span:
            largest_cell = end
            largest_span = end - begin
        begin = end + 1
    return largest_cell


@jit_kernel
def refine_partition(
    graph: Adjacency, partition: np.ndarray, begin: int, stop: int, scratch: np.ndarray
) -> tuple[int, int]:
    """Split the cells of `partition` in place until it is equitable, in O(edges log nodes).

    In an equitable partition, the nodes of a cell have the same edge colours to each cell. The
    cells from position `begin` to `stop` are the initial splitters. Nodes with more neighbours in
    earlier cells come first. `scratch` has shape ``(SCRATCH_ROWS, nodes)``, and its first two rows
    are zero on entry and on exit.

    Return the trace, which is a hash of the refinement, and the number of steps taken.
    """
    order, cell, first = partition[ORDER], partition[CELL], partition[FIRST]
    weight, is_queued, queue, touched = scratch[0], scratch[1], scratch[2], scratch[3]
    node_count = len(order)
    head = tail = 0  # of `queue`, a ring buffer of splitter cells
    trace = 0
    step_count = 0
    while begin < stop:
        last = cell[order[begin]]
        queue[tail] = last
        tail += 1
        is_queued[last] = 1
        begin = last + 1
    while head < tail:
        splitter = queue[head % node_count]
        head += 1
        is_queued[splitter] = 0

        # Sum the weights of each node's edges to the splitter. Negative sums sort first.
        touched_count = 0
        for i in range(first[splitter], splitter + 1):
            u = order[i]
            step_count += 1 + graph.starts[u + 1] - graph.starts[u]
            for edge in range(graph.starts[u], graph.starts[u + 1]):
                v = graph.neighbors[edge]
                edge_weight = graph.weights[graph.colors[edge] - 1] + (u == v)
                trace += combine_hash(combine_hash(splitter, edge_weight), cell[v])
                if first[cell[v]] < cell[v]:  # a singleton cell cannot split
                    if not weight[v]:
                        touched[touched_count] = v
                        touched_count += 1
                    weight[v] -= edge_weight
        _sort_nodes(touched[:touched_count], cell, weight)

        # Split each cell that has touched nodes, and queue its parts.
        i = 0
        while i < touched_count:
            last = cell[touched[i]]
            begin = position = first[last]
            while i < touched_count and cell[touched[i]] == last:
                _move_node(partition, touched[i], position)
                i += 1
                position += 1
            largest_part = _split_cell(partition, begin, last, weight)
            # Hopcroft's rule: the whole cell and all but one of its parts imply the last part.
            implied_part = last if is_queued[last] else largest_part
            while begin <= last:
                part = cell[order[begin]]
                if part != implied_part:
                    queue[tail % node_count] = part
                    tail += 1
                    is_queued[part] = 1
                begin = part + 1
        for i in range(touched_count):
            weight[touched[i]] = 0
    return trace, step_count
