"""What a format does to a sample's steps: at any rate, and at the schedule's own."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import Segments, Updates, kahan_format

# A table's columns are the float32 values with 6 mantissa bits, so that bits give the column.
_DROPPED = 17
_LOWEST, _HIGHEST = (int(np.float32(2.0**e).view(np.int32)) >> _DROPPED for e in (-32, 24))
COLUMNS = _HIGHEST - _LOWEST + 1


class Steps(NamedTuple):
    """Steps of one tensor's sample, (steps, coordinates)."""

    weights: np.ndarray
    update_at_peak_lr: np.ndarray
    walked: np.ndarray | None  # since the run began; only Kahan's buffer needs it
    row: int
    largest: float

    def take(self, rows: np.ndarray) -> Steps:
        walked = None if self.walked is None else self.walked[rows]
        return self._replace(
            weights=self.weights[rows],
            update_at_peak_lr=self.update_at_peak_lr[rows],
            walked=walked,
        )


class Played(NamedTuple):
    """Means over the sample, at each step."""

    frozen: np.ndarray
    applied: np.ndarray  # applied * d
    unchanged: np.ndarray | None = None
    noise: np.ndarray | None = None  # (applied - d) ** 2


def table(steps: Steps, fmt: Format, rounding: str) -> np.ndarray:
    """The frozen share at each step and rate, (steps, COLUMNS): read it with `columns`."""
    with np.errstate(all="ignore"):
        critical = np.abs(_lost_below(steps, fmt, rounding) / steps.update_at_peak_lr).astype(
            np.float32
        )
    rows, width = critical.shape
    column = np.clip(critical.view(np.int32) >> _DROPPED, _LOWEST, _HIGHEST) - _LOWEST
    column += np.arange(rows, dtype=np.int32)[:, None] * COLUMNS
    counts = np.bincount(column.ravel(), minlength=rows * COLUMNS).reshape(rows, COLUMNS)
    return np.cumsum(counts[:, ::-1], axis=1)[:, ::-1] * (1 / width)


def columns(rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rates over the peak: a table's column, and how far each lies toward the next."""
    bits = np.minimum(rates, 1e30).astype(np.float32).view(np.int32)
    place = np.clip(bits / (1 << _DROPPED) - _LOWEST, 0, COLUMNS - 1 - 1e-6)
    low = place.astype(int)
    return low, place - low


def play(steps: Steps, rates: np.ndarray, fmt: Format, rounding: str) -> Played:
    """Each step at its rate over the peak. The remedies' figures are expected values."""
    d = steps.update_at_peak_lr * rates.astype(steps.update_at_peak_lr.dtype)[:, None]
    if rounding == "nearest":
        width = d.shape[1]
        whole = Segments.packed([width], [steps.row])
        updates = Updates(
            steps.weights, steps.weights + d, whole, np.full((len(d), 1), steps.largest)
        )
        counts = cpu.count(updates, [fmt])
        return Played(counts.frozen[:, 0, 0] / width, counts.applied[:, 0, 0] / width)
    stored, scale = _stored(steps.weights, fmt, steps)
    if rounding == "stochastic":
        kept = (stored * scale + d) - stored * scale
    else:
        buffer = _buffer(steps, fmt)
        kept = cpu.round_array(buffer + d, _saturating(kahan_format(fmt))) - buffer
    kept, gap = kept.astype(float), _gap(stored, d, fmt) * scale
    gaps = np.abs(kept) / gap
    part = gaps % 1
    return Played(
        np.mean(kept == 0, axis=1),
        np.mean(kept * d, axis=1),
        np.mean(np.maximum(1 - gaps, 0), axis=1),
        np.mean(part * (1 - part) * np.where(part, gap, 0) ** 2 + (kept - d) ** 2, axis=1),
    )


def _lost_below(steps: Steps, fmt: Format, rounding: str) -> np.ndarray:
    """The update, in its own direction, up to which it is lost."""
    if rounding == "kahan":
        return _gap(_buffer(steps, fmt), steps.update_at_peak_lr, kahan_format(fmt)) / 2
    if rounding == "stochastic":  # it loses only what the sum has lost before it
        return _gap(steps.weights, steps.update_at_peak_lr, FORMATS["fp32"]) / 2
    stored, scale = _stored(steps.weights, fmt, steps)
    return _gap(stored, steps.update_at_peak_lr, fmt) * (scale / 2)


def _buffer(steps: Steps, fmt: Format) -> np.ndarray:
    """Kahan's: what the stored weight has yet to get of the way that it has come."""
    start = np.multiply(*_stored(steps.weights, fmt, steps))
    now = np.multiply(*_stored(start + steps.walked, fmt, steps))
    return cpu.round_array(steps.walked - (now - start), _saturating(kahan_format(fmt)))


def _stored(weights: np.ndarray, fmt: Format, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """The stored weights in units of their scale, and that scale."""
    scale = np.asarray(reference.tensor_scale(steps.largest, fmt))
    if fmt.block:
        magnitudes = np.abs(weights).reshape(-1, steps.row)
        scale = reference.block_scales(magnitudes, fmt, float(scale)).reshape(weights.shape)
    scale = scale.astype(weights.dtype)
    return cpu.round_array(weights / scale, _saturating(fmt)), scale


def _saturating(fmt: Format) -> Format:
    return replace(fmt, scaled=False, block=0, overflow="saturate")


def _gap(stored: np.ndarray, direction: np.ndarray, fmt: Format) -> np.ndarray:
    """The distance to the next value in `direction`."""
    inward = np.signbit(stored) != np.signbit(direction)
    nudge = np.finfo(stored.dtype).eps
    gap = reference.spacing(stored - stored * inward * nudge, fmt)
    if fmt.overflow == "saturate" and not (fmt.scaled and not fmt.block):
        gap[~inward & (np.abs(stored) >= np.float64(fmt.largest))] = np.inf
    return gap
