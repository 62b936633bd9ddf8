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
    """The range of steps during which a weight changes. Both ends are NaN if there is none.

    Attributes:
        first: The first step that changes the weight.
        last: The last step that changes it.
    """

    first: np.ndarray
    last: np.ndarray


def freeze_step(schedule: Schedule, critical_lr: ArrayLike) -> np.ndarray:
    """Return the first step from which the learning rate stays at or below a critical one.

    It assumes that the critical learning rate is constant through the run. Weights that grow raise
    it, and so freeze sooner.

    Args:
        schedule: The learning rate `Schedule`.
        critical_lr: The learning rate at or below which updates are lost.

    Returns:
        The step, counted from 1, or infinity if there is none. Steps with a learning rate of 0 are
        skipped.

    Raises:
        InputError: If `schedule` is not a `Schedule`, or `critical_lr` is negative.
    """
    last = np.nan_to_num(moving_window(schedule, critical_lr).last)
    if schedule.kind == "points":
        active = np.flatnonzero(_all_lrs(schedule)) + 1.0
        return np.append(active, np.inf)[np.searchsorted(active, last, side="right")]
    step = np.maximum(last + 1, 2 if schedule.warmup else 1)
    return np.where(step > schedule.steps, np.inf, step)[()]


def moving_window(schedule: Schedule, critical_lr: ArrayLike) -> Window:
    """Return the first and the last step whose learning rate is above a critical one.

    A schedule given as points has no closed form, so its steps are searched.

    Args:
        schedule: The learning rate `Schedule`.
        critical_lr: The learning rate at or below which updates are lost.

    Returns:
        A `Window` of steps, counted from 1.

    Raises:
        InputError: If `schedule` is not a `Schedule`, or `critical_lr` is negative.
    """
    if not isinstance(schedule, Schedule):
        raise InputError(
            f"schedule must be a Schedule, such as Schedule(3e-4, 1000): got {schedule!r:.60}"
        )
    critical = np.minimum(
        check.not_negative_or_infinite("critical_lr", critical_lr), schedule.lr
    ) * (1 + _TIE)
    if schedule.kind == "points":
        lrs = _all_lrs(schedule)
        first = 1.0 + np.searchsorted(np.maximum.accumulate(lrs), critical, side="right")
        tail = np.searchsorted(np.maximum.accumulate(lrs[::-1]), critical, side="right")
        last = np.asarray(schedule.steps - tail, np.float64)
    else:
        ratio = np.minimum(critical / schedule.lr, 1)
        first = np.floor(schedule.warmup * ratio) + 2 if schedule.warmup else np.ones_like(ratio)
        length = decay_length(schedule)
        moving_decay_steps = np.ceil(
            length * _decay_fraction(schedule, np.minimum(critical, schedule.lr))
        )
        last = np.where(ratio < 1, schedule.steps - length + moving_decay_steps, 0)
    moves = first <= last
    return Window(np.where(moves, first, np.nan)[()], np.where(moves, last, np.nan)[()])


def _decay_fraction(schedule: Schedule, lr: np.ndarray) -> np.ndarray:
    """Return the fraction of the decay at which the schedule reaches `lr`; 1 if it never does."""
    peak, floor = schedule.lr, schedule.min_lr
    if schedule.kind == "constant" or floor == peak:
        return np.ones_like(lr)
    lr = np.maximum(lr, floor)
    if schedule.kind == "exponential":
        return np.minimum(np.log(lr / peak) / np.log(floor / peak), 1)
    remaining = (lr - floor) / (peak - floor)
    return np.arccos(2 * remaining - 1) / np.pi if schedule.kind == "cosine" else 1 - remaining


def _all_lrs(schedule: Schedule) -> np.ndarray:
    return schedule.rates(np.arange(1, schedule.steps + 1))
