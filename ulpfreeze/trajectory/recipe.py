from __future__ import annotations

from ulpfreeze.trajectory.checkpoint import Run
from ulpfreeze.trajectory.saved import Saved
from ulpfreeze.trajectory.schedule import Schedule


def add_recipe(run: Run, saves: list[Saved], schedule: Schedule | None) -> None:
    run.schedule = schedule
