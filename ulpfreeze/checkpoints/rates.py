"""One parameter group's schedule, and the rate that each saved step used, from the files.

A saved rate is usually the next step's, so it is never taken for the last step's without a reason.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.checkpoints.checkpoint import Coverage
from ulpfreeze.checkpoints.raw import RawOptimizer
from ulpfreeze.errors import InputError
from ulpfreeze.schedules import torch_schedulers
from ulpfreeze.schedules.schedule import Candidate, Schedule, scaled
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.lazy import as_number

_MOST_SKIPPED = 50  # steps that fp16's loss scaler may have withheld from the scheduler


@dataclass(frozen=True)
class LrObservation:
    """A group as one checkpoint saved it."""

    step: int
    lr: float
    options: StateDict
    optimizer: RawOptimizer
    has_epoch: bool

    @property
    def count(self) -> int | None:
        return torch_schedulers.count_of(self.optimizer.scheduler)

    @property
    def position(self) -> int:
        """The step by the schedule's own clock, which stands still when a step is skipped."""
        count = self.count
        return count if self.optimizer.periods == [1] and count and count < self.step else self.step

    @property
    def ahead(self) -> int | None:
        """1 if the saved rate is known to be the next step's, 0 if this step's."""
        if self.optimizer.periods == [1] or self.count == self.step:
            return 1
        return 0 if self.count == self.step - 1 else None


@dataclass
class GroupRates:
    schedule: Schedule | None = None
    coverage: Coverage = Coverage.NONE
    used: dict[int, float] = field(default_factory=dict)  # the rate that each saved step used
    momentum: dict[int, float] = field(default_factory=dict)  # where a scheduler cycles it
    note: str = ""


def close(a: ArrayLike, b: ArrayLike, peak: float) -> np.ndarray:
    return np.isclose(a, b, rtol=1e-6, atol=1e-12 * peak)


