"""What a layout's reader finds in one checkpoint, before a run's files are compared."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ulpfreeze.schedules.schedule import Candidate
from ulpfreeze.support.lazy import LazyTensor, as_count

Kind = Literal["adam", "sgd", "other"]


@dataclass
class Group:
    options: dict[str, Any]  # lr, betas, ...
    keys: list[str]  # of its parameters in the optimizer's state
    kind: Kind | None = field(default=None, init=False)  # once `kind_of` has found it


@dataclass
class SavedOptimizer:
    groups: list[Group]
    state: dict[str, dict[str, Any]]
    names: dict[str, str]  # key -> parameter name; empty where the file has only numbers
    scheduler: dict[str, Any] | None = None
    periods: list[int] | None = None  # the steps between the scheduler's own, if the layout knows
    unscheduled: bool = False  # the layout would have saved a scheduler, and there is none
    decoupled: bool | None = None  # what the layout knows, for groups that do not say
    storage: dict[str, Any] = field(default_factory=dict)  # LowPrecision's own state

    def count(self) -> int | None:
        """The most steps that any tensor has taken."""
        counts = [as_count(state.get("step")) for state in self.state.values()]
        return max((count for count in counts if count is not None), default=None)


@dataclass
class Order:
    """A model's parameters in the order of their registration, under their saved names."""

    shapes: dict[str, tuple[int, ...]]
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
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    every_optimizer: bool = False  # the layout saves them all, so no state means not trained
    ordered: bool = False  # `tensors` is in registration order
    order: Callable[[], Order] | None = None  # else: how to recover that order
    plans: list[Candidate] = field(default_factory=list)  # rivals, for the first group
    logged: dict[int, float] = field(default_factory=dict)  # the first group's rate, by step
    total_steps: int | None = None
    betas: tuple[float, float] | None = None  # from the arguments, for want of optimizer state
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


def unwrapped(names: list[str]) -> list[str]:
    """The names without what torch.compile, DDP and FSDP add to them."""
    short = [_WRAPPERS.sub("", name) for name in names]
    while short and all(name.startswith("module.") for name in short):
        short = [name.removeprefix("module.") for name in short]
    return short if len(set(short)) == len(short) else names
