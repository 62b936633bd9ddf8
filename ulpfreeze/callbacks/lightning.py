"""The callbacks for Lightning."""

from __future__ import annotations

import importlib
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ulpfreeze.callbacks.monitor import SHARED_DOCSTRING, RunMonitor
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedulers import Cadence
from ulpfreeze.support.arrays import StateDict

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from lightning.pytorch import LightningModule as Module
    from lightning.pytorch import Trainer
    from torch.optim.lr_scheduler import LRScheduler


def _callback_bases() -> list[type]:
    """Return `Callback` under both of Lightning's package names: each accepts only its own."""
    bases = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            bases.append(importlib.import_module(package).Callback)
    if not bases:
        raise ImportError(
            'LightningCallback needs lightning: install ulpfreeze with its "lightning" extra'
        )
    return bases


class LightningCallback(RunMonitor, *_callback_bases()):  # type: ignore[misc]
    __doc__ = f"""Records a run of Lightning's Trainer: `Trainer(callbacks=[LightningCallback()])`.
{SHARED_DOCSTRING}"""
    _TRAINER = "lightning"

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        if not trainer.optimizers:
            return
        self._last_step = _steps_taken(trainer)
        scheduler, cadence = _cadence(trainer, module)
        # A resumed run logs to a new version's folder, and its trace stays in the first one's.
        root = getattr(trainer.logger, "save_dir", None) or trainer.default_root_dir
        folder = trainer.log_dir or root
        if "://" in str(folder):  # a trace is appended to, which cloud storage does not allow
            folder = root = "."
        folder, root = Path(folder), Path(root)
        self._start_recording(
            module, trainer.optimizers, lambda: _steps_taken(trainer) + 1, folder, root
        )
        self._start_alarm(scheduler, cadence, is_main=trainer.is_global_zero)

    def on_train_batch_end(
        self, trainer: Trainer, module: Module, *_: object, **__: object
    ) -> None:
        # The step count stays the same while gradients are accumulating.
        if not self._running or _steps_taken(trainer) == self._last_step:
            return
        step, self._last_step = self._last_step + 1, _steps_taken(trainer)
        self._after_step(step)
        if not trainer._logger_connector.should_update_logs:
            return
        # Log as Lightning's own monitors do. `module.log` would repeat a value at a skipped step.
        if metrics := self._metrics_to_log(step):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_train_end(self, trainer: Trainer, module: Module) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, module: Module, exception: BaseException) -> None:
        if trainer.world_size == 1:  # with more ranks, the others may never reach this hook
            self._stop()

    def state_dict(self) -> StateDict:
        """Return the state that Lightning saves in a checkpoint.

        Returns:
            The trace's location, so that a resumed run continues the same trace.
        """
        return self._checkpoint_state()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Take the state from the checkpoint that the run resumes from.

        Args:
            state_dict: what `state_dict()` returned.
        """
        self._saved = state_dict


class FilterCallback(*_callback_bases()):  # type: ignore[misc]
    """The callback by which `use_gaf` follows Lightning's backward passes.

    `start` gets the optimizer and the model. `after_backward` gets True if a step comes next.
    """

    def __init__(
        self,
        start: Callable[[object, torch.nn.Module], None],
        after_backward: Callable[[bool], None],
    ) -> None:
        self._start, self._after_backward = start, after_backward

    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        if len(trainer.optimizers) != 1 or not module.automatic_optimization:
            raise InputError(
                "use_gaf needs automatic optimization and one optimizer: with manual optimization, "
                "wrap the optimizer in ulpfreeze.optim.GAF yourself"
            )
        self._start(trainer.optimizers[0], trainer.strategy.model or module)

    def on_after_backward(self, trainer: Trainer, module: Module) -> None:
        self._after_backward(not trainer.fit_loop._should_accumulate())


def _steps_taken(trainer: Trainer) -> int:
    """Return the number of training steps. `global_step` counts every optimizer's separately."""
    return trainer.global_step // len(trainer.optimizers)


def _cadence(trainer: Trainer, module: Module) -> tuple[LRScheduler | None, Cadence]:
    """Return the first optimizer's scheduler, and when it steps within the run."""
    taken, optimizer = _steps_taken(trainer), trainer.optimizers[0]
    configs = [c for c in trainer.lr_scheduler_configs if c.scheduler.optimizer is optimizer]
    steps_per_epoch = trainer.num_training_batches
    if steps_per_epoch < math.inf:
        steps_per_epoch = math.ceil(steps_per_epoch / trainer.accumulate_grad_batches)
    limits = [math.inf if trainer.max_steps < 0 else trainer.max_steps // len(trainer.optimizers)]
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        limits.append(trainer.max_epochs * steps_per_epoch)
    if not module.automatic_optimization or len(configs) > 1:  # the schedule cannot be known
        return None, Cadence(taken, min(limits), every=math.inf)
    if not configs:
        return None, Cadence(taken, min(limits))
    every = configs[0].frequency * (1 if configs[0].interval == "step" else steps_per_epoch)
    return configs[0].scheduler, Cadence(taken, min(limits), every)
