"""GAF's runs on images, each compared with plain averaging on the same seed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from papers.section import Finding, spread, table
from papers.stored import Record, Stored
from ulpfreeze.report.words import count

MEMORIZED, NOT_MEMORIZED = 95, 30  # training accuracy on random labels, in percent


@dataclass(frozen=True)
class Cell:
    """One setting over its seeds. Accuracies are in percent."""

    stored: Stored
    group: str  # the part of the runs' names that comes before the filter
    filter: str = "averaging"

    @property
    def records(self) -> list[Record]:
        names = self.stored.names(f"{self.group}-{self.filter}-seed=*")
        first = self.stored.record(f"{self.group}-{self.filter}-seed=0")
        return [first, *(self.stored.record(name) for name in names[1:])]

    @property
    def runs(self) -> list[Record]:
        return [record["result"] for record in self.records]

    @property
    def averaging(self) -> Cell:
        return Cell(self.stored, self.group)

    @property
    def tau(self) -> float:
        return (self.records[0]["config"]["gaf"] or {"threshold": np.inf})["threshold"]

    @property
    def noise(self) -> float:
        return self.records[0]["data"]["labels_redrawn"]

    @property
    def label(self) -> str:
        return self.filter.replace("=", " ")

    @property
    def skipped(self) -> np.ndarray:
        return np.array([100 * run.get("skip_rate", 0) for run in self.runs])

    @property
    def gain(self) -> np.ndarray:
        return self.lead(self.averaging)

    def lead(self, other: Cell) -> np.ndarray:
        """The final accuracy minus that of `other`, on the seeds that both have."""
        return np.array([a - b for a, b in zip(self.final(), other.final(), strict=False)])

    def curves(self, part: str = "val") -> tuple[np.ndarray, np.ndarray]:
        """The steps of the evaluations, and a row of accuracies for each seed."""
        steps = np.array([scores["step"] for scores in self.runs[0]["evaluations"]])
        rows = [[scores[f"{part}_accuracy"] for scores in run["evaluations"]] for run in self.runs]
        return steps, 100 * np.array(rows)

    def final(self, part: str = "val") -> np.ndarray:
        return self.curves(part)[1][:, -1]

    def best(self) -> np.ndarray:
        return self.curves()[1].max(1)

    def control(self, part: str = "val") -> np.ndarray:
        """Averaging's accuracy after as many updates; NaN if that precedes its first evaluation."""
        steps, rows = self.averaging.curves(part)
        pairs = zip(steps[-1] * (1 - self.skipped / 100), rows, strict=False)
        return np.array([np.interp(updates, steps, row, left=np.nan) for updates, row in pairs])


def cells(stored: Stored, group: str) -> list[Cell]:
    """Return the cell of plain averaging, then one for each tau that was run."""
    names = stored.names(f"{group}-tau=*-seed=0")
    found = (
        Cell(stored, group, n.removeprefix(f"{group}-").removesuffix("-seed=0")) for n in names
    )
    return [Cell(stored, group), *sorted(found, key=lambda cell: cell.tau)]


def described(cell: Cell) -> str:
    first = cell.records[0]
    model, data = first["config"]["model"], first["data"]
    return (
        f"{ {'mlp': 'an MLP', 'cnn': 'a CNN', 'resnet18': 'a ResNet-18'}[model] } of "
        f"{first['result']['parameters']:,} weights, {data['train']:,} "
        f"{'CIFAR-100' if on_cifar(cell) else 'MNIST'} images, {first['config']['steps']:,} steps, "
        f"{count(len(cell.runs), 'seed')}"
    )


def on_cifar(cell: Cell) -> bool:
    return cell.records[0]["data"]["name"].startswith("CIFAR")


def percent(values: np.ndarray, sign: str = "") -> str:
    return spread(values, f"{sign}.1f") if np.isfinite(values).all() else "too few updates"


def validation_table(cells: Iterable[tuple[str, Cell]]) -> str:
    header = ["Setting", "Filter", "Seeds", "Final validation accuracy", "Gain", "At its best step"]
    header += ["Steps skipped", "Averaging, after as many updates"]
    rows = []
    for name, cell in cells:
        gain, skipped, control = _against_averaging(cell, "val")
        final, best = percent(cell.final()), percent(cell.best())
        rows.append([name, cell.label, len(cell.runs), final, gain, best, skipped, control])
    return table(header, rows)


def training_table(cells: Iterable[tuple[str, Cell]]) -> str:
    header = ["Setting", "Filter", "Seeds", "Final training accuracy"]
    header += ["Steps skipped", "Averaging, after as many updates"]
    rows = []
    for name, cell in cells:
        _, skipped, control = _against_averaging(cell, "train")
        final = percent(cell.final("train"))
        rows.append([name, cell.label, len(cell.runs), final, skipped, control])
    return table(header, rows)


def pure_noise(cell: Cell, optimizer: str = "SGD") -> Finding:
    filtered, averaged = cell.final("train"), cell.averaging.final("train")
    return Finding(
        "gaf-pure-noise",
        f"training accuracy in %: {percent(filtered)} at {cell.label}, "
        f"{percent(averaged)} by averaging",
        f"{optimizer}; {described(cell)}",
        f"in each seed, GAF stays under {NOT_MEMORIZED}% and averaging passes {MEMORIZED}%",
        [f < NOT_MEMORIZED and a > MEMORIZED for f, a in zip(filtered, averaged, strict=False)],
    )


def _against_averaging(cell: Cell, part: str) -> list[str]:
    if cell == cell.averaging:
        return ["", "", ""]
    return [percent(cell.gain, "+"), spread(cell.skipped, ".0f"), percent(cell.control(part))]
