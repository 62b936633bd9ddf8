"""The one training loop."""

from __future__ import annotations

import glob
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ulpfreeze
from ulpfreeze import optim
from ulpfreeze.errors import InputError
from validation import results
from validation.data import Batch, Data, Examples
from validation.models import MODELS
from validation.recipes import Recipe

SAVE_SECONDS = 60.0
PATIENCE = 100  # evaluations


@dataclass
class Run:
    """A run so far."""

    model: nn.Module
    optimizer: Any  # the outermost: the one that is stepped
    low_precision: Any = None
    gaf: Any = None
    recording: Any = None
    losses: list[float] = field(default_factory=list)  # one a step
    evaluations: list[dict[str, float]] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        """What is worth saving: small, and ready for JSON."""
        every = max(1, len(self.losses) // 100)
        means = [part.mean() for part in torch.tensor(self.losses).split(every)]
        summary = {
            "parameters": sum(p.numel() for p in self.model.parameters()),
            "loss": {"every": every, "mean": means},
            "evaluations": self.evaluations,
            "final": self.evaluations[-1],
        }
        if self.low_precision is not None:
            summary["measured"] = curve(self.low_precision.measured())
        if self.gaf is not None:
            summary["skip_rate"] = self.gaf.skip_rate
        return summary


def train(
    recipe: Recipe,
    data: Data,
    *,
    device: str = "cpu",
    model: nn.Module | None = None,
    record: dict[str, Any] | None = None,
    after_step: Callable[[int, Run], object] | None = None,
    resume: Path | None = None,
) -> Run:
    """Train by `recipe`, and return the run.

    model: a model to train in place of the recipe's; it returns logits.
    record: the options of `ulpfreeze.record`, to leave a recording in `Run.recording`.
    after_step: called with each step's number, and with 0 before the first.
    resume: a file that the state is saved to every minute, and taken from if it is there.
    """
    if record is not None and resume is not None:
        raise InputError("a recorded run cannot resume: drop `record` or `resume`")
    torch.manual_seed(recipe.seed)
    if model is None:
        model = MODELS[recipe.model](data.classes, **recipe.model_options)
    model.to(device, getattr(torch, recipe.dtype))
    run = prepare(recipe, model)
    key = results.plain([recipe, data.source, device])
    if resume is not None and resume.exists():
        _restore(run, resume, key)
    done, saved_at = len(run.losses), time.monotonic()
    batches = islice(_micro_batches(recipe, data), done * recipe.micro_batches, None)

    with ExitStack() as stack:
        if record is not None:
            options: dict[str, Any] = {"exclude": out_of_scope(recipe, model), **record}
            recorder = ulpfreeze.record(model, run.optimizer, **options)
            run.recording = stack.enter_context(recorder)
        if after_step and not done:
            after_step(0, run)
        for step in range(done + 1, recipe.steps + 1):
            cuts = plateaus(run.evaluations) if recipe.schedule == "plateau" else 0
            for group in run.optimizer.param_groups:
                group["lr"] = recipe.lr_at(step) / 10**cuts
            micro = [_to(next(batches), model) for _ in range(recipe.micro_batches)]
            run.losses.append(take_step(recipe, run, micro))
            if step == recipe.steps or (recipe.eval_every and step % recipe.eval_every == 0):
                run.evaluations.append({"step": step, **evaluate(recipe, model, data)})
            if after_step:
                after_step(step, run)
            if resume is not None and time.monotonic() - saved_at >= SAVE_SECONDS:
                _save(run, resume, key)
                saved_at = time.monotonic()
    return run


def plateaus(evaluations: list[dict[str, float]]) -> int:
    """How often torch's ReduceLROnPlateau would have cut the rate. A resumed run needs no state."""
    best, waited, cuts = float("inf"), 0, 0
    for scores in evaluations:
        waited += 1
        if scores["val_loss"] < best * (1 - 1e-4):
            best, waited = scores["val_loss"], 0
        elif waited > PATIENCE:
            cuts, waited = cuts + 1, 0
    return cuts


def take_step(recipe: Recipe, run: Run, micro: list[Batch]) -> float:
    """One optimizer step on these micro-batches. Returns their mean loss."""
    model, optimizer = run.model, run.optimizer
    if recipe.optimizer == "cdrge":
        return float(optimizer.step(lambda: sum(loss(model(x), y) for x, y in micro) / len(micro)))
    total = 0.0
    for inputs, targets in micro:
        value = loss(model(inputs), targets)
        total += value.item()
        if run.gaf is None:
            (value / len(micro)).backward()
        else:
            value.backward()
            run.gaf.accumulate()
    if recipe.clip is not None and run.gaf is None:  # GAF clips the mean that it keeps
        nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
    optimizer.step()
    optimizer.zero_grad()
    return total / len(micro)


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy for class numbers, and the mean squared error for floats."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if targets.is_floating_point():
        return F.mse_loss(outputs, targets)
    return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())


