"""What the page's script draws from: a long run's curves are thinned, with their spikes kept."""

import base64
from typing import Any

import numpy as np

from ulpfreeze.errors import printable
from ulpfreeze.report import words
from ulpfreeze.report.tables import columns, worst_first
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.stream.tensor_kinds import in_layer_order
from ulpfreeze.support.arrays import StateDict

Curve = dict[str, list[float]]  # under "x" and "y"
POINTS = 1200  # of a curve
_CELLS = 2_000_000  # of all heat maps together, at a byte each before compression
_FEWEST, _MOST = 32, 400  # columns of a heat map
IDLE_CELL = 255  # in a heat map, where a tensor had no update


def page_data(prediction: Prediction) -> StateDict:
    lead = next(iter(prediction.values()))
    names = in_layer_order({name: 0 for result in prediction.values() for name in result.tensors})
    places = {name: i for i, name in enumerate(names)}
    width = int(np.clip(_CELLS // (len(names) * len(prediction)), _FEWEST, _MOST))
    lr = curve(prediction.forecast_steps, prediction.forecast_lr)
    return {
        "measure": measure(prediction),
        "threshold": prediction.threshold,
        "start": min(_start(lead.steps), _start(heat_steps(prediction, lead))),
        "end": max(int(lead.steps[-1]), words.last_step(prediction)),
        "lr": lr or curve(lead.steps, prediction.lr),
        "mantissas": prediction.mantissa_freeze_steps,
        "names": [printable(name) for name in names],
        "formats": [
            {
                "name": printable(name),
                "freeze": result.freeze_step,
                "interval": result.freeze_interval,
                "shown": _shown(prediction, result),
                "forecast": curve(prediction.forecast_steps, forecast_of(prediction, result)),
                "idle": _idle(result),
                "unchanged": curve(result.steps, active(result, result.unchanged_share)),
                **_tensors(prediction, result, places, width),
            }
            for name, result in prediction.items()
        ],
    }


def _start(steps: np.ndarray) -> int:
    """One gap before the first step, so that its column is as wide as the next."""
    return max(int(2 * steps[0] - steps[1]), 0) if len(steps) > 1 else 0


def measure(prediction: Prediction) -> str:
    """Under a remedy, an audit too tells what is lost from what is merely unchanged."""
    plain_audit = prediction.kind == "audit" and prediction.rounding == "nearest"
    return "unchanged share" if plain_audit else "frozen share"


def active(shares: Shares, values: np.ndarray | None) -> np.ndarray | None:
    """`values`, with NaN at the wholly idle steps, which are not rounding's doing."""
    if values is None or shares.idle_share is None:
        return values
    return np.where(shares.idle_share >= 1, np.nan, values)


def forecast_of(prediction: Prediction, shares: Shares) -> np.ndarray | None:
    """The forecast share, with NaN where the rate is 0."""
    if shares.forecast_share is None or prediction.forecast_lr is None:
        return shares.forecast_share
    return np.where(prediction.forecast_lr == 0, np.nan, shares.forecast_share)


def curve(steps: np.ndarray | None, values: np.ndarray | None, most: int = POINTS) -> Curve | None:
    if steps is None or values is None:
        return None
    x, y = extremes(steps, values, most)
    return {"x": x.tolist(), "y": [float(f"{v:.6g}") for v in y]} if len(x) else None


def heat_is_forecast(result: FormatResult) -> bool:
    return all(tensor.forecast_share is not None for tensor in result.tensors.values())


def heat_steps(prediction: Prediction, result: FormatResult) -> np.ndarray:
    steps = prediction.forecast_steps
    return steps if steps is not None and heat_is_forecast(result) else result.steps


def _shown(prediction: Prediction, result: FormatResult) -> Curve | None:
    if prediction.kind == "preflight" and result.forecast_share is not None:
        return None  # its input shows no step
    return curve(result.steps, active(result, result.frozen_share))


def _idle(result: FormatResult) -> Curve | None:
    idle = curve(result.steps, active(result, result.idle_share))
    return idle if idle and max(idle["y"]) >= 0.01 else None  # less lies on the axis


def _tensors(
    prediction: Prediction, result: FormatResult, places: dict[str, int], width: int
) -> StateDict:
    """The heat map and the table. Rows are in the order of the verdict, worst first."""
    ranked, steps = worst_first(prediction, result), heat_steps(prediction, result)
    starts, forecast = bins(steps, width), heat_is_forecast(result)
    curves: Any = (
        forecast_of(prediction, t) if forecast else active(t, t.frozen_share) for _, t in ranked
    )
    cells = b"".join(highest_percent(shares, starts).tobytes() for shares in curves)
    table = []
    for column in columns(prediction, result):
        keys, texts = zip(*(column.cell(tensor) for _, tensor in ranked), strict=True)
        # Ranks sort as the values do, in far fewer bytes.
        rank = {key: i for i, key in enumerate(sorted(set(keys) - {None}))}
        table.append({"title": column.title, "ranks": [rank.get(k) for k in keys], "texts": texts})
    return {
        "tensors": [places[name] for name, _ in ranked],
        "freezes": [tensor.freeze_step for _, tensor in ranked],
        "columns": table,
        "heat": {
            "from": steps[starts].tolist(),
            "to": steps[np.append(starts[1:], len(steps)) - 1].tolist(),
            "cells": base64.b64encode(cells).decode(),
        },
    }


def bins(steps: np.ndarray, most: int) -> np.ndarray:
    """Where each of at most `most` equal stretches of the run starts; empty ones are dropped."""
    if len(steps) <= most:
        return np.arange(len(steps))
    return np.unique(steps.searchsorted(np.linspace(steps[0], steps[-1], most, endpoint=False)))


def extremes(steps: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Real points of a curve: its ends, and each stretch's lowest and highest."""
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    if len(steps) <= most:
        return steps, values
    starts = bins(steps, most // 2 - 1)
    parts = zip(starts, np.split(values, starts[1:]), strict=True)
    picks = [start + i for start, part in parts for i in (part.argmin(), part.argmax())]
    points = np.unique([0, *picks, len(steps) - 1])
    return steps[points], values[points]


def highest_percent(shares: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each stretch's highest share, passing over NaN. Only none and all give 0 and 100."""
    highest = np.fmax.reduceat(shares, starts)
    rounded = np.clip(np.rint(100 * highest), highest > 0, 99 + (highest >= 1))
    return np.where(np.isnan(highest), IDLE_CELL, rounded).astype(np.uint8)
