"""The types for checkpoints: as read from disk (`RawCheckpoint`), and as part of a `SavedRun`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.files.tensor import read_flat
from ulpfreeze.rules import decoded, with_state
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, UpdateRule
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.schedules.schedulers import SchedulePlan
from ulpfreeze.stream.running_stats import RunningStats, of_tensors
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict, as_count


@dataclass
class RawOptimizer:
    """One optimizer's saved state dict, before its entries are matched to tensors."""

    groups: list[ParamGroup]
    state: dict[str, StateDict]  # by parameter key: an index or a name, as text
    names: dict[str, str]  # key -> parameter name; empty if the file has only indices
    scheduler: StateDict | None = None
    # The possible numbers of optimizer steps for each scheduler step, if the layout knows them.
    periods: list[int] | None = None
    unscheduled: bool = False  # True if the layout always saves a scheduler, and there is none
    low_precision: StateDict = field(default_factory=dict)  # what optim.LowPrecision saved

    def __post_init__(self) -> None:
        self.groups = with_state(self.groups, self.state)
        self.state = decoded(self.groups, self.state)
        self._read_step_counts()
        self._steps = {key: as_count(s.get("step")) for key, s in self.state.items() if s}

    def _read_step_counts(self) -> None:
        """Replace each tensor's step count by a number. Reading them one by one is slow."""
        saved = {key: state.get("step") for key, state in self.state.items() if state}
        lazy = {
            key: step
            for key, step in saved.items()
            if isinstance(step, LazyTensor) and step.size == 1 and "complex" not in step.dtype
        }
        if lazy:
            counts = read_flat(list(lazy.values()), np.float64).tolist()
            for key, count in zip(lazy, counts, strict=True):
                self.state[key] = self.state[key] | {"step": count}

    def low_precision_settings(self) -> StateDict:
        """Return the format and rounding if optim.LowPrecision saved this state, and else {}."""
        return self.low_precision or next(filter(None, map(self._dcp_settings, self.state)), {})

    def has_master(self, key: str) -> bool:
        masters = map(str, self.low_precision.get("masters", ()))
        return bool(self._dcp_settings(key).get("mastered")) or key in masters

    def _dcp_settings(self, key: str) -> StateDict:
        """Read the JSON that LowPrecision saves per parameter in a distributed checkpoint."""
        encoded = self.state.get(key, {}).get("low_precision")
        return dict(json.loads(encoded.read().tobytes())) if isinstance(encoded, LazyTensor) else {}

    def steps_of(self, key: str) -> int | None:
        return self._steps.get(key)

    def count(self) -> int:
        """Return the highest step count of any tensor, or 0 if the state has none."""
        return max(filter(None, self._steps.values()), default=0)


@dataclass
class ParameterOrder:
    """A model's parameters in the order of their registration, under their saved names."""

    shapes: dict[str, Shape]
    groups: list[set[str]] | None = None  # the trainer's default parameter groups
    buffers: set[str] = field(default_factory=set)
    advice: str = ""  # for the user, if the order is not known: why, or how to recover it


