"""The callbacks for Lightning."""

from __future__ import annotations

import importlib
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ulpfreeze.callbacks.filtering import Filter
from ulpfreeze.callbacks.monitor import ARGUMENTS, RunMonitor
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedulers import Cadence
from ulpfreeze.support.arrays import StateDict

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule as Module
    from lightning.pytorch import Trainer
    from torch.optim.lr_scheduler import LRScheduler


def _bases() -> list[type]:
    """Lightning comes under two names, and each one's Trainer takes only its own callbacks."""
    bases = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            bases.append(importlib.import_module(package).Callback)
    if not bases:
        raise ImportError(
            'LightningCallback needs lightning: install ulpfreeze with its "lightning" extra'
        )
    return bases


class LightningCallback(RunMonitor, *_bases()):  # type: ignore[misc]
    __doc__ = f"""`Trainer(callbacks=[LightningCallback()])` records a run and warns of a freeze.
    {ARGUMENTS}"""
    _TRAINER = "lightning"

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        if not trainer.optimizers:
            return
        self._last = _steps(trainer)
        scheduler, cadence = _cadence(trainer, module)
        # A resumed run logs to a new version's folder, and its trace stays in the first one's.
        root = getattr(trainer.logger, "save_dir", None) or trainer.default_root_dir
        folder = trainer.log_dir or root
        if "://" in str(folder):  # a trace is appended to, which a bucket does not allow
            folder = root = "."
        folder, root = Path(folder), Path(root)
        self._start_recording(module, trainer.optimizers, lambda: _steps(trainer) + 1, folder, root)
        self._start_alarm(scheduler, cadence, is_main=trainer.is_global_zero)

    def on_train_batch_end(
        self, trainer: Trainer, module: Module, *_: object, **__: object
    ) -> None:
        if not self._running or _steps(trainer) == self._last:  # gradients are accumulating
            return
        step, self._last = self._last + 1, _steps(trainer)
        self._watch(step)
        # As Lightning's own monitors log. `module.log` would repeat a value at a skipped step.
        if trainer._logger_connector.should_update_logs and (figures := self._to_log(step)):
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        self._end()

    def on_exception(self, trainer: Trainer, module: Module, exception: BaseException) -> None:
        if trainer.world_size == 1:  # the other ranks may not be here
            self._stop()

    def state_dict(self) -> StateDict:
        return self._state()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._saved = state_dict


class FilterCallback(*_bases()):  # type: ignore[misc]
    """What `use_gaf` adds."""

    def __init__(self, each: Filter) -> None:
        self._filter = each

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        if len(trainer.optimizers) != 1 or not module.automatic_optimization:
            raise InputError(
                "use_gaf needs automatic optimization: in your own, call optim.GAF itself"
            )
        self._filter._start(trainer.optimizers[0], trainer.strategy.model or module)

    def on_after_backward(self, trainer: Trainer, module: Module) -> None:
        self._filter._offer(last=not trainer.fit_loop._should_accumulate())


def _steps(trainer: Trainer) -> int:
    """Lightning counts each optimizer's."""
    return trainer.global_step // len(trainer.optimizers)


def _cadence(trainer: Trainer, module: Module) -> tuple[LRScheduler | None, Cadence]:
    taken, optimizer = _steps(trainer), trainer.optimizers[0]
    configs = [c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer is optimizer]
    per_epoch = trainer.num_training_batches
    if per_epoch < math.inf:
        per_epoch = math.ceil(per_epoch / trainer.accumulate_grad_batches)
    limits = [math.inf if trainer.max_steps < 0 else trainer.max_steps // len(trainer.optimizers)]
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        limits.append(trainer.max_epochs * per_epoch)
    if not module.automatic_optimization or len(configs) > 1:  # the module steps them as it likes
        return None, Cadence(taken, min(limits), every=math.inf)
    if not configs:
        return None, Cadence(taken, min(limits))
    every = configs[0].frequency * (1 if configs[0].interval == "step" else per_epoch)
    return configs[0].scheduler, Cadence(taken, min(limits), every)
