"""The saved state of an unfinished run, with what its recordings have counted."""

from __future__ import annotations

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulpfreeze.formats import get_format
from ulpfreeze.kernels.types import Carry, Key
from ulpfreeze.live.recording import Recording, replay_of
from ulpfreeze.replay.tally import Sums

State = dict[str, Any]


@dataclass(frozen=True)
class Resume:
    folder: Path  # for the state, and any traces
    key: Any  # everything that determines the run; a state saved with another key is discarded
    deadline: float = math.inf  # a value of `time.time()`

    def load(self) -> State | None:
        path = self.folder / "state.pt"
        state = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
        if state is None or state["key"] != self.key:
            self.discard()
            return None
        return state

    def save(self, state: State) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        torch.save({"key": self.key, **state}, partial := self.folder / "state.tmp")
        partial.replace(self.folder / "state.pt")

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def counts_of(recording: Recording) -> State:
    """Return what a recording has counted so far.

    This is far smaller than a trace of every weight, which takes 10 GB for the paper's small GPT.
    """
    replay = replay_of(recording)
    carries = {
        group: {fmt.name: vars(carry) | {"key": tuple(carry.key)} for fmt, carry in formats.items()}
        for group, formats in replay.carries.items()
    }
    sums = [vars(part) for part in replay.tally.state()]
    return _convert({"sums": sums, "carries": carries}, np.ndarray, torch.tensor)


def restore_counts(recording: Recording, state: State) -> None:
    """Load the result of `counts_of` into a new recording. Its advice uses only later steps."""
    replay, state = replay_of(recording), _convert(state, torch.Tensor, torch.Tensor.numpy)
    replay.tally.merge(Sums(**fields) for fields in state["sums"])
    for group, formats in state["carries"].items():
        for name, fields in formats.items():
            carry = Carry(fields["stored"], fields["rounding"], 0, 0)
            vars(carry).update(fields, key=Key(*fields["key"]))
            replay.carries.setdefault(group, {})[get_format(name)] = carry


def _convert(value: Any, kind: type, convert: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert(item, kind, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert(item, kind, convert) for item in value]
    return convert(value) if isinstance(value, kind) else value
