"""The memory and the step time of real bfloat16 storage, compared with torchao and optimi."""

from __future__ import annotations

from functools import partial

import torch

from validation.context import Context
from validation.gpt2 import GPT2
from validation.speed import optimizers

BENCHMARK = True


def run(context: Context) -> None:
    with torch.device("meta"):
        gpt2 = [tuple(p.shape) for p in GPT2().parameters()]
    tiny: dict[str, list[tuple[int, ...]]] = {"matrices": [(8, 32)] * 2}
    real: dict[str, list[tuple[int, ...]]] = {"matrices": [(768, 3072)] * 16, "gpt2": gpt2}
    sizes, repeats = context.pick(
        smoke=(tiny, 1),
        cpu=(real, 9),
        gpu=(tiny, 1) if context.rehearsal else ({"gpt2": real["gpt2"]}, 5),
    )
    for name, shapes in sizes.items():
        timed = partial(optimizers.steps, shapes, repeats, context.device, context.scale == "cpu")
        config = {"shapes": shapes, "threads": torch.get_num_threads()}
        result = context.run(f"{context.device}-{name}", timed, config=config)
        print(f"native_storage: {name}: {result}")
