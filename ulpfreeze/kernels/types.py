"""The `Backend` protocol, and the types that every back end takes and returns.

The kernels share these names:

- `w0` and `w1` are the fp32 weights before and after a step, and `d = w1 - w0` is the update.
- `q` is a weight as the format stores it, and `rounded` is `q + d` rounded to the format.
- A weight is frozen if rounding loses its whole update, and idle if its update is exactly zero.
- The sums `applied`, of `(rounded - q) * d`, and `intended`, of `d * d`, give as their ratio the
  share of the update that gets through.
- A projected replay starts each step from the rounded `w0`. A carried replay keeps `q` from one
  step to the next, as a real low-precision run does.
- The sweep counts the frozen weights for every mantissa length, `m1` to `m23`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar, get_args

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.support.arrays import Array

Values = TypeVar("Values")
Rounding = Literal["nearest", "stochastic", "kahan"]
ROUNDINGS: tuple[str, ...] = get_args(Rounding)
MANTISSAS = 23  # the sweep's mantissa lengths
RANDOM_BITS = 24  # as many as float32 holds exactly, so that every back end can use them
# The columns of a table of counts. From FIRST_FORMAT on, each format has two (frozen and applied),
# and then the sweep has one for each mantissa length.
LARGEST, IDLE, INTENDED, FIRST_FORMAT = range(4)

# The sums that `Backend.store` returns. `unchanged` weights kept their value; `frozen` ones also
# lost their update, which Kahan summation and stochastic rounding (in expectation) prevent.
STORE_SUMS = ("frozen", "unchanged", "idle", "applied", "intended")


def check_rounding(rounding: str, known: tuple[str, ...] = ROUNDINGS) -> None:
    if rounding not in known:
        raise InputError(f"unknown rounding {rounding!r}: choose from {', '.join(known)}")


def kahan_format(fmt: Format) -> Format:
    """Return the Kahan buffer's format: bf16 for formats under 16 bits, which would underflow."""
    return fmt if fmt.bits >= 16 else FORMATS["bf16"]


def overflow_value(fmt: Format) -> float:
    return {"inf": np.inf, "nan": np.nan, "saturate": fmt.largest}[fmt.overflow]


def magic_rounding(fmt: Format, dtype: np.dtype) -> tuple[float, float]:
    """Return the constants for fast rounding by a "magic number".

    Adding a number whose last bit in `dtype` is worth one ULP of the format, and subtracting it
    again, rounds to nearest even. The first result is that number for a value of 1. The second is
    the magnitude below which neither it nor q + d can overflow, or 0 if the format cannot be
    rounded this way.
    """
    info = np.finfo(dtype)
    extra_bits = info.nmant - fmt.mantissa_bits
    simple = fmt.subnormals and not (fmt.scaled or fmt.block)
    usable = extra_bits >= 2 and simple and fmt.min_exponent >= info.minexp
    bound = min(fmt.largest / 2, 2.0 ** (info.maxexp - extra_bits - 4)) if usable else 0.0
    return 1.5 * 2.0**extra_bits, bound


def count_columns(formats: int, sweep: bool) -> int:
    """Return the number of columns in a table of counts for so many formats."""
    return FIRST_FORMAT + 2 * formats + (MANTISSAS if sweep else 0)


class Key(NamedTuple):
    """Selects the random bits of a stochastic rounding. Element i uses position `offset + i`."""

    seed: int
    step: int = 0
    tensor: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Rebuild:
    """Optimizer state from which the weights before a step can be rebuilt from those after it.

    The step multiplied the weights by `1 - decay`, and then subtracted
    `step_size * exp_avg / (sqrt(exp_avg_sq) * root + eps)`, or with no `exp_avg_sq` just
    `step_size * exp_avg`.
    """

    exp_avg: np.ndarray
    exp_avg_sq: np.ndarray | None
    step_size: float
    root: float = 1.0
    eps: float = 0.0
    decay: float = 0.0


def operands(before: "Array | Rebuild", after: Array) -> tuple[list[Any], list[float] | None]:
    """Return the arrays that counting reads, `after` first, and a `Rebuild`'s scalar factors."""
    if not isinstance(before, Rebuild):
        return [after, before], None
    factors = [before.step_size, before.root, before.eps, before.decay, 1 / (1 - before.decay)]
    return [x for x in (after, before.exp_avg, before.exp_avg_sq) if x is not None], factors


