"""The schedules of torch's and transformers' lr schedulers, from saved state or live objects."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.support.arrays import StateDict, as_number
from ulpfreeze.support.checks import check_steps

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler

Curve = Callable[[np.ndarray], np.ndarray]
_LIVE_POINTS = 4096  # steps at which a live scheduler is evaluated
_MAX_PLAN_POINTS = 1_000_000
_EXACT_STEPS = 32  # the next steps are all evaluated, to compare with what the run really uses
_SOURCE = "training_args.bin"
_TRAINER_KINDS = {"linear": "linear", "cosine": "cosine", "constant_with_warmup": "constant"}


@dataclass(frozen=True)
class SchedulePlan:
    """A schedule that a run's files suggest. It is used only if the saved lrs agree with it."""

    rates: Curve  # the lr by step, from 1; also valid one step past the end
    peak: float
    steps: int | None  # the length of the run, if the schedule has an end
    source: str
    # True if the trainer's own settings define it, so that it holds even if no lr was saved.
    declared: bool = False
    named: Schedule | None = None  # the same schedule, if it is one of the named kinds

    @classmethod
    def of(cls, schedule: Schedule, *, declared: bool = False) -> Self:
        return cls(schedule.rates, schedule.lr, schedule.steps, schedule.source, declared, schedule)

    def schedule(self, last_step: int) -> Schedule:
        """Return the plan as a Schedule, extended to `last_step` if it ends before that."""
        length = check_steps("the run's length", max(self.steps or 1, last_step), least=1)
        if self.named is not None and length == self.steps:
            return self.named
        steps = np.linspace(1, length, min(length, _MAX_PLAN_POINTS)).round()
        return Schedule.from_points(steps, self.rates(steps).clip(0), source=self.source)


@dataclass(frozen=True)
class SchedulerCurves:
    """A scheduler's lr and momentum as functions of `last_epoch`, which counts steps or epochs."""

    name: str
    lr: Curve
    length: int | None = None  # if it has an end
    momentum: Curve | None = None


def scheduler_count(state: StateDict | None) -> int | None:
    """Return how many times a scheduler has stepped (`last_epoch`), from its state dict."""
    if state is None:
        return None
    if "last_epoch" not in state and state.get("_schedulers"):
        return scheduler_count(state["_schedulers"][0])
    count = as_number(state.get("last_epoch"))
    return int(count) if count is not None and count.is_integer() and count >= 0 else None


def curves_from_state(state: StateDict, options: StateDict, group: int) -> SchedulerCurves | None:
    """Rebuild the curves of one parameter group from a scheduler's state dict.

    Returns None for a scheduler whose curve is code (LambdaLR) or depends on the loss.
    """
    try:
        base = as_number(options.get("initial_lr")) or as_number(state["base_lrs"][group]) or 0.0
        curves = _curves(state, options, base, group)
        curves.lr(np.zeros(1))
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
    return curves


