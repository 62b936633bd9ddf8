"""A two-layer tanh student of a tanh teacher, in float64, with weights rounded to m bits."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor

from validation.context import Context
from validation.studies import _grids

FORMATS = tuple(f"m{m}" for m in range(6, 15))  # a 256-fold range of precision


@dataclass(frozen=True)
class Size:
    seeds: int
    steps: int
    examples: int = 128
    inputs: int = 16
    teacher: int = 8  # hidden units
    student: int = 32
    lr: float = 0.2


def run(context: Context) -> None:
    size = context.pick(smoke=Size(1, 20), cpu=Size(5, 3000), full=Size(20, 20_000, 1024))
    problem = _problem(size, context.device)
    config = asdict(size) | {"formats": FORMATS, "data": "Gaussian inputs, a random teacher"}
    context.run("predicted", partial(_grids.predict, problem, FORMATS), config=config)
    context.run("measured", partial(_grids.measure, problem, FORMATS), config=config)


def _problem(size: Size, device: str) -> _grids.Problem:
    generators = [torch.Generator().manual_seed(seed) for seed in range(size.seeds)]

    def draw(*shape: int) -> Tensor:
        rows = [torch.randn(shape, generator=g, dtype=torch.float64) for g in generators]
        return torch.stack(rows).to(device)

    def network(hidden: int) -> Tensor:
        first = draw(size.inputs * hidden) / size.inputs**0.5
        return torch.cat([first, draw(hidden) / hidden**0.5], -1)

    def forward(weights: Tensor) -> Tensor:
        layers = weights.unflatten(-1, (size.inputs + 1, -1))
        return ((inputs @ layers[..., :-1, :]).tanh() @ layers[..., -1, :, None]).squeeze(-1)

    inputs = draw(size.examples, size.inputs)
    targets = forward(network(size.teacher))

    def loss(weights: Tensor) -> Tensor:
        return (forward(weights) - targets).square().mean(-1)

    return _grids.Problem(loss, network(size.student), size.lr, size.steps)
