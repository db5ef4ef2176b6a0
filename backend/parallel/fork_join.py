"""Fork-join execution of one compiled kernel, handed to the worker threads in native code.

A hand-off through the GIL takes tens of microseconds. Here the caller writes the address of a
*job* to the *mailbox* that each idle worker polls, which takes about one microsecond.

A job is an int64 array. Row 0 describes the call. Each thread owns a contiguous range of the tasks,
and row ``thread + 1`` counts those that have been claimed. A mailbox holds 0 if it is empty, the
address of a job that is offered, or that address plus `_ACCEPTED` while the worker runs the job.
"""

import hashlib
import os
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from orthoharm.backend.jit.decorators import jit_inline, jit_kernel
from orthoharm.backend.simd.llvm_ir import define_intrinsic, get_array_struct

MAX_THREAD_COUNT = 1024
_ROW_WORDS = 16  # the length of a row of a job or of `mailboxes`, which prevents false sharing
_ACCEPTED = 1
_GIL_RELEASE_YIELDS = 8  # enough for another thread to release the GIL

# The columns of row 0 of a job.
_TRAMPOLINE, _FRAME, _ROW_COUNT, _TASK_COUNT, _THREAD_COUNT = range(5)
# The fields of a call frame. The first two are set if the kernel raises an exception.
_STATUS_CODE, _EXCEPTION, _KERNEL_ADDRESS, _KERNEL_ARGS = range(4)

_INT64 = ir.IntType(64)
_MEMORY_ORDER = "seq_cst"
_TRAMPOLINE_TYPE = ir.FunctionType(ir.VoidType(), [_INT64] * 3)

yield_core = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", numba.int32()
)
mailboxes = np.zeros((MAX_THREAD_COUNT, _ROW_WORDS), np.int64)
_specializations: dict[Any, np.ndarray] = {}
"""For each kernel, rows of (hash of the argument types, address of the machine code)."""
_NO_SPECIALIZATIONS = np.zeros((0, 2), np.int64)


@define_intrinsic
def _atomic_load(_: Any, row: Any) -> Any:
    """Return ``row[0]``."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = get_array_struct(context, builder, row, args[0]).data
        return builder.load_atomic(pointer, _MEMORY_ORDER, align=8)

    return types.int64(row), codegen


@define_intrinsic
def _atomic_increment(_: Any, row: Any) -> Any:
    """Add 1 to ``row[0]``, and return its previous value."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = get_array_struct(context, builder, row, args[0]).data
        return builder.atomic_rmw("add", pointer, _INT64(1), _MEMORY_ORDER)

    return types.int64(row), codegen


@define_intrinsic
def _compare_and_swap(_: Any, row: Any, expected: Any, new: Any) -> Any:
    """Set ``row[0]`` to `new` if it equals `expected`, and return whether it did."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = get_array_struct(context, builder, row, args[0]).data
        return builder.extract_value(builder.cmpxchg(pointer, args[1], args[2], _MEMORY_ORDER), 1)

    return types.boolean(row, types.int64, types.int64), codegen


@define_intrinsic
def _cast_to_pointer(_: Any, address: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _INT64.as_pointer())

    return types.CPointer(types.int64)(types.int64), codegen


def _make_frame_type(context: Any, args_type: Any) -> Any:
    """Return the LLVM struct with the fields from `_STATUS_CODE` to `_KERNEL_ARGS`."""
    exception_type = context.call_conv.get_function_type(types.none, ()).args[1].pointee
    fields = cgutils.int32_t, exception_type, _INT64, context.get_value_type(args_type)
    return ir.LiteralStructType(fields)


def _emit_borrowed_value(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Emit `value` without the reference counts of its arrays, for which threads would contend."""
    if isinstance(value_type, types.Array):
        struct = get_array_struct(context, builder, value_type, value)
        struct.meminfo = struct.meminfo.type(None)
        return struct._getvalue()
    if isinstance(value_type, types.BaseTuple):
        for i, item_type in enumerate(value_type):
            item = builder.extract_value(value, i)
            borrowed_item = _emit_borrowed_value(context, builder, item_type, item)
            value = builder.insert_value(value, borrowed_item, i)
    return value


