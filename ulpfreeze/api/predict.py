"""`predict`: any source, by the best evidence that it holds."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.ranks.job import Released, current
from ulpfreeze.replay.audit import Audit
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.chunks import Scope, Trajectory
from ulpfreeze.stream.in_memory import from_memory, from_run, has_every_step
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.trace import Trace, is_trace


def predict(
    source: Any,
    formats: Any = None,
    method: str | None = None,
    *,
    threshold: float = 0.5,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    rounding: str | None = None,
    seed: int | None = None,
    schedule: Schedule | None = None,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
    budget: float | str | None = None,
    skip_broken: bool = False,
    device: str = "cpu",
) -> Prediction:
    """Predict, from an fp32 reference run, when weights stored in `formats` would freeze.

    source: a path or several, a recording, an array of shape (steps + 1, coordinates), or an
        iterable of state dicts that starts with the initial weights.
    formats, method, rounding, seed: `["bf16"]`, `projected`, `nearest` and 0 by default; for a
        recording, what `record` was given.
    schedule, betas, weight_decay: the recipe, where sparse checkpoints do not hold it.
    budget: extra bytes, or a size such as "200MB", for the advice to spend on fp32 tensors.
    """
    recording = source if is_recording(source) else None
    job = current.get()
    usual = recording._options if recording else Options.of("bf16")
    options = Options.of(
        usual.formats if formats is None else formats,
        usual.method if method is None else method,
        usual.rounding if rounding is None else rounding,
        threshold,
        usual.seed if seed is None else seed,
        job.device(device) if job else device,
        budget,
    )
    scope = Scope.of(include, exclude)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise InputError(f"schedule is a {type(schedule).__name__}: pass an ulpfreeze.Schedule")
    if recording:
        return recording._result(options, scope)
    paths, replay = as_paths(source), None
    if paths is None:
        trajectory = from_memory(source, scope)
    elif trace := find_trace(paths):
        if job and job.rank:  # a trace is small, and its steps come in one piece
            raise Released
        with open(trace, "rb", buffering=0) as file:
            return replay_trace(Trace(file, str(trace)), scope, options)
    else:
        run = open_run(paths, schedule=schedule, skip_broken=skip_broken)
        if not has_every_step(run) or model_format(run.checkpoints[-1].weights.values()):
            from ulpfreeze.forecast.from_checkpoints import from_checkpoints

            return from_checkpoints(run, options, scope, betas=betas, weight_decay=weight_decay)
        trajectory, schedule = from_run(run, scope), run.schedule
        if job:
            from ulpfreeze.ranks.dividing import replay_run

            replay = replay_run(job, run, trajectory, options)
    prediction = (replay or Replay.of(trajectory, options)).result(options)
    if schedule is not None:
        prediction.lr = schedule.rates(next(iter(prediction.values())).steps)
    return prediction


def replay_trace(trace: Trace, scope: Scope, options: Options) -> Prediction:
    trajectory = trace.trajectory(scope)
    counter = counter_for(trajectory, options)
    trajectory.feed(counter.add)
    return counter.result(options)


def counter_for(trajectory: Trajectory, options: Options) -> Replay | Audit:
    """A run that itself stores its weights short is no reference: it gets an audit."""
    return Audit(trajectory) if trajectory.stored else Replay(trajectory, options)


def is_recording(source: object) -> bool:
    module = sys.modules.get("ulpfreeze.live.recording")  # importing it would load torch
    return module is not None and isinstance(source, module.Recording)


def as_paths(source: Any) -> list[Path] | None:
    items = source if isinstance(source, list | tuple) else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return [Path(item) for item in items]
    return None


def find_trace(paths: list[Path]) -> Path | None:
    """The trace that `paths` name, or that a folder holds alone."""
    if len(paths) == 1 and paths[0].is_dir():
        inside = [path for path in paths[0].glob("*.ulptrace") if is_trace(path)]
        return inside[0] if len(inside) == 1 and len(os.listdir(paths[0])) == 1 else None
    traces = [path for path in paths[:2] if path.is_file() and is_trace(path)]
    if traces and len(paths) > 1:
        raise InputError(f"{traces[0]} is a trace, which holds a whole run: give it alone")
    return traces[0] if traces else None
