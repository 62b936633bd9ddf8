"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ulpfreeze.errors import InputError

if TYPE_CHECKING:
    from ulpfreeze.schedules.schedule import Overrides, Schedule


def option(metavar: str, help: str) -> object:
    """Declare a flag that is named after its parameter. --help shows its value as `metavar`."""
    return Option(metavar=metavar, help=help)


_PATHS_HELP = "A run's output folder, its checkpoint files, or a recorded .ulptrace file."
_FORMATS_HELP = (
    "The format to store the weights in; see `ulpfreeze formats`. Repeat for more. Default: bf16, "
    "or the format that a config uses."
)
_SCHEDULE_HELP = (
    "The learning rate schedule: cosine (default), linear, constant, wsd or exponential."
)
_MASTER_HELP = (
    "The run keeps fp32 master weights: report how their low-precision copy changes instead."
)
_BUDGET_HELP = (
    "Also recommend which tensors to keep in fp32 within this much extra memory, such as 200MB."
)
_FAIL_ON_HELP = (
    "minor or severe: exit with code 1 if the harm is at least that, or is undetermined and may "
    "be, or if a moving average stalls."
)
_THRESHOLD_HELP = "The share of the weights that must lose their update to count as a freeze."
_LR_FILE_HELP = (
    "A CSV or JSON log of the learning rate. If it covers only part of the run, the flags above "
    "supply the rest."
)

Paths = Annotated[list[Path], Argument(metavar="PATH...", readable=False, help=_PATHS_HELP)]
Formats = Annotated[list[str] | None, Option("--format", "-f", metavar="F", help=_FORMATS_HELP)]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Skip checkpoints that cannot be read.")]
Betas = Annotated[tuple[float, float] | None, option("B1 B2", "Adam's betas.")]
WeightDecay = Annotated[float | None, option("X", "The decoupled weight decay, as in AdamW.")]
Budget = Annotated[str | None, option("SIZE", _BUDGET_HELP)]
Master = Annotated[bool, Option("--master", help=_MASTER_HELP)]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Plot = Annotated[Path | None, option("FILE", "Save a plot as .png, .svg or .pdf.")]
Device = Annotated[str, option("D", "The device to compute on: cpu, cuda or another torch device.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show every table and note.")]
FailOn = Annotated[str | None, option("HARM", _FAIL_ON_HELP)]


@dataclass(frozen=True)
class Selection:
    """Which tensors to check, and what counts as a freeze."""

    threshold: Annotated[float, option("X", _THRESHOLD_HELP)] = 0.5
    include: Annotated[
        list[str] | None, option("GLOB", "Check only tensors whose names match. Repeat for more.")
    ] = None
    exclude: Annotated[
        list[str] | None, option("GLOB", "Ignore tensors whose names match. Repeat for more.")
    ] = None


@dataclass(frozen=True)
class ScheduleFlags:
    """The flags that describe a learning rate schedule."""

    lr: Annotated[float | None, option("X", "The peak learning rate.")] = None
    steps: Annotated[int | None, option("N", "The run's length in optimizer steps.")] = None
    kind: Annotated[str | None, Option("--schedule", metavar="KIND", help=_SCHEDULE_HELP)] = None
    warmup: Annotated[int | None, option("N", "The number of linear warm-up steps.")] = None
    min_lr: Annotated[float | None, option("X", "The final learning rate. Default: 0.")] = None
    decay_steps: Annotated[
        int | None, option("N", "The length of a wsd schedule's decay. Default: the last 20%.")
    ] = None
    lr_file: Annotated[Path | None, option("FILE", _LR_FILE_HELP)] = None
    lr_column: Annotated[str | None, option("NAME", "The column of --lr-file to use.")] = None

    def overrides(self) -> "Schedule | Overrides | None":
        """Return what the flags override in a config's schedule. --lr-file replaces all of it."""
        from ulpfreeze.schedules.schedule import Overrides

        if self.lr_file is not None or self.lr_column is not None:
            return self.read()
        return Overrides(self.lr, self.steps, self.kind, self.warmup, self.min_lr, self.decay_steps)

    def required(self, command: str) -> "Schedule":
        """Return the schedule, or raise InputError if no flag describes one."""
        schedule = self.read()
        if schedule is None:
            raise InputError(
                f"{command} needs a learning rate schedule: give --lr and --steps, or --lr-file"
            )
        return schedule

    def read(self) -> "Schedule | None":
        """Return the schedule that the flags describe, or None if none of them was given."""
        from ulpfreeze.schedules.schedule import Overrides, Schedule

        values = self.lr, self.steps, self.kind, self.warmup, self.min_lr, self.decay_steps
        if self.lr_file is not None:
            return Schedule.from_file(
                self.lr_file, column=self.lr_column, **Overrides(*values)._asdict()
            )
        if self.lr_column is not None:
            raise InputError("--lr-column picks a column of --lr-file: give that file too")
        if all(value is None for value in values):
            return None
        if self.lr is None or self.steps is None:
            missing = "--lr" if self.lr is None else "--steps"
            raise InputError(f"a learning rate schedule needs --lr and --steps: add {missing}")
        kind, warmup, min_lr = self.kind or "cosine", self.warmup or 0, self.min_lr or 0.0
        return Schedule(self.lr, self.steps, kind, warmup, min_lr, decay_steps=self.decay_steps)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take groups of flags as dataclasses.

    Typer sees each dataclass's fields as separate flags, at the position of that parameter. The
    wrapper collects their values into the dataclass again.
    """
    groups = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        annotation = parameter.annotation
        if isinstance(annotation, type) and is_dataclass(annotation):
            groups[name] = annotation
            flat += inspect.signature(annotation).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def run(**values: object) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flat]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return run
