"""`Recording`, for a model that is whole on every rank. `sharded.py` extends it to FSDP2."""

import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self, cast

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.live.hooks import Gatherer, StepHooks
from ulpfreeze.optim.wrapper import steps_taken
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.sources import analyse, analyse_trace, counter_for
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.stream.chunks import Chunk, Trajectory
from ulpfreeze.stream.frames import Batcher, Frame
from ulpfreeze.stream.running_stats import RunningStats
from ulpfreeze.stream.tensor_names import Scope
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
from ulpfreeze.support.background import Background

_MAX_STEPS_BEHIND = 8  # that wait to be written and counted in the background
_MAX_TEMPORARY_TRACE_BYTES = 1 << 30
_MIN_TEMPORARY_TRACE_STEPS = 256  # a temporary trace that cannot hold this many is not started


class Recording:
    """A training run that is being recorded, or has been.

    Create one with `record`, and pass it to `predict` or `audit` during the run or afterwards. Any
    thread may read it. As a context manager, it is closed when the block ends.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        inspect_model: Callable[[], tuple[list[Tensor], Header]],
        read_stats: Callable[[], tuple[RunningStats, ...]],
        options: Options,
        path: str | os.PathLike[str] | None,
        step_number: Callable[[], int] | None,
        writes_trace: bool,
    ) -> None:
        self._optimizers, self._lock = optimizers, threading.RLock()
        self._inspect_model: Callable[[], tuple[list[Tensor], Header]] | None = inspect_model
        self._parameters, self._header = inspect_model()
        self._read_stats = read_stats
        self._options, self._step_number, self._writes_trace = options, step_number, writes_trace
        self._path = None if path is None else Path(path).absolute()
        self._notes: list[str] = []
        self._trace: Trace | None = None  # the one being written: at `path`, or temporary
        self._resumed_trace: Trace | None = None  # the one at `path`, with any earlier steps
        self._gatherer: Gatherer | None = None
        self._background: Background | None = None
        self._step: int | None = None  # the last one recorded; None until the first one starts
        self._initial_group_count = self._group_count()
        self._failure: InputError | None = None  # why counting stopped, such as a NaN weight
        self._trace_is_incomplete = self._stopped = self._lost_a_frame = False
        self._start()
        self._hooks = StepHooks(
            optimizers,
            before_step=partial(self._run_hook, self._before_step),
            before_each_optimizer=partial(self._run_hook, self._before_each_optimizer),
            after_step=partial(self._run_hook, self._after_step),
            on_save=partial(self._run_hook, self._on_save),
        )

    def _start(self) -> None:
        if self._path and self._writes_trace:
            self._trace = self._resumed_trace = open_trace(self._path, self._header)
        elif self._path:  # replicas have the same weights, so each counts without communicating
            self._resumed_trace, self._path = peek_trace(self._path, self._header), None
        if self._resumed_trace:
            self._header = self._resumed_trace.header  # a resumed run records the same sample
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
        """Remove the optimizer hooks and finish the trace. The results can still be read."""
        with self._lock:
            self._hooks.remove()
            self._collect(wait=True)
            if self._resumed_trace:
                self._resumed_trace.file.close()
            self._gatherer, self._parameters, self._inspect_model = None, [], None
            self._background = None
            self._read_stats = partial(tuple, self._read_stats())  # lets go of the model

    def latest(self) -> dict[str, float] | None:
        """Return the last step's metrics for the whole model, to pass to a logger.

        Returns:
            A dict with "step", "idle_share" (the share of the weights whose update was exactly
            zero) and keys such as "bf16/frozen_share". None before the first step, or if counting
            has stopped because the run diverged.
        """
        with self._lock:
            self._catch_up()
            if self._failure or not self._counter.tally:
                return None
            return self._counter.latest()

    def __del__(self) -> None:
        self._close_traces()

    def _close_traces(self) -> None:
        for name in ("_trace", "_resumed_trace"):
            trace = getattr(self, name, None)  # missing if `__init__` raised early
            if trace is not None:
                trace.file.close()

    def _temporary_trace(self, header: Header) -> Trace | None:
        """Open a temporary trace, so that a run of modest length can be replayed in any format."""
        if header.sample.group.width * 4 * _MIN_TEMPORARY_TRACE_STEPS > _MAX_TEMPORARY_TRACE_BYTES:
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

    def _has_more_groups(self) -> bool:
        return self._group_count() > self._initial_group_count

    def _run_hook(self, hook: Callable[[], None]) -> None:
        """Run a hook. If it fails, stop the recording with a warning, and let training go on."""
        with self._lock:
            try:
                if not self._stopped:
                    hook()
            except Exception as error:
                if self._step is None and isinstance(error, InputError):
                    raise  # such as a wrong path, which is refused before the first step
                self._stop(error, self._step)

    def _stop(self, error: Exception, last_step: int | None) -> None:
        if isinstance(error, Warning):
            raise error  # the user has turned warnings into errors
        self._stopped = True
        when = f"after step {last_step}" if last_step else "before its first step"
        self._warn(f"The recording stops {when} ({error}); training goes on.")

    def _restart_if_model_changed(self) -> None:
        """Start again if the model was cast, or its lazy layers were built, since `record`."""
        assert self._inspect_model is not None
        parameters, header = self._inspect_model()
        if not same_tensors(self._header, header):
            self._close_traces()
            if self._path and self._resumed_trace:
                self._back_up(self._resumed_trace)
                self._path.unlink()
            self._parameters, self._header = parameters, header
            self._trace = self._resumed_trace = None
            self._start()

    def _back_up(self, trace: Trace) -> None:
        """Copy the steps that an earlier run wrote to the same path into a new file."""
        if self._writes_trace and (copy := trace.set_aside()):
            warnings.warn(
                f"ulpfreeze: {trace.name} held the steps of an earlier run. They were copied to "
                f"{copy.name}, so that this run does not overwrite them.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _before_each_optimizer(self) -> None:
        # Read the gradients early: optimi's step overwrites them, and with several optimizers some
        # are cleared before the last one steps.
        storage, several = self._header.storage, len(self._optimizers) > 1
        if self._gatherer and storage and (several or storage.rounding != "nearest"):
            self._gatherer.note_gradients()

    def _was_cast(self) -> bool:
        is_reference = self._header.storage is None
        return is_reference and any(p.itemsize < 4 and p.requires_grad for p in self._parameters)

    def _before_step(self) -> None:
        if self._gatherer is None:  # only now have the weights reached their device
            self._restart_if_model_changed()
            self._gatherer = self._make_gatherer()
            if _host_is_free(self._parameters):
                self._background = Background(_MAX_STEPS_BEHIND)
        elif self._was_cast():
            raise InputError(
                "the model was cast to low precision, so its updates may now be rounded away; "
                "measure that with `ulpfreeze run` or a new recording"
            )
        weights = self._gatherer.before()
        if self._step is None:
            self._step = self._resume(weights.numpy(force=True))

    def _after_step(self) -> None:
        if self._gatherer is not None:
            step = self._step_number() if self._step_number else 0
            self._gatherer.after(self._optimizers[0], step)
            self._collect(wait=False)

    def _on_save(self) -> None:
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
        if not in_trace:  # a new run starts from the same weights, and may then differ
            self._back_up(trace)
            trace.clear(truncate=self._writes_trace)
        return (counted or 0) if self._step_number else in_trace

    def _resume(self, weights: np.ndarray) -> int:
        """Return the number of steps already taken, and count those that the trace holds."""
        step = self._find_step(self._resumed_trace, weights)
        if self._resumed_trace:
            for frame in self._resumed_trace.frames(below=step + 1):
                if not self._writes_trace:
                    self._write(frame)  # into this replica's temporary trace
                self._count(self._batcher.add(frame))
        return step

    def _catch_up(self, for_result: bool = False) -> None:
        """Count every step taken so far. `for_result` matters only to a sharded recording."""
        self._collect(wait=True)
        self._count(self._batcher.flush())

    def _collect(self, wait: bool) -> None:
        """Write and count the frames that have reached the host, or with `wait` all of them.

        Only after a call with `wait` may the trace and the counts be read.
        """
        if self._gatherer is None:
            return
        if wait and self._background:
            self._background.wait()
        for arrived in self._gatherer.arrived(wait):
            self._step = max(arrived.step, (self._step or 0) + 1)
            frame = replace(arrived, step=self._step, more_groups=self._has_more_groups())
            if self._background and not wait:
                self._background.submit(partial(self._keep_in_background, frame))
            elif not self._lost_a_frame:
                self._keep(frame)

    def _keep(self, frame: Frame) -> None:
        self._write(frame)
        self._count(self._batcher.add(frame))

    def _keep_in_background(self, frame: Frame) -> None:
        try:
            if not self._lost_a_frame:  # later ones would leave a gap
                self._keep(frame)
        except Exception as error:
            self._lost_a_frame = not isinstance(error, Warning)
            self._stop(error, frame.step - 1)

    def _write(self, frame: Frame) -> None:
        if self._trace is not None and not self._append(self._trace, frame):
            self._trace.file.close()
            self._trace = None

    def _append(self, trace: Trace, frame: Frame) -> bool:
        """Append a frame, and return False if the trace cannot take any more."""
        try:
            if trace.contradicts(frame):
                self._back_up(trace)
            trace.append(frame)
        except OSError as error:
            if self._path:
                self._trace_is_incomplete = True
                self._warn(
                    f"Cannot write to {self._path}: {error.strerror}. The trace stops before step "
                    f"{frame.step}; training goes on."
                )
            return False
        return bool(self._path) or trace.end <= _MAX_TEMPORARY_TRACE_BYTES

    def _count(self, chunk: Chunk | None) -> None:
        if chunk is not None and self._failure is None:
            try:
                self._add_chunk(chunk)
            except InputError as error:  # it is for the user to stop a diverged run
                self._fail(error)

    def _fail(self, error: InputError) -> None:
        self._failure = error
        self._warn(f"{error}. No further steps are measured; training goes on.")

    def _warn(self, message: str) -> None:
        self._notes.append(message)
        warnings.warn(f"ulpfreeze: {message}", RuntimeWarning, stacklevel=2)

    def _analyse(self, options: Options, scope: Scope) -> Analysis:
        self._catch_up(for_result=True)
        if not self._step or not (self._counter.tally or self._failure):
            raise InputError("the recording holds no steps: call optimizer.step() while it is open")
        if scope == Scope() and self._counter.covers(options):
            if self._failure:
                raise self._failure
            result = self._counter.result(options)
        else:
            result = self._replay_trace(options, scope)
        if self._has_more_groups() and MORE_GROUPS not in result.prediction.notes:
            result.prediction.notes.append(MORE_GROUPS)
        return result

    def _replay_trace(self, options: Options, scope: Scope) -> Analysis:
        if self._path is None and self._trace is not None:
            return analyse(self._trace.trajectory(scope), options)
        if self._path is None or self._trace_is_incomplete:
            raise self._no_trace_error()
        return analyse_trace(self._path, options, scope)

    def _no_trace_error(self) -> InputError:
        formats = ", ".join(fmt.name for fmt in self._options.formats)
        return InputError(
            f"this recording has no complete trace to replay, only its results for {formats} "
            f"({self._options.method}): give record() the formats and method that you need, or "
            "path= to keep a trace"
        )


def _host_is_free(parameters: list[Tensor]) -> bool:
    """True if training leaves the CPU's cores free, so that a thread can write and count there."""
    return not any(p.is_cpu for p in parameters)
