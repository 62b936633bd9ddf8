"""What `ulpfreeze run` adds to a training step."""

from __future__ import annotations

from functools import partial

from validation.context import Context
from validation.speed import watched
from validation.studies.speed import TINY_GPT2

BENCHMARK = True


def run(context: Context) -> None:
    # 64 steps are one window and one gap. Later gaps are longer, so these steps cost the most.
    steps, tokens, options = context.pick(smoke=(2, 8, TINY_GPT2), cpu=(64, 128, {}))
    timed = partial(watched.overhead, steps, tokens, context.device, **options)
    result = context.run(f"{context.device}-gpt2", timed, config={"tokens": tokens})
    print(f"watching: {result}")
