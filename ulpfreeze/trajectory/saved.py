"""What a layout's reader finds in one checkpoint, before a run's files are compared."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ulpfreeze.trajectory.checkpoint import Stored
from ulpfreeze.trajectory.schedule import Schedule

Curve = Callable[[np.ndarray], np.ndarray]
Kind = Literal["adam", "sgd", "other"]
_MOST_POINTS = 1_000_000


@dataclass(frozen=True)
class Plan:
    """A schedule that the files suggest. It is believed once the saved rates bear it out."""

    rates: Curve  # of steps from 1; valid one step past the end too
    peak: float
    steps: int | None  # the run's length, if the schedule has an end
    source: str
    declared: bool = False  # the layout fixes its meaning, so it holds where no rate is saved
    named: Schedule | None = None  # the same, where it is one of the named kinds

    @classmethod
    def of(cls, schedule: Schedule, *, declared: bool = False) -> Plan:
        return cls(schedule.rates, schedule.lr, schedule.steps, schedule.source, declared, schedule)

    def schedule(self, last: int) -> Schedule:
        """Up to its own end, or to step `last` if that is later."""
        steps = max(self.steps or 1, last)
        if self.named is not None and steps == self.steps:
            return self.named
        at = np.linspace(1, steps, min(steps, _MOST_POINTS)).round()
        return Schedule.from_points(at, self.rates(at).clip(0), source=self.source)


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
        counts = [whole(state.get("step")) for state in self.state.values()]
        return max((count for count in counts if count is not None), default=None)


@dataclass
class Order:
    """A model's parameters in the order of their registration, under their saved names."""

    shapes: dict[str, tuple[int, ...]]
    groups: list[set[str]] | None = None  # how the trainer splits them, unless overridden
    buffers: set[str] = field(default_factory=set)
    missing: str = ""  # why the order is not known, when it is not


@dataclass
class Saved:
    path: Path
    layout: str
    tensors: dict[str, Stored]  # of every type, tied ones under each name
    step: int | None = None
    epoch: int | None = None
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    every_optimizer: bool = False  # the layout saves them all, so no state means not trained
    ordered: bool = False  # `tensors` is in registration order
    order: Callable[[], Order] | None = None  # else: how to recover that order
    plans: list[Plan] = field(default_factory=list)  # rivals, for the first group
    logged: dict[int, float] = field(default_factory=dict)  # the first group's rate, by step
    total_steps: int | None = None
    betas: tuple[float, float] | None = None  # from the arguments, for want of optimizer state
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def number(value: Any) -> float | None:
    """A saved scalar, be it a Python number, text, or a tensor of one element."""
    if isinstance(value, Stored) and value.size == 1 and "complex" not in value.dtype:
        value = value.read().item()
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def whole(value: Any) -> int | None:
    result = number(value)
    if result is None or not result.is_integer() or not 0 <= result < 2**53:
        return None
    return int(result)


_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)


def unwrapped(names: list[str]) -> list[str]:
    """The names without what torch.compile, DDP and FSDP add to them."""
    short = [_WRAPPERS.sub("", name) for name in names]
    while short and all(name.startswith("module.") for name in short):
        short = [name.removeprefix("module.") for name in short]
    return short if len(set(short)) == len(short) else names


def some(names: Any, most: int = 3) -> str:
    """A few of the names, for a message."""
    names = [str(name) for name in names]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
