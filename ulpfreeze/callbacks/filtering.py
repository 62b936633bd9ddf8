"""`use_gaf`: Gradient Agreement Filtering inside Trainer's or Lightning's gradient accumulation.

The filter leaves its mean in `.grad`, or nothing if no micro-batch gradients agreed. The trainer
then clips and steps as usual, and an optimizer skips parameters that have no gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ulpfreeze.errors import InputError
from ulpfreeze.optim.gaf import GAF, combine_or_skip, disable_ddp_averaging, end_step
from ulpfreeze.optim.wrapper import chain, parameters_of
from ulpfreeze.trials.trainer import is_trainer


class Filter:
    """What `use_gaf` returns.

    Attributes:
        gaf: the `GAF`, with its `skip_rate`, `distances` and `history`. None until training begins.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.gaf: GAF | None = None
        self._options, self._micro_batches = options, 0
        self._optimizer: object = None

    def _start(self, optimizer: Any, model: Module) -> None:
        """Set up GAF for a new optimizer. Call it before backward, to turn DDP's averaging off."""
        outermost = chain(optimizer)[0]
        if outermost is self._optimizer:
            return
        self._optimizer, self._micro_batches = outermost, 0
        if isinstance(outermost, GAF):
            self.gaf = outermost
            disable_ddp_averaging(model)
        else:  # wrap a dummy optimizer, since the trainer steps its own optimizer
            self.gaf = GAF(
                torch.optim.SGD(parameters_of(outermost), lr=0), model=model, **self._options
            )

    def _after_backward(self, is_last: bool) -> None:
        """Take one micro-batch's gradient. `is_last` is True if the trainer steps next."""
        gaf = self.gaf
        assert gaf is not None
        gaf.accumulate()
        self._micro_batches += 1
        if not is_last:
            return
        micro_batches, self._micro_batches = self._micro_batches, 0
        if combine_or_skip(gaf):
            # The trainer has divided each loss by the number of micro-batches, so undo that.
            grads = [p.grad for p in parameters_of(gaf) if p.grad is not None]
            torch._foreach_mul_(grads, micro_batches)
        if gaf is not self._optimizer:
            end_step(gaf)


def use_gaf(trainer: Any, threshold: float = 0.97, **options: Any) -> Filter:
    """Apply Gradient Agreement Filtering to the micro-batches that a trainer accumulates.

    Call it before `train()` or `fit()`. If the trainer's optimizer is already a `GAF`, that one's
    threshold and options are used.

    Args:
        trainer: a Hugging Face or Lightning Trainer.
        threshold: the largest distance that counts as agreement, as for `optim.GAF`.
        **options: `metric` and `blocks`, as for `optim.GAF`.

    Returns:
        An object whose `gaf` attribute holds the statistics once training has begun.

    Raises:
        InputError: if an option is unknown or out of range, `trainer` is not a Trainer, a step has
            only one micro-batch, or a gradient scaler is in use.
    """
    if unknown := options.keys() - {"metric", "blocks"}:
        raise InputError(f"use_gaf takes only metric and blocks, not {', '.join(sorted(unknown))}")
    GAF(torch.optim.SGD([torch.zeros(1)]), threshold, **options)  # to refuse bad options now
    gaf_filter = Filter({"threshold": threshold, **options})
    if is_trainer(trainer):
        args = trainer.args
        _check_trainer(
            args.gradient_accumulation_steps * args.world_size,
            "gradient_accumulation_steps",
            args.fp16,
        )
        _patch_training_step(trainer, gaf_filter)
    elif hasattr(trainer, "accumulate_grad_batches"):
        from ulpfreeze.callbacks.lightning import FilterCallback

        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        _check_trainer(
            trainer.accumulate_grad_batches * trainer.world_size,
            "accumulate_grad_batches",
            has_scaler,
        )
        trainer.callbacks.append(FilterCallback(gaf_filter._start, gaf_filter._after_backward))
    else:
        raise InputError(
            f"trainer is a {type(trainer).__name__}: pass a Hugging Face or Lightning Trainer"
        )
    return gaf_filter


def _check_trainer(micro_batches: int, option: str, has_scaler: bool) -> None:
    if micro_batches < 2:
        raise InputError(f"GAF compares a step's micro-batches: set {option} to 2 or more")
    if has_scaler:
        raise InputError(
            "GAF does not support fp16 training, whose gradient scaler would never see the "
            "overflows that GAF drops: use bf16"
        )


def _patch_training_step(trainer: Any, gaf_filter: Filter) -> None:
    """Wrap `training_step`, since no callback runs between the last backward and the clipping."""
    training_step = trainer.training_step

    def filtered(model: Module, *args: Any, **kwargs: Any) -> Tensor:
        gaf_filter._start(trainer.optimizer, model)
        loss = training_step(model, *args, **kwargs)
        gaf_filter._after_backward(is_last=trainer.accelerator.sync_gradients)
        return loss

    trainer.training_step = filtered
