"""Megatron-LM's folders are recognized, not read."""

from __future__ import annotations

from pathlib import Path

from ulpfreeze.errors import InputError


def read(folder: Path) -> None:
    if any(folder.glob("mp_rank_*/model_optim_rng.pt")) or (
        (folder / "common.pt").exists() and (folder / "metadata.json").exists()
    ):
        raise InputError(
            f"{folder} is a Megatron checkpoint, which cannot be read: its weights are the "
            "low-precision working copy, and the fp32 masters lie in the optimizer's shards. "
            "Export the masters as one float32 state dict a step, or use ulpfreeze.record."
        )
