"""Transposition between rows of ordinary arrays and the lanes of a *tile*.

A tile is a lane array that holds one row of a batch in each lane, so that a kernel computes on
``count_lanes(dtype)`` rows at once. The data moves in square blocks of that size, in registers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from orthoharm.backend.simd.llvm_ir import (
    VectorType,
    define_intrinsic,
    emit_element_pointer,
    emit_load,
    emit_row_pointer,
    emit_shuffle,
    emit_store,
    emit_vector_pointer,
    get_array_struct,
    is_c_contiguous,
)
from orthoharm.backend.simd.vector import store, zero


def _emit_interleave(builder: Any, a: Any, b: Any) -> list[Any]:
    lane_count = a.type.count
    indices = [lane // 2 + lane % 2 * lane_count for lane in range(2 * lane_count)]
    low = emit_shuffle(builder, a, b, indices[:lane_count])
    high = emit_shuffle(builder, a, b, indices[lane_count:])
    return [low, high]


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose a square block of vectors by ``log2(len(rows))`` perfect shuffles."""
    half_count = len(rows) // 2
    for _ in range(half_count.bit_length()):
        pairs = zip(rows[:half_count], rows[half_count:], strict=True)
        rows = [row for a, b in pairs for row in _emit_interleave(builder, a, b)]
    return rows


