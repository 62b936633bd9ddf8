"""A log of rates that covers only a part of its run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Overrides, Schedule

_SLACK = 0.02  # of the peak, for a floor that was not given and rates that were rounded
_POINTS = 4096


def completed(logged: Schedule, at: np.ndarray, given: Overrides, path: Path) -> Schedule:
    """The log at the steps `at`, and elsewhere the one named schedule that agrees with it."""
    first, last, total = int(at[0]), int(at[-1]), given.steps or logged.steps
    gap = np.diff(at).max() if len(at) > 1 else first
    if last > total + 1:
        raise InputError(
            f"{path} goes on to step {last:,}, in a run of {total:,}. It may count batches, and "
            "not optimizer steps."
        )
    has_start, has_end = first <= max(2 * gap, total / 100), total - last <= gap * (len(at) > 1)
    if has_start and has_end:
        if given._replace(steps=None) != Overrides():
            raise InputError(f"{path} holds the whole schedule: drop --lr, --warmup and their like")
        return replace(logged, steps=total)
    covered = f"{path} covers steps {first:,} to {last:,}" + f" of {total:,}" * (not has_end)
    if not (has_start or given.lr):
        raise InputError(
            f"{covered}, so the start is missing. Join the earlier log to it, or give --lr, "
            "--warmup and --schedule beside it."
        )
    fits = _fits(logged, at, given._replace(steps=total), has_start)
    if len(fits) != 1:
        raise InputError(
            f"{covered}. It and the flags fit no one usual schedule, so the rest is not known: "
            "give --schedule, --lr, --warmup and --min-lr beside it."
        )
    others = np.union1d(np.linspace(1, total, _POINTS).round(), [fits[0].warmup + 1])
    others = others[(others <= total) & ((others > last) | (others < first * (not has_start)))]
    rates = [*logged.rates(at), *fits[0].rates(others)]
    source = f"{logged.source}, completed as {fits[0].describe()}"
    return Schedule.from_points([*at, *others], rates, total_steps=total, source=source)


def _fits(logged: Schedule, at: np.ndarray, given: Overrides, has_start: bool) -> list[Schedule]:
    rates, peak, warmup = logged.rates(at), given.lr or logged.lr, given.warmup
    top = int(rates.argmax())
    if given.lr is None and top == len(at) - 1:  # it may still be rising
        return []
    if given.kind is None and rates[-1] > peak * (1 - _SLACK):  # any decay may yet come
        return []
    if warmup is None:
        warmup = _warmup(at[: top + 1], rates[: top + 1] / peak) if has_start else 0
    fits = []
    for kind in [given.kind] if given.kind else ["cosine", "linear"]:
        with suppress(*([] if given.kind else [InputError])):
            shape = kind, warmup, given.min_lr or 0.0
            fit = Schedule(peak, given.steps or 1, *shape, decay_steps=given.decay_steps)
            # Scripts count a step either way.
            near = np.array([fit.rates(at + shift) for shift in (-1, 0, 1, 2)])
            miss = np.maximum(near.min(axis=0) - rates, rates - near.max(axis=0))
            fits += [fit] * bool(miss.max() <= _SLACK * peak)
    return fits


def _warmup(at: np.ndarray, rising: np.ndarray) -> int:
    """The length of a straight ramp from 0 to 1 through these points."""
    below = rising < 1 - _SLACK
    steps, ramp = [1, *at[below]][-2:], [0, *rising[below]][-2:]
    if ramp[-1] <= ramp[0]:
        return 0
    return round((steps[-1] - steps[0]) / (ramp[-1] - ramp[0]))
