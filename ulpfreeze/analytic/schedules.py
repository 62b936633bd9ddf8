"""The steps at which a schedule passes a critical learning rate."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule, decay_length

# Round numbers often meet exactly (half the lr, at half the run). Such a step counts as frozen,
# whichever way the arithmetic's last bit falls.
_TIE = 1e-12


class Window(NamedTuple):
    """The first and the last step that move. Both are NaN where none does."""

    first: np.ndarray
    last: np.ndarray


def freeze_step(schedule: Schedule, critical_lr: ArrayLike) -> np.ndarray:
    """The first step from which the rate stays at or below `critical_lr`; infinite if none.

    Steps count from 1, and those at rate 0 are passed over. Assumes that the critical rate holds
    through the run: weights that grow raise it, and freeze sooner. Raises InputError as
    `moving_window` does for `schedule` and the rate.
    """
    last = np.nan_to_num(moving_window(schedule, critical_lr).last)
    if schedule.kind == "points":
        active = np.flatnonzero(_every_rate(schedule)) + 1.0
        return np.append(active, np.inf)[np.searchsorted(active, last, side="right")]
    step = np.maximum(last + 1, 2 if schedule.warmup else 1)
    return np.where(step > schedule.steps, np.inf, step)[()]


def moving_window(schedule: Schedule, critical_lr: ArrayLike) -> Window:
    """The first and the last step whose rate is above `critical_lr`.

    A schedule given as points has no closed form, and is searched. Raises InputError if `schedule`
    is no `Schedule`, or the rate is negative.
    """
    if not isinstance(schedule, Schedule):
        raise InputError(
            f"schedule must be a Schedule, such as Schedule(3e-4, 1000): got {schedule!r:.60}"
        )
    critical = np.minimum(check.limit("critical_lr", critical_lr), schedule.lr) * (1 + _TIE)
    if schedule.kind == "points":
        rates = _every_rate(schedule)
        first = 1.0 + np.searchsorted(np.maximum.accumulate(rates), critical, side="right")
        tail = np.searchsorted(np.maximum.accumulate(rates[::-1]), critical, side="right")
        last = np.asarray(schedule.steps - tail, np.float64)
    else:
        ratio = np.minimum(critical / schedule.lr, 1)
        first = np.floor(schedule.warmup * ratio) + 2 if schedule.warmup else np.ones_like(ratio)
        length = decay_length(schedule)
        fallen = np.ceil(length * _decay_fraction(schedule, np.minimum(critical, schedule.lr)))
        last = np.where(ratio < 1, schedule.steps - length + fallen, 0)
    moves = first <= last
    return Window(np.where(moves, first, np.nan)[()], np.where(moves, last, np.nan)[()])


def _decay_fraction(schedule: Schedule, rate: np.ndarray) -> np.ndarray:
    """How far through its decay the schedule comes down to `rate`; 1 if it never does."""
    peak, floor = schedule.lr, schedule.min_lr
    if schedule.kind == "constant" or floor == peak:
        return np.ones_like(rate)
    rate = np.maximum(rate, floor)
    if schedule.kind == "exponential":
        return np.minimum(np.log(rate / peak) / np.log(floor / peak), 1)
    left = (rate - floor) / (peak - floor)
    return np.arccos(2 * left - 1) / np.pi if schedule.kind == "cosine" else 1 - left


def _every_rate(schedule: Schedule) -> np.ndarray:
    return schedule.rates(np.arange(1, schedule.steps + 1))
