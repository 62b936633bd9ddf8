"""The task of a Hugging Face Trainer, read from a copy so that the trainer itself is not set up."""

import copy
import math
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule, scaled
from ulpfreeze.schedules.schedulers import Cadence, planned_schedule
from ulpfreeze.trials.saved_state import SavedState
from ulpfreeze.trials.task import Batch, Epochs, Task


def is_trainer(value: object) -> bool:
    module = sys.modules.get("transformers.trainer")  # importing it would take seconds
    return module is not None and isinstance(value, module.Trainer)


def saved_trainer(trainer: Any) -> SavedState:
    """Its metrics, counters, collator and accelerator, which a shallow copy of it shares."""

    def skip(value: object) -> bool:
        return isinstance(value, Module) or value is trainer.callback_handler

    return SavedState([vars(trainer)], skip)


def check_learns_from_data(trainer: Any) -> None:
    if _generates(trainer):
        raise InputError(
            f"{type(trainer).__name__} trains on text that it generates as it goes, so two runs "
            "cannot share their batches, and no held-out loss measures what they gain: use "
            "ulpfreeze.preflight(trainer), or ulpfreeze.callbacks.TrainerCallback in the real run"
        )


def _generates(trainer: Any) -> bool:
    """True for TRL's trainers that sample from the model: GRPO, RLOO, online DPO, distillation."""
    from_trl = [kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    if not from_trl:
        return False
    methods = {name for kind in from_trl for name in vars(kind)}
    if "_prepare_inputs" in methods or hasattr(trainer, "reward_funcs"):
        return True
    if hasattr(trainer, "seq_kd"):  # GKD, in which these two options turn it on
        return trainer.lmbda > 0 or trainer.seq_kd
    return "get_batch_samples" in methods


def trainer_task(trainer: Any, schedule: Schedule | None) -> Task:
    """Call it, and run the task, within `saved_trainer`."""
    args, twin = trainer.args, copy.copy(trainer)
    if args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError(
            "this trainer is distributed, and a trial runs in one process: make one with no "
            "launcher, and raise gradient_accumulation_steps to keep the batch"
        )
    if trainer.train_dataset is None or trainer.eval_dataset is None:
        raise InputError("the trainer needs a train_dataset, and an eval_dataset to hold out")
    which = (
        next(iter(trainer.eval_dataset), None) if isinstance(trainer.eval_dataset, dict) else None
    )
    twin._eval_dataloaders = {}  # or the trainer would keep the trial's
    twin.callback_handler = copy.copy(trainer.callback_handler)
    twin.callback_handler.callbacks = []  # a loss that logs must not reach the real run's loggers
    batches = twin.get_train_dataloader()

    def make_optimizer(_: Module) -> Optimizer:
        twin.optimizer = trainer.optimizer
        twin.create_optimizer()
        return twin.optimizer

    def loss(model: Module, batch: Batch) -> Tensor:
        # fp16 would need a gradient scaler, so such a run is tried in float32.
        with trainer.accelerator.autocast() if args.bf16 else nullcontext():
            return twin.compute_loss(model, twin._prepare_inputs(batch))

    return Task(
        trainer.model,
        make_optimizer,
        loss,
        Epochs(batches),
        twin.get_eval_dataloader(which),
        schedule or trainer_schedule(trainer, _length(args, batches)),
        args.gradient_accumulation_steps,
        args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None,
        # Trainer's fix cannot come before a scheduler that was given to it, but a loop's can.
        trainer=None if _has_given_scheduler(trainer) else "trainer",
        loss_state=(vars(twin),),
        notes=_notes(trainer),
    )


def _has_given_scheduler(trainer: Any) -> bool:
    return trainer.lr_scheduler is not None and not getattr(trainer, "_created_lr_scheduler", False)


def _notes(trainer: Any) -> tuple[str, ...]:
    module = getattr(trainer.training_step, "__module__", None) or ""
    if module.startswith(("transformers.", "trl.")):
        return ()
    return (
        f"{type(trainer).__name__} has its own training_step, but a trial calls only compute_loss. "
        "The forecast leaves out whatever else that step does.",
    )


def _length(args: Any, batches: Any) -> int:
    if args.max_steps > 0:
        return args.max_steps
    per_epoch = max(math.ceil(len(batches) / args.gradient_accumulation_steps), 1)
    return math.ceil(args.num_train_epochs * per_epoch)


def trainer_schedule(trainer: Any, steps: int | None = None) -> Schedule:
    """That of the group with the highest rate."""
    if steps is None:
        sized = trainer.args.max_steps > 0
        if not sized and trainer.train_dataset is None:
            raise InputError("the trainer has no max_steps and no train_dataset: pass steps=")
        with saved_trainer(trainer):  # its accelerator keeps every loader that it prepares
            batches = None if sized else copy.copy(trainer).get_train_dataloader()
            steps = _length(trainer.args, batches)
    groups = (
        trainer.optimizer.param_groups
        if trainer.optimizer
        else [{"lr": trainer.args.learning_rate}]
    )
    peaks = [float(group.get("initial_lr", group["lr"])) for group in groups]
    scheduler, factor = trainer.lr_scheduler, max(peaks) / (peaks[0] or math.nan)
    if not _has_given_scheduler(trainer):
        twin, stand_in = copy.copy(trainer), torch.optim.SGD([torch.zeros(1)], max(peaks))
        twin.lr_scheduler, factor = None, 1.0
        scheduler = twin.create_scheduler(steps, stand_in)
    scheduler = getattr(scheduler, "scheduler", scheduler)  # within Accelerate's
    plan = planned_schedule(scheduler, groups[0], Cadence(0, steps))
    if plan is None or math.isnan(factor):
        raise InputError(
            f"the rates of {type(scheduler).__name__} cannot be known ahead: "
            "pass schedule=ulpfreeze.Schedule(...) beside the trainer"
        )
    return scaled(plan, factor)
