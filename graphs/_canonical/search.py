"""Canonical order by individualisation and refinement, pruned by twins and automorphisms.

The search is breadth-first, and ends once the first `size` positions are decided. Each level keeps
the partitions whose refinement has the greatest trace. To test whether an automorphism maps one of
them to another, each is completed at random, and the two orders are compared. Twins are nodes
whose exchange is an automorphism, so their order needs no search.

A field is an array of shape ``(1 + size, size)``. Row 0 has its nodes, padded with -1, and the
other rows are the matrix of its edge colours.
"""

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.graphs._canonical.automorphisms import (
    IMAGE,
    MARKS,
    complete_partition,
    find_representative,
    merge_orbits,
    preserves_edges,
    unite_sets,
)
from orthoharm.graphs._canonical.refinement import (
    CELL,
    FIRST,
    ORDER,
    POSITION,
    SCRATCH_ROWS,
    Adjacency,
    individualize_node,
    partition_by_keys,
    refine_partition,
)

_STORAGE_STEPS_PER_NODE = 100
"""The cost of each partition that a level stores after its first, so the budget bounds memory."""


@jit_kernel
def write_field(graph: Adjacency, nodes: np.ndarray, marks: np.ndarray, field: np.ndarray) -> None:
    """Write `nodes` and the edges between them to `field`. `marks` is zero on entry and on exit."""
    for j in range(field.shape[1]):
        field[0, j] = -1
    for i in range(1, len(field)):
        for j in range(field.shape[1]):
            field[i, j] = 0
    for i in range(len(nodes)):
        field[0, i] = nodes[i]
        marks[nodes[i]] = i + 1
    for i in range(len(nodes)):
        for edge in range(graph.starts[nodes[i]], graph.starts[nodes[i] + 1]):
            j = marks[graph.neighbors[edge]]
            if j:
                field[i + 1, j - 1] = graph.colors[edge]
    for i in range(len(nodes)):
        marks[nodes[i]] = 0


@jit_inline
def is_field_before(a: np.ndarray, b: np.ndarray, ranks: np.ndarray) -> bool:
    """Return whether field `a` sorts before `b`: by lower node `ranks`, then by greater colours."""
    for j in range(a.shape[1]):
        if a[0, j] < 0 or b[0, j] < 0:
            if a[0, j] != b[0, j]:
                return bool(b[0, j] < 0)
        elif ranks[a[0, j]] != ranks[b[0, j]]:
            return bool(ranks[a[0, j]] < ranks[b[0, j]])
    for i in range(1, len(a)):
        for j in range(i):
            if a[i, j] != b[i, j]:
                return bool(a[i, j] > b[i, j])
    return False


@jit_kernel
def _find_branch_position(
    graph: Adjacency, partition: np.ndarray, size: int, scratch: np.ndarray
) -> int:
    """Return the first position at which the search must branch, or `size` if there is none.

    Earlier cells consist of twins, and are split into singletons in place.
    """
    order = partition[ORDER]
    image = scratch[IMAGE]
    for v in range(len(order)):
        image[v] = v
    begin = 0
    while begin < size:
        u = order[begin]
        last = partition[CELL, u]
        for i in range(begin + 1, last + 1):
            v = order[i]
            image[u], image[v] = v, u
            if not preserves_edges(graph, u, image, scratch[MARKS]):
                return begin
            image[u], image[v] = u, v
        for i in range(begin, last + 1):
            partition[CELL, order[i]] = partition[FIRST, i] = i
        begin = last + 1
    return size


