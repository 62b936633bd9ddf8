"""Counting on a device, beside its copy bandwidth and beside torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import ulpfreeze
from ulpfreeze.formats import get_formats
from ulpfreeze.kernels.tensors import count_tensors
from ulpfreeze.kernels.types import Segments
from validation.speed import peers
from validation.speed.arrays import agree, frozen, walk
from validation.speed.timing import medians

_CALLS = 10  # between waits, so that launching overlaps running


def resident(size: int, repeats: int, device: str, compile_too: bool) -> dict[str, Any]:
    """Seconds for two rows of `size` weights that are on the device already.

    The copy reads one row and writes another, so it moves as many bytes as a count reads.
    """
    w = walk(1, size)
    pair, ours = torch.from_numpy(w).to(device), frozen(w)
    count = partial(count_tensors, pair[:1], pair[1:], Segments.packed([size]))
    in_torch = {"torch casts": peers.by_casts, **(peers.compiled() if compile_too else {})}
    agree("the device", count(get_formats("bf16")).frozen.sum(), ours)
    agree("the device's sweep", count([], True).sweep[..., 6].sum(), ours)
    agree("predict on the device", frozen(w, device), ours)
    for name, theirs in in_torch.items():
        agree(name, theirs(*pair), ours)

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(_CALLS):
            call()
        if pair.is_cuda:
            torch.cuda.synchronize()

    work: dict[str, Callable[[], object]] = {
        "copy": partial(torch.empty_like(pair[0]).copy_, pair[0]),
        **{name: partial(count, get_formats(name)) for name in ("bf16", "fp16", "e4m3")},
        "m1 to m23": partial(count, [], True),
        **{name: partial(theirs, *pair) for name, theirs in in_torch.items()},
    }
    seconds = medians({name: partial(repeat, call) for name, call in work.items()}, repeats)
    from_host = {"predict from the host": partial(ulpfreeze.predict, w, device=device)}
    return {name: time / _CALLS for name, time in seconds.items()} | medians(from_host, repeats)
