"""GPT-2 with its matrices stored in fp8: frozen shares, never-moved shares and validation loss.

The `cpu` and `gpu` scales keep the full model, with a smaller batch, and `cpu` with fewer steps.
The `smoke` model is tiny.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, nn

import ulpfreeze
from ulpfreeze.errors import InputError
from validation.context import Context, Result
from validation.corpus import corpus
from validation.data import Text
from validation.gpt2 import GPT2
from validation.jobs import Job, after_the_first
from validation.loop import train
from validation.movement import FP8, MovementTracker
from validation.recipes import Recipe
from validation.resume import Resume
from validation.studies._freeze import downsampled

# nanoGPT's optimizer for this model. The paper's batch is not known.
FULL = Recipe(
    model="gpt2",
    steps=3000,
    batch=8,
    micro_batches=4,
    context=1024,
    optimizer_options={"betas": (0.9, 0.95), "fused": True},
    weight_decay=0.1,
    clip=1.0,
    lr=6e-4,
    schedule="cosine",
    warmup=300,
    min_lr=6e-5,
    matrices_only=True,
    eval_every=250,
    eval_size=256,
)
CPU = replace(
    FULL, steps=200, batch=2, micro_batches=1, context=64, warmup=20, eval_every=25, eval_size=16
)
GPU = replace(FULL, model_options={"autocast": True}, batch=4, micro_batches=1, eval_size=64)
TINY = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64}
SMOKE = replace(CPU, model_options=TINY, steps=4, warmup=1, eval_every=2, eval_size=2)

FORMATS = ("e5m2", "e4m3:scaled", "e4m3")
ROUNDINGS: Final = ("nearest", "stochastic")
SAMPLE = 4096  # weights recorded in each tensor, and more in the largest
POINTS = 300
EMBEDDINGS = ("wte.weight", "wpe.weight")


class LibraryGPT2(nn.Module):
    """transformers' GPT-2. The `cpu` results use its initial weights, which differ from ours."""

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__()
        from transformers import GPT2Config, GPT2LMHeadModel

        off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        unused = dict.fromkeys(("bos_token_id", "eos_token_id"))
        self.gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=classes, **off, **unused, **options))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gpt2(tokens, use_cache=False).logits


def run(context: Context) -> list[Job]:
    longer = replace(FULL, steps=10_000, eval_every=500)
    gpu = replace(GPU, model_options=GPU.model_options | TINY) if context.rehearsal else GPU
    recipes, native = context.pick(
        smoke=([SMOKE], True),
        cpu=([CPU], False),
        gpu=([context.sized(gpu)], False),
        full=([FULL, longer], True),
    )
    jobs = [partial(_predict, context, recipe, native) for recipe in recipes]
    if context.scale != "gpu":
        return list(jobs)
    short = recipes[0].shortened(max(recipes[0].steps // 10, 2))  # a result within a minute
    return after_the_first(1, [partial(_predict, context, short, native, FORMATS[:1]), *jobs])


def _data(context: Context) -> Text:
    if context.tiny:
        return context.text()
    if context.data is None:
        raise InputError("study 'gpt2' needs a corpus: name its folder with --data")
    return corpus(context.data)


def _model(context: Context, recipe: Recipe, data: Text) -> nn.Module:
    torch.manual_seed(recipe.seed)
    return (LibraryGPT2 if context.scale == "cpu" else GPT2)(data.classes, **recipe.model_options)


def _predict(
    context: Context, base: Recipe, native: bool, fp8_formats: Sequence[str] = FORMATS
) -> list[Job]:
    """Replay one fp32 run for every format and rounding. Return the jobs of the real runs."""
    formats = [*fp8_formats, "bf16"] if native else list(fp8_formats)
    prefix, data = f"steps={base.steps}", _data(context)

    def compute(resume: Resume) -> Result:
        trace, model = resume.folder / "trace", _model(context, base, data)
        record = {"formats": formats[:1], "path": trace, "sample": SAMPLE}
        run = train(base, data, device=context.device, model=model, record=[record], resume=resume)
        with ThreadPoolExecutor() as pool:
            projected = pool.submit(ulpfreeze.predict, trace, formats)
            carried = {
                rounding: pool.submit(
                    ulpfreeze.predict, trace, formats, "carried", rounding=rounding
                )
                for rounding in ROUNDINGS
            }
        predicted = {
            "projected": {fmt: _shares(projected.result()[fmt].tensors) for fmt in formats}
        }
        for rounding, prediction in carried.items():
            predicted[f"carried-{rounding}"] = {
                fmt: _shares(result.tensors)
                | {"never_moved_share": downsampled(result.never_moved_share, POINTS)}
                for fmt, result in prediction.result().items()
            }
        return run.summary() | {"predicted": predicted}

    config = {"recipe": base, "formats": formats, "sample": SAMPLE}
    context.resumable(f"predicted-{prefix}", compute, config=config, data=data)
    context = context.after(f"predicted-{prefix}")
    real = {
        f"{fmt}-{rounding}": (replace(base, storage=fmt, rounding=rounding), "")
        for fmt in fp8_formats
        for rounding in ROUNDINGS
    }
    if native:
        real |= {f"{fmt}-native": (base, fmt) for fmt in FP8}
        real["bf16-native"] = replace(base, storage="bf16", dtype="bfloat16"), ""
    return [
        partial(_measure, context, f"{prefix}-{name}", recipe, fp8 or None)
        for name, (recipe, fp8) in real.items()
    ]


def _measure(context: Context, name: str, recipe: Recipe, fp8: str | None) -> None:
    data = _data(context)

    def compute(resume: Resume) -> Result:
        model = MovementTracker(_model(context, recipe, data), recipe.steps, fp8)
        run = train(
            recipe,
            data,
            device=context.device,
            model=model,
            after_step=lambda step, _: model.update(step),
            resume=resume,
        )
        unchanged, never_moved = (downsampled(curve, POINTS) for curve in model.shares())
        counted = _shares(run.low_precision.measured().tensors) if run.low_precision else {}
        measured = {"unchanged_share": unchanged} | counted | {"never_moved_share": never_moved}
        return run.summary() | {"measured": measured}

    context.resumable(f"measured-{name}", compute, config={"recipe": recipe, "fp8": fp8}, data=data)


def _shares(tensors: dict[str, Any]) -> Result:
    dense = [part for name, part in tensors.items() if not name.endswith(EMBEDDINGS)]
    return {
        "unchanged_share": downsampled(_mean_share(tensors.values()), POINTS),
        "dense_unchanged_share": downsampled(_mean_share(dense), POINTS),
    }


def _mean_share(tensors: Collection[Any]) -> np.ndarray:
    """The share that each step leaves unchanged: the frozen share, under nearest rounding."""
    curves = [t.frozen_share if t.unchanged_share is None else t.unchanged_share for t in tensors]
    return np.average(curves, axis=0, weights=[t.size for t in tensors])