def _define_trampoline(context: Any, module: Any, args_type: Any) -> Any:
    """Define ``trampoline(frame, first, second)``, which calls ``kernel(first, second, *args)``."""
    trampoline = ir.Function(module, _TRAMPOLINE_TYPE, module.get_unique_name("trampoline"))
    trampoline.linkage = "internal"
    builder = ir.IRBuilder(trampoline.append_basic_block())
    frame_type = _make_frame_type(context, args_type)
    frame = builder.inttoptr(trampoline.args[0], frame_type.as_pointer())
    fields = [cgutils.gep_inbounds(builder, frame, 0, i) for i in range(len(frame_type.elements))]

    arg_types = types.int64, types.int64, *args_type
    kernel_type = context.call_conv.get_function_type(types.none, arg_types)
    kernel = builder.inttoptr(builder.load(fields[_KERNEL_ADDRESS]), kernel_type.as_pointer())
    args = *trampoline.args[1:], *cgutils.unpack_tuple(builder, builder.load(fields[_KERNEL_ARGS]))
    status, _ = context.call_conv.call_function(builder, kernel, types.none, arg_types, args)
    with builder.if_then(status.is_error, likely=False):
        builder.store(status.code, fields[_STATUS_CODE])
        builder.store(status.excinfoptr, fields[_EXCEPTION])
    builder.ret_void()
    return trampoline


@define_intrinsic
def _bind_arguments(_: Any, kernel_address: Any, kernel_args: Any) -> Any:
    """Return the addresses of a trampoline and of a frame, with which any thread can call a kernel.

    The frame is on the stack, so it is valid until the calling function returns.
    """

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
        frame = _make_frame_type(context, kernel_args)(None)
        frame = builder.insert_value(frame, args[0], _KERNEL_ADDRESS)
        borrowed_args = _emit_borrowed_value(context, builder, kernel_args, args[1])
        frame = builder.insert_value(frame, borrowed_args, _KERNEL_ARGS)
        trampoline = _define_trampoline(context, builder.module, kernel_args)
        pointers = trampoline, cgutils.alloca_once_value(builder, frame)
        return cgutils.pack_array(builder, [builder.ptrtoint(x, _INT64) for x in pointers])

    return types.UniTuple(types.int64, 2)(types.int64, kernel_args), codegen


@define_intrinsic
def _call_trampoline(_: Any, trampoline: Any, frame: Any, first: Any, second: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _TRAMPOLINE_TYPE.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), codegen


@define_intrinsic
def _propagate_exception(_: Any, frame: Any, kernel_args: Any) -> Any:
    """Raise the exception that the kernel raised on any thread, if there is one in `frame`."""

    def codegen(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], _make_frame_type(context, kernel_args).as_pointer())
        code = builder.load(cgutils.gep_inbounds(builder, pointer, 0, _STATUS_CODE))
        exception = builder.load(cgutils.gep_inbounds(builder, pointer, 0, _EXCEPTION))
        status = context.call_conv._get_return_status(builder, code, exception)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)

    return types.void(types.int64, kernel_args), codegen


@define_intrinsic
def _hash_types(_: Any, kernel_args: Any) -> Any:
    """Return a positive compile-time constant that identifies the types of `kernel_args`."""
    type_hash = int.from_bytes(hashlib.sha256(str(kernel_args).encode()).digest()[:7]) + 1
    return types.int64(kernel_args), lambda *_: _INT64(type_hash)


@jit_inline
def wait_for_gil_release() -> None:
    """Yield the core a few times, so that the GIL is free when the calling kernel returns."""
    for _ in range(_GIL_RELEASE_YIELDS):
        yield_core()


