"""What a layout's reader finds in one checkpoint, before a run's files are compared."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ulpfreeze.rules.base import ParamGroup
from ulpfreeze.schedules.schedule import Candidate
from ulpfreeze.support.arrays import Shape, StateDict
from ulpfreeze.support.lazy import LazyTensor, as_count


@dataclass
class RawOptimizer:
    groups: list[ParamGroup]
    state: dict[str, StateDict]
    names: dict[str, str]  # key -> parameter name; empty where the file has only numbers
    scheduler: StateDict | None = None
    periods: list[int] | None = None  # the steps between the scheduler's own, if the layout knows
    unscheduled: bool = False  # the layout would have saved a scheduler, and there is none
    low_precision: StateDict = field(default_factory=dict)  # LowPrecision's own state

    def __post_init__(self) -> None:
        for group in self.groups:
            keys = {str(name) for key in group.keys for name in self.state.get(key, ())}
            group.state_keys = {name for name in keys if not name.startswith("low_precision")}

    def low_precision_settings(self) -> StateDict:
        """Its format and rounding, if LowPrecision saved this state."""
        return self.low_precision or next(filter(None, map(self._dcp_note, self.state)), {})

    def has_master(self, key: str) -> bool:
        masters = map(str, self.low_precision.get("masters", ()))
        return bool(self._dcp_note(key).get("mastered")) or key in masters

    def _dcp_note(self, key: str) -> StateDict:
        """Under torch.distributed.checkpoint, LowPrecision leaves JSON with each parameter."""
        note = self.state.get(key, {}).get("low_precision")
        return dict(json.loads(note.read().tobytes())) if isinstance(note, LazyTensor) else {}

    def count(self) -> int | None:
        """The most steps that any tensor has taken."""
        counts = [as_count(state.get("step")) for state in self.state.values()]
        return max((count for count in counts if count is not None), default=None)


@dataclass
class Order:
    """A model's parameters in the order of their registration, under their saved names."""

    shapes: dict[str, Shape]
    groups: list[set[str]] | None = None  # how the trainer splits them, unless overridden
    buffers: set[str] = field(default_factory=set)
    missing: str = ""  # why the order is not known, when it is not


@dataclass
class RawCheckpoint:
    path: Path
    layout: str
    tensors: dict[str, LazyTensor]  # of every type, tied ones under each name
    step: int | None = None
    epoch: int | None = None
    optimizers: list[RawOptimizer] = field(default_factory=list)
    every_optimizer: bool = False  # the layout saves them all, so no state means not trained
    ordered: bool = False  # `tensors` is in registration order
    order: Callable[[], Order] | None = None  # else: how to recover that order
    candidates: list[Candidate] = field(default_factory=list)  # for the first group
    logged: dict[int, float] = field(default_factory=dict)  # the first group's rate, by step
    total_steps: int | None = None
    betas: tuple[float, float] | None = None  # from the arguments, for want of optimizer state
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
