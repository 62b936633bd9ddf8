"""The one table model, and the tables that the terminal, the notebook and the page share."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ulpfreeze.errors import printable
from ulpfreeze.report import words
from ulpfreeze.report.words import at_end, optional_at_end, percent, usually_idle
from ulpfreeze.results.prediction import Advice, FormatResult, Prediction, Shares

WORST = 8  # tensors in a short table
DETAILED = 3  # formats; more get one row each


class Table(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Sequence[str]]
    text_columns: int = 1  # the first ones; the others hold numbers
    strong_rows: Sequence[int] = ()


@dataclass(frozen=True)
class Column:
    title: str
    value: Callable[[Shares], Any]
    text: Callable[[Any], str]
    missing: str = "-"

    def cell(self, shares: Shares) -> tuple[str | float | None, str]:
        """The value to sort by, and the text to show."""
        value = self.value(shares)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            return None, self.missing
        key = value[1] if isinstance(value, tuple) else value
        return key if isinstance(key, str) else float(key), self.text(value)


_WHOLE = "{:,}".format
_SIZE = Column("size", lambda t: t.size, _WHOLE)
_FREEZES = Column("freezes at", lambda t: t.freeze_step, _WHOLE)
_MOVES = Column("moves in steps", lambda t: t.moving_window, words.span, words.span(None))
_FROZEN = Column("frozen at end", at_end, percent)
_IDLE = Column("idle", lambda t: optional_at_end(t, t.idle_share), percent)
_USUALLY_IDLE = Column("idle", lambda t: None if t.idle_share is None else usually_idle(t), percent)
_NOT_LOST = Column("unchanged, not lost", lambda t: optional_at_end(t, t.unchanged_share), percent)
_PROGRESS = Column("progress", lambda t: t.delivered_progress, percent)
_CRITICAL = Column("frozen below lr", lambda t: t.critical_lr, "{:.2g}".format)
_CAUSE = Column("cause", lambda t: t.cause, printable)
_UNCHANGED = Column("unchanged at end", words.unchanged_at_end, percent)
_SINCE = Column("wholly since step", lambda t: t.unchanged_since, _WHOLE)

_PREDICTED = (_SIZE, _FREEZES, _MOVES, _FROZEN, _IDLE, _NOT_LOST, _PROGRESS, _CRITICAL)
_AUDITED = (_CAUSE, _SIZE, replace(_FREEZES, title="frozen by step"), _UNCHANGED, _IDLE, _SINCE)
# A terminal has room for fewer.
NARROW_PREDICTED = (_SIZE, _FREEZES, _MOVES, _FROZEN, _USUALLY_IDLE, _PROGRESS)
_NARROW_CAUSE = replace(_CAUSE, missing="")
NARROW_AUDITED = (_NARROW_CAUSE, _SIZE, replace(_UNCHANGED, title="unchanged"), _SINCE)


def columns(prediction: Prediction, result: FormatResult) -> list[Column]:
    """Those that say something about this result."""
    return [
        column
        for column in (_AUDITED if prediction.kind == "audit" else _PREDICTED)
        if column is _FREEZES or any(column.cell(t)[0] is not None for t in result.tensors.values())
    ]


def worst_first(prediction: Prediction, result: FormatResult) -> list[tuple[str, Shares]]:
    return (words.stillest_tensors if prediction.kind == "audit" else words.worst_tensors)(result)


def tensor_table(
    prediction: Prediction, result: FormatResult, shown: Sequence[Column], title: str
) -> Table:
    worst = worst_first(prediction, result)[:WORST]
    rows = [(name, *(column.cell(shares)[1] for column in shown)) for name, shares in worst]
    return Table((title, *(column.title for column in shown)), rows)


def fixes_table(advice: Advice) -> Table:
    header, rows = ("fix", "bytes/weight", "progress", "worst tensor", "suffices"), []
    for fix in advice.fixes:
        progress = percent(fix.delivered_progress), percent(fix.worst_tensor_progress)
        cost, suffices = f"{fix.bytes_per_parameter:.3g}", "yes" if fix.suffices else "no"
        rows.append((fix.description, cost, *progress, suffices))
    recommended = [i for i, fix in enumerate(advice.fixes) if fix.kind == advice.recommended]
    return Table(header, rows, strong_rows=recommended)
