"""The rates that a live scheduler will give, read without stepping it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from ulpfreeze.schedules.schedule import RateCurve, Schedule
from ulpfreeze.schedules.torch_schedulers import count_of, rebuild
from ulpfreeze.support.arrays import StateDict

_POINTS = 4096
_EXACT_STEPS = 32  # at the start, where the plan is held against the run


@dataclass(frozen=True)
class Cadence:
    """A run of `total` steps with `taken` behind it; its scheduler advances each `every` steps."""

    taken: int
    total: float
    every: float = 1


def planned_schedule(
    scheduler: LRScheduler | None, group: StateDict, cadence: Cadence
) -> Schedule | None:
    """The first parameter group's schedule, or None where it cannot be known."""
    taken, total, every = cadence.taken, cadence.total, cadence.every
    if not (math.isfinite(total) and math.isfinite(every) and total > taken and every >= 1):
        return None
    early = np.arange(taken + 1, min(taken + _EXACT_STEPS, total) + 1)
    steps = np.union1d(early, np.linspace(1, total, _POINTS).round())
    try:
        if scheduler is None:
            rates = np.full(len(steps), float(group["lr"]))
        else:
            curve, count = _curve(scheduler, group), _count(scheduler)
            if curve is None or count is None:
                return None
            counts = count + (steps - 1) // every - taken // every
            rates = curve(np.maximum(counts, 0).astype(np.int64))
        return Schedule.from_points(steps, rates, source="the trainer")
    except Exception:  # a user's own function, called out of turn, may raise anything
        return None


def _count(scheduler: LRScheduler) -> int | None:
    count = getattr(scheduler, "last_epoch", None)
    return count if count is not None else count_of(scheduler.state_dict())


def _curve(scheduler: LRScheduler, group: StateDict) -> RateCurve | None:
    # Exact types only: a subclass may keep the same state and follow another rule.
    if type(scheduler).__module__ != lr_scheduler.__name__:
        return None
    if type(scheduler) is lr_scheduler.LambdaLR:
        base, factor = float(scheduler.base_lrs[0]), scheduler.lr_lambdas[0]
        return lambda counts: np.array([base * float(factor(n)) for n in counts.tolist()])
    parts = getattr(scheduler, "_schedulers", ())
    if any(_curve(part, group) is None for part in parts):
        return None
    found = rebuild(scheduler.state_dict(), group, 0)
    return found.rate if found else None