@define_intrinsic
def interleave(_: Any, a: Any, b: Any) -> Any:
    """Return the lanes ``a[0], b[0], a[1], b[1], ...`` as two vectors."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, _emit_interleave(builder, *args))

    return types.UniTuple(a, 2)(a, a), codegen


@define_intrinsic
def load_triples(_: Any, array: Any, row: Any) -> Any:
    """Return the three columns of ``array[row : row + lane_count]``, for an `array` (n, 3)."""
    if not is_c_contiguous(array):
        return None
    vector_type = VectorType(array.dtype)
    count = 3 * vector_type.lane_count

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        index = builder.mul(args[1], args[1].type(3))
        pointer = emit_element_pointer(context, builder, array, args[0], index, count)
        wide_type = ir.VectorType(vector_type.llvm_type.element, count)
        values = emit_load(builder, builder.bitcast(pointer, wide_type.as_pointer()))
        columns = [emit_shuffle(builder, values, values, [*range(k, count, 3)]) for k in range(3)]
        return cgutils.pack_array(builder, columns)

    return types.UniTuple(vector_type, 3)(array, types.intp), codegen


def _emit_block_pointers(
    context: Any, builder: Any, array_type: Any, array: Any, row: Any, column: Any
) -> Iterator[Any]:
    """Emit the address of each row of the square block at ``array[row, column]``."""
    width = builder.extract_value(get_array_struct(context, builder, array_type, array).shape, 1)
    for i in range(VectorType(array_type.dtype).lane_count):
        index = builder.add(builder.mul(builder.add(row, row.type(i)), width), column)
        yield emit_vector_pointer(context, builder, array_type, array, index)


@define_intrinsic
def transpose(
    _: Any, source: Any, row: Any, column: Any, target: Any, target_row: Any, target_column: Any
) -> Any:
    """Transpose the square block at ``source[row, column]`` into `target` at the given corner."""
    if not (is_c_contiguous(source) and is_c_contiguous(target)):
        return None

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        source_pointers = _emit_block_pointers(context, builder, source, *args[:3])
        rows = [emit_load(builder, pointer) for pointer in source_pointers]
        target_pointers = _emit_block_pointers(context, builder, target, *args[3:])
        for vector, pointer in zip(_emit_transpose(builder, rows), target_pointers, strict=True):
            emit_store(builder, pointer, vector)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), codegen


@register_jitable  # type: ignore[untyped-decorator]
def read_tile(rows: np.ndarray, first_row: int, tile: np.ndarray) -> None:
    """Set ``tile[:, lane] = rows[first_row + lane]``. Lanes beyond the last row get zeros."""
    width, lane_count = tile.shape
    if width >= lane_count and first_row + lane_count <= len(rows):
        for start in range(0, width, lane_count):
            column = min(start, width - lane_count)  # the last block overlaps the one before
            transpose(rows, first_row, column, tile, column, 0)
        return
    for column in range(width):
        store(tile, column, zero(tile))
        for lane in range(min(lane_count, len(rows) - first_row)):
            tile[column, lane] = rows[np.uint64(first_row + lane), column]


@register_jitable  # type: ignore[untyped-decorator]
def write_tile(tile: np.ndarray, rows: np.ndarray, first_row: int) -> None:
    """Set ``rows[first_row + lane] = tile[:, lane]``, for the rows that exist."""
    width, lane_count = tile.shape
    if width >= lane_count and first_row + lane_count <= len(rows):
        for start in range(0, width, lane_count):
            column = min(start, width - lane_count)
            transpose(tile, column, 0, rows, first_row, column)
        return
    for column in range(width):
        for lane in range(min(lane_count, len(rows) - first_row)):
            rows[np.uint64(first_row + lane), column] = tile[column, lane]


def _define_block_transfer(*, is_gather: bool) -> Callable[..., Any]:
    """Return an intrinsic for one square block of `gather` or `scatter`, from ``i = column``."""

    @define_intrinsic
    def transfer_block(
        _: Any, array: Any, starts: Any, offset: Any, tile: Any, tile_rows: Any, column: Any
    ) -> Any:
        def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
            array_value, starts_value, offset_value, tile_value, rows_value, column_value = args

            def emit_lookup(table_type: Any, table: Any, index: Any) -> Any:
                pointer = emit_element_pointer(context, builder, table_type, table, index, 1)
                return context.cast(builder, builder.load(pointer), table_type.dtype, types.intp)

            def emit_array_pointer(lane: Any) -> Any:
                start = emit_lookup(starts, starts_value, lane)
                index = builder.add(start, builder.add(offset_value, column_value))
                return emit_vector_pointer(context, builder, array, array_value, index)

            def emit_tile_pointer(i: Any) -> Any:
                row = emit_lookup(tile_rows, rows_value, builder.add(column_value, i))
                return emit_row_pointer(context, builder, tile, tile_value, row)

            emit_source = emit_array_pointer if is_gather else emit_tile_pointer
            emit_target = emit_tile_pointer if is_gather else emit_array_pointer
            indices = [column_value.type(i) for i in range(VectorType(array.dtype).lane_count)]
            rows = _emit_transpose(builder, [emit_load(builder, emit_source(i)) for i in indices])
            # In reverse order, so that the first of several lanes with one start is stored last.
            for i, vector in zip(indices[::-1], rows[::-1], strict=True):
                emit_store(builder, emit_target(i), vector)

        return types.void(array, starts, types.intp, tile, tile_rows, types.intp), codegen

    return transfer_block


_gather_block = _define_block_transfer(is_gather=True)
_scatter_block = _define_block_transfer(is_gather=False)


@register_jitable(_nrt=False)  # type: ignore[untyped-decorator]
def set_gather_offsets(starts: np.ndarray, first_row: int, rows: np.ndarray) -> None:
    """Set ``starts[lane]`` to the flat index of ``rows[first_row + lane]``, or of the last row."""
    for lane in range(len(starts)):
        starts[lane] = min(first_row + lane, len(rows) - 1) * rows.shape[1]


@register_jitable(_nrt=False)  # type: ignore[untyped-decorator]
def gather(
    array: np.ndarray, starts: np.ndarray, offset: int, tile: np.ndarray, tile_rows: np.ndarray
) -> None:
    """Set ``tile[tile_rows[i], lane] = array.flat[starts[lane] + offset + i]`` for all i, lane."""
    width = len(tile_rows)
    lane_count = tile.shape[1]
    if width >= lane_count:
        for column in range(0, width, lane_count):
            _gather_block(array, starts, offset, tile, tile_rows, min(column, width - lane_count))
        return
    for lane in range(lane_count):
        for i in range(width):
            tile[tile_rows[i], lane] = array.flat[starts[lane] + offset + i]


@register_jitable(_nrt=False)  # type: ignore[untyped-decorator]
def scatter(
    array: np.ndarray, starts: np.ndarray, offset: int, tile: np.ndarray, tile_rows: np.ndarray
) -> None:
    """Copy in the opposite direction to `gather`. Of lanes with equal `starts`, the first wins."""
    width = len(tile_rows)
    lane_count = tile.shape[1]
    if width >= lane_count:
        for column in range(0, width, lane_count):
            _scatter_block(array, starts, offset, tile, tile_rows, min(column, width - lane_count))
        return
    for lane in range(lane_count - 1, -1, -1):
        for i in range(width):
            array.flat[starts[lane] + offset + i] = tile[tile_rows[i], lane]
