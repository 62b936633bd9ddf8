"""Inside a watched process: following every optimizer's steps, and reporting them."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ulpfreeze.stream.windows import WINDOW_STEPS, next_window
from ulpfreeze.support.arrays import dtype_name
from ulpfreeze.support.frames import calls_in_progress, in_dcp_state_dict
from ulpfreeze.support.step_hooks import HOOK_DISPATCHER
from ulpfreeze.support.uncompiled import uncompiled
from ulpfreeze.watch import fixing, survey, trial
from ulpfreeze.watch.exchange import OTHER_RANK, Settings, Status
from ulpfreeze.watch.sampling import WindowSampler
from ulpfreeze.watch.stopping import stop

_MAX_LRS = 4096
_STATUS_SECONDS = 30
_MAX_RESTARTS = 8  # of a window, by tensors that keep changing


def on_import(module: str, path: str) -> None:
    """`boot` calls this after torch has been imported, and after transformers' Trainer."""
    folder = Path(path)
    settings = Settings.read(folder)
    if module != "torch":
        if settings.trial:
            trial.replace_training(sys.modules[module].Trainer, folder, settings.parent)
    elif settings.trial:
        register_optimizer_step_pre_hook(
            lambda *_: trial.refuse_other_training(folder, settings.parent)
        )
    else:
        watcher = Watcher(folder, settings)
        register_optimizer_step_pre_hook(uncompiled(watcher.before_step))
        register_optimizer_step_post_hook(uncompiled(watcher.after_step))
        os.register_at_fork(after_in_child=watcher.reset)
        if settings.fix:
            fixing.fix_new_optimizers(watcher.tell)


