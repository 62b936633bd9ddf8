"""`record`: following a live run."""

import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.live.hooks import Gatherer, StepHooks, steps_taken
from ulpfreeze.live.optimizers import as_optimizers, live_groups, recorded_parameters
from ulpfreeze.optim.low_precision import storage_of
from ulpfreeze.optim.wrapper import parameters_of
from ulpfreeze.ranks import shards
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.replay.sources import analyse, analyse_trace, counter_for
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.rules import footprint_of
from ulpfreeze.stream.chunks import Chunk, Trajectory
from ulpfreeze.stream.frames import Batcher, Frame, Sample
from ulpfreeze.stream.tensor_names import Reason, Scope, module_names
from ulpfreeze.stream.trace import (
    MORE_GROUPS,
    Header,
    Trace,
    checksum,
    find_step,
    open_trace,
    peek_trace,
    same_tensors,
)

_SPOOL_LIMIT = 1 << 30  # bytes of temporary trace, where the user named no path


def record(
    model: torch.nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    formats: object = ("bf16",),
    path: str | os.PathLike[str] | None = None,
    *,
    sample: int | None = 1024,
    seed: int = 0,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    method: str = "projected",
    rounding: str = "nearest",
    step: Callable[[], int] | None = None,
    distributed: bool = True,
    master: bool = False,
) -> "Recording":
    """Follow the optimizer's steps until the `with` block ends, or `close()` is called.

    optimizer: one, or a list of those that step in turn.
    formats, method, rounding, master: what is counted as the run goes, as for `predict`.
    path: a trace to write, or to continue, which `predict` can replay for any format.
    sample: coordinates followed in each tensor, and more in the largest; None follows all.
    seed: fixes that sample, and stochastic rounding.
    include, exclude: glob patterns of the names in `model`.
    step: gives the number of the step being taken, where a trainer keeps its own count.
    distributed: False if this rank's run is its own. By default ranks share one, and rank 0
        writes. Under FSDP2 all of them must call `record`, `latest`, `close` and `predict`.
    Returns the `Recording`. Raises InputError if the optimizer holds none of the model, or `path`
    is unwritable or another run's trace. Once a step has been taken, it only warns.
    """
    options = Options.of(formats, method, rounding, seed=seed, master=master)
    if sample is not None and (not isinstance(sample, int) or sample < 1):
        raise InputError(f"sample must be a positive whole number, or None for all, not {sample!r}")
    optimizers, scope = as_optimizers(optimizer), Scope.of(include, exclude)
    if any(shards.is_sharded(p) for each in optimizers for p in parameters_of(each)):
        shards.reshard(model)
    look = partial(_look, model, optimizers, scope, sample, options.seed)
    parameters, kind = look()[0], Recording
    if any(map(shards.is_sharded, parameters)):
        if not distributed:
            raise InputError("the model is sharded, so its run is shared: drop distributed=False")
        from ulpfreeze.live.sharded import ShardedRecording as kind
    writes = not distributed or shards.is_first_replica(model, parameters)
    return kind(optimizers, look, options, path, step, writes)


def _look(
    model: torch.nn.Module, optimizers: list[Optimizer], scope: Scope, sample: int | None, seed: int
) -> tuple[list[Tensor], Header]:
    """The parameters to follow, as they are now."""
    named, left_out, storage = recorded_parameters(model, optimizers)
    aliases = {plain: wrapped for wrapped, plain in module_names(model).items()}
    shapes = {name: (1,) if is_lazy(p) else tuple(p.shape) for name, p in named.items()}
    shapes = scope.select(shapes, left_out, aliases)
    for name, p in named.items():  # FSDP1 shows empty tensors for those that other ranks hold
        if left_out.get(name) is not Reason.EXCLUDED:
            shards.check_layout(p, name)
    parameters = [named[name] for name in shapes]
    if not any(storage_of(optimizer, parameters) for optimizer in optimizers):
        storage = None  # the short tensors are out of scope
    dtype = "float64" if any(p.dtype == torch.float64 for p in parameters) else "float32"
    footprint = footprint_of([group for group, _ in live_groups(optimizers)])
    return parameters, Header(
        Sample.draw(shapes, sample, seed), dtype, left_out, storage, footprint
    )


