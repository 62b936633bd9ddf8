"""`predict` on checkpoints with Adam's state, and the time that commands take to start."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file

import ulpfreeze
from validation.speed.arrays import walk
from validation.speed.commands import Checkouts, run_command, time_command


def gpt2(**options: int) -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**options))


def _read_files(paths: list[Path]) -> None:
    buffer = bytearray(1 << 22)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _from_disk(paths: list[Path], call: Callable[[], object]) -> float:
    """The seconds of one call, after the files have been dropped from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def checkpoints(
    count: int, repeats: int, device: str, checkouts: Checkouts, **options: int
) -> dict[str, Any]:
    """Time the command on `count` checkpoints, beside a plain read. The gradients are random."""
    model = gpt2(**options)
    optimizer = torch.optim.AdamW(model.named_parameters(), 1e-4, fused=True)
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
        predict = partial(ulpfreeze.predict, paths, device=device)
        if (evidence := predict().evidence) != "optimizer-state":
            raise AssertionError(f"the checkpoints gave the evidence {evidence}")
        arguments = ["predict", folder, *(["--device", device] if device != "cpu" else [])]
        read = partial(_read_files, paths)
        found: dict[str, Any] = {
            "checkpoints": count,
            "bytes": sum(path.stat().st_size for path in paths),
            "cache": time_command(arguments, checkouts, repeats, {"read": read, "call": predict}),
        }
        if hasattr(os, "posix_fadvise"):
            work: dict[str, Callable[[], object]] = {"read": read}
            work |= {name: partial(run_command, c, arguments) for name, c in checkouts.items()}
            # A virtual disk's speed varies widely, so every time is kept.
            rounds = [{n: _from_disk(paths, w) for n, w in work.items()} for _ in range(repeats)]
            found["disk"] = {name: [each[name] for each in rounds] for name in work if rounds}
        return found


def start_up(repeats: int, checkouts: Checkouts) -> dict[str, Any]:
    """Time commands that have next to no work, once the kernels are in Numba's cache."""
    with tempfile.TemporaryDirectory() as folder:
        for step, w in enumerate(walk(10, 10_000)):
            save_file({"w": w}, Path(folder, f"step_{step}.safetensors"))
        return {
            "--help": time_command(["--help"], checkouts, repeats),
            "predict": time_command(["predict", folder], checkouts, repeats),
        }