@dataclass
class RawCheckpoint:
    """One checkpoint as a layout's reader found it."""

    path: Path
    tensors: dict[str, LazyTensor]  # of every dtype; tied tensors appear under each name
    step: int | None = None
    epoch: int | None = None
    trainer: str | None = None  # as `Prediction.trainer`
    optimizers: list[RawOptimizer] = field(default_factory=list)
    # True if the layout saves all optimizers, so that a tensor with no state is not trained.
    every_optimizer: bool = False
    ordered: bool = False  # True if `tensors` is in registration order
    order: Callable[[], ParameterOrder] | None = None  # recovers that order, if the layout can
    plans: list[SchedulePlan] = field(default_factory=list)  # for the first parameter group
    logged: dict[int, float] = field(default_factory=dict)  # the first group's lr, by step
    history: dict[int, str] = field(default_factory=dict)  # the logged lr and loss, by step
    losses: dict[int, float] = field(default_factory=dict)  # the logged training loss, by step
    total_steps: int | None = None
    betas: tuple[float, float] | None = None  # from the config; used if no optimizer was saved
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class Checkpoint:
    """One saved step of a run."""

    path: Path
    step: int | None  # optimizer steps taken; None if neither the name nor the contents say
    weights: dict[str, LazyTensor]  # without wrapper prefixes; tied tensors appear once
    # The update of the step just before the checkpoint, rebuilt from optimizer state, for the
    # tensors whose state was matched with certainty.
    last_updates: dict[str, LastUpdate] = field(default_factory=dict)
    not_rebuilt: dict[str, str] = field(default_factory=dict)  # name -> why it has no last update
    left_out: dict[str, str] = field(default_factory=dict)  # name -> its Reason
    # Masks from `UpdateRule.has_gradient`; None for a tensor that is frozen on purpose.
    has_gradient: dict[str, LazyTensor | None] = field(default_factory=dict)
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # every tensor, weight or not
    # Of a model in memory, whose `tensors` are only its weights.
    stats_in_memory: tuple[RunningStats, ...] = ()

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.weights.items()}

    def running_stats(self) -> tuple[RunningStats, ...]:
        return self.stats_in_memory or of_tensors(self.tensors)


class Coverage(Enum):
    """The part of the run for which a schedule is known."""

    NONE = auto()
    BETWEEN_CHECKPOINTS = auto()
    FROM_START = auto()  # to the last checkpoint
    WHOLE_RUN = auto()


@dataclass
class SavedRun:
    """The checkpoints of one run in step order, with what the files say of how it was trained."""

    checkpoints: list[Checkpoint]
    schedule: Schedule | None = None  # the first parameter group's
    coverage: Coverage = Coverage.NONE  # how much of the run `schedule` covers
    # The tensors that follow another schedule than `schedule`.
    tensor_schedules: dict[str, Schedule] = field(default_factory=dict)
    rule: UpdateRule | None = None  # None if the files do not say; UNKNOWN if there are several
    # The update rule of each tensor whose optimizer state was matched.
    tensor_rules: dict[str, UpdateRule] = field(default_factory=dict)
    fp32_state: bool = False  # True if the optimizers keep fp32 state for low-precision weights
    rounding: str = "nearest"  # how the optimizer rounds low-precision weights
    footprint: Footprint = field(default_factory=Footprint)  # the optimizer's state per weight
    trainer: str | None = None  # as `Prediction.trainer`
    rounding_known: bool = False  # False if `rounding` is only the default
    format: str | None = None  # the storage format, if optim.LowPrecision saved the state
    # The tensors that were saved as rounded copies of fp32 master weights.
    mastered: set[str] = field(default_factory=set)
    betas: tuple[float, float] | None = None
    weight_decay: dict[str, float] = field(default_factory=dict)  # decoupled, by tensor
    ties: dict[str, str] = field(default_factory=dict)  # a tied name -> the name that is counted
    losses: dict[int, float] = field(default_factory=dict)  # as in its last `RawCheckpoint`
    steps_known: bool = True  # False if the checkpoints' steps give only their order
    folder: Path | None = None  # the folder of a Hugging Face model's config.json
    model_config: StateDict = field(default_factory=dict)  # the contents of that config.json
    # Notes for the user, by subject.
    file_notes: list[str] = field(default_factory=list)  # which files were read or skipped
    recipe_notes: list[str] = field(default_factory=list)  # learning rates and optimizer state
    rebuild_notes: list[str] = field(default_factory=list)  # updates that could not be rebuilt

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self.file_notes + self.recipe_notes + self.rebuild_notes))

    @property
    def has_every_step(self) -> bool:
        steps = [checkpoint.step for checkpoint in self.checkpoints]
        start = steps[0]
        consecutive = start is not None and steps == [*range(start, start + len(steps))]
        return len(steps) > 1 and consecutive and self.steps_known
