"""The schedule that Trainer's arguments describe, as `transformers.get_scheduler` builds it."""

from __future__ import annotations

import json
import math

import numpy as np

from ulpfreeze.schedules.schedule import Candidate, Schedule
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.lazy import as_number

_SOURCE = "training_args.bin"
_NAMED = {"linear": "linear", "cosine": "cosine", "constant_with_warmup": "constant"}


def trainer_candidate(args: StateDict, total: int) -> Candidate | None:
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
        return Candidate.of(
            Schedule(peak, total, _NAMED[kind], warmup, source=_SOURCE), declared=True
        )

    def rates(steps: np.ndarray) -> np.ndarray:
        return peak * _factor(kind, np.asarray(steps, float) - 1, warmup, total, peak, options)

    try:
        rates(np.ones(1))
    except KeyError:  # a kind that depends on the loss, or a newer one: the log must do
        return None
    return Candidate(rates, peak, total, f"{_SOURCE}: {kind}", declared=True)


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
