"""The speed of the commands, of the replay and of the recorder. Run it on a quiet machine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from validation.context import Context, Result
from validation.jobs import Job, after_the_first
from validation.speed import arrays, experts, files, recorder, sweep
from validation.speed.commands import Checkouts, checkouts_of
from validation.speed.device import resident, resident_peers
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
    return after_the_first(2, [partial(_time, context, name) for name in _parts(context, {})])


def _time(context: Context, name: str) -> None:
    config = {"coordinates": _size(context), "threads": THREADS, "repeats": _repeats(context)}
    with checkouts_of(context.against) as checkouts:
        timed = _parts(context, checkouts)[name]
        result = context.run(f"{context.device}-{name}", timed, config=config)
    print(f"speed: {name}: {result}")


def _size(context: Context) -> int:
    return 1 << 16 if context.tiny else 3 << 25


def _repeats(context: Context) -> int:
    return 1 if context.tiny else 5


def _parts(context: Context, checkouts: Checkouts) -> dict[str, Callable[[], Result]]:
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
        anywhere = {
            "resident": partial(resident, 4 * size, repeats, device),
            **anywhere,
            "resident-peers": partial(resident_peers, 4 * size, repeats, device, not tiny),
        }
    if context.scale == "gpu":
        return anywhere
    library = TINY_LIBRARY_GPT2 if tiny else {}
    reruns = 0 if tiny else repeats  # of each command
    count = 2 if tiny else 10
    parts = anywhere | {
        "checkpoints": partial(files.checkpoints, count, reruns, device, checkouts, **library)
    }
    if device != "cpu":
        return parts
    weights, counts = (4000, [10]) if tiny else (4_000_000, [100, 10_000, 50_000])
    return {
        "one-step": partial(arrays.one_step, size, repeats, compile_too=not tiny),
        "sweep": partial(sweep.one_step, size, reruns, checkouts),
        "other-shapes": partial(arrays.other_shapes, size, repeats),
        "many-tensors": partial(experts.many_tensors, weights, counts, min(reruns, 3), checkouts),
        **parts,
        "record-demo": partial(recorder.on_the_demo, 3 if tiny else 1000),
        "record-host": partial(recorder.beside_a_device, *((2, 64) if tiny else (512, 4096))),
        "start-up": partial(files.start_up, reruns, checkouts),
    }
