"""From a curve of shares to its freeze step, interval, moving window and likely step."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# How far a real low-precision run's share lies from the replay of its fp32 twin. The write-up,
# under "Levels of evidence", says how this and the constants below were set.
REPLAY_MARGIN = 0.015
Z90 = 1.645

# The gap between a real share and its replay, taken as AR(1) noise. Set on seeds 100 to 103.
GAP = 0.65  # its standard deviation, over that of the share's change from step to step
MEMORY = 0.7  # its correlation from one step to the next
REACH = 50  # steps on each side of the freeze, in which that change is measured
_FEWEST_STEPS = 20  # to measure it from
_UNCORRELATED = 64  # steps apart, from which two gaps count as independent
_GAPS, _CELL = np.linspace(-4.5, 4.5, 61, retstep=True)  # in standard deviations


class Curves(NamedTuple):
    """The rules below, for many curves at once. Shares are (curves, steps), as `active` is."""

    steps: np.ndarray
    active: np.ndarray  # false at wholly idle steps, which are passed over
    threshold: float

    def freeze_steps(self, share: np.ndarray) -> list[int | None]:
        moving = (share < self.threshold) & self.active
        moves_later = np.logical_or.accumulate(moving[:, ::-1], axis=1)[:, ::-1]
        return [span and span[0] for span in self._spans(self.active & ~moves_later)]

    def intervals(self, low: np.ndarray, high: np.ndarray) -> list[tuple[int, int] | None]:
        ends = zip(
            self.freeze_steps(high), self.freeze_steps(low), self._spans(self.active), strict=True
        )
        return [
            None if first is None or span is None else (first, span[1] if last is None else last)
            for first, last, span in ends
        ]

    def windows(self, share: np.ndarray) -> list[tuple[int, int] | None]:
        """The first and the last step at which each share is below the threshold."""
        return self._spans((share < self.threshold) & self.active)

    def _spans(self, chosen: np.ndarray) -> list[tuple[int, int] | None]:
        """Each curve's first and last chosen step."""
        if not chosen.size:
            return [None] * len(chosen)
        first, last = self.steps[chosen.argmax(axis=1)], self.steps[~chosen[:, ::-1].argmax(axis=1)]
        spans = zip(first.astype(int).tolist(), last.astype(int).tolist(), strict=True)
        return [
            span if some else None
            for span, some in zip(spans, np.asarray(chosen.any(axis=1)), strict=True)
        ]

    @classmethod
    def one(cls, steps: np.ndarray, threshold: float) -> "Curves":
        return cls(steps, np.ones((1, len(steps)), bool), threshold)


def freeze_step(steps: np.ndarray, share: np.ndarray, threshold: float) -> int | None:
    """The first step from which the share stays at or above the threshold.

    The caller leaves out wholly idle steps.
    """
    return Curves.one(steps, threshold).freeze_steps(share[None])[0]


def freeze_interval(
    steps: np.ndarray, low: np.ndarray, high: np.ndarray, threshold: float
) -> tuple[int, int] | None:
    """The freeze steps of the highest and the lowest plausible curve.

    None if even the highest does not freeze. It ends at the last step if the lowest does not.
    """
    return Curves.one(steps, threshold).intervals(low[None], high[None])[0]


def likely_freeze_step(
    steps: np.ndarray, share: np.ndarray, threshold: float, interval: tuple[int, int] | None
) -> int | None:
    """The median of a real run's freeze step, within `interval`. None if the replay has none.

    A real run follows the replay's dips only roughly. Where one of them grazes the threshold, the
    replay's own freeze step depends on that dip alone; the median over the likely gaps does not.
    The caller leaves out wholly idle steps.
    """
    step = freeze_step(steps, share, threshold)
    if step is None or interval is None:
        return None
    at = int(np.searchsorted(steps, step))
    changes = np.diff(share[max(at - REACH, 0) : at + REACH])
    if len(changes) < _FEWEST_STEPS or not changes.std():
        return step
    gap = min(GAP * changes.std(), REPLAY_MARGIN / Z90)
    last = _last_dip((share - threshold) / gap)
    return int(np.clip(steps[min(last + 1, len(steps) - 1)], *interval))


def _last_dip(clearance: np.ndarray) -> int:
    """The last place from which staying above 0 to the end is less likely than not, or -1.

    The gap is a stationary AR(1) process, the same backwards. `chances` holds, for each gap at a
    place, the chance of having it and of never dipping from there on.
    """
    chances, later = _transition(_UNCORRELATED)[0], len(clearance)
    for place in np.flatnonzero(clearance < _GAPS[-1])[::-1].tolist():
        chances = chances @ _transition(min(later - place, _UNCORRELATED))
        chances *= np.clip((_GAPS + clearance[place]) / _CELL + 0.5, 0, 1)
        if chances.sum() < 0.5:
            return place
        later = place
    return -1


@functools.cache
def _transition(steps: int) -> np.ndarray:
    """From each gap, the chances of each gap `steps` later."""
    correlation = MEMORY**steps
    weights = np.exp(-((_GAPS - correlation * _GAPS[:, None]) ** 2) / (2 * (1 - correlation**2)))
    return weights / weights.sum(axis=1, keepdims=True)


def shortest_mantissa(steps: Sequence[int | None]) -> int | None:
    """From the freeze steps under m1 to m23, the length from which none freezes."""
    shortest = max((bits for bits, step in enumerate(steps, 1) if step is not None), default=0) + 1
    return shortest if shortest <= len(steps) else None
