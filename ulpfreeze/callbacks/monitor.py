"""What the callbacks share: one run's recording, its figures and its forecast."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ulpfreeze.api.predict import predict
from ulpfreeze.api.preflight import preflight
from ulpfreeze.callbacks.alarm import Alarm
from ulpfreeze.errors import InputError
from ulpfreeze.live.optimizers import as_optimizers, live_groups, peak_lr, recorded_parameters
from ulpfreeze.live.recording import Recording, record
from ulpfreeze.ranks import shards
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.rules import rule_for
from ulpfreeze.rules.base import UpdateScale
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.schedules.schedulers import Cadence, planned_schedule
from ulpfreeze.stream.tensor_names import as_patterns
from ulpfreeze.stream.trace import is_trace
from ulpfreeze.support.arrays import StateDict

_STATE_VERSION = 1
_STEM = "_ulpfreeze"  # Trainer's push_to_hub leaves out what starts with an underscore
_TRUSTED_AFTER = 3  # steps whose rates agree with the plan
# The end of each callback's docstring.
ARGUMENTS = """
    formats, sample, seed, include, exclude, method, rounding, master: as for `record`.
    path: the trace; by default, a new one in the trainer's folder.
    trace: False writes none.
    threshold: the frozen share that counts as a freeze.
    preflight: False makes no forecast.
    `result()` gives the run. Raises InputError for an option out of range.
    """


class RunMonitor:
    """Records a trainer's run, logs its shares, and warns once of harm."""

    _TRAINER: str  # as `Prediction.trainer`

    def __init__(
        self,
        formats: object = ("bf16",),
        path: str | os.PathLike[str] | None = None,
        *,
        trace: bool = True,
        threshold: float = 0.5,
        preflight: bool = True,
        sample: int | None = 1024,
        seed: int = 0,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        method: str = "projected",
        rounding: str = "nearest",
        master: bool = False,
    ) -> None:
        self._options = Options.of(formats, method, rounding, threshold, seed, master=master)
        if path is not None and not trace:
            raise InputError(f"path is {str(path)!r}, but trace=False writes none: drop one")
        self._given, self._trace, self._preflight, self._sample = path, trace, preflight, sample
        self._include, self._exclude = as_patterns(include), as_patterns(exclude)
        self._saved: object = None  # the state in the checkpoint that the run resumes from
        self._running = False
        self._result: Prediction | None = None
        self.path: Path | None = None
        self.recording: Recording | None = None
        self.forecast: Prediction | None = None

    def result(self) -> Prediction:
        """The run so far: an audit if it stores its weights short, or else a what-if.

        Raises InputError before the first step, or if the run has diverged.
        """
        if self.recording is None:
            raise InputError("the callback has seen no run: pass it to a trainer, and train first")
        result = self._result or predict(self.recording, threshold=self._options.threshold)
        result.trainer = self._TRAINER
        return result

    def _start_recording(
        self, model: Module, optimizer: object, step: Callable[[], int], folder: Path, root: Path
    ) -> None:
        """`folder` gets a new trace. A resumed one is continued if it lies within `root`."""
        self._stop()  # a run that raised never ended
        self._result = self.forecast = self.recording = None
        self._root, options = root.absolute(), self._options
        self.path = self._choose_path(folder, resumed=step() > 1) if self._trace else None
        self._model, self._optimizers = model, as_optimizers(optimizer)
        self.recording = record(
            model,
            self._optimizers,
            options.formats,
            self.path,
            sample=self._sample,
            seed=options.seed,
            include=self._include,
            exclude=self._exclude,
            method=options.method,
            rounding=options.rounding,
            step=step,
            master=options.master,
        )
        self._optimizer, self._storage = (
            self._optimizers[0],
            recorded_parameters(model, self._optimizers).storage,
        )

    def _start_alarm(self, scheduler: LRScheduler | None, cadence: Cadence, is_main: bool) -> None:
        self._plan = planned_schedule(scheduler, self._optimizer.param_groups[0], cadence)
        self._taken, self._agreed = cadence.taken, 0
        self._lr: Any = None  # of the last step that the optimizer took
        self._looks_every = int(np.clip(cadence.total / 100, 1, 50))
        self._is_main, self._next_look = is_main, 0
        self._alarm = Alarm(self._options.threshold, self._storage is not None, is_main)
        self._hook = self._optimizer.register_step_post_hook(torch.compiler.disable(self._note_lr))
        self._running = True

    def _choose_path(self, folder: Path, resumed: bool) -> Path:
        if self._given is not None:
            return Path(self._given).absolute()
        saved = self._saved if resumed and isinstance(self._saved, dict) else {}
        path = Path(os.path.normpath(self._root / str(saved.get("trace"))))
        ours = saved.get("version") == _STATE_VERSION and self._root in path.parents
        if not (ours and is_trace(path)):
            names = (f"{_STEM}{f'-{n}' if n > 1 else ''}.ulptrace" for n in itertools.count(1))
            path = next(folder.absolute() / name for name in names if not (folder / name).exists())
        chosen = [path]
        if dist.is_available() and dist.is_initialized():
            dist.broadcast_object_list(chosen)
        return chosen[0]

    def _state(self) -> StateDict:
        """What a checkpoint keeps, so that a resumed run finds its trace."""
        inside = self.path is not None and self._root in self.path.parents
        trace = self.path.relative_to(self._root).as_posix() if self.path and inside else None
        return {"version": _STATE_VERSION, "trace": trace}

    def _note_lr(self, optimizer: Optimizer, *_: object) -> None:
        lr = optimizer.param_groups[0].get("lr") or 0.0
        self._lr = lr.clone() if torch.is_tensor(lr) else lr  # a scheduler changes it in place

    def _watch(self, step: int) -> None:
        """After each of the trainer's steps, on every rank."""
        if self._plan is not None and self._agreed < _TRUSTED_AFTER:
            self._check_plan(step, self._plan)
        if step >= self._next_look and self._warns and not self._alarm.begun:
            self._next_look = step + self._looks_every
            if figures := self._latest(step):
                self._alarm.look(figures, float(self._lr), self._plan, self.result)

    def _to_log(self, step: int) -> dict[str, float]:
        """The figures of a step that the trainer logs, on every rank."""
        figures = self._latest(step).items()
        return {f"ulpfreeze/{k}": v for k, v in figures if k != "step" and math.isfinite(v)}

    def _latest(self, step: int) -> dict[str, float]:
        figures = self.recording.latest() if self.recording else None
        # A step that the gradient scaler skipped has none.
        return figures if figures and figures["step"] >= step else {}

    @property
    def _warns(self) -> bool:
        has_master = self._options.master and not self._storage
        return (self._storage or self._options).rounding == "nearest" and not has_master

    def _check_plan(self, step: int, plan: Schedule) -> None:
        """Other code may set the rates too, so check the plan against the first steps' rates."""
        if self._lr is None:
            return  # the gradient scaler has let no step through
        # After a step that the scaler skips, Trainer's scheduler lags.
        planned = plan.rates(np.arange(self._taken + 1, step + 1))
        if not np.isclose(planned, float(self._lr), rtol=1e-4, atol=0).any():
            self._plan = None
            return
        self._agreed += 1
        if self._agreed == _TRUSTED_AFTER:
            self._make_forecast(step, plan)

    def _make_forecast(self, step: int, plan: Schedule) -> None:
        if not (self._preflight and self._warns and self._is_main and step < plan.steps):
            return
        storage, rules = (
            self._storage,
            [rule_for(group) for group, _ in live_groups(self._optimizers)],
        )
        # One rank cannot read a sharded model.
        whole = not any(map(shards.is_sharded, self._model.parameters()))
        first = self._optimizer.param_groups[0]
        own_peak = float(first.get("initial_lr", first["lr"]))
        if not (whole and own_peak and all(rule.scale is UpdateScale.NORMALIZED for rule in rules)):
            return
        try:
            self.forecast = preflight(
                self._model,
                scaled(plan, peak_lr(self._optimizers) / own_peak),
                [storage.format] if storage else self._options.formats,
                threshold=self._options.threshold,
                include=self._include,
                exclude=self._exclude,
                optimizer=self._optimizers,
                from_step=step,
            )
        except Exception as error:  # a failed forecast must not stop the training
            message = f"ulpfreeze: no forecast ({error}); the recording goes on."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            self.forecast.trainer, self.forecast.setup = self._TRAINER, None
            self._alarm.forecast(self.forecast)

    def _end(self) -> None:
        """On every rank, while they can still reach each other."""
        if not self._running:
            return
        try:
            self._result = self.result()
        except InputError:  # no step was taken, or the run diverged: `result` says so when asked
            pass
        finally:
            self._stop()
        if self._result is not None and self._warns:
            self._alarm.check(self._result, ended=True)

    def _stop(self) -> None:
        if self._running and self.recording is not None:
            self._running = False
            self._hook.remove()
            self.recording.close()
            del self._model, self._optimizer, self._optimizers
