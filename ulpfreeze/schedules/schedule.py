"""The learning rate that each step of a run uses."""

import functools
import math
import numbers
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.errors import InputError
from ulpfreeze.support.checks import check_steps

KINDS = ("cosine", "linear", "constant", "wsd", "exponential")
RateCurve = Callable[[np.ndarray], np.ndarray]
_MOST_POINTS = 1_000_000


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule: `Schedule(6e-4, 10_000, "cosine", warmup=200, min_lr=6e-5)`.

    Step t (from 1) uses f(t - 1), as under torch's LambdaLR and Hugging Face's Trainer: with a
    warm-up, step 1 has rate 0 and step `warmup + 1` has `lr`; `min_lr` is reached just after the
    last step. "wsd" holds `lr`, then falls linearly over `decay_steps` (default: the last 20%).
    `source` says where the schedule came from, for `describe`. `kind` is one of `KINDS`, and
    `steps` counts optimizer steps. Raises InputError for values that make no schedule.
    """

    lr: float
    steps: int
    kind: str = "cosine"
    warmup: int = 0
    min_lr: float = 0.0
    _: KW_ONLY
    decay_steps: int | None = None
    source: str = field(default="", compare=False)
    # Steps, then rates, as float64. Bytes keep the class immutable, comparable and hashable.
    _table: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        for name in ("lr", "min_lr"):
            object.__setattr__(self, name, _rate(name, getattr(self, name)))
        object.__setattr__(self, "steps", check_steps("steps", self.steps, least=1))
        object.__setattr__(self, "warmup", check_steps("warmup", self.warmup, least=0))
        if self._table:
            return
        object.__setattr__(self, "kind", str(self.kind).lower())
        if self.kind not in KINDS:
            raise InputError(f"Unknown schedule kind {self.kind!r}. Use one of {', '.join(KINDS)}.")
        if self.lr == 0:
            raise InputError("lr is 0, so nothing would train. Give the run's peak learning rate.")
        if self.min_lr > self.lr:
            raise InputError(
                f"min_lr ({self.min_lr:g}) is above lr ({self.lr:g}). "
                "Give the final rate itself, not its ratio to the peak."
            )
        if self.warmup > self.steps:
            raise InputError(
                f"warmup ({self.warmup}) is longer than the run ({self.steps} steps). "
                "Count both in optimizer steps."
            )
        if self.kind == "exponential" and self.min_lr == 0:
            raise InputError("An exponential schedule never reaches min_lr 0. Give the final rate.")
        if self.kind == "constant" and self.min_lr not in (0, self.lr):
            raise InputError("A constant schedule has no min_lr. Drop it, or choose another kind.")
        if self.decay_steps is not None:
            if self.kind != "wsd":
                raise InputError(f"decay_steps applies to wsd only, not to {self.kind}. Drop it.")
            object.__setattr__(self, "decay_steps", check_steps("decay_steps", self.decay_steps, 1))
            if self.decay_steps + self.warmup > self.steps:
                raise InputError(
                    f"decay_steps ({self.decay_steps}) and warmup ({self.warmup}) are together "
                    f"longer than the run ({self.steps} steps). Shorten one."
                )

    @classmethod
    def from_points(
        cls, steps: ArrayLike, rates: ArrayLike, *, total_steps: int | None = None, source: str = ""
    ) -> Self:
        """The rates that some steps (from 1) used, joined by lines and level past either end.

        The run ends at the last point, unless `total_steps` says otherwise. `source` is for
        `describe`. Raises InputError for a repeated step, or for `rates` that are negative or do
        not pair with the steps.
        """
        try:
            at, values = np.asarray(steps, np.float64), np.asarray(rates, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise InputError("steps and rates must be sequences of numbers.") from None
        if at.ndim != 1 or at.shape != values.shape or not at.size:
            raise InputError(
                f"steps has shape {at.shape} and rates {values.shape}. Give one rate for each step."
            )
        if not (np.isfinite(at).all() and (at >= 1).all() and (at == np.floor(at)).all()):
            raise InputError("steps must be whole numbers from 1. If yours count from 0, add 1.")
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise InputError("rates must be finite and not negative. Remove the other points.")
        order = np.argsort(at)
        at, values = at[order], values[order]
        if (twice := at[1:][at[1:] == at[:-1]]).size:
            raise InputError(f"steps has {twice[0]:.0f} twice. Give one rate for each step.")
        return cls(
            float(values.max()),
            int(at[-1]) if total_steps is None else total_steps,
            "points",
            warmup=int(at[values.argmax()]) - 1 if values.argmax() else 0,
            min_lr=float(values[-1]),
            source=source,
            _table=at.tobytes() + values.tobytes(),
        )

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        column: str | None = None,
        lr: float | None = None,
        steps: int | None = None,
        kind: str | None = None,
        warmup: int | None = None,
        min_lr: float | None = None,
        decay_steps: int | None = None,
    ) -> "Schedule":
        """Read a CSV or JSON export of the rates; `column` picks one where there are several.

        `lr`, `steps`, `kind`, `warmup`, `min_lr` and `decay_steps` complete a partial log.
        Raises InputError, naming the line, if `path` is unreadable or is not one run's rates.
        """
        from ulpfreeze.schedules.lr_log import read_lr_file

        return read_lr_file(path, column, Overrides(lr, steps, kind, warmup, min_lr, decay_steps))

    def rates(self, steps: ArrayLike) -> np.ndarray:
        """The rate that each of `steps` uses. Past the run's end, the final rate holds."""
        at = np.asarray(steps, np.float64)
        if self._table:
            return np.asarray(np.interp(at, *self._points()))
        done = np.maximum(at - 1, 0)
        start = self.steps - decay_length(self)
        progress = np.clip((done - start) / max(1, self.steps - start), 0, 1)
        if self.kind == "constant":
            after = np.full_like(done, self.lr)
        elif self.kind == "exponential":
            after = self.lr * (self.min_lr / self.lr) ** progress
        else:
            left = 0.5 * (1 + np.cos(np.pi * progress)) if self.kind == "cosine" else 1 - progress
            after = self.min_lr + (self.lr - self.min_lr) * left
        return np.where(done < self.warmup, self.lr * (done / max(1, self.warmup)), after)

    def describe(self) -> str:
        """What the schedule is and where it came from, in one line."""
        if self._table:
            at = self._points()[0]
            text = f"peak {self.lr:.3g}, last {self.min_lr:.3g}, {self.steps:,} steps"
            if at.size < self.steps:
                text += f", interpolated from {at.size:,} of them"
        else:
            text = f"{self.kind}, lr {self.lr:.3g}"
            if self.kind != "constant":
                text += f" to {self.min_lr:.3g}"
            text += f", {self.steps:,} steps"
            if self.warmup:
                text += f", {self.warmup:,} of warm-up"
            if self.kind == "wsd":
                text += f", {decay_length(self):,} of decay"
        return f"{text} (from {self.source})" if self.source else text

    def _points(self) -> np.ndarray:
        return np.frombuffer(self._table, np.float64).reshape(2, -1)


