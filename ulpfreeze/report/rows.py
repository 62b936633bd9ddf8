"""A result as rows: a pandas frame, or CSV. docs/files.md lists the columns."""

import csv
import io
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.results.findings import at_end, optional_at_end
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.results.serialization import SCHEMA

if TYPE_CHECKING:
    import pandas

# The columns and their pandas dtypes. Every result has them all, so results can be concatenated.
_COLUMNS = {
    "format": "string",
    "tensor": "string",
    "size": "int64",
    "freeze_step": "Int64",
    "freeze_earliest": "Int64",
    "freeze_latest": "Int64",
    "moves_from": "Int64",
    "moves_to": "Int64",
    "frozen_share_at_end": "float64",
    "idle_share_at_end": "float64",
    "unchanged_share_at_end": "float64",
    "never_moved_share": "float64",
    "delivered_progress": "float64",
    "noise_to_signal": "float64",
    "critical_lr": "float64",
    "equivalent_lr": "float64",
    "cause": "string",
    "unchanged_since": "Int64",
    "kind": "string",
    "evidence": "string",
    "rounding": "string",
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
# A spreadsheet runs a cell that starts with one of the first four, so such text gets a leading
# quote. Text that starts with a quote gets one too, so that removing one always restores the text.
_QUOTED_PREFIXES = ("=", "+", "-", "@", "'")


def as_csv(prediction: Prediction) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows(map(_csv_cell, row) for row in _rows(prediction))
    return text.getvalue()


def as_frame(prediction: Prediction, per_step: bool = False) -> "pandas.DataFrame":
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError(
            'to_frame() needs pandas: install ulpfreeze with its "frame" extra, or pandas itself'
        ) from error
    if per_step:
        return pd.DataFrame(_per_step_columns(prediction), copy=False)
    frame = pd.DataFrame(list(_rows(prediction)), columns=list(_COLUMNS), dtype=object)
    return frame.astype(_COLUMNS)


def _per_step_columns(prediction: Prediction) -> dict[str, object]:
    """Return the columns of a frame with a row for each format, tensor and step."""
    import pandas as pd

    reported_steps = next(iter(prediction.values())).steps
    forecast_steps = prediction.forecast_steps
    steps = reported_steps if forecast_steps is None else np.union1d(reported_steps, forecast_steps)
    format_names, tensor_names, tensors = [], [], []
    for format_name, result in prediction.items():
        for tensor_name, shares in result.tensors.items():
            format_names.append(format_name)
            tensor_names.append(tensor_name)
            tensors.append(shares)

    columns: dict[str, object] = {}
    for column, labels in (("format", format_names), ("tensor", tensor_names)):
        columns[column] = pd.Categorical(labels, list(dict.fromkeys(labels))).repeat(len(steps))
    columns["step"] = np.tile(steps, len(tensors))

    lr = np.full(len(steps), np.nan)
    if forecast_steps is not None and prediction.forecast_lr is not None:
        lr[steps.searchsorted(forecast_steps)] = prediction.forecast_lr
    if prediction.lr is not None:
        lr[steps.searchsorted(reported_steps)] = prediction.lr
    if np.isfinite(lr).any():
        columns["lr"] = np.tile(lr, len(tensors))

    for field in (*_CURVES, "forecast_share"):
        curve_steps = forecast_steps if field == "forecast_share" else reported_steps
        curves = [getattr(shares, field) for shares in tensors]
        if curve_steps is None or all(curve is None for curve in curves):
            continue
        values = np.full((len(tensors), len(steps)), np.nan)
        positions = steps.searchsorted(curve_steps)
        for i, curve in enumerate(curves):
            if curve is not None:
                values[i, positions] = curve
        columns[field] = values.ravel()
    return columns


def _rows(prediction: Prediction) -> Iterator[list[str | float | None]]:
    """Yield the values of `_COLUMNS` for each format and tensor.

    A column that is not set here takes the tensor's or the prediction's field of that name.
    """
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


def _csv_cell(value: str | float | None) -> str | float | None:
    """Escape spreadsheet formulas and control characters, and leave missing numbers empty."""
    if isinstance(value, str):
        text = printable(value)
        return "'" + text if text.lstrip().startswith(_QUOTED_PREFIXES) else text
    return None if value is None or math.isnan(value) else value
