"""The speed of the replay and of the recorder. Run it on a quiet machine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from validation.context import Context, Result
from validation.jobs import Job
from validation.speed import arrays, experts, files, recorder
from validation.speed.device import resident
from validation.speed.timing import THREADS

BENCHMARK = True
TINY_GPT2: dict[str, Any] = {"n_layer": 1, "n_embd": 24, "classes": 128}
TINY_LIBRARY_GPT2 = {
    "n_layer": 1,
    "n_embd": 24,
    "vocab_size": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def run(context: Context) -> list[Job]:
    context.pick(smoke=True, cpu=True, gpu=True)  # raises at any other scale
    return [partial(_time, context, name) for name in _parts(context)]


def _time(context: Context, name: str) -> None:
    config = {"coordinates": _size(context), "threads": THREADS, "repeats": _repeats(context)}
    result = context.run(f"{context.device}-{name}", _parts(context)[name], config=config)
    print(f"speed: {name}: {result}")


def _size(context: Context) -> int:
    return 1 << 16 if context.tiny else 3 << 25


def _repeats(context: Context) -> int:
    return 1 if context.tiny else 5


def _parts(context: Context) -> dict[str, Callable[[], Result]]:
    tiny, device, size, repeats = context.tiny, context.device, _size(context), _repeats(context)
    model = TINY_GPT2 if tiny else {}
    tokens = 16 if tiny else 128 if device == "cpu" else 8192
    steps = 2 if tiny else 16 if device == "cpu" else 128
    anywhere: dict[str, Callable[[], Result]] = {
        "record-gpt2": partial(
            recorder.on_gpt2, steps, tokens, device, autocast=device != "cpu", **model
        ),
    }
    if device != "cpu" or tiny:  # a tiny run takes this path through plain torch
        anywhere = {"resident": partial(resident, 4 * size, repeats, device, not tiny), **anywhere}
    if context.scale == "gpu":
        return anywhere
    library = TINY_LIBRARY_GPT2 if tiny else {}
    parts = anywhere | {
        "checkpoints": partial(
            files.checkpoints, 2 if tiny else 10, min(repeats, 3), device, **library
        )
    }
    if device != "cpu":
        return parts
    return {
        "one-step": partial(arrays.one_step, size, repeats, compile_too=not tiny),
        "other-shapes": partial(arrays.other_shapes, size, repeats),
        "many-tensors": partial(
            experts.many_tensors,
            *((10_000, [100]) if tiny else (10**7, [100, 10_000, 50_000])),
            min(repeats, 3),
        ),
        **parts,
        "record-demo": partial(recorder.on_the_demo, 3 if tiny else 1000),
        "start-up": partial(files.start_up, repeats),
    }
