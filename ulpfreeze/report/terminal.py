"""A result as terminal text: the verdict, the worst tensors, then the fixes."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ulpfreeze.report import words
from ulpfreeze.report.words import percent
from ulpfreeze.results.prediction import Advice, FormatResult, Prediction
from ulpfreeze.support.text import printable

_WORST = 8
_DETAILED = 3  # formats; more get one line each


def console(file: io.StringIO | None = None) -> Console:
    """One that never reads markup into a name, and wraps none when the output is piped."""
    made = Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not made.is_terminal:
        made.width = 240
    return made


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """The first `left` columns hold text, and the others numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, title in enumerate(header):
        made.add_column(title, justify="left" if i < left else "right", overflow="fold")
    for row in rows:
        made.add_row(*(Text(printable(cell)) for cell in row))
    return made


def as_text(prediction: Prediction) -> str:
    text = io.StringIO()
    show(prediction, console(text))
    return text.getvalue().rstrip()


def show(prediction: Prediction, out: Console) -> None:
    def say(text: str | None, style: str = "") -> None:
        if text:
            out.print(printable(text), style=style, soft_wrap=not out.is_terminal)

    for name, result in prediction.items():
        headline, detail = words.verdict(prediction, name)
        harmed = any(tensor.freeze_step is not None for tensor in result.tensors.values())
        say(
            headline,
            "bold red" if result.freeze_step else "bold yellow" if harmed else "bold green",
        )
        if len(prediction) > _DETAILED:
            continue
        say(detail)
        if len(result.tensors) > 1:
            out.print(
                "", _audited(result) if prediction.kind == "audit" else _tensors(result), sep="\n"
            )
            if (more := len(result.tensors) - _WORST) > 0:
                say(f"and {more:,} more; --json, --csv and --report list them all", "dim")
        for stall in (result.stalls or {}).values():
            say(stall.description, "yellow" if stall.stalls else "")
        if result.advice and result.advice.recommended == "none":
            say(words.NO_FIX, "bold")
        elif result.advice:
            _advise(result.advice, out)
        out.print()
    if len(prediction) > _DETAILED:
        out.print("", _formats(prediction), "", sep="\n")
    say(words.mantissa_sentence(prediction))
    say(words.basis(prediction))
    if prediction.kind != "audit":
        say(words.MODELLED, "dim")
    say(words.left_out_sentence(prediction), "dim")
    for note in prediction.notes:
        say(f"Note: {note}", "yellow")


def _step(step: int | None) -> str:
    return "-" if step is None else f"{step:,}"


def _tensors(result: FormatResult) -> Table:
    return table(
        (
            "worst tensors",
            "size",
            "freezes at",
            "moves in steps",
            "frozen at end",
            "idle",
            "progress",
        ),
        (
            (
                name,
                f"{t.size:,}",
                _step(t.freeze_step),
                words.span(t.moving_window),
                percent(words.at_end(t)),
                percent(None if t.idle_share is None else words.usually_idle(t)),
                percent(t.delivered_progress),
            )
            for name, t in words.worst_tensors(result)[:_WORST]
        ),
    )


def _audited(result: FormatResult) -> Table:
    from ulpfreeze.report.audit_words import stillest_tensors, unchanged_at_end

    return table(
        ("stillest tensors", "cause", "size", "unchanged", "wholly since step"),
        (
            (
                name,
                t.cause or "",
                f"{t.size:,}",
                percent(unchanged_at_end(t)),
                _step(t.unchanged_since),
            )
            for name, t in stillest_tensors(result)[:_WORST]
        ),
        left=2,
    )


def _formats(prediction: Prediction) -> Table:
    rows = []
    for name, result in prediction.items():
        first, shares = words.worst_tensors(result)[0]
        figures = percent(words.at_end(result)), percent(result.delivered_progress)
        rows.append(
            (name, first if shares.freeze_step else "-", _step(result.freeze_step), *figures)
        )
    return table(
        ("format", "first tensor", "freezes at", "frozen at end", "progress"), rows, left=2
    )


def _advise(advice: Advice, out: Console) -> None:
    rows = (
        (
            fix.description,
            f"{fix.bytes_per_parameter:.3g}",
            percent(fix.delivered_progress),
            percent(fix.worst_tensor_progress),
            "yes" if fix.suffices else "no",
        )
        for fix in advice.fixes
    )
    header = ("fix", "bytes/weight", "progress", "worst tensor", "suffices")
    out.print("", table(header, rows), "", sep="\n")
    for fix in advice.fixes:
        if fix.kind == advice.recommended:
            out.print(printable(f"Cheapest fix that suffices: {fix.description}"), style="bold")
            for line in fix.code.splitlines():
                out.print("    " + printable(line), style="cyan", soft_wrap=True)
