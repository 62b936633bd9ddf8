"""The curves of torch's lr schedulers, from their saved state, which names no class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpfreeze.schedules.schedule import RateCurve
from ulpfreeze.support.lazy import as_number


@dataclass(frozen=True)
class Scheduler:
    """Curves are of the scheduler's own count, `last_epoch`, be that steps or epochs."""

    name: str
    rate: RateCurve
    length: int | None = None  # where it has an end
    momentum: RateCurve | None = None


def count_of(state: dict[str, Any] | None) -> int | None:
    if state is None:
        return None
    if "last_epoch" not in state and state.get("_schedulers"):
        return count_of(state["_schedulers"][0])
    count = as_number(state.get("last_epoch"))
    return int(count) if count is not None and count.is_integer() and count >= 0 else None


def rebuild(state: dict[str, Any], options: dict[str, Any], group: int) -> Scheduler | None:
    """None for a scheduler whose curve is code (LambdaLR) or follows the loss."""
    try:
        base = as_number(options.get("initial_lr")) or as_number(state["base_lrs"][group]) or 0.0
        found = _rebuild(state, options, base, group)
        found.rate(np.zeros(1))
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None
    return found


def _rebuild(s: dict[str, Any], options: dict[str, Any], base: float, group: int) -> Scheduler:
    if "_schedulers" in s:
        parts = [_rebuild(part, options, base, group) for part in s["_schedulers"]]
        return (
            _sequence(parts, list(s["_milestones"])) if "_milestones" in s else _chain(parts, base)
        )
    if "_schedule_phases" in s:
        return _one_cycle(s, options)
    if "step_ratio" in s:
        return _cyclic(s, base, group)
    if "T_max" in s:
        return Scheduler(
            "CosineAnnealingLR", lambda n: _cosine(base, s["eta_min"], n / s["T_max"]), s["T_max"]
        )
    if "T_0" in s:
        return Scheduler(
            "CosineAnnealingWarmRestarts",
            lambda n: _cosine(base, s["eta_min"], _cycle_part(n, s["T_0"], s["T_mult"])),
        )
    if "step_size" in s:
        return Scheduler("StepLR", lambda n: base * s["gamma"] ** (n // s["step_size"]))
    if "milestones" in s:
        drops = s["milestones"].items()
        return Scheduler(
            "MultiStepLR",
            lambda n: base * s["gamma"] ** sum((k * (n >= at) for at, k in drops), 0 * n),
        )
    if "gamma" in s:
        return Scheduler("ExponentialLR", lambda n: base * s["gamma"] ** n)
    length = s["total_iters"]
    if "start_factor" in s:
        start, end = s["start_factor"], s["end_factor"]
        return Scheduler(
            "LinearLR",
            lambda n: base * (start + (end - start) * np.minimum(n / length, 1)),
            length if end < start else None,
        )
    if "power" in s:
        return Scheduler(
            "PolynomialLR", lambda n: base * (1 - np.minimum(n / length, 1)) ** s["power"], length
        )
    return Scheduler("ConstantLR", lambda n: base * np.where(n < length, s["factor"], 1))


def _cosine(start: float, end: float, part: np.ndarray) -> np.ndarray:
    return end + (start - end) * (1 + np.cos(np.pi * part)) / 2


def _cycle_part(n: np.ndarray, first: int, growth: int) -> np.ndarray:
    if growth == 1:
        return n % first / first
    starts = np.concatenate([[0], np.cumsum(first * float(growth) ** np.arange(54))])
    cycle = np.searchsorted(starts, n, side="right") - 1
    return (n - starts[cycle]) / (starts[cycle + 1] - starts[cycle])


def _sequence(parts: list[Scheduler], milestones: list[int]) -> Scheduler:
    starts = [0, *milestones]

    def rate(n: np.ndarray) -> np.ndarray:
        values = np.zeros(n.shape)
        for start, part in zip(starts, parts, strict=True):
            values = np.where(n >= start, part.rate(np.maximum(n - start, 0)), values)
        return values

    name = " then ".join(part.name for part in parts)
    return Scheduler(name, rate, parts[-1].length and starts[-1] + parts[-1].length)


def _chain(parts: list[Scheduler], base: float) -> Scheduler:
    return Scheduler(
        " with ".join(part.name for part in parts),
        lambda n: base * np.prod([part.rate(n) / base for part in parts], axis=0),
        max((part.length for part in parts if part.length), default=None),
    )


def _one_cycle(s: dict[str, Any], options: dict[str, Any]) -> Scheduler:
    def curve(what: str) -> RateCurve:
        def values(n: np.ndarray) -> np.ndarray:
            result, start = np.zeros(n.shape), 0.0
            for phase in s["_schedule_phases"]:
                a, b = options[phase[f"start_{what}"]], options[phase[f"end_{what}"]]
                part = (n - start) / (phase["end_step"] - start)
                linear = s.get("_anneal_func_type") == "linear"
                here = a + (b - a) * part if linear else _cosine(a, b, part)
                result, start = np.where(n >= start, here, result), phase["end_step"]
            return result

        return values

    momentum = curve("momentum") if s["cycle_momentum"] else None
    return Scheduler("OneCycleLR", curve("lr"), s["total_steps"], momentum)


def _cyclic(s: dict[str, Any], base: float, group: int) -> Scheduler:
    def height(n: np.ndarray) -> np.ndarray:
        cycle, part = np.divmod(n / s["total_size"], 1)
        up = s["step_ratio"]
        scale = {"triangular": 1, "triangular2": 0.5**cycle, "exp_range": s["gamma"] ** n}
        return np.where(part <= up, part / up, (part - 1) / (up - 1)) * scale[s["mode"]]

    def momentum(n: np.ndarray) -> np.ndarray:
        top = s["max_momentums"][group]
        return top - (top - s["base_momentums"][group]) * height(n)

    return Scheduler(
        "CyclicLR",
        lambda n: base + (s["max_lrs"][group] - base) * height(n),
        momentum=momentum if s["cycle_momentum"] else None,
    )
