"""`RunSpec` and its parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from ulpfreeze.rules.base import Footprint, UpdateRule
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.running_stats import RunningStats

T = TypeVar("T")


class Origin(Enum):
    """Where a fact about the run came from."""

    FLAG = auto()
    CONFIG = auto()
    CHECKPOINT = auto()
    LIVE_OPTIMIZER = auto()
    ASSUMED = auto()  # no source says, so the value is a default


class Fact(NamedTuple, Generic[T]):
    value: T
    origin: Origin

    @property
    def is_assumed(self) -> bool:
        return self.origin is Origin.ASSUMED


def first_known(*sources: tuple[T | None, Origin], default: T) -> Fact[T]:
    """Return the first value that is not None with its origin, or else the assumed default."""
    for value, origin in sources:
        if value is not None:
            return Fact(value, origin)
    return Fact(default, Origin.ASSUMED)


@dataclass(frozen=True)
class TensorSpec:
    """How one tensor is updated."""

    rule: UpdateRule
    schedule: Schedule
    betas: tuple[float, float]
    weight_decay: float | None  # decoupled; None if the checkpoints do not record it

    def with_flags(self, betas: tuple[float, float] | None, decay: float | None) -> "TensorSpec":
        """Override what is not None. A tensor that has no weight decay is not given any."""
        if decay is None or not self.weight_decay:
            decay = self.weight_decay
        return replace(self, betas=betas or self.betas, weight_decay=decay)


@dataclass(frozen=True)
class Precision:
    """How the trained weights are stored."""

    format: str  # of those that are in low precision, or fp32 if none is
    rounding: str
    master_copy: bool | None  # True if updates add up in fp32; None if that is unknown
    state_format: str  # of the optimizer's state
    because: tuple[str, ...]  # where these facts came from, as clauses for the user
    settled_by: str | None  # the flags that would say whether there is a master copy
    is_assumed: bool = False  # the config was not understood, so even no harm is not an all-clear


@dataclass(frozen=True)
class ConfigEdit:
    """New values for some keys of the trainer's config, which would fix lost updates."""

    values: Mapping[str, object]
    fix_kind: str | None  # the `Fix.kind` that it amounts to; None if it keeps the weights in fp32
    bytes_per_parameter: float


@dataclass(frozen=True)
class TrainerSpec:
    """The trainer that runs it, from a config or from a live module or Trainer."""

    name: str
    precision: Precision
    model: str | None
    read_in: str | None  # the versions of the trainer whose source code the reader follows
    optimizer_name: str | None
    optimizer_is_known: bool
    trains_adapters: bool
    bytes_per_parameter: float
    edits: tuple[ConfigEdit, ...]  # the best first
    what_if_formats: tuple[str, ...]  # to forecast too, unless the user names formats


@dataclass(frozen=True)
class RunSpec:
    """Everything that a forecast needs to know of a run, apart from the weights' values.

    `tensors` decides the forecast. `rule`, `betas` and `weight_decay` are the run-wide values that
    tensors have unless a checkpoint or a live parameter group gives them their own.
    """

    tensors: Mapping[str, TensorSpec]
    left_out: Mapping[str, str]  # each other tensor of the model, and why
    schedule: Schedule  # the main parameter group's
    schedule_is_known: bool  # if not, it is a constant 1, and update sizes come from the weights
    first_step: int  # the forecast covers these steps
    last_step: int
    rule: Fact[UpdateRule]
    betas: Fact[tuple[float, float]]
    weight_decay: Fact[float]
    footprint: Footprint
    notes: tuple[str, ...]  # on the sources, for the user
    adamw_lr: Fact[float] | None = None  # if an AdamW trains the tensors that `rule` does not
    grad_norm: Fact[float] = Fact(1.0, Origin.ASSUMED)  # noqa: RUF009 (a tuple is immutable)
    ema_decay: float | None = None
    running_stats: tuple[RunningStats, ...] = ()
    trainer: TrainerSpec | None = None  # None if only weights or checkpoints were given

    @property
    def schedules(self) -> set[Schedule]:
        return {self.schedule, *(tensor.schedule for tensor in self.tensors.values())}

    @property
    def beta2(self) -> float | None:
        """The largest beta2 among the tensors that have Adam's second moment."""
        tensors = self.tensors.values()
        return max((t.betas[1] for t in tensors if t.rule.uses_adam_moments), default=None)
