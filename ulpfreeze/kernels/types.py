"""What every back end takes and gives."""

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
MANTISSAS = 23
RANDOM_BITS = 24  # as many as float32 holds exactly, so that every back end can use them
LARGEST, IDLE, INTENDED, FORMATS_AT = range(4)  # a count's columns; then two a format, the sweep

# What storing a step's result measures. `unchanged` weights kept their value; `frozen` ones lost
# their update too, which Kahan's buffer and stochastic rounding (in expectation) prevent.
STORE_SUMS = ("frozen", "unchanged", "idle", "applied", "intended")


def check_rounding(rounding: str, known: tuple[str, ...] = ROUNDINGS) -> None:
    if rounding not in known:
        raise InputError(f"unknown rounding {rounding!r}: choose from {', '.join(known)}")


def kahan_format(fmt: Format) -> Format:
    """The format of Kahan's buffer. One of 8 bits would underflow at once, so those get bf16."""
    return fmt if fmt.bits >= 16 else FORMATS["bf16"]


def overflow_value(fmt: Format) -> float:
    return {"inf": np.inf, "nan": np.nan, "saturate": fmt.largest}[fmt.overflow]


def magic_rounding(fmt: Format, dtype: np.dtype) -> tuple[float, float]:
    """For rounding by adding a number whose last bit is worth one ULP, and taking it away again.

    Gives that number for a value of 1, and the bound under which neither it nor q + d can
    overflow. The bound is 0 for a format that cannot be rounded so.
    """
    info = np.finfo(dtype)
    spare = info.nmant - fmt.mantissa_bits
    plain = fmt.subnormals and not (fmt.scaled or fmt.block)
    usable = spare >= 2 and plain and fmt.min_exponent >= info.minexp
    bound = min(fmt.largest / 2, 2.0 ** (info.maxexp - spare - 4)) if usable else 0.0
    return 1.5 * 2.0**spare, bound


class Key(NamedTuple):
    """Which random bits a rounding uses. Element i takes those at position `offset + i`."""

    seed: int
    step: int = 0
    tensor: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Rebuild:
    """Optimizer state that gives the weights before a step from those after it.

    The update was `step_size * exp_avg / (sqrt(exp_avg_sq) * root + eps)`, or with no `exp_avg_sq`
    just `step_size * exp_avg`, after the weights had been multiplied by `1 - decay`.
    """

    exp_avg: np.ndarray
    exp_avg_sq: np.ndarray | None
    step_size: float
    root: float = 1.0
    eps: float = 0.0
    decay: float = 0.0


def operands(before: "Array | Rebuild", after: Array) -> tuple[list[Any], list[float] | None]:
    """The arrays that a count reads, `after` first, and the factors of a `Rebuild`."""
    if not isinstance(before, Rebuild):
        return [after, before], None
    factors = [before.step_size, before.root, before.eps, before.decay, 1 / (1 - before.decay)]
    return [x for x in (after, before.exp_avg, before.exp_avg_sq) if x is not None], factors


@dataclass(frozen=True)
class Segments:
    """Stretches of a flat array that are counted apart: tensors, or sampled parts of them."""

    start: np.ndarray
    length: np.ndarray
    row: np.ndarray  # the length of the last axis, along which scales' blocks run

    @classmethod
    def packed(cls, length: object, row: object = None) -> Self:
        """Segments that follow each other from 0."""
        lengths = np.asarray(length, np.int64)
        rows = lengths if row is None else np.asarray(row, np.int64)
        return cls(np.cumsum(lengths) - lengths, lengths, rows)

    def take(self, chosen: np.ndarray | slice) -> "Segments":
        return Segments(self.start[chosen], self.length[chosen], self.row[chosen])

    def check_within(self, width: int) -> None:
        """The kernels read by address, with no bounds of their own."""
        if ((self.start < 0) | (self.start + self.length > width)).any():
            raise IndexError(f"a segment lies outside the {width} coordinates")

    def span(self, i: int) -> slice:
        return slice(self.start[i], self.start[i] + self.length[i])

    def sums(self, values: np.ndarray) -> np.ndarray:
        """From (steps, coordinates) to (steps, segments), in float64."""
        if len(self) == 1 and values.dtype == bool:  # far quicker than reduceat
            return np.array([[np.count_nonzero(row)] for row in values[:, self.span(0)]], float)
        edges = np.stack([self.start, self.start + self.length], axis=1).ravel()
        edges = edges[:-1] if edges[-1] == values.shape[1] else edges
        return np.add.reduceat(values, edges, axis=1, dtype=float)[:, ::2]

    def __len__(self) -> int:
        return len(self.start)


