"""What a reader notes while it follows a trainer's rules, and the `TrainerSpec` that results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpfreeze.results.setup import BY_RUN
from ulpfreeze.rules import ADAM, NAMED
from ulpfreeze.rules.base import ParamGroup
from ulpfreeze.spec.optimizer import OptimizerSpec
from ulpfreeze.spec.run_spec import ConfigEdit, Precision, TrainerSpec
from ulpfreeze.support.arrays import StateDict

# Stands for the format of the model's files, until they have been opened.
AS_SAVED = "the format that it was saved in"
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}
DTYPES |= {"float64": "fp32"} | {name: name for name in DTYPES.values()}
_BYTES = {"fp32": 4, "8-bit": 1, "4-bit": 0.5}  # any other format takes 2


class Lora(NamedTuple):
    rank: int
    targets: list[str] | None  # module names; None for every linear layer
    format: str | None  # of the adapters; None if it is the base model's


class Edit(NamedTuple):
    """A candidate for a `ConfigEdit`, which has the same fields."""

    values: dict[str, object]
    fix_kind: str | None = None


@dataclass(kw_only=True)
class TrainerSettings:
    """A reader's working notes. The trainer's reader fills them in, and the launcher's amends them.

    They do not leave `setups`: the rest of the package sees only the frozen `RunSpec`.
    """

    trainer: str
    read_in: str | None = None
    model: str | None = None
    revision: str | None = None
    model_format: str  # that the base model is loaded in
    because: list[str]
    mixed_precision: str | None = None  # its format
    four_bit: bool = False
    # True if something keeps an fp32 master copy of low-precision weights; None if unknown.
    master_copy: bool | None = False
    settled_by: str | None = None
    # Why the trainer's rules may not tell how the weights are stored. See `assume_the_worst`.
    doubts: list[str] = field(default_factory=list)
    cast_while_training: bool = False  # so after FSDP has upcast the weights
    launcher_is_external: bool = False  # so the config alone does not show a DeepSpeed or an FSDP
    optimizer: OptimizerSpec
    schedule: StateDict = field(default_factory=dict)  # under the names of Trainer's arguments
    steps: int | None = None
    lora: Lora | None = None
    trained: list[str] | None = None  # globs of the base model's tensors that train; None for all
    in_fp32: list[str] = field(default_factory=list)  # globs of those that are cast to fp32
    from_scratch: bool = False
    edits: list[Edit] = field(default_factory=list)  # the best first
    notes: list[str] = field(default_factory=list)

    @property
    def adapter_format(self) -> str | None:
        if self.lora is None:
            return None
        return self.lora.format or self.model_format

    @property
    def trained_format(self) -> str:
        """The format of the trained weights that are in low precision, or fp32 if none is."""
        if self.adapter_format and self.adapter_format != "fp32":
            return self.adapter_format
        if self.trained == [] or "*" in self.in_fp32:
            return "fp32"
        return self.model_format

    @property
    def updates_in_fp32(self) -> bool | None:
        """True if the trained weights are fp32 or have a master copy; None if that is unknown."""
        return True if self.trained_format == "fp32" else self.master_copy

    @property
    def uses_adamw(self) -> bool:
        return self.optimizer.rule is NAMED["adamw"]

    @property
    def state_format(self) -> str:
        if self.optimizer.state_format:
            return self.optimizer.state_format
        return "fp32" if self.master_copy else self.trained_format

    @property
    def bytes_per_parameter(self) -> float:
        """The memory of a trained weight, its gradient and its optimizer state."""
        weight = _BYTES.get(self.trained_format, 2)
        state_values = (self.optimizer.rule or ADAM).footprint(ParamGroup({})).values
        total = 2 * weight + state_values * _BYTES.get(self.state_format, 2)
        if weight < 4 and self.master_copy:
            total += 4
        elif weight < 4 and self.optimizer.rounding == "kahan":
            total += 2
        return total

    def cast_to(self, fmt: str) -> None:
        """Cast the whole model, with any adapters."""
        self.model_format, self.in_fp32 = fmt, []
        if self.lora:
            self.lora = self.lora._replace(format=None)

    def assume_the_worst(self) -> None:
        """Answer `doubts` with a forecast for low-precision weights, and no verdict or edit."""
        if self.trained_format == "fp32":
            self.cast_to("fp16" if self.mixed_precision == "fp16" else "bf16")
        self.master_copy, self.settled_by = None, BY_RUN
        self.because, self.edits = list(self.doubts), []

    def to_spec(
        self,
        master_flag: bool,
        model: str | None = None,
        edits: Sequence[ConfigEdit] = (),
        what_if_formats: Sequence[str] = (),
    ) -> TrainerSpec:
        """`master_flag` is the user's --master, which overrides what was read."""
        precision = Precision(
            format=self.trained_format,
            rounding=self.optimizer.rounding,
            master_copy=master_flag or self.updates_in_fp32,
            state_format=self.state_format,
            because=("--master says that there is a master copy",)
            if master_flag
            else tuple(self.because),
            settled_by=self.settled_by,
            is_assumed=bool(self.doubts),
        )
        return TrainerSpec(
            name=self.trainer,
            precision=precision,
            model=model,
            read_in=self.read_in,
            optimizer_name=self.optimizer.name,
            optimizer_is_known=(self.optimizer.rule or ADAM).is_known,
            trains_adapters=self.lora is not None,
            bytes_per_parameter=self.bytes_per_parameter,
            edits=tuple(edits),
            what_if_formats=tuple(what_if_formats),
        )
