"""The curves of torch's and transformers' lr schedulers, from saved settings or from live ones."""

import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ulpfreeze.schedules.schedule import RateCurve, Schedule, SchedulePlan
from ulpfreeze.support.arrays import StateDict, as_number

if TYPE_CHECKING:
    from torch.optim.lr_scheduler import LRScheduler

_POINTS = 4096
_EXACT_STEPS = 32  # at the start, where the plan is compared with the rates that the run uses
_SOURCE = "training_args.bin"
_NAMED = {"linear": "linear", "cosine": "cosine", "constant_with_warmup": "constant"}


@dataclass(frozen=True)
class Curves:
    """A scheduler's curves over its own count t, `last_epoch`, be that steps or epochs."""

    name: str
    rate: RateCurve
    length: int | None = None  # where it has an end
    momentum: RateCurve | None = None


def count_of(state: StateDict | None) -> int | None:
    if state is None:
        return None
    if "last_epoch" not in state and state.get("_schedulers"):
        return count_of(state["_schedulers"][0])
    count = as_number(state.get("last_epoch"))
    return int(count) if count is not None and count.is_integer() and count >= 0 else None


def rebuild(state: StateDict, options: StateDict, group: int) -> Curves | None:
    """None for a scheduler whose curve is code (LambdaLR) or follows the loss."""
    try:
        base = as_number(options.get("initial_lr")) or as_number(state["base_lrs"][group]) or 0.0
        curves = _rebuild(state, options, base, group)
        curves.rate(np.zeros(1))
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
    return curves


