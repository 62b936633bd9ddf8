"""What `record` adds to a training step."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ulpfreeze
from ulpfreeze.demo.run import Training
from validation.gpt2 import GPT2
from validation.loop import loss
from validation.speed.timing import medians


def _overhead(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    step: Callable[[int], None],
    steps: int,
) -> dict[str, float]:
    """Time the recorder's hooks, by registering timing hooks before and after them.

    This way the variation in a step's own time does not hide them. The mean includes the counting,
    which is done in batches.
    """
    marks: list[float] = []

    def mark(*_: Any) -> None:
        marks.append(time.perf_counter())

    def add_marks() -> list[Any]:
        return [optimizer.register_step_pre_hook(mark), optimizer.register_step_post_hook(mark)]

    with tempfile.TemporaryDirectory() as folder:
        handles = add_marks()
        with ulpfreeze.record(model, optimizer, path=Path(folder, "trace")) as recording:
            handles += add_marks()
            step(1)
            recording.latest()  # loads the kernels
            marks.clear()
            start = time.perf_counter()
            for number in range(2, steps + 2):
                step(number)
            mark()
            recording.latest()
            mark()
    for handle in handles:
        handle.remove()
    added = sum(marks[1::2]) - sum(marks[::2])
    plain = marks[-1] - start - added
    return {
        "step_ms": 1e3 * plain / steps,
        "record_ms": 1e3 * added / steps,
        "share": added / plain,
    }


def on_the_demo(steps: int) -> dict[str, float]:
    training = Training(steps + 1, seed=0)
    return _overhead(training.model, training.optimizer, training.step, steps)


def _whole_runs(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    step: Callable[[int], None],
    steps: int,
) -> dict[str, float]:
    """Time runs with and without a recording, alternately, and synchronize only at their ends.

    On a GPU the recorder's host work can overlap the device's, which `_overhead` would prevent.
    """

    def plain() -> None:
        for number in range(steps):
            step(number)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def recorded() -> None:
        with tempfile.TemporaryDirectory() as folder:
            with ulpfreeze.record(model, optimizer, path=Path(folder, "trace")) as recording:
                plain()
            recording.latest()

    seconds = medians({"plain": plain, "recorded": recorded}, repeats=3)
    added = seconds["recorded"] - seconds["plain"]
    return {
        "steps": steps,
        "step_ms": 1e3 * seconds["plain"] / steps,
        "record_ms": 1e3 * added / steps,
        "share": added / seconds["plain"],
    }


def on_gpt2(steps: int, tokens: int, device: str, **options: Any) -> dict[str, float]:
    model = GPT2(**options).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(_: int) -> None:
        batch = torch.randint(100, (max(1, tokens // 1024), min(tokens, 1024)), device=device)
        loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    measure = _whole_runs if device == "cuda" else _overhead
    return {"tokens": tokens, **measure(model, optimizer, step, steps)}