class Overrides(NamedTuple):
    """As `Schedule`'s arguments."""

    lr: float | None = None
    steps: int | None = None
    kind: str | None = None
    warmup: int | None = None
    min_lr: float | None = None
    decay_steps: int | None = None


def decay_length(schedule: Schedule) -> int:
    """The steps over which a named kind falls."""
    after_warmup = schedule.steps - schedule.warmup
    if schedule.kind != "wsd":
        return after_warmup
    return schedule.decay_steps or min(max(1, round(schedule.steps / 5)), after_warmup)


def delayed(schedule: Schedule) -> Schedule:
    """A schedule of points, with each rate one step later."""
    at, rates = schedule._points()
    return Schedule.from_points(at + 1, rates, total_steps=schedule.steps, source=schedule.source)


def scaled(schedule: Schedule, factor: float) -> Schedule:
    """The same shape at `factor` times the rate, as another parameter group follows it."""
    if factor == 1:
        return schedule
    if schedule._table or factor == 0:
        at = schedule._points()[0] if schedule._table else np.array([schedule.steps])
        rates = schedule.rates(at) * factor
        return Schedule.from_points(at, rates, total_steps=schedule.steps, source=schedule.source)
    return replace(schedule, lr=schedule.lr * factor, min_lr=schedule.min_lr * factor)


@functools.lru_cache(64)
def stopped(schedule: Schedule, last: int) -> Schedule:
    """With a rate of 0 after step `last`."""
    at = np.unique(np.linspace(1, last, min(last, 4096)).round())
    rates, total = [*schedule.rates(at), 0], max(schedule.steps, last + 1)
    return Schedule.from_points([*at, last + 1], rates, total_steps=total, source=schedule.source)


def _rate(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # a whole number too long for a float
            rate = float(value)
            if math.isfinite(rate) and rate >= 0:
                return rate
    raise InputError(f"{name} is {value!r}. Give a finite rate that is not negative, such as 3e-4.")


@dataclass(frozen=True)
class SchedulePlan:
    """A schedule that the files suggest. It is used only if it gives the saved rates."""

    rates: RateCurve  # of steps from 1; valid one step past the end too
    peak: float
    steps: int | None  # the run's length, if the schedule has an end
    source: str
    declared: bool = False  # the layout fixes its meaning, so it holds where no rate is saved
    named: Schedule | None = None  # the same, where it is one of the named kinds

    @classmethod
    def of(cls, schedule: Schedule, *, declared: bool = False) -> Self:
        return cls(schedule.rates, schedule.lr, schedule.steps, schedule.source, declared, schedule)

    def schedule(self, last: int) -> Schedule:
        """Up to its own end, or to step `last` if that is later."""
        steps = check_steps("the run's length", max(self.steps or 1, last), least=1)
        if self.named is not None and steps == self.steps:
            return self.named
        at = np.linspace(1, steps, min(steps, _MOST_POINTS)).round()
        return Schedule.from_points(at, self.rates(at).clip(0), source=self.source)


def check_trains(schedule: object) -> Schedule:
    """A user's argument, which must have a rate above 0."""
    if not isinstance(schedule, Schedule):
        raise InputError(
            f"schedule is a {type(schedule).__name__}: pass one such as "
            "ulpfreeze.Schedule(lr=2e-5, steps=1000)"
        )
    if not schedule.lr or (schedule.steps == 1 and not schedule.rates(1)):
        raise InputError("schedule has no rate above 0, so nothing would train: check its source")
    return schedule
