"""The exponential and the logarithm of SIMD vectors, on the ranges where they cannot overflow.

Both are accurate to about 2 ulp, also for subnormal results, and propagate NaN.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from orthoharm.backend import simd
from orthoharm.backend.jit.decorators import jit_inline
from orthoharm.backend.simd.llvm_ir import FMA_FLAGS, define_intrinsic

# log(2) in two parts, for Cody-Waite range reduction. Products with the high part are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4
_LOG2_E = 1 / math.log(2)
_EXPONENT_OFFSET = 64  # keeps the power of two a normal number where exp(x) is subnormal
_MIN_EXP_ARGUMENT = -1000.0  # exp underflows to 0 here in both precisions


def _define_power_series(
    get_coefficient: Callable[[int], float], *, float32_terms: int, float64_terms: int
) -> Callable[..., Any]:
    """Return an intrinsic for ``sum(get_coefficient(k) * x**k)`` of a vector x."""

    @define_intrinsic
    def evaluate_series(_: Any, x: Any) -> Any:
        def codegen(context: Any, builder: Any, _: Any, args: Any) -> Any:
            def emit_fma(a: Any, b: Any, addend: Any) -> Any:
                return builder.fadd(builder.fmul(a, b, flags=FMA_FLAGS), addend, flags=FMA_FLAGS)

            term_count = float32_terms if x.dtype.bitwidth == 32 else float64_terms
            constant, *terms = (x.llvm_type(get_coefficient(k)) for k in range(term_count))
            power = args[0]
            while len(terms) > 1:  # Estrin's scheme: the products of one level are independent
                pairs = zip(terms[::2], terms[1::2], strict=False)
                unpaired = terms[len(terms) // 2 * 2 :]
                terms = [emit_fma(high, power, low) for low, high in pairs] + unpaired
                power = builder.fmul(power, power)
            return emit_fma(terms[0], args[0], constant)

        return x(x), codegen

    return evaluate_series


_evaluate_scaled_exp = _define_power_series(
    lambda k: 2.0**-_EXPONENT_OFFSET / math.factorial(k), float32_terms=8, float64_terms=14
)
"""``exp(x) / 2**_EXPONENT_OFFSET`` for ``abs(x) <= log(2) / 2``."""
_evaluate_artanh_ratio = _define_power_series(
    lambda k: 0.25**k / (2 * k + 1), float32_terms=7, float64_terms=16
)
"""``artanh(s / 2) / (s / 2)`` as a function of ``s**2``."""


@define_intrinsic
def _round_and_exponentiate(_: Any, x: Any) -> Any:
    """Return ``n = round(x)`` and ``2 ** (n + _EXPONENT_OFFSET)``, which is 0 if it underflows."""
    info = np.finfo(x.dtype.name)
    # Adding `shift` rounds to an integer, and leaves the power's biased exponent in the low bits.
    rounding_constant = 1.5 * 2.0**info.nmant
    shift = x.llvm_type(rounding_constant + info.maxexp - 1 + _EXPONENT_OFFSET)
    integer_type = ir.VectorType(ir.IntType(info.bits), x.lane_count)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shifted = builder.fadd(args[0], shift, flags=FMA_FLAGS)
        minimum = x.llvm_type(rounding_constant)  # a biased exponent of 0
        exponent = builder.select(builder.fcmp_ordered(">", shifted, minimum), shifted, minimum)
        bits = builder.shl(builder.bitcast(exponent, integer_type), integer_type(int(info.nmant)))
        rounded = builder.fsub(shifted, shift)
        power = builder.bitcast(bits, x.llvm_type)
        return context.make_tuple(builder, signature.return_type, (rounded, power))

    return types.UniTuple(x, 2)(x), codegen


@jit_inline
def exp(x: Any) -> Any:
    """Return ``exp(x)`` for a vector with ``x <= 0``."""
    minimum = simd.full(x, _MIN_EXP_ARGUMENT)
    x = simd.where_less(x, minimum, minimum, x)
    n, power = _round_and_exponentiate(_LOG2_E * x)
    return _evaluate_scaled_exp(x - _LN2_HIGH * n - _LN2_LOW * n) * power


@jit_inline
def log1p(x: Any) -> Any:
    """Return ``log(1 + x)`` for a vector with ``0 <= x <= 1``."""
    s = simd.divide(x, 1.0 + 0.5 * x)  # log(1 + x) = 2 artanh(s / 2)
    return s * _evaluate_artanh_ratio(s * s)