class Watcher:
    """A training step begins when tensors that were already stepped in the last one come again.

    So it may span several optimizers, or several calls of one, as under DeepSpeed. A step's change
    is taken from its start to the next one's, which includes any rounding outside the optimizer.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self.reset()

    def reset(self) -> None:
        self._status, self._process = Status(), ""
        self._stepped: set[int] = set()  # by the id of each call's first tensor
        self._measures = self._finished = False
        self._keys: dict[int, str] = {}  # by a parameter's id
        self._parameters: dict[str, weakref.ref[Tensor]] = {}
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, str]()
        self._has_changed = False  # True if a tensor was added or cast since the window began
        self._restarts = 0
        self._window: WindowSampler | None = None
        self._next_window = 1
        self._survey: survey.Survey | None = None
        self._writers: list[threading.Thread] = []
        self._lr_every, self._written_at = 1, time.monotonic()

    def tell(self, note: str) -> None:
        if note not in self._status.notes:
            self._status.notes.append(note)

    def before_step(self, optimizer: Optimizer, *_: object) -> None:
        # A wrapper's inner optimizer may be stepping temporary copies.
        if calls_in_progress(HOOK_DISPATCHER) > 1 or in_dcp_state_dict():
            return
        parameters = self._guarded(partial(_trained, optimizer))
        if not parameters:
            return
        if not self._process:
            self._guarded(self._begin)
        if self._measures:
            self._guarded(partial(self._register, optimizer, parameters))
        if not self._stepped or id(parameters[0]) in self._stepped:
            is_last = self._status.steps == self._settings.stop_after
            if self._measures:
                self._guarded(partial(self._begin_step, optimizer, is_last))
            if is_last:
                self._finish()
                stop(self._folder, self._settings.parent)
            self._status.steps += 1
            self._stepped.clear()
        self._stepped.add(id(parameters[0]))
        self.after_step(optimizer)  # the optimizer may clear its gradients

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        """Under a closure, as in Lightning, the gradients exist only now."""
        if self._window is not None:
            self._guarded(partial(self._note_gradients, optimizer, self._window))

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            with torch.no_grad():
                return call()
        except Exception:  # a fault of ours must not end the training
            self._measures, self._window = False, None
            if self._status.failure is None:
                self._status.failure = traceback.format_exc()
                with suppress(Exception):
                    self._status.write(self._folder, self._process or "0")
            return None

    def _begin(self) -> None:
        self._process = f"{time.time_ns()}-{os.getpid()}"
        if dist.is_available() and dist.is_initialized() and dist.get_rank():
            (self._folder / OTHER_RANK).touch()
            return
        self._measures = True
        atexit.register(self._finish)
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)  # a fork skips atexit

    def _register(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        status = self._status
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = key = str(len(status.optimizers))
            status.optimizers[key] = survey.describe(optimizer)
        for p in parameters:
            key, dtype = self._keys.get(id(p), ""), dtype_name(p)
            if not key or self._parameters[key]() is not p:
                key = self._keys[id(p)] = str(len(status.tensors))
                self._parameters[key] = weakref.ref(p)
                entry = {"name": None, "size": p.numel(), "optimizer": self._optimizers[optimizer]}
                status.tensors[key], self._has_changed = entry | {"dtype": dtype}, True
            elif (before := status.tensors[key]["dtype"]) != dtype:
                if (cast := [status.steps + 1, before, dtype]) not in status.casts[-4:]:
                    status.casts.append(cast)
                status.tensors[key]["dtype"], self._has_changed = dtype, True

    def _note_gradients(self, optimizer: Optimizer, window: WindowSampler) -> None:
        if len(window.has_gradient) < len(window.keys):
            with_gradient = (p for p in _trained(optimizer) if p.grad is not None)
            window.has_gradient.update(self._keys.get(id(p), "") for p in with_gradient)

    def _living(self) -> dict[str, Tensor]:
        return {key: p for key, ref in self._parameters.items() if (p := ref()) is not None}

    def _begin_step(self, optimizer: Optimizer, is_last: bool) -> None:
        status, step = self._status, self._status.steps + 1
        restarts = self._has_changed and self._restarts < _MAX_RESTARTS
        is_due = step <= 2 or time.monotonic() - self._written_at > _STATUS_SECONDS
        if window := self._window:
            is_intact = window.take(self._living())
            if is_last or restarts or not is_intact or window.steps == WINDOW_STEPS:
                self._update_status(optimizer)
                self._close_window(in_background=True)
                is_due = True
        elif is_last:
            self._update_status(optimizer)
        if is_last:
            return

        if restarts or (step >= self._next_window and self._window is None):
            self._restarts += restarts
            self._open_window(optimizer, step)
        self._log_lr(optimizer, step)
        if step == 2:  # the state exists now
            self._update_status(optimizer)
        if is_due:
            status.write(self._folder, self._process)
            self._written_at = time.monotonic()

    def _open_window(self, optimizer: Optimizer, step: int) -> None:
        parameters = self._living()
        if self._has_changed:
            self._survey = found = survey.Survey(parameters, optimizer, step)
            for key, name in found.names.items():
                self._status.tensors[key]["name"] = name
            self._status.model_dtype, self._status.trainer = found.model_dtype, found.trainer
            self._status.averages = found.averages
        self._has_changed, self._next_window = False, next_window(step)
        window = WindowSampler(step, parameters)
        self._window = window if window.keys and window.take(parameters) else None

    def _close_window(self, in_background: bool) -> None:
        window, self._window = self._window, None
        if window is None or window.steps < 1:
            return
        self._status.windows += 1
        write = window.finish(lambda sampled: sampled.write(self._folder, self._process))
        if not in_background:
            write()
            return
        # Its fault is recorded, and not printed among the program's output.
        writer = threading.Thread(target=self._guarded, args=(write,), name="ulpfreeze")
        self._writers = [thread for thread in self._writers if thread.is_alive()] + [writer]
        writer.start()

    def _log_lr(self, optimizer: Optimizer, step: int) -> None:
        lr = optimizer.param_groups[0].get("lr")
        is_logged = (step - 1) % self._lr_every == 0
        if self._window is None and (not is_logged or (isinstance(lr, Tensor) and not lr.is_cpu)):
            return  # reading a device's tensor would wait for it
        value = float("nan") if lr is None else float(lr)
        if self._window is not None:
            self._window.lrs.append(value)
        self._status.lrs.append([step, value])
        if len(self._status.lrs) > _MAX_LRS:
            self._status.lrs, self._lr_every = self._status.lrs[::2], 2 * self._lr_every

    def _update_status(self, first: Optimizer) -> None:
        status = self._status
        for optimizer, key in self._optimizers.items():
            status.optimizers[key] = survey.describe(optimizer)
        if self._survey is not None:
            status.running_stats = self._survey.running_stats()
            plan = self._survey.plan(first, status.steps, self._settings.steps)
            status.planned_steps, status.planned_lrs = plan

    def _finish(self) -> None:
        if self._finished or not self._measures:
            return
        self._finished = True
        self._guarded(partial(self._close_window, in_background=False))
        for writer in self._writers:
            writer.join(_STATUS_SECONDS)
        self._guarded(partial(self._status.write, self._folder, self._process))
        self._measures = False


def _trained(optimizer: Optimizer) -> list[Tensor]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [
        p for p in parameters if p.is_floating_point() and (p.requires_grad or p.grad is not None)
    ]
