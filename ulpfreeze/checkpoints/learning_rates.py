"""Each parameter group's schedule, and the rate that each saved step used.

They come from the files first, and else from the user. A saved rate is usually the next step's, so
it is never taken for the last step's without a reason.
"""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.checkpoints.checkpoint import Coverage, RawOptimizer, Saves
from ulpfreeze.errors import InputError
from ulpfreeze.schedules import schedulers
from ulpfreeze.schedules.schedule import Schedule, SchedulePlan, delayed, scaled
from ulpfreeze.support.arrays import StateDict, as_number

_MOST_SKIPPED = 50  # steps that fp16's loss scaler may have withheld from the scheduler
GroupId = tuple[int, int]  # optimizer, group
FLAGS = "--lr, --steps, --schedule and --warmup, or --lr-file"
_SLACK = 0.02  # for rates that were rounded in an export, or interpolated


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
        return schedulers.count_of(self.optimizer.scheduler)

    @property
    def position(self) -> int:
        """The step as the scheduler counts it: a step that the loss scaler skips is not counted."""
        count = self.count
        return count if self.optimizer.periods == [1] and count and count < self.step else self.step

    @property
    def ahead(self) -> int | None:
        """1 if the saved rate is known to be the next step's, 0 if this step's."""
        if self.optimizer.periods == [1] or self.count == self.step:
            return 1
        return 0 if self.count == self.step - 1 else None


Track = list[LrObservation]  # one group, over the checkpoints
LrLog = dict[int, float]  # the rates that a trainer logged, by step
Fit = tuple[SchedulePlan, float]  # a plan, and the multiple of it that a group follows


@dataclass
class GroupRates:
    schedule: Schedule | None = None
    coverage: Coverage = Coverage.NONE
    used: dict[int, float] = field(default_factory=dict)  # the rate that each saved step used
    momentum: dict[int, float] = field(default_factory=dict)  # where a scheduler cycles it
    note: str = ""


def close(a: ArrayLike, b: ArrayLike, peak: float) -> np.ndarray:
    return np.isclose(a, b, rtol=1e-6, atol=1e-12 * peak)