@dataclass(frozen=True)
class Segments:
    """Ranges of a flat array that are counted separately: tensors, or samples of them."""

    start: np.ndarray
    length: np.ndarray
    row: np.ndarray  # the length of the tensor's last axis, along which scale blocks run

    @classmethod
    def packed(cls, length: object, row: object = None) -> Self:
        """Make segments that lie back to back, starting at 0."""
        lengths = np.asarray(length, np.int64)
        rows = lengths if row is None else np.asarray(row, np.int64)
        return cls(np.cumsum(lengths) - lengths, lengths, rows)

    def take(self, chosen: np.ndarray | slice) -> "Segments":
        return Segments(self.start[chosen], self.length[chosen], self.row[chosen])

    def check_within(self, width: int) -> None:
        """Raise IndexError for a segment outside the array, since the kernels check no bounds."""
        if ((self.start < 0) | (self.start + self.length > width)).any():
            raise IndexError(f"a segment lies outside the {width} coordinates")

    def span(self, i: int) -> slice:
        return slice(self.start[i], self.start[i] + self.length[i])

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum (steps, coordinates) over each segment, giving (steps, segments) in float64."""
        if len(self) == 1 and values.dtype == bool:  # far quicker than reduceat
            return np.array([[np.count_nonzero(row)] for row in values[:, self.span(0)]], float)
        edges = np.stack([self.start, self.start + self.length], axis=1).ravel()
        if edges[-1] == values.shape[1]:  # reduceat refuses an index at the end
            edges = edges[:-1]
        return np.add.reduceat(values, edges, axis=1, dtype=float)[:, ::2]

    def __len__(self) -> int:
        return len(self.start)


@dataclass(frozen=True)
class Updates:
    """Weights before and after some steps, each (steps, coordinates) with contiguous rows."""

    before: np.ndarray | Rebuild
    after: np.ndarray
    segments: Segments
    # (steps, segments): each whole tensor's largest magnitude, if the segments are only samples
    tensor_max: np.ndarray | None = None


@dataclass
class Counts:
    """Sums over each segment at each step: (steps, segments), then formats or mantissas."""

    idle: np.ndarray
    intended: np.ndarray  # sum(d * d)
    largest: np.ndarray  # max(abs(after)); NaN if there is one
    frozen: np.ndarray
    applied: np.ndarray  # sum(applied * d), over the coordinates that stay finite
    sweep: np.ndarray  # frozen counts for m1 to m23; the last axis is empty without the sweep

    @classmethod
    def of(cls, table: Any, formats: int) -> Self:
        """Split a table of counts, an array or a tensor, into views along its last axis."""
        end = FIRST_FORMAT + 2 * formats
        frozen, applied = table[..., FIRST_FORMAT:end:2], table[..., FIRST_FORMAT + 1 : end : 2]
        idle, intended, largest = (table[..., column] for column in (IDLE, INTENDED, LARGEST))
        return cls(idle, intended, largest, frozen, applied, table[..., end:])


@dataclass
class Replayed:
    """The sums of one format's replay, each of shape (steps, segments).

    Under stochastic rounding, `unchanged` and `never_moved` are expected values. In block formats
    they are instead counted from the actual random draw.
    """

    frozen: np.ndarray
    unchanged: np.ndarray
    never_moved: np.ndarray
    applied: np.ndarray
    noise: np.ndarray  # sum((applied - d) ** 2)
    drift: np.ndarray  # sum((q - w) ** 2)
    norm: np.ndarray  # sum(w ** 2)


REPLAY_SUMS = len(fields(Replayed))


class Carry:
    """The state of a carried replay of one flat array. The first step fills it in.

    A device's back end replaces the arrays with tensors on that device.
    """

    def __init__(self, like: np.ndarray, rounding: Rounding, seed: int, tensor: int) -> None:
        self.rounding = rounding
        self.key = Key(seed, 0, tensor)  # its `step` counts the steps replayed so far
        self.ends = False  # True if the next call is the last, so need not write the state back
        self.stored: Any = np.empty_like(like)
        self.unmoved: Any = np.empty_like(like)  # the probability that a weight has never changed
        # The Kahan buffer, or under stochastic rounding the initial stored weights.
        self.extra: Any = np.zeros(0 if rounding == "nearest" else like.shape, like.dtype)


class Backend(Protocol[Values]):
    """`reference`, `cpu` (Numba) or a `DeviceBackend` (Triton or torch). All give the same bits.

    `Values` are arrays for the first two, and tensors on its device for the third.
    """

    def round_array(self, x: Values, fmt: Format, key: Key | None = None) -> Values:
        """Round `x` to the format: to nearest, or with a `key` stochastically."""

    def store(
        self, old: Values, new: Values, fmt: Format, key: Key | None, buffer: Values | None
    ) -> Values:
        """Round `new`, the result of an optimizer step from `old`, in place. Return STORE_SUMS.

        With a `key` the rounding is stochastic, and with a `buffer` it uses Kahan summation.
        """

    def count(self, updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
        """Run a projected replay of several formats, and with `sweep` of every mantissa length."""

    def replay(self, updates: Updates, fmt: Format, carry: Carry | None = None) -> Replayed:
        """Replay one format: projected, or carried if `carry` is given, which is then updated."""
