"""What `ulpfreeze run` adds to a training step."""

from __future__ import annotations

from functools import partial

from validation.context import Context
from validation.speed import script, watched
from validation.studies.speed import TINY_GPT2

BENCHMARK = True


def run(context: Context) -> None:
    if context.scale == "gpu":
        steps, tokens, options = (3, 8, TINY_GPT2) if context.rehearsal else (256, 8192, {})
        name, timed = "script", partial(script.watched_run, context.text())
    else:
        # 64 steps are one window and one gap. Later gaps are longer, so these steps cost the most.
        steps, tokens, options = context.pick(smoke=(2, 8, TINY_GPT2), cpu=(64, 128, {}))
        name, timed = "gpt2", partial(watched.overhead)
    compute = partial(timed, steps, tokens, context.device, **options)
    result = context.run(f"{context.device}-{name}", compute, config={"tokens": tokens})
    print(f"watching: {result}")
