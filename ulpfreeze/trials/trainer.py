"""Building a trial's task from a Hugging Face Trainer.

Loaders, optimizers and schedulers are created on a shallow copy, so that the trainer keeps none.
"""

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
from ulpfreeze.trials.task import Batch, RepeatedEpochs, Task
from ulpfreeze.trials.user_state import SavedState


def is_trainer(value: object) -> bool:
    module = sys.modules.get("transformers.trainer")  # importing it would take seconds
    return module is not None and isinstance(value, module.Trainer)


def save_trainer(trainer: Any) -> SavedState:
    """Save the metrics, counters, collator and accelerator, which a shallow copy shares."""

    def skip(value: object) -> bool:
        return isinstance(value, Module) or value is trainer.callback_handler

    return SavedState([vars(trainer)], skip)


def check_trains_on_fixed_data(trainer: Any) -> None:
    if _generates_its_data(trainer):
        raise InputError(
            f"{type(trainer).__name__} trains on text that it generates as it goes, so a trial "
            "cannot give two runs the same batches, or compare them by held-out loss: use "
            "ulpfreeze.preflight(trainer), or ulpfreeze.callbacks.TrainerCallback in the real run"
        )


def _generates_its_data(trainer: Any) -> bool:
    """True for TRL's trainers that sample from the model: GRPO, RLOO, online DPO, distillation."""
    trl_classes = [cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
    if not trl_classes:
        return False
    methods = {name for cls in trl_classes for name in vars(cls)}
    if "_prepare_inputs" in methods or hasattr(trainer, "reward_funcs"):
        return True
    if hasattr(trainer, "seq_kd"):  # GKD, which generates only with one of these options
        return trainer.lmbda > 0 or trainer.seq_kd
    return "get_batch_samples" in methods


def trainer_task(trainer: Any, schedule: Schedule | None) -> Task:
    """Return the trainer's task. Call this, and run the task, within `save_trainer`."""
    args, clone = trainer.args, copy.copy(trainer)
    if args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError(
            "this trainer is distributed, but a trial runs in a single process: create it without "
            "a launcher, DeepSpeed or FSDP, and raise gradient_accumulation_steps to keep the same "
            "effective batch size"
        )
    if trainer.train_dataset is None or trainer.eval_dataset is None:
        raise InputError(
            "a trial needs the trainer to have a train_dataset, and an eval_dataset for the "
            "held-out loss"
        )
    eval_name = None
    if isinstance(trainer.eval_dataset, dict):
        eval_name = next(iter(trainer.eval_dataset), None)
    clone._eval_dataloaders = {}  # otherwise the trainer would cache the trial's loaders
    clone.callback_handler = copy.copy(trainer.callback_handler)
    clone.callback_handler.callbacks = []  # a loss that logs must not reach the real run's loggers
    batches = clone.get_train_dataloader()

    def make_optimizer(_: Module) -> Optimizer:
        clone.optimizer = trainer.optimizer
        clone.create_optimizer()
        return clone.optimizer

    def loss(model: Module, batch: Batch) -> Tensor:
        # fp16 would need a gradient scaler, so such a run is tried in float32.
        with trainer.accelerator.autocast() if args.bf16 else nullcontext():
            return clone.compute_loss(model, clone._prepare_inputs(batch))

    return Task(
        trainer.model,
        make_optimizer,
        loss,
        RepeatedEpochs(batches),
        clone.get_eval_dataloader(eval_name),
        schedule or trainer_schedule(trainer, _total_steps(args, batches)),
        args.gradient_accumulation_steps,
        args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None,
        # A fix must come before the scheduler is created. If the user creates the scheduler, the
        # code for a plain loop can do that, and the code for Trainer cannot.
        trainer=None if _has_user_scheduler(trainer) else "trainer",
        loss_state=(vars(clone),),
        notes=_training_step_notes(trainer),
    )


def _has_user_scheduler(trainer: Any) -> bool:
    return trainer.lr_scheduler is not None and not getattr(trainer, "_created_lr_scheduler", False)


def _training_step_notes(trainer: Any) -> tuple[str, ...]:
    module = getattr(trainer.training_step, "__module__", None) or ""
    if module.startswith(("transformers.", "trl.")):
        return ()
    return (
        f"{type(trainer).__name__} has its own training_step, but a trial calls only compute_loss. "
        "The forecast leaves out anything else that training_step does.",
    )


def _total_steps(args: Any, batches: Any) -> int:
    if args.max_steps > 0:
        return args.max_steps
    per_epoch = max(math.ceil(len(batches) / args.gradient_accumulation_steps), 1)
    return math.ceil(args.num_train_epochs * per_epoch)


def trainer_schedule(trainer: Any, steps: int | None = None) -> Schedule:
    """Return the schedule of the parameter group with the highest learning rate."""
    if steps is None:
        has_max_steps = trainer.args.max_steps > 0
        if not has_max_steps and trainer.train_dataset is None:
            raise InputError("the trainer has no max_steps and no train_dataset: pass steps=")
        with save_trainer(trainer):  # its accelerator keeps every loader that it prepares
            batches = None if has_max_steps else copy.copy(trainer).get_train_dataloader()
            steps = _total_steps(trainer.args, batches)
    if trainer.optimizer:
        groups = trainer.optimizer.param_groups
    else:
        groups = [{"lr": trainer.args.learning_rate}]
    peaks = [float(group.get("initial_lr", group["lr"])) for group in groups]
    if _has_user_scheduler(trainer):
        scheduler = trainer.lr_scheduler
        # The first group's schedule is read, and then scaled up to the highest group's.
        factor = max(peaks) / peaks[0] if peaks[0] else math.nan
    else:
        clone = copy.copy(trainer)
        clone.lr_scheduler = None
        scheduler = clone.create_scheduler(steps, torch.optim.SGD([torch.zeros(1)], max(peaks)))
        factor = 1.0
    scheduler = getattr(scheduler, "scheduler", scheduler)  # unwrap Accelerate's
    plan = planned_schedule(scheduler, groups[0], Cadence(0, steps))
    if plan is None or math.isnan(factor):
        raise InputError(
            f"the learning rates of {type(scheduler).__name__} cannot be known in advance: "
            "pass schedule=ulpfreeze.Schedule(...) along with the trainer"
        )
    return scaled(plan, factor)
