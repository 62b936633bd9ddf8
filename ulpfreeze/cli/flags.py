"""The flags that commands share, and what they stand for."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ulpfreeze.errors import InputError
from ulpfreeze.results.harm import reaches
from ulpfreeze.support.checks import check_choice
from ulpfreeze.support.files import write_atomically

if TYPE_CHECKING:
    from ulpfreeze.results.prediction import FormatResult, Prediction
    from ulpfreeze.results.trial import Cost, Trial
    from ulpfreeze.schedules.schedule import Overrides, Schedule


def takes(metavar: str, help: str) -> object:
    """A flag with its argument's name, whose value --help shows as `metavar`."""
    return Option(metavar=metavar, help=help)


_PATHS_HELP = "A run's folder, its checkpoints, or a trace."
_KINDS_HELP = "cosine (default), linear, constant, wsd, exponential."
Paths = Annotated[list[Path], Argument(metavar="PATH...", readable=False, help=_PATHS_HELP)]
Formats = Annotated[
    list[str] | None,
    Option("--format", "-f", metavar="F", help="A storage format; repeat for more. Default: bf16."),
]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Go on without unreadable checkpoints.")]

Betas = Annotated[tuple[float, float] | None, takes("B1 B2", "Adam's betas.")]
WeightDecay = Annotated[float | None, takes("X", "Decoupled weight decay.")]
Budget = Annotated[
    str | None, takes("SIZE", "Also advise the best tensors to keep in fp32 within, say, 200MB.")
]

Master = Annotated[
    bool, Option("--master", help="The run keeps fp32 weights: show what their short copy does.")
]
Json = Annotated[bool, Option("--json", help="Print JSON alone.")]
Plot = Annotated[Path | None, takes("FILE", "Save a plot: .png, .svg or .pdf.")]
Device = Annotated[str, takes("D", "cpu, cuda or another torch device.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show every table and note.")]
FailOn = Annotated[
    str | None, takes("HARM", "minor or severe: exit 1 unless the harm is known to be less.")
]
_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz", ".distcp", ".ulptrace")


@dataclass(frozen=True)
class Selection:
    threshold: Annotated[float, takes("X", "The frozen share that counts as a freeze.")] = 0.5
    include: Annotated[list[str] | None, takes("GLOB", "Only these tensors; repeatable.")] = None
    exclude: Annotated[list[str] | None, takes("GLOB", "Not these tensors; repeatable.")] = None