def from_scheduler(
    track: list[LrObservation], group: int, last: int, total: int | None
) -> GroupRates | None:
    state = track[-1].optimizer.scheduler
    counts = [seen.count for seen in track]
    found = state and torch_schedulers.rebuild(state, track[-1].options, group)
    if not found or None in counts:
        return None
    saved = np.array([seen.lr for seen in track])
    if not close(found.rate(np.array(counts, float)), saved, saved.max()).all():
        return None
    clocks = _clocks(track)
    result = GroupRates()
    for seen in track:
        ticks = {(seen.position - 1) * per // every for per, every in clocks}
        if len(ticks) == 1:
            tick = np.array(list(ticks), float)
            result.used[seen.step] = float(found.rate(tick)[0])
            if found.momentum:
                result.momentum[seen.step] = float(found.momentum(tick)[0])
    if len(clocks) != 1:
        return replace(from_points(track, {}, last), used=result.used, momentum=result.momentum)
    ((per, every),) = clocks
    steps = total or (found.length and found.length * every // per)
    rate = found.rate
    plan = Candidate(lambda at: rate((at - 1) * per // every), 0, steps, f"the saved {found.name}")
    result.schedule = plan.schedule(last)
    result.coverage = Coverage.WHOLE_RUN if steps else Coverage.FROM_START
    if not steps:
        result.note = f"The saved {found.name} does not say how long the run is"
    return result


def _clocks(track: list[LrObservation]) -> list[tuple[int, int]]:
    """The paces that fit, as (scheduler's steps, per so many of the optimizer's)."""
    pairs = [(seen.position, seen.count or 0) for seen in track]
    per = pairs[-1][1] // pairs[-1][0]
    if per > 1 and all(count == per * step for step, count in pairs):
        return [(per, 1)]  # Accelerate steps it once for each process
    low = max((step - 1) // (count + 1) + 1 for step, count in pairs)
    high = min((step // count for step, count in pairs if count), default=2**53)
    periods = track[-1].optimizer.periods
    if low == 1 <= high and pairs[-1][0] > 2:
        periods = [1]
    elif periods is None and track[-1].has_epoch and high < 2**53:  # saved as each epoch ends
        common = math.gcd(*(step for step, _ in pairs))
        small = [n for n in range(1, min(math.isqrt(common), 10**5) + 1) if common % n == 0]
        periods = [*small, *(common // n for n in small)]
    fitting = {period for period in periods or () if low <= period <= high}
    return [(1, period) for period in fitting or ({low, high} if low <= high else ())]


def fitting_plans(
    plans: list[Candidate], track: list[LrObservation], logged: dict[int, float], ratio: float = 1
) -> list[tuple[Candidate, float]]:
    """The plans that give every saved and logged rate, each with the group's multiple of it."""
    saved = np.array([seen.lr for seen in track])
    at = np.array([seen.position for seen in track], float)
    shifts = [np.array([guess if s.ahead is None else s.ahead for s in track]) for guess in (0, 1)]
    steps, rates = np.array(list(logged), float), np.array(list(logged.values()))
    found = []
    for plan in plans:
        initial = as_number(track[-1].options.get("initial_lr")) if track else None
        factor = ratio if initial is None else initial / plan.peak
        peak = plan.peak * factor
        if not any(close(plan.rates(at + shift) * factor, saved, peak).all() for shift in shifts):
            continue
        unexplained = np.ones(steps.size, bool)
        for lag in (0, -1, *range(1, _MOST_SKIPPED)):
            expected = plan.rates(np.maximum(steps[unexplained] - lag, 1)) * factor
            unexplained[unexplained] = ~close(expected, rates[unexplained], peak)
        if not unexplained.any() and (plan.declared or not close(saved, peak, peak).all()):
            found.append((plan, factor))
    return found


def from_plans(
    found: list[tuple[Candidate, float]], track: list[LrObservation], last: int
) -> GroupRates | None:
    if not found:
        return None
    plan, factor = found[0]
    schedule = plan.schedule(last)
    decay = np.linspace(min(schedule.warmup + 2, schedule.steps), schedule.steps, 101).round()
    if not all(close(p.rates(decay), plan.rates(decay), plan.peak).all() for p, _ in found):
        return None
    result = GroupRates(scaled(schedule, factor), Coverage.WHOLE_RUN)
    at = np.array([seen.position for seen in track], float)
    used = plan.rates(at)
    agreed = np.all([close(other.rates(at), used, plan.peak) for other, _ in found], axis=0)
    for seen, rate, sure in zip(track, used, agreed, strict=True):
        if sure:
            result.used[seen.step] = float(rate * factor)
    return result


def fitted_plans(track: list[LrObservation], logged: dict[int, float]) -> list[Candidate]:
    """Warm-up and decay of whole numbers of steps through the saved rates: LambdaLR saves no more.

    Two rates fix both lengths. That they come out whole, and give every other rate, is the proof.
    """
    peak = as_number(track[-1].options.get("initial_lr")) if track else None
    if not peak or any(seen.ahead is None for seen in track):
        return []
    points = {seen.position + (seen.ahead or 0) - 1: seen.lr for seen in track}
    points = {step - 1: rate for step, rate in logged.items()} | points
    plans = []
    for floor in sorted({0.0, peak / 100, peak / 10, min(track[-1].lr, peak / 2)}):
        inner = sorted(done for done, rate in points.items() if floor * 1.000001 < rate < peak)
        for kind, needed in (("cosine", 2), ("linear", 3)):
            if len(inner) < needed:
                continue
            left = np.array([(points[done] - floor) / (peak - floor) for done in inner[-2:]])
            part = np.arccos(2 * left - 1) / np.pi if kind == "cosine" else 1 - left
            if part[1] <= part[0]:
                continue
            length = (inner[-1] - inner[-2]) / (part[1] - part[0])
            warmup = inner[-1] - part[1] * length
            if max(abs(length - round(length)), abs(warmup - round(warmup))) < 1e-5:
                try:
                    steps, source = round(warmup + length), "an exact fit to the saved rates"
                    plans.append(
                        Candidate.of(
                            Schedule(peak, steps, kind, round(warmup), floor, source=source)
                        )
                    )
                except InputError:
                    continue
    return plans


def from_points(
    track: list[LrObservation], logged: dict[int, float], last: int, peak: float | None = None
) -> GroupRates:
    """With no known curve: the rates as they were saved and logged. `peak` is the config's."""
    result = GroupRates()
    # Older Trainers logged the rate after the scheduler's step, as the checkpoint saves it.
    both = [close(logged[s.step], s.lr, s.lr) for s in track if s.step in logged]
    late = bool(both) and all(both)
    points = {step + late: rate for step, rate in logged.items()}
    constant = len({seen.lr for seen in track} | set(logged.values())) == 1
    if len(track) == 1 and not logged:  # a loop may set the rate itself; a constant one is typed
        constant = math.isclose(track[0].lr, peak or float(f"{track[0].lr:.3g}"), rel_tol=1e-7)
    for i, seen in enumerate(track):
        scheduler = seen.optimizer.scheduler or {}
        unscheduled = "initial_lr" not in seen.options and not scheduler
        if seen.step in points:
            result.used[seen.step] = points[seen.step]
        elif (
            seen.ahead == 0
            or (unscheduled and (constant or seen.optimizer.unscheduled))
            or (constant and len(track) > 1)
            or (i and track[i - 1].lr == seen.lr)
            or as_number(scheduler.get("num_bad_epochs"))  # ReduceLROnPlateau has not just cut it
        ):
            result.used[seen.step] = points[seen.step] = seen.lr
        points.setdefault(seen.step + (seen.ahead or 0), seen.lr)
    known = len({seen.step for seen in track} | set(logged))
    if constant and track and track[-1].lr and (known > 1 or track[-1].optimizer.unscheduled):
        result.schedule = Schedule(track[-1].lr, last, "constant", source="the saved rates")
        result.coverage = Coverage.FROM_START
        result.note = "The saved rate is constant, and the files do not say how long the run is"
    elif known > 1:
        source = "the logged rates" if logged else "the saved rates"
        result.schedule = Schedule.from_points(
            list(points), np.clip(list(points.values()), 0, None), total_steps=last, source=source
        )
        result.coverage = Coverage.FROM_START if logged else Coverage.BETWEEN_CHECKPOINTS
        result.note = f"The files give the rate at {known:,} steps only, and lines join them"
    elif result.used:
        result.note = "No scheduler was saved, so the saved rate is taken as the last step's"
    return result
