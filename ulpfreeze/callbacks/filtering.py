"""`use_gaf`: Gradient Agreement Filtering within Trainer's or Lightning's own accumulation.

The filter leaves its mean in `.grad`, or nothing if no micro-gradients agreed. The trainer then
clips and steps as usual, and an optimizer passes over parameters that have no gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ulpfreeze.errors import InputError
from ulpfreeze.optim.gaf import GAF, decide, end_step, stop_averaging
from ulpfreeze.optim.wrapper import chain, parameters_of
from ulpfreeze.trials.trainer import is_trainer


class Filter:
    """`gaf` is there once training has begun, with its `skip_rate`, `distances` and `history`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.gaf: GAF | None = None
        self._options, self._taken = options, 0
        self._optimizer: object = None

    def _start(self, optimizer: Any, model: Module) -> None:
        """Before each backward pass, since DDP's own averaging must be off by then."""
        if (stepped := chain(optimizer)[0]) is self._optimizer:
            return
        self._optimizer, self._taken = stepped, 0
        if isinstance(stepped, GAF):
            self.gaf = stepped
            stop_averaging(model)
        else:  # around a stand-in, since the trainer steps its own optimizer
            self.gaf = GAF(
                torch.optim.SGD(parameters_of(stepped), lr=0), model=model, **self._options
            )

    def _offer(self, last: bool) -> None:
        """After each backward pass. `last` says that the trainer steps next."""
        gaf = self.gaf
        assert gaf is not None
        gaf.accumulate()
        self._taken += 1
        if not last:
            return
        taken, self._taken = self._taken, 0
        if decide(gaf):  # the trainer has divided each loss by their number
            torch._foreach_mul_([p.grad for p in parameters_of(gaf) if p.grad is not None], taken)
        if gaf is not self._optimizer:
            end_step(gaf)


def use_gaf(trainer: Any, threshold: float = 0.97, **options: Any) -> Filter:
    """Filter the micro-batches of each step of a Hugging Face or Lightning `trainer`.

    threshold, options: as for `optim.GAF`: `metric` and `blocks`. If the trainer's optimizer is a
        GAF, its own are used.
    Raises InputError if a step has only one micro-batch, or a gradient scaler is in use.
    """
    if unknown := options.keys() - {"metric", "blocks"}:
        raise InputError(f"use_gaf takes metric and blocks, not {', '.join(sorted(unknown))}")
    GAF(torch.optim.SGD([torch.zeros(1)]), threshold, **options)  # to refuse bad options now
    each = Filter({"threshold": threshold, **options})
    if is_trainer(trainer):
        args = trainer.args
        _check(
            args.gradient_accumulation_steps * args.world_size,
            "gradient_accumulation_steps",
            args.fp16,
        )
        _into_trainer(trainer, each)
    elif hasattr(trainer, "accumulate_grad_batches"):
        from ulpfreeze.callbacks.lightning import FilterCallback

        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        _check(
            trainer.accumulate_grad_batches * trainer.world_size, "accumulate_grad_batches", scaled
        )
        trainer.callbacks.append(FilterCallback(each))
    else:
        raise InputError(
            f"trainer is a {type(trainer).__name__}: pass a Hugging Face or Lightning Trainer"
        )
    return each


def _check(micro_batches: int, option: str, scaled: bool) -> None:
    if micro_batches < 2:
        raise InputError(f"GAF compares a step's micro-batches: set {option} to 2 or more")
    if scaled:
        raise InputError("a gradient scaler would never see the overflows that GAF drops: use bf16")


def _into_trainer(trainer: Any, each: Filter) -> None:
    """No callback runs between the last backward pass and the clipping."""
    training_step = trainer.training_step

    def filtered(model: Module, *args: Any, **kwargs: Any) -> Tensor:
        each._start(trainer.optimizer, model)
        loss = training_step(model, *args, **kwargs)
        each._offer(last=trainer.accelerator.sync_gradients)
        return loss

    trainer.training_step = filtered
