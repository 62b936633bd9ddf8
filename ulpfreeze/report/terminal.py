"""A result as terminal text: the verdict, the worst tensors, then the fixes."""

import io

import rich.table
from rich import box
from rich.console import Console, JustifyMethod
from rich.text import Text

from ulpfreeze.errors import printable
from ulpfreeze.formats import FORMATS
from ulpfreeze.report import tables, words
from ulpfreeze.report.tables import DETAILED, WORST, Table, fixes_table, tensor_table
from ulpfreeze.report.words import percent
from ulpfreeze.results.prediction import FormatResult, Prediction

_MORE_FORMATS = """
m1 to m23    float32's exponent with that many mantissa bits
eXmY         any other IEEE-style format: 2 to 11 exponent bits, 1 to 52 mantissa bits
F:scaled     with a power-of-two scale for each tensor, as in e4m3:scaled
F:saturate   overflow gives the largest value; F:nan and F:inf choose those instead
F:nosub      without subnormals

A block format's limits are an element's, before its block's scale.
torch's and ml_dtypes' names are aliases, and case does not matter."""


def console(file: io.StringIO | None = None) -> Console:
    """One that never reads markup into a name, and wraps none when the output is piped."""
    out = Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not out.is_terminal:
        out.width = 240
    return out


def _rich(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, title in enumerate(table.header):
        justify: JustifyMethod = "left" if i < table.text_columns else "right"
        drawn.add_column(title, justify=justify, overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn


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
        colour = "red" if result.freeze_step else "yellow" if harmed else "green"
        say(headline, f"bold {colour}")
        if len(prediction) > DETAILED:
            continue
        say(detail)
        if len(result.tensors) > 1:
            out.print("", _rich(_tensors(prediction, result)), sep="\n")
            if (more := len(result.tensors) - WORST) > 0:
                say(f"and {more:,} more; --json, --csv and --report list them all", "dim")
        for stall in (result.stalls or {}).values():
            say(stall.description, "yellow" if stall.stalls else "")
        if result.advice and result.advice.recommended == "none":
            say(words.NO_FIX, "bold")
        elif result.advice:
            out.print("", _rich(fixes_table(result.advice)), "", sep="\n")
            for fix in (f for f in result.advice.fixes if f.kind == result.advice.recommended):
                out.print(printable(f"Cheapest fix that suffices: {fix.description}"), style="bold")
                for line in fix.code.splitlines():
                    out.print("    " + printable(line), style="cyan", soft_wrap=True)
        out.print()
    if len(prediction) > DETAILED:
        out.print("", _rich(_formats(prediction)), "", sep="\n")
    say(words.mantissa_sentence(prediction))
    say(words.basis(prediction))
    if prediction.kind != "audit":
        say(words.MODELLED, "dim")
    say(words.left_out_sentence(prediction), "dim")
    for note in prediction.notes:
        say(f"Note: {note}", "yellow")


def _tensors(prediction: Prediction, result: FormatResult) -> Table:
    if prediction.kind != "audit":
        return tensor_table(prediction, result, tables.NARROW_PREDICTED, "worst tensors")
    table = tensor_table(prediction, result, tables.NARROW_AUDITED, "stillest tensors")
    return table._replace(text_columns=2)


def _formats(prediction: Prediction) -> Table:
    rows = []
    for name, result in prediction.items():
        worst, shares = words.worst_tensors(result)[0]
        step = "-" if result.freeze_step is None else f"{result.freeze_step:,}"
        figures = percent(words.at_end(result)), percent(result.delivered_progress)
        rows.append((name, worst if shares.freeze_step else "-", step, *figures))
    return Table(("format", "first tensor", "freezes at", "frozen at end", "progress"), rows, 2)


def show_formats() -> None:
    rows = []
    for f in FORMATS.values():
        bits = f"{f.bits:g}", str(f.exponent_bits), str(f.mantissa_bits)
        largest = f"{f.largest:.5g}" if f.largest < 1e5 else f"{f.largest:.2g}"
        rows.append((f.name, f.overflow, *bits, largest, f"{f.smallest:.3g}", str(f.block or "-")))
    header = ("format", "overflow", "bits", "exponent", "mantissa", "largest", "smallest", "block")
    console().print(_rich(Table(header, rows, 2)), _MORE_FORMATS, sep="\n")
