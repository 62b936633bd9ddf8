"""Rounds a tensor's modelled updates to a format. Results are sums, which add across tensors."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ulpfreeze.forecast.timeline import LearningRates, Timeline
from ulpfreeze.forecast.update_model import UpdateModel, magnitude_ranks, normal_draws
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import Segments, Updates, kahan_format
from ulpfreeze.replay.copies import copy_of, displacement_products
from ulpfreeze.replay.snapshots import Snapshots

# A table's columns are the float32 values with 6 mantissa bits, so a value's bits are its column.
_DROPPED_BITS = 17
_LOWEST, _HIGHEST = (int(np.float32(2.0**e).view(np.int32)) >> _DROPPED_BITS for e in (-32, 24))
COLUMNS = _HIGHEST - _LOWEST + 1
_SNAPSHOT_SIZE = 256  # weights of each tensor, for the advice
_POOL_SNAPSHOT_STRIDE = 8  # a pool's snapshots hold one in this many of its sampled weights
_FLAT = 2e-3  # keeps the ratio of two slopes finite where a share is 0 or 1
_NO_COUNTS = np.zeros(0, int), np.zeros(0)


class SampledSteps(NamedTuple):
    """Steps of one tensor's sample, (steps, weights)."""

    weights: np.ndarray
    update_at_peak_lr: np.ndarray
    row: int
    largest: float
    displacement: np.ndarray | None = None  # since the run began; only for Kahan summation

    def take(self, rows: np.ndarray) -> "SampledSteps":
        weights, update = self.weights[rows], self.update_at_peak_lr[rows]
        displacement = None if self.displacement is None else self.displacement[rows]
        return SampledSteps(weights, update, self.row, self.largest, displacement)


class StepMeans(NamedTuple):
    """Means over the sample, at each step."""

    frozen: np.ndarray
    applied: np.ndarray  # applied * d
    unchanged: np.ndarray | None = None
    noise: np.ndarray | None = None  # (applied - d) ** 2


def share_table(steps: SampledSteps, fmt: Format, rounding: str) -> np.ndarray:
    """Tabulate the frozen share by step and learning rate, as (steps, COLUMNS)."""
    with np.errstate(all="ignore"):
        lost_below = _lost_below(steps, fmt, rounding)
        critical = np.abs(lost_below / steps.update_at_peak_lr).astype(np.float32)
    rows, width = critical.shape
    column = np.clip(critical.view(np.int32) >> _DROPPED_BITS, _LOWEST, _HIGHEST) - _LOWEST
    column += np.arange(rows, dtype=np.int32)[:, None] * COLUMNS
    counts = np.bincount(column.ravel(), minlength=rows * COLUMNS).reshape(rows, COLUMNS)
    return np.cumsum(counts[:, ::-1], axis=1)[:, ::-1] * (1 / width)


