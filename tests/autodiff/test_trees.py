"""Parameter trees, modules and their state cells."""

from collections import namedtuple

import numpy as np
import pytest

from orthoharm import autodiff
from orthoharm.tests.support import assert_close


class Node(autodiff.Module):
    def __init__(self, **fields):
        vars(self).update(fields)


def test_only_floating_arrays_of_a_module_are_parameters():
    cell = autodiff.State(np.ones(2))
    node = Node(
        w=np.ones(2), more=[{"b": np.array(1.0)}], index=np.arange(2), rate=np.sqrt(2), cell=cell
    )
    doubled = autodiff.tree_map(lambda x: 2 * x, node)
    assert_close(autodiff.tree_leaves(doubled), [np.full(2, 2.0), np.array(2.0)])
    assert (doubled.index is node.index, doubled.rate, doubled.cell) == (True, node.rate, cell)
    assert node.w.tolist() == [1, 1]


def test_a_module_that_appears_twice_is_tied():
    shared = Node(w=np.array(3.0))
    gradient = autodiff.grad(lambda m: m.a.w * m.b.w)(Node(a=shared, b=shared))
    assert gradient.a is gradient.b
    assert gradient.a.w == 6


def test_dicts_are_matched_by_key_and_named_tuples_keep_their_type():
    Point = namedtuple("Point", "x y")
    total = autodiff.tree_map(np.add, {"a": 1, "b": Point(2, 3)}, {"b": (20, 30), "a": 10})
    assert (total["a"], total["b"].y) == (11, 33)
    with pytest.raises(ValueError, match="keys"):
        autodiff.tree_map(np.add, {"a": 1}, {"b": 1})


def test_assign_keeps_the_identity_of_submodules():
    inner = Node(w=np.ones(1))
    outer = Node(parts=[inner], again=inner, v=np.ones(1))
    autodiff.assign(outer, autodiff.tree_map(lambda x: 5 * x, outer))
    assert outer.parts[0] is inner is outer.again
    assert (inner.w, outer.v) == (5, 5)


def test_the_gradient_of_a_raveled_tree_is_its_raveled_gradient(device):
    tree = device({"z": np.array([1 + 2j], np.complex64), "x": np.array([[3.0, 4.0]])})
    vector, unravel = autodiff.ravel(tree)
    device.assert_close(vector, np.array([1.0, 2, 3, 4]))
    device.assert_close(unravel(vector), tree)

    def compute_loss(tree):
        return (tree["z"] ** 2).imag.sum() + tree["x"].prod()

    expected = autodiff.ravel(autodiff.grad(compute_loss)(tree))[0]
    device.assert_close(autodiff.grad(lambda v: compute_loss(unravel(v)))(vector), expected)


def test_a_transferred_copy_has_separate_state(device):
    node = Node(w=np.ones(2), cell=autodiff.State((np.zeros(2), 7)), index=np.arange(2))
    on_device = device(node)
    device.assert_close([on_device.w, on_device.cell.value[0]], [np.ones(2), np.zeros(2)])
    on_host = autodiff.to_host(on_device)
    on_host.cell.value = None
    assert type(on_host.w) is np.ndarray
    assert node.cell.value[1] == on_device.cell.value[1] == 7
