"""The SIMD type, the table cache, the memory pool and large copies."""

import dataclasses
import gc
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from orthoharm import backend
from orthoharm.backend import memory, simd, tables
from orthoharm.backend.copies import add_arrays, concatenate_vectors, copy_array, pop_unshared
from orthoharm.backend.jit.decorators import jit_kernel
from orthoharm.backend.tables import cache_table, get_table_like, make_readonly
from orthoharm.tests.support import PRECISIONS, assert_close, trace_memory


@jit_kernel
def _apply_vector_operations(a, out, transposed):
    x = simd.load(a, 0)
    y = simd.load(a, 1)
    simd.store(out, 0, x * y - x + simd.splat(a, 2))
    simd.store(out, 1, simd.reduce_sum(x) * y + simd.zero(a))
    simd.store_masked(out, 2 * out.shape[1], 3, simd.load_masked(a, 1, 2))
    simd.transpose(a, 0, 0, transposed, 1, 0)


@PRECISIONS
def test_vector_operations_match_numpy(dtype, rng):
    lane_count = simd.count_lanes(np.dtype(dtype))
    a = rng.random((lane_count, lane_count)).astype(dtype)
    out = simd.allocate_lane_array(3, np.ones(1, dtype))
    out[:] = 7
    transposed = np.zeros((lane_count + 1, lane_count), dtype)
    _apply_vector_operations(a, out, transposed)
    masked_row = np.r_[a[0, 1:3], 0, np.full(lane_count - 3, 7)]
    expected = np.array([a[0] * a[1] - a[0] + a[0, 2], a[0].sum() * a[1], masked_row], dtype)
    assert_close(out, expected, 1e-6)
    assert_close(transposed[1:], a.T, 0)
    assert out.ctypes.data % simd.REGISTER_BYTES == 0


@pytest.fixture
def small_cache(monkeypatch):
    """An empty table cache that holds two tables of 1 MB."""
    monkeypatch.setattr(tables, "CACHE_BYTES", 2_500_000)
    monkeypatch.setattr(tables, "_cache", cache := tables._TableCache())
    return cache


def make_cached_function(wrap=lambda table: table):
    return cache_table(lambda key, size=10**6: wrap(np.full(size, key, np.uint8)))


@pytest.mark.usefixtures("small_cache")
def test_the_table_cache_is_bounded():
    table = make_cached_function()
    first, second = table(1), table(2)
    assert table(1) is first
    table(3)
    assert (table(1) is first, table(2) is second) == (True, False)


@pytest.mark.usefixtures("small_cache")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda table: (1, (table,)),
        lambda table: [table],
        lambda table: {"table": table},
        dataclasses.make_dataclass("Plan", ["table"], slots=True),
    ],
    ids=["tuple", "list", "dict", "dataclass"],
)
def test_all_cached_functions_share_the_bound(wrap):
    references = []

    def record_table(table):
        references.append(weakref.ref(table))
        return wrap(table)

    functions = [make_cached_function(record_table) for _ in range(5)]
    for function in functions:
        function(1)
    assert [reference() is not None for reference in references] == [False] * 3 + [True] * 2


@pytest.mark.usefixtures("small_cache")
def test_a_table_beyond_the_bound_is_not_cached_and_evicts_nothing():
    table = make_cached_function()
    first = table(1)
    assert table(2, size=3 * 10**6) is not table(2, size=3 * 10**6)
    assert table(1) is first


def test_threads_keep_the_table_cache_consistent(small_cache):
    table = make_cached_function()
    keys = list(range(7)) * 50
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda key: table(key)[0], keys)) == keys
    assert small_cache.nbytes == sum(entry.nbytes for entry in small_cache.entries) <= 2_500_000


def test_a_table_is_uploaded_once_and_freed_with_its_original(device):
    table = make_readonly([1.0, 2.0])
    like = device(np.ones(1, np.complex64))
    copy = get_table_like(table, like)
    key = id(table)
    device.assert_close(copy, np.array([1, 2], np.float32))
    assert get_table_like(table, like) is copy
    del table
    gc.collect()
    assert key not in tables._copies


def test_to_device_without_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[gpu\]"'):
        backend.to_device(np.ones(1))


def get_address(x):
    return x.__array_interface__["data"][0]


def test_memory_is_reused_only_when_no_view_is_left():
    first = backend.empty((300, 1001), np.float32)
    first_address = get_address(first)
    view = first[5:].T
    del first
    second = backend.empty((300, 1001), np.float32)
    assert not np.shares_memory(second, view)
    del view
    assert get_address(backend.empty((1001, 300), np.int32)) == first_address
    assert first_address % 64 == 0


def test_the_free_list_is_bounded():
    for size in 2**24 * 1.2 ** np.arange(8):
        blocks = [backend.empty((int(size),), np.uint8) for _ in range(3)]
        del blocks
    block_lists = memory._free_list.blocks_by_size.values()
    free_bytes = sum(len(buffer) for blocks in block_lists for buffer, _ in blocks)
    assert memory.FREE_LIST_BYTES / 2 < free_bytes <= memory.FREE_LIST_BYTES


@pytest.mark.parametrize("is_shared", [False, True])
def test_pop_unshared_copies_only_if_a_view_exists(is_shared):
    arrays = {"x": backend.empty((400, 100), float).reshape(200, 200)}
    arrays["x"][...] = 3
    first_address = get_address(arrays["x"])
    view = arrays["x"][:1] if is_shared else None
    x = pop_unshared(arrays, "x")
    assert (get_address(x) != first_address, x.shape, x.min(), x.max()) == (
        is_shared,
        (200, 200),
        3,
        3,
    )
    assert view is None or not np.shares_memory(x, view)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", ">f8", "i8"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("row_count", [301, 1501], ids=["serial", "parallel"])
def test_large_copies_and_sums_match_numpy(dtype, order, row_count, rng):
    a, b = (x.astype(dtype, order) for x in 100 * rng.random((2, row_count, 299)))
    vectors = [a.ravel(), b[0], b.ravel()]
    results = copy_array(a), add_arrays(a, b), add_arrays(a, b[0]), concatenate_vectors(vectors)
    for x, expected in zip(results, (a, a + b, a + b[0], np.concatenate(vectors)), strict=True):
        np.testing.assert_array_equal(x, expected)
        assert not np.shares_memory(x, a)


def test_released_memory_is_bounded_without_a_further_allocation():
    with trace_memory():
        arrays = [backend.empty((2**24 + 2**20 * i,), np.uint8) for i in range(30)]
        del arrays
        retained_bytes = tracemalloc.get_traced_memory()[0]
    assert memory.FREE_LIST_BYTES / 2 < retained_bytes <= memory.FREE_LIST_BYTES


def test_releasing_memory_runs_no_python_code():
    """Python runs signal handlers only in Python code, and discards what a finalizer raises."""
    array = backend.empty((2**20,), np.uint8)
    expected_address = get_address(array)
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in events
    assert get_address(backend.empty((2**20,), np.uint8)) == expected_address
