"""The speed of the replay and of the recorder. Run it on a quiet machine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from validation.context import Context, Result
from validation.speed import arrays, files, recorder
from validation.speed.device import resident
from validation.speed.timing import THREADS

BENCHMARK = True
TINY_GPT2 = {"n_layer": 1, "n_embd": 24, "vocab_size": 128, "bos_token_id": 0, "eos_token_id": 0}


def run(context: Context) -> None:
    smoke, device = context.scale == "smoke", context.device
    size, repeats, model = (1 << 16, 1, TINY_GPT2) if smoke else (3 << 25, 5, {})
    tokens = 16 if smoke else 128 if device == "cpu" else 8192
    parts: dict[str, Callable[[], Result]] = {
        "checkpoints": partial(
            files.checkpoints, 2 if smoke else 10, min(repeats, 3), device, **model
        ),
        "record-gpt2": partial(recorder.on_gpt2, 2 if smoke else 16, tokens, device, **model),
    }
    if device != "cpu" or smoke:  # a smoke run takes this path through plain torch
        parts = {"resident": partial(resident, 4 * size, repeats, device, not smoke), **parts}
    if device == "cpu":
        parts = {
            "one-step": partial(arrays.one_step, size, repeats, compile_too=not smoke),
            "other-shapes": partial(arrays.other_shapes, size, repeats),
            **parts,
            "record-demo": partial(recorder.on_the_demo, 3 if smoke else 1000),
            "start-up": partial(files.start_up, repeats),
        }
    config = {"coordinates": size, "threads": THREADS, "repeats": repeats}
    context.summarize(
        {
            name: context.run(f"{device}-{name}", part, config=config)
            for name, part in parts.items()
        },
        f"{device}-summary",
    )
