"""The learning rate that each step of a run uses."""

import functools
import math
import numbers
import os
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.errors import InputError
from ulpfreeze.support.checks import check_steps

KINDS = ("cosine", "linear", "constant", "wsd", "exponential")
# How far a log may be from the schedule that completes it, as a share of the peak. It allows for a
# min_lr that was not given and for rounding in the log.
_FIT_TOLERANCE = 0.02
_TABLE_POINTS = 4096  # enough to stand for a smooth curve


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule: `Schedule(6e-4, 10_000, "cosine", warmup=200, min_lr=6e-5)`.

    Steps count from 1, and step t uses f(t - 1), as under torch's LambdaLR and Hugging Face's
    Trainer. So with a warm-up, step 1 has a learning rate of 0 and step `warmup + 1` has `lr`, and
    `min_lr` is reached just after the last step. For any other shape, use `from_points` or
    `from_file`.

    Args:
        lr: The peak learning rate.
        steps: The length of the run, in optimizer steps.
        kind: The shape after the warm-up: "cosine", "linear", "constant", "exponential", or "wsd"
            (warmup-stable-decay), which holds `lr` and then falls linearly.
        warmup: The number of steps over which the learning rate rises linearly from 0.
        min_lr: The final learning rate itself, not its ratio to the peak.
        decay_steps: For "wsd", the length of the decay. The default is the last 20% of the run.
        source: Where the schedule came from, which `describe` mentions.

    Raises:
        InputError: If a value is out of range, or the values contradict each other.
    """

    lr: float
    steps: int
    kind: str = "cosine"
    warmup: int = 0
    min_lr: float = 0.0
    _: KW_ONLY
    decay_steps: int | None = None
    source: str = field(default="", compare=False)
    # The points of `from_points`: steps, then learning rates, as float64. Bytes keep the class
    # immutable, comparable and hashable.
    _table: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        for name in ("lr", "min_lr"):
            object.__setattr__(self, name, _check_lr(name, getattr(self, name)))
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
                "Give the final learning rate itself, not its ratio to the peak."
            )
        if self.warmup > self.steps:
            raise InputError(
                f"warmup ({self.warmup}) is longer than the run ({self.steps} steps). "
                "Count both in optimizer steps."
            )
        if self.kind == "exponential" and self.min_lr == 0:
            raise InputError(
                "An exponential schedule never reaches min_lr 0. Give the final learning rate."
            )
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
        """Build a schedule from the learning rates at some steps.

        The learning rate is interpolated linearly between the points, and is constant before the
        first and after the last.

        Args:
            steps: Optimizer steps, counted from 1, in any order.
            rates: The learning rate that each of those steps uses.
            total_steps: The length of the run. The default is the last of `steps`.
            source: Where the points came from, which `describe` mentions.

        Returns:
            A schedule whose `kind` is "points".

        Raises:
            InputError: If a step is repeated or is not a whole number from 1, a learning rate is
                negative or not finite, or `steps` and `rates` differ in length.
        """
        try:
            point_steps, lrs = np.asarray(steps, np.float64), np.asarray(rates, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise InputError("steps and rates must be sequences of numbers.") from None
        if point_steps.ndim != 1 or point_steps.shape != lrs.shape or not point_steps.size:
            raise InputError(
                f"steps has shape {point_steps.shape} and rates {lrs.shape}. Give one learning "
                "rate for each step."
            )
        if not (
            np.isfinite(point_steps).all()
            and (point_steps >= 1).all()
            and (point_steps == np.floor(point_steps)).all()
        ):
            raise InputError("steps must be whole numbers from 1. If yours count from 0, add 1.")
        if not (np.isfinite(lrs).all() and (lrs >= 0).all()):
            raise InputError("rates must be finite and not negative. Remove the other points.")
        order = np.argsort(point_steps)
        point_steps, lrs = point_steps[order], lrs[order]
        repeated = point_steps[1:][point_steps[1:] == point_steps[:-1]]
        if repeated.size:
            raise InputError(
                f"steps has {repeated[0]:.0f} twice. Give one learning rate for each step."
            )
        return cls(
            float(lrs.max()),
            int(point_steps[-1]) if total_steps is None else total_steps,
            "points",
            warmup=int(point_steps[lrs.argmax()]) - 1 if lrs.argmax() else 0,
            min_lr=float(lrs[-1]),
            source=source,
            _table=point_steps.tobytes() + lrs.tobytes(),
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
        """Read a log of learning rates, exported as CSV, JSON or JSON Lines.

        If the log covers only part of the run, the rest comes from the one named schedule that
        agrees with the log and with the arguments from `lr` on.

        Args:
            path: An export from TensorBoard, Weights & Biases, Lightning or a spreadsheet, or
                Trainer's trainer_state.json.
            column: The name of the learning rate column, if the file has several.
            lr: The peak learning rate, to complete a partial log.
            steps: The length of the run, in optimizer steps. The default is the length that the
                file states, or else its last step.
            kind: The kind of schedule, to complete a partial log.
            warmup: The number of warm-up steps, to complete a partial log.
            min_lr: The final learning rate, to complete a partial log.
            decay_steps: The length of a "wsd" decay, to complete a partial log.

        Returns:
            A schedule whose `kind` is "points".

        Raises:
            InputError: If the file cannot be read, does not hold the learning rates of exactly one
                run, or is partial and cannot be completed. The message names the line at fault, if
                there is one.
        """
        from ulpfreeze.schedules.lr_log import read_lr_log

        path = Path(path)
        if steps is not None:
            check_steps("steps", steps, least=1)
        log = read_lr_log(path, column)
        logged = Schedule.from_points(log.steps, log.lrs, source=log.source)
        given = Overrides(lr, steps or log.total_steps, kind, warmup, min_lr, decay_steps)
        return _complete_log(logged, log.steps, given, path)

    def rates(self, steps: ArrayLike) -> np.ndarray:
        """Return the learning rate that each of `steps` uses.

        Args:
            steps: One optimizer step or an array of them, counted from 1. Steps past the end of the
                run get the final learning rate.

        Returns:
            A float64 array with the shape of `steps`.
        """
        at = np.asarray(steps, np.float64)
        if self._table:
            return np.asarray(np.interp(at, *self._points()))
        done = np.maximum(at - 1, 0)
        decay_start = self.steps - decay_length(self)
        progress = np.clip((done - decay_start) / max(1, self.steps - decay_start), 0, 1)
        if self.kind == "constant":
            after_warmup = np.full_like(done, self.lr)
        elif self.kind == "exponential":
            after_warmup = self.lr * (self.min_lr / self.lr) ** progress
        else:
            remaining = (
                0.5 * (1 + np.cos(np.pi * progress)) if self.kind == "cosine" else 1 - progress
            )
            after_warmup = self.min_lr + (self.lr - self.min_lr) * remaining
        return np.where(done < self.warmup, self.lr * (done / max(1, self.warmup)), after_warmup)

    def describe(self) -> str:
        """Describe the schedule in words.

        Returns:
            One line with its shape, its length and where it came from.
        """
        if self._table:
            at = self._points()[0]
            text = f"peak lr {self.lr:.3g}, final lr {self.min_lr:.3g}, {self.steps:,} steps"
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
    """The arguments of `Schedule` that the user gave; None for those not given."""

    lr: float | None = None
    steps: int | None = None
    kind: str | None = None
    warmup: int | None = None
    min_lr: float | None = None
    decay_steps: int | None = None


def decay_length(schedule: Schedule) -> int:
    """Return the number of steps over which a schedule of a named kind decays."""
    after_warmup = schedule.steps - schedule.warmup
    if schedule.kind != "wsd":
        return after_warmup
    return schedule.decay_steps or min(max(1, round(schedule.steps / 5)), after_warmup)


def delayed(schedule: Schedule) -> Schedule:
    """Return a schedule of points with each learning rate one step later."""
    steps, lrs = schedule._points()
    return Schedule.from_points(steps + 1, lrs, total_steps=schedule.steps, source=schedule.source)


def scaled(schedule: Schedule, factor: float) -> Schedule:
    """Return the schedule times `factor`, as for a parameter group with another peak."""
    if factor == 1:
        return schedule
    if schedule._table or factor == 0:
        steps = schedule._points()[0] if schedule._table else np.array([schedule.steps])
        lrs = schedule.rates(steps) * factor
        return Schedule.from_points(steps, lrs, total_steps=schedule.steps, source=schedule.source)
    return replace(schedule, lr=schedule.lr * factor, min_lr=schedule.min_lr * factor)


@functools.lru_cache(64)
def stopped(schedule: Schedule, last: int) -> Schedule:
    """Return the schedule with a learning rate of 0 after step `last`."""
    steps = np.unique(np.linspace(1, last, min(last, _TABLE_POINTS)).round())
    lrs, total = [*schedule.rates(steps), 0], max(schedule.steps, last + 1)
    return Schedule.from_points([*steps, last + 1], lrs, total_steps=total, source=schedule.source)


def lr_mismatch(schedule: Schedule, steps: np.ndarray, lrs: np.ndarray) -> np.ndarray:
    """Return how far each of `lrs` is from the schedule; 0 or less where the two agree.

    Scripts count from 0 or from 1, and log before or after the scheduler's step, so any value that
    the schedule takes from one step before to two steps after agrees.
    """
    nearby = np.array([schedule.rates(steps + shift) for shift in (-1, 0, 1, 2)])
    return np.maximum(nearby.min(axis=0) - lrs, lrs - nearby.max(axis=0))


def _check_lr(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # a whole number too long for a float
            lr = float(value)
            if math.isfinite(lr) and lr >= 0:
                return lr
    raise InputError(
        f"{name} is {value!r}. Give a finite learning rate that is not negative, such as 3e-4."
    )


def check_trains(schedule: object) -> Schedule:
    """Return the user's `schedule` argument if it is a Schedule that would train at all."""
    if not isinstance(schedule, Schedule):
        raise InputError(
            f"schedule is a {type(schedule).__name__}: pass one such as "
            "ulpfreeze.Schedule(lr=2e-5, steps=1000)"
        )
    if not schedule.lr or (schedule.steps == 1 and not schedule.rates(1)):
        raise InputError(
            "schedule has no learning rate above 0, so nothing would train: check its source"
        )
    return schedule


