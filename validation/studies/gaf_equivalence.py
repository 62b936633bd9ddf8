"""Comparing GAF's weights with those of the authors' package, plain averaging and two ranks."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from ulpfreeze.errors import InputError
from ulpfreeze.optim import GAF
from validation import loop
from validation.context import Context
from validation.data import Batch
from validation.models import MODELS
from validation.processes import as_ranks
from validation.recipes import Recipe
from validation.studies._gaf import images

AUTHORS = "gradient_agreement_filtering"
RECIPE = Recipe(
    model="mlp",
    model_options={"hidden": [64]},
    steps=300,
    batch=50,
    micro_batches=2,
    optimizer="sgd",
    optimizer_options={"momentum": 0.9, "nesterov": True},
    lr=0.01,
    gaf={"threshold": 0.97},
)


def run(context: Context) -> None:
    # No augmentation: two ranks would not draw the crops that one process draws.
    resnet = replace(RECIPE, model="resnet18", model_options={"augment": False}, batch=100)
    recipe = context.pick(smoke=RECIPE.shortened(10), cpu=RECIPE, full=resnet)
    installed = importlib.util.find_spec(AUTHORS) is not None
    if not installed and context.scale != "smoke":
        raise InputError(
            "the authors' package is missing: pip install --no-deps gradient-agreement-filtering"
        )
    data = images(context, mnist=4000).with_label_noise(0.4, seed=0)
    stream = data.batches(recipe.batch, 0, recipe.data_seed)
    steps = [list(islice(stream, 2)) for _ in range(recipe.steps)]

    def compute() -> dict[str, Any]:
        ours = loop.train(recipe, data)
        at_two = loop.train(replace(recipe, gaf={"threshold": 2}), data)
        averaged = loop.train(replace(recipe, gaf=None), data)
        weights = _weights(ours.model)
        ranks = as_ranks(2, _as_rank, recipe, data.classes, steps)
        others = {f"rank_{r}": w for r, w in enumerate(ranks)}
        if installed:
            others["authors"] = _authors(recipe, data.classes, steps)
        others["averaging"] = _weights(averaged.model)  # shows how large a real difference is
        return {
            "skip_rate": ours.gaf.skip_rate,
            "largest_difference_from": {n: (w - weights).abs().max() for n, w in others.items()},
            "tau_2_from_averaging": (_weights(at_two.model) - others["averaging"]).abs().max(),
            "authors_version": importlib.metadata.version(AUTHORS) if installed else None,
        }

    on_cpu = replace(context, device="cpu")  # gloo's device
    context.summarize(on_cpu.run("weights", compute, config=recipe, data=data))


def _weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def _start(recipe: Recipe, classes: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(recipe.seed)
    model = MODELS[recipe.model](classes, **recipe.model_options)
    return model, torch.optim.SGD(model.parameters(), recipe.lr, **recipe.optimizer_options)


def _authors(recipe: Recipe, classes: int, steps: list[list[Batch]]) -> Tensor:
    model, optimizer = _start(recipe, classes)
    step, tau = importlib.import_module(AUTHORS).step_GAF, (recipe.gaf or {})["threshold"]
    for micro in steps:
        sets = [TensorDataset(*batch) for batch in micro]
        step(model, optimizer, loop.loss, sets, wandb=False, verbose=False, cos_distance_thresh=tau)
    return _weights(model)


def _as_rank(rank: int, recipe: Recipe, classes: int, steps: list[list[Batch]]) -> Tensor:
    model, optimizer = _start(recipe, classes)
    wrapped = DistributedDataParallel(model)
    gaf = GAF(optimizer, model=wrapped, **recipe.gaf or {})
    for micro in steps:
        inputs, targets = micro[rank]
        loop.loss(wrapped(inputs), targets).backward()
        gaf.accumulate()
        gaf.step()
    return _weights(model)
