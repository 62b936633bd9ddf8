"""What `ulpfreeze run` adds to GPT-2's training step. This module is also the training script."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ulpfreeze import Prediction
from validation.commands import CHECKOUT
from validation.gpt2 import GPT2
from validation.loop import loss


def overhead(steps: int, tokens: int, device: str, **options: Any) -> dict[str, float]:
    """Time the script under the command, and a few steps of it alone for the baseline."""

    def timed(steps: int, *prefix: str) -> dict[str, float]:
        arguments = json.dumps([steps, tokens, device, options])
        command = [*prefix, sys.executable, "-m", __name__, arguments]
        times: dict[str, float] = json.loads(subprocess.check_output(command, cwd=CHECKOUT))
        return times

    with TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        watched = timed(steps, sys.executable, "-m", "ulpfreeze", "run", "--out", str(out), "--")
        Prediction.load(out)  # it exists only if the steps were watched
    alone = timed(min(steps, 5))
    added = watched["hooks_ms"] - alone["hooks_ms"]
    return watched | {"steps": steps, "added_ms": added, "share": added / watched["step_ms"]}


def _train(steps: int, tokens: int, device: str, options: dict[str, Any]) -> dict[str, float]:
    """The watcher's hooks are global, so they run outside the optimizer's own, which mark the time.

    This way the variation in a step's own time does not hide them.
    """
    model = GPT2(**options).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    marks: list[float] = []

    def mark(*_: object) -> None:
        marks.append(time.perf_counter())

    optimizer.register_step_pre_hook(mark)
    optimizer.register_step_post_hook(mark)
    start = time.perf_counter()
    for _ in range(steps):
        batch = torch.randint(100, (max(1, tokens // 1024), min(tokens, 1024)), device=device)
        loss(model(batch), batch).backward()
        mark()
        optimizer.step()
        mark()
        optimizer.zero_grad()
    if device == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    hooks = 1e3 * torch.tensor(marks, dtype=torch.float64).view(steps, 2, 2).diff().sum((1, 2))
    return {
        "step_ms": (1e3 * seconds - float(hooks.sum())) / steps,
        "hooks_ms": float(hooks.mean()),
        "longest_hooks_ms": float(hooks.max()),
    }


if __name__ == "__main__":
    print(json.dumps(_train(*json.loads(sys.argv[1]))))
