"""The one table model, and the tables that the terminal, the notebook and the page share."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.report import words
from ulpfreeze.report.words import at_end, optional_at_end, percent, usually_idle
from ulpfreeze.results.freeze import freeze_step
from ulpfreeze.results.prediction import Fix, FormatResult, Prediction, Shares, tensor_sizes
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of

WORST = 8  # tensors in a short table
_NEARLY_ALL = 0.95  # of the progress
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
    remark: Callable[[Shares], str] = lambda _: ""

    def cell(self, shares: Shares) -> tuple[str | float | None, str]:
        """The value to sort by, and the text to show."""
        value = self.value(shares)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            return None, self.missing
        key = value[1] if isinstance(value, tuple) else value
        return key if isinstance(key, str) else float(key), self.text(value) + self.remark(shares)


def _why_harmless(shares: Shares) -> str:
    """Beside a progress that would seem to contradict a freeze."""
    if (shares.delivered_progress or 0) < _NEARLY_ALL:
        return ""
    return " (mostly idle)" if usually_idle(shares) >= 0.5 else " (little lost)"


_WHOLE = "{:,}".format
_SIZE = Column("size", lambda t: t.size, _WHOLE)
_FREEZES = Column("freezes at", lambda t: t.freeze_step, _WHOLE, remark=_why_harmless)
_MOVES = Column("moves in steps", lambda t: t.moving_window, words.span)
_FROZEN = Column("frozen at end", at_end, percent)
_IDLE = Column("idle", lambda t: optional_at_end(t, t.idle_share), percent)
_USUALLY_IDLE = Column("idle", lambda t: None if t.idle_share is None else usually_idle(t), percent)
_NOT_LOST = Column("unchanged, not lost", lambda t: optional_at_end(t, t.unchanged_share), percent)
_PROGRESS = Column("progress", lambda t: t.delivered_progress, percent)
_CRITICAL = Column("frozen below lr", lambda t: t.critical_lr, "{:.2g}".format)
_CAUSE = Column("cause", lambda t: t.cause, printable)
_UNCHANGED = Column("unchanged at end", words.unchanged_at_end, percent)
_NEVER_MOVED = Column("never changed", lambda t: optional_at_end(t, t.never_moved_share), percent)
_SINCE = Column("wholly since step", lambda t: t.unchanged_since, _WHOLE)
_CHANGED = Column("changes at a step", lambda t: t.mean_changed_share, words.small_percent)
_SHOWN = Column("movement shown", lambda t: t.shown_share, percent)

COPIED = (_SIZE, _CHANGED, _SHOWN)
_PREDICTED = (_SIZE, _FREEZES, _MOVES, _FROZEN, _IDLE, _NOT_LOST, _PROGRESS, _CRITICAL)
_AUDITED = (_CAUSE, _SIZE, replace(_FREEZES, title="frozen by step"), _UNCHANGED, _IDLE, _SINCE)
# A terminal has room for fewer.
NARROW_PREDICTED = (_SIZE, _PROGRESS, _FREEZES, _FROZEN, _USUALLY_IDLE)
_NARROW_CAUSE = replace(_CAUSE, missing="")
NARROW_AUDITED = (_NARROW_CAUSE, _SIZE, replace(_UNCHANGED, title="unchanged"), _SINCE)


def columns(prediction: Prediction, result: FormatResult) -> list[Column]:
    """Those that say something about this result."""
    if prediction.master:
        return list(COPIED)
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


def by_kind(prediction: Prediction, result: FormatResult) -> dict[Kind, Shares]:
    """Each kind of tensor as one, the largest first. A mean is over the weights."""
    kinds = kinds_of(tensor_sizes(result))
    groups: dict[Kind, list[Shares]] = {}
    for name, kind in kinds.items():
        groups.setdefault(kind, []).append(result.tensors[name])
    merged = {kind: _merged(prediction, result, group) for kind, group in groups.items()}
    return dict(sorted(merged.items(), key=lambda item: -item[1].size))


def _merged(prediction: Prediction, result: FormatResult, group: list[Shares]) -> Shares:
    def mean(values: Iterable[Any]) -> Any:
        pairs = [(v, t.size) for v, t in zip(values, group, strict=True) if v is not None]
        if len({np.shape(value) for value, _ in pairs}) != 1:
            return None
        return sum(value * size for value, size in pairs) / sum(size for _, size in pairs)

    frozen, idle = mean(t.frozen_share for t in group), mean(t.idle_share for t in group)
    forecast = mean(t.forecast_share for t in group)
    steps, share, active = result.steps, frozen, slice(None) if idle is None else idle < 1
    if forecast is not None and prediction.forecast_steps is not None:
        steps, share, rates = prediction.forecast_steps, forecast, prediction.forecast_lr
        active = slice(None) if rates is None else rates > 0
    step = freeze_step(steps[active], share[active], prediction.threshold)
    # A forecast's own steps are finer than its curve's, and must not be contradicted.
    own = [t.freeze_step for t in group if t.freeze_step is not None]
    return Shares(
        size=sum(t.size for t in group),
        freeze_step=int(np.clip(step, min(own), max(own)))
        if step and len(own) == len(group)
        else step,
        freeze_interval=None,
        moving_window=None,
        delivered_progress=mean(t.delivered_progress for t in group),
        frozen_share=frozen,
        idle_share=idle,
        mean_changed_share=mean(t.mean_changed_share for t in group),
        shown_share=mean(t.shown_share for t in group),
        unchanged_share=mean(t.unchanged_share for t in group),
        never_moved_share=mean(t.never_moved_share for t in group),
    )


def kinds_table(prediction: Prediction, names: Sequence[str]) -> Table | None:
    """For one format or a few. None if the tensors are all of one kind."""
    lead = prediction[names[0]]
    results = {name: by_kind(prediction, prediction[name]) for name in names}
    if len(kinds := results[names[0]]) < 2:
        return None
    shown: Sequence[Column] = (_PROGRESS, _FREEZES) if len(names) < DETAILED else (_PROGRESS,)
    if prediction.kind == "audit":
        shown = (_UNCHANGED, _NEVER_MOVED)
    if prediction.master:
        shown = (_CHANGED, _SHOWN)
    counts = Counter(kinds_of(tensor_sizes(lead)).values())
    titles = [f"{name} {c.title}" if len(names) > 1 else c.title for name in names for c in shown]
    rows = [
        (
            kind.value,
            f"{counts[kind]:,}",
            f"{shares.size:,}",
            *(column.cell(results[name][kind])[1] for name in names for column in shown),
        )
        for kind, shares in kinds.items()
    ]
    return Table(("kind", "tensors", "weights", *titles), rows)


def distinct_fixes(result: FormatResult) -> list[Fix]:
    """No tensors in fp32 repeats no change, and all of them repeats master weights."""
    assert result.advice is not None
    seen, fixes = [[], list(result.tensors)], []
    for fix in result.advice.fixes:
        if fix.tensors not in seen or fix.kind == result.advice.recommended:
            fixes.append(fix)
            seen += [] if fix.tensors is None else [fix.tensors]
    return fixes


def fixes_table(result: FormatResult) -> Table:
    assert result.advice is not None
    fixes, rows = distinct_fixes(result), []
    for fix in fixes:
        harm = fix.harm or ("none" if fix.suffices else "-")  # an older result has no `harm`
        total, now = fix.total_bytes_per_parameter, result.advice.current_bytes_per_parameter
        cost = (
            ("-", "-") if total is None or now is None else (f"{total:.3g}", f"{total - now:+.3g}")
        )
        rows.append((fix.description, *cost, percent(fix.delivered_progress), harm))
    recommended = [i for i, fix in enumerate(fixes) if fix.kind == result.advice.recommended]
    header = ("fix", "bytes/weight with state", "against now", "progress", "harm left")
    return Table(header, rows, strong_rows=recommended)
