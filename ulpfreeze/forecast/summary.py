"""What a format does to a tensor's sampled steps, as sums, so that tensors merge by adding."""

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

# A table's columns are the float32 values with 6 mantissa bits, so that bits give the column.
_DROPPED = 17
_LOWEST, _HIGHEST = (int(np.float32(2.0**e).view(np.int32)) >> _DROPPED for e in (-32, 24))
COLUMNS = _HIGHEST - _LOWEST + 1
_SNAPSHOT = 256  # coordinates
_FLAT = 2e-3  # keeps the ratio of two slopes finite where a share is 0 or 1
_NOTHING = np.zeros(0, int), np.zeros(0)


class SampledSteps(NamedTuple):
    """Steps of one tensor's sample, (steps, coordinates)."""

    weights: np.ndarray
    update_at_peak_lr: np.ndarray
    row: int
    largest: float
    walked: np.ndarray | None = None  # since the run began; only Kahan's buffer needs it

    def take(self, rows: np.ndarray) -> "SampledSteps":
        weights, update = self.weights[rows], self.update_at_peak_lr[rows]
        walked = None if self.walked is None else self.walked[rows]
        return SampledSteps(weights, update, self.row, self.largest, walked)


class StepMeans(NamedTuple):
    """Means over the sample, at each step."""

    frozen: np.ndarray
    applied: np.ndarray  # applied * d
    unchanged: np.ndarray | None = None
    noise: np.ndarray | None = None  # (applied - d) ** 2


def share_table(steps: SampledSteps, fmt: Format, rounding: str) -> np.ndarray:
    """The frozen share at each step and rate, (steps, COLUMNS): see `table_columns`."""
    with np.errstate(all="ignore"):
        lost_below = _lost_below(steps, fmt, rounding)
        critical = np.abs(lost_below / steps.update_at_peak_lr).astype(np.float32)
    rows, width = critical.shape
    column = np.clip(critical.view(np.int32) >> _DROPPED, _LOWEST, _HIGHEST) - _LOWEST
    column += np.arange(rows, dtype=np.int32)[:, None] * COLUMNS
    counts = np.bincount(column.ravel(), minlength=rows * COLUMNS).reshape(rows, COLUMNS)
    return np.cumsum(counts[:, ::-1], axis=1)[:, ::-1] * (1 / width)


def table_columns(rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rates over the peak: a table's column, and how far each lies toward the next."""
    bits = np.minimum(rates, 1e30).astype(np.float32).view(np.int32)
    place = np.clip(bits / (1 << _DROPPED) - _LOWEST, 0, COLUMNS - 1 - 1e-6)
    low = place.astype(int)
    return low, place - low


def step_means(steps: SampledSteps, rates: np.ndarray, fmt: Format, rounding: str) -> StepMeans:
    """Each step at its rate over the peak. The remedies' figures are expected values."""
    d = steps.update_at_peak_lr * rates.astype(steps.update_at_peak_lr.dtype)[:, None]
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
    part = gaps % 1
    return StepMeans(
        np.mean(applied == 0, axis=1),
        np.mean(applied * d, axis=1),
        np.mean(np.maximum(1 - gaps, 0), axis=1),
        np.mean(part * (1 - part) * np.where(part, gap, 0) ** 2 + (applied - d) ** 2, axis=1),
    )


def _lost_below(steps: SampledSteps, fmt: Format, rounding: str) -> np.ndarray:
    """The update, in its own direction, up to which it is lost."""
    if rounding == "kahan":
        return _gap(_buffer(steps, fmt), steps.update_at_peak_lr, kahan_format(fmt)) / 2
    if rounding in ("stochastic", "master"):  # it loses only what the sum has lost before it
        return _gap(steps.weights, steps.update_at_peak_lr, FORMATS["fp32"]) / 2
    stored, scale = _stored(steps.weights, fmt, steps)
    return _gap(stored, steps.update_at_peak_lr, fmt) * (scale / 2)


def _buffer(steps: SampledSteps, fmt: Format) -> np.ndarray:
    """Kahan's buffer: the part of the distance walked that the stored weight does not hold."""
    start = np.multiply(*_stored(steps.weights, fmt, steps))
    now = np.multiply(*_stored(start + steps.walked, fmt, steps))
    return cpu.round_array(steps.walked - (now - start), _saturating(kahan_format(fmt)))


def _stored(weights: np.ndarray, fmt: Format, steps: SampledSteps) -> tuple[np.ndarray, np.ndarray]:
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


@dataclass
class Summary:
    """Sums over the coordinates, in one format. `curves` have a value at each step."""

    timeline: Timeline
    size: int = 0
    tables: dict[LearningRates, np.ndarray] = field(default_factory=dict)
    curves: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, other: Self) -> None:
        self.size += other.size
        for rates, table in other.tables.items():
            self.tables[rates] = self.tables.get(rates, 0) + table
        for name, curve in other.curves.items():
            self.curves[name] = self.curves.get(name, 0) + curve

    def mean(self, curve: str) -> np.ndarray:
        return self.curves[curve] / self.size


