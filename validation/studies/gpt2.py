"""GPT-2 with its matrices on an fp8 grid: shares, never-moved shares and validation loss.

The `cpu` scale cuts the batch and the steps, not the model. The `smoke` model is a tiny one.
"""

from __future__ import annotations

import tempfile
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, nn

import ulpfreeze
from ulpfreeze.errors import InputError
from validation.context import Context, Result
from validation.corpus import corpus
from validation.data import Text
from validation.loop import train
from validation.recipes import Recipe
from validation.studies._freeze import thinned
from validation.watched import FP8, Watched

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
TINY = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64}
SMOKE = replace(CPU, model_options=TINY, steps=4, warmup=1, eval_every=2, eval_size=2)

FORMATS = ("e5m2", "e4m3:scaled", "e4m3")
ROUNDINGS: Final = ("nearest", "stochastic")
SAMPLE = 4096  # coordinates followed in each tensor, and more in the largest
POINTS = 300
EMBEDDINGS = ("wte.weight", "wpe.weight")


class GPT2(nn.Module):
    """transformers' GPT-2, newly initialized and without dropout: 124M parameters by default."""

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__()
        from transformers import GPT2Config, GPT2LMHeadModel

        off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        unused = dict.fromkeys(("bos_token_id", "eos_token_id"))
        self.gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=classes, **off, **unused, **options))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gpt2(tokens, use_cache=False).logits


def run(context: Context) -> None:
    longer = replace(FULL, steps=10_000, eval_every=500)
    recipes, native = context.pick(
        smoke=([SMOKE], True), cpu=([CPU], False), full=([FULL, longer], True)
    )
    if context.scale == "smoke":
        data = context.text()
    elif context.data is None:
        raise InputError("study 'gpt2' needs a corpus: name its folder with --data")
    else:
        data = corpus(context.data)
    for base in recipes:
        formats, prefix = [*FORMATS, *["bf16"] * native], f"steps={base.steps}"
        predict = partial(_predict, context, base, data, formats)
        config = {"recipe": base, "formats": formats, "sample": SAMPLE}
        context.run(f"predicted-{prefix}", predict, config=config, data=data)
        for fmt in FORMATS:
            for rounding in ROUNDINGS:
                stored = replace(base, storage=fmt, rounding=rounding)
                _measure(context, f"{prefix}-{fmt}-{rounding}", stored, data)
        if native:
            for fmt in FP8:
                _measure(context, f"{prefix}-{fmt}-native", base, data, fmt)
            bf16 = replace(base, storage="bf16", dtype="bfloat16")
            _measure(context, f"{prefix}-bf16-native", bf16, data)


def _model(recipe: Recipe, data: Text) -> nn.Module:
    torch.manual_seed(recipe.seed)
    return GPT2(data.classes, **recipe.model_options)


def _predict(context: Context, recipe: Recipe, data: Text, formats: list[str]) -> Result:
    """One fp32 run, replayed for every format and rounding."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "gpt2.ulptrace")
        record = {"formats": formats[:1], "path": trace, "sample": SAMPLE}
        run = train(recipe, data, device=context.device, model=_model(recipe, data), record=record)
        projected = ulpfreeze.predict(trace, formats)
        carried = {r: ulpfreeze.predict(trace, formats, "carried", rounding=r) for r in ROUNDINGS}
    predicted = {"projected": {fmt: _shares(projected[fmt].tensors) for fmt in formats}}
    for rounding, prediction in carried.items():
        predicted[f"carried-{rounding}"] = {
            fmt: _shares(result.tensors)
            | {"never_moved_share": thinned(result.never_moved_share, POINTS)}
            for fmt, result in prediction.items()
        }
    return run.summary() | {"predicted": predicted}


def _measure(
    context: Context, name: str, recipe: Recipe, data: Text, fp8: str | None = None
) -> None:
    resume = context.folder / f"measured-{name.replace(':', '_')}.resume"

    def compute() -> Result:
        if context.rerun:
            resume.unlink(missing_ok=True)
        model = Watched(_model(recipe, data), recipe.steps, fp8)
        run = train(
            recipe,
            data,
            device=context.device,
            model=model,
            after_step=lambda step, _: model.note(step),
            resume=resume,
        )
        unchanged, never_moved = (thinned(curve, POINTS) for curve in model.shares())
        counted = _shares(run.low_precision.measured().tensors) if run.low_precision else {}
        measured = {"unchanged_share": unchanged} | counted | {"never_moved_share": never_moved}
        return run.summary() | {"measured": measured}

    context.run(f"measured-{name}", compute, config={"recipe": recipe, "fp8": fp8}, data=data)
    resume.unlink(missing_ok=True)


def _shares(tensors: dict[str, Any]) -> Result:
    dense = [part for name, part in tensors.items() if not name.endswith(EMBEDDINGS)]
    return {
        "unchanged_share": thinned(_mean_share(tensors.values()), POINTS),
        "dense_unchanged_share": thinned(_mean_share(dense), POINTS),
    }


def _mean_share(tensors: Collection[Any]) -> np.ndarray:
    """The share that each step leaves unchanged: the frozen share, under nearest rounding."""
    curves = [t.frozen_share if t.unchanged_share is None else t.unchanged_share for t in tensors]
    return np.average(curves, axis=0, weights=[t.size for t in tensors])
