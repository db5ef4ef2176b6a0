"""Loads, stores and arithmetic on vectors of floats as wide as the CPU's registers, in kernels.

LLVM does not vectorise register-blocked loops by itself. A kernel keeps its data in *lane arrays*
of shape ``(row_count, count_lanes(dtype))``, moves rows with `load` and `store`, and computes with
``+``, ``-`` and ``*``. A scalar on the left is broadcast to all lanes, and a product added to a
vector becomes one fused multiply-add. ``NUMBA_BOUNDSCHECK=1`` checks every access.

Arrays are in C order. A `row` counts vectors, and an `index` counts elements of ``array.flat``.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from orthoharm.backend.simd.llvm_ir import (
    INT32,
    REGISTER_BYTES,
    VectorType,
    define_arithmetic,
    define_intrinsic,
    emit_broadcast,
    emit_call,
    emit_element_pointer,
    emit_load,
    emit_masked_load,
    emit_masked_pointer,
    emit_masked_store,
    emit_prefix_mask,
    emit_row_pointer,
    emit_shuffle,
    emit_store,
    get_array_struct,
    is_c_contiguous,
)

# The arguments of llvm.prefetch after the address.
_PREFETCH_FOR_READING = INT32(0)
_PREFETCH_INTO_L2 = INT32(2)
_PREFETCH_DATA = INT32(1)


def count_lanes(dtype: np.dtype) -> int:
    """Return the number of elements of `dtype` in one vector. Kernels call `get_lane_count`."""
    return REGISTER_BYTES // dtype.itemsize


@define_intrinsic
def get_lane_count(_: Any, array: Any) -> Any:
    """Return ``count_lanes(array.dtype)`` as a compile-time constant, which `itemsize` is not."""
    lane_count = VectorType(array.dtype).lane_count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, lane_count)


@register_jitable  # type: ignore[untyped-decorator]
def allocate_lane_array(row_count: int, like: np.ndarray) -> np.ndarray:
    """Return an uninitialised lane array with the dtype of `like`, aligned to `REGISTER_BYTES`."""
    lane_count = REGISTER_BYTES // like.itemsize
    buffer = np.empty((row_count + 1) * lane_count, like.dtype)
    start = -np.intp(buffer.ctypes.data) % REGISTER_BYTES // like.itemsize
    return buffer[start : start + row_count * lane_count].reshape(row_count, lane_count)


@define_intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """Return the vector in `row` of a lane array."""
    if not is_c_contiguous(array):
        return None

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit_load(builder, emit_row_pointer(context, builder, array, *args))

    return VectorType(array.dtype)(array, types.intp), codegen


@define_intrinsic
def store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """Write `vector` to `row` of a lane array."""
    if not (is_c_contiguous(array) and array.mutable):
        return None

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_store(builder, emit_row_pointer(context, builder, array, *args[:2]), args[2])

    return types.void(array, types.intp, VectorType(array.dtype)), codegen


@define_intrinsic
def load_masked(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Return ``array.flat[index : index + count]``, padded with zeros. `count` must be positive."""
    if not is_c_contiguous(array):
        return None

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit_masked_load(builder, emit_masked_pointer(context, builder, array, *args))

    return VectorType(array.dtype)(array, types.intp, types.intp), codegen


@define_intrinsic
def store_masked(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes of `vector` to ``array.flat[index : index + count]``."""
    if not (is_c_contiguous(array) and array.mutable):
        return None

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        target = emit_masked_pointer(context, builder, array, args[0], args[1], args[2])
        emit_masked_store(builder, target, args[3])

    return types.void(array, types.intp, types.intp, VectorType(array.dtype)), codegen


@define_intrinsic
def splat(_: Any, array: Any, index: Any) -> Any:
    """Return ``array.flat[index]`` in every lane, without Numba's test for a negative `index`."""
    if not is_c_contiguous(array):
        return None
    vector_type = VectorType(array.dtype)

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = emit_element_pointer(context, builder, array, args[0], args[1], 1)
        return emit_broadcast(builder, vector_type.llvm_type, builder.load(pointer))

    return vector_type(array, types.intp), codegen


@define_intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to load ``array.flat[index]`` into the L2 cache. `index` may be out of bounds."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        data = get_array_struct(context, builder, array, args[0]).data
        pointer = builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(8).as_pointer())
        options = _PREFETCH_FOR_READING, _PREFETCH_INTO_L2, _PREFETCH_DATA
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *options)

    return types.void(array, types.intp), codegen