def table_columns(lrs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the column of each lr / peak lr, and its fraction of the distance to the next."""
    bits = np.minimum(lrs, 1e30).astype(np.float32).view(np.int32)
    position = np.clip(bits / (1 << _DROPPED_BITS) - _LOWEST, 0, COLUMNS - 1 - 1e-6)
    low = position.astype(int)
    return low, position - low


def step_means(steps: SampledSteps, lrs: np.ndarray, fmt: Format, rounding: str) -> StepMeans:
    """Replay each step at its lr / peak lr. Stochastic rounding and Kahan give expected values."""
    d = steps.update_at_peak_lr * lrs.astype(steps.update_at_peak_lr.dtype)[:, None]
    if rounding == "nearest":
        width, largest = d.shape[1], np.full((len(d), 1), steps.largest)
        whole = Segments.packed([width], [steps.row])
        counts = cpu.count(Updates(steps.weights, steps.weights + d, whole, largest), [fmt])
        return StepMeans(counts.frozen[:, 0, 0] / width, counts.applied[:, 0, 0] / width)
    if rounding == "master":
        return StepMeans(np.mean(d == 0, axis=1), np.mean(np.square(d, dtype=float), axis=1))
    stored, scale = _stored(steps.weights, fmt, steps)
    if rounding == "stochastic":
        applied = (stored * scale + d) - stored * scale
    else:
        buffer = _buffer(steps, fmt)
        applied = cpu.round_array(buffer + d, _saturating(kahan_format(fmt))) - buffer
    applied, gap = applied.astype(float), _gap(stored, d, fmt) * scale
    gaps = np.abs(applied) / gap
    fraction = gaps % 1
    return StepMeans(
        np.mean(applied == 0, axis=1),
        np.mean(applied * d, axis=1),
        np.mean(np.maximum(1 - gaps, 0), axis=1),
        np.mean(
            fraction * (1 - fraction) * np.where(fraction, gap, 0) ** 2 + (applied - d) ** 2, axis=1
        ),
    )


def _lost_below(steps: SampledSteps, fmt: Format, rounding: str) -> np.ndarray:
    """Return the size below which each update, in its own direction, is lost."""
    if rounding == "kahan":
        return _gap(_buffer(steps, fmt), steps.update_at_peak_lr, kahan_format(fmt)) / 2
    if rounding in ("stochastic", "master"):  # these lose only what the float32 sum loses
        return _gap(steps.weights, steps.update_at_peak_lr, FORMATS["fp32"]) / 2
    stored, scale = _stored(steps.weights, fmt, steps)
    return _gap(stored, steps.update_at_peak_lr, fmt) * (scale / 2)


def _buffer(steps: SampledSteps, fmt: Format) -> np.ndarray:
    """Return Kahan's buffer: the part of the displacement that the stored weight lacks."""
    start = np.multiply(*_stored(steps.weights, fmt, steps))
    now = np.multiply(*_stored(start + steps.displacement, fmt, steps))
    return cpu.round_array(steps.displacement - (now - start), _saturating(kahan_format(fmt)))


def _stored(weights: np.ndarray, fmt: Format, steps: SampledSteps) -> tuple[np.ndarray, np.ndarray]:
    """Return the stored weights in units of their scale, and that scale."""
    scale = np.asarray(reference.tensor_scale(steps.largest, fmt))
    if fmt.block:
        magnitudes = np.abs(weights).reshape(-1, steps.row)
        scale = reference.block_scales(magnitudes, fmt, float(scale)).reshape(weights.shape)
    scale = scale.astype(weights.dtype)
    return cpu.round_array(weights / scale, _saturating(fmt)), scale


def _saturating(fmt: Format) -> Format:
    return replace(fmt, scaled=False, block=0, overflow="saturate")


def _gap(stored: np.ndarray, direction: np.ndarray, fmt: Format) -> np.ndarray:
    """Return the distance to the format's next value in `direction`."""
    inward = np.signbit(stored) != np.signbit(direction)
    nudge = np.finfo(stored.dtype).eps
    gap = reference.spacing(stored - stored * inward * nudge, fmt)
    if fmt.overflow == "saturate" and not (fmt.scaled and not fmt.block):
        gap[~inward & (np.abs(stored) >= np.float64(fmt.largest))] = np.inf
    return gap


@dataclass
class Summary:
    """Sums over the weights, in one format. `curves` have a value at each step."""

    timeline: Timeline
    size: int = 0
    tables: dict[LearningRates, np.ndarray] = field(default_factory=dict)
    curves: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, other: Self) -> None:
        self.size += other.size
        for lrs, table in other.tables.items():
            self.tables[lrs] = self.tables.get(lrs, 0) + table
        for name, curve in other.curves.items():
            self.curves[name] = self.curves.get(name, 0) + curve

    def mean(self, curve: str) -> np.ndarray:
        return self.curves[curve] / self.size


class Curve:
    """A summary's frozen share at each step, with the learning rate scaled by any factor."""

    def __init__(self, summary: Summary, steps: np.ndarray, shares: np.ndarray) -> None:
        """The curve is made to pass through `shares` at `steps`, to correct sampling error."""
        self._summary, at = summary, summary.timeline.steps
        self._lrs = {lrs: lrs.over_peak(at) for lrs in summary.tables}
        self.relative_lr = np.max(list(self._lrs.values()), axis=0)  # over the peak
        self._errors, self._slopes = np.zeros(len(at)), np.ones(len(at))
        index = np.searchsorted(at, steps)
        if (active := self.relative_lr[index] > 0).any():
            tabled = self._tabled(1.0)[index][active]
            self._errors = np.interp(at, steps[active], shares[active] - tabled)
            self._slopes = np.interp(at, steps[active], tabled * (1 - tabled) + _FLAT)

    def shares(self, factor: np.ndarray | float = 1.0) -> np.ndarray:
        tabled = self._tabled(factor)
        # An error where the curve is flat says little of where it is steep, so it never grows.
        damping = np.minimum((tabled * (1 - tabled) + _FLAT) / self._slopes, 1)
        return np.where(self.relative_lr > 0, np.clip(tabled + self._errors * damping, 0, 1), 1.0)

    def _tabled(self, factor: np.ndarray | float) -> np.ndarray:
        before, after, toward = self._summary.timeline.between_knots
        total = np.zeros(len(before))
        for lrs, table in self._summary.tables.items():
            column, fraction = table_columns(self._lrs[lrs] * factor)
            for knot, weight in ((before, 1 - toward), (after, toward)):
                low = table[knot, column]
                total += weight * (low + fraction * (table[knot, column + 1] - low))
        return total / self._summary.size


