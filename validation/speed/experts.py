"""The commands on the same weights in few tensors and in many, as a mixture of experts has them."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from validation.speed.commands import CURRENT, Checkouts, time_command

LR = 2e-5
_STEPS = (100, 200, 300)
_SCHEDULE = "--lr", LR, "--steps", 1000
_MAX_FOR_OTHER_COMMITS = 10_000  # tensors; with more, they run out of memory


def many_tensors(
    size: int, counts: list[int], repeats: int, checkouts: Checkouts
) -> dict[str, Any]:
    found = {}
    for count in counts:
        timed = checkouts if count <= _MAX_FOR_OTHER_COMMITS else {CURRENT: checkouts[CURRENT]}
        with tempfile.TemporaryDirectory() as name:
            _save_runs(folder := Path(name), size, count)
            commands = {
                "preflight": ["preflight", folder / "weights/step_100.safetensors", *_SCHEDULE],
                "predict, weights": ["predict", folder / "weights", *_SCHEDULE],
                "predict, state": ["predict", folder / "state"],
                "predict, every step": ["predict", folder / "every"],
            }
            found[count] = {
                kind: time_command(arguments, timed, repeats)
                for kind, arguments in commands.items()
            }
    return {"weights": size, "tensors": found}


def _save_runs(folder: Path, size: int, count: int) -> None:
    """Save three checkpoints in each form. The weights walk as Adam moves them on noise."""
    rng = np.random.default_rng(0)
    names = [f"layers.{i // 100}.mlp.experts.{i % 100}.weight" for i in range(count - 1)]
    names.append("layers.0.attn.weight")

    def noise(scale: float) -> np.ndarray:
        return rng.standard_normal((count, size // count // 20, 20), np.float32) * scale

    def tensors(values: np.ndarray) -> dict[str, torch.Tensor]:
        return dict(zip(names, map(torch.tensor, values), strict=True))

    for part in ("weights", "state", "every"):
        (folder / part).mkdir()
    weights = each_step = noise(0.02)
    for index, step in enumerate(_STEPS):
        save_file(tensors(each_step), folder / f"every/step_{index}.safetensors")
        each_step, weights = each_step + noise(0.23 * LR), weights + noise(10 * LR)
        save_file(model := tensors(weights), folder / f"weights/step_{step}.safetensors")
        optimizer = torch.optim.Adam(model.values(), LR)  # which saves no names, as is usual
        for p, exp_avg in zip(model.values(), tensors(noise(0.23)).values(), strict=True):
            optimizer.state[p] = {
                "step": torch.tensor(float(step)),
                "exp_avg": exp_avg,
                "exp_avg_sq": torch.full_like(p, 1 - 0.999**step),
            }
        saved = {"model": model, "optimizer": optimizer.state_dict()}
        torch.save(saved, folder / f"state/step_{step}.pt")