@jit_kernel
def _split_by_component_size(graph: Adjacency, partition: np.ndarray) -> np.ndarray:
    """Return `partition`, split by the size of each node's component among the tied nodes.

    Refinement cannot distinguish two triangles from a hexagon, and a search would try all their
    orders.
    """
    node_count = partition.shape[1]
    cell, first = partition[CELL], partition[FIRST]
    components = np.empty(node_count, np.int64)
    sizes = np.zeros(node_count, np.int64)
    for u in range(node_count):
        components[u] = u
    for u in range(node_count):
        for edge in range(graph.starts[u], graph.starts[u + 1]):
            v = graph.neighbors[edge]
            if first[cell[u]] < cell[u] and first[cell[v]] < cell[v]:
                unite_sets(u, v, components)
    for u in range(node_count):
        sizes[find_representative(u, components)] += 1
    for u in range(node_count):
        sizes[u] = sizes[find_representative(u, components)]
    refined: np.ndarray = partition_by_keys(cell, sizes)
    return refined


@jit_inline
def _have_same_cell_sizes(a: np.ndarray, b: np.ndarray) -> bool:
    are_same = True
    for i in range(a.shape[1]):
        are_same &= a[CELL, a[ORDER, i]] == b[CELL, b[ORDER, i]]
    return are_same


@jit_kernel
def find_canonical_order(
    graph: Adjacency, initial: np.ndarray, size: int, steps: np.ndarray, step_limit: int
) -> np.ndarray:
    """Return the first `size` nodes of a canonical order that refines the partition `initial`.

    The subgraph that they induce, in this order, does not depend on the numbering of `graph`. The
    work is added to ``steps[0]``. If that exceeds `step_limit`, the result is invalid.
    """
    node_count = initial.shape[1]
    scratch = np.zeros((SCRATCH_ROWS, node_count), np.int64)
    steps[0] += refine_partition(graph, initial, np.int64(0), node_count, scratch)[1]
    if _find_branch_position(graph, initial, size, scratch) == size:
        return initial[ORDER, :size]
    root = _split_by_component_size(graph, initial)
    steps[0] += refine_partition(graph, root, np.int64(0), node_count, scratch)[1]

    fields = np.empty((2, 1 + size, size), np.int32)  # the best field so far, and a candidate
    orbits = np.empty(node_count, np.int64)
    best_order: np.ndarray = root[ORDER, :size]
    has_best = False
    level = [root]
    while level:
        # An empty list of (partition, leaf, signature, parent index), whose type Numba can infer.
        children = [(root, best_order, node_count, node_count) for _ in range(0)]
        max_trace = 0
        for parent_index, parent in enumerate(level):
            begin = _find_branch_position(graph, parent, size, scratch)
            if begin == size:
                write_field(graph, parent[ORDER, :size], scratch[MARKS], fields[int(has_best)])
                if not has_best or is_field_before(fields[1], fields[0], initial[CELL]):
                    best_order = parent[ORDER, :size]
                    has_best = True
                    write_field(graph, best_order, scratch[MARKS], fields[0])
                continue

            # Branch on one node of each known orbit in the cell that starts at `begin`.
            for v in range(node_count):
                orbits[v] = v
            last = parent[CELL, parent[ORDER, begin]]
            for v in range(node_count):
                if not begin <= parent[POSITION, v] <= last or find_representative(v, orbits) < v:
                    continue
                if steps[0] > step_limit:
                    return best_order
                child = parent.copy()
                position = individualize_node(child, v)
                trace, step_count = refine_partition(graph, child, position, begin + 1, scratch)
                steps[0] += node_count + step_count + len(children)
                if children and trace < max_trace:
                    continue
                if trace > max_trace:
                    children.clear()
                max_trace = trace

                # Keep the child unless an automorphism maps it to a stored one.
                leaf, signature = complete_partition(graph, child, scratch, steps)
                matching_parent = -1
                for other, other_leaf, other_signature, other_parent in children:
                    if (
                        signature == other_signature
                        and _have_same_cell_sizes(child, other)
                        and merge_orbits(graph, leaf, other_leaf, orbits, scratch)
                    ):
                        matching_parent = other_parent
                        break
                if matching_parent < 0:
                    steps[0] += _STORAGE_STEPS_PER_NODE * node_count if children else 0
                    children.append((child, leaf, signature, parent_index))
                elif matching_parent != parent_index:  # the two parents are equivalent too
                    break
        level = [entry[0] for entry in children]
    return best_order
