from __future__ import annotations

from pathlib import Path

from ulpfreeze.errors import InputError


def read(folder: Path) -> None:
    if any(folder.glob("*_model_states.pt")):
        raise InputError(f"{folder} is a DeepSpeed checkpoint. Convert it with zero_to_fp32.py.")
