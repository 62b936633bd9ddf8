"""The same for a live module or Trainer, whose dtypes and groups are there to see."""

import copy
import glob
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ulpfreeze.forecast.stepping import Stepping, Steppings
from ulpfreeze.live.optimizers import live_groups, peak_lr, recorded_parameters
from ulpfreeze.rules import ADAM, UNKNOWN, footprint_of, rule_for
from ulpfreeze.setups import launchers, optimizers
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.training import DTYPES, Training
from ulpfreeze.spec.flags import DEFAULT_BETAS
from ulpfreeze.stream.tensor_names import module_weights
from ulpfreeze.support.arrays import dtype_name


def of_module(model: Module, stepping: list[Optimizer]) -> tuple[Training, Steppings | None]:
    """With no optimizer, what requires a gradient is taken to train."""
    steppings, optimizer = None, optimizers.Optimizer("", ADAM)
    named, storage = module_weights(model, lambda p: p.requires_grad)[0], None
    if stepping:
        named, _, storage = recorded_parameters(model, stepping)
        steppings, optimizer = _of_optimizers(stepping, named)
    short = [p for p in named.values() if p.element_size() < 4]
    stored = DTYPES.get(dtype_name(max(short, key=Tensor.numel)), "bf16") if short else "fp32"
    training = Training(
        trainer="module",
        stored=storage.format if storage else stored,
        because=[],
        optimizer=optimizer,
        in_fp32=[glob.escape(n) for n, p in named.items() if short and p.element_size() >= 4],
    )
    training.because.append(f"the parameters that train are {training.stored}")
    if storage and storage.rounding == "master":
        training.master, training.because = True, ["the optimizer keeps an fp32 master"]
    elif storage:
        training.optimizer = optimizer._replace(rounding=storage.rounding)
    return training, steppings


def _of_optimizers(
    stepping: list[Optimizer], named: dict[str, Tensor]
) -> tuple[Steppings, optimizers.Optimizer]:
    """The group with the highest rate follows the schedule."""
    groups, highest = live_groups(stepping), peak_lr(stepping)
    by_tensor: dict[Tensor, Stepping] = {}
    for group, parameters in groups:
        rule = rule_for(group)
        decay = group.number("weight_decay") if rule is UNKNOWN else rule.weight_decay(group)
        rate = (group.number("initial_lr") or group.number("lr")) / highest if highest else 1.0
        each = Stepping(rule, group.betas or DEFAULT_BETAS, decay or 0.0, rate)
        by_tensor |= dict.fromkeys(parameters, each)
    rules = [each.rule for each in by_tensor.values()]
    names = " and ".join(
        dict.fromkeys(getattr(g.optimizer_type, "__name__", "") for g, _ in groups)
    )
    moments = "8-bit" if footprint_of([group for group, _ in groups]).eight_bit else None
    optimizer = optimizers.Optimizer(names, UNKNOWN if UNKNOWN in rules else rules[0], moments)
    return {name: by_tensor[p] for name, p in named.items() if by_tensor[p].rate}, optimizer


def trainer_optimizer(trainer: Any) -> Optimizer:
    """Made by a copy, so that the trainer itself is not set up."""
    twin = copy.copy(trainer)
    twin.create_optimizer()
    return twin.optimizer


def add_trainer(trainer: Any, training: Training) -> None:
    """What its launcher will do to the weights once it trains."""
    state = trainer.accelerator.state
    training.trainer = "trainer"
    training.mixed = None if state.mixed_precision == "no" else state.mixed_precision
    training.four_bit = getattr(trainer.model, "is_loaded_in_4bit", False)
    if trainer.is_deepspeed_enabled:
        settings = state.deepspeed_plugin.deepspeed_config
        launchers.deepspeed(Config(Path("its config"), settings), training)
    elif trainer.is_fsdp_enabled:
        launchers.fsdp(training, state.fsdp_plugin.fsdp_version, "the trainer starts FSDP")
    elif training.mixed and training.shortest != "fp32" and not training.master:
        training.because.append(f"`{training.mixed}=True` keeps no master of them")
