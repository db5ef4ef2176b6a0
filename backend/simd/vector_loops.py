"""Loops over short spans, one vector at a time. LLVM's own vector loops have more overhead."""

from collections.abc import Callable
from typing import Any

from numba.extending import overload

from orthoharm.backend import simd
from orthoharm.backend.array_type import Array
from orthoharm.backend.jit.decorators import jit_inline


def copy_or_add_span(
    out: Array,
    row: int,
    column: int,
    source: Array,
    source_row: int,
    start: int,
    count: int,
    accumulate: bool,
) -> None:
    """Copy ``source[source_row, start : start + count]`` to ``out[row, column:]``, or add it.

    A `source_row` of -1 stands for zeros. CUDA kernels compile this scalar loop, and CPU kernels
    compile the vector loop below.
    """
    for i in range(count):
        value = source[source_row, start + i] if source_row >= 0 else out.dtype.type(0)
        out[row, column + i] = out[row, column + i] + value if accumulate else value


@overload(copy_or_add_span, jit_options={"forceinline": True, "_nrt": False})  # type: ignore[untyped-decorator]
def _overload_span_copy(out, row, column, source, source_row, start, count, accumulate) -> Any:  # type: ignore[no-untyped-def]
    def copy_vectors(out, row, column, source, source_row, start, count, accumulate) -> Any:  # type: ignore[no-untyped-def]
        lane_count = simd.get_lane_count(out)
        out_index = row * out.shape[1] + column
        index = source_row * source.shape[1] + start
        while count > 0:
            length = min(lane_count, count)
            value = simd.load_masked(source, index, length) if source_row >= 0 else simd.zero(out)
            result = value + simd.load_masked(out, out_index, length) if accumulate else value
            simd.store_masked(out, out_index, length, result)
            out_index += lane_count
            index += lane_count
            count -= lane_count

    return copy_vectors


def vectorize_loop(body: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``loop(start, stop, carry, args)``, which calls `body` for each vector of a range.

    ``body(index, count, carry, *args)`` processes `count` elements and returns the next `carry`.
    ``args[0]`` sets the lane count. Only the last vector has the cost of a mask.
    """
    body_name = body.__qualname__
    body = jit_inline(body)

    def run_loop(start: int, stop: int, carry: Any, args: Any) -> Any:
        lane_count = simd.get_lane_count(args[0])
        while start + lane_count <= stop:
            carry = body(start, lane_count, carry, *args)
            start = start + lane_count
        return body(start, stop - start, carry, *args) if start < stop else carry

    run_loop.__qualname__ += body_name
    return jit_inline(run_loop)
