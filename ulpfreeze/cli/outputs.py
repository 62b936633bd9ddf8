"""The flags that choose a command's outputs: what is printed, what is saved, and the exit code."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ulpfreeze.cli.flags import FailOn, Json, Plot, Verbose, option
from ulpfreeze.errors import InputError
from ulpfreeze.results.harm import reaches
from ulpfreeze.results.stall import stalled_averages
from ulpfreeze.support.checks import check_choice
from ulpfreeze.support.files import write_atomically

if TYPE_CHECKING:
    from ulpfreeze.results.prediction import FormatResult, Prediction
    from ulpfreeze.results.trial import Cost, Trial

_CHECKPOINT_SUFFIXES = (
    ".safetensors",
    ".pt",
    ".pth",
    ".bin",
    ".ckpt",
    ".npy",
    ".npz",
    ".distcp",
    ".ulptrace",
)


@dataclass(frozen=True)
class Outputs:
    as_json: Json = False
    short_json: Annotated[
        bool, Option("--short-json", help="Like --json, but without each tensor's per-step values.")
    ] = False
    plot: Plot = None
    report: Annotated[Path | None, option("FILE", "Save a self-contained HTML report.")] = None
    csv: Annotated[
        Path | None, option("FILE", "Save a CSV file with a row for each format and tensor.")
    ] = None
    fail_on_freeze: Annotated[
        bool,
        Option("--fail-on-freeze", help="Exit with code 1 if the model or any tensor freezes."),
    ] = False
    fail_on: FailOn = None
    verbose: Verbose = False

    def check(self, inputs: Sequence[Path | None]) -> None:
        """Raise InputError, before the slow work starts, if an output cannot be written safely."""
        if self.fail_on is not None:
            check_choice("--fail-on", self.fail_on, ("minor", "severe"))
        sources = [path.resolve() for path in inputs if path is not None]
        targets = [path for path in (self.plot, self.report, self.csv) if path is not None]
        for path in targets:
            check_target(path, sources)
        if len({path.resolve() for path in targets}) < len(targets):
            raise InputError("two outputs name the same file: give each a different path")
        if self.plot is not None:
            from ulpfreeze.report.plot import image_format

            image_format(self.plot)

    def emit(self, prediction: "Prediction") -> None:
        """Print the result and save its files. Then exit with code 1 if a flag asks for that."""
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

        # A format that the run does not use cannot fail it.
        what_if = prediction.setup.what_if if prediction.setup else ()
        results = [result for name, result in prediction.items() if name not in what_if]
        if self.fail_on_freeze and any(map(_anything_freezes, results)):
            raise typer.Exit(1)
        self.fail_on_harm(results)

    def emit_trial(self, result: "Trial") -> None:
        """Print the trial and save its plot. Then exit with code 1 if `--fail-on` asks for that."""
        if self.as_json:
            print(json.dumps(result.to_dict()))
        else:
            from ulpfreeze.report import screen, trial

            trial.show(result, screen.console(), self.verbose)
        if self.plot is not None:
            result.plot(self.plot)
        self.fail_on_trial(result)

    def fail_on_trial(self, result: "Trial") -> None:
        what_if = result.what_if or ()
        self.fail_on_harm(cost for name, cost in result.items() if name not in what_if)

    def fail_on_harm(self, results: Iterable["FormatResult | Cost"]) -> None:
        if not self.fail_on:
            return
        for result in results:
            is_harmed = reaches(result.harm, result.gain_lost_interval, self.fail_on)
            if is_harmed or stalled_averages(result.stalls):
                raise typer.Exit(1)


def _anything_freezes(result: "FormatResult") -> bool:
    return any(shares.freeze_step is not None for shares in (result, *result.tensors.values()))


def check_target(path: Path, sources: list[Path]) -> None:
    """Raise InputError if `path` cannot be written, or would replace an input or a checkpoint."""
    target = path.resolve()
    in_input_folder = target.is_file() and any(source in target.parents for source in sources)
    may_be_read = target.suffix in (*_CHECKPOINT_SUFFIXES, ".json", "")
    if target in sources or (in_input_folder and may_be_read):
        raise InputError(f"{path} is one of the inputs: choose another name for the output")
    if target.suffix in _CHECKPOINT_SUFFIXES and target.exists():
        raise InputError(f"{path} looks like a checkpoint: choose another name for the output")
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a folder; choose another path")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist; choose another path")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied; choose another path")
