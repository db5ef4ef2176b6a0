"""The Numba type of a SIMD vector, and the functions that emit LLVM IR for the intrinsics on it.

A Numba intrinsic is a typing function. It takes the typing context and the *types* of its
arguments, and returns a signature and a ``codegen(context, builder, signature, args)`` function,
whose `args` are the LLVM values of the arguments.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_AVX512_BYTES = 64
_AVX2_BYTES = 32
INT32 = ir.IntType(32)
ALIGNMENT_BYTES = 4
"""The alignment that loads and stores assume, so that a vector may start at any element."""
FMA_FLAGS = ["contract"]
"""The fast-math flags that let LLVM fuse a multiplication and an addition."""


def _detect_register_bytes() -> int:
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    # On a CPU with narrower registers, LLVM splits each vector into two.
    return _AVX512_BYTES if "+avx512f" in features else _AVX2_BYTES


REGISTER_BYTES = _detect_register_bytes()
"""The size of one vector."""


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of one register of float32 or float64 lanes."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lane_count = 8 * REGISTER_BYTES // dtype.bitwidth
        element_type = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.llvm_type = ir.VectorType(element_type, self.lane_count)
        self.llvm_suffix = f"v{self.lane_count}f{dtype.bitwidth}"  # in names of LLVM intrinsics
        super().__init__(f"Vector({dtype}, {self.lane_count})")


def register_llvm_type(numba_class: type) -> None:
    """Tell Numba to represent each type of `numba_class` by its attribute `llvm_type`."""

    def make_model(manager: Any, numba_type: Any) -> Any:
        return models.PrimitiveModel(manager, numba_type, numba_type.llvm_type)

    register_model(numba_class)(make_model)


register_llvm_type(VectorType)


def define_intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """``numba.extending.intrinsic``, with type annotations."""
    return intrinsic(typer)


def is_c_contiguous(array_type: Any) -> bool:
    """Return whether `array_type` is the Numba type of an array in C order."""
    return isinstance(array_type, types.Array) and array_type.layout == "C"


def get_array_struct(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Return the fields of the LLVM value `array`: `data`, `shape`, `nitems` and others."""
    return context.make_array(array_type)(context, builder, array)


def emit_element_pointer(
    context: Any,
    builder: Any,
    array_type: Any,
    array: Any,
    index: Any,
    count: int,
    offset: Any = None,
) -> Any:
    """Emit the address of ``array.flat[index + offset]``. Bounds checks cover `count` elements."""
    struct = get_array_struct(context, builder, array_type, array)
    if context.enable_boundscheck:
        first = index if offset is None else builder.add(index, offset)
        last = builder.add(first, first.type(count - 1))
        for checked_index in (first, last):
            cgutils.do_boundscheck(context, builder, checked_index, struct.nitems)
    if offset is None:
        return builder.gep(struct.data, [index], inbounds=True)
    # Two steps, so that LLVM can hoist the first out of a loop over `offset`.
    return builder.gep(builder.gep(struct.data, [index]), [offset])


def emit_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, offset: Any = None
) -> Any:
    """Emit the address of the vector that starts at ``array.flat[index + offset]``."""
    vector_type = VectorType(array_type.dtype)
    pointer = emit_element_pointer(
        context, builder, array_type, array, index, vector_type.lane_count, offset
    )
    return builder.bitcast(pointer, vector_type.llvm_type.as_pointer())


