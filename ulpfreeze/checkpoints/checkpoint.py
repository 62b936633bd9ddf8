"""What every checkpoint layout is read into."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from ulpfreeze.rules.base import LastUpdate, UpdateRule
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.lazy import LazyTensor


@dataclass
class Checkpoint:
    """One saved step of a run."""

    path: Path
    step: int | None  # optimizer steps taken; None if neither the name nor the contents say
    layout: str
    weights: dict[str, LazyTensor]  # wrapper prefixes removed; tied tensors once
    last_updates: dict[str, LastUpdate] = field(default_factory=dict)  # established matches only
    left_out: dict[str, str] = field(default_factory=dict)  # name -> its Reason
    # As `UpdateRule.has_gradient` gives it; None for a tensor that is held still on purpose.
    has_gradient: dict[str, LazyTensor | None] = field(default_factory=dict)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.weights.items()}


class Coverage(Enum):
    """The steps at which a schedule is known."""

    NONE = auto()
    BETWEEN_CHECKPOINTS = auto()
    FROM_START = auto()  # to the last checkpoint
    WHOLE_RUN = auto()


@dataclass
class Run:
    """The checkpoints of one run in step order, with what the files say of its recipe."""

    checkpoints: list[Checkpoint]
    schedule: Schedule | None = None  # of the first parameter group
    coverage: Coverage = Coverage.NONE  # of that schedule
    tensor_schedules: dict[str, Schedule] = field(default_factory=dict)  # where another holds
    rule: UpdateRule | None = None  # None if the files do not say
    rounding: str = "nearest"  # of short weights, where the optimizer's state says
    format: str | None = None  # LowPrecision's
    mastered: set[str] = field(default_factory=set)  # saved as rounded copies of fp32 masters
    betas: tuple[float, float] | None = None
    weight_decay: dict[str, float] = field(default_factory=dict)  # decoupled, by tensor
    ties: dict[str, str] = field(default_factory=dict)  # a tied name -> the name that counts
    # For the user: files passed over; rates and state; updates that could not be rebuilt.
    file_notes: list[str] = field(default_factory=list)
    recipe_notes: list[str] = field(default_factory=list)
    rebuild_notes: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self.file_notes + self.recipe_notes + self.rebuild_notes))

    @property
    def has_every_step(self) -> bool:
        steps = [checkpoint.step for checkpoint in self.checkpoints]
        start = steps[0]
        return len(steps) > 1 and start is not None and steps == [*range(start, start + len(steps))]