def _complete_log(logged: Schedule, steps: np.ndarray, given: Overrides, path: Path) -> Schedule:
    """Extend a log of `steps` to the whole run, by the one named schedule that agrees with it."""
    first, last, total = int(steps[0]), int(steps[-1]), given.steps or logged.steps
    if last > total + 1:
        raise InputError(
            f"{path} goes on to step {last:,}, but the run has {total:,} steps. The log may count "
            "batches, not optimizer steps."
        )
    if len(steps) > 1:
        interval = np.diff(steps).max()
        has_end = total - last <= interval
    else:
        interval = first
        has_end = total <= last
    has_start = first <= max(2 * interval, total / 100)
    if has_start and has_end:
        if given._replace(steps=None) != Overrides():
            raise InputError(
                f"{path} holds the whole schedule: drop --lr, --schedule, --warmup, --min-lr and "
                "--decay-steps"
            )
        return replace(logged, steps=total)

    coverage = f"{path} covers steps {first:,} to {last:,}"
    if not has_end:
        coverage += f" of {total:,}"
    if not (has_start or given.lr):
        raise InputError(
            f"{coverage}, so the start is missing. Add the earlier log to the file, or also give "
            "--lr, --warmup and --schedule."
        )
    fits = _schedules_that_fit(logged, steps, given._replace(steps=total), has_start)
    if len(fits) != 1:
        raise InputError(
            f"{coverage}. The log and the flags do not identify one standard schedule, so the rest "
            "of the run is not known: also give --schedule, --lr, --warmup and --min-lr."
        )
    (fit,) = fits
    grid = np.union1d(np.linspace(1, total, _TABLE_POINTS).round(), [fit.warmup + 1])
    missing = (grid > last) & (grid <= total)
    if not has_start:
        missing |= (grid < first) & (grid <= total)
    added = grid[missing]
    lrs = [*logged.rates(steps), *fit.rates(added)]
    source = f"{logged.source}, completed as {fit.describe()}"
    return Schedule.from_points([*steps, *added], lrs, total_steps=total, source=source)