@dataclass(frozen=True)
class Updates:
    """Weights before and after some steps, each (steps, coordinates) with contiguous rows."""

    before: np.ndarray | Rebuild
    after: np.ndarray
    segments: Segments
    # (steps, segments): each whole tensor's largest magnitude, where only a sample is here
    tensor_max: np.ndarray | None = None


@dataclass
class Counts:
    """Sums over each segment at each step: (steps, segments), then formats or mantissas."""

    idle: np.ndarray
    intended: np.ndarray  # sum(d * d)
    largest: np.ndarray  # max(abs(after)); NaN if there is one
    frozen: np.ndarray
    applied: np.ndarray  # sum(applied * d), over the coordinates that stay finite
    sweep: np.ndarray  # frozen under m1 to m23; the last axis is empty unless asked for

    @classmethod
    def of(cls, table: Any, formats: int) -> Self:
        """Views of a count's columns, which are the last axis of an array or a tensor."""
        end = FORMATS_AT + 2 * formats
        frozen, applied = table[..., FORMATS_AT:end:2], table[..., FORMATS_AT + 1 : end : 2]
        idle, intended, largest = (table[..., column] for column in (IDLE, INTENDED, LARGEST))
        return cls(idle, intended, largest, frozen, applied, table[..., end:])


@dataclass
class Replayed:
    """One format's sums, each (steps, segments). Under stochastic rounding `unchanged` and
    `never_moved` are expected values, except in block formats, where they are the draw's."""

    frozen: np.ndarray
    unchanged: np.ndarray
    never_moved: np.ndarray
    applied: np.ndarray
    noise: np.ndarray  # sum((applied - d) ** 2)
    drift: np.ndarray  # sum((q - w) ** 2)
    norm: np.ndarray  # sum(w ** 2)


REPLAY_SUMS = len(fields(Replayed))


class Carry:
    """The state of a carried replay, for one flat array. The first step fills it.

    A device's back end replaces the arrays with tensors of its own.
    """

    def __init__(self, like: np.ndarray, rounding: Rounding, seed: int, tensor: int) -> None:
        self.rounding = rounding
        self.key = Key(seed, 0, tensor)  # step: how many have been replayed
        self.ends = False  # with the next call, which then need not leave the state behind
        self.stored: Any = np.empty_like(like)
        self.unmoved: Any = np.empty_like(like)  # the chance that it has never moved
        # Kahan's buffer, or under stochastic rounding the first stored value
        self.extra: Any = np.zeros(0 if rounding == "nearest" else like.shape, like.dtype)


class Backend(Protocol[Values]):
    """`reference`, `cpu` (Numba) or a `DeviceBackend` (Triton or torch). All give the same bits.

    `Values` are arrays for the first two, and tensors on its device for the third.
    """

    def round_array(self, x: Values, fmt: Format, key: Key | None = None) -> Values:
        """`x` on the format's grid: to nearest, or stochastically with the bits of `key`."""

    def store(
        self, old: Values, new: Values, fmt: Format, key: Key | None, buffer: Values | None
    ) -> Values:
        """Round `new` in place, as a step from `old` with Kahan's `buffer`. Gives STORE_SUMS."""

    def count(self, updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
        """Projected replay of several formats, and with `sweep` of every mantissa length."""

    def replay(self, updates: Updates, fmt: Format, carry: Carry | None = None) -> Replayed:
        """Replay of one format: carried if `carry` is given, which is then advanced."""
