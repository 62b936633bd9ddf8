"""An export's result as terminal text."""

from rich.console import Console

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.report.screen import Screen
from ulpfreeze.report.tables import Table
from ulpfreeze.report.words import count, percent
from ulpfreeze.results.export import (
    NEW,
    Cast,
    Export,
    Survival,
    change_lost,
    mean_kept_if_far_below_total,
    nearest_by_kind,
    rounding_suffices,
)
from ulpfreeze.stream.tensor_kinds import in_layer_order
from ulpfreeze.stream.tensor_names import Reason

_UNCHANGED, _KEPT, _NOISE = "weights still equal to base", "change kept", "noise-to-change ratio"
_LEFT_OUT_LABELS = {
    Reason.KEPT_IN_FP32.value: "Left in fp32, because the base model or transformers keeps them so",
    NEW: "Not in the base model, so rounded to nearest and not measured",
}


def show(export: Export, out: Console, verbose: bool = False) -> None:
    """Print the result. With `verbose`, list each tensor instead of each kind of tensor."""
    screen = Screen(out, verbose)
    for name, cast in export.items():
        style = "bold green" if rounding_suffices(export, cast) else "bold yellow"
        screen.add_text(_headline(export, name), style)
        if cast.size:
            screen.add_text(_uneven_change_warning(cast), "yellow")
            screen.add_text(_action(export, cast), "bold")
    first = next(iter(export.values()))
    if first.size:
        screen.add_table(_roundings_table(export))
        if verbose:
            for name, cast in export.items():
                screen.add_table(_tensors_table(cast, name))
        elif len(export) == 1:
            screen.add_table(_kinds_table(first))
    for line in _sources_and_left_out(export):
        screen.add_text(line)
    for note in export.notes:
        screen.add_text(f"Note: {note}", "yellow")
    if first.size:
        weights, tensors = count(first.size, "weight"), count(len(first.tensors), "tensor")
        screen.add_text(
            f"Measured on the {weights} in {tensors} that were fine-tuned. --verbose lists each "
            "tensor.",
            "dim",
        )
    screen.print()


def _headline(export: Export, name: str) -> str:
    cast = export[name]
    nearest = percent(cast.nearest.delivered_progress)
    stochastic = percent(cast.stochastic.delivered_progress)
    written = f"Wrote {export.out} in {name} with {export.rounding} rounding"
    change = "of the weight change from fine-tuning"
    if not cast.size:
        start = written if export.out else name
        return f"{start}: only new or fp32 tensors were trained, so there is no change to measure."
    if not export.out:
        return (
            f"{name}: nearest rounding keeps {nearest} {change}, and stochastic keeps {stochastic}."
        )
    if export.rounding == "stochastic":
        return (
            f"{written}, which keeps {stochastic} {change}. Nearest rounding would keep {nearest}."
        )
    if cast.recommended == "nearest":
        return f"{written}, which keeps {nearest} {change}."
    return (
        f"{written}, which lost {percent(change_lost(cast.nearest))} {change}. Stochastic rounding "
        f"would keep {stochastic}."
    )


def _uneven_change_warning(cast: Cast) -> str | None:
    mean = mean_kept_if_far_below_total(cast)
    if mean is None:
        return None
    return (
        "A few tensors hold most of that change. Averaged over the tensors by size, nearest "
        f"rounding keeps only {percent(mean)}."
    )


def _action(export: Export, cast: Cast) -> str:
    wrote_stochastic = bool(export.out) and export.rounding == "stochastic"
    if cast.recommended == "nearest":
        if wrote_stochastic:
            return "A plain cast (nearest rounding) would be enough here, and adds less noise."
        if export.out:
            return "A plain cast (nearest rounding) is enough."
        return "A plain cast (nearest rounding) is enough. No model was written: add --out FOLDER."
    if wrote_stochastic:
        return "Stochastic rounding is the right choice. Compare this model's loss with fp32's."
    if export.out:
        return "To do: export again to a new folder with --rounding stochastic, or ship it in fp32."
    return "To do: export the model with --rounding stochastic --out FOLDER, or ship it in fp32."


def _sources_and_left_out(export: Export) -> list[str]:
    """Say where the weights and other files came from, and which tensors were not measured."""
    lines = []
    if export.source:
        lines.append(f"Fine-tuned weights read from: {export.source}")
    for model in ("tuned", "base"):
        files = [name for name, origin in sorted(export.files.items()) if origin == model]
        if files:
            lines.append(f"From the {model} model: {abbreviate_names(files, 8)}")
    for reason, label in _LEFT_OUT_LABELS.items():
        names = [name for name in export.left_out if export.left_out[name] == reason]
        if names:
            lines.append(f"{label}: {abbreviate_names(names)}")
    return lines


def _cells(survival: Survival) -> tuple[str, ...]:
    noise = "-" if survival.noise_to_signal is None else f"{survival.noise_to_signal:.2g}"
    return percent(survival.unchanged_share), percent(survival.delivered_progress), noise


def _roundings_table(export: Export) -> Table:
    rows = []
    for name, cast in export.items():
        rows.append((name, "nearest", *_cells(cast.nearest)))
        rows.append((name, "stochastic", *_cells(cast.stochastic)))
    return Table(("format", "rounding", _UNCHANGED, _KEPT, _NOISE), rows, text_columns=2)


def _tensors_table(cast: Cast, format_name: str) -> Table:
    header = [f"tensor, in {format_name}"]
    for rounding in ("nearest", "stochastic"):
        header += [f"{rounding}: {title}" for title in ("equal to base", "kept", "noise")]
    rows = [
        (name, *_cells(cast.tensors[name].nearest), *_cells(cast.tensors[name].stochastic))
        for name in in_layer_order(cast.tensors)
    ]
    return Table(header, rows)


def _kinds_table(cast: Cast) -> Table | None:
    """Return a row for each kind of tensor, or None if there is only one kind."""
    rows = [
        (
            kind.value,
            f"{average.size:,}",
            percent(average.unchanged_share),
            percent(average.delivered_progress),
        )
        for kind, average in nearest_by_kind(cast).items()
    ]
    if len(rows) < 2:
        return None
    return Table(("tensor type (nearest rounding)", "weights", _UNCHANGED, _KEPT), rows)
