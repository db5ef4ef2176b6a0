"""Blocks: several SIMD vectors that a kernel holds in registers and treats as one value.

The vectors are the rows of the block. Blocks of equal length combine with ``+``, ``-`` and ``*``,
and a vector on the left is broadcast to every row. A block of two rows also serves as a complex
vector. Arguments that set a block's length (`count`, `height`, `width`) must be compile-time
constants. A *span* is a contiguous range of ``array.flat``.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.simd.llvm_ir import (
    FMA_FLAGS,
    MaskedPointer,
    VectorType,
    define_arithmetic,
    emit_broadcast,
    emit_element_pointer,
    emit_load,
    emit_masked_load,
    emit_masked_pointer,
    emit_masked_store,
    emit_row_pointer,
    emit_store,
    emit_vector_pointer,
    get_array_struct,
    register_llvm_type,
)

_SPAN_LAYOUT_TYPE = types.UniTuple(types.intp, 3)  # the `layout` of `gather` and `scatter`


class _BlockType(types.Type):  # type: ignore[misc]
    """The Numba type of `count` vectors of `vector_type`."""

    def __init__(self, vector_type: VectorType, count: int) -> None:
        self.vector_type = vector_type
        self.count = count
        self.llvm_type = ir.ArrayType(vector_type.llvm_type, count)
        super().__init__(f"Block({vector_type}, {count})")


register_llvm_type(_BlockType)


def _define_literal_intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Define an intrinsic whose constant arguments have types with a `literal_value`."""
    return intrinsic(prefer_literal=True)(typer)


def _emit_matrix_pointers(
    context: Any,
    builder: Any,
    array_type: Any,
    array: Any,
    row: Any,
    stride: Any,
    height: int,
    width: int,
) -> list[Any]:
    """Emit the addresses of the rows ``row + i * stride + j``, for i < `height`, j < `width`."""
    starts = (builder.add(row, builder.mul(stride, stride.type(i))) for i in range(height))
    rows = (builder.add(start, start.type(j)) for start in starts for j in range(width))
    return [emit_row_pointer(context, builder, array_type, array, index) for index in rows]


def _emit_block_load(builder: Any, pointers: Iterable[Any]) -> Any:
    return cgutils.pack_array(builder, [emit_load(builder, pointer) for pointer in pointers])


@_define_literal_intrinsic
def load_matrix(_: Any, array: Any, row: Any, stride: Any, height: Any, width: Any) -> Any:
    """Return the rows ``row + i * stride + j`` of a lane array, for i < `height`, j < `width`."""
    shape = height.literal_value, width.literal_value

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointers = _emit_matrix_pointers(context, builder, array, args[0], args[1], args[2], *shape)
        return _emit_block_load(builder, pointers)

    block_type = _BlockType(VectorType(array.dtype), shape[0] * shape[1])
    return block_type(array, types.intp, types.intp, height, width), codegen


@_define_literal_intrinsic
def store_matrix(_: Any, array: Any, row: Any, stride: Any, width: Any, block: Any) -> Any:
    """Write `block` to the rows that `load_matrix` reads."""
    shape = block.count // width.literal_value, width.literal_value

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointers = _emit_matrix_pointers(context, builder, array, args[0], args[1], args[2], *shape)
        for vector, pointer in zip(cgutils.unpack_tuple(builder, args[4]), pointers, strict=True):
            emit_store(builder, pointer, vector)

    return types.void(array, types.intp, types.intp, width, block), codegen


@_define_literal_intrinsic
def load(_: Any, array: Any, row: Any, count: Any) -> Any:
    """Return ``array[row : row + count]`` of a lane array."""
    block_type = _BlockType(VectorType(array.dtype), count.literal_value)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        stride = args[1].type(0)
        pointers = _emit_matrix_pointers(
            context, builder, array, args[0], args[1], stride, 1, block_type.count
        )
        return _emit_block_load(builder, pointers)

    return block_type(array, types.intp, count), codegen


