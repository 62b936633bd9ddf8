"""Code written in LLVM IR: a few operations that Numba lacks, and the main counting loop."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.types import Type

Pointer = np.ndarray  # really a raw pointer, indexed like an array but with no bounds check
Typed = tuple[Signature, Callable[..., ir.Value]]  # an intrinsic's signature, and its code
_Compiler = Callable[[Callable[..., object]], Callable[..., Any]]

# NumPy's error model omits the check for division by zero, a branch that would stop vectorization.
inline: _Compiler = njit(error_model="numpy", forceinline=True)
_CACHE_LINE_BYTES = 64  # `fast_tile` processes one cache line at a time
LINE = 16  # the vector length of `line_max` and `fill_line`
_PREFETCH_BYTES = 1024  # how far ahead to prefetch


def kernel(function: Callable[..., object]) -> Callable[..., Any]:
    """Compile a function with Numba. It releases the GIL, and is cached on disk if possible."""
    try:
        return njit(nogil=True, cache=True, error_model="numpy")(function)
    except RuntimeError:  # neither the install nor the home folder can be written to
        return njit(nogil=True, error_model="numpy")(function)


def _unary(result: Type, operand: Type, emit: Callable[..., ir.Value]) -> Typed:
    return result(operand), lambda context, builder, _, args: emit(
        builder, args[0], context.get_value_type(result)
    )


@intrinsic
def pointer(_: object, address: Type, like: Type) -> Typed:
    """Cast `address` to a pointer to `like`'s type: no reference counts or negative indices."""
    result = types.CPointer(like)
    return result(types.int64, like), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@intrinsic
def cast(_: object, x: Type, like: Type) -> Typed:
    """Convert `x` to the type of `like`."""
    return like(x, like), lambda context, builder, _, args: context.cast(builder, args[0], x, like)