def _rebuild(state: StateDict, options: StateDict, base: float, group: int) -> Curves:
    if "_schedulers" in state:
        parts = [_rebuild(part, options, base, group) for part in state["_schedulers"]]
        if "_milestones" in state:
            return _sequence(parts, list(state["_milestones"]))
        return _chain(parts, base)
    if "_schedule_phases" in state:
        return _one_cycle(state, options)
    if "step_ratio" in state:
        return _cyclic(state, base, group)
    if "T_max" in state:
        t_max, eta_min = state["T_max"], state["eta_min"]
        return Curves("CosineAnnealingLR", lambda t: _cosine(base, eta_min, t / t_max), t_max)
    if "T_0" in state:
        return Curves("CosineAnnealingWarmRestarts", lambda t: _warm_restarts(state, base, t))
    if "step_size" in state:
        return Curves("StepLR", lambda t: base * state["gamma"] ** (t // state["step_size"]))
    if "milestones" in state:
        drops = state["milestones"].items()
        return Curves(
            "MultiStepLR",
            lambda t: base * state["gamma"] ** sum((k * (t >= at) for at, k in drops), 0 * t),
        )
    if "gamma" in state:
        return Curves("ExponentialLR", lambda t: base * state["gamma"] ** t)
    length = state["total_iters"]

    def progress(t: np.ndarray) -> np.ndarray:
        return np.minimum(t / length, 1)

    if "start_factor" in state:
        start, end = state["start_factor"], state["end_factor"]
        ends_at = length if end < start else None
        return Curves("LinearLR", lambda t: base * (start + (end - start) * progress(t)), ends_at)
    if "power" in state:
        return Curves("PolynomialLR", lambda t: base * (1 - progress(t)) ** state["power"], length)
    return Curves("ConstantLR", lambda t: base * np.where(t < length, state["factor"], 1))


def _cosine(start: float, end: float, part: np.ndarray) -> np.ndarray:
    return end + (start - end) * (1 + np.cos(np.pi * part)) / 2


def _warm_restarts(state: StateDict, base: float, t: np.ndarray) -> np.ndarray:
    t_0, t_mult, eta_min = state["T_0"], state["T_mult"], state["eta_min"]
    if t_mult == 1:
        return _cosine(base, eta_min, t % t_0 / t_0)
    starts = np.concatenate([[0], np.cumsum(t_0 * float(t_mult) ** np.arange(54))])
    cycle = np.searchsorted(starts, t, side="right") - 1
    return _cosine(base, eta_min, (t - starts[cycle]) / (starts[cycle + 1] - starts[cycle]))


def _sequence(parts: list[Curves], milestones: list[int]) -> Curves:
    starts = [0, *milestones]

    def rate(t: np.ndarray) -> np.ndarray:
        values = np.zeros(t.shape)
        for start, part in zip(starts, parts, strict=True):
            values = np.where(t >= start, part.rate(np.maximum(t - start, 0)), values)
        return values

    name = " then ".join(part.name for part in parts)
    return Curves(name, rate, parts[-1].length and starts[-1] + parts[-1].length)


def _chain(parts: list[Curves], base: float) -> Curves:
    name = " with ".join(part.name for part in parts)
    length = max((part.length for part in parts if part.length), default=None)
    return Curves(name, lambda t: base * np.prod([p.rate(t) / base for p in parts], axis=0), length)


def _one_cycle(state: StateDict, options: StateDict) -> Curves:
    def curve(what: str, t: np.ndarray) -> np.ndarray:
        result, start = np.zeros(t.shape), 0.0
        for phase in state["_schedule_phases"]:
            a, b = options[phase[f"start_{what}"]], options[phase[f"end_{what}"]]
            part = (t - start) / (phase["end_step"] - start)
            linear = state.get("_anneal_func_type") == "linear"
            here = a + (b - a) * part if linear else _cosine(a, b, part)
            result, start = np.where(t >= start, here, result), phase["end_step"]
        return result

    momentum = (lambda t: curve("momentum", t)) if state["cycle_momentum"] else None
    return Curves("OneCycleLR", lambda t: curve("lr", t), state["total_steps"], momentum)


def _cyclic(state: StateDict, base: float, group: int) -> Curves:
    def height(t: np.ndarray) -> np.ndarray:
        cycle, part = np.divmod(t / state["total_size"], 1)
        up = state["step_ratio"]
        scale = {"triangular": 1, "triangular2": 0.5**cycle, "exp_range": state["gamma"] ** t}
        return np.where(part <= up, part / up, (part - 1) / (up - 1)) * scale[state["mode"]]

    def momentum(t: np.ndarray) -> np.ndarray:
        top = state["max_momentums"][group]
        return top - (top - state["base_momentums"][group]) * height(t)

    def rate(t: np.ndarray) -> np.ndarray:
        return base + (state["max_lrs"][group] - base) * height(t)

    return Curves("CyclicLR", rate, momentum=momentum if state["cycle_momentum"] else None)


@dataclass(frozen=True)
class Cadence:
    """A run of `total` steps with `taken` behind it; its scheduler advances each `every` steps."""

    taken: int
    total: float
    every: float = 1


def planned_schedule(
    scheduler: "LRScheduler | None", group: StateDict, cadence: Cadence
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
            curve, count = _live_curve(scheduler, group), getattr(scheduler, "last_epoch", None)
            count = count_of(scheduler.state_dict()) if count is None else count
            if curve is None or count is None:
                return None
            counts = count + (steps - 1) // every - taken // every
            rates = curve(np.maximum(counts, 0).astype(np.int64))
        return Schedule.from_points(steps, rates, source="the trainer")
    except Exception:  # a user's own function, called out of turn, may raise anything
        return None


def _live_curve(scheduler: "LRScheduler", group: StateDict) -> RateCurve | None:
    from torch.optim import lr_scheduler

    # Exact types only: a subclass may keep the same state and follow another rule.
    if type(scheduler).__module__ != lr_scheduler.__name__:
        return None
    if type(scheduler) is lr_scheduler.LambdaLR:
        base, factor = float(scheduler.base_lrs[0]), scheduler.lr_lambdas[0]
        return lambda counts: np.array([base * float(factor(n)) for n in counts.tolist()])
    parts = getattr(scheduler, "_schedulers", ())
    if any(_live_curve(part, group) is None for part in parts):
        return None
    curves = rebuild(scheduler.state_dict(), group, 0)
    return curves.rate if curves else None


def trainer_plan(args: StateDict, total: int, source: str = _SOURCE) -> SchedulePlan | None:
    peak, kind = as_number(args.get("learning_rate")), str(args.get("lr_scheduler_type"))
    options = args.get("lr_scheduler_kwargs") or {}
    options = json.loads(options) if isinstance(options, str) else options
    given = as_number(args.get("warmup_steps")) or as_number(args.get("warmup_ratio")) or 0
    warmup = int(given) if given >= 1 else math.ceil(total * given)
    if not peak:
        return None
    if kind == "constant":
        kind, warmup = "constant_with_warmup", 0
    if kind in _NAMED and not options and warmup <= total:
        schedule = Schedule(peak, total, _NAMED[kind], warmup, source=source)
        return SchedulePlan.of(schedule, declared=True)

    def rates(steps: np.ndarray) -> np.ndarray:
        return peak * _factor(kind, np.asarray(steps, float) - 1, warmup, total, peak, options)

    try:
        rates(np.ones(1))
    except KeyError:  # a kind that depends on the loss, or a newer one: the log must do
        return None
    return SchedulePlan(rates, peak, total, f"{source}: {kind}", declared=True)


def _factor(
    kind: str, done: np.ndarray, warmup: int, total: int, peak: float, options: StateDict
) -> np.ndarray:
    options = {key: value for key, value in options.items() if value is not None}
    ramp, progress = done / max(1, warmup), (done - warmup) / max(1, total - warmup)
    floor = options.get("min_lr_rate", options.get("min_lr", 0) / peak)

    def wave(progress: np.ndarray) -> np.ndarray:
        return 0.5 * (1 + np.cos(2 * np.pi * options.get("num_cycles", 0.5) * progress))

    if kind == "linear":
        after = 1 - progress
    elif kind == "constant_with_warmup":
        after = np.ones_like(done)
    elif kind in ("cosine", "cosine_with_min_lr"):
        after = floor + (1 - floor) * wave(progress)
    elif kind == "cosine_warmup_with_min_lr":
        ramp = (done + 1) / max(1, warmup)
        if "warmup_lr_rate" in options:
            start = options["warmup_lr_rate"]
            ramp = start + (1 - start) * done / max(1, warmup - 1)
        after = floor + (1 - floor) * wave((done - warmup + 1) / max(1, total - warmup))
    elif kind == "cosine_with_restarts":
        phase = options.get("num_cycles", 1) * progress % 1
        after = np.where(progress >= 1, 0, 0.5 * (1 + np.cos(np.pi * phase)))
    elif kind == "polynomial":
        floor = options.get("lr_end", 1e-7) / peak
        after = floor + (1 - floor) * (1 - progress.clip(0, 1)) ** options.get("power", 1.0)
    elif kind == "inverse_sqrt":
        scale = options.get("timescale", warmup or 10_000)
        after = np.sqrt(scale / (np.maximum(done, warmup) + scale - warmup))
    elif kind == "warmup_stable_decay":
        length, floor = options["num_decay_steps"], options.get("min_lr_ratio", 0)
        start = warmup + options.get("num_stable_steps", total - warmup - length)
        up, down = ramp.clip(0, 1), ((done - start) / max(1, length)).clip(0, 1)
        rise = {"linear": up, "cosine": (1 - np.cos(np.pi * up)) / 2, "1-sqrt": 1 - np.sqrt(1 - up)}
        fall = {"linear": 1 - down, "cosine": wave(down), "1-sqrt": 1 - np.sqrt(down)}
        ramp = floor + (1 - floor) * rise[options.get("warmup_type", "linear")]
        after = floor + (1 - floor) * fall[options.get("decay_type", "cosine")] * (down < 1)
    else:
        raise KeyError(kind)
    return np.where(done < warmup, ramp, np.maximum(after, 0))
