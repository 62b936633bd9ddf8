"""What every trainer's reader fills in."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ulpfreeze.setups.optimizers import Optimizer
from ulpfreeze.support.arrays import StateDict

SAVED = "saved"  # in place of a format: whichever the model's files have
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp32"}
DTYPES |= {name: name for name in DTYPES.values()} | {"auto": SAVED, "half": "fp16"}
_BYTES = {"fp32": 4, "8-bit": 1, "4-bit": 0.5}  # else 2


class Lora(NamedTuple):
    rank: int
    targets: list[str] | None  # modules' names; None for every linear layer
    stored: str | None  # None: as the base model


class Edit(NamedTuple):
    """New values for some of the config's keys."""

    values: dict[str, object]
    like: str | None = None  # the `kind` of the fix that must suffice; None for a master copy


@dataclass(kw_only=True)
class Training:
    trainer: str
    read_in: str | None = None  # the versions whose source the rules are from
    model: str | None = None
    revision: str | None = None
    stored: str  # the base model's format, or SAVED
    because: list[str]
    mixed: str | None = None  # the format of mixed precision
    four_bit: bool = False
    # Whether something keeps fp32 masters of short weights. None: see `settled_by`.
    master: bool | None = False
    settled_by: str | None = None
    open_launcher: bool = False  # the trainer is started by one that its config does not name
    optimizer: Optimizer
    betas: tuple[float, float] | None = None
    weight_decay: float = 0.0
    grad_norm: float | None = None
    rates: StateDict = field(default_factory=dict)  # under the names of Trainer's arguments
    steps: int | None = None
    lora: Lora | None = None
    trained: list[str] | None = None  # globs of the base model's tensors; None for all
    in_fp32: list[str] = field(default_factory=list)  # globs of those that are cast to it
    from_scratch: bool = False
    edits: list[Edit] = field(default_factory=list)  # the best first
    notes: list[str] = field(default_factory=list)

    @property
    def adapters(self) -> str | None:
        """Their format."""
        return self.lora and (self.lora.stored or self.stored)

    @property
    def shortest(self) -> str:
        """The format of the trained weights, or of those among them that are short."""
        base = self.trained != [] and "*" not in self.in_fp32
        formats = [self.adapters, self.stored if base else None]
        return next((name for name in formats if name not in (None, "fp32")), None) or "fp32"

    @property
    def moments(self) -> str:
        return self.optimizer.moments or ("fp32" if self.master else self.shortest)

    @property
    def bytes_per_parameter(self) -> float:
        """Of a trained weight, its gradient and its state."""
        weight = _BYTES.get(self.shortest, 2)
        extra = 4 if self.master else 2 * (self.optimizer.rounding == "kahan")
        return (
            2 * weight + extra * (weight < 4) + self.optimizer.values * _BYTES.get(self.moments, 2)
        )