class TensorProbe:
    """One tensor's sample, replayed at the timeline's probes."""

    def __init__(self, model: UpdateModel, timeline: Timeline) -> None:
        self._model, self._timeline, self._size = model, timeline, model.sample.size
        lrs, probes = model.lrs, timeline.probes
        weights, unit_update = model.at(probes)
        update = unit_update * weights.dtype.type(lrs.peak)
        largest = max(model.sample.largest, np.abs(weights).max())
        self.steps = SampledSteps(weights, update, model.sample.row, largest)
        self._lrs, self._all_lrs = lrs.over_peak(probes), lrs.over_peak(timeline.steps)
        self._after = weights + update * self._lrs.astype(weights.dtype)[:, None]
        self._mean_square = np.einsum("ij,ij->i", update, update, dtype=float) / update.shape[1]
        idle = self._interpolate(np.mean(self._after == weights, axis=1))
        early, late = model.log_sigmas(timeline.steps)
        self._curves = {
            "idle": np.where(self._all_lrs > 0, idle, 1.0),
            "intended": self._all_lrs**2 * np.interp(timeline.steps, probes, self._mean_square),
            "early": early,
            "late": late,
            "smaller": model.log_sigmas(timeline.steps, False)[0] if model.maybe_idle else early,
        }

    def summary(
        self, fmt: Format, rounding: str, exact: tuple[np.ndarray, np.ndarray] | None = None
    ) -> Summary:
        """Sum up one format. `exact` is (steps, the whole tensor's counted frozen shares there).

        The `rounding` "master" stands for a low-precision copy of fp32 master weights.
        """
        timeline = self._timeline
        steps = self._with_displacement() if rounding == "kahan" else self.steps
        knots = steps.take(np.searchsorted(timeline.probes, timeline.knots))
        table = share_table(knots, fmt, rounding) * self._size
        summary = Summary(timeline, self._size, {self._model.lrs: table})
        means = step_means(steps, self._lrs, fmt, rounding)
        known = exact or _NO_COUNTS
        if fmt.block and not exact:  # the table assumes a fixed block scale, and the kernels do not
            known = timeline.probes, means.frozen
        curves = self._curves | {"frozen": Curve(summary, *known).shares()}
        intended = np.maximum(self._mean_square * self._lrs**2, 1e-300)
        curves["applied"] = curves["intended"] * self._interpolate(means.applied / intended)
        if means.unchanged is not None and means.noise is not None:
            # The chance to move, and with it the noise, is proportional to the learning rate.
            lrs = np.maximum(self._lrs, 1e-300)
            moving = self._interpolate((1 - means.unchanged) / lrs) * self._all_lrs
            curves["unchanged"] = np.maximum(1 - moving, curves["frozen"])
            curves["noise"] = self._interpolate(means.noise / lrs) * self._all_lrs
        if rounding == "master":
            curves |= self._master_copy_curves(fmt)
        summary.curves = {name: values * self._size for name, values in curves.items()}
        return summary

    def _master_copy_curves(self, fmt: Format) -> dict[str, np.ndarray]:
        """The displacement is from the first checkpoint to the end, so its curves are constant."""
        start, width = self._model.weights[:1], self._after.shape[1]
        whole = Segments.packed([width], [self.steps.row])
        first, old, new = (
            copy_of(w, fmt, whole, np.full((len(w), 1), self.steps.largest))
            for w in (start, self.steps.weights, self._after)
        )
        # The chance to change is proportional to the learning rate.
        changed = self._interpolate(np.mean(old != new, axis=1) / np.maximum(self._lrs, 1e-300))
        products = displacement_products(self._after[-1] - start[0], new[-1] - first[0])
        curves = {what: np.full(len(changed), values.mean()) for what, values in products.items()}
        return curves | {"changed": np.minimum(changed * self._all_lrs, 1)}

    def snapshots(self) -> Snapshots:
        timeline, row = self._timeline, self.steps.row
        width, size = self._after.shape[1], _SNAPSHOT_SIZE
        if len(self._model.sample.names) > 1:
            size = max(size, width // _POOL_SNAPSHOT_STRIDE)
        chosen = np.unique(np.linspace(0, width // row - 1, -(-size // row)).astype(int))
        positions = (chosen[:, None] * row + np.arange(row)).ravel()
        at = np.ix_(np.searchsorted(timeline.probes, timeline.even), positions)
        before, after = self.steps.weights[at], self._after[at]
        return Snapshots(timeline.even, before, after, row, float(self.steps.largest))

    def _interpolate(self, values: np.ndarray) -> np.ndarray:
        """Interpolate to every step, from the probes whose learning rate is not 0."""
        timeline, active = self._timeline, self._lrs > 0
        if not active.any():
            return np.zeros(len(timeline.steps))
        return np.interp(timeline.steps, timeline.probes[active], values[active])

    def _with_displacement(self) -> SampledSteps:
        weights = self.steps.weights
        rms_distance = self._model.rms_distance(0, self._timeline.probes - 1)
        draws = normal_draws(magnitude_ranks(weights[-1])[::-1])
        displacement = draws * rms_distance[:, None] * (self.steps.update_at_peak_lr != 0)
        return self.steps._replace(displacement=displacement.astype(weights.dtype))
