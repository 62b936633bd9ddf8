"""The memory and the step time of `optim.AdamW`, `fix` and `LowPrecision`, beside their peers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from validation.context import Context, Result
from validation.gpt2 import GPT2
from validation.jobs import Job, after_the_first
from validation.optimizers import FINE_TUNING
from validation.speed import optimizers

BENCHMARK = True


def run(context: Context) -> list[Job]:
    with torch.device("meta"):
        gpt2 = [tuple(p.shape) for p in GPT2().parameters()]
    tiny: dict[str, list[tuple[int, ...]]] = {"matrices": [(8, 32)] * 2}
    real: dict[str, list[tuple[int, ...]]] = {"matrices": [(768, 3072)] * 16, "gpt2": gpt2}
    sizes, repeats = context.pick(
        smoke=(tiny, 1),
        cpu=(real, 9),
        gpu=(tiny, 1) if context.rehearsal else ({"gpt2": real["gpt2"]}, 5),
    )
    parts: dict[str, Callable[[], Result]] = {
        name: partial(optimizers.steps, shapes, repeats, context.device, context.scale == "cpu")
        for name, shapes in sizes.items()
    }
    parts["host"] = partial(optimizers.host_steps, len(gpt2), 100 * repeats, context.device)
    shapes = [(8, 32)] * 4 if context.tiny else gpt2
    for name, choice in FINE_TUNING.items():
        # A GPU machine may lack the other libraries, and they are slow to start.
        if context.scale == "cpu" or choice.maker.startswith("torch."):
            parts[f"fix-{name}"] = partial(
                optimizers.fixed_steps, choice, shapes, min(repeats, 5), context.device
            )
    if context.device == "cuda":
        parts["graph"] = partial(optimizers.graph_steps, gpt2, repeats)
    first = [next(iter(sizes)), "fix-Muon"]
    jobs = [
        partial(_time, context, name, parts[name], sizes.get(name))
        for name in dict.fromkeys([*first, *parts])
    ]
    return after_the_first(len(first), jobs)


def _time(context: Context, name: str, timed: Callable[[], Result], shapes: object) -> None:
    config = {"shapes": shapes, "threads": torch.get_num_threads()}
    result = context.run(f"{context.device}-{name}", timed, config=config)
    print(f"native_storage: {name}: {result}")
