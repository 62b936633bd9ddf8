"""Where a result goes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ulpfreeze.errors import InputError
from ulpfreeze.support.atomic import write_atomically

if TYPE_CHECKING:
    from ulpfreeze.results.prediction import Prediction

_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz", ".distcp", ".ulptrace")


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    plot: Path | None = None
    report: Path | None = None
    csv: Path | None = None
    fail_on_freeze: bool = False

    def check(self, inputs: Sequence[Path | None]) -> None:
        """Refuse, before the long work, a file that could not or must not be written."""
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

    def emit(self, prediction: Prediction) -> None:
        if self.as_json:
            print(json.dumps(prediction.to_dict()))
        else:
            from ulpfreeze.report import terminal

            terminal.show(prediction, terminal.console())
        if self.plot is not None:
            prediction.plot(self.plot)
        if self.report is not None:
            prediction.report(self.report)
        if self.csv is not None:
            from ulpfreeze.report.rows import as_csv

            write_atomically(self.csv, as_csv(prediction))
        everything = (
            s for result in prediction.values() for s in (result, *result.tensors.values())
        )
        if self.fail_on_freeze and any(shares.freeze_step is not None for shares in everything):
            raise typer.Exit(1)
