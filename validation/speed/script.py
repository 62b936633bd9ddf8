"""`ulpfreeze run` on a plain script that trains GPT-2 in bf16. This module is also that script."""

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
from validation.data import Text
from validation.gpt2 import GPT2
from validation.loop import loss


def watched_run(text: Text, steps: int, tokens: int, device: str, **options: Any) -> dict[str, Any]:
    """Run the script alone and under the command. Return the times, the losses and the verdict."""
    with TemporaryDirectory() as folder:
        data, out = Path(folder, "tokens.pt"), Path(folder, "result.json")
        torch.save(text.train, data)
        arguments = json.dumps([str(data), steps, tokens, device, options])
        script = [sys.executable, "-m", __name__, arguments]
        watching = [sys.executable, "-m", "ulpfreeze", "run", "--out", str(out), "--"]
        alone, watched = (
            json.loads(subprocess.check_output(command, cwd=CHECKOUT))
            for command in (script, [*watching, *script])
        )
        result = Prediction.load(out)["bf16"]
    return {
        "steps": steps,
        "tokens": tokens,
        "alone": alone,
        "watched": watched,
        "share": watched["step_ms"] / alone["step_ms"] - 1,
        "delivered_progress": result.delivered_progress,
        "harm": result.harm,
    }


def _train(
    data: str, steps: int, tokens: int, device: str, options: dict[str, Any]
) -> dict[str, float]:
    """Like most scripts, this one reads the loss at every step, which waits for the device."""
    torch.manual_seed(0)
    text, length = torch.load(data).long(), min(tokens, 1024)
    model = GPT2(**options).to(device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    losses, times = [], []
    for _ in range(steps):
        starts = torch.randint(len(text) - length - 1, (tokens // length, 1))
        batch = text[starts + torch.arange(length + 1)].to(device)
        value = loss(model(batch[:, :-1]), batch[:, 1:])
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
        times.append(time.perf_counter())
    # From the end of the first step, which loads the kernels.
    return {"step_ms": 1e3 * (times[-1] - times[0]) / (steps - 1), "last_loss": losses[-1]}


if __name__ == "__main__":
    print(json.dumps(_train(*json.loads(sys.argv[1]))))
