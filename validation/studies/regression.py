"""A linear head on frozen features: the predicted, closed-form and real freeze and loss floor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import ulpfreeze
from ulpfreeze.analytic import quadratic_freeze
from validation.context import Context, Result
from validation.data import Examples
from validation.studies import _grids

FORMATS = tuple(f"m{m}" for m in range(5, 13))
WHITE_LR = 0.05


@dataclass(frozen=True)
class Size:
    seeds: int
    features: int
    steps: int


def run(context: Context) -> None:
    size = context.pick(smoke=Size(1, 8, 20), cpu=Size(5, 64, 1000), full=Size(20, 512, 4000))
    data = context.mnist()
    # Whitened features make the Hessian the identity, which is the closed form's case.
    for kind in ("whitened", "correlated"):
        problem, optimum = _problem(data, size, kind == "whitened", context.device)
        config = asdict(size) | {"features_are": kind, "formats": FORMATS, "white_lr": WHITE_LR}
        stages = {"predicted": partial(_grids.predict, problem, FORMATS)}
        if kind == "whitened":
            stages["closed-form"] = partial(_closed_form, problem, optimum, FORMATS)
        stages["measured"] = partial(_grids.measure, problem, FORMATS)
        for stage, compute in stages.items():
            context.run(f"{stage}-{kind}", compute, config=config, data=data)


def _problem(data: Examples, size: Size, white: bool, device: str) -> tuple[_grids.Problem, Tensor]:
    """Least squares from a random tanh layer to one-hot labels. The loss is shifted to reach 0."""
    pixels = data.train[0].flatten(1).to(device, torch.float64)
    targets = F.one_hot(data.train[1], data.classes).to(pixels)
    hessians, optima, starts = [], [], []
    for seed in range(size.seeds):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        layer = draw(pixels.shape[1], size.features).to(pixels) / pixels.shape[1] ** 0.5
        features = (pixels @ layer).tanh()
        features = features - features.mean(0)
        if white:
            features = torch.linalg.qr(features).Q * len(features) ** 0.5
        hessians.append(features.T @ features / len(features))
        optima.append(torch.linalg.solve(hessians[-1], features.T @ targets / len(features)))
        starts.append(draw(size.features * data.classes).to(pixels) / size.features**0.5)
    hessian, optimum = torch.stack(hessians), torch.stack(optima)

    def loss(weights: Tensor) -> Tensor:
        error = weights.unflatten(-1, optimum.shape[1:]) - optimum
        return (error * torch.einsum("sij,...sjk->...sik", hessian, error)).sum((-2, -1)) / 2

    lr = WHITE_LR if white else 1 / torch.linalg.eigvalsh(hessian)[:, -1:]
    return _grids.Problem(loss, torch.stack(starts), lr, size.steps), optimum.flatten(1)


def _closed_form(problem: _grids.Problem, optimum: Tensor, formats: Sequence[str]) -> Result:
    found = {}
    for fmt in formats:
        start = ulpfreeze.quantize(problem.start, fmt).numpy(force=True)
        each = quadratic_freeze(start, optimum.numpy(force=True), WHITE_LR, fmt)
        steps = np.quantile(each.step, 0.5, axis=1, method="inverted_cdf")
        found[fmt] = [
            {"freeze_step": int(step), "loss": loss}
            for step, loss in zip(steps, each.loss.sum(1), strict=True)
        ]
    return {"predicted": found}