@torch.no_grad()
def evaluate(recipe: Recipe, model: nn.Module, data: Data) -> dict[str, float]:
    """`train_loss`, `val_loss` and, for classes, `train_accuracy` and `val_accuracy`."""
    model.eval()
    scores: dict[str, float] = {}
    for part in ("train", "val"):
        inputs, targets = data.sample(part == "val", recipe.eval_size, recipe.context)
        for piece in zip(inputs.split(recipe.batch), targets.split(recipe.batch), strict=True):
            x, y = _to(piece, model)
            outputs = model(x)
            found = {f"{part}_loss": loss(outputs, y)}
            if not y.is_floating_point():
                found[f"{part}_accuracy"] = (outputs.argmax(-1) == y).float().mean()
            for name, value in found.items():
                scores[name] = scores.get(name, 0.0) + value.item() * len(x) / len(inputs)
    model.train()
    return scores


def out_of_scope(recipe: Recipe, model: nn.Module) -> list[str]:
    """Globs for the tensors that stay fp32."""
    vectors = [glob.escape(name) for name, p in model.named_parameters() if p.ndim < 2]
    return vectors if recipe.matrices_only else []


def curve(result: Any) -> dict[str, Any]:
    """The whole-model figures of one format's prediction or measurement."""
    fields = ("freeze_step", "steps", "frozen_share", "idle_share")
    return {name: getattr(result, name) for name in fields}


def prepare(recipe: Recipe, model: nn.Module) -> Run:
    """The recipe's optimizers around `model`, before any step."""
    options = {"lr": recipe.lr, **recipe.optimizer_options}
    matrices = [p for p in model.parameters() if p.ndim >= 2]
    vectors = [p for p in model.parameters() if p.ndim < 2]
    groups: list[dict[str, Any]] = [
        {"params": params, "weight_decay": decay}
        for params, decay in ((matrices, recipe.weight_decay), (vectors, 0.0))
        if params
    ]
    if recipe.optimizer == "cdrge":
        run = Run(model, optim.CDRGE(groups, seed=recipe.seed, model=model, **options))
    else:
        kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[recipe.optimizer]
        run = Run(model, kind(groups, **options))
    store_short(recipe, run)
    if recipe.gaf is not None:
        run.optimizer = run.gaf = optim.GAF(run.optimizer, max_norm=recipe.clip, **recipe.gaf)
    return run


def store_short(recipe: Recipe, run: Run) -> None:
    """From now on, keep the weights in the recipe's storage, if it has one."""
    if recipe.storage is not None:
        run.optimizer = run.low_precision = optim.LowPrecision(
            run.optimizer,
            recipe.storage,
            rounding=recipe.rounding,
            seed=recipe.seed,
            keep_fp32=out_of_scope(recipe, run.model),
            model=run.model,
        )


def _micro_batches(recipe: Recipe, data: Data) -> Iterator[Batch]:
    if not recipe.matched:
        yield from data.batches(recipe.batch, recipe.context, recipe.data_seed)
        return
    if not isinstance(data, Examples):
        raise InputError("`matched` needs examples with classes: a text has none, so drop it")
    inputs, labels = data.train
    sampler = optim.MatchedBatchSampler(
        labels, recipe.batch, micro_batches=recipe.micro_batches, seed=recipe.data_seed
    )
    while True:
        for rows in sampler:
            yield inputs[rows], labels[rows]


def _to(batch: Batch, model: nn.Module) -> Batch:
    weight, (inputs, targets) = next(model.parameters()), batch
    dtype = weight.dtype if inputs.is_floating_point() else None
    return inputs.to(weight.device, dtype), targets.to(weight.device)


def _save(run: Run, path: Path, key: Any) -> None:
    state = {
        "key": key,
        "model": run.model.state_dict(),
        "optimizer": run.optimizer.state_dict(),
        "losses": run.losses,
        "evaluations": run.evaluations,
        "random": torch.get_rng_state(),
        "cuda_random": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }
    partial = path.with_suffix(".tmp")
    torch.save(state, partial)
    partial.replace(path)


def _restore(run: Run, path: Path, key: Any) -> None:
    state = torch.load(path, map_location="cpu", weights_only=True)
    if state["key"] != key:  # left by another recipe: start afresh
        return
    run.model.load_state_dict(state["model"])
    run.optimizer.load_state_dict(state["optimizer"])
    run.losses, run.evaluations = state["losses"], state["evaluations"]
    torch.set_rng_state(state["random"])
    torch.cuda.set_rng_state_all(state["cuda_random"])
