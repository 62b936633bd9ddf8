"""The schedules that a script's saved settings may stand for."""

from __future__ import annotations

import contextlib
import functools

import numpy as np

from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Candidate, Schedule
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.lazy import as_count, as_number

_PEAK = ("learning_rate", "lr", "max_lr", "peak_lr", "base_lr")
_WARMUP = ("warmup_iters", "warmup_steps", "num_warmup_steps", "warmup")
_TOTAL = ("max_iters", "max_steps", "total_steps", "num_training_steps", "train_steps", "num_steps")
_FLOOR = ("min_lr", "lr_min", "eta_min", "final_lr", "end_lr")
_SOURCE = "the saved config"


def read(config: StateDict, saved: RawCheckpoint) -> None:
    def setting(keys: tuple[str, ...]) -> object:
        return next((config[key] for key in keys if as_number(config.get(key)) is not None), None)

    peak, total = as_number(setting(_PEAK)), as_count(setting(_TOTAL))
    warmup, floor = as_count(setting(_WARMUP)) or 0, as_number(setting(_FLOOR)) or 0.0
    betas = as_number(config.get("beta1")), as_number(config.get("beta2"))
    if betas[0] is not None and betas[1] is not None:
        saved.betas = betas[0], betas[1]
    saved.total_steps = total or saved.total_steps
    nanogpt = as_count(config.get("lr_decay_iters"))
    if nanogpt:
        saved.layout = "nanoGPT"
        for optimizer in saved.optimizers:
            for group in optimizer.groups:
                group.decoupled = True
    if not peak or not (length := nanogpt or total):
        return
    with contextlib.suppress(InputError):  # settings that make no schedule suggest none
        if nanogpt and config.get("decay_lr") is False:
            constant = Schedule(peak, total or length, "constant", source=_SOURCE)
            saved.candidates = [Candidate.of(constant, declared=True)]
            return
        for kind in ("cosine",) if nanogpt else ("cosine", "linear"):
            shape = Schedule(peak, length, kind, warmup, floor, source=_SOURCE)
            steps = total or length
            named = shape if steps == length else None
            saved.candidates.append(
                Candidate(shape.rates, peak, steps, _SOURCE, bool(nanogpt), named)
            )
            # Scripts warm up by i/W, (i+1)/(W+1) or (i+1)/W; nanoGPT has used the first two.
            for ramp in () if not warmup else (warmup + 1,) if nanogpt else (warmup + 1, warmup):
                rates = functools.partial(_ramped, shape, ramp)
                saved.candidates.append(Candidate(rates, peak, steps, _SOURCE, bool(nanogpt)))


def _ramped(shape: Schedule, ramp: int, steps: np.ndarray) -> np.ndarray:
    return np.where(steps <= shape.warmup, shape.lr * steps / ramp, shape.rates(steps))