class Recording:
    """A run being followed. `record` makes one, and `predict` takes it, during the run or after."""

    def __init__(
        self,
        optimizers: list[Optimizer],
        look: Callable[[], tuple[list[Tensor], Header]],
        options: Options,
        path: str | os.PathLike[str] | None,
        step_number: Callable[[], int] | None,
        writes: bool,
    ) -> None:
        self._optimizers, self._lock = optimizers, threading.RLock()
        self._look: Callable[[], tuple[list[Tensor], Header]] | None = look
        self._parameters, self._header = look()
        self._options, self._step_number, self._writes = options, step_number, writes
        self._path = None if path is None else Path(path).absolute()
        self._notes: list[str] = []
        self._trace: Trace | None = None
        self._resumed_trace: Trace | None = None
        self._gatherer: Gatherer | None = None
        self._step: int | None = None
        self._groups = self._group_count()
        self._failure: InputError | None = None
        self._cut_short = self._stopped = False
        self._start()
        hooks = self._before, self._entering, self._after, self._saving
        self._hooks = StepHooks(optimizers, *(partial(self._safely, hook) for hook in hooks))

    def _start(self) -> None:
        if self._path and self._writes:
            self._trace = self._resumed_trace = open_trace(self._path, self._header)
        elif self._path:  # replicas have the same weights, so each can count alone
            self._resumed_trace, self._path = peek_trace(self._path, self._header), None
        if self._resumed_trace:
            self._header = self._resumed_trace.header  # a resumed run follows the same coordinates
        header, shapes = self._header, self._header.sample.shapes
        self._trace = self._trace or self._temporary_trace(header)
        self._batcher = Batcher(header.sample, shapes)
        trajectory = Trajectory(
            shapes,
            (),
            None,
            header.left_out,
            self._notes,
            header.storage,
            footprint=header.footprint,
        )
        self._counter = counter_for(trajectory, self._options)
        self._add_chunk = self._counter.add

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove the hooks and finish the trace."""
        with self._lock:
            self._hooks.remove()
            self._collect(wait=True)
            if self._resumed_trace:
                self._resumed_trace.file.close()
            self._gatherer, self._parameters, self._look = None, [], None

    def latest(self) -> dict[str, float] | None:
        """The last step's model-wide figures, named for a logger; None if there are none."""
        with self._lock:
            self._catch_up()
            return self._counter.latest() if self._counter.tally and not self._failure else None

    def __del__(self) -> None:
        self._close_traces()

    def _close_traces(self) -> None:
        for trace in filter(None, map(vars(self).get, ("_trace", "_resumed_trace"))):
            trace.file.close()

    def _temporary_trace(self, header: Header) -> Trace | None:
        """A temporary trace, so that a run of modest length can be replayed for other formats."""
        if header.sample.group.width * 4 * 256 > _SPOOL_LIMIT:
            return None
        try:
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            return Trace(cast(BinaryIO, file), "the recording", header)
        except OSError:
            return None

    def _make_gatherer(self) -> Gatherer:
        sample = self._header.sample
        positions = [sample.positions(name) for name in sample.shapes]
        return Gatherer(self._parameters, positions, self._header)

    def _group_count(self) -> int:
        return sum(len(optimizer.param_groups) for optimizer in self._optimizers)

    def _safely(self, hook: Callable[[], None]) -> None:
        """Nothing that goes wrong here may end the training."""
        with self._lock:
            try:
                if not self._stopped:
                    hook()
            except Exception as error:
                # Warnings can be made errors. A wrong path is refused ahead of the first step.
                if isinstance(error, Warning) or (
                    self._step is None and isinstance(error, InputError)
                ):
                    raise
                self._stopped = True
                taken = f"after step {self._step}" if self._step else "before its first step"
                self._warn(f"The recording stops {taken} ({error}); training goes on.")

    def _look_again(self) -> None:
        """The model may have been cast, or its lazy layers made, since `record` was called."""
        assert self._look is not None
        (parameters, new), old = self._look(), self._header
        if not same_tensors(old, new):
            self._close_traces()
            if self._path and self._resumed_trace:
                self._set_aside(self._resumed_trace)
                self._path.unlink()
            self._parameters, self._header = parameters, new
            self._trace = self._resumed_trace = None
            self._start()

    def _set_aside(self, trace: Trace) -> None:
        """Keep what an earlier run wrote at the path."""
        if self._writes and (copy := trace.set_aside()):
            warnings.warn(
                f"ulpfreeze: {trace.name} held steps of another run, which are now in {copy.name}.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _entering(self) -> None:
        # optimi overwrites the gradients in its step, and with several optimizers some are cleared.
        storage, several = self._header.storage, len(self._optimizers) > 1
        if self._gatherer and storage and (several or storage.rounding != "nearest"):
            self._gatherer.note_gradients()

    def _before(self) -> None:
        if self._gatherer is None:  # only now have the weights reached their device
            self._look_again()
            self._gatherer = self._make_gatherer()
        weights = self._gatherer.before()
        if self._step is None:
            self._step = self._resume(weights.numpy(force=True))

    def _after(self) -> None:
        if self._gatherer is not None:
            step = self._step_number() if self._step_number else 0
            self._gatherer.after(self._optimizers[0], step)
            self._collect(wait=False)

    def _saving(self) -> None:
        self._collect(wait=True)  # so that the trace is never behind a checkpoint

    def _steps_counted(self) -> int | None:
        if self._step_number:
            return self._step_number() - 1
        return max(filter(None, map(steps_taken, self._optimizers)), default=None)

    def _find_step(self, trace: Trace | None, weights: np.ndarray) -> int:
        counted = self._steps_counted()
        if trace is None or not trace.entries:
            return counted or 0
        in_trace = find_step(trace, checksum(weights), counted)
        if not in_trace:  # it starts again from the same weights, and may go another way
            self._set_aside(trace)
            trace.clear(truncate=self._writes)
        return (counted or 0) if self._step_number else in_trace

    def _resume(self, weights: np.ndarray) -> int:
        """The steps already taken. Those in the trace are counted again."""
        step = self._find_step(self._resumed_trace, weights)
        for frame in self._resumed_trace.frames(below=step + 1) if self._resumed_trace else ():
            if not self._writes:
                self._write(frame)
            self._count(self._batcher.add(frame))
        return step

    def _catch_up(self, advice: bool = False) -> None:
        """Count every step taken so far."""
        self._collect(wait=True)
        self._count(self._batcher.flush())

    def _collect(self, wait: bool) -> None:
        for taken in self._gatherer.arrived(wait) if self._gatherer else ():
            self._step = max(taken.step, (self._step or 0) + 1)
            frame = replace(taken, step=self._step, more_groups=self._group_count() > self._groups)
            self._write(frame)
            self._count(self._batcher.add(frame))

    def _write(self, frame: Frame) -> None:
        if (trace := self._trace) is not None and not self._append(trace, frame):
            trace.file.close()
            self._trace = None

    def _append(self, trace: Trace, frame: Frame) -> bool:
        """Whether the trace goes on."""
        try:
            if trace.contradicts(frame):
                self._set_aside(trace)
            trace.append(frame)
        except OSError as error:
            if self._path:
                self._cut_short = True
                self._warn(
                    f"{self._path}: {error.strerror}. The trace stops before step {frame.step}; "
                    "training goes on."
                )
            return False
        return bool(self._path) or trace.end <= _SPOOL_LIMIT

    def _count(self, chunk: Chunk | None) -> None:
        if chunk is not None and self._failure is None:
            try:
                self._add_chunk(chunk)
            except InputError as error:  # a diverged run is the user's to stop
                self._fail(error)

    def _fail(self, error: InputError) -> None:
        self._failure = error
        self._warn(f"{error}. Counting stops; training goes on.")

    def _warn(self, message: str) -> None:
        self._notes.append(message)
        warnings.warn(f"ulpfreeze: {message}", RuntimeWarning, stacklevel=2)

    def _analyse(self, options: Options, scope: Scope) -> Analysis:
        self._catch_up(advice=True)
        if not self._step or not (self._counter.tally or self._failure):
            raise InputError("the recording holds no steps: call optimizer.step() while it is open")
        if scope == Scope() and self._counter.covers(options):
            if self._failure:
                raise self._failure
            result = self._counter.result(options)
        else:
            result = self._replay_again(options, scope)
        if self._group_count() > self._groups and MORE_GROUPS not in result.prediction.notes:
            result.prediction.notes.append(MORE_GROUPS)
        return result

    def _replay_again(self, options: Options, scope: Scope) -> Analysis:
        if self._path is None and self._trace is not None:
            return analyse(self._trace.trajectory(scope), options)
        if self._path is None or self._cut_short:
            raise self._only_counts()
        return analyse_trace(self._path, options, scope)

    def _only_counts(self) -> InputError:
        return InputError(
            "this recording kept only its counts, for "
            f"{', '.join(f.name for f in self._options.formats)} ({self._options.method}): "
            "give record() the formats and method that you need, or path= to keep a trace"
        )


# Functions, so that they are no part of the public class.
def recorded_options(recording: Recording) -> Options:
    return recording._options


def analyse_recording(recording: Recording, options: Options, scope: Scope) -> Analysis:
    with recording._lock:
        return recording._analyse(options, scope)


def replay_of(recording: Recording) -> Replay:
    """What has counted every step of a reference run so far."""
    recording._catch_up()
    assert isinstance(recording._counter, Replay)
    return recording._counter
