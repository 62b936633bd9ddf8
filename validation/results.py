"""Results as small, versioned JSON files."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ulpfreeze
from ulpfreeze.errors import InputError

SCHEMA = 1
RESULTS = Path(__file__).resolve().parent.parent / "papers" / "results"


def to_json_types(value: Any, digits: int = 17) -> Any:
    """Convert to JSON types, with floats rounded to `digits`. NaN and infinity become null."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_json_types(item, digits) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_json_types(item, digits) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None
    return value


def save(path: Path, record: dict[str, Any]) -> None:
    """Write atomically, so that an interrupted run leaves no partial result."""
    fields = {"schema": SCHEMA, **record}
    lines = (
        f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'), allow_nan=False)}"
        for key, value in fields.items()
    )
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.tmp")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def load(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}): delete it to run it again") from None
    if not isinstance(record, dict) or record.get("schema") != SCHEMA:
        raise InputError(f"{path} is not a result of schema {SCHEMA}: delete it to run it again")
    return record


def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "ulpfreeze": ulpfreeze.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }


def hardware(device: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "cpu": next(models, platform.processor() or platform.machine()),
        "threads": torch.get_num_threads(),
    }
