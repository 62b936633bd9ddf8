"""The loop that reads memory, written in LLVM's vectors.

Left to Numba, it runs one vector at a time down a long chain of dependent operations, and falls
behind memory. Here a whole cache line goes abreast, and the lines ahead are asked for early.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_LINE = 64  # bytes taken at a time
_AHEAD = 1024


class _Sums:
    """Emits the sums over `lanes` coordinates at a time, each lane's kept apart until the end."""

    def __init__(self, builder: Any, real: Any, width: int, lanes: int) -> None:
        self.b, self.width, self.lanes = builder, width, lanes
        self.kept = min(lanes, 256 // width)  # as many as fit one register
        self.real, self.whole = real, ir.IntType(width)
        kinds = (self.whole, real, self.whole, real, self.whole)
        zeros = (ir.VectorType(kind, self.kept)(None) for kind in kinds)
        self.slots = [cgutils.alloca_once_value(builder, zero) for zero in zeros]

    def _call(self, name: str, *arguments: Any) -> Any:
        kind = arguments[0].type
        letter = "f" if kind.element == self.real else "i"
        signature = ir.FunctionType(kind, [kind] * len(arguments))
        full = f"llvm.{name}.v{kind.count}{letter}{self.width}"
        return self.b.call(
            cgutils.get_or_insert_function(self.b.module, signature, full), arguments
        )

    def _take(self, vector: Any, lanes: Any) -> Any:
        lanes = list(lanes)
        return self.b.shuffle_vector(
            vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes)
        )

    def _splat(self, value: Any) -> Any:
        one = self.b.insert_element(ir.VectorType(value.type, 1)(None), value, ir.IntType(32)(0))
        return self._take(one, [0] * self.lanes)

    def add(self, w0: Any, w1: Any, at: Any, magic: Any, floor: Any) -> None:
        b = self.b
        reals, wholes = (ir.VectorType(kind, self.lanes) for kind in (self.real, self.whole))
        exponent = 0x7F800000 if self.width == 32 else 0x7FF << 52
        up, down = self._splat(magic), self._splat(b.fneg(magic))
        least = b.bitcast(self._splat(floor), wholes)

        def rounded(x: Any) -> Any:
            """Adding a number whose last bit is worth one ULP, then taking it away, rounds."""
            power = b.and_(b.bitcast(x, wholes), wholes([exponent] * self.lanes))
            power = b.bitcast(self._call("smax", power, least), reals)
            return self._call("fmuladd", power, down, self._call("fmuladd", power, up, x))

        before, after = (
            b.load(b.bitcast(b.gep(w, [at]), reals.as_pointer()), align=1, typ=reals)
            for w in (w0, w1)
        )
        d, q = b.fsub(after, before), rounded(before)
        moved = b.fsub(rounded(b.fadd(q, d)), q)
        size = b.bitcast(self._call("fabs", after), wholes)
        frozen, applied, idle, intended, top = map(b.load, self.slots)
        for start in range(0, self.lanes, self.kept):
            m, u, s = (self._take(v, range(start, start + self.kept)) for v in (moved, d, size))
            frozen = b.add(frozen, b.zext(b.fcmp_ordered("==", m, m.type(None)), frozen.type))
            idle = b.add(idle, b.zext(b.fcmp_ordered("==", u, u.type(None)), idle.type))
            applied = self._call("fmuladd", m, u, applied)
            intended = self._call("fmuladd", u, u, intended)
            top = self._call("smax", top, s)
        for slot, value in zip(self.slots, (frozen, applied, idle, intended, top), strict=True):
            b.store(value, slot)

    def totals(self, rest: _Sums) -> list[Any]:
        """Each sum over the lanes, with `rest`'s single lane."""
        b, results = self.b, []
        joins = (b.add, b.fadd, b.add, b.fadd, lambda x, y: self._call("smax", x, y))
        for slot, other, join in zip(self.slots, rest.slots, joins, strict=True):
            total = b.load(slot)
            while (half := total.type.count // 2) > 0:
                total = join(
                    self._take(total, range(half)), self._take(total, range(half, 2 * half))
                )
            results.append(b.extract_element(join(total, b.load(other)), ir.IntType(32)(0)))
        return [*results[:-1], b.bitcast(results[-1], self.real)]


def _prefetch(builder: Any, place: Any) -> None:
    byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    ahead = builder.gep(builder.bitcast(place, byte), [word(_AHEAD)])
    builder.call(function, [ahead, word(0), word(3), word(1)])  # to read, into every cache


@intrinsic
def fast_tile(_: Any, w0: Any, w1: Any, n: Any, magic: Any, floor: Any) -> Any:
    """The frozen count, sum(applied * d), the idle count, sum(d * d) and max(abs(w1)).

    All in the data's own precision. The compiler drops those that a caller does not use.
    """
    whole = types.Integer.from_bitwidth(magic.bitwidth)
    result = types.Tuple([whole, magic, whole, magic, magic])

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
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
