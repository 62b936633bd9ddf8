"""The steps that a verdict on a watched run covers, and their learning rates."""

from typing import NamedTuple

import numpy as np

from ulpfreeze.report.words import count
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.watch.exchange import Status

_RECENT = 4  # logged learning rates, over which a rise shows a warm-up
_UNKNOWN_LENGTH = "The run's length is unknown, so this covers {}: give --steps."
_IN_WARM_UP = (
    "The learning rate is still rising, and no scheduler shows how far. Updates that are lost in a "
    "warm-up say little of the run: watch it until the peak."
)


class Horizon(NamedTuple):
    steps: int
    points: np.ndarray  # (steps, 2): a step and its lr, which is NaN if the optimizer has none
    note: str | None = None
    doubt: str | None = None  # why updates that are lost so far may not be lost later

    def lrs(self, steps: np.ndarray) -> np.ndarray:
        return np.interp(steps, *self.points.T)

    def schedule(self) -> Schedule | None:
        at = np.union1d(self.points[:, 0].clip(max=self.steps), [self.steps])
        lrs = self.lrs(at)
        return Schedule.from_points(at, lrs) if np.isfinite(lrs).all() and lrs.any() else None


def horizon_of(status: Status, is_complete: bool) -> Horizon:
    """A run that was cut short, or is still going, is forecast to its planned end."""
    seen, taken = np.array(status.lrs, float).reshape(-1, 2), max(status.steps, 1)
    if is_complete or (status.planned_steps and status.planned_steps <= taken):
        return Horizon(taken, seen)
    planned = np.array(status.planned_lrs, float).reshape(-1, 2)
    planned = planned[planned[:, 0] > seen[-1, 0]]
    points, steps = np.vstack([seen, planned]), status.planned_steps
    measured = f"Watched for {count(taken, 'step')}"
    if len(planned) and steps:
        return Horizon(steps, points, f"{measured}. The rest is forecast from the scheduler.")
    if len(planned):
        peak = int(points[points[:, 1].argmax(), 0])
        steps = max(2 * peak, taken) if peak > 1 else taken
        return Horizon(steps, points, _UNKNOWN_LENGTH.format(count(steps, "step")))

    recent = seen[-_RECENT:, 1]
    doubt = _IN_WARM_UP if len(recent) > 1 and (np.diff(recent) > 0).all() else None
    if steps:
        note = f"{measured}. No scheduler shows the rest, so its learning rate is held constant."
        return Horizon(steps, points, note, doubt)
    return Horizon(taken, points, _UNKNOWN_LENGTH.format(count(taken, "step")), doubt)