@define_intrinsic
def zero(_: Any, array: Any) -> Any:
    """Return a vector of zeros with the dtype of `array`."""
    vector_type = VectorType(array.dtype)
    return vector_type(array), lambda *_: vector_type.llvm_type(None)


@define_intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """Return a vector with the type of the vector `like` and the scalar `value` in every lane."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit_broadcast(builder, like.llvm_type, args[1])

    return like(like, like.dtype), codegen


@define_intrinsic
def pad(_: Any, vector: Any, count: Any, value: Any) -> Any:
    """Return `vector` with the scalar `value` in all lanes but the first `count`."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        mask = emit_prefix_mask(builder, vector, args[1])
        return builder.select(mask, args[0], emit_broadcast(builder, vector.llvm_type, args[2]))

    return vector(vector, types.intp, vector.dtype), codegen


def _define_reduction(emit_combination: Callable[..., Any]) -> Callable[..., Any]:
    """Return an intrinsic that combines the two halves of a vector until one lane is left."""

    @define_intrinsic
    def reduce_lanes(_: Any, vector: Any) -> Any:
        def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
            value = args[0]
            half_count = vector.lane_count // 2
            while half_count:
                low = emit_shuffle(builder, value, value, list(range(half_count)))
                high = emit_shuffle(builder, value, value, list(range(half_count, 2 * half_count)))
                value = emit_combination(builder, low, high)
                half_count //= 2
            return builder.extract_element(value, INT32(0))

        return vector.dtype(vector), codegen

    return reduce_lanes


reduce_sum = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
"""Return the sum of a vector's lanes."""
reduce_max = _define_reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
"""Return the maximum of a vector's lanes. A NaN may not propagate."""


@define_intrinsic
def all_between(_: Any, vector: Any, low: Any, high: Any) -> Any:
    """Return whether ``low < lane < high`` in every lane of `vector`."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        llvm_type = vector.llvm_type
        is_above = builder.fcmp_ordered(">", args[0], emit_broadcast(builder, llvm_type, args[1]))
        is_below = builder.fcmp_ordered("<", args[0], emit_broadcast(builder, llvm_type, args[2]))
        bits = builder.bitcast(builder.and_(is_above, is_below), ir.IntType(vector.lane_count))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(vector, vector.dtype, vector.dtype), codegen


def _define_selection(comparison: str) -> Callable[..., Any]:
    """Return an intrinsic that selects each lane by the result of ``a <comparison> b``."""

    @define_intrinsic
    def select_lanes(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
        def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *args[:2]), *args[2:])

        return a(a, a, a, a), codegen

    return select_lanes


where_equal = _define_selection("==")
"""``np.where(a == b, if_true, if_false)`` for four vectors."""
where_less = _define_selection("<")
"""``np.where(a < b, if_true, if_false)`` for four vectors."""


def _emit_elementwise(builder: Any, function: str, vector_type: VectorType, x: Any) -> Any:
    return emit_call(builder, f"llvm.{function}.{vector_type.llvm_suffix}", x.type, x)


@define_intrinsic
def inverse_sqrt(_: Any, vector: Any) -> Any:
    """Return ``1 / sqrt(vector)``."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        root = _emit_elementwise(builder, "sqrt", vector, args[0])
        return builder.fdiv(vector.llvm_type(1.0), root)

    return vector(vector), codegen


@define_intrinsic
def absolute(_: Any, vector: Any) -> Any:
    """Return ``abs(vector)``."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _emit_elementwise(builder, "fabs", vector, args[0])

    return vector(vector), codegen


@define_intrinsic
def negative(_: Any, vector: Any) -> Any:
    """Return ``-vector``."""
    return vector(vector), lambda context, builder, _, args: builder.fneg(args[0])


@define_intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    """Return ``a / b`` for two vectors."""
    return a(a, a), lambda context, builder, _, args: builder.fdiv(*args)


def _accepts_operands(left: Any, right: Any) -> bool:
    return isinstance(right, VectorType) and (left == right or isinstance(left, types.Float))


def _emit_arithmetic(
    builder: Any, emit_operation: Any, left_type: Any, right_type: Any, left: Any, right: Any
) -> Any:
    if left_type != right_type:
        left = emit_broadcast(builder, right_type.llvm_type, left)
    return emit_operation(left, right)


define_arithmetic(_accepts_operands, _emit_arithmetic)
