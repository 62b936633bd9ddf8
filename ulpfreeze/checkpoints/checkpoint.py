"""What every checkpoint layout is read into."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ulpfreeze.support.lazy import LazyTensor

if TYPE_CHECKING:
    from ulpfreeze.schedules.schedule import Schedule


@dataclass(frozen=True)
class LastUpdate:
    """The optimizer state from which one tensor's last update can be rebuilt."""

    kind: Literal["adam", "sgd"]
    first: LazyTensor  # Adam's exp_avg, or SGD's momentum buffer
    second: LazyTensor | None  # Adam's exp_avg_sq; max_exp_avg_sq under amsgrad
    count: int  # the steps that this tensor has taken, for Adam's bias correction
    lr: float  # the rate that the step used, which is seldom the saved one
    betas: tuple[float, float] = (0.9, 0.999)  # as that step used them; SGD: (momentum, 0)
    eps: float = 1e-8
    decay: float = 0.0  # decoupled weight decay; the coupled kind is already in `first`


@dataclass
class Checkpoint:
    """One saved step of a run."""

    path: Path
    step: int | None  # optimizer steps taken; None if neither the name nor the contents say
    layout: str
    weights: dict[str, LazyTensor]  # wrapper prefixes removed; tied tensors once
    last_step: dict[str, LastUpdate] = field(default_factory=dict)  # established matches only
    left_out: dict[str, str] = field(default_factory=dict)  # name -> "buffer", "tied to X", ...
    # The first and second moments, whatever the rate was; None for a tensor that is at rest.
    moments: dict[str, tuple[LazyTensor, LazyTensor | None] | None] = field(default_factory=dict)


@dataclass
class Run:
    """The checkpoints of one run in step order, with what the files say of its recipe."""

    checkpoints: list[Checkpoint]
    schedule: Schedule | None = None  # of the first parameter group
    tensor_schedules: dict[str, Schedule] = field(default_factory=dict)  # where another holds
    optimizer: str | None = None  # "adam", "sgd", "other", or None if unknown
    rounding: str = "nearest"  # of short weights, where the optimizer's state says
    format: str | None = None  # LowPrecision's
    mastered: set[str] = field(default_factory=set)  # saved as rounded copies of fp32 masters
    betas: tuple[float, float] | None = None
    weight_decay: dict[str, float] = field(default_factory=dict)  # decoupled, by tensor
    notes: list[str] = field(default_factory=list)  # for the user: what was passed over, and why
    recipe_notes: list[str] = field(default_factory=list)  # those of them on rates and state
