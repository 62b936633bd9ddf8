"""The table of tensors, as the page and the notebook show it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ulpfreeze.report import words
from ulpfreeze.report.audit_words import stillest_tensors, unchanged_at_end
from ulpfreeze.report.rows import at_end
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.support.text import printable


@dataclass(frozen=True)
class Column:
    title: str
    value: Callable[[Shares], Any]
    text: Callable[[Any], str]
    missing: str = "-"

    def cell(self, shares: Shares) -> tuple[Any, str]:
        """The value to sort by, and the text to show."""
        value = self.value(shares)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            return None, self.missing
        key = value[1] if isinstance(value, tuple) else value
        return key if isinstance(key, str) else float(key), self.text(value)


_WHOLE, _SHORT = "{:,}".format, "{:.2g}".format
_SIZE = Column("size", lambda t: t.size, _WHOLE)
_FREEZES = Column("freezes at", lambda t: t.freeze_step, _WHOLE)
_IDLE = Column("idle", lambda t: at_end(t, t.idle_share), words.percent)
_PREDICTED = (
    _SIZE,
    _FREEZES,
    Column("moves in steps", lambda t: t.moving_window, words.span, words.span(None)),
    Column("frozen at end", words.at_end, words.percent),
    _IDLE,
    Column("unchanged, not lost", lambda t: at_end(t, t.unchanged_share), words.percent),
    Column("progress", lambda t: t.delivered_progress, words.percent),
    Column("frozen below lr", lambda t: t.critical_lr, _SHORT),
)
_AUDITED = (
    Column("cause", lambda t: t.cause, printable),
    _SIZE,
    Column("frozen by step", lambda t: t.freeze_step, _WHOLE),
    Column("unchanged at end", unchanged_at_end, words.percent),
    _IDLE,
    Column("wholly since step", lambda t: t.unchanged_since, _WHOLE),
)


def columns(prediction: Prediction, result: FormatResult) -> list[Column]:
    """Those that say something about this result."""
    return [
        column
        for column in (_AUDITED if prediction.kind == "audit" else _PREDICTED)
        if column is _FREEZES or any(column.cell(t)[0] is not None for t in result.tensors.values())
    ]


def worst_first(prediction: Prediction, result: FormatResult) -> list[tuple[str, Shares]]:
    if prediction.kind == "audit":
        return stillest_tensors(result)
    return words.worst_tensors(result)
