"""Timing `predict` on arrays in memory, against a plain read and against other libraries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import ulpfreeze
from validation.speed import peers
from validation.speed.timing import medians, read

MANTISSA_FORMATS = [f"m{m}" for m in range(1, 24)]
_SLOW_SHARE = 16  # the slow NumPy libraries get 1/16 of the array, and their time is scaled up


def walk(steps: int, size: int) -> np.ndarray:
    w = np.random.default_rng(0).standard_normal((steps + 1, size), np.float32)
    w[0] *= 0.02
    w[1:] *= 1e-4
    return np.cumsum(w, axis=0, out=w)


def frozen(w: Any, device: str = "cpu") -> int:
    result = ulpfreeze.predict(w, device=device)["bf16"]
    return round(result.frozen_share.sum() * result.size)


def check_same_count(name: str, theirs: object, ours: int) -> None:
    if int(theirs) != ours:  # type: ignore[call-overload]
        raise AssertionError(f"{name} counts {theirs} frozen weights, but ulpfreeze counts {ours}")


def one_step(size: int, repeats: int, compile_too: bool) -> dict[str, Any]:
    """Seconds for two rows of `size` float32 weights. Every count is checked first."""
    w = walk(1, size)
    pair, ours, few = torch.from_numpy(w), frozen(w), w[:, : size // _SLOW_SHARE].copy()
    in_torch = {"torch casts": peers.by_casts, **(peers.compiled() if compile_too else {})}
    for name, count in in_torch.items():
        check_same_count(name, count(*pair), ours)
    for name, rounded in peers.rounders().items():
        check_same_count(name, peers.by_rounder(rounded, few), frozen(few))
    swept = ulpfreeze.predict(w, MANTISSA_FORMATS)["m7"]
    check_same_count("the sweep", round(swept.frozen_share[0] * size), ours)

    work: dict[str, Callable[[], object]] = {"read": partial(read, w)}
    for name in ("bf16", "fp16", "e4m3", "e5m2"):
        work[name] = partial(ulpfreeze.predict, w, name)
    work["those four at once"] = partial(ulpfreeze.predict, w, ["bf16", "fp16", "e4m3", "e5m2"])
    general = {
        name: partial(ulpfreeze.predict, w, name)
        for name in ("e4m3:scaled", "mxfp8", "nvfp4:scaled")
    }
    work |= general | {"carried": partial(ulpfreeze.predict, w, "bf16", "carried")}
    seconds = medians(work, 3 * repeats)
    seconds |= medians({name: partial(count, *pair) for name, count in in_torch.items()}, repeats)
    slow = {name: partial(peers.by_rounder, each, few) for name, each in peers.rounders().items()}
    return seconds | {name: time * _SLOW_SHARE for name, time in medians(slow, 1).items()}


def other_shapes(size: int, repeats: int) -> dict[str, Any]:
    """Time the same amount of work in other shapes, and ten times the steps."""
    found = {}
    for name, steps, width in (
        ("a power of two", 1, 1 << size.bit_length()),
        ("4 steps", 4, size // 16),
        ("40 steps", 40, size // 16),
        ("few coordinates", size // 512, 64),
    ):
        w = walk(steps, width)
        work: dict[str, Any] = {"read": partial(read, w), "bf16": partial(ulpfreeze.predict, w)}
        found[name] = {"shape": w.shape, **medians(work, 3 * repeats)}
    return found
