"""`predict`: any source, by the best evidence that it holds."""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from ulpfreeze.advice.verdict import with_verdict
from ulpfreeze.checkpoints.checkpoint import SavedRun
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.forecast.from_checkpoints import from_checkpoints
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.sources import analyse, analyse_trace, replay_run
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.spec.flags import OptimizerFlags
from ulpfreeze.stream.in_memory import from_memory
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.stream.trace import is_trace
from ulpfreeze.support.progress import Work, undivided

if TYPE_CHECKING:
    from ulpfreeze.live.recording import Recording


def predict(
    source: object,
    formats: object = None,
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
    master: bool | None = None,
) -> Prediction:
    """Predict, from an fp32 reference run, when weights stored in `formats` would freeze.

    source: a path or several, a recording, an array of shape (steps + 1, coordinates), or an
        iterable of state dicts that starts with the initial weights.
    formats, method, rounding, seed: `["bf16"]`, `projected`, `nearest` and 0 by default; for a
        recording, what `record` was given.
    threshold: the frozen share that counts as a freeze.
    include, exclude: glob patterns of tensors' names.
    schedule, betas, weight_decay: the recipe, where sparse checkpoints do not hold it.
    budget: extra bytes, or a size such as "200MB", for the advice to spend on fp32 tensors.
    skip_broken: go on without checkpoints that cannot be read.
    device: where to count: `cpu`, or a torch device.
    master: the run keeps its fp32 weights, and `formats` are those of a short copy of them.
    Returns a `Prediction`. Raises InputError if the source is unreadable, has diverged, or does not
    show how large its updates are.
    """
    recording = source if is_recording(source) else None
    if recording:
        from ulpfreeze.live.recording import analyse_recording, recorded_options
    usual = recorded_options(recording) if recording else Options.of("bf16")
    formats = usual.formats if formats is None else formats
    method = usual.method if method is None else method
    rounding = usual.rounding if rounding is None else rounding
    seed = usual.seed if seed is None else seed
    master = usual.master if master is None else master
    options = Options.of(formats, method, rounding, threshold, seed, device, budget, master)
    scope = Scope.of(include, exclude)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise InputError(f"schedule is a {type(schedule).__name__}: pass an ulpfreeze.Schedule")
    if recording:
        return with_verdict(analyse_recording(recording, options, scope), options)
    if (paths := as_paths(source)) is not None:
        recipe = OptimizerFlags(betas, weight_decay)
        return predict_files(paths, options, scope, schedule, recipe, skip_broken).run()
    return _finish(options, schedule, analyse(from_memory(source, scope), options))


def predict_files(
    paths: list[Path],
    options: Options,
    scope: Scope,
    schedule: Schedule | None,
    recipe: OptimizerFlags,
    skip_broken: bool,
) -> Work[Any, Prediction]:
    """`predict` for paths, as work that the command line can divide among ranks."""
    if trace := find_trace(paths):  # a trace is small, so ranks do not divide it
        return undivided(lambda: with_verdict(analyse_trace(trace, options, scope), options))
    run = open_run(paths, schedule=schedule, skip_broken=skip_broken)
    if run.has_every_step and not model_format(run.checkpoints[-1].weights.values()):
        return replay_run(run, options, scope).then(
            partial(_finish_run, options, run, run.schedule)
        )
    return from_checkpoints(run, options, scope, recipe).then(
        partial(_finish_run, options, run, None)
    )


def _finish(options: Options, schedule: Schedule | None, analysis: Analysis) -> Prediction:
    if schedule is not None:
        analysis.prediction.lr = schedule.rates(next(iter(analysis.prediction.values())).steps)
    return with_verdict(analysis, options)


def _finish_run(
    options: Options, run: SavedRun, schedule: Schedule | None, analysis: Analysis
) -> Prediction:
    return _finish(options, schedule, of_run(analysis, run))


def of_run(analysis: Analysis, run: SavedRun) -> Analysis:
    """With what the checkpoints say of the optimizer and the trainer."""
    analysis.prediction.trainer = run.trainer
    return analysis._replace(footprint=run.footprint)


def is_recording(source: object) -> TypeGuard["Recording"]:
    module = sys.modules.get("ulpfreeze.live.recording")  # importing it would load torch
    return module is not None and isinstance(source, module.Recording)


def as_paths(source: object) -> list[Path] | None:
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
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
