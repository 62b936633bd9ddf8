"""The files through which watched processes report. They last only as long as the command."""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import write_atomically

VARIABLE = "ULPFREEZE_RUN"  # holds the folder's path
# Files whose presence says something. `boot` writes the first three.
PYTHON_STARTED, TORCH_IMPORTED, FAILED = "python", "torch", "failed"
OTHER_RANK, STOPPED, TRIAL, TRIAL_ERROR = "other-rank", "stopped", "trial.json", "trial-error"
_SETTINGS = "settings.json"


@dataclass(frozen=True)
class Settings:
    parent: int  # the process id of `ulpfreeze run`
    fix: bool = False
    trial: bool = False
    stop_after: int | None = None
    steps: int | None = None

    def write(self, folder: Path) -> None:
        write_atomically(folder / _SETTINGS, json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / _SETTINGS).read_bytes()))


@dataclass
class Status:
    """What one process has seen so far. Tensors and optimizers are keyed by numbers, as text."""

    steps: int = 0
    lrs: list[list[float]] = field(default_factory=list)  # [step, lr], thinned out in a long run
    # Each has `name`, `dtype`, `size` and `optimizer`.
    tensors: dict[str, StateDict] = field(default_factory=dict)
    # Each has `name`, `options`, `state_dtype`, `state_values` and `has_master`.
    optimizers: dict[str, StateDict] = field(default_factory=dict)
    model_dtype: str | None = None  # of trainable weights that no optimizer holds
    averages: list[str] = field(default_factory=list)  # 16-bit ones, which may stall
    running_stats: list[list] = field(default_factory=list)
    trainer: str | None = None
    planned_steps: int | None = None
    planned_lrs: list[list[float]] = field(default_factory=list)  # from the scheduler
    casts: list[list] = field(default_factory=list)  # [step, from, to]
    notes: list[str] = field(default_factory=list)
    windows: int = 0  # that it has begun to write
    failure: str | None = None  # why watching ended early

    def write(self, folder: Path, process: str) -> None:
        write_atomically(folder / f"{process}.status", json.dumps(vars(self)))


class SampledWindow(NamedTuple):
    """Sampled weights at the start of consecutive steps, with the tensors side by side."""

    first_step: int
    weights: np.ndarray  # (steps + 1, sampled weights)
    keys: list[str]
    dtypes: list[str]
    widths: list[int]
    uniform: list[int]  # how many of each tensor's weights are a uniform sample; the rest are small
    has_gradient: list[bool]
    lrs: list[float]

    def write(self, folder: Path, process: str) -> None:
        np.savez(data := io.BytesIO(), **self._asdict())
        write_atomically(folder / f"{process}.{self.first_step}.window", data.getvalue())


def read_statuses(folder: Path) -> dict[str, Status]:
    """Return each process's status, in the order in which they began to train."""
    paths = sorted(folder.glob("*.status"))
    return {path.stem: Status(**json.loads(path.read_bytes())) for path in paths}


def take_windows(folder: Path, process: str, before: int) -> list[SampledWindow]:
    """Read the process's new windows that began by step `before`, and delete their files."""
    windows = []
    for path in folder.glob(f"{process}.*.window"):
        if int(path.suffixes[-2][1:]) > before:
            continue
        with np.load(path) as arrays:
            fields = {name: arrays[name].tolist() for name in arrays if name != "weights"}
            windows.append(SampledWindow(weights=arrays["weights"], **fields))
        path.unlink()
    return sorted(windows, key=lambda window: window.first_step)