@jit_inline
def store(array: np.ndarray, row: int, block: Any) -> None:
    """Write `block` to consecutive rows of a lane array, starting at `row`."""
    store_matrix(array, row, 1, 1, block)


@_define_literal_intrinsic
def load_flat(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Return `count` consecutive vectors of any array, starting at ``array.flat[index]``."""
    vector_type = VectorType(array.dtype)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        offsets = (args[1].type(j * vector_type.lane_count) for j in range(count.literal_value))
        pointers = (
            emit_vector_pointer(context, builder, array, args[0], args[1], offset)
            for offset in offsets
        )
        return _emit_block_load(builder, pointers)

    return _BlockType(vector_type, count.literal_value)(array, types.intp, count), codegen


@_define_literal_intrinsic
def zero(_: Any, array: Any, count: Any) -> Any:
    """Return a block of `count` vectors of zeros with the dtype of `array`."""
    block_type = _BlockType(VectorType(array.dtype), count.literal_value)
    return block_type(array, count), lambda *_: block_type.llvm_type(None)


def _emit_identity(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """A block and a tuple of vectors have the same LLVM type."""
    return args[0]


@_define_literal_intrinsic
def stack(_: Any, vectors: Any) -> Any:
    """Return the tuple `vectors` as a block."""
    return _BlockType(vectors.dtype, vectors.count)(vectors), _emit_identity


@_define_literal_intrinsic
def unstack(_: Any, block: Any) -> Any:
    """Return the rows of `block` as a tuple of vectors."""
    return types.UniTuple(block.vector_type, block.count)(block), _emit_identity


def _emit_outer_product(
    builder: Any, scalar_pointers: Iterable[Any], block_type: _BlockType, block: Any
) -> Any:
    llvm_type = block_type.vector_type.llvm_type
    factors = (emit_broadcast(builder, llvm_type, builder.load(x)) for x in scalar_pointers)
    rows = cgutils.unpack_tuple(builder, block)
    products = [builder.fmul(factor, row, flags=FMA_FLAGS) for factor in factors for row in rows]
    return cgutils.pack_array(builder, products)


@_define_literal_intrinsic
def outer(_: Any, array: Any, index: Any, stride: Any, count: Any, block: Any) -> Any:
    """Return the blocks ``array.flat[index + i * stride] * block`` for i < `count`, as one."""
    factor_count = count.literal_value

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        offsets = (builder.mul(args[2], args[2].type(i)) for i in range(factor_count))
        pointers = (
            emit_element_pointer(context, builder, array, args[0], args[1], 1, offset)
            for offset in offsets
        )
        return _emit_outer_product(builder, pointers, block, args[4])

    result_type = _BlockType(block.vector_type, factor_count * block.count)
    return result_type(array, types.intp, types.intp, count, block), codegen


@_define_literal_intrinsic
def outer_at(_: Any, array: Any, starts: Any, offset: Any, block: Any) -> Any:
    """Return the blocks ``array.flat[start + offset] * block`` for the tuple `starts`, as one."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        # A list, so that bounds checks come first: one between a product and its sum prevents FMA.
        pointers = [
            emit_element_pointer(context, builder, array, args[0], start, 1, args[2])
            for start in cgutils.unpack_tuple(builder, args[1])
        ]
        return _emit_outer_product(builder, pointers, block, args[3])

    result_type = _BlockType(block.vector_type, starts.count * block.count)
    return result_type(array, starts, types.intp, block), codegen


@_define_literal_intrinsic
def load_offsets(_: Any, table: Any, first_row: Any, column: Any, scale: Any, count: Any) -> Any:
    """Return ``scale * table[first_row : first_row + count, column]`` as a tuple of integers.

    Rows beyond the end of `table` repeat its last row.
    """

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        table_value, first_row_value, column_value, scale_value = args[:4]
        shape = get_array_struct(context, builder, table, table_value).shape
        height, width = cgutils.unpack_tuple(builder, shape)
        offsets = []
        for i in range(count.literal_value):
            row = builder.add(first_row_value, height.type(i))
            last_row = builder.sub(height, height.type(1))
            row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
            pointer = emit_element_pointer(
                context, builder, table, table_value, builder.mul(row, width), 1, column_value
            )
            offsets.append(builder.mul(builder.load(pointer), scale_value))
        return cgutils.pack_array(builder, offsets)

    result_type = types.UniTuple(types.intp, count.literal_value)
    return result_type(table, types.intp, types.intp, types.intp, count), codegen


def _emit_span_pointers(
    context: Any, builder: Any, array_type: Any, args: Any, width: int
) -> Iterator[Any]:
    """Emit the address of each vector of `load_spans`. The last of a span is a `MaskedPointer`."""
    array, starts, offset, length = args[:4]
    lane_count = VectorType(array_type.dtype).lane_count
    remainder = builder.sub(length, length.type((width - 1) * lane_count))
    for start in cgutils.unpack_tuple(builder, starts):
        for j in range(width):
            vector_offset = builder.add(offset, offset.type(j * lane_count))
            if j < width - 1:
                yield emit_vector_pointer(context, builder, array_type, array, start, vector_offset)
            else:
                yield emit_masked_pointer(
                    context, builder, array_type, array, start, remainder, vector_offset
                )


@_define_literal_intrinsic
def load_spans(_: Any, array: Any, starts: Any, offset: Any, length: Any, width: Any) -> Any:
    """Return the `length` elements from ``array.flat[start + offset]``, for the tuple `starts`.

    Each span takes `width` rows of the block, and must end within the last of them.
    """

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vectors = []
        for pointer in _emit_span_pointers(context, builder, array, args, width.literal_value):
            if isinstance(pointer, MaskedPointer):
                vectors.append(emit_masked_load(builder, pointer))
            else:
                vectors.append(emit_load(builder, pointer))
        return cgutils.pack_array(builder, vectors)

    result_type = _BlockType(VectorType(array.dtype), starts.count * width.literal_value)
    return result_type(array, starts, types.intp, types.intp, width), codegen


@_define_literal_intrinsic
def store_spans(_: Any, array: Any, starts: Any, offset: Any, length: Any, block: Any) -> Any:
    """Write `block` to the spans that `load_spans` reads."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointers = _emit_span_pointers(context, builder, array, args, block.count // starts.count)
        for vector, pointer in zip(cgutils.unpack_tuple(builder, args[4]), pointers, strict=True):
            if isinstance(pointer, MaskedPointer):
                emit_masked_store(builder, pointer, vector)
            else:
                emit_store(builder, pointer, vector)

    return types.void(array, starts, types.intp, types.intp, block), codegen


def _emit_indexed_pointers(
    context: Any, builder: Any, array_type: Any, table_type: Any, args: Any, count: int
) -> Iterator[MaskedPointer]:
    """Emit the address of each span of `gather`, and yield it inside the branch ``entry >= 0``."""
    array, table, index, layout = args[:4]
    start, stride, length = cgutils.unpack_tuple(builder, layout)
    for i in range(count):
        table_index = builder.add(index, index.type(i))
        pointer = emit_element_pointer(context, builder, table_type, table, table_index, 1)
        entry = builder.load(pointer)
        with builder.if_then(builder.icmp_signed(">=", entry, entry.type(0)), likely=True):
            span_start = builder.add(start, builder.mul(entry, stride))
            yield emit_masked_pointer(context, builder, array_type, array, span_start, length)


@_define_literal_intrinsic
def gather(_: Any, array: Any, table: Any, index: Any, layout: Any, count: Any) -> Any:
    """Return one row for each entry of ``table.flat[index : index + count]``.

    With `layout` = (start, stride, length), the row of an entry is
    ``simd.load_masked(array, start + entry * stride, length)``, or zeros if the entry is negative.
    """
    block_type = _BlockType(VectorType(array.dtype), count.literal_value)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        zeros = block_type.vector_type.llvm_type(None)
        slots = [cgutils.alloca_once_value(builder, zeros) for _ in range(block_type.count)]
        pointers = _emit_indexed_pointers(context, builder, array, table, args, block_type.count)
        for i, pointer in enumerate(pointers):
            builder.store(emit_masked_load(builder, pointer), slots[i])
        return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

    return block_type(array, table, types.intp, _SPAN_LAYOUT_TYPE, count), codegen


@_define_literal_intrinsic
def scatter(
    _: Any, array: Any, table: Any, index: Any, layout: Any, accumulate: Any, block: Any
) -> Any:
    """Write `block` to the spans that `gather` reads, or add it if the constant `accumulate`."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = cgutils.unpack_tuple(builder, args[5])
        pointers = _emit_indexed_pointers(context, builder, array, table, args, block.count)
        for i, pointer in enumerate(pointers):
            row = rows[i]
            if accumulate.literal_value:
                row = builder.fadd(emit_masked_load(builder, pointer), row)
            emit_masked_store(builder, pointer, row)

    return types.void(array, table, types.intp, _SPAN_LAYOUT_TYPE, accumulate, block), codegen


@_define_literal_intrinsic
def add_rows(_: Any, vector: Any, block: Any) -> Any:
    """Return `vector` plus the sum of the rows of `block`."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        total = args[0]
        for row in cgutils.unpack_tuple(builder, args[1]):
            total = builder.fadd(total, row, flags=FMA_FLAGS)
        return total

    return vector(vector, block), codegen


@jit_inline
def multiply_by_i(z: Any) -> Any:
    """Return ``1j * z`` for a block of the real and the imaginary part."""
    real, imaginary = unstack(z)
    return stack((simd.negative(imaginary), real))


@jit_inline
def conjugate(z: Any) -> Any:
    """Return the complex conjugate of a block of the real and the imaginary part."""
    real, imaginary = unstack(z)
    return stack((real, simd.negative(imaginary)))


def make_linear_map(matrix: np.ndarray) -> Callable[..., Any]:
    """Return an intrinsic for ``matrix @ block``, in which entries 0 and 1 cost no products."""

    @_define_literal_intrinsic
    def apply_matrix(_: Any, block: Any) -> Any:
        def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
            emit_sum = functools.partial(builder.fadd, flags=FMA_FLAGS)
            vectors = cgutils.unpack_tuple(builder, args[0])
            rows = []
            for factors in matrix.tolist():
                # A term with factor 1 comes first, so that every product fuses with an addition.
                pairs = sorted(zip(factors, vectors, strict=True), key=lambda pair: pair[0] != 1)
                terms = [
                    builder.fmul(vector.type(factor), vector, flags=FMA_FLAGS)
                    for factor, vector in pairs
                    if factor
                ]
                rows.append(functools.reduce(emit_sum, terms))
            return cgutils.pack_array(builder, rows)

        return _BlockType(block.vector_type, len(matrix))(block), codegen

    return apply_matrix


def _accepts_operands(left: Any, right: Any) -> bool:
    return isinstance(right, _BlockType) and left in (right, right.vector_type)


def _emit_arithmetic(
    builder: Any, emit_operation: Any, left_type: Any, right_type: Any, left: Any, right: Any
) -> Any:
    if left_type == right_type:
        left_rows = cgutils.unpack_tuple(builder, left)
    else:
        left_rows = [left] * right_type.count
    right_rows = cgutils.unpack_tuple(builder, right)
    return cgutils.pack_array(builder, list(map(emit_operation, left_rows, right_rows)))


define_arithmetic(_accepts_operands, _emit_arithmetic)
