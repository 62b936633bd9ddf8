"""An export as terminal text."""

import numpy as np
from rich.console import Console

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.report import words
from ulpfreeze.report.screen import Screen
from ulpfreeze.report.tables import Table
from ulpfreeze.report.words import percent
from ulpfreeze.results.export import NEW, Cast, Export, Survival, mean_kept
from ulpfreeze.stream.tensor_kinds import in_layer_order, kinds_of
from ulpfreeze.stream.tensor_names import Reason

_FIGURES = ("end where they began", "change kept", "noise / change")
_HIDDEN = 0.09  # the least gap between the two figures at which the average decides the advice


def show(export: Export, out: Console, verbose: bool = False) -> None:
    screen = Screen(out, verbose)
    for name, cast in export.items():
        fine = cast.recommended in ("nearest", export.rounding)
        screen.say(_headline(export, name), "bold green" if fine else "bold yellow")
        if cast.size:
            screen.say(_hidden_loss(cast), "yellow")
            screen.say(_action(export, cast), "bold")
    first = next(iter(export.values()))
    if first.size:
        _tables(export, screen, verbose)
    for line in _contents(export):
        screen.say(line)
    for note in export.notes:
        screen.say(f"Note: {note}", "yellow")
    if first.size:
        weights, tensors = (
            words.count(first.size, "weight"),
            words.count(len(first.tensors), "tensor"),
        )
        screen.say(f"Of the {weights} in {tensors} that were tuned. --verbose shows each.", "dim")
    screen.print()


def _headline(export: Export, name: str) -> str:
    cast = export[name]
    nearest, stochastic = cast.nearest.delivered_progress, cast.stochastic.delivered_progress
    written = f"Wrote {export.out} in {name} with {export.rounding} rounding"
    if not cast.size:
        start = written if export.out else name
        return f"{start}: only new or fp32 tensors were trained, so there is no change to measure."
    if not export.out:
        return (
            f"{name}: nearest rounding keeps {percent(nearest)} of the change, and stochastic "
            f"{percent(stochastic)}."
        )
    if export.rounding == "stochastic":
        return (
            f"{written}, which keeps {percent(stochastic)} of the change. Nearest would keep "
            f"{percent(nearest)}."
        )
    if cast.recommended == "nearest":
        return f"{written}, which keeps {percent(nearest)} of the change."
    return (
        f"{written}, which lost {percent(1 - (nearest or 0))} of the change. Stochastic would keep "
        f"{percent(stochastic)}."
    )


def _contents(export: Export) -> list[str]:
    """Where the weights and the other files are from, and what was not cast or not measured."""
    lines = []
    if export.source:
        lines.append(f"Tuned weights: {export.source}")
    for origin in ("tuned", "base"):
        if files := [name for name, of in sorted(export.files.items()) if of == origin]:
            lines.append(f"From the {origin} model: {abbreviate_names(files, 8)}")
    titles = {
        Reason.KEPT_IN_FP32.value: "Left in fp32, as the base or transformers keeps them",
        NEW: "New, so rounded to nearest and not measured",
    }
    for reason, title in titles.items():
        if names := [name for name, why in export.left_out.items() if why == reason]:
            lines.append(f"{title}: {abbreviate_names(names)}")
    return lines


def _tables(export: Export, screen: Screen, verbose: bool) -> None:
    rows = [
        (name, rounding, *_cells(getattr(cast, rounding)))
        for name, cast in export.items()
        for rounding in ("nearest", "stochastic")
    ]
    screen.table(Table(("format", "rounding", *_FIGURES), rows, 2))
    if verbose or len(export) == 1:
        for name, cast in export.items():
            screen.table(_tensors(cast, name) if verbose else _kinds(cast))


def _hidden_loss(cast: Cast) -> str | None:
    mean = mean_kept(cast.tensors.values())
    if cast.recommended == "nearest" or mean > (cast.nearest.delivered_progress or 0) - _HIDDEN:
        return None
    return (
        "A few tensors hold most of that change. Averaged over the tensors by size, nearest keeps "
        f"only {percent(mean)}."
    )


def _action(export: Export, cast: Cast) -> str:
    if cast.recommended == "nearest" and export.out and export.rounding == "stochastic":
        return "A plain cast would do here, and adds less noise."
    if cast.recommended == "nearest":
        return "A plain cast will do."
    if export.out and export.rounding == "stochastic":
        return "Stochastic rounding is the one to use. Check the model's loss beside fp32's."
    if export.out:
        return (
            "To do: write it again with --rounding stochastic, to a new folder, or ship it in fp32."
        )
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