@jit_inline
def _run_job(job: np.ndarray, thread: int) -> None:
    """Run the tasks that `thread` owns, whose data is in its cache, and then steal from others."""
    row_count = job[0, _ROW_COUNT]
    task_count = job[0, _TASK_COUNT]
    thread_count = job[0, _THREAD_COUNT]
    for distance in range(thread_count):
        owner = (thread + distance) % thread_count
        first_task = task_count * owner // thread_count
        stop_task = task_count * (owner + 1) // thread_count
        task = first_task + _atomic_increment(job[owner + 1])
        while task < stop_task:
            if row_count:
                pair = row_count * task // task_count, row_count * (task + 1) // task_count
            else:
                pair = task, thread
            _call_trampoline(job[0, _TRAMPOLINE], job[0, _FRAME], pair[0], pair[1])
            task = first_task + _atomic_increment(job[owner + 1])


@jit_kernel
def poll_mailbox(mailbox: np.ndarray, thread: int, stop_flag: np.ndarray, max_polls: int) -> None:
    """Run the jobs in `mailbox`, until `stop_flag` is set or `max_polls` in a row find none."""
    idle_polls = 0
    while idle_polls < max_polls and not stop_flag[0]:
        address = _atomic_load(mailbox)
        idle_polls += 1
        if address and _compare_and_swap(mailbox, address, address + _ACCEPTED):
            pointer = _cast_to_pointer(address)
            thread_count = numba.carray(pointer, _ROW_WORDS)[_THREAD_COUNT]
            _run_job(numba.carray(pointer, (thread_count + 1, _ROW_WORDS)), thread)
            _compare_and_swap(mailbox, address + _ACCEPTED, 0)
            idle_polls = 0
        yield_core()
    wait_for_gil_release()


@jit_kernel
def _distribute_job(
    mailboxes: np.ndarray, trampoline: int, frame: int, counts: tuple[int, int, int]
) -> None:
    """Offer a job to the workers with empty mailboxes, work on it, and wait for its completion."""
    thread_count = counts[2]
    job = np.zeros((thread_count + 1, _ROW_WORDS), np.int64)
    address = np.int64(job.ctypes.data)
    job[0, _TRAMPOLINE] = trampoline
    job[0, _FRAME] = frame
    job[0, _ROW_COUNT], job[0, _TASK_COUNT], job[0, _THREAD_COUNT] = counts
    for worker in range(1, thread_count):
        _compare_and_swap(mailboxes[worker], 0, address)
    _run_job(job, 0)
    for worker in range(1, thread_count):
        _compare_and_swap(mailboxes[worker], address, 0)  # withdraws an offer not yet accepted
        while _atomic_load(mailboxes[worker]) == address + _ACCEPTED:
            yield_core()
    _atomic_increment(job[0])  # keeps `job` alive, since Numba frees an array after its last use


@jit_kernel
def _launch_kernel(
    mailboxes: np.ndarray, specializations: np.ndarray, counts: Any, args: Any
) -> int:
    """Run the specialisation for `args` and return 0. If there is none, return their type hash."""
    for i in range(len(specializations)):
        if specializations[i, 0] == _hash_types(args):
            trampoline, frame = _bind_arguments(specializations[i, 1], args)
            _distribute_job(mailboxes, trampoline, frame, counts)
            _propagate_exception(frame, args)
            return 0
    return _hash_types(args)


def _compile_specialization(kernel: Any, args: tuple[Any, ...]) -> int:
    """Compile `kernel` for two integers and `args`, and return the address of the machine code."""
    signature = types.int64, types.int64, *map(numba.typeof, args)
    kernel.compile(signature)
    compiled = kernel.overloads[signature]
    if compiled.signature.return_type != types.none:
        raise TypeError("a kernel that runs on the thread pool must return None")
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def fork_join(
    kernel: Any, row_count: int, task_count: int, thread_count: int, args: tuple[Any, ...]
) -> None:
    """Call ``kernel(start, stop, *args)`` on `task_count` ranges that cover `row_count` rows.

    If `row_count` is 0, the calls are ``kernel(task, thread, *args)``. The kernel is called through
    its address, since linking it into `_launch_kernel` would compile it twice.
    """
    specializations = _specializations.get(kernel, _NO_SPECIALIZATIONS)
    counts = row_count, task_count, thread_count
    while type_hash := _launch_kernel(mailboxes, specializations, counts, args):
        address = _compile_specialization(kernel, args)
        specializations = np.vstack([specializations, (type_hash, address)])
        _specializations[kernel] = specializations
