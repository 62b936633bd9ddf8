"""Recover each parameter group's schedule, and the learning rate that each saved step used.

The run's files come first, and the user's schedule fills in what they lack. The learning rate in a
checkpoint is usually the next step's, so it is never taken for the last step's without a reason.
"""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.checkpoints.checkpoint import Coverage, RawCheckpoint, RawOptimizer
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule, delayed, lr_mismatch, scaled
from ulpfreeze.schedules.schedulers import SchedulePlan, curves_from_state, scheduler_count
from ulpfreeze.support.arrays import StateDict, as_number

FLAGS = "--lr, --steps, --schedule and --warmup, or --lr-file"
_MAX_SKIPPED_STEPS = 50  # that fp16's loss scaler may have withheld from the scheduler
_TOLERANCE = 0.02  # for learning rates that were rounded in an export, or interpolated


@dataclass(frozen=True)
class SavedLr:
    """One parameter group's learning rate in one checkpoint."""

    step: int
    lr: float
    options: StateDict  # the group's entry in `param_groups`
    optimizer: RawOptimizer
    has_epoch: bool  # True if the checkpoint records an epoch

    @property
    def scheduler_count(self) -> int | None:
        return scheduler_count(self.optimizer.scheduler)

    @property
    def schedule_step(self) -> int:
        """The step as the scheduler counts it, without the steps that the loss scaler skipped."""
        count = self.scheduler_count
        if self.optimizer.periods == [1] and count and count < self.step:
            return count
        return self.step

    @property
    def steps_ahead(self) -> int | None:
        """1 if `lr` is the next step's, 0 if it is this step's, and None if that is not known."""
        if self.optimizer.periods == [1] or self.scheduler_count == self.step:
            return 1
        return 0 if self.scheduler_count == self.step - 1 else None


GroupId = tuple[int, int]  # the indices of an optimizer and of one of its parameter groups
History = list[SavedLr]  # one parameter group over the checkpoints, in step order
LoggedLrs = dict[int, float]  # the learning rates that a trainer logged, by step
Fit = tuple[SchedulePlan, float]  # a plan, and the factor that turns it into a group's schedule


@dataclass
class GroupLrs:
    """What is known of one parameter group's learning rates."""

    schedule: Schedule | None = None
    coverage: Coverage = Coverage.NONE
    used: dict[int, float] = field(default_factory=dict)  # the lr that each saved step used
    momentum: dict[int, float] = field(default_factory=dict)  # by step, if a scheduler cycles it
    note: str = ""  # for the user, if the schedule is incomplete


def group_lrs(
    checkpoints: list[RawCheckpoint], given: Schedule | None, notes: list[str]
) -> dict[GroupId, GroupLrs]:
    """Return the learning rates of each parameter group. `given` is the user's schedule.

    The first entry is the first group's, and is there even if no optimizer was saved.
    """
    histories = _histories(checkpoints) or {(0, 0): []}
    main = next(iter(histories.values()))
    last_step = max(checkpoints[-1].step or 1, 1)
    total_steps = next((c.total_steps for c in reversed(checkpoints) if c.total_steps), None)
    logged = {step: lr for saved in checkpoints for step, lr in saved.logged.items()}
    plans = next((saved.plans for saved in reversed(checkpoints) if saved.plans), [])
    fitting = [plan for plan, _ in _plans_that_fit(plans, main, logged)]
    if plans and plans[0].declared and not fitting:
        notes.append(
            f"The saved learning rates do not follow the schedule in {plans[0].source}, so that "
            "schedule is ignored."
        )

    def from_files(group: int, history: History) -> GroupLrs:
        ratio = _lr_ratio(history, main)
        if history is main:
            log = logged
        elif _is_proportional(history, main, ratio):
            log = {step: lr * ratio for step, lr in logged.items()}
        else:
            log = {}
        if history and (result := _from_scheduler(history, group, last_step, total_steps)):
            return result
        used: dict[int, float] = {}
        inferred = (_infer_plans(history, log, ends_at_floor) for ends_at_floor in (False, True))
        for candidates in itertools.chain([fitting], inferred):
            fits = _plans_that_fit(candidates, history, log, ratio)
            if result := _from_plans(fits, history, last_step):
                return result
            used = used or _agreed_lrs(fits, history)
        result = _from_points(history, log, last_step, plans[0].peak * ratio if plans else None)
        return replace(result, used=used | result.used)

    by_group: dict[GroupId, GroupLrs] = {}
    cache: dict[object, GroupLrs] = {}  # a run can have a parameter group for each tensor
    for (optimizer, group), history in histories.items():
        lrs = tuple((point.step, point.lr, _initial_lr(point)) for point in history)
        if (optimizer, lrs) not in cache:
            cache[optimizer, lrs] = from_files(group, history)
        by_group[optimizer, group] = cache[optimizer, lrs]
    if given is not None:
        _apply_given(by_group, histories, logged, given, last_step, notes)
    for result in by_group.values():
        if result.note:
            notes.append(
                f"{result.note}. The schedule is not known past the last checkpoint; for the whole "
                f"schedule, give {FLAGS}."
            )
    return by_group


