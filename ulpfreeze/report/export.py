"""An export as terminal text."""

import numpy as np
from rich.console import Console

from ulpfreeze.report import words
from ulpfreeze.report.screen import Screen
from ulpfreeze.report.tables import Table
from ulpfreeze.report.words import percent
from ulpfreeze.results.export import Cast, Export, Survival
from ulpfreeze.stream.tensor_kinds import in_layer_order, kinds_of

_FIGURES = ("end where they began", "change kept", "noise / change")


def show(export: Export, out: Console, verbose: bool = False) -> None:
    screen = Screen(out, verbose)
    for name, cast in export.items():
        kept = (percent(each.delivered_progress) for each in (cast.nearest, cast.stochastic))
        fine = cast.recommended in ("nearest", export.rounding)
        headline = "{}: nearest rounding keeps {} of the change, and stochastic {}.".format(
            name, *kept
        )
        screen.say(headline, "bold green" if fine else "bold yellow")
        screen.say(_action(export, cast), "bold")
    rows = [
        (name, rounding, *_cells(getattr(cast, rounding)))
        for name, cast in export.items()
        for rounding in ("nearest", "stochastic")
    ]
    screen.table(Table(("format", "rounding", *_FIGURES), rows, 2))
    for name, cast in export.items() if verbose or len(export) == 1 else ():
        screen.table(_tensors(cast, name) if verbose else _kinds(cast))
    if export.out:
        screen.say(f"Written to {export.out}, with {export.rounding} rounding.")
    for note in export.notes:
        screen.say(f"Note: {note}", "yellow", optional=True)
    cast = next(iter(export.values()))
    counted = f"{words.count(cast.size, 'weight')} in {words.count(len(cast.tensors), 'tensor')}"
    screen.say(f"Of the {counted} that were tuned. --verbose shows each.", "dim")
    screen.print()


def _action(export: Export, cast: Cast) -> str:
    if cast.recommended == "nearest":
        return "A plain cast will do."
    if export.out and export.rounding == "stochastic":
        return "Stochastic rounding is the one to use. Check the model's loss beside fp32's."
    return "To do: write it with --rounding stochastic --out FOLDER, or ship it in fp32."


def _cells(each: Survival) -> tuple[str, ...]:
    noise = "-" if each.noise_to_signal is None else f"{each.noise_to_signal:.2g}"
    return percent(each.unchanged_share), percent(each.delivered_progress), noise


def _tensors(cast: Cast, name: str) -> Table:
    rows = [
        (tensor, *_cells(cast.tensors[tensor].nearest), *_cells(cast.tensors[tensor].stochastic))
        for tensor in in_layer_order(cast.tensors)
    ]
    short = ("unchanged", "kept", "noise")
    return Table(
        (name, *(f"{r} {title}" for r in ("nearest", "stochastic") for title in short)), rows
    )


def _kinds(cast: Cast) -> Table | None:
    kinds, rows = kinds_of({name: tensor.size for name, tensor in cast.tensors.items()}), []
    for kind in dict.fromkeys(kinds.values()):
        group = [cast.tensors[name].nearest for name in kinds if kinds[name] is kind]
        sizes = [tensor.size for tensor in group]
        figures = [(t.unchanged_share, t.delivered_progress or 0) for t in group]
        rows.append((kind.value, f"{sum(sizes):,}", *map(percent, np.average(figures, 0, sizes))))
    return Table(("under nearest", "weights", *_FIGURES[:2]), rows) if len(rows) > 1 else None
