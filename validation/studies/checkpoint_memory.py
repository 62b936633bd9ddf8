"""The memory of `ulpfreeze predict` on GPT-2 checkpoints with Adam's state, and of `export`.

One checkpoint is written, after a step on random gradients. The others are hard links to it.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ulpfreeze.errors import InputError
from validation.context import Context

BENCHMARK = True
_LR, _EVERY = 1e-4, 100


def run(context: Context) -> None:
    if not Path("/proc/self/status").exists():
        raise InputError("study 'checkpoint_memory' reads /proc: run it on Linux")
    sizes, counts = context.pick(
        smoke=({"n_embd": 12, "n_layer": 1}, [2]), cpu=({}, [10, 100]), full=({}, [10, 100])
    )
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        write(source, sizes)
        for count in counts:
            folder = linked(source, Path(scratch, f"run-of-{count}"), count)
            config = {"model": "GPT-2", "sizes": sizes, "checkpoints": count}
            result = context.run(f"checkpoints={count}", partial(_measure, folder), config=config)
            context.say(f"{count} checkpoints: {result['anonymous_bytes'] / 1e6:.0f} MB")
    for layers in context.pick(smoke=[1], cpu=[12, 120], full=[12, 120]):
        deep = sizes | {"n_layer": layers}
        config = {"model": "GPT-2", "sizes": deep}
        context.run(f"export-layers={layers}", partial(_export, deep), config=config)


def write(folder: Path, sizes: dict[str, int]) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**sizes))
    optimizer = torch.optim.AdamW(model.named_parameters(), _LR, fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")


def linked(source: Path, folder: Path, count: int) -> Path:
    steps = range(_EVERY, _EVERY * count + 1, _EVERY)
    log = [{"step": step, "learning_rate": _LR} for step in steps]
    for i, step in enumerate(steps, 1):
        (home := folder / f"checkpoint-{step}").mkdir(parents=True)
        for path in source.iterdir():
            os.link(path, home / path.name)
        state = {"global_step": step, "max_steps": steps[-1], "log_history": log[:i]}
        (home / "trainer_state.json").write_text(json.dumps(state))
    return folder


def _run(*arguments: object) -> tuple[dict[str, int], Any]:
    """A command's peak memory, and its JSON. The resident part includes the mapped files."""
    command = [sys.executable, "-m", "ulpfreeze", *map(str, arguments), "--json"]
    peaks = {"anonymous_bytes": 0, "resident_bytes": 0}
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for name, field in zip(peaks, ("RssAnon", "VmHWM"), strict=True):
                if found := re.search(rf"{field}:\s+(\d+) kB", status):
                    peaks[name] = max(peaks[name], int(found[1]) * 1024)
            time.sleep(0.01)
        output.seek(0)
        return peaks, json.load(output)


def _measure(folder: Path) -> dict[str, Any]:
    peaks, result = _run("predict", folder)
    if result["evidence"] != "optimizer-state":
        raise AssertionError(f"the checkpoints gave {result['evidence']}: {result['notes']}")
    shown = len(result["formats"]["bf16"]["steps"])
    return peaks | {"parameters": result["parameters"], "counted": shown}


def _export(sizes: dict[str, int]) -> dict[str, Any]:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**sizes))
    with tempfile.TemporaryDirectory() as scratch:
        base, tuned, out = (Path(scratch, name) for name in ("base", "tuned", "out"))
        model.save_pretrained(base)
        for parameter in model.parameters():
            parameter.data += 1e-5 * torch.randn_like(parameter)
        model.save_pretrained(tuned)
        del model
        start = time.perf_counter()
        peaks, result = _run("export", base, tuned, "--rounding", "stochastic", "--out", out)
        seconds = time.perf_counter() - start
    return peaks | {"parameters": result["formats"]["bf16"]["size"], "seconds": seconds}
