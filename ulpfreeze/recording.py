"""`record`: following a live run."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ulpfreeze.atomic import write_atomically
from ulpfreeze.errors import InputError
from ulpfreeze.prediction.options import Options
from ulpfreeze.prediction.predict import counter_for, replay_trace
from ulpfreeze.prediction.result import Prediction
from ulpfreeze.trajectory import live
from ulpfreeze.trajectory.hooks import StepHooks, stepping_optimizer, steps_taken
from ulpfreeze.trajectory.sample import Batcher, Frame, Sample
from ulpfreeze.trajectory.stream import Chunk, Scope, Trajectory
from ulpfreeze.trajectory.trace import Header, Trace, checksum

_SPOOL_LIMIT = 1 << 30  # bytes of temporary trace, where the user named no path


def record(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    formats: Any = ("bf16",),
    path: str | os.PathLike[str] | None = None,
    *,
    sample: int | None = 1024,
    seed: int = 0,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    method: str = "projected",
    rounding: str = "nearest",
    step: Callable[[], int] | None = None,
) -> Recording:
    """Follow the optimizer's steps until the `with` block ends, or `close()` is called.

    formats, method, rounding: what is counted as the run goes.
    path: a trace to write, or to continue, which `predict` can replay for any format.
    sample: coordinates followed in each tensor, and more in the largest; None follows all.
    step: gives the number of the step being taken, where a trainer keeps its own count.
    """
    options = Options.of(formats, method, rounding, seed=seed)
    if sample is not None and (not isinstance(sample, int) or sample < 1):
        raise InputError(f"sample must be a positive whole number, or None for all, not {sample!r}")
    return Recording(model, optimizer, options, path, sample, Scope.of(include, exclude), step)


class Recording:
    """A run being followed. `record` makes one, and `predict` takes it, during the run or after."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: Options,
        path: str | os.PathLike[str] | None,
        per_tensor: int | None,
        scope: Scope,
        number: Callable[[], int] | None,
    ) -> None:
        self._number = number
        self._optimizer, self._options = stepping_optimizer(optimizer), options
        named, left_out = live.trained_parameters(model, self._optimizer)
        shapes = scope.select({name: tuple(p.shape) for name, p in named.items()}, left_out)
        self._parameters = [named[name] for name in shapes]
        self._header = Header(
            Sample.draw(shapes, per_tensor, options.seed),
            "float64" if any(p.dtype == torch.float64 for p in self._parameters) else "float32",
            left_out,
            live.storage_of(self._optimizer, self._parameters),
        )
        self._path = None if path is None else Path(path).absolute()
        self._notes: list[str] = []
        self._trace = self._open(self._path) if self._path else self._spool()
        self._batcher = Batcher(self._header.sample, shapes)
        self._replay = counter_for(
            Trajectory(shapes, (), None, left_out, self._notes, self._header.stored), options
        )
        self._gatherer: live.Gatherer | None = None
        self._step: int | None = None
        self._groups = len(self._optimizer.param_groups)
        self._failure: InputError | None = None
        self._hooks = StepHooks(self._optimizer, self._before, self._after, self._saving)

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove the hooks and finish the trace."""
        self._hooks.remove()
        self._collect(wait=True)
        if self._path and self._trace:
            self._trace.file.close()
        self._gatherer, self._parameters = None, []

    def latest(self) -> dict[str, float] | None:
        """The last step's model-wide figures, named for a logger; None if there are none."""
        self._collect(wait=True)
        self._count(self._batcher.flush())
        return self._replay.latest() if self._replay.started and not self._failure else None

    def __del__(self) -> None:
        if trace := getattr(self, "_trace", None):
            trace.file.close()

    def _open(self, path: Path) -> Trace:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or not path.stat().st_size:
                write_atomically(path, self._header.to_bytes())  # no kill leaves half a header
            file = open(path, "r+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}; choose another path"
            ) from None
        try:
            _lock(file, path)
            trace = Trace(file, str(path))
            old, new = trace.header, self._header
            same = list(old.sample.shapes.items()) == list(new.sample.shapes.items())
            if not same or (old.dtype, old.stored) != (new.dtype, new.stored):
                raise InputError(
                    f"{path} is the trace of other tensors or another precision: choose a new path"
                )
        except BaseException:
            file.close()
            raise
        self._header = old  # a resumed run follows the same coordinates
        return trace

    def _spool(self) -> Trace | None:
        """A temporary trace, so that a run of modest length can be replayed for other formats."""
        if self._header.sample.group.width * 4 * 256 > _SPOOL_LIMIT:
            return None
        try:
            file: Any = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            return Trace(file, "the recording", self._header)
        except OSError:
            return None

    def _before(self) -> None:
        if self._gatherer is None:  # only now have the weights reached their device
            header = self._header
            self._gatherer = live.Gatherer(
                self._parameters, header.sample, header.dtype, header.stored is not None
            )
        first = self._gatherer.before()
        if self._step is None:
            self._step = self._resume(checksum(first.numpy(force=True)))

    def _after(self) -> None:
        if self._gatherer is not None:
            self._gatherer.after(self._optimizer, self._number() if self._number else 0)
            self._collect(wait=False)

    def _saving(self) -> None:
        self._collect(wait=True)  # so that the trace is never behind a checkpoint

    def _resume(self, weights: int) -> int:
        """The steps already taken, told by finding these weights in the trace."""
        trace = self._trace
        counted = self._number() - 1 if self._number else steps_taken(self._optimizer)
        if trace is None or not trace.entries:
            return counted or 0
        found = {e.step for e in trace.entries if e.after_crc == weights}
        found |= {e.step - 1 for e in trace.entries if e.before_crc == weights}
        last = trace.entries[-1].step
        if found:
            # Idle steps leave several equal states, between which only the optimizer can tell.
            step = min(found, key=lambda step: abs(step - (counted or 0)))
        elif counted is not None and counted > last:
            step = counted
        else:
            raise InputError(
                f"{trace.name} is the trace of another run, since none of its steps has these "
                "weights: choose a new path, or load the run's checkpoint first"
            )
        if self._number:
            step = self._number() - 1
        for frame in trace.frames(below=step + 1):
            self._count(self._batcher.add(frame))
        return step

    def _collect(self, wait: bool) -> None:
        for taken in self._gatherer.arrived(wait) if self._gatherer else ():
            self._step = max(taken.step, (self._step or 0) + 1)
            frame = replace(taken, step=self._step)
            self._write(frame)
            self._count(self._batcher.add(frame))

    def _write(self, frame: Frame) -> None:
        if (trace := self._trace) is None:
            return
        try:
            trace.append(frame)
            if self._path or trace.end <= _SPOOL_LIMIT:
                return
        except OSError as error:
            if self._path:
                self._warn(
                    f"{self._path}: {error.strerror}. The trace stops before step {frame.step}; "
                    "training goes on."
                )
        trace.file.close()
        self._trace = None

    def _count(self, chunk: Chunk | None) -> None:
        if chunk is not None and self._failure is None:
            try:
                self._replay.add(chunk)
            except InputError as error:  # a diverged run is the user's to stop
                self._failure = error
                self._warn(f"{error}. Counting stops; training goes on.")

    def _warn(self, message: str) -> None:
        self._notes.append(message)
        warnings.warn(f"ulpfreeze: {message}", RuntimeWarning, stacklevel=2)

    def _result(self, options: Options, scope: Scope) -> Prediction:
        self._collect(wait=True)
        self._count(self._batcher.flush())
        if not self._step or not (self._replay.started or self._failure):
            raise InputError("the recording holds no steps: call optimizer.step() while it is open")
        if scope == Scope() and self._replay.covers(options):
            if self._failure:
                raise self._failure
            result = self._replay.result(options)
        else:
            with self._reading() as trace:
                result = replay_trace(trace, scope, options)
        if len(self._optimizer.param_groups) > self._groups:
            result.notes.append("Parameter groups added after the recording began are not in it.")
        return result

    @contextmanager
    def _reading(self) -> Iterator[Trace]:
        if self._trace is None:
            raise InputError(
                "this recording kept only its counts, for "
                f"{', '.join(f.name for f in self._options.formats)} ({self._options.method}): "
                "give record() the formats and method that you need, or path= to keep a trace"
            )
        if self._path is None:
            yield self._trace
        else:
            with open(self._path, "rb", buffering=0) as file:
                yield Trace(file, str(self._path))


def _lock(file: BinaryIO, path: Path) -> None:
    """Keep a second process from writing between this one's frames, where locks exist."""
    try:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise InputError(f"another run is writing {path}: choose another path") from None
    except (ImportError, OSError):
        pass
