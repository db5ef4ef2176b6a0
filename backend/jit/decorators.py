"""The decorators that set the Numba options of every CPU kernel."""

import os
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from orthoharm.backend.jit.disk_cache import jit_with_disk_cache
from orthoharm.backend.memory import copy_contiguous

# A child that is forked while another thread compiles would deadlock on the compiler's lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use, as a serial kernel that releases the GIL."""
    return jit_with_disk_cache(numba.njit(nogil=True, error_model="numpy"), function)


def jit_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let kernels call `function`, which is inlined. It cannot allocate or return arrays."""
    return register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function)


def jit_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jit_inline`, but without forced inlining."""
    return register_jitable(error_model="numpy", _nrt=False)(function)


def as_kernel_input(x: Any) -> np.ndarray:
    """Return the NumPy array `x` as a read-only, aligned array in C order, copied if necessary.

    Numba compiles a kernel for each combination of these flags, so all inputs get the same one.
    """
    view = x.view() if x.flags.c_contiguous and x.flags.aligned else copy_contiguous(x)
    view.setflags(write=False)
    return view