@intrinsic
def itemsize(_: object, like: Type) -> Typed:
    return _unary(types.int64, like, lambda builder, value, integer: integer(like.bitwidth // 8))


@intrinsic
def bits(_: object, x: Type) -> Typed:
    """Reinterpret a float as a signed integer of the same width."""
    return _unary(types.Integer.from_bitwidth(x.bitwidth), x, ir.IRBuilder.bitcast)


@intrinsic
def from_bits(_: object, x: Type) -> Typed:
    return _unary(types.float32 if x.bitwidth == 32 else types.float64, x, ir.IRBuilder.bitcast)


@intrinsic
def binade(_: object, x: Type) -> Typed:
    """Return the largest power of two at or below abs(x): 0 for a subnormal, infinity for NaN."""
    mask = 0x7F800000 if x.bitwidth == 32 else 0x7FF << 52
    integer = ir.IntType(x.bitwidth)

    def emit(builder: ir.IRBuilder, value: ir.Value, float_type: ir.Type) -> ir.Value:
        return builder.bitcast(
            builder.and_(builder.bitcast(value, integer), integer(mask)), float_type
        )

    return _unary(x, x, emit)


def _fused(*flags: str) -> Callable[..., ir.Value]:
    def emit(_: object, builder: ir.IRBuilder, signature: Signature, args: list) -> ir.Value:
        float_type = args[0].type
        kind = ir.FunctionType(float_type, [float_type] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [float_type], kind)
        return builder.call(function, args, fastmath=flags)

    return emit


@intrinsic
def muladd(_: object, a: Type, b: Type, c: Type) -> Typed:
    """Compute `a * b + c`, fused if the processor supports that."""
    return c(c, c, c), _fused()


@intrinsic
def _muladd_any_order(_: object, a: Type, b: Type, c: Type) -> Typed:
    return c(c, c, c), _fused("reassoc")


@inline
def accumulate(total: float, a: float, b: float) -> float:
    """Compute `total + a * b`, and let LLVM reorder this sum so that it vectorizes.

    Fast math for a whole kernel would also reorder the rounding arithmetic, which must stay exact.
    """
    return _muladd_any_order(a, b, total)


@inline
def round_by_adding(x: float, floor: float, magic: float) -> float:
    """Round to nearest as `types.magic_rounding` says. `floor` is the smallest normal value."""
    power = from_bits(max(bits(binade(x)), bits(floor)))
    return muladd(-power, magic, muladd(power, magic, x))


def _line_at(builder: ir.IRBuilder, x: ir.Value, at: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(x, [at]), ir.VectorType(kind, LINE).as_pointer())


@intrinsic
def line_max(_: object, x: Type, first: Type, second: Type) -> Typed:
    """Return the bits of the largest magnitude in two vectors of LINE values.

    Numba does not vectorize so short a loop.
    """
    width = x.dtype.bitwidth
    line = ir.VectorType(ir.IntType(width), LINE)

    def emit(_: object, builder: ir.IRBuilder, signature: Signature, args: list) -> ir.Value:
        addresses = [_line_at(builder, args[0], at, line.element) for at in args[1:]]
        mask = line([2 ** (width - 1) - 1] * LINE)
        a, b = (
            builder.and_(builder.load(address, align=1, typ=line), mask) for address in addresses
        )
        magnitudes = builder.select(builder.icmp_signed(">", a, b), a, b)
        for address in addresses:
            prefetch(builder, address)
        kind = ir.FunctionType(line.element, [line])
        name = f"llvm.vector.reduce.smax.v{LINE}i{width}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, name), [magnitudes]
        )

    return types.Integer.from_bitwidth(width)(x, types.int64, types.int64), emit


@intrinsic
def fill_line(_: object, x: Type, at: Type, value: Type) -> Typed:
    """Write `value` to the LINE elements of `x` that start at `at`."""

    def emit(_: object, builder: ir.IRBuilder, signature: Signature, args: list) -> None:
        line, index = ir.VectorType(args[2].type, LINE)(None), ir.IntType(32)
        one = builder.insert_element(line, args[2], index(0))
        values = builder.shuffle_vector(one, one, ir.VectorType(index, LINE)(None))
        builder.store(values, _line_at(builder, args[0], args[1], args[2].type), align=1)

    return types.none(x, types.int64, x.dtype), emit


class _VectorSums:
    """Emits the code that sums `lanes` weights at a time, with a running sum for each lane.

    Numba's own loop handles one vector at a time, in a chain of dependent operations, and cannot
    keep up with memory. This one handles a whole cache line at once, and prefetches later lines.
    """

    def __init__(self, builder: ir.IRBuilder, float_type: ir.Type, width: int, lanes: int) -> None:
        self.b, self.width, self.lanes = builder, width, lanes
        self.per_register = min(lanes, 256 // width)  # as many as fit one register
        self.float_type, self.integer = float_type, ir.IntType(width)
        kinds = (self.integer, float_type, self.integer, float_type, self.integer)
        zeros = (ir.VectorType(kind, self.per_register)(None) for kind in kinds)
        self.slots = [cgutils.alloca_once_value(builder, zero) for zero in zeros]

    def _call(self, name: str, *arguments: ir.Value) -> ir.Value:
        kind = arguments[0].type
        letter = "f" if kind.element == self.float_type else "i"
        signature = ir.FunctionType(kind, [kind] * len(arguments))
        full = f"llvm.{name}.v{kind.count}{letter}{self.width}"
        function = cgutils.get_or_insert_function(self.b.module, signature, full)
        return self.b.call(function, arguments)

    def _take(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        indices = ir.VectorType(ir.IntType(32), len(lanes))([*lanes])
        return self.b.shuffle_vector(vector, vector, indices)

    def _splat(self, value: ir.Value) -> ir.Value:
        one = self.b.insert_element(ir.VectorType(value.type, 1)(None), value, ir.IntType(32)(0))
        return self._take(one, [0] * self.lanes)

    def add(
        self, w0: ir.Value, w1: ir.Value, at: ir.Value, magic: ir.Value, floor: ir.Value
    ) -> None:
        b = self.b
        floats, integers = (
            ir.VectorType(kind, self.lanes) for kind in (self.float_type, self.integer)
        )
        exponent = 0x7F800000 if self.width == 32 else 0x7FF << 52
        up, down = self._splat(magic), self._splat(b.fneg(magic))
        floor_bits = b.bitcast(self._splat(floor), integers)

        def rounded(x: ir.Value) -> ir.Value:
            """Round by adding a number whose last bit is worth one ULP, and subtracting it."""
            power = b.and_(b.bitcast(x, integers), integers([exponent] * self.lanes))
            power = b.bitcast(self._call("smax", power, floor_bits), floats)
            return self._call("fmuladd", power, down, self._call("fmuladd", power, up, x))

        addresses = (b.bitcast(b.gep(w, [at]), floats.as_pointer()) for w in (w0, w1))
        before, after = (b.load(address, align=1, typ=floats) for address in addresses)
        d, q = b.fsub(after, before), rounded(before)
        moved = b.fsub(rounded(b.fadd(q, d)), q)
        magnitude = b.bitcast(self._call("fabs", after), integers)
        frozen, applied, idle, intended, largest = map(b.load, self.slots)
        for start in range(0, self.lanes, self.per_register):
            register = range(start, start + self.per_register)
            moved_part, d_part, magnitude_part = (
                self._take(v, register) for v in (moved, d, magnitude)
            )
            frozen = b.add(
                frozen, b.zext(b.fcmp_ordered("==", moved_part, moved_part.type(None)), frozen.type)
            )
            idle = b.add(idle, b.zext(b.fcmp_ordered("==", d_part, d_part.type(None)), idle.type))
            applied = self._call("fmuladd", moved_part, d_part, applied)
            intended = self._call("fmuladd", d_part, d_part, intended)
            largest = self._call("smax", largest, magnitude_part)
        for slot, value in zip(self.slots, (frozen, applied, idle, intended, largest), strict=True):
            b.store(value, slot)

    def totals(self, tail: Self) -> list[ir.Value]:
        """Reduce each sum over its lanes, and include the single lane of `tail`."""
        b, results = self.b, []
        reducers = (b.add, b.fadd, b.add, b.fadd, lambda x, y: self._call("smax", x, y))
        for slot, other, reduce in zip(self.slots, tail.slots, reducers, strict=True):
            total = b.load(slot)
            while total.type.count > 1:
                half = total.type.count // 2
                low, high = self._take(total, range(half)), self._take(total, range(half, 2 * half))
                total = reduce(low, high)
            results.append(b.extract_element(reduce(total, b.load(other)), ir.IntType(32)(0)))
        return [*results[:-1], b.bitcast(results[-1], self.float_type)]


def prefetch(builder: ir.IRBuilder, address: ir.Value, distance: int = _PREFETCH_BYTES) -> None:
    byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    ahead = builder.gep(builder.bitcast(address, byte), [word(distance)])
    builder.call(function, [ahead, word(0), word(3), word(1)])  # to read, into every cache


@intrinsic
def prefetch_line(_: object, x: Type, at: Type) -> Typed:
    """Start to load the cache line of `x[at]`. An address that is not mapped does no harm."""

    def emit(_: object, builder: ir.IRBuilder, signature: Signature, args: list) -> None:
        prefetch(builder, builder.gep(args[0], [args[1]]), 0)

    return types.none(x, types.int64), emit


@intrinsic
def fast_tile(_: object, w0: Type, w1: Type, n: Type, magic: Type, floor: Type) -> Typed:
    """Return the frozen count, sum(applied * d), the idle count, sum(d * d) and max(abs(w1)).

    All are computed in the data's own precision. The compiler drops those that a caller ignores.
    """
    integer = types.Integer.from_bitwidth(magic.bitwidth)
    result = types.Tuple([integer, magic, integer, magic, magic])

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list) -> ir.Value:
        before, after, count, *constants = args
        lanes = _CACHE_LINE_BYTES * 8 // magic.bitwidth
        vectorized, tail = (
            _VectorSums(builder, args[3].type, magic.bitwidth, k) for k in (lanes, 1)
        )
        end = builder.and_(count, count.type(-lanes))
        with cgutils.for_range_slice(builder, count.type(0), end, count.type(lanes)) as (at, _):
            for w in (before, after):
                prefetch(builder, builder.gep(w, [at]))
            vectorized.add(before, after, at, *constants)
        with cgutils.for_range_slice(builder, end, count, count.type(1)) as (at, _):
            tail.add(before, after, at, *constants)
        return context.make_tuple(builder, result, vectorized.totals(tail))

    return result(w0, w1, types.int64, magic, magic), emit
