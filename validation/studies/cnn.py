"""A CNN on MNIST, under SGD and AdamW: the predicted and the real freeze step."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.recipes import CNN, CNN_SGD
from validation.studies._freeze import compare, measure, seeded


def run(context: Context) -> None:
    # `native_seeds` of the seeds also run in native bfloat16.
    seeds, native_seeds, formats = context.pick(
        smoke=(1, 1, ["bf16"]),
        cpu=(5, 0, ["bf16", "m10"]),
        full=(10, 10, ["m4", "bf16", "m10", "m13"]),
    )
    data = context.mnist(train=60_000 if context.scale == "full" else None)
    for optimizer, recipe in (("sgd", CNN_SGD), ("adamw", CNN)):
        longer = replace(recipe, steps=10_000, batch=128, eval_size=10_000)
        base = context.pick(smoke=recipe.shortened(4), cpu=recipe, full=longer)
        for seed in range(seeds):
            name, reference = f"{optimizer}-seed={seed}", seeded(base, seed)
            compare(context, name, reference, data, formats)
            if seed < native_seeds:
                stored = replace(reference, storage="bf16", dtype="bfloat16")
                measure(context, f"{name}-bf16-native", stored, data)
