"""The data that the page's script draws. Long curves are downsampled, with their spikes kept."""

import base64
from typing import Any

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.report.tables import tensor_columns
from ulpfreeze.results import findings
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.stream.tensor_kinds import in_layer_order
from ulpfreeze.support.arrays import StateDict

Curve = dict[str, list[float]]  # with the keys "x" and "y"
_MAX_POINTS = 1200  # in one curve
_MAX_CELLS = 2_000_000  # in all heat maps together. Each takes a byte before compression.
_MIN_COLUMNS, _MAX_COLUMNS = 32, 400  # in a heat map
_MIN_VISIBLE_SHARE = 0.01  # a lower curve would be hidden by the axis
IDLE_CELL = 255  # marks the steps in a heat map at which a tensor had no update


def page_data(prediction: Prediction) -> StateDict:
    first = next(iter(prediction.values()))
    names = in_layer_order({name: 0 for result in prediction.values() for name in result.tensors})
    name_indices = {name: i for i, name in enumerate(names)}
    heat_map_rows = len(names) * len(prediction)
    max_columns = int(np.clip(_MAX_CELLS // heat_map_rows, _MIN_COLUMNS, _MAX_COLUMNS))
    forecast_lr = _curve(prediction.forecast_steps, prediction.forecast_lr)
    return {
        "measure": share_label(prediction),
        "threshold": prediction.threshold,
        "start": min(_axis_start(first.steps), _axis_start(_heat_map_steps(prediction, first))),
        "end": max(int(first.steps[-1]), findings.last_step(prediction)),
        "lr": forecast_lr or _curve(first.steps, prediction.lr),
        "mantissas": prediction.mantissa_freeze_steps,
        "names": [printable(name) for name in names],
        "formats": [
            {
                "name": printable(name),
                "freeze": result.freeze_step,
                "interval": result.freeze_interval,
                "reported": _frozen_curve(prediction, result),
                "forecast": forecast_curve(prediction, result),
                "idle": _idle_curve(result),
                "unchanged": reported_curve(result, result.unchanged_share),
                **_tensor_data(prediction, result, name_indices, max_columns),
            }
            for name, result in prediction.items()
        ],
    }


def share_label(prediction: Prediction) -> str:
    """Name what `frozen_share` measures in this result.

    An audit sees only which weights kept their value. Under stochastic rounding or Kahan
    summation, though, it counts as frozen only those whose update is lost.
    """
    if prediction.kind == "audit" and prediction.rounding == "nearest":
        return "share of weights unchanged"
    return "share of weights frozen"


def reported_curve(
    result: FormatResult, values: np.ndarray | None, max_points: int = _MAX_POINTS
) -> Curve | None:
    """Return the curve of `values`, which has one value for each reported step."""
    return _curve(result.steps, _mask_idle_steps(result, values), max_points)


def forecast_curve(
    prediction: Prediction, result: FormatResult, max_points: int = _MAX_POINTS
) -> Curve | None:
    return _curve(prediction.forecast_steps, _masked_forecast(prediction, result), max_points)


def heat_map_is_forecast(result: FormatResult) -> bool:
    return all(tensor.forecast_share is not None for tensor in result.tensors.values())


def _axis_start(steps: np.ndarray) -> int:
    """Start one interval before the first step, so that its column is as wide as the next one."""
    return max(int(2 * steps[0] - steps[1]), 0) if len(steps) > 1 else 0


def _mask_idle_steps(shares: Shares, values: np.ndarray | None) -> np.ndarray | None:
    """Return `values` with NaN where every update is zero, which is not caused by rounding."""
    if values is None or shares.idle_share is None:
        return values
    return np.where(shares.idle_share >= 1, np.nan, values)


def _masked_forecast(prediction: Prediction, shares: Shares) -> np.ndarray | None:
    """Return the forecast share, with NaN where the learning rate is 0."""
    if shares.forecast_share is None or prediction.forecast_lr is None:
        return shares.forecast_share
    return np.where(prediction.forecast_lr == 0, np.nan, shares.forecast_share)


def _curve(
    steps: np.ndarray | None, values: np.ndarray | None, max_points: int = _MAX_POINTS
) -> Curve | None:
    if steps is None or values is None:
        return None
    x, y = downsample(steps, values, max_points)
    return {"x": x.tolist(), "y": [float(f"{value:.6g}") for value in y]} if len(x) else None


def _heat_map_steps(prediction: Prediction, result: FormatResult) -> np.ndarray:
    if prediction.forecast_steps is not None and heat_map_is_forecast(result):
        return prediction.forecast_steps
    return result.steps


def _frozen_curve(prediction: Prediction, result: FormatResult) -> Curve | None:
    if prediction.kind == "preflight" and result.forecast_share is not None:
        return None  # a preflight has observed no step, so it has only the forecast
    return reported_curve(result, result.frozen_share)


def _idle_curve(result: FormatResult) -> Curve | None:
    idle = reported_curve(result, result.idle_share)
    return idle if idle and max(idle["y"]) >= _MIN_VISIBLE_SHARE else None


def _tensor_data(
    prediction: Prediction, result: FormatResult, name_indices: dict[str, int], max_columns: int
) -> StateDict:
    """Return the data for the heat map and the table of tensors, with the worst tensor first."""
    tensors = findings.tensors_worst_first(prediction, result)
    steps = _heat_map_steps(prediction, result)
    starts = _bin_starts(steps, max_columns)
    curves: Any
    if heat_map_is_forecast(result):
        curves = (_masked_forecast(prediction, tensor) for tensor in tensors.values())
    else:
        curves = (_mask_idle_steps(tensor, tensor.frozen_share) for tensor in tensors.values())
    cells = b"".join(highest_percent(shares, starts).tobytes() for shares in curves)

    columns = []
    for column in tensor_columns(prediction, result):
        keys, texts = zip(*(column.cell(tensor) for tensor in tensors.values()), strict=True)
        # Ranks sort in the same order as the values, and take far fewer bytes.
        rank_of = {key: i for i, key in enumerate(sorted(set(keys) - {None}))}
        ranks = [rank_of.get(key) for key in keys]
        columns.append({"title": column.title, "ranks": ranks, "texts": texts})
    return {
        "tensors": [name_indices[name] for name in tensors],
        "freezes": [tensor.freeze_step for tensor in tensors.values()],
        "columns": columns,
        "heat": {
            "from": steps[starts].tolist(),
            "to": steps[np.append(starts[1:], len(steps)) - 1].tolist(),
            "cells": base64.b64encode(cells).decode(),
        },
    }


def _bin_starts(steps: np.ndarray, max_bins: int) -> np.ndarray:
    """Split the run into bins of equal length, and return the first index of each nonempty one."""
    if len(steps) <= max_bins:
        return np.arange(len(steps))
    return np.unique(steps.searchsorted(np.linspace(steps[0], steps[-1], max_bins, endpoint=False)))


def downsample(
    steps: np.ndarray, values: np.ndarray, max_points: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keep a curve's first and last points, and the lowest and the highest point of each bin."""
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    if len(steps) <= max_points:
        return steps, values
    starts = _bin_starts(steps, max_points // 2 - 1)
    kept = [0, len(steps) - 1]
    for start, bin_values in zip(starts, np.split(values, starts[1:]), strict=True):
        kept += [start + bin_values.argmin(), start + bin_values.argmax()]
    indices = np.unique(kept)
    return steps[indices], values[indices]


def highest_percent(shares: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return each bin's highest share as a whole percentage, ignoring NaN.

    Only exactly 0 gives 0, and only exactly 1 gives 100. A bin of only NaN gives `IDLE_CELL`.
    """
    highest = np.fmax.reduceat(shares, starts)
    minimum, maximum = np.where(highest > 0, 1, 0), np.where(highest >= 1, 100, 99)
    rounded = np.clip(np.rint(100 * highest), minimum, maximum)
    return np.where(np.isnan(highest), IDLE_CELL, rounded).astype(np.uint8)
