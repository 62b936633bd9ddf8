"""AdamW's main loop for bf16, written in LLVM's vectors. It updates a cache line at a time.

The compiler's own loop cannot prefetch, and so waits for memory. This one also saves operations:
a 32-bit lane holds two weights, which a shift and a mask turn into float32, and one check for NaN
serves the whole line.
"""

from collections.abc import Callable
from functools import partialmethod
from typing import Any, Self

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.types import Type

from ulpfreeze.kernels import adamw
from ulpfreeze.kernels.cpu.intrinsics import LINE, Typed, prefetch
from ulpfreeze.kernels.downcast import MIX0, MIX1, MIX_THIRD

_WEIGHTS_PER_LINE = 2 * LINE
_INTEGERS, _FLOATS = ir.VectorType(ir.IntType(32), LINE), ir.VectorType(ir.FloatType(), LINE)
_HIGH_HALF = 0xFFFF0000


class _Vector:
    """LINE float32 or uint32 values. Its operators emit the instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def of_scalar(cls, builder: ir.IRBuilder, scalar: ir.Value) -> Self:
        undefined = ir.VectorType(scalar.type, LINE)(ir.Undefined)
        first = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
        return cls(builder, builder.shuffle_vector(first, undefined, _INTEGERS(None)))

    def _binary(self, on_integers: str, on_floats: str, other: "_Vector | int") -> "_Vector":
        kind = self.value.type
        operand = other.value if isinstance(other, _Vector) else kind([other] * LINE)
        emit = getattr(self.builder, on_floats if kind == _FLOATS else on_integers)
        return _Vector(self.builder, emit(self.value, operand))

    __add__: Any = partialmethod(_binary, "add", "fadd")
    __sub__: Any = partialmethod(_binary, "sub", "fsub")
    __mul__: Any = partialmethod(_binary, "mul", "fmul")
    __truediv__: Any = partialmethod(_binary, "", "fdiv")
    __and__: Any = partialmethod(_binary, "and_", "")
    __or__: Any = partialmethod(_binary, "or_", "")
    __xor__: Any = partialmethod(_binary, "xor", "")
    __lshift__: Any = partialmethod(_binary, "shl", "")
    __rshift__: Any = partialmethod(_binary, "lshr", "")

    def view(self, kind: ir.Type) -> "_Vector":
        return _Vector(self.builder, self.builder.bitcast(self.value, kind))

    def sqrt(self) -> "_Vector":
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        name = f"llvm.sqrt.v{LINE}f32"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return _Vector(self.builder, self.builder.call(function, [self.value]))


def _mix(x: _Vector, key: _Vector) -> _Vector:
    x = (x ^ x >> 16) * MIX0
    x = (x ^ x >> 15 ^ key) * MIX1
    x = (x ^ x >> 15) * MIX0
    return x ^ x >> 16


def _update(
    arrays: list[_Vector], c: list[_Vector], word: _Vector
) -> tuple[dict[int, _Vector], _Vector]:
    """Follow `adamw.reference_step`, on the float32 values of the arrays.

    Returns the new arrays by column, with the bf16 bits in their high halves, and a value that is
    NaN if those are not valid.
    """
    old, grad, exp_avg, exp_avg_sq, *buffer = arrays
    exp_avg = exp_avg * c[adamw.BETA1] + grad * c[adamw.ONE_MINUS_BETA1]
    exp_avg_sq = exp_avg_sq * c[adamw.BETA2] + grad * grad * c[adamw.ONE_MINUS_BETA2]
    if buffer:
        old = old + buffer[0]
    denominator = exp_avg_sq.sqrt() * c[adamw.RSQRT_CORRECTION2] + c[adamw.EPS]
    new = old * c[adamw.DECAY_FACTOR] - exp_avg * c[adamw.STEP_SIZE] / denominator

    bits = new.view(_INTEGERS)
    rounded = {
        adamw.EXP_AVG: exp_avg.view(_INTEGERS) + (word & 0xFFFF),
        adamw.EXP_AVG_SQ: exp_avg_sq.view(_INTEGERS) + (word * MIX_THIRD >> 16),
    }
    if not buffer:
        return rounded | {adamw.WEIGHTS: bits + (word >> 16)}, new
    nearest = (bits + (bits >> 16 & 1) + 0x7FFF) & _HIGH_HALF
    remainder = new - nearest.view(_FLOATS)
    rounded |= {adamw.WEIGHTS: nearest, adamw.BUFFER: remainder.view(_INTEGERS) + (word >> 16)}
    return rounded, remainder - remainder  # which turns infinity into NaN


def _emitter(array_count: int) -> Callable[..., ir.Value]:
    def emit(_: object, b: ir.IRBuilder, signature: Signature, args: list) -> ir.Value:
        pointers = cgutils.unpack_tuple(b, args[0])[:array_count]
        count, table = args[1:3]
        start, key = (_Vector.of_scalar(b, x) for x in args[3:])
        c = [_Vector.of_scalar(b, b.load(cgutils.gep(b, table, i))) for i in range(adamw.STEP)]
        start += _Vector(b, _INTEGERS(list(range(0, _WEIGHTS_PER_LINE, 2))))
        end = b.and_(count, count.type(-_WEIGHTS_PER_LINE))
        done = cgutils.alloca_once_value(b, end)
        finished = b.append_basic_block()

        with cgutils.for_range_slice(b, count.type(0), end, count.type(_WEIGHTS_PER_LINE)) as (
            at,
            _,
        ):
            lines = [b.bitcast(b.gep(x, [at]), _INTEGERS.as_pointer()) for x in pointers]
            for line in lines:
                prefetch(b, line)
            pairs = [_Vector(b, b.load(line, align=1, typ=_INTEGERS)) for line in lines]
            position = start + _Vector.of_scalar(b, b.trunc(at, ir.IntType(32)))
            (even, even_check), (odd, odd_check) = (
                _update([(x << 16).view(_FLOATS) for x in pairs], c, _mix(position, key)),
                _update(
                    [(x & _HIGH_HALF).view(_FLOATS) for x in pairs], c, _mix(position + 1, key)
                ),
            )
            is_nan = b.fcmp_unordered("uno", even_check.value, odd_check.value)
            any_nan = cgutils.is_not_null(b, b.bitcast(is_nan, ir.IntType(LINE)))
            with b.if_then(any_nan, likely=False):
                b.store(at, done)
                b.branch(finished)
            for column in even:
                pair = even[column] >> 16 | odd[column] & _HIGH_HALF
                b.store(pair.value, lines[column], align=1)

        b.branch(finished)
        b.position_at_end(finished)
        return b.load(done)

    return emit


@intrinsic(prefer_literal=True)
def step_lines(
    _: object, arrays: Type, n: Type, c: Type, start: Type, key: Type, kahan: Type
) -> Typed:
    """Update whole cache lines, up to the first that has a NaN. Return the number of weights done.

    `arrays` and `c` are pointers, and `kahan` is a constant. The gradient's scale must be 1.
    """
    emit = _emitter(adamw.BUFFER + kahan.literal_value)
    signature = types.int64(arrays, types.int64, c, types.uint32, types.uint32, kahan)
    return signature, lambda context, b, signature, args: emit(context, b, signature, args[:-1])
