"""`predict`: the freeze of an fp32 reference run, by the best evidence that its source holds."""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from ulpfreeze.advice.verdict import finish
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.forecast.from_checkpoints import forecast_from_checkpoints
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.sources import analyse, analyse_trace, replay_run
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.spec.from_checkpoints import spec_from_checkpoints
from ulpfreeze.spec.optimizer import OptimizerSpec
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

    Args:
        source: A run's folder, its checkpoints or a trace; a recording; an array of shape
            (steps + 1, weights); or an iterable of state dicts that starts with the initial one.
        formats: The formats to check. By default bf16, or for a recording its own formats.
        method: `projected` or `carried`. By default `projected`, or a recording's own.
        threshold: The share of frozen weights that counts as a freeze.
        include: Glob patterns of the tensor names to check. By default all.
        exclude: Glob patterns of tensor names to leave out.
        rounding: `nearest`, `stochastic` or `kahan`. By default `nearest`, or a recording's own.
        seed: For stochastic rounding. By default 0, or a recording's own.
        schedule: The learning rate schedule, if the checkpoints do not record it.
        betas: Adam's betas, if the checkpoints do not record them.
        weight_decay: The weight decay of matrices, if the checkpoints do not record it.
        budget: Extra memory for the advice to spend on fp32 tensors: bytes, or such as "200MB".
        skip_broken: Go on without the checkpoints that cannot be read.
        device: Where to count: `cpu`, or a torch device.
        master: True if the run keeps its fp32 weights as a master copy. `formats` are then those
            of a low-precision copy of them.

    Returns:
        A `Prediction`, with a result for each format.

    Raises:
        InputError: The source cannot be read, has diverged, or does not show how large its
            updates are.
    """
    recording = source if is_recording(source) else None
    if recording:
        from ulpfreeze.live.recording import analyse_recording, recorded_options
    defaults = recorded_options(recording) if recording else Options.of("bf16")
    formats = defaults.formats if formats is None else formats
    method = defaults.method if method is None else method
    rounding = defaults.rounding if rounding is None else rounding
    seed = defaults.seed if seed is None else seed
    master = defaults.master if master is None else master
    options = Options.of(formats, method, rounding, threshold, seed, device, budget, master)
    scope = Scope.of(include, exclude)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise InputError(f"schedule is a {type(schedule).__name__}: pass an ulpfreeze.Schedule")
    if recording:
        return finish(analyse_recording(recording, options, scope), options)
    if (paths := as_paths(source)) is not None:
        given = OptimizerSpec(betas, weight_decay)
        return predict_files(paths, options, scope, schedule, given, skip_broken).run()
    return finish(analyse(from_memory(source, scope), options), options, schedule=schedule)


def predict_files(
    paths: list[Path],
    options: Options,
    scope: Scope,
    schedule: Schedule | None,
    optimizer: OptimizerSpec,
    skip_broken: bool,
) -> Work[Any, Prediction]:
    """`predict` for paths, as work that the command line can divide among ranks."""
    if trace := find_trace(paths):  # a trace is small, so ranks do not divide it
        return undivided(lambda: finish(analyse_trace(trace, options, scope), options))
    saved = open_run(paths, schedule=schedule, skip_broken=skip_broken)
    is_fp32 = not model_format(saved.checkpoints[-1].weights.values())
    losses = saved.losses if is_fp32 else None  # otherwise the logged run may have lost updates

    def finish_run(analysis: Analysis, schedule: Schedule | None = None) -> Prediction:
        analysis = analysis._replace(running_stats=saved.checkpoints[-1].running_stats())
        return finish(analysis, options, schedule=schedule, framework=saved.trainer, losses=losses)

    if saved.has_every_step and is_fp32:
        return replay_run(saved, options, scope).then(partial(finish_run, schedule=saved.schedule))
    spec, weights = spec_from_checkpoints(saved, scope, optimizer)
    return forecast_from_checkpoints(spec, weights, options).then(finish_run)


def is_recording(source: object) -> TypeGuard["Recording"]:
    module = sys.modules.get("ulpfreeze.live.recording")  # importing it would load torch
    return module is not None and isinstance(source, module.Recording)


def as_paths(source: object) -> list[Path] | None:
    items: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return [Path(item) for item in items]
    return None


def find_trace(paths: list[Path]) -> Path | None:
    """Return the trace that `paths` name, or that is the only file in the folder they name."""
    if len(paths) == 1 and paths[0].is_dir():
        inside = [path for path in paths[0].glob("*.ulptrace") if is_trace(path)]
        return inside[0] if len(inside) == 1 and len(os.listdir(paths[0])) == 1 else None
    traces = [path for path in paths[:2] if path.is_file() and is_trace(path)]
    if traces and len(paths) > 1:
        raise InputError(f"{traces[0]} is a trace, which holds a whole run: give it alone")
    return traces[0] if traces else None
