"""Megatron-LM, which saves a low-precision model, and fp32 master weights with the optimizer."""

import re
from pathlib import Path

from ulpfreeze.checkpoints.checkpoint import RawCheckpoint
from ulpfreeze.checkpoints.files.dcp import open_dcp
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import LazyTensor
from ulpfreeze.support.files import read_json

_MASTER = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(?:fp32_)?param\.(.+)")


def read(folder: Path) -> RawCheckpoint | None:
    marker = folder / "metadata.json"
    sharded = marker.exists() and (folder / ".metadata").exists()
    sharded = sharded and "sharded_backend" in read_json(marker)
    older = marker.exists() and (folder / "common.pt").exists()
    if not (sharded or older or any(folder.glob("mp_rank_*/model_optim_rng.pt"))):
        return None
    entries = open_dcp(folder).items() if sharded else ()
    masters = {m[1]: t for name, t in entries if (m := _MASTER.fullmatch(str(name)))}
    # Check the dtype: under one of Megatron's options these entries hold only the low 16 bits.
    if masters and all(
        isinstance(t, LazyTensor) and t.dtype == "float32" for t in masters.values()
    ):
        note = "Only Megatron's fp32 master weights are read, without its optimizer state."
        return RawCheckpoint(folder, masters, notes=[note])
    raise InputError(
        f"{folder} is a Megatron checkpoint that does not store its fp32 master weights by name, "
        "and its model is only their low-precision copy. Save with "
        "--dist-ckpt-optim-fully-reshardable, export the master weights as one float32 state dict "
        "for each step, or use ulpfreeze.record."
    )
