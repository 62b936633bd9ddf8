"""Full-batch gradient descent in float64, for all seeds and mantissa lengths in one batch.

Weights have the shape (..., seeds, weights), and a loss has one value for each row of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import ulpfreeze
from ulpfreeze.results.freeze import freeze_step
from validation.context import Result
from validation.studies._freeze import downsampled, shares

POINTS = 100  # of a saved curve


@dataclass(frozen=True)
class Problem:
    loss: Callable[[Tensor], Tensor]
    start: Tensor
    lr: float | Tensor
    steps: int

    def descend(self, start: Tensor, store: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """The weights before the first step, and after each."""
        yield (weights := store(start))
        for _ in range(self.steps):
            leaf = weights.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.loss(leaf).sum(), leaf)
            yield (weights := store(weights - self.lr * gradient))

    def reference(self) -> Tensor:
        """The weights of the unrounded run, as (steps + 1, seeds, weights)."""
        return torch.stack(list(self.descend(self.start, lambda weights: weights)))


def predict(problem: Problem, formats: Sequence[str]) -> Result:
    """Predict from the unrounded run. Each format has a list with one entry for each seed."""
    path = problem.reference()
    runs = [ulpfreeze.predict(rows.numpy(force=True), formats) for rows in path.unbind(1)]
    predicted = {}
    for fmt in formats:
        floors = problem.loss(_final_weights(path, fmt)).tolist()
        predicted[fmt] = [
            shares(run[fmt], POINTS) | {"loss": floor}
            for run, floor in zip(runs, floors, strict=True)
        ]
    return {"predicted": predicted, "reference_loss": problem.loss(path[-1])}


def measure(problem: Problem, formats: Sequence[str]) -> Result:
    """Train with rounded weights, and return the results in the same layout as `predict`.

    A weight counts as frozen at a step that leaves it unchanged.
    """

    def store(weights: Tensor) -> Tensor:
        pairs = zip(weights, formats, strict=True)
        return torch.stack([ulpfreeze.quantize(rows, fmt) for rows, fmt in pairs])

    path = problem.descend(problem.start.repeat(len(formats), 1, 1), store)
    weights, equal = next(path), []
    for new in path:
        equal.append((new == weights).double().mean(-1))
        weights = new
    curves, losses = torch.stack(equal, -1).numpy(force=True), problem.loss(weights).tolist()
    steps = np.arange(1, problem.steps + 1)
    measured = {
        fmt: [
            {
                "freeze_step": freeze_step(steps, curve, 0.5),
                "frozen_share": downsampled(curve, POINTS),
                "loss": loss,
            }
            for curve, loss in zip(curves[i], losses[i], strict=True)
        ]
        for i, fmt in enumerate(formats)
    }
    return {"measured": measured}


def _final_weights(path: Tensor, fmt: str) -> Tensor:
    """Return each weight's rounded value after the last step at which the replay moves it."""
    held = ulpfreeze.quantize(path[0], fmt)
    for before, after in zip(path[:-1].split(64), path[1:].split(64), strict=True):
        stored = ulpfreeze.quantize(before, fmt)
        stepped = ulpfreeze.quantize(stored + (after - before), fmt)
        for old, new in zip(stored, stepped, strict=True):
            held = torch.where(new != old, new, held)
    return held