def from_scheduler(track: Track, group: int, last: int, total: int | None) -> GroupRates | None:
    state = track[-1].optimizer.scheduler
    counts = [point.count for point in track]
    curves = state and schedulers.rebuild(state, track[-1].options, group)
    if not curves or None in counts:
        return None
    saved = np.array([point.lr for point in track])
    if not close(curves.rate(np.array(counts, float)), saved, saved.max()).all():
        return None
    ratios = _step_ratios(track)
    result = GroupRates()
    for point in track:
        last_epochs = {(point.position - 1) * per // every for per, every in ratios}
        if len(last_epochs) == 1:
            last_epoch = np.array(list(last_epochs), float)
            result.used[point.step] = float(curves.rate(last_epoch)[0])
            if curves.momentum:
                result.momentum[point.step] = float(curves.momentum(last_epoch)[0])
    if len(ratios) != 1:
        return replace(from_points(track, {}, last), used=result.used, momentum=result.momentum)
    ((per, every),) = ratios
    steps = total or (curves.length and curves.length * every // per)
    rate, source = curves.rate, f"the saved {curves.name}"
    plan = SchedulePlan(lambda at: rate((at - 1) * per // every), 0, steps, source)
    result.schedule = plan.schedule(last)
    result.coverage = Coverage.WHOLE_RUN if steps else Coverage.FROM_START
    if not steps:
        result.note = f"The saved {curves.name} does not say how long the run is"
    return result


def _step_ratios(track: Track) -> list[tuple[int, int]]:
    """Each (scheduler's steps, optimizer's steps) whose ratio fits the saved counts."""
    pairs = [(point.position, point.count or 0) for point in track]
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


def plans_that_fit(
    plans: list[SchedulePlan], track: Track, logged: LrLog, ratio: float = 1
) -> list[Fit]:
    """The plans that give every saved and logged rate."""
    saved = np.array([point.lr for point in track])
    at = np.array([point.position for point in track], float)
    shifts = [np.array([guess if s.ahead is None else s.ahead for s in track]) for guess in (0, 1)]
    steps, rates = np.array(list(logged), float), np.array(list(logged.values()))
    fits = []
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
            fits.append((plan, factor))
    return fits


def from_plans(fits: list[Fit], track: Track, last: int) -> GroupRates | None:
    if not fits:
        return None
    plan, factor = fits[0]
    schedule = plan.schedule(last)
    decay = np.linspace(min(schedule.warmup + 2, schedule.steps), schedule.steps, 101).round()
    if not all(close(p.rates(decay), plan.rates(decay), plan.peak).all() for p, _ in fits):
        return None
    return GroupRates(scaled(schedule, factor), Coverage.WHOLE_RUN, _agreed(fits, track))


def _agreed(fits: list[Fit], track: Track) -> dict[int, float]:
    """The saved steps' rates, where every plan gives the same."""
    if not fits:
        return {}
    (plan, factor), at = fits[0], np.array([point.position for point in track], float)
    rates = plan.rates(at)
    agreed = np.all([close(other.rates(at), rates, plan.peak) for other, _ in fits], axis=0)
    return {track[i].step: float(rates[i] * factor) for i in np.flatnonzero(agreed)}


def infer_plans(track: Track, logged: LrLog, level: bool) -> list[SchedulePlan]:
    """Warm-up and decay of whole numbers of steps through the saved rates: LambdaLR saves no more.

    Two rates fix both lengths. That they come out whole, and give every other rate, is the proof.
    With `level`, the last saved rate is the floor. Any straight line fits that, so it comes second.
    """
    peak = as_number(track[-1].options.get("initial_lr")) if track else None
    if not peak or any(point.ahead is None for point in track):
        return []
    by_count = {point.position + (point.ahead or 0) - 1: point.lr for point in track}
    by_count = {step - 1: rate for step, rate in logged.items()} | by_count
    plans = []
    for floor in [min(track[-1].lr, peak / 2)] if level else [0.0, peak / 100, peak / 10]:
        inner = sorted(done for done, rate in by_count.items() if floor * 1.000001 < rate < peak)
        for kind, needed in (("cosine", 2), ("linear", 3)):
            if len(inner) < needed:
                continue
            left = np.array([(by_count[done] - floor) / (peak - floor) for done in inner[-2:]])
            part = np.arccos(2 * left - 1) / np.pi if kind == "cosine" else 1 - left
            if part[1] <= part[0]:
                continue
            length = (inner[-1] - inner[-2]) / (part[1] - part[0])
            warmup = inner[-1] - part[1] * length
            if max(abs(length - round(length)), abs(warmup - round(warmup))) < 1e-5:
                with suppress(InputError):
                    steps, source = round(warmup + length), "an exact fit to the saved rates"
                    source += ", if they fall that far" * (kind == "linear" and not level)
                    schedule = Schedule(peak, steps, kind, round(warmup), floor, source=source)
                    plans.append(SchedulePlan.of(schedule))
    return plans


def from_points(track: Track, logged: LrLog, last: int, peak: float | None = None) -> GroupRates:
    """With no known curve: the rates as they were saved and logged. `peak` is the config's."""
    result = GroupRates()
    # Older Trainers logged the rate after the scheduler's step, as the checkpoint saves it.
    both = [close(logged[s.step], s.lr, s.lr) for s in track if s.step in logged]
    late = bool(both) and all(both)
    by_step = {step + late: rate for step, rate in logged.items()}
    constant = len({point.lr for point in track} | set(logged.values())) == 1
    if len(track) == 1 and not logged:  # a loop may set the rate itself; a constant one is typed
        constant = math.isclose(track[0].lr, peak or float(f"{track[0].lr:.3g}"), rel_tol=1e-7)
    for i, point in enumerate(track):
        scheduler = point.optimizer.scheduler or {}
        unscheduled = "initial_lr" not in point.options and not scheduler
        if point.step in by_step:
            result.used[point.step] = by_step[point.step]
        elif (
            point.ahead == 0
            or (unscheduled and (constant or point.optimizer.unscheduled))
            or (constant and len(track) > 1)
            or (i and track[i - 1].lr == point.lr)
            or as_number(scheduler.get("num_bad_epochs"))  # ReduceLROnPlateau has not just cut it
        ):
            result.used[point.step] = by_step[point.step] = point.lr
        by_step.setdefault(point.step + (point.ahead or 0), point.lr)
    known = len({point.step for point in track} | set(logged))
    if constant and track and track[-1].lr and (known > 1 or track[-1].optimizer.unscheduled):
        result.schedule = Schedule(track[-1].lr, last, "constant", source="the saved rates")
        result.coverage = Coverage.FROM_START
        result.note = "The saved rate is constant, and the files do not say how long the run is"
    elif known > 1:
        source = "the logged rates" if logged else "the saved rates"
        steps, rates = list(by_step), np.clip(list(by_step.values()), 0, None)
        result.schedule = Schedule.from_points(steps, rates, total_steps=last, source=source)
        result.coverage = Coverage.FROM_START if logged else Coverage.BETWEEN_CHECKPOINTS
        result.note = f"The files give the rate at {known:,} steps only, and lines join them"
    elif result.used:
        result.note = "No scheduler was saved, so the saved rate is taken as the last step's"
    return result


def group_rates(
    saves: Saves, given: Schedule | None, notes: list[str]
) -> dict[GroupId, GroupRates]:
    """The first entry is the first group's, and is there even if no optimizer was saved."""
    tracks = _tracks(saves) or {(0, 0): []}
    main = next(iter(tracks.values()))
    last = max(saves[-1].step or 1, 1)
    total = next((saved.total_steps for saved in reversed(saves) if saved.total_steps), None)
    logged = {step: rate for saved in saves for step, rate in saved.logged.items()}
    plans = next((saved.plans for saved in reversed(saves) if saved.plans), [])
    fitting = [plan for plan, _ in plans_that_fit(plans, main, logged)]
    if plans and plans[0].declared and not fitting:
        notes.append(f"The saved rates do not follow {plans[0].source}, which is set aside.")

    def from_files(group: int, track: Track) -> GroupRates:
        ratio = _ratio(track, main)
        log = logged if track is main else {}
        if track is not main and _follows(track, main, ratio):
            log = {step: rate * ratio for step, rate in logged.items()}
        if track and (rates := from_scheduler(track, group, last, total)):
            return rates
        used: dict[int, float] = {}
        inferred = (infer_plans(track, log, level) for level in (False, True))
        for candidates in itertools.chain([fitting], inferred):
            fits = plans_that_fit(candidates, track, log, ratio)
            if rates := from_plans(fits, track, last):
                return rates
            used = used or _agreed(fits, track)
        rates = from_points(track, log, last, plans[0].peak * ratio if plans else None)
        return replace(rates, used=used | rates.used)

    by_group: dict[GroupId, GroupRates] = {}
    alike: dict[object, GroupRates] = {}  # a run can have a group for each tensor
    for key, track in tracks.items():
        marks = key[0], *((s.step, s.lr, as_number(s.options.get("initial_lr"))) for s in track)
        by_group[key] = alike[marks] = alike.get(marks) or from_files(key[1], track)
    if given is not None:
        _apply_given(by_group, tracks, logged, given, last, notes)
    for result in by_group.values():
        if result.note:
            reach = "Nothing is known past the last checkpoint"
            notes.append(f"{result.note}. {reach}; for the whole schedule, give {FLAGS}.")
    return by_group


def _apply_given(
    by_group: dict[GroupId, GroupRates],
    tracks: dict[GroupId, Track],
    logged: LrLog,
    given: Schedule,
    last: int,
    notes: list[str],
) -> None:
    """Fill `by_group` in from the user's schedule where the files agree with it."""
    main, main_rates = next(iter(tracks.values())), next(iter(by_group.values()))
    if main_rates.coverage is Coverage.WHOLE_RUN and main_rates.schedule is not None:
        if differs(given, main_rates.schedule):
            notes.append(
                f"The schedule that you gave ({given.describe()}) contradicts the run's own "
                f"({main_rates.schedule.describe()}), which is used instead."
            )
        return

    def against(track: Track, factor: float = 1) -> str | None:
        shrunk = [replace(point, lr=point.lr / factor) for point in track] if factor else []
        log = logged if track is main and factor == 1 else {}
        return contradiction(given, shrunk, log)

    # The user may have described any of the groups.
    reference = next((track for track in tracks.values() if not against(track)), None)
    if reference is None:
        notes.append(
            f"The schedule that you gave contradicts the saved rates ({against(main)}), so it is "
            "set aside. Check its peak, length and warm-up."
        )
        return
    if given.steps < last:
        notes.append(
            f"The schedule that you gave ends at step {given.steps:,}, before the checkpoint of "
            f"step {last:,}; its last rate is held from there. Check its length."
        )
    given = aligned(given, reference)
    for key, track in tracks.items():
        factor, known = _ratio(track, reference), by_group[key]
        if known.coverage is not Coverage.WHOLE_RUN and not against(track, factor):
            schedule = scaled(given, factor)
            covered = [point for point in track if point.step <= schedule.steps]
            used = {s.step: float(schedule.rates(s.position)) for s in covered} | known.used
            by_group[key] = GroupRates(schedule, Coverage.WHOLE_RUN, used, known.momentum)


def _tracks(saves: Saves) -> dict[GroupId, Track]:
    tracks: dict[GroupId, Track] = {}
    for saved in saves:
        has_epoch = saved.epoch is not None
        for index, optimizer in enumerate(saved.optimizers):
            for place, group in enumerate(optimizer.groups):
                lr = as_number(group.options.get("lr"))
                if saved.step and lr is not None and group.keys:
                    point = LrObservation(saved.step, lr, group.options, optimizer, has_epoch)
                    tracks.setdefault((index, place), []).append(point)
    return tracks


def _ratio(track: Track, reference: Track) -> float:
    if track is reference:
        return 1
    ours, theirs = (as_number(t[-1].options.get("initial_lr")) for t in (track, reference))
    if ours is not None and theirs:
        return ours / theirs
    saved = {point.step: point.lr for point in reference}
    return next((point.lr / saved[point.step] for point in track if saved.get(point.step)), 1)


def _follows(track: Track, reference: Track, ratio: float) -> bool:
    saved = {point.step: point.lr * ratio for point in reference}
    return all(close(s.lr, saved.get(s.step, -1), s.lr) for s in track)


def contradiction(given: Schedule, track: Track, logged: LrLog) -> str | None:
    """The worst disagreement, in words. A step either way is allowed: scripts count differently."""
    points = logged | {point.position: point.lr for point in track}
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


def aligned(given: Schedule, track: Track) -> Schedule:
    """A log written after the scheduler's step has each rate one step early: move it back."""
    known = [point for point in track if point.ahead == 1 and point.step <= given.steps]
    if given.kind != "points" or not known:
        return given
    at, saved = np.array([s.position for s in known], float), np.array([s.lr for s in known])
    early, right = (close(given.rates(at + shift), saved, given.lr).all() for shift in (0, 1))
    return delayed(given) if early and not right else given


def differs(given: Schedule, saved: Schedule) -> bool:
    at = np.linspace(1, saved.steps, 200).round()
    alike = np.allclose(given.rates(at), saved.rates(at), rtol=_SLACK, atol=_SLACK * saved.lr)
    return abs(given.steps - saved.steps) > 1 or not alike
