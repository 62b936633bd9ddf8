"""Training runs with widely used optimizers, each taken from its own library."""

from __future__ import annotations

import hashlib
import importlib
import json
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ulpfreeze import Schedule
from ulpfreeze.results.freeze import freeze_step
from validation import results
from validation.bf16 import FastProducts
from validation.data import Data
from validation.loop import loss
from validation.recipes import Recipe
from validation.studies._checkpointed import saved_steps

_ADAMW_LR_WITH_MUON = 2e-3  # the peak learning rate of the tensors that Muon leaves to AdamW
_BLOCKS = ("blocks", "bert.encoder")


@dataclass(frozen=True)
class Choice:
    maker: str  # module and class
    lr: float
    options: dict[str, Any] = field(default_factory=dict)

    def on(self, parameters: list[Any]) -> Optimizer:
        module, _, name = self.maker.rpartition(".")
        return getattr(importlib.import_module(module), name)(
            parameters, lr=self.lr, **self.options
        )

    def build(self, model: nn.Module) -> list[Optimizer]:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.maker.endswith("Muon"):
            return [self.on(list(trained.values()))]
        hidden = [p for name, p in trained.items() if p.ndim == 2 and name.startswith(_BLOCKS)]
        rest = [p for p in trained.values() if all(p is not matrix for matrix in hidden)]
        shares_lr = self.options.get("adjust_lr_fn") == "match_rms_adamw"
        return [
            self.on(hidden),
            torch.optim.AdamW(rest, self.lr if shares_lr else _ADAMW_LR_WITH_MUON),
        ]


_FIXED_LR = {"scale_parameter": False, "relative_step": False}  # as Trainer sets them
CHOICES = {
    "Muon, with AdamW": Choice("torch.optim.Muon", 0.01),
    "Muon at AdamW's RMS": Choice("torch.optim.Muon", 2e-3, {"adjust_lr_fn": "match_rms_adamw"}),
    "Adafactor, torch": Choice("torch.optim.Adafactor", 1e-2),
    "Adafactor, transformers": Choice("transformers.Adafactor", 5e-4, _FIXED_LR),
    "Lion": Choice("lion_pytorch.Lion", 2e-4, {"weight_decay": 0.1}),
    "SGD, Nesterov": Choice("torch.optim.SGD", 0.05, {"momentum": 0.9, "nesterov": True}),
    "SGD, no momentum": Choice("torch.optim.SGD", 0.3),
    "RMSprop": Choice("torch.optim.RMSprop", 4e-4),
    "AdamW, bitsandbytes 8-bit": Choice("bitsandbytes.optim.AdamW8bit", 1.5e-3),
    "AdamW, torchao 8-bit": Choice("torchao.optim.AdamW8bit", 1.5e-3),
    "AdamW, DeepSpeed fused": Choice("deepspeed.ops.adam.FusedAdam", 1.5e-3),
    "AdamW, optimi": Choice("optimi.AdamW", 1.5e-3),
    "AdamW, ulpfreeze": Choice("ulpfreeze.optim.AdamW", 1.5e-3),
}
# Usual learning rates for a fine-tuning, and otherwise each library's defaults.
FINE_TUNING = {
    "AdamW": Choice("torch.optim.AdamW", 2e-5),
    "Adam": Choice("torch.optim.Adam", 2e-5),
    "Adam, coupled decay": Choice("torch.optim.Adam", 2e-5, {"weight_decay": 1e-4}),
    "SGD, momentum": Choice("torch.optim.SGD", 1e-3, {"momentum": 0.9}),
    "SGD, no momentum": Choice("torch.optim.SGD", 1e-2),
    "Lion": Choice("lion_pytorch.Lion", 5e-6),
    "Muon": Choice("torch.optim.Muon", 2e-5, {"adjust_lr_fn": "match_rms_adamw"}),
    "Adafactor, torch": Choice("torch.optim.Adafactor", 5e-4),
    "Adafactor, transformers": Choice("transformers.Adafactor", 2e-5, _FIXED_LR),
    "AdamW, bitsandbytes 8-bit": Choice("bitsandbytes.optim.AdamW8bit", 2e-5),
    "AdamW, torchao 8-bit": Choice("torchao.optim.AdamW8bit", 2e-5),
}


def step_all(optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        with FastProducts() if isinstance(optimizer, torch.optim.Muon) else nullcontext():
            optimizer.step()


def schedule_of(choice: Choice, recipe: Recipe) -> Schedule:
    """The first optimizer's schedule. A second optimizer's learning rate is proportional to it."""
    return Schedule(choice.lr, recipe.steps, "cosine", recipe.steps // 20, choice.lr / 20)


def train(
    choice: Choice,
    recipe: Recipe,
    model: nn.Module,
    data: Data,
    round_to_bf16: bool,
    after_step: Callable[[int, list[Optimizer]], object] = lambda *_: None,
) -> dict[str, Any]:
    """Train, and measure in plain torch what rounding to bf16 does to each step's update.

    With `round_to_bf16` the weights really are rounded after each step. Otherwise they stay fp32.
    """
    optimizers, schedule = choice.build(model), schedule_of(choice, recipe)
    factors = schedule.rates(range(1, recipe.steps + 2)) / choice.lr
    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, factors.item) for o in optimizers]
    trained = [p for p in model.parameters() if p.requires_grad]
    batches, shares, applied, intended = data.batches(*_batching(recipe)), [], 0.0, 0.0

    def weights() -> torch.Tensor:
        """Return a flat copy of the weights, and then apply `round_to_bf16` to the model."""
        flat = torch.cat([p.detach().flatten() for p in trained])
        if round_to_bf16:
            for p in trained:
                p.data.copy_(p.bfloat16())
        return flat

    weights()
    for step in range(1, recipe.steps + 1):
        inputs, targets = next(batches)
        model.zero_grad()
        loss(model(inputs), targets).backward()
        before = weights()
        # torchao would compile a step for each shape.
        with torch.compiler.set_stance("force_eager"):
            for optimizer in optimizers:
                optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        update, stored = weights() - before, before.bfloat16().float()
        moved = (stored + update).bfloat16().float() - stored
        shares.append(float((moved == 0).float().mean()))
        applied, intended = applied + float(moved @ update), intended + float(update @ update)
        after_step(step, optimizers)
    steps = torch.arange(1, recipe.steps + 1).numpy()
    frozen_from = freeze_step(steps, torch.tensor(shares).numpy(), 0.5)
    return {"freeze_step": frozen_from, "progress": applied / intended, "share": shares}


def _batching(recipe: Recipe) -> tuple[int, int, int]:
    return recipe.batch, recipe.context, recipe.data_seed


def checkpointed(
    choice: Choice, recipe: Recipe, model: Callable[[], nn.Module], data: Data, scratch: Path
) -> Path:
    """Train in fp32, and return a folder of `step_N.pt` checkpoints and `every-step.json`.

    A folder that is already complete is reused.
    """
    key = json.dumps(results.to_json_types([choice, recipe, data.source]))
    folder = scratch / hashlib.sha256(key.encode()).hexdigest()[:16]
    if (folder / "every-step.json").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    trained = model()

    def save(step: int, optimizers: list[Optimizer]) -> None:
        if step in saved_steps(recipe):
            state = {"model": trained.state_dict(), "step": step}
            state["optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
            torch.save(state, folder / f"step_{step}.pt")

    replayed = train(choice, recipe, trained, data, round_to_bf16=False, after_step=save)
    (folder / "every-step.json").write_text(json.dumps(replayed))
    return folder