class Curve:
    """A summary's frozen share at each step, if every rate were some multiple of its own."""

    def __init__(self, summary: Summary, steps: np.ndarray, shares: np.ndarray) -> None:
        """It passes through `shares` at `steps`, which corrects the error of the sample."""
        self._summary, at = summary, summary.timeline.steps
        self._rates = {rates: rates.over_peak(at) for rates in summary.tables}
        self.rate = np.max(list(self._rates.values()), axis=0)  # over the peak
        self._errors, self._slopes = np.zeros(len(at)), np.ones(len(at))
        index = np.searchsorted(at, steps)
        if (active := self.rate[index] > 0).any():
            tabled = self._tabled(1.0)[index][active]
            self._errors = np.interp(at, steps[active], shares[active] - tabled)
            self._slopes = np.interp(at, steps[active], tabled * (1 - tabled) + _FLAT)

    def shares(self, factor: np.ndarray | float = 1.0) -> np.ndarray:
        tabled = self._tabled(factor)
        # An error where the curve is flat says little of where it is steep, so it never grows.
        damping = np.minimum((tabled * (1 - tabled) + _FLAT) / self._slopes, 1)
        return np.where(self.rate > 0, np.clip(tabled + self._errors * damping, 0, 1), 1.0)

    def _tabled(self, factor: np.ndarray | float) -> np.ndarray:
        before, after, toward = self._summary.timeline.between_knots
        total = np.zeros(len(before))
        for rates, table in self._summary.tables.items():
            column, part = table_columns(self._rates[rates] * factor)
            for knot, weight in ((before, 1 - toward), (after, toward)):
                low = table[knot, column]
                total += weight * (low + part * (table[knot, column + 1] - low))
        return total / self._summary.size