def _histories(checkpoints: list[RawCheckpoint]) -> dict[GroupId, History]:
    histories: dict[GroupId, History] = {}
    for saved in checkpoints:
        has_epoch = saved.epoch is not None
        for optimizer_index, optimizer in enumerate(saved.optimizers):
            for group_index, group in enumerate(optimizer.groups):
                lr = as_number(group.options.get("lr"))
                if saved.step and lr is not None and group.keys:
                    point = SavedLr(saved.step, lr, group.options, optimizer, has_epoch)
                    histories.setdefault((optimizer_index, group_index), []).append(point)
    return histories


def _initial_lr(point: SavedLr) -> float | None:
    return as_number(point.options.get("initial_lr"))


def _close(a: ArrayLike, b: ArrayLike, peak: float) -> np.ndarray:
    return np.isclose(a, b, rtol=1e-6, atol=1e-12 * peak)


def _lr_ratio(history: History, reference: History) -> float:
    """Return one group's learning rate over another's, or 1 if the files do not show it."""
    if history is reference:
        return 1
    initial, reference_initial = _initial_lr(history[-1]), _initial_lr(reference[-1])
    if initial is not None and reference_initial:
        return initial / reference_initial
    saved = {point.step: point.lr for point in reference}
    return next((point.lr / saved[point.step] for point in history if saved.get(point.step)), 1)


def _is_proportional(history: History, reference: History, ratio: float) -> bool:
    expected = {point.step: point.lr * ratio for point in reference}
    return all(_close(point.lr, expected.get(point.step, -1), point.lr) for point in history)


