"""What is written in LLVM: a few operations that Numba lacks, and the loop that reads memory."""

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

Pointer = np.ndarray  # as far as Python's types can say: it is indexed like one, unchecked
Typed = tuple[Signature, Callable[..., ir.Value]]  # an intrinsic's signature, and its code
_Compiler = Callable[[Callable[..., object]], Callable[..., Any]]

# NumPy's error model leaves division without a branch, which would stop vectorization.
inline: _Compiler = njit(error_model="numpy", forceinline=True)
_LINE = 64  # bytes in a cache line, which are taken at a time
LINE = 16  # values that `line_max` and `fill_line` take
_AHEAD = 1024  # bytes to prefetch ahead


def kernel(function: Callable[..., object]) -> Callable[..., Any]:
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
    """`address` as a pointer to the type of `like`: no reference counts, no negative indices."""
    result = types.CPointer(like)
    return result(types.int64, like), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@intrinsic
def cast(_: object, x: Type, like: Type) -> Typed:
    """`x` converted to the type of `like`."""
    return like(x, like), lambda context, builder, _, args: context.cast(builder, args[0], x, like)


@intrinsic
def itemsize(_: object, like: Type) -> Typed:
    return _unary(types.int64, like, lambda builder, value, integer: integer(like.bitwidth // 8))


@intrinsic
def bits(_: object, x: Type) -> Typed:
    """A float's bits, as a signed integer of the same width."""
    return _unary(types.Integer.from_bitwidth(x.bitwidth), x, ir.IRBuilder.bitcast)


@intrinsic
def from_bits(_: object, x: Type) -> Typed:
    return _unary(types.float32 if x.bitwidth == 32 else types.float64, x, ir.IRBuilder.bitcast)


@intrinsic
def binade(_: object, x: Type) -> Typed:
    """The largest power of two at or below abs(x); 0 for a subnormal, infinity for NaN."""
    mask = 0x7F800000 if x.bitwidth == 32 else 0x7FF << 52
    integer = ir.IntType(x.bitwidth)

    def emit(builder: ir.IRBuilder, value: ir.Value, real: ir.Type) -> ir.Value:
        return builder.bitcast(builder.and_(builder.bitcast(value, integer), integer(mask)), real)

    return _unary(x, x, emit)


def _fused(*flags: str) -> Callable[..., ir.Value]:
    def emit(_: object, builder: ir.IRBuilder, signature: Signature, args: list) -> ir.Value:
        real = args[0].type
        kind = ir.FunctionType(real, [real] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [real], kind)
        return builder.call(function, args, fastmath=flags)

    return emit


@intrinsic
def muladd(_: object, a: Type, b: Type, c: Type) -> Typed:
    """`a * b + c`, fused where the processor can."""
    return c(c, c, c), _fused()


@intrinsic
def _muladd_any_order(_: object, a: Type, b: Type, c: Type) -> Typed:
    return c(c, c, c), _fused("reassoc")


@inline
def accumulate(total: float, a: float, b: float) -> float:
    """`total + a * b` in any order, so that a sum vectorizes while the rounding stays strict."""
    return _muladd_any_order(a, b, total)


@inline
def round_by_adding(x: float, floor: float, magic: float) -> float:
    """To nearest, by `types.magic_rounding`. `floor` is the smallest normal value."""
    power = from_bits(max(bits(binade(x)), bits(floor)))
    return muladd(-power, magic, muladd(power, magic, x))


def _line_at(builder: ir.IRBuilder, x: ir.Value, at: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(x, [at]), ir.VectorType(kind, LINE).as_pointer())


@intrinsic
def line_max(_: object, x: Type, first: Type, second: Type) -> Typed:
    """The bits of the largest magnitude in two lines. Numba leaves so short a loop scalar."""
    width = x.dtype.bitwidth
    line = ir.VectorType(ir.IntType(width), LINE)

    def emit(_: object, builder: ir.IRBuilder, signature: Signature, args: list) -> ir.Value:
        places = [_line_at(builder, args[0], at, line.element) for at in args[1:]]
        mask = line([2 ** (width - 1) - 1] * LINE)
        a, b = (builder.and_(builder.load(place, align=1, typ=line), mask) for place in places)
        sizes = builder.select(builder.icmp_signed(">", a, b), a, b)
        for place in places:
            _prefetch(builder, place)
        kind, name = (
            ir.FunctionType(line.element, [line]),
            f"llvm.vector.reduce.smax.v{LINE}i{width}",
        )
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [sizes])

    return types.Integer.from_bitwidth(width)(x, types.int64, types.int64), emit


@intrinsic
def fill_line(_: object, x: Type, at: Type, value: Type) -> Typed:
    def emit(_: object, builder: ir.IRBuilder, signature: Signature, args: list) -> None:
        line, index = ir.VectorType(args[2].type, LINE)(None), ir.IntType(32)
        one = builder.insert_element(line, args[2], index(0))
        values = builder.shuffle_vector(one, one, ir.VectorType(index, LINE)(None))
        builder.store(values, _line_at(builder, args[0], args[1], args[2].type), align=1)

    return types.none(x, types.int64, x.dtype), emit


class _Sums:
    """Emits the sums over `lanes` coordinates at a time, each lane's kept apart until the end.

    Left to Numba, the loop runs one vector at a time down a chain of dependent operations, and
    falls behind memory. Here a whole cache line goes at once, and later lines are prefetched.
    """

    def __init__(self, builder: ir.IRBuilder, real: ir.Type, width: int, lanes: int) -> None:
        self.b, self.width, self.lanes = builder, width, lanes
        self.per_register = min(lanes, 256 // width)  # as many as fit one register
        self.real, self.whole = real, ir.IntType(width)
        kinds = (self.whole, real, self.whole, real, self.whole)
        zeros = (ir.VectorType(kind, self.per_register)(None) for kind in kinds)
        self.slots = [cgutils.alloca_once_value(builder, zero) for zero in zeros]

    def _call(self, name: str, *arguments: ir.Value) -> ir.Value:
        kind = arguments[0].type
        letter = "f" if kind.element == self.real else "i"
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
        reals, wholes = (ir.VectorType(kind, self.lanes) for kind in (self.real, self.whole))
        exponent = 0x7F800000 if self.width == 32 else 0x7FF << 52
        up, down = self._splat(magic), self._splat(b.fneg(magic))
        least = b.bitcast(self._splat(floor), wholes)

        def rounded(x: ir.Value) -> ir.Value:
            """Adding a number whose last bit is worth one ULP, then taking it away, rounds."""
            power = b.and_(b.bitcast(x, wholes), wholes([exponent] * self.lanes))
            power = b.bitcast(self._call("smax", power, least), reals)
            return self._call("fmuladd", power, down, self._call("fmuladd", power, up, x))

        places = (b.bitcast(b.gep(w, [at]), reals.as_pointer()) for w in (w0, w1))
        before, after = (b.load(place, align=1, typ=reals) for place in places)
        d, q = b.fsub(after, before), rounded(before)
        moved = b.fsub(rounded(b.fadd(q, d)), q)
        size = b.bitcast(self._call("fabs", after), wholes)
        frozen, applied, idle, intended, top = map(b.load, self.slots)
        for start in range(0, self.lanes, self.per_register):
            register = range(start, start + self.per_register)
            m, u, s = (self._take(v, register) for v in (moved, d, size))
            frozen = b.add(frozen, b.zext(b.fcmp_ordered("==", m, m.type(None)), frozen.type))
            idle = b.add(idle, b.zext(b.fcmp_ordered("==", u, u.type(None)), idle.type))
            applied = self._call("fmuladd", m, u, applied)
            intended = self._call("fmuladd", u, u, intended)
            top = self._call("smax", top, s)
        for slot, value in zip(self.slots, (frozen, applied, idle, intended, top), strict=True):
            b.store(value, slot)

    def totals(self, rest: Self) -> list[ir.Value]:
        """Each sum over the lanes, with `rest`'s single lane."""
        b, results = self.b, []
        joins = (b.add, b.fadd, b.add, b.fadd, lambda x, y: self._call("smax", x, y))
        for slot, other, join in zip(self.slots, rest.slots, joins, strict=True):
            total = b.load(slot)
            while (half := total.type.count // 2) > 0:
                low, high = self._take(total, range(half)), self._take(total, range(half, 2 * half))
                total = join(low, high)
            results.append(b.extract_element(join(total, b.load(other)), ir.IntType(32)(0)))
        return [*results[:-1], b.bitcast(results[-1], self.real)]


def _prefetch(builder: ir.IRBuilder, place: ir.Value) -> None:
    byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    ahead = builder.gep(builder.bitcast(place, byte), [word(_AHEAD)])
    builder.call(function, [ahead, word(0), word(3), word(1)])  # to read, into every cache


@intrinsic
def fast_tile(_: object, w0: Type, w1: Type, n: Type, magic: Type, floor: Type) -> Typed:
    """The frozen count, sum(applied * d), the idle count, sum(d * d) and max(abs(w1)).

    All in the data's own precision. The compiler drops those that a caller does not use.
    """
    whole = types.Integer.from_bitwidth(magic.bitwidth)
    result = types.Tuple([whole, magic, whole, magic, magic])

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list) -> ir.Value:
        before, after, count, *constants = args
        lanes = _LINE * 8 // magic.bitwidth
        wide, rest = (_Sums(builder, args[3].type, magic.bitwidth, k) for k in (lanes, 1))
        end = builder.and_(count, count.type(-lanes))
        with cgutils.for_range_slice(builder, count.type(0), end, count.type(lanes)) as (at, _):
            for w in (before, after):
                _prefetch(builder, builder.gep(w, [at]))
            wide.add(before, after, at, *constants)
        with cgutils.for_range_slice(builder, end, count, count.type(1)) as (at, _):
            rest.add(before, after, at, *constants)
        return context.make_tuple(builder, result, wide.totals(rest))

    return result(w0, w1, types.int64, magic, magic), emit
