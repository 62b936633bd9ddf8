"""One tensor's forecast as sums over its coordinates, so that tensors merge by adding."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ulpfreeze.forecast import response
from ulpfreeze.forecast.motion import Motion, magnitude_ranks, normal_draws
from ulpfreeze.forecast.response import Steps
from ulpfreeze.forecast.timeline import Rates, Timeline
from ulpfreeze.formats import Format
from ulpfreeze.replay.snapshots import Snapshots

_SNAPSHOT = 256  # coordinates
_FLAT = 2e-3  # keeps the ratio of two slopes finite where a share is 0 or 1


@dataclass
class Summary:
    """Sums over the coordinates, in one format. `curves` have a value at each step."""

    timeline: Timeline
    size: int = 0
    tables: dict[Rates, np.ndarray] = field(default_factory=dict)
    curves: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, other: Summary) -> None:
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
        """It passes through `shares` at `steps`, which mends the error of the sample."""
        self._summary, at = summary, summary.timeline.steps
        self._rates = {r: r.schedule.rates(at) / (r.peak or 1) for r in summary.tables}
        self.rate = np.max(list(self._rates.values()), axis=0)  # over the peak
        self._misses, self._slopes = np.zeros(len(at)), np.ones(len(at))
        index = np.searchsorted(at, steps)
        if (active := self.rate[index] > 0).any():
            own = self._tabled(1.0)[index][active]
            self._misses = np.interp(at, steps[active], shares[active] - own)
            self._slopes = np.interp(at, steps[active], own * (1 - own) + _FLAT)

    def shares(self, factor: np.ndarray | float = 1.0) -> np.ndarray:
        own = self._tabled(factor)
        # A miss where the curve is flat says little of where it is steep, so it never grows.
        mended = own + self._misses * np.minimum((own * (1 - own) + _FLAT) / self._slopes, 1)
        return np.where(self.rate > 0, np.clip(mended, 0, 1), 1.0)

    def _tabled(self, factor: np.ndarray | float) -> np.ndarray:
        before, after, toward = self._summary.timeline.between_knots
        total = np.zeros(len(before))
        for rates, table in self._summary.tables.items():
            column, part = response.columns(self._rates[rates] * factor)
            for knot, weight in ((before, 1 - toward), (after, toward)):
                low = table[knot, column]
                total += weight * (low + part * (table[knot, column + 1] - low))
        return total / self._summary.size


class Probed:
    """One tensor's sample, played out at the timeline's probes."""

    def __init__(self, motion: Motion, timeline: Timeline, size: int, largest: float) -> None:
        self._motion, self._timeline, self._size = motion, timeline, size
        rates, probes = motion.rates, timeline.probes
        weights, update = motion.at(probes)
        update_at_peak_lr = update * weights.dtype.type(rates.peak)
        self.steps = Steps(
            weights, update_at_peak_lr, None, motion.row, max(largest, np.abs(weights).max())
        )
        self._rates, self._all_rates = (
            rates.schedule.rates(at) / (rates.peak or 1) for at in (probes, timeline.steps)
        )
        self._after = weights + update_at_peak_lr * self._rates.astype(weights.dtype)[:, None]
        self._power = (
            np.einsum("ij,ij->i", update_at_peak_lr, update_at_peak_lr, dtype=float)
            / update_at_peak_lr.shape[1]
        )
        idle = self._spread(np.mean(self._after == weights, axis=1))
        early, late = motion.log_sigmas(timeline.steps)
        self._curves = {
            "idle": np.where(self._all_rates > 0, idle, 1.0),
            "intended": self._all_rates**2 * np.interp(timeline.steps, probes, self._power),
            "early": early,
            "late": late,
        }

    def summary(
        self, fmt: Format, rounding: str, exact: tuple[np.ndarray, np.ndarray] | None = None
    ) -> Summary:
        """`exact` holds the whole tensor's frozen shares at some steps: (steps, shares)."""
        timeline, steps = self._timeline, self._with_walk() if rounding == "kahan" else self.steps
        knots = steps.take(np.searchsorted(timeline.probes, timeline.knots))
        table = response.table(knots, fmt, rounding) * self._size
        summary = Summary(timeline, self._size, {self._motion.rates: table})
        played = response.play(steps, self._rates, fmt, rounding)
        # A table takes a block's scale as fixed. The kernels do not.
        known = exact or ((timeline.probes, played.frozen) if fmt.block else _NOTHING)
        curves = self._curves | {"frozen": Curve(summary, *known).shares()}
        intended = np.maximum(self._power * self._rates**2, 1e-300)
        curves["applied"] = curves["intended"] * self._spread(played.applied / intended)
        if played.unchanged is not None and played.noise is not None:
            # The chance to move, and with it the noise, is in proportion to the rate.
            rates = np.maximum(self._rates, 1e-300)
            moving = self._spread((1 - played.unchanged) / rates) * self._all_rates
            curves["unchanged"] = np.maximum(1 - moving, curves["frozen"])
            curves["noise"] = self._spread(played.noise / rates) * self._all_rates
        summary.curves = {name: values * self._size for name, values in curves.items()}
        return summary

    def snapshots(self) -> Snapshots:
        timeline, row = self._timeline, self.steps.row
        blocks = self._after.shape[1] // row
        chosen = np.unique(np.linspace(0, blocks - 1, -(-_SNAPSHOT // row)).astype(int))
        at = np.ix_(
            np.searchsorted(timeline.probes, timeline.even),
            (chosen[:, None] * row + np.arange(row)).ravel(),
        )
        before, after = self.steps.weights[at], self._after[at]
        return Snapshots(timeline.even, before, after, row, float(self.steps.largest))

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """From the probes at which the rate is not 0, to every step."""
        timeline, active = self._timeline, self._rates > 0
        if not active.any():
            return np.zeros(len(timeline.steps))
        return np.interp(timeline.steps, timeline.probes[active], values[active])

    def _with_walk(self) -> Steps:
        weights = self.steps.weights
        reach = self._motion.reach(0, self._timeline.probes - 1)
        walked = (
            normal_draws(magnitude_ranks(weights[-1])[::-1])
            * reach[:, None]
            * (self.steps.update_at_peak_lr != 0)
        )
        return self.steps._replace(walked=walked.astype(weights.dtype))


_NOTHING = np.zeros(0, int), np.zeros(0)