def emit_row_pointer(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> Any:
    """Emit the address of the vector in `row` of a lane array."""
    index = builder.mul(row, row.type(VectorType(array_type.dtype).lane_count))
    return emit_vector_pointer(context, builder, array_type, array, index)


def emit_load(builder: Any, pointer: Any) -> Any:
    """Emit an unaligned load of a vector."""
    return builder.load(pointer, align=ALIGNMENT_BYTES)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    """Emit an unaligned store of `vector`."""
    builder.store(vector, pointer, align=ALIGNMENT_BYTES)


def emit_shuffle(builder: Any, a: Any, b: Any, indices: list[int]) -> Any:
    """Emit the vector ``concatenate([a, b])[indices]``."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT32, len(indices)), indices))


def emit_broadcast(builder: Any, llvm_type: Any, scalar: Any) -> Any:
    """Emit a vector of `llvm_type` with `scalar` in every lane."""
    vector = builder.insert_element(llvm_type(ir.Undefined), scalar, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * llvm_type.count)


def emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_prefix_mask(builder: Any, vector_type: VectorType, count: Any) -> Any:
    """Emit a mask that is true in the first `count` lanes."""
    index_type = ir.VectorType(INT32, vector_type.lane_count)
    limit = emit_broadcast(builder, index_type, builder.trunc(count, INT32))
    return builder.icmp_signed("<", index_type(list(range(vector_type.lane_count))), limit)


class MaskedPointer(NamedTuple):
    """The address of a vector, and the lanes of it that may be accessed."""

    vector_type: VectorType
    pointer: Any
    mask: Any


def emit_masked_pointer(
    context: Any,
    builder: Any,
    array_type: Any,
    array: Any,
    index: Any,
    count: Any,
    offset: Any = None,
) -> MaskedPointer:
    """Emit the address and the mask of the `count` elements from ``array.flat[index + offset]``."""
    vector_type = VectorType(array_type.dtype)
    last = builder.add(index, builder.sub(count, count.type(1)))
    emit_element_pointer(context, builder, array_type, array, last, 1, offset)  # a bounds check
    first = emit_element_pointer(context, builder, array_type, array, index, 1, offset)
    pointer = builder.bitcast(first, vector_type.llvm_type.as_pointer())
    return MaskedPointer(vector_type, pointer, emit_prefix_mask(builder, vector_type, count))


def emit_masked_load(builder: Any, source: MaskedPointer) -> Any:
    """Emit a load that gives zeros in the lanes outside the mask."""
    name = f"llvm.masked.load.{source.vector_type.llvm_suffix}.p0"
    llvm_type = source.vector_type.llvm_type
    args = source.pointer, INT32(ALIGNMENT_BYTES), source.mask, llvm_type(None)
    return emit_call(builder, name, llvm_type, *args)


def emit_masked_store(builder: Any, target: MaskedPointer, vector: Any) -> None:
    """Emit a store of the lanes of `vector` inside the mask."""
    name = f"llvm.masked.store.{target.vector_type.llvm_suffix}.p0"
    args = vector, target.pointer, INT32(ALIGNMENT_BYTES), target.mask
    if REGISTER_BYTES == _AVX512_BYTES:
        emit_call(builder, name, ir.VoidType(), *args)
        return
    # A masked store is slow on some CPUs without AVX-512, so a full vector gets a plain store.
    is_full = builder.extract_element(target.mask, INT32(target.vector_type.lane_count - 1))
    with builder.if_else(is_full) as (full_branch, partial_branch):
        with full_branch:
            emit_store(builder, target.pointer, vector)
        with partial_branch:
            emit_call(builder, name, ir.VoidType(), *args)


def define_arithmetic(
    accepts_types: Callable[[Any, Any], bool], emit_result: Callable[..., Any]
) -> None:
    """Overload ``+``, ``+=``, ``-`` and ``*`` for operands with ``accepts_types(left, right)``.

    The result has the type of the right operand. Its IR comes from
    ``emit_result(builder, emit_operation, left_type, right_type, left, right)``, where
    ``emit_operation(a, b)`` combines two vectors.
    """

    def define_operator(function: Callable[..., Any], instruction: str) -> None:
        @define_intrinsic
        def apply_operator(_: Any, left: Any, right: Any) -> Any:
            def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
                emit_operation = functools.partial(getattr(builder, instruction), flags=FMA_FLAGS)
                return emit_result(builder, emit_operation, left, right, *args)

            left_type = right.dtype if isinstance(left, types.Float) else left
            return right(left_type, right), codegen

        # Numba requires the signature of the lambda, which has no annotations.
        def select_implementation(left, right):  # type: ignore[no-untyped-def]
            if accepts_types(left, right):
                return lambda left, right: apply_operator(left, right)

        overload(function)(select_implementation)

    define_operator(operator.add, "fadd")
    define_operator(operator.iadd, "fadd")
    define_operator(operator.sub, "fsub")
    define_operator(operator.mul, "fmul")
