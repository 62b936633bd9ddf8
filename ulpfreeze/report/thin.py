"""Fewer points for a long run, with its spikes kept."""

from __future__ import annotations

import numpy as np

IDLE = 255  # in a heat map, where nothing was asked of a tensor


def bins(steps: np.ndarray, most: int) -> np.ndarray:
    """Where each of at most `most` equal stretches of the run starts; empty ones are dropped."""
    if len(steps) <= most:
        return np.arange(len(steps))
    return np.unique(steps.searchsorted(np.linspace(steps[0], steps[-1], most, endpoint=False)))


def extremes(steps: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Real points of a curve: its ends, and each stretch's lowest and highest."""
    known = np.isfinite(values)
    steps, values = steps[known], values[known]
    if len(steps) <= most:
        return steps, values
    starts = bins(steps, most // 2 - 1)
    parts = zip(starts, np.split(values, starts[1:]), strict=True)
    picks = [start + i for start, part in parts for i in (part.argmin(), part.argmax())]
    kept = np.unique([0, *picks, len(steps) - 1])
    return steps[kept], values[kept]


def highest_percent(shares: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each stretch's highest share, passing over NaN. Only none and all give 0 and 100."""
    highest = np.fmax.reduceat(shares, starts)
    percent = np.clip(np.rint(100 * highest), highest > 0, 99 + (highest >= 1))
    return np.where(np.isnan(highest), IDLE, percent).astype(np.uint8)
