"""A result as rows: a pandas frame, or CSV. docs/report.md lists the columns."""

import csv
import io
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.report.words import at_end, optional_at_end
from ulpfreeze.results.plain import SCHEMA
from ulpfreeze.results.prediction import Prediction

if TYPE_CHECKING:
    import pandas

# Every result has every column, so that the rows of several can be joined.
_COLUMNS = {
    **dict.fromkeys(["format", "tensor"], "string"),
    "size": "int64",
    **dict.fromkeys(["freeze_step", "freeze_earliest", "freeze_latest"], "Int64"),
    **dict.fromkeys(["moves_from", "moves_to"], "Int64"),
    **{f"{share}_share_at_end": "float64" for share in ("frozen", "idle", "unchanged")},
    **dict.fromkeys(["never_moved_share", "delivered_progress", "noise_to_signal"], "float64"),
    **dict.fromkeys(["critical_lr", "equivalent_lr"], "float64"),
    "cause": "string",
    "unchanged_since": "Int64",
    **dict.fromkeys(["kind", "evidence", "rounding"], "string"),
    "schema": "int64",
}
_CURVES = (
    "frozen_share",
    "idle_share",
    "progress",
    "sampling_error",
    "unchanged_share",
    "never_moved_share",
    "drift",
)
_FORMULA = ("=", "+", "-", "@", "'")  # a quote too, so that taking one off gives the name back


def as_csv(prediction: Prediction) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows(map(_cell, row) for row in _rows(prediction))
    return text.getvalue()


def as_frame(prediction: Prediction, per_step: bool = False) -> "pandas.DataFrame":
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError(
            'to_frame() needs pandas: install ulpfreeze with its "frame" extra, or pandas itself'
        ) from error
    if not per_step:
        frame = pd.DataFrame(list(_rows(prediction)), columns=list(_COLUMNS), dtype=object)
        return frame.astype(_COLUMNS)

    shown, forecast = next(iter(prediction.values())).steps, prediction.forecast_steps
    steps = shown if forecast is None else np.union1d(shown, forecast)
    entries = [(f, name, s) for f, r in prediction.items() for name, s in r.tensors.items()]
    columns: dict[str, object] = {}
    for key, labels in ("format", [e[0] for e in entries]), ("tensor", [e[1] for e in entries]):
        columns[key] = pd.Categorical(labels, list(dict.fromkeys(labels))).repeat(len(steps))
    columns["step"] = np.tile(steps, len(entries))
    lr = np.full(len(steps), np.nan)
    for at, rates in ((forecast, prediction.forecast_lr), (shown, prediction.lr)):
        if at is not None and rates is not None:
            lr[np.searchsorted(steps, at)] = rates
    if np.isfinite(lr).any():
        columns["lr"] = np.tile(lr, len(entries))
    for key, at in (*((key, shown) for key in _CURVES), ("forecast_share", forecast)):
        curves = {i: c for i, e in enumerate(entries) if (c := getattr(e[2], key)) is not None}
        if curves and at is not None:
            values, places = np.full((len(entries), len(steps)), np.nan), steps.searchsorted(at)
            for i, curve in curves.items():
                values[i, places] = curve
            columns[key] = values.ravel()
    return pd.DataFrame(columns, copy=False)


def _rows(prediction: Prediction) -> Iterator[list[str | float | None]]:
    """A column that is not set here is the field of that name, of the result or of the tensor."""
    for fmt, result in prediction.items():
        for name, shares in result.tensors.items():
            row = dict(vars(prediction) | vars(shares), format=fmt, tensor=name, schema=SCHEMA)
            row["freeze_earliest"], row["freeze_latest"] = shares.freeze_interval or (None, None)
            row["moves_from"], row["moves_to"] = shares.moving_window or (None, None)
            row["frozen_share_at_end"] = at_end(shares)
            row["idle_share_at_end"] = optional_at_end(shares, shares.idle_share)
            row["unchanged_share_at_end"] = optional_at_end(shares, shares.unchanged_share)
            if shares.never_moved_share is not None:
                row["never_moved_share"] = float(shares.never_moved_share[-1])
            yield [row[column] for column in _COLUMNS]


def _cell(value: str | float | None) -> str | float | None:
    """Text that no spreadsheet runs and no terminal obeys; an empty cell for what is unknown."""
    if isinstance(value, str):
        text = printable(value)
        return "'" + text if text.lstrip().startswith(_FORMULA) else text
    return None if value is None or math.isnan(value) else value