def _curves(state: StateDict, options: StateDict, base_lr: float, group: int) -> SchedulerCurves:
    if "_schedulers" in state:
        children = [_curves(child, options, base_lr, group) for child in state["_schedulers"]]
        if "_milestones" in state:
            return _sequence(children, list(state["_milestones"]))
        return _chain(children, base_lr)
    if "_schedule_phases" in state:
        return _one_cycle(state, options)
    if "step_ratio" in state:
        return _cyclic(state, base_lr, group)
    if "T_max" in state:
        t_max, eta_min = state["T_max"], state["eta_min"]
        return SchedulerCurves(
            "CosineAnnealingLR", lambda t: _cosine(base_lr, eta_min, t / t_max), t_max
        )
    if "T_0" in state:
        return SchedulerCurves(
            "CosineAnnealingWarmRestarts", lambda t: _warm_restarts(state, base_lr, t)
        )
    if "step_size" in state:
        return SchedulerCurves(
            "StepLR", lambda t: base_lr * state["gamma"] ** (t // state["step_size"])
        )
    if "milestones" in state:
        drops = state["milestones"].items()
        return SchedulerCurves(
            "MultiStepLR",
            lambda t: base_lr * state["gamma"] ** sum((k * (t >= at) for at, k in drops), 0 * t),
        )
    if "gamma" in state:
        return SchedulerCurves("ExponentialLR", lambda t: base_lr * state["gamma"] ** t)
    length = state["total_iters"]

    def progress(t: np.ndarray) -> np.ndarray:
        return np.minimum(t / length, 1)

    if "start_factor" in state:
        start, end = state["start_factor"], state["end_factor"]
        ends_at = length if end < start else None
        return SchedulerCurves(
            "LinearLR", lambda t: base_lr * (start + (end - start) * progress(t)), ends_at
        )
    if "power" in state:
        return SchedulerCurves(
            "PolynomialLR", lambda t: base_lr * (1 - progress(t)) ** state["power"], length
        )
    return SchedulerCurves(
        "ConstantLR", lambda t: base_lr * np.where(t < length, state["factor"], 1)
    )


def _cosine(start: float, end: float, progress: np.ndarray) -> np.ndarray:
    return end + (start - end) * (1 + np.cos(np.pi * progress)) / 2


def _warm_restarts(state: StateDict, base: float, t: np.ndarray) -> np.ndarray:
    t_0, t_mult, eta_min = state["T_0"], state["T_mult"], state["eta_min"]
    if t_mult == 1:
        return _cosine(base, eta_min, t % t_0 / t_0)
    starts = np.concatenate([[0], np.cumsum(t_0 * float(t_mult) ** np.arange(54))])
    cycle = np.searchsorted(starts, t, side="right") - 1
    return _cosine(base, eta_min, (t - starts[cycle]) / (starts[cycle + 1] - starts[cycle]))


def _sequence(children: list[SchedulerCurves], milestones: list[int]) -> SchedulerCurves:
    starts = [0, *milestones]

    def lr(t: np.ndarray) -> np.ndarray:
        values = np.zeros(t.shape)
        for start, child in zip(starts, children, strict=True):
            values = np.where(t >= start, child.lr(np.maximum(t - start, 0)), values)
        return values

    name = " then ".join(child.name for child in children)
    last_length = children[-1].length
    return SchedulerCurves(name, lr, starts[-1] + last_length if last_length else None)


def _chain(children: list[SchedulerCurves], base_lr: float) -> SchedulerCurves:
    name = " with ".join(child.name for child in children)
    length = max((child.length for child in children if child.length), default=None)
    return SchedulerCurves(
        name,
        lambda t: base_lr * np.prod([child.lr(t) / base_lr for child in children], axis=0),
        length,
    )


def _one_cycle(state: StateDict, options: StateDict) -> SchedulerCurves:
    def curve(quantity: str, t: np.ndarray) -> np.ndarray:
        result, start = np.zeros(t.shape), 0.0
        for phase in state["_schedule_phases"]:
            a, b = options[phase[f"start_{quantity}"]], options[phase[f"end_{quantity}"]]
            progress = (t - start) / (phase["end_step"] - start)
            linear = state.get("_anneal_func_type") == "linear"
            in_phase = a + (b - a) * progress if linear else _cosine(a, b, progress)
            result, start = np.where(t >= start, in_phase, result), phase["end_step"]
        return result

    momentum = (lambda t: curve("momentum", t)) if state["cycle_momentum"] else None
    return SchedulerCurves("OneCycleLR", lambda t: curve("lr", t), state["total_steps"], momentum)


def _cyclic(state: StateDict, base_lr: float, group: int) -> SchedulerCurves:
    def height(t: np.ndarray) -> np.ndarray:
        cycle, progress = np.divmod(t / state["total_size"], 1)
        up = state["step_ratio"]
        scale = {"triangular": 1, "triangular2": 0.5**cycle, "exp_range": state["gamma"] ** t}
        return (
            np.where(progress <= up, progress / up, (progress - 1) / (up - 1))
            * scale[state["mode"]]
        )

    def momentum(t: np.ndarray) -> np.ndarray:
        top = state["max_momentums"][group]
        return top - (top - state["base_momentums"][group]) * height(t)

    def lr(t: np.ndarray) -> np.ndarray:
        return base_lr + (state["max_lrs"][group] - base_lr) * height(t)

    return SchedulerCurves("CyclicLR", lr, momentum=momentum if state["cycle_momentum"] else None)


@dataclass(frozen=True)
class Cadence:
    """How far a live run is, and how often its scheduler steps."""

    taken: int  # optimizer steps taken so far
    total: float  # optimizer steps in the whole run
    every: float = 1  # optimizer steps for each step of the scheduler; Accelerate's is under 1


def planned_schedule(
    scheduler: "LRScheduler | None", group: StateDict, cadence: Cadence
) -> Schedule | None:
    """Return the schedule that a live scheduler will give `group`, or None if it is unknown.

    `group` is the optimizer's first parameter group.
    """
    taken, total, every = cadence.taken, cadence.total, cadence.every
    if not (math.isfinite(total) and math.isfinite(every) and total > taken and every > 0):
        return None
    early = np.arange(taken + 1, min(taken + _EXACT_STEPS, total) + 1)
    steps = np.union1d(early, np.linspace(1, total, _LIVE_POINTS).round())
    try:
        if scheduler is None:
            lrs = np.full(len(steps), float(group["lr"]))
        else:
            curve, count = _live_curve(scheduler, group), getattr(scheduler, "last_epoch", None)
            count = scheduler_count(scheduler.state_dict()) if count is None else count
            if curve is None or count is None:
                return None
            counts = count + (steps - 1) // every - taken // every
            lrs = curve(np.maximum(counts, 0).astype(np.int64))
        return Schedule.from_points(steps, lrs, source="the trainer")
    except Exception:  # a user's own function, called out of turn, may raise anything
        return None


def _live_curve(scheduler: "LRScheduler", group: StateDict) -> Curve | None:
    from torch.optim import lr_scheduler

    # Exact types only: a subclass may keep the same state and follow another rule.
    if type(scheduler).__module__ != lr_scheduler.__name__:
        return None
    if type(scheduler) is lr_scheduler.LambdaLR:
        base, factor = float(scheduler.base_lrs[0]), scheduler.lr_lambdas[0]
        return lambda counts: np.array([base * float(factor(n)) for n in counts.tolist()])
    children = getattr(scheduler, "_schedulers", ())
    if any(_live_curve(child, group) is None for child in children):
        return None
    curves = curves_from_state(scheduler.state_dict(), group, 0)
    return curves.lr if curves else None


def trainer_plan(args: StateDict, total: int, source: str = _SOURCE) -> SchedulePlan | None:
    """Return the schedule that Hugging Face TrainingArguments give a run of `total` steps."""
    peak, kind = as_number(args.get("learning_rate")), str(args.get("lr_scheduler_type"))
    options = args.get("lr_scheduler_kwargs") or {}
    options = json.loads(options) if isinstance(options, str) else options
    warmup_setting = as_number(args.get("warmup_steps")) or as_number(args.get("warmup_ratio")) or 0
    warmup = int(warmup_setting) if warmup_setting >= 1 else math.ceil(total * warmup_setting)
    if not peak:
        return None
    if kind == "constant":
        kind, warmup = "constant_with_warmup", 0
    if kind in _TRAINER_KINDS and not options and warmup <= total:
        schedule = Schedule(peak, total, _TRAINER_KINDS[kind], warmup, source=source)
        return SchedulePlan.of(schedule, declared=True)

    def rates(steps: np.ndarray) -> np.ndarray:
        return peak * _trainer_factor(
            kind, np.asarray(steps, float) - 1, warmup, total, peak, options
        )

    try:
        rates(np.ones(1))
    except KeyError:  # a kind that depends on the loss, or a newer one: rely on the logged lrs
        return None
    return SchedulePlan(rates, peak, total, f"{source}: {kind}", declared=True)


def _trainer_factor(
    kind: str, done: np.ndarray, warmup: int, total: int, peak: float, options: StateDict
) -> np.ndarray:
    """Return the lr over its peak after `done` steps, as transformers.get_scheduler has it."""
    options = {key: value for key, value in options.items() if value is not None}
    ramp, progress = done / max(1, warmup), (done - warmup) / max(1, total - warmup)
    floor = options.get("min_lr_rate", options.get("min_lr", 0) / peak)

    def wave(progress: np.ndarray) -> np.ndarray:
        return 0.5 * (1 + np.cos(2 * np.pi * options.get("num_cycles", 0.5) * progress))

    if kind == "linear":
        after_warmup = 1 - progress
    elif kind == "constant_with_warmup":
        after_warmup = np.ones_like(done)
    elif kind in ("cosine", "cosine_with_min_lr"):
        after_warmup = floor + (1 - floor) * wave(progress)
    elif kind == "cosine_warmup_with_min_lr":
        ramp = (done + 1) / max(1, warmup)
        if "warmup_lr_rate" in options:
            start = options["warmup_lr_rate"]
            ramp = start + (1 - start) * done / max(1, warmup - 1)
        after_warmup = floor + (1 - floor) * wave((done - warmup + 1) / max(1, total - warmup))
    elif kind == "cosine_with_restarts":
        phase = options.get("num_cycles", 1) * progress % 1
        after_warmup = np.where(progress >= 1, 0, 0.5 * (1 + np.cos(np.pi * phase)))
    elif kind == "polynomial":
        floor = options.get("lr_end", 1e-7) / peak
        after_warmup = floor + (1 - floor) * (1 - progress.clip(0, 1)) ** options.get("power", 1.0)
    elif kind == "inverse_sqrt":
        scale = options.get("timescale", warmup or 10_000)
        after_warmup = np.sqrt(scale / (np.maximum(done, warmup) + scale - warmup))
    elif kind == "warmup_stable_decay":
        length, floor = options["num_decay_steps"], options.get("min_lr_ratio", 0)
        start = warmup + options.get("num_stable_steps", total - warmup - length)
        up, down = ramp.clip(0, 1), ((done - start) / max(1, length)).clip(0, 1)
        rise = {"linear": up, "cosine": (1 - np.cos(np.pi * up)) / 2, "1-sqrt": 1 - np.sqrt(1 - up)}
        fall = {"linear": 1 - down, "cosine": wave(down), "1-sqrt": 1 - np.sqrt(down)}
        ramp = floor + (1 - floor) * rise[options.get("warmup_type", "linear")]
        decay = fall[options.get("decay_type", "cosine")]
        after_warmup = floor + (1 - floor) * decay * (down < 1)
    else:
        raise KeyError(kind)
    return np.where(done < warmup, ramp, np.maximum(after_warmup, 0))