@dataclass(frozen=True)
class ScheduleFlags:
    lr: Annotated[float | None, takes("X", "The peak learning rate.")] = None
    steps: Annotated[int | None, takes("N", "The run's length in optimizer steps.")] = None
    kind: Annotated[str | None, Option("--schedule", metavar="KIND", help=_KINDS_HELP)] = None
    warmup: Annotated[int | None, takes("N", "Steps of linear warm-up.")] = None
    min_lr: Annotated[float | None, takes("X", "The final learning rate. Default: 0.")] = None
    decay_steps: Annotated[int | None, takes("N", "wsd's decay. Default: the last 20%.")] = None
    lr_file: Annotated[
        Path | None, takes("FILE", "The rates as CSV or JSON. The flags above complete a part.")
    ] = None
    lr_column: Annotated[str | None, takes("NAME", "The column of --lr-file to use.")] = None

    def overrides(self) -> "Schedule | Overrides | None":
        """For a config, which has the rest."""
        from ulpfreeze.schedules.schedule import Overrides

        if self.lr_file is not None or self.lr_column is not None:
            return self.read()
        return Overrides(self.lr, self.steps, self.kind, self.warmup, self.min_lr, self.decay_steps)

    def required(self, command: str) -> "Schedule":
        if (schedule := self.read()) is None:
            raise InputError(f"{command} needs a schedule: give --lr and --steps, or --lr-file")
        return schedule

    def read(self) -> "Schedule | None":
        from ulpfreeze.schedules.schedule import Overrides, Schedule

        shape = self.lr, self.steps, self.kind, self.warmup, self.min_lr, self.decay_steps
        described = any(flag is not None for flag in shape)
        if self.lr_file is not None:
            return Schedule.from_file(
                self.lr_file, column=self.lr_column, **Overrides(*shape)._asdict()
            )
        if self.lr_column is not None:
            raise InputError("--lr-column picks a column of --lr-file: give that file too")
        if not described:
            return None
        if self.lr is None or self.steps is None:
            missing = "--lr" if self.lr is None else "--steps"
            raise InputError(f"a schedule needs --lr and --steps: add {missing}")
        kind, warmup, min_lr = self.kind or "cosine", self.warmup or 0, self.min_lr or 0.0
        return Schedule(self.lr, self.steps, kind, warmup, min_lr, decay_steps=self.decay_steps)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass argument's fields, as flags in that argument's place."""
    parameters, groups = inspect.signature(command).parameters, {}
    flat: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
        flat += inspect.signature(group).parameters.values() if name in groups else [parameter]

    @functools.wraps(command)
    def run(**values: object) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in fields(group)})
        command(**values)

    flat = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flat]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return run


@dataclass(frozen=True)
class Outputs:
    as_json: Json = False
    short_json: Annotated[
        bool, Option("--short-json", help="Print JSON alone, without each tensor's curves.")
    ] = False
    plot: Plot = None
    report: Annotated[Path | None, takes("FILE", "Save a self-contained HTML page.")] = None
    csv: Annotated[Path | None, takes("FILE", "Save a row for each format and tensor.")] = None
    fail_on_freeze: Annotated[
        bool,
        Option("--fail-on-freeze", help="Exit 1 if the model, or any of its tensors, freezes."),
    ] = False
    fail_on: FailOn = None
    verbose: Verbose = False

    def check(self, inputs: Sequence[Path | None]) -> None:
        """Refuse, before the long work, a file that could not or must not be written."""
        if self.fail_on is not None:
            check_choice("--fail-on", self.fail_on, ("minor", "severe"))
        sources = [path.resolve() for path in inputs if path is not None]
        targets = [path for path in (self.plot, self.report, self.csv) if path is not None]
        for path in targets:
            real = path.resolve()
            inside = real.is_file() and any(source in real.parents for source in sources)
            if real in sources or (inside and real.suffix in (*_WEIGHTS, ".json", "")):
                raise InputError(f"{path} is one of the inputs: choose another name for the output")
            if real.suffix in _WEIGHTS and real.exists():
                raise InputError(
                    f"{path} looks like a checkpoint: choose another name for the output"
                )
            if real.is_dir() or not real.parent.is_dir():
                cause = "it is a folder" if real.is_dir() else "its folder does not exist"
                raise InputError(f"cannot write {path}: {cause}; choose another path")
            if not os.access(real if real.exists() else real.parent, os.W_OK):
                raise InputError(f"cannot write {path}: permission denied; choose another path")
        if len({path.resolve() for path in targets}) < len(targets):
            raise InputError("two outputs have the same file: give each its own")
        if self.plot is not None:
            from ulpfreeze.report.plot import image_kind

            image_kind(self.plot)

    def emit(self, prediction: "Prediction") -> None:
        if self.as_json or self.short_json:
            print(json.dumps(prediction.to_dict(self.short_json)))
        else:
            from ulpfreeze.report import screen, terminal

            terminal.show(prediction, screen.console(), self.verbose)
        if self.plot is not None:
            prediction.plot(self.plot)
        if self.report is not None:
            prediction.report(self.report)
        if self.csv is not None:
            from ulpfreeze.report.rows import as_csv

            write_atomically(self.csv, as_csv(prediction))
        what_if = prediction.setup.what_if if prediction.setup else ()
        results = [result for name, result in prediction.items() if name not in what_if]
        shares = (s for result in results for s in (result, *result.tensors.values()))
        if self.fail_on_freeze and any(s.freeze_step is not None for s in shares):
            raise typer.Exit(1)
        self._gate(results)

    def emit_trial(self, result: "Trial") -> None:
        if self.as_json:
            print(json.dumps(result.to_dict()))
        else:
            from ulpfreeze.report import screen, trial

            trial.show(result, screen.console(), self.verbose)
        if self.plot is not None:
            result.plot(self.plot)
        self._gate(result.values())

    def _gate(self, results: Iterable["FormatResult | Cost"]) -> None:
        if self.fail_on and any(
            reaches(r.harm, r.gain_lost_interval, self.fail_on) for r in results
        ):
            raise typer.Exit(1)
