"""The freeze step, and its interval, derived from the share of frozen weights at each step."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# How far a real low-precision run's frozen share lies from the replay of the fp32 reference run.
# The write-up, under "Levels of evidence", says how this and the constants below were set.
REPLAY_MARGIN = 0.015
Z90 = 1.645  # the half-width of a normal 90% interval, in standard deviations

# The gap between the real share and the replayed one is modelled as AR(1) noise. These constants
# were set on seeds 100 to 103.
GAP_SCALE = 0.65  # the gap's standard deviation, divided by that of the share's change per step
GAP_CORRELATION = 0.7  # from one step to the next
_WINDOW = 50  # the share's change is measured over this many steps on each side of the freeze
_MIN_CHANGES = 20  # fewer changes than this give no usable standard deviation
_INDEPENDENT_AFTER = 64  # two gaps this many steps apart count as independent
_GAP_GRID, _GRID_STEP = np.linspace(-4.5, 4.5, 61, retstep=True)  # in standard deviations


class Curves(NamedTuple):
    """Finds freeze steps for many curves at once. Shares and `active` are (curves, steps)."""

    steps: np.ndarray
    active: np.ndarray  # False at steps where every update is zero, which are skipped
    threshold: float

    def freeze_steps(self, share: np.ndarray) -> list[int | None]:
        """Return `freeze_step` for each curve."""
        moving = (share < self.threshold) & self.active
        moves_later = np.logical_or.accumulate(moving[:, ::-1], axis=1)[:, ::-1]
        frozen_spans = self._first_and_last(self.active & ~moves_later)
        return [None if span is None else span[0] for span in frozen_spans]

    def intervals(self, low: np.ndarray, high: np.ndarray) -> list[tuple[int, int] | None]:
        """Return `freeze_interval` for each pair of curves."""
        intervals: list[tuple[int, int] | None] = []
        for earliest, latest, active_span in zip(
            self.freeze_steps(high),
            self.freeze_steps(low),
            self._first_and_last(self.active),
            strict=True,
        ):
            if earliest is None or active_span is None:
                intervals.append(None)
            else:
                intervals.append((earliest, active_span[1] if latest is None else latest))
        return intervals

    def windows(self, share: np.ndarray) -> list[tuple[int, int] | None]:
        """Return the first and the last step at which each share is below the threshold."""
        return self._first_and_last((share < self.threshold) & self.active)

    def _first_and_last(self, mask: np.ndarray) -> list[tuple[int, int] | None]:
        """Return the first and the last step at which each row is True, or None if it never is."""
        if not mask.size:
            return [None] * len(mask)
        first = self.steps[mask.argmax(axis=1)]
        last = self.steps[-1 - mask[:, ::-1].argmax(axis=1)]
        spans = zip(first.astype(int).tolist(), last.astype(int).tolist(), strict=True)
        return [
            span if has_any else None
            for span, has_any in zip(spans, np.asarray(mask.any(axis=1)), strict=True)
        ]

    @classmethod
    def single(cls, steps: np.ndarray, threshold: float) -> "Curves":
        """Make an instance for one curve with no skipped steps."""
        return cls(steps, np.ones((1, len(steps)), bool), threshold)


def freeze_step(steps: np.ndarray, share: np.ndarray, threshold: float) -> int | None:
    """Return the first step from which the share stays at or above the threshold, or None.

    The caller must omit the steps at which every update is zero.
    """
    return Curves.single(steps, threshold).freeze_steps(share[None])[0]


def freeze_interval(
    steps: np.ndarray, low: np.ndarray, high: np.ndarray, threshold: float
) -> tuple[int, int] | None:
    """Return the freeze steps of the highest and the lowest plausible curve.

    The result is None if even the highest curve does not freeze. If only the lowest does not, the
    interval ends at the last step.
    """
    return Curves.single(steps, threshold).intervals(low[None], high[None])[0]


def likely_freeze_step(
    steps: np.ndarray, share: np.ndarray, threshold: float, interval: tuple[int, int] | None
) -> int | None:
    """Return the median of a real run's freeze step, within `interval`.

    A real run follows the dips in the replayed share only roughly. If one dip just touches the
    threshold, it alone decides the replay's freeze step. The median over the likely gaps between
    the two shares is less sensitive to it. The result is None if the replay does not freeze.
    The caller must omit the steps at which every update is zero.
    """
    step = freeze_step(steps, share, threshold)
    if step is None or interval is None:
        return None
    index = int(np.searchsorted(steps, step))
    changes = np.diff(share[max(index - _WINDOW, 0) : index + _WINDOW])
    if len(changes) < _MIN_CHANGES or not changes.std():
        return step
    gap_std = min(GAP_SCALE * changes.std(), REPLAY_MARGIN / Z90)
    last_dip = _median_last_dip((share - threshold) / gap_std)
    return int(np.clip(steps[min(last_dip + 1, len(steps) - 1)], *interval))


def _median_last_dip(margin: np.ndarray) -> int:
    """Return the last index from which a dip below the threshold is more likely than not, or -1.

    `margin` is the share's height above the threshold, in standard deviations of the gap. The gap
    is a stationary AR(1) process, so it can be followed backwards in time. For each grid value,
    `probabilities` holds the chance that the gap has that value at `index` and that the share
    never dips from there to the end.
    """
    probabilities = _transition_matrix(_INDEPENDENT_AFTER)[0]
    later_index = len(margin)
    for index in np.flatnonzero(margin < _GAP_GRID[-1])[::-1].tolist():
        distance = min(later_index - index, _INDEPENDENT_AFTER)
        probabilities = probabilities @ _transition_matrix(distance)
        probabilities *= np.clip((_GAP_GRID + margin[index]) / _GRID_STEP + 0.5, 0, 1)
        if probabilities.sum() < 0.5:
            return index
        later_index = index
    return -1


@functools.cache
def _transition_matrix(steps: int) -> np.ndarray:
    """Return the probability that the gap goes from grid value i to j in `steps` steps."""
    correlation = GAP_CORRELATION**steps
    deviations = _GAP_GRID - correlation * _GAP_GRID[:, None]
    weights = np.exp(-(deviations**2) / (2 * (1 - correlation**2)))
    return weights / weights.sum(axis=1, keepdims=True)


def shortest_mantissa(steps: Sequence[int | None]) -> int | None:
    """Return the fewest mantissa bits from which no format freezes, or None if the longest does.

    `steps` holds the freeze steps under m1 to m23.
    """
    freezing = [bits for bits, step in enumerate(steps, 1) if step is not None]
    shortest = max(freezing, default=0) + 1
    return shortest if shortest <= len(steps) else None
