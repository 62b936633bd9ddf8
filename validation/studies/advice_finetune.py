"""Whether following the advice closes the loss gap of a bf16 fine-tuning of distilgpt2."""

from __future__ import annotations

from dataclasses import replace

from validation.context import Context
from validation.studies._advised import try_advice
from validation.studies.preflight import MODEL, RECIPE, _Logits, _model, _tokenized

FINE_TUNING = replace(RECIPE, storage=None, eval_size=32)


def run(context: Context) -> None:
    recipe = context.pick(
        smoke=replace(FINE_TUNING, model="an untrained GPT-2", steps=4, context=8),
        cpu=FINE_TUNING,
        full=replace(FINE_TUNING, steps=500, batch=16, context=512, eval_size=256),
    )
    text = context.text()
    data = _tokenized(context, text) if recipe.model == MODEL else text
    formats: dict[str, tuple[str, ...]] = {"bf16": ()}
    context.summarize(
        try_advice(context, "lr=2e-5", recipe, data, formats, lambda: _Logits(_model(recipe, data)))
    )
