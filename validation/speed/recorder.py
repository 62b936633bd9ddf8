"""What `record` adds to a training step."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import ulpfreeze
from ulpfreeze.demo.run import Training
from ulpfreeze.live import unsharded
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


def beside_a_device(steps: int, size: int) -> dict[str, dict[str, float]]:
    """Time the hooks when the host is idle during a step, as it is while a GPU works.

    The model has as many tensors as GPT-2, and with `size` weights in each a sample as large. A
    step is a pause as long as GPT-2's step on an H200, and an update of one tensor.
    """
    model = torch.nn.ParameterList(torch.randn(size // 32, 32) for _ in range(148))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    model[0].grad = torch.randn_like(model[0])

    def step(_: int) -> None:
        time.sleep(0.039)
        optimizer.step()

    found = {}
    for name, is_free in (("in the step", False), ("in the background", True)):
        with mock.patch.object(unsharded, "_host_is_free", return_value=is_free):
            found[name] = _overhead(model, optimizer, step, steps)
    return found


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
