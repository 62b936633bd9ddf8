"""What the user says of the run, by flags or by keyword arguments."""

from dataclasses import dataclass

from ulpfreeze.spec.optimizer import OptimizerSpec
from ulpfreeze.stream.tensor_names import Scope


@dataclass(frozen=True)
class Flags:
    optimizer: OptimizerSpec
    scope: Scope
    from_step: int  # how many of the schedule's steps the weights have had
    ema_decay: float | None
    master: bool  # the run keeps an fp32 master copy, whatever its config says
