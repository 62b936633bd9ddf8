"""`predict` on checkpoints with Adam's state, and the time that commands take to start."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

import ulpfreeze
from validation.speed.arrays import walk
from validation.speed.timing import medians, read


def gpt2(**options: int) -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**options))


def _read_mapped(paths: list[Path]) -> None:
    for path in paths:
        read(np.memmap(path, np.int32, "r", shape=path.stat().st_size // 4))


def _read_files(paths: list[Path]) -> None:
    buffer = bytearray(1 << 22)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _from_disk(paths: list[Path], call: Callable[[list[Path]], object]) -> float:
    """The seconds of one call, after the files have been dropped from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    call(paths)
    return time.perf_counter() - start


def checkpoints(count: int, repeats: int, device: str, **options: int) -> dict[str, Any]:
    """Seconds for one checkpoint and for `count`. The gradients are random."""
    model = gpt2(**options)
    optimizer = torch.optim.AdamW(model.named_parameters(), 1e-4, fused=True)
    schedule = ulpfreeze.Schedule(1e-4, 100 * count, "constant")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"step_{100 * (i + 1)}.pt") for i in range(count)]
        for i, path in enumerate(paths):
            for p in model.parameters():
                p.grad = torch.randn_like(p) if i < 2 else p.grad
            optimizer.step()
            for state in optimizer.state.values():
                state["step"].fill_(100 * (i + 1))
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        del model, optimizer
        predict = partial(ulpfreeze.predict, schedule=schedule, device=device)
        if (evidence := predict(paths[:1]).evidence) != "optimizer-state":
            raise AssertionError(f"the checkpoints gave the evidence {evidence}")
        work: dict[str, Any] = {
            "read": partial(_read_files, paths),
            "read mapped": partial(_read_mapped, paths),
            "predict": partial(predict, paths),
            "predict one": partial(predict, paths[:1]),
        }
        size = sum(path.stat().st_size for path in paths)
        seconds = medians(work, repeats)
        if hasattr(os, "posix_fadvise"):
            seconds["read from disk"] = _from_disk(paths, _read_files)
            seconds["predict from disk"] = _from_disk(paths, predict)
        return {"checkpoints": count, "bytes": size, **seconds}


def start_up(repeats: int) -> dict[str, float]:
    """Seconds for whole commands, once the kernels are in Numba's cache."""
    with tempfile.TemporaryDirectory() as folder:
        for step, w in enumerate(walk(10, 10_000)):
            save_file({"w": w}, Path(folder, f"step_{step}.safetensors"))
        command = [sys.executable, "-m", "ulpfreeze"]
        run = partial(subprocess.run, check=True, capture_output=True)
        return medians(
            {
                "--help": partial(run, [*command, "--help"]),
                "predict": partial(run, [*command, "predict", folder]),
            },
            repeats,
        )
