"""Automorphisms, found by completing partitions at random and verified edge by edge.

The random choices affect only how many are found, and so how much of a search is pruned. Orbits
are stored as a union-find forest, in which ``orbits[node]`` is the parent of a node.
"""

import numpy as np

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.graphs._canonical.refinement import (
    CELL,
    ORDER,
    SCRATCH_ROWS,
    Adjacency,
    combine_hash,
    individualize_node,
    refine_partition,
)

MARKS = 0
"""A row of the scratch buffer of `refine_partition` that is zero between calls."""
IMAGE = 3
"""A row of the same buffer that may hold any values between calls."""
_AUTOMORPHISM_ATTEMPTS = 6


@jit_inline
def preserves_edges(graph: Adjacency, u: int, image: np.ndarray, marks: np.ndarray) -> bool:
    """Return whether the permutation `image` maps the edges of `u` to the edges of ``image[u]``."""
    starts = graph.starts
    v = image[u]
    is_preserved: bool = starts[u + 1] - starts[u] == starts[v + 1] - starts[v]
    for edge in range(starts[v], starts[v + 1]):
        marks[graph.neighbors[edge]] = graph.colors[edge]
    for edge in range(starts[u], starts[u + 1]):
        is_preserved &= marks[image[graph.neighbors[edge]]] == graph.colors[edge]
    for edge in range(starts[v], starts[v + 1]):
        marks[graph.neighbors[edge]] = 0
    return is_preserved


@jit_kernel
def complete_partition(
    graph: Adjacency, partition: np.ndarray, scratch: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, int]:
    """Individualise random nodes of a copy of `partition` until all its cells are singletons.

    Return the order of the nodes and a hash of the refinement traces. The step counter
    ``steps[0]`` is incremented, and also seeds the choices.
    """
    leaf = partition.copy()
    signature = 0
    for i in range(leaf.shape[1]):
        cell_size = leaf[CELL, leaf[ORDER, i]] + 1 - i
        if cell_size > 1:
            individualize_node(leaf, leaf[ORDER, i + combine_hash(steps[0], i) % cell_size])
            trace, step_count = refine_partition(graph, leaf, i, i + 1, scratch)
            signature = combine_hash(signature, trace)
            steps[0] += 4 + 2 * step_count
    return leaf[ORDER], signature


@jit_kernel
def merge_orbits(
    graph: Adjacency,
    source_order: np.ndarray,
    target_order: np.ndarray,
    orbits: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Return whether mapping `source_order` to `target_order` is an automorphism.

    If it is, unite the nodes of each of its cycles in `orbits`.
    """
    node_count = len(source_order)
    image = scratch[IMAGE]
    for i in range(node_count):
        image[source_order[i]] = target_order[i]
    for u in range(node_count):
        if not preserves_edges(graph, u, image, scratch[MARKS]):
            return False
    for u in range(node_count):
        unite_sets(u, image[u], orbits)
    return True


@jit_inline
def find_representative(v: int, parents: np.ndarray) -> int:
    """Return the smallest node in the set of `v`, in the union-find forest `parents`."""
    while parents[v] != v:
        parents[v] = parents[parents[v]]
        v = parents[v]
    return v


@jit_inline
def unite_sets(u: int, v: int, parents: np.ndarray) -> None:
    """Unite the sets of `u` and `v` in the union-find forest `parents`."""
    u = find_representative(u, parents)
    v = find_representative(v, parents)
    parents[max(u, v)] = min(u, v)


@jit_kernel
def find_orbits(graph: Adjacency, partition: np.ndarray, orbits: np.ndarray) -> None:
    """Unite in `orbits` the nodes that a few random automorphisms map to each other."""
    node_count = len(orbits)
    equitable = partition.copy()
    scratch = np.zeros((SCRATCH_ROWS, node_count), np.int64)
    refine_partition(graph, equitable, np.int64(0), node_count, scratch)
    steps = np.zeros(1, np.int64)
    reference = complete_partition(graph, equitable, scratch, steps)[0]
    for _ in range(_AUTOMORPHISM_ATTEMPTS):
        leaf = complete_partition(graph, equitable, scratch, steps)[0]
        merge_orbits(graph, reference, leaf, orbits, scratch)