def _from_scheduler(
    history: History, group: int, last_step: int, total_steps: int | None
) -> GroupLrs | None:
    """Rebuild the schedule from a saved scheduler; None unless that gives the saved lrs."""
    state = history[-1].optimizer.scheduler
    counts = [point.scheduler_count for point in history]
    curves = curves_from_state(state, history[-1].options, group) if state else None
    if curves is None or None in counts:
        return None
    saved = np.array([point.lr for point in history])
    if not _close(curves.lr(np.array(counts, float)), saved, saved.max()).all():
        return None
    ratios = _step_ratios(history)
    result = GroupLrs()
    for point in history:
        last_epochs = {(point.schedule_step - 1) * ticks // period for ticks, period in ratios}
        if len(last_epochs) == 1:
            last_epoch = np.array(list(last_epochs), float)
            result.used[point.step] = float(curves.lr(last_epoch)[0])
            if curves.momentum:
                result.momentum[point.step] = float(curves.momentum(last_epoch)[0])
    if len(ratios) != 1:
        return replace(
            _from_points(history, {}, last_step), used=result.used, momentum=result.momentum
        )
    ((ticks, period),) = ratios
    length = total_steps
    if not length and curves.length:
        length = curves.length * period // ticks
    lr_curve, source = curves.lr, f"the saved {curves.name}"
    plan = SchedulePlan(lambda steps: lr_curve((steps - 1) * ticks // period), 0, length, source)
    result.schedule = plan.schedule(last_step)
    result.coverage = Coverage.WHOLE_RUN if length else Coverage.FROM_START
    if not length:
        result.note = f"The saved {curves.name} does not say how long the run is"
    return result


def _step_ratios(history: History) -> list[tuple[int, int]]:
    """Return each (ticks, period) that fits the saved counts.

    The scheduler steps `ticks` times in every `period` optimizer steps.
    """
    pairs = [(point.schedule_step, point.scheduler_count or 0) for point in history]
    last_step, last_count = pairs[-1]
    ticks = last_count // last_step
    if ticks > 1 and all(count == ticks * step for step, count in pairs):
        return [(ticks, 1)]  # Accelerate steps the scheduler once for each process
    shortest = max((step - 1) // (count + 1) + 1 for step, count in pairs)
    longest = min((step // count for step, count in pairs if count), default=2**53)
    periods = history[-1].optimizer.periods
    if shortest == 1 <= longest and last_step > 2:
        periods = [1]
    elif periods is None and history[-1].has_epoch and longest < 2**53:
        # The checkpoints were saved at the ends of epochs, so an epoch divides every saved step.
        common = math.gcd(*(step for step, _ in pairs))
        divisors = [n for n in range(1, min(math.isqrt(common), 10**5) + 1) if common % n == 0]
        periods = [*divisors, *(common // n for n in divisors)]
    fitting = {period for period in periods or () if shortest <= period <= longest}
    if not fitting and shortest <= longest:
        fitting = {shortest, longest}
    return [(1, period) for period in fitting]


def _plans_that_fit(
    plans: list[SchedulePlan], history: History, logged: LoggedLrs, ratio: float = 1
) -> list[Fit]:
    """Return the plans that give every saved and logged learning rate."""
    saved = np.array([point.lr for point in history])
    steps = np.array([point.schedule_step for point in history], float)
    shifts = [
        np.array([guess if point.steps_ahead is None else point.steps_ahead for point in history])
        for guess in (0, 1)
    ]
    logged_steps, logged_lrs = np.array(list(logged), float), np.array(list(logged.values()))
    initial = _initial_lr(history[-1]) if history else None
    fits = []
    for plan in plans:
        factor = ratio if initial is None else initial / plan.peak
        peak = plan.peak * factor
        if not any(_close(plan.rates(steps + s) * factor, saved, peak).all() for s in shifts):
            continue
        unexplained = np.ones(logged_steps.size, bool)
        for lag in (0, -1, *range(1, _MAX_SKIPPED_STEPS)):
            expected = plan.rates(np.maximum(logged_steps[unexplained] - lag, 1)) * factor
            unexplained[unexplained] = ~_close(expected, logged_lrs[unexplained], peak)
        # Learning rates that are all at the peak cannot confirm a plan that was only guessed.
        if not unexplained.any() and (plan.declared or not _close(saved, peak, peak).all()):
            fits.append((plan, factor))
    return fits


def _from_plans(fits: list[Fit], history: History, last_step: int) -> GroupLrs | None:
    """Use the first plan that fits, if all that fit agree after the warm-up."""
    if not fits:
        return None
    plan, factor = fits[0]
    schedule = plan.schedule(last_step)
    decay = np.linspace(min(schedule.warmup + 2, schedule.steps), schedule.steps, 101).round()
    if not all(_close(p.rates(decay), plan.rates(decay), plan.peak).all() for p, _ in fits):
        return None
    return GroupLrs(scaled(schedule, factor), Coverage.WHOLE_RUN, _agreed_lrs(fits, history))


def _agreed_lrs(fits: list[Fit], history: History) -> dict[int, float]:
    """Return the learning rate of each saved step at which all the plans agree."""
    if not fits:
        return {}
    plan, factor = fits[0]
    steps = np.array([point.schedule_step for point in history], float)
    lrs = plan.rates(steps)
    agreed = np.all([_close(other.rates(steps), lrs, plan.peak) for other, _ in fits], axis=0)
    return {history[i].step: float(lrs[i] * factor) for i in np.flatnonzero(agreed)}


def _infer_plans(history: History, logged: LoggedLrs, ends_at_floor: bool) -> list[SchedulePlan]:
    """Fit a warm-up and a cosine or linear decay to the saved lrs, since LambdaLR saves no curve.

    Two learning rates fix the lengths of both. A fit is trusted only if the lengths come out as
    whole numbers, and if `_plans_that_fit` then finds that it gives every other learning rate.
    With `ends_at_floor`, the last saved learning rate is taken as min_lr. Any straight line fits
    that, so the caller tries it second.
    """
    peak = _initial_lr(history[-1]) if history else None
    if not peak or any(point.steps_ahead is None for point in history):
        return []
    # By the number of steps done before the one that uses the learning rate.
    lrs = {step - 1: lr for step, lr in logged.items()}
    lrs |= {point.schedule_step + (point.steps_ahead or 0) - 1: point.lr for point in history}
    floors = [min(history[-1].lr, peak / 2)] if ends_at_floor else [0.0, peak / 100, peak / 10]
    plans = []
    for floor in floors:
        between = sorted(done for done, lr in lrs.items() if floor * 1.000001 < lr < peak)
        for kind, min_points in (("cosine", 2), ("linear", 3)):
            if len(between) < min_points:
                continue
            remaining = np.array([(lrs[done] - floor) / (peak - floor) for done in between[-2:]])
            progress = np.arccos(2 * remaining - 1) / np.pi if kind == "cosine" else 1 - remaining
            if progress[1] <= progress[0]:
                continue
            length = (between[-1] - between[-2]) / (progress[1] - progress[0])
            warmup = between[-1] - progress[1] * length
            if max(abs(length - round(length)), abs(warmup - round(warmup))) < 1e-5:
                source = "an exact fit to the saved learning rates"
                if kind == "linear" and not ends_at_floor:
                    source += ", assuming that the decay goes on that far"
                with suppress(InputError):
                    steps = round(warmup + length)
                    schedule = Schedule(peak, steps, kind, round(warmup), floor, source=source)
                    plans.append(SchedulePlan.of(schedule))
    return plans


def _from_points(
    history: History, logged: LoggedLrs, last_step: int, config_peak: float | None = None
) -> GroupLrs:
    """Use the learning rates as they were saved and logged, when no curve is known."""
    result = GroupLrs()
    # Older Trainers logged the lr after the scheduler's step, as the checkpoint saves it.
    same_as_saved = [_close(logged[p.step], p.lr, p.lr) for p in history if p.step in logged]
    shift = 1 if same_as_saved and all(same_as_saved) else 0
    by_step = {step + shift: lr for step, lr in logged.items()}
    constant = len({point.lr for point in history} | set(logged.values())) == 1
    if len(history) == 1 and not logged:
        # A loop may set the lr itself. One value counts as constant only if it looks typed in: it
        # is the config's peak, or else has at most three digits.
        typed = config_peak or float(f"{history[0].lr:.3g}")
        constant = math.isclose(history[0].lr, typed, rel_tol=1e-7)
    for i, point in enumerate(history):
        scheduler = point.optimizer.scheduler or {}
        no_scheduler = "initial_lr" not in point.options and not scheduler
        if point.step in by_step:
            result.used[point.step] = by_step[point.step]
        elif (
            point.steps_ahead == 0
            or (no_scheduler and (constant or point.optimizer.unscheduled))
            or (constant and len(history) > 1)
            or (i > 0 and history[i - 1].lr == point.lr)
            or as_number(scheduler.get("num_bad_epochs"))  # ReduceLROnPlateau has not just cut it
        ):
            result.used[point.step] = by_step[point.step] = point.lr
        by_step.setdefault(point.step + (point.steps_ahead or 0), point.lr)
    known = len({point.step for point in history} | set(logged))
    if constant and history and history[-1].lr and (known > 1 or history[-1].optimizer.unscheduled):
        source = "the saved learning rates"
        result.schedule = Schedule(history[-1].lr, last_step, "constant", source=source)
        result.coverage = Coverage.FROM_START
        result.note = (
            "The saved learning rate is constant, and the files do not say how long the run is"
        )
    elif known > 1:
        source = "the logged learning rates" if logged else "the saved learning rates"
        steps, lrs = list(by_step), np.clip(list(by_step.values()), 0, None)
        result.schedule = Schedule.from_points(steps, lrs, total_steps=last_step, source=source)
        result.coverage = Coverage.FROM_START if logged else Coverage.BETWEEN_CHECKPOINTS
        result.note = (
            f"The files give the learning rate at {known:,} steps only, so it is interpolated "
            "linearly between them"
        )
    elif result.used:
        result.note = (
            "No scheduler was saved, so the last step is assumed to have used the saved "
            "learning rate"
        )
    return result


def _apply_given(
    by_group: dict[GroupId, GroupLrs],
    histories: dict[GroupId, History],
    logged: LoggedLrs,
    given: Schedule,
    last_step: int,
    notes: list[str],
) -> None:
    """Complete `by_group` from the user's schedule, for the groups whose files agree with it."""
    main, main_lrs = next(iter(histories.values())), next(iter(by_group.values()))
    if main_lrs.coverage is Coverage.WHOLE_RUN and main_lrs.schedule is not None:
        if _differs(given, main_lrs.schedule):
            notes.append(
                f"The schedule that you gave ({given.describe()}) contradicts the run's own "
                f"({main_lrs.schedule.describe()}), which is used instead."
            )
        return

    def conflict(history: History, factor: float = 1) -> str | None:
        rescaled = [replace(point, lr=point.lr / factor) for point in history] if factor else []
        log = logged if history is main and factor == 1 else {}
        return _worst_conflict(given, rescaled, log)

    # The user may have described any of the groups.
    reference = next((history for history in histories.values() if not conflict(history)), None)
    if reference is None:
        notes.append(
            f"The schedule that you gave contradicts the saved learning rates ({conflict(main)}), "
            "so it is ignored. Check its peak, length and warm-up."
        )
        return
    if given.steps < last_step:
        notes.append(
            f"The schedule that you gave ends at step {given.steps:,}, before the checkpoint of "
            f"step {last_step:,}; its final learning rate is used for the steps after its end. "
            "Check its length."
        )
    given = _aligned(given, reference)
    for key, history in histories.items():
        factor, known = _lr_ratio(history, reference), by_group[key]
        if known.coverage is not Coverage.WHOLE_RUN and not conflict(history, factor):
            schedule = scaled(given, factor)
            covered = [point for point in history if point.step <= schedule.steps]
            used = {p.step: float(schedule.rates(p.schedule_step)) for p in covered} | known.used
            by_group[key] = GroupLrs(schedule, Coverage.WHOLE_RUN, used, known.momentum)


def _worst_conflict(given: Schedule, history: History, logged: LoggedLrs) -> str | None:
    """Describe where the user's schedule is furthest from the files; None if they agree."""
    points = logged | {point.schedule_step: point.lr for point in history}
    # A table that stops at step t does not know the next step's lr, which is the one saved.
    points = {t: lr for t, lr in points.items() if t < given.steps or given.kind != "points"}
    if not points:
        return None
    steps, lrs = np.array(list(points), float), np.array(list(points.values()))
    excess = lr_mismatch(given, steps, lrs) - (_TOLERANCE * lrs + 1e-4 * given.lr)
    worst = int(excess.argmax())
    if excess[worst] <= 0:
        return None
    expected = float(given.rates(steps[worst] + 1))
    return f"at step {steps[worst]:,.0f} it has {expected:.3g} and the files have {lrs[worst]:.3g}"


def _aligned(given: Schedule, history: History) -> Schedule:
    """Delay a log by one step if it was written after the scheduler's step, and so is early."""
    known = [point for point in history if point.steps_ahead == 1 and point.step <= given.steps]
    if given.kind != "points" or not known:
        return given
    steps = np.array([point.schedule_step for point in known], float)
    saved = np.array([point.lr for point in known])
    fits_if_early = _close(given.rates(steps), saved, given.lr).all()
    fits_as_given = _close(given.rates(steps + 1), saved, given.lr).all()
    return delayed(given) if fits_if_early and not fits_as_given else given


def _differs(given: Schedule, saved: Schedule) -> bool:
    steps = np.linspace(1, saved.steps, 200).round()
    close = np.allclose(
        given.rates(steps), saved.rates(steps), rtol=_TOLERANCE, atol=_TOLERANCE * saved.lr
    )
    return abs(given.steps - saved.steps) > 1 or not close
