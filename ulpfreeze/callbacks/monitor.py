"""What the callbacks have in common: recording a run, its metrics, and its forecast."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ulpfreeze.advice.verdict import finish
from ulpfreeze.api.preflight import preflight
from ulpfreeze.callbacks.alarm import Alarm
from ulpfreeze.errors import InputError
from ulpfreeze.live.optimizers import as_optimizers, live_groups, peak_lr, recorded_parameters
from ulpfreeze.live.recording import Recording, analyse_recording, record, recorded_formats
from ulpfreeze.ranks import shards
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.rules import rule_for
from ulpfreeze.rules.base import UpdateScale
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.schedules.schedulers import Cadence, planned_schedule
from ulpfreeze.stream.tensor_names import Scope, as_patterns
from ulpfreeze.stream.trace import is_trace
from ulpfreeze.support.arrays import StateDict

_STATE_VERSION = 1
_TRACE_STEM = "_ulpfreeze"  # Trainer's push_to_hub skips files whose name starts with an underscore
_STEPS_TO_CONFIRM = 3  # steps that must use the planned learning rate before a forecast
# The end of each callback's docstring.
SHARED_DOCSTRING = """
    It logs the frozen share (the share of the weights whose update is rounded away) beside the
    loss, and warns if low-precision weights harm the run. `result()` returns the whole result.

    Args:
        formats: the storage formats to evaluate, if the run keeps fp32 weights.
        path: the trace file. By default it is a new file in the trainer's output folder.
        trace: False writes no trace file.
        threshold: the frozen share that counts as a freeze.
        preflight: False turns off the forecast that is made after the first steps.
        sample: the number of weights recorded in each tensor (more in the largest); None for all.
        seed: fixes that sample, and stochastic rounding.
        include: glob patterns of the tensors to record. By default all are.
        exclude: glob patterns of the tensors to leave out.
        method: "projected" or "carried", as for `predict`.
        rounding: "nearest", "stochastic" or "kahan", as for `predict`.
        master: True evaluates the formats as a copy of fp32 master weights, as for `predict`.

    Attributes:
        forecast: the `preflight` result for the rest of the run, or None.
        path: the trace file, once training has begun.
        recording: the `Recording`, once training has begun.

    Raises:
        InputError: if an option is out of range, or `path` is given with `trace=False`.
    """


class RunMonitor:
    """Records a trainer's run, provides the metrics to log, and warns once if it is harmed."""

    _TRAINER: str  # the value for `Prediction.trainer`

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
            raise InputError(f"path is {str(path)!r}, but trace=False writes no trace: remove one")
        self._given = path  # the user's choice; `self.path` is the file in use
        self._trace, self._preflight, self._sample = trace, preflight, sample
        self._include, self._exclude = as_patterns(include), as_patterns(exclude)
        self._saved: object = None  # the state in the checkpoint that the run resumes from
        self._running = False
        self._result: Prediction | None = None
        self.path: Path | None = None
        self.recording: Recording | None = None
        self.forecast: Prediction | None = None

    def result(self) -> Prediction:
        """Return the result for the run so far, during training or afterwards.

        Returns:
            An audit if the run stores its weights in low precision. Otherwise, a prediction of
            what storing them in each of `formats` would do.

        Raises:
            InputError: before the first step, or if the run has diverged.
        """
        if self.recording is None:
            raise InputError("the callback has seen no run: pass it to a trainer, and train first")
        if self._result is not None:
            return self._result
        analysis = analyse_recording(self.recording, self._options, Scope())
        return finish(analysis, self._options, framework=self._TRAINER)

    def _start_recording(
        self, model: Module, optimizer: object, step: Callable[[], int], folder: Path, root: Path
    ) -> None:
        """Write a new trace in `folder`, or continue a resumed run's if it lies within `root`."""
        self._stop()  # in case an earlier run ended with an exception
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
        self._optimizer = self._optimizers[0]
        self._storage = recorded_parameters(model, self._optimizers).storage

    def _start_alarm(self, scheduler: LRScheduler | None, cadence: Cadence, is_main: bool) -> None:
        self._schedule = planned_schedule(scheduler, self._optimizer.param_groups[0], cadence)
        self._steps_before, self._steps_confirmed = cadence.taken, 0
        self._last_lr: Any = None  # None until the optimizer has taken a step
        self._check_every = int(np.clip(cadence.total / 100, 1, 50))
        self._is_main, self._next_check = is_main, 0
        self._alarm = Alarm(self._options.threshold, self._storage is not None, is_main)
        self._hook = self._optimizer.register_step_post_hook(
            torch.compiler.disable(self._remember_lr)
        )
        self._running = True

    def _choose_path(self, folder: Path, resumed: bool) -> Path:
        if self._given is not None:
            return Path(self._given).absolute()
        saved = self._saved if resumed and isinstance(self._saved, dict) else {}
        path = Path(os.path.normpath(self._root / str(saved.get("trace"))))
        is_resumable = saved.get("version") == _STATE_VERSION and self._root in path.parents
        if not (is_resumable and is_trace(path)):
            path = _unused_trace_path(folder.absolute())
        chosen = [path]
        if dist.is_available() and dist.is_initialized():
            dist.broadcast_object_list(chosen)
        return chosen[0]

    def _checkpoint_state(self) -> StateDict:
        """Return the state to save in a checkpoint, so that a resumed run finds its trace."""
        trace = None
        if self.path is not None and self._root in self.path.parents:
            trace = self.path.relative_to(self._root).as_posix()
        return {"version": _STATE_VERSION, "trace": trace}

    def _remember_lr(self, optimizer: Optimizer, *_: object) -> None:
        lr = optimizer.param_groups[0].get("lr") or 0.0
        # A scheduler changes a tensor's value in place.
        self._last_lr = lr.clone() if torch.is_tensor(lr) else lr

    def _after_step(self, step: int) -> None:
        """Check for a freeze from time to time. Call it on every rank, after each trainer step."""
        if self._schedule is not None and self._steps_confirmed < _STEPS_TO_CONFIRM:
            self._confirm_schedule(step, self._schedule)
        if step >= self._next_check and self._can_freeze and not self._alarm.freeze_found:
            self._next_check = step + self._check_every
            if metrics := self._latest_metrics(step):
                self._alarm.observe(
                    int(metrics["step"]),
                    self._frozen_shares(metrics),
                    metrics["idle_share"],
                    float(self._last_lr),
                    self._schedule,
                    self.result,
                )

    def _frozen_shares(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the frozen share by format. An audit has one only under rounding to nearest."""
        assert self.recording is not None
        keys = {name: f"{name}/frozen_share" for name in recorded_formats(self.recording)}
        return {name: metrics[key] for name, key in keys.items() if key in metrics}

    def _metrics_to_log(self, step: int) -> dict[str, float]:
        """Return the metrics for a step that the trainer logs. Call it on every rank."""
        metrics = self._latest_metrics(step).items()
        return {f"ulpfreeze/{k}": v for k, v in metrics if k != "step" and math.isfinite(v)}

    def _latest_metrics(self, step: int) -> dict[str, float]:
        metrics = self.recording.latest() if self.recording else None
        # A step that the gradient scaler skipped has no metrics.
        return metrics if metrics and metrics["step"] >= step else {}

    @property
    def _can_freeze(self) -> bool:
        """True if the weights, real or simulated, are rounded to nearest with no master copy."""
        if self._storage is not None:
            return self._storage.rounding == "nearest"
        return self._options.rounding == "nearest" and not self._options.master

    def _confirm_schedule(self, step: int, schedule: Schedule) -> None:
        """Check the schedule against the first steps, since other code may set the lr too."""
        if self._last_lr is None:
            return  # the gradient scaler has skipped every step so far
        # Trainer's scheduler falls behind when the scaler skips a step, so earlier steps match too.
        planned = schedule.rates(np.arange(self._steps_before + 1, step + 1))
        if not np.isclose(planned, float(self._last_lr), rtol=1e-4, atol=0).any():
            self._schedule = None
            return
        self._steps_confirmed += 1
        if self._steps_confirmed == _STEPS_TO_CONFIRM:
            self._make_forecast(step, schedule)

    def _make_forecast(self, step: int, schedule: Schedule) -> None:
        if not (self._preflight and self._can_freeze and self._is_main and step < schedule.steps):
            return
        rules = [rule_for(group) for group, _ in live_groups(self._optimizers)]
        normalizes_updates = all(rule.scale is UpdateScale.NORMALIZED for rule in rules)
        # One rank cannot read a sharded model.
        is_sharded = any(map(shards.is_sharded, self._model.parameters()))
        first = self._optimizer.param_groups[0]
        first_group_peak = float(first.get("initial_lr", first["lr"]))
        if is_sharded or not first_group_peak or not normalizes_updates:
            return
        try:
            forecast = preflight(
                self._model,
                scaled(schedule, peak_lr(self._optimizers) / first_group_peak),
                [self._storage.format] if self._storage else self._options.formats,
                threshold=self._options.threshold,
                include=self._include,
                exclude=self._exclude,
                optimizer=self._optimizers,
                from_step=step,
            )
        except Exception as error:  # a failed forecast must not stop the training
            message = (
                f"ulpfreeze: could not forecast whether the weights will stop changing ({error}). "
                "Training and its recording go on."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            # No setup: the alarm itself says whether the run is at risk, from the recording.
            self.forecast = replace(forecast, trainer=self._TRAINER, setup=None)
            self._alarm.report_forecast(self.forecast)

    def _finish(self) -> None:
        """Compute the final result. Call it on every rank, while the process group still exists."""
        if not self._running:
            return
        try:
            self._result = self.result()
        except InputError:  # no step was taken, or the run diverged: `result` says so when asked
            pass
        finally:
            self._stop()
        if self._result is not None and self._can_freeze:
            self._alarm.check(self._result, ended=True)

    def _stop(self) -> None:
        if self._running and self.recording is not None:
            self._running = False
            self._hook.remove()
            self.recording.close()
            del self._model, self._optimizer, self._optimizers


def _unused_trace_path(folder: Path) -> Path:
    path, number = folder / f"{_TRACE_STEM}.ulptrace", 1
    while path.exists():
        number += 1
        path = folder / f"{_TRACE_STEM}-{number}.ulptrace"
    return path