def _schedules_that_fit(
    logged: Schedule, steps: np.ndarray, given: Overrides, has_start: bool
) -> list[Schedule]:
    """Return the named schedules that agree with both the log and the user's arguments."""
    lrs, peak = logged.rates(steps), given.lr or logged.lr
    top = int(lrs.argmax())
    if given.lr is None and top == len(steps) - 1:  # the learning rate may still be rising
        return []
    if given.kind is None and lrs[-1] > peak * (1 - _FIT_TOLERANCE):  # no decay has begun
        return []
    warmup = given.warmup
    if warmup is None:
        warmup = _warmup_length(steps[: top + 1], lrs[: top + 1] / peak) if has_start else 0
    total, min_lr = given.steps or 1, given.min_lr or 0.0
    kinds = [given.kind] if given.kind else ["cosine", "linear"]
    fits = []
    for kind in kinds:
        try:
            fit = Schedule(peak, total, kind, warmup, min_lr, decay_steps=given.decay_steps)
        except InputError:
            if given.kind:
                raise
            continue
        if lr_mismatch(fit, steps, lrs).max() <= _FIT_TOLERANCE * peak:
            fits.append(fit)
    return fits


def _warmup_length(steps: np.ndarray, shares_of_peak: np.ndarray) -> int:
    """Return the length of a linear warm-up through the last two points below the peak."""
    rising = shares_of_peak < 1 - _FIT_TOLERANCE
    ends, heights = [1, *steps[rising]][-2:], [0, *shares_of_peak[rising]][-2:]
    if heights[-1] <= heights[0]:
        return 0
    return round((ends[-1] - ends[0]) / (heights[-1] - heights[0]))
