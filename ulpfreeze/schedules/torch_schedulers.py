"""The curves of torch's lr schedulers, from their saved state, which names no class."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulpfreeze.schedules.schedule import RateCurve
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.lazy import as_number


@dataclass(frozen=True)
class SchedulerCurves:
    """Curves are of the scheduler's own count, `last_epoch`, be that steps or epochs."""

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


def rebuild(state: StateDict, options: StateDict, group: int) -> SchedulerCurves | None:
    """None for a scheduler whose curve is code (LambdaLR) or follows the loss."""
    try:
        base = as_number(options.get("initial_lr")) or as_number(state["base_lrs"][group]) or 0.0
        found = _rebuild(state, options, base, group)
        found.rate(np.zeros(1))
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
    return found


def _rebuild(state: StateDict, options: StateDict, base: float, group: int) -> SchedulerCurves:
    if "_schedulers" in state:
        parts = [_rebuild(part, options, base, group) for part in state["_schedulers"]]
        return (
            _sequence(parts, list(state["_milestones"]))
            if "_milestones" in state
            else _chain(parts, base)
        )
    if "_schedule_phases" in state:
        return _one_cycle(state, options)
    if "step_ratio" in state:
        return _cyclic(state, base, group)
    if "T_max" in state:
        return SchedulerCurves(
            "CosineAnnealingLR",
            lambda epoch: _cosine(base, state["eta_min"], epoch / state["T_max"]),
            state["T_max"],
        )
    if "T_0" in state:
        return SchedulerCurves(
            "CosineAnnealingWarmRestarts",
            lambda epoch: _cosine(
                base, state["eta_min"], _cycle_part(epoch, state["T_0"], state["T_mult"])
            ),
        )
    if "step_size" in state:
        return SchedulerCurves(
            "StepLR", lambda epoch: base * state["gamma"] ** (epoch // state["step_size"])
        )
    if "milestones" in state:
        drops = state["milestones"].items()
        return SchedulerCurves(
            "MultiStepLR",
            lambda epoch: (
                base * state["gamma"] ** sum((k * (epoch >= at) for at, k in drops), 0 * epoch)
            ),
        )
    if "gamma" in state:
        return SchedulerCurves("ExponentialLR", lambda epoch: base * state["gamma"] ** epoch)
    length = state["total_iters"]
    if "start_factor" in state:
        start, end = state["start_factor"], state["end_factor"]
        return SchedulerCurves(
            "LinearLR",
            lambda epoch: base * (start + (end - start) * np.minimum(epoch / length, 1)),
            length if end < start else None,
        )
    if "power" in state:
        return SchedulerCurves(
            "PolynomialLR",
            lambda epoch: base * (1 - np.minimum(epoch / length, 1)) ** state["power"],
            length,
        )
    return SchedulerCurves(
        "ConstantLR", lambda epoch: base * np.where(epoch < length, state["factor"], 1)
    )


def _cosine(start: float, end: float, part: np.ndarray) -> np.ndarray:
    return end + (start - end) * (1 + np.cos(np.pi * part)) / 2


def _cycle_part(epoch: np.ndarray, first: int, growth: int) -> np.ndarray:
    if growth == 1:
        return epoch % first / first
    starts = np.concatenate([[0], np.cumsum(first * float(growth) ** np.arange(54))])
    cycle = np.searchsorted(starts, epoch, side="right") - 1
    return (epoch - starts[cycle]) / (starts[cycle + 1] - starts[cycle])


def _sequence(parts: list[SchedulerCurves], milestones: list[int]) -> SchedulerCurves:
    starts = [0, *milestones]

    def rate(epoch: np.ndarray) -> np.ndarray:
        values = np.zeros(epoch.shape)
        for start, part in zip(starts, parts, strict=True):
            values = np.where(epoch >= start, part.rate(np.maximum(epoch - start, 0)), values)
        return values

    name = " then ".join(part.name for part in parts)
    return SchedulerCurves(name, rate, parts[-1].length and starts[-1] + parts[-1].length)


def _chain(parts: list[SchedulerCurves], base: float) -> SchedulerCurves:
    return SchedulerCurves(
        " with ".join(part.name for part in parts),
        lambda epoch: base * np.prod([part.rate(epoch) / base for part in parts], axis=0),
        max((part.length for part in parts if part.length), default=None),
    )


def _one_cycle(state: StateDict, options: StateDict) -> SchedulerCurves:
    def curve(what: str) -> RateCurve:
        def values(epoch: np.ndarray) -> np.ndarray:
            result, start = np.zeros(epoch.shape), 0.0
            for phase in state["_schedule_phases"]:
                a, b = options[phase[f"start_{what}"]], options[phase[f"end_{what}"]]
                part = (epoch - start) / (phase["end_step"] - start)
                linear = state.get("_anneal_func_type") == "linear"
                here = a + (b - a) * part if linear else _cosine(a, b, part)
                result, start = np.where(epoch >= start, here, result), phase["end_step"]
            return result

        return values

    momentum = curve("momentum") if state["cycle_momentum"] else None
    return SchedulerCurves("OneCycleLR", curve("lr"), state["total_steps"], momentum)


def _cyclic(state: StateDict, base: float, group: int) -> SchedulerCurves:
    def height(epoch: np.ndarray) -> np.ndarray:
        cycle, part = np.divmod(epoch / state["total_size"], 1)
        up = state["step_ratio"]
        scale = {"triangular": 1, "triangular2": 0.5**cycle, "exp_range": state["gamma"] ** epoch}
        return np.where(part <= up, part / up, (part - 1) / (up - 1)) * scale[state["mode"]]

    def momentum(epoch: np.ndarray) -> np.ndarray:
        top = state["max_momentums"][group]
        return top - (top - state["base_momentums"][group]) * height(epoch)

    return SchedulerCurves(
        "CyclicLR",
        lambda epoch: base + (state["max_lrs"][group] - base) * height(epoch),
        momentum=momentum if state["cycle_momentum"] else None,
    )
