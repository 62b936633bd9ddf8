"""A checkpoint as a layout's reader finds it (`Raw...`), and as part of a `SavedRun`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from ulpfreeze.rules import decoded, with_state
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, UpdateRule
from ulpfreeze.schedules.schedule import Schedule, SchedulePlan
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict, as_count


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
        self.groups = with_state(self.groups, self.state)
        self.state = decoded(self.groups, self.state)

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

    def steps_of(self, key: str) -> int | None:
        return as_count(self.state.get(key, {}).get("step"))

    def count(self) -> int:
        """The most steps that any tensor has taken; 0 if the state does not say."""
        return max((self.steps_of(key) or 0 for key in self.state), default=0)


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
    tensors: dict[str, LazyTensor]  # of every type, tied ones under each name
    step: int | None = None
    epoch: int | None = None
    trainer: str | None = None  # as `Prediction.trainer`
    optimizers: list[RawOptimizer] = field(default_factory=list)
    every_optimizer: bool = False  # the layout saves them all, so no state means not trained
    ordered: bool = False  # `tensors` is in registration order
    order: Callable[[], Order] | None = None  # else: how to recover that order
    plans: list[SchedulePlan] = field(default_factory=list)  # for the first group
    logged: dict[int, float] = field(default_factory=dict)  # the first group's rate, by step
    history: dict[int, str] = field(default_factory=dict)  # the logged rate and loss, by step
    total_steps: int | None = None
    betas: tuple[float, float] | None = None  # from the arguments, for want of optimizer state
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


Saves = list[RawCheckpoint]


@dataclass
class Checkpoint:
    """One saved step of a run."""

    path: Path
    step: int | None  # optimizer steps taken; None if neither the name nor the contents say
    weights: dict[str, LazyTensor]  # wrapper prefixes removed; tied tensors once
    last_updates: dict[str, LastUpdate] = field(default_factory=dict)  # established matches only
    not_rebuilt: dict[str, str] = field(default_factory=dict)  # name -> why it has no last update
    left_out: dict[str, str] = field(default_factory=dict)  # name -> its Reason
    # As `UpdateRule.has_gradient` gives it; None for a tensor that is held still on purpose.
    has_gradient: dict[str, LazyTensor | None] = field(default_factory=dict)
    tensors: dict[str, LazyTensor] = field(
        default_factory=dict
    )  # all that it holds, weights or not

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
class SavedRun:
    """The checkpoints of one run in step order, with what the files say of its recipe."""

    checkpoints: list[Checkpoint]
    schedule: Schedule | None = None  # of the first parameter group
    coverage: Coverage = Coverage.NONE  # of that schedule
    tensor_schedules: dict[str, Schedule] = field(default_factory=dict)  # where another holds
    rule: UpdateRule | None = None  # None if the files do not say; UNKNOWN if there are several
    tensor_rules: dict[str, UpdateRule] = field(default_factory=dict)  # where state is matched
    fp32_state: bool = False  # its optimizers keep float32 state for short weights too
    rounding: str = "nearest"  # of short weights, where the optimizer's state says
    footprint: Footprint = field(default_factory=Footprint)
    trainer: str | None = None  # as `Prediction.trainer`
    rounding_known: bool = False  # else that is only the usual one
    format: str | None = None  # LowPrecision's
    mastered: set[str] = field(default_factory=set)  # saved as rounded copies of fp32 masters
    betas: tuple[float, float] | None = None
    weight_decay: dict[str, float] = field(default_factory=dict)  # decoupled, by tensor
    ties: dict[str, str] = field(default_factory=dict)  # a tied name -> the name that counts
    steps_known: bool = True  # else they only give the checkpoints' order
    folder: Path | None = None  # of a Hugging Face model's config.json,
    model_config: StateDict = field(default_factory=dict)  # and what that holds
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
        consecutive = start is not None and steps == [*range(start, start + len(steps))]
        return len(steps) > 1 and consecutive and self.steps_known