class TensorProbe:
    """One tensor's sample, replayed at the timeline's probes."""

    def __init__(self, motion: UpdateModel, timeline: Timeline) -> None:
        self._motion, self._timeline, self._size = motion, timeline, motion.sample.size
        rates, probes = motion.rates, timeline.probes
        weights, unit_update = motion.at(probes)
        update = unit_update * weights.dtype.type(rates.peak)
        largest = max(motion.sample.largest, np.abs(weights).max())
        self.steps = SampledSteps(weights, update, motion.sample.row, largest)
        self._rates, self._all_rates = rates.over_peak(probes), rates.over_peak(timeline.steps)
        self._after = weights + update * self._rates.astype(weights.dtype)[:, None]
        self._power = np.einsum("ij,ij->i", update, update, dtype=float) / update.shape[1]
        idle = self._spread(np.mean(self._after == weights, axis=1))
        early, late = motion.log_sigmas(timeline.steps)
        self._curves = {
            "idle": np.where(self._all_rates > 0, idle, 1.0),
            "intended": self._all_rates**2 * np.interp(timeline.steps, probes, self._power),
            "early": early,
            "late": late,
            "smaller": motion.log_sigmas(timeline.steps, False)[0] if motion.maybe_idle else early,
        }

    def summary(
        self, fmt: Format, rounding: str, exact: tuple[np.ndarray, np.ndarray] | None = None
    ) -> Summary:
        """`exact` holds the whole tensor's frozen shares at some steps: (steps, shares).

        The `rounding` "master" stands for a short copy of fp32 weights.
        """
        timeline, steps = self._timeline, self._with_walk() if rounding == "kahan" else self.steps
        knots = steps.take(np.searchsorted(timeline.probes, timeline.knots))
        table = share_table(knots, fmt, rounding) * self._size
        summary = Summary(timeline, self._size, {self._motion.rates: table})
        means = step_means(steps, self._rates, fmt, rounding)
        # A table takes a block's scale as fixed. The kernels do not.
        known = exact or ((timeline.probes, means.frozen) if fmt.block else _NOTHING)
        curves = self._curves | {"frozen": Curve(summary, *known).shares()}
        intended = np.maximum(self._power * self._rates**2, 1e-300)
        curves["applied"] = curves["intended"] * self._spread(means.applied / intended)
        if means.unchanged is not None and means.noise is not None:
            # The chance to move, and with it the noise, is in proportion to the rate.
            rates = np.maximum(self._rates, 1e-300)
            moving = self._spread((1 - means.unchanged) / rates) * self._all_rates
            curves["unchanged"] = np.maximum(1 - moving, curves["frozen"])
            curves["noise"] = self._spread(means.noise / rates) * self._all_rates
        if rounding == "master":
            curves |= self._copy(fmt)
        summary.curves = {name: values * self._size for name, values in curves.items()}
        return summary

    def _copy(self, fmt: Format) -> dict[str, np.ndarray]:
        """The way is from the first checkpoint to the last step, at every step of its curves."""
        start, width = self._motion.weights[:1], self._after.shape[1]
        whole = Segments.packed([width], [self.steps.row])
        first, old, new = (
            copy_of(w, fmt, whole, np.full((len(w), 1), self.steps.largest))
            for w in (start, self.steps.weights, self._after)
        )
        # The chance to change is in proportion to the rate.
        changed = self._spread(np.mean(old != new, axis=1) / np.maximum(self._rates, 1e-300))
        way = displacement_products(self._after[-1] - start[0], new[-1] - first[0])
        curves = {what: np.full(len(changed), values.mean()) for what, values in way.items()}
        return curves | {"changed": np.minimum(changed * self._all_rates, 1)}

    def snapshots(self) -> Snapshots:
        timeline, row = self._timeline, self.steps.row
        blocks = self._after.shape[1] // row
        chosen = np.unique(np.linspace(0, blocks - 1, -(-_SNAPSHOT // row)).astype(int))
        positions = (chosen[:, None] * row + np.arange(row)).ravel()
        at = np.ix_(np.searchsorted(timeline.probes, timeline.even), positions)
        before, after = self.steps.weights[at], self._after[at]
        return Snapshots(timeline.even, before, after, row, float(self.steps.largest))

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """From the probes at which the rate is not 0, to every step."""
        timeline, active = self._timeline, self._rates > 0
        if not active.any():
            return np.zeros(len(timeline.steps))
        return np.interp(timeline.steps, timeline.probes[active], values[active])

    def _with_walk(self) -> SampledSteps:
        weights = self.steps.weights
        reach = self._motion.reach(0, self._timeline.probes - 1)
        draws = normal_draws(magnitude_ranks(weights[-1])[::-1])
        walked = draws * reach[:, None] * (self.steps.update_at_peak_lr != 0)
        return self.steps._replace(walked=walked.astype(weights.dtype))
