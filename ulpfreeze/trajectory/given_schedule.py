"""Check the user's schedule against the files, and let it fill what they leave open."""

from __future__ import annotations

import numpy as np

from ulpfreeze.trajectory.rates import Rates, Seen, close
from ulpfreeze.trajectory.schedule import Schedule, scaled

_SLACK = 0.02  # for rates that were rounded in an export, or interpolated


def contradiction(given: Schedule, track: list[Seen], logged: dict[int, float]) -> str | None:
    """The worst disagreement, in words. A step either way is allowed: scripts count differently."""
    points = logged | {seen.position: seen.lr for seen in track}
    # A table that stops at step t does not know the next step's rate, which is the one saved.
    points = {t: lr for t, lr in points.items() if t < given.steps or given.kind != "points"}
    if not points:
        return None
    steps, rates = np.array(list(points), float), np.array(list(points.values()))
    near = np.array([given.rates(steps + shift) for shift in (-1, 0, 1, 2)])
    miss = np.maximum(near.min(axis=0) - rates, rates - near.max(axis=0))
    miss -= _SLACK * rates + 1e-4 * given.lr
    worst = int(miss.argmax())
    if miss[worst] <= 0:
        return None
    return f"at step {steps[worst]:,.0f} it has {near[2, worst]:.3g}, they {rates[worst]:.3g}"


def aligned(given: Schedule, track: list[Seen]) -> Schedule:
    """A log written after the scheduler's step has each rate one step early: move it back."""
    known = [seen for seen in track if seen.ahead == 1 and seen.step <= given.steps]
    if given.kind != "points" or not known:
        return given
    at, saved = np.array([s.position for s in known], float), np.array([s.lr for s in known])
    early, right = (close(given.rates(at + shift), saved, given.lr).all() for shift in (0, 1))
    if right or not early:
        return given
    steps, rates = given._points()
    return Schedule.from_points(steps + 1, rates, total_steps=given.steps, source=given.source)


def filled(rates: Rates, given: Schedule, factor: float, track: list[Seen]) -> Rates:
    schedule = scaled(given, factor)
    used = {s.step: float(schedule.rates(s.position)) for s in track if s.step <= schedule.steps}
    return Rates(schedule, True, used | rates.used, rates.momentum)


def differs(given: Schedule, saved: Schedule) -> bool:
    at = np.linspace(1, saved.steps, 200).round()
    return abs(given.steps - saved.steps) > 1 or not np.allclose(
        given.rates(at), saved.rates(at), rtol=_SLACK, atol=_SLACK * saved.lr
    )
