"""The few machine operations that Numba does not offer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

# NumPy's error model leaves division without a branch, which would stop vectorization.
kernel: Callable[[Any], Any] = njit(nogil=True, cache=True, error_model="numpy")
inline: Callable[[Any], Any] = njit(error_model="numpy", forceinline=True)


def _unary(result: Any, operand: Any, emit: Callable[..., Any]) -> Any:
    return result(operand), lambda context, builder, _, args: emit(
        builder, args[0], context.get_value_type(result)
    )


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to the type of `like`: no reference counts, no negative indices."""
    result = types.CPointer(like)
    return result(types.int64, like), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@intrinsic
def cast(_: Any, x: Any, like: Any) -> Any:
    """`x` converted to the type of `like`."""
    return like(x, like), lambda context, builder, _, args: context.cast(builder, args[0], x, like)


@intrinsic
def itemsize(_: Any, like: Any) -> Any:
    return _unary(types.int64, like, lambda builder, value, integer: integer(like.bitwidth // 8))


@intrinsic
def bits(_: Any, x: Any) -> Any:
    """A float's bits, as a signed integer of the same width."""
    return _unary(types.Integer.from_bitwidth(x.bitwidth), x, ir.IRBuilder.bitcast)


@intrinsic
def from_bits(_: Any, x: Any) -> Any:
    return _unary(types.float32 if x.bitwidth == 32 else types.float64, x, ir.IRBuilder.bitcast)


@intrinsic
def binade(_: Any, x: Any) -> Any:
    """The largest power of two at or below abs(x); 0 for a subnormal, infinity for NaN."""
    mask = 0x7F800000 if x.bitwidth == 32 else 0x7FF << 52
    integer = ir.IntType(x.bitwidth)

    def emit(builder: Any, value: Any, real: Any) -> Any:
        return builder.bitcast(builder.and_(builder.bitcast(value, integer), integer(mask)), real)

    return _unary(x, x, emit)


def _fused(*flags: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real = args[0].type
        kind = ir.FunctionType(real, [real] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [real], kind)
        return builder.call(function, args, fastmath=flags)

    return emit


@intrinsic
def muladd(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the processor can."""
    return c(c, c, c), _fused()


@intrinsic
def _muladd_any_order(_: Any, a: Any, b: Any, c: Any) -> Any:
    return c(c, c, c), _fused("reassoc")


@inline
def accumulate(total: Any, a: Any, b: Any) -> Any:
    """`total + a * b` in any order, so that a sum vectorizes while the rounding stays strict."""
    return _muladd_any_order(a, b, total)
