"""What formats and roundings do to the sampled updates of a run."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import MANTISSAS, RANDOM_BITS, Counts, Segments, Updates, kahan_format
from ulpfreeze.replay.snapshots import Snapshots

_MAX_SAMPLED = 1 << 20  # updates; with more than this, only every few steps are kept,
_MIN_STEPS = 8  # but at least this many
# An update is an outlier at this many times this quantile of its step's updates.
_OUTLIER_FACTOR, _OUTLIER_QUANTILE = 10, 0.97
_QUANTILE_SAMPLE = 1 << 16  # enough values to estimate a quantile
_STEP_QUANTILE = 0.9  # no step weighs more than this quantile of its tensor's steps

Factor = np.ndarray | float  # on the updates: one for all steps, or one for each


class NearestSums(NamedTuple):
    intended: np.ndarray
    applied: np.ndarray
    frozen: np.ndarray


class SampledUpdates:
    """A sample of each tensor's updates. Sums are (steps, tensors), scaled to whole tensors."""

    def __init__(self, by_name: Mapping[str, Snapshots], sizes: Mapping[str, int]) -> None:
        # The tensors of a pool share their snapshots, which are then counted only once.
        index: dict[Snapshots, int] = {}
        self._of_tensor = np.array([index.setdefault(by_name[name], len(index)) for name in sizes])
        snapshots = list(index)
        widths = np.array([s.after.shape[1] for s in snapshots])
        steps = snapshots[0].steps
        stride = max(1, min(len(steps) * widths.sum() // _MAX_SAMPLED, len(steps) // _MIN_STEPS))
        self.steps, self._scale = steps[::stride], list(sizes.values()) / widths[self._of_tensor]
        self._before = np.concatenate([s.before[::stride] for s in snapshots], axis=1)
        self._after = np.concatenate([s.after[::stride] for s in snapshots], axis=1)
        self._segments = Segments.packed(widths, [s.row for s in snapshots])
        self._largest = np.array([s.largest for s in snapshots])
        self.largest = self._largest[self._of_tensor]
        self._unscaled: dict[tuple[Format, bool], Counts] = {}

    def _by_tensor(self, sums: np.ndarray) -> np.ndarray:
        return sums.take(self._of_tensor, axis=1) * self._scale

    def _sum(self, values: np.ndarray) -> np.ndarray:
        finite = np.where(np.isfinite(values), values, 0).astype(float)
        return self._by_tensor(np.add.reduceat(finite, self._segments.start, axis=1))

    @cached_property
    def intended(self) -> np.ndarray:
        return self._sum((self._after - self._before).astype(float) ** 2)

    def overflows(self, fmt: Format) -> np.ndarray:
        if fmt.scaled or fmt.block:
            return np.zeros(len(self.largest), bool)
        return self.largest > fmt.largest

    @cached_property
    def _trimmed(self) -> np.ndarray:
        """The weights after each step, with the few outlier updates undone."""
        trimmed, starts = self._after.copy(), self._segments.start
        for before, after in zip(self._before, trimmed, strict=True):
            size = np.abs(after - before)
            if not (moved := size > 0).any():
                continue
            typical = np.quantile(
                size[moved][:: moved.sum() // _QUANTILE_SAMPLE + 1], _OUTLIER_QUANTILE
            )
            # A small tensor may have a far higher lr than the others, so its own level counts.
            logs = np.add.reduceat(np.log(size + ~moved), starts)
            level = np.exp(logs / np.add.reduceat(moved, starts, dtype=int).clip(1))
            limit = _OUTLIER_FACTOR * np.maximum(level, typical)
            np.copyto(after, before, where=size > limit.repeat(self._segments.length))
        return self._after if np.array_equal(trimmed, self._after) else trimmed

    def nearest(self, fmt: Format, factor: Factor = 1.0, trim: bool = False) -> NearestSums:
        """Count a projected replay, with each step's updates multiplied by `factor`."""
        after = self._trimmed if trim else self._after
        if np.any(factor != 1):
            scaled = self._before + (after - self._before) * np.reshape(factor, (-1, 1))
            counts = self._count(fmt, scaled.astype(after.dtype))
        else:
            if (key := (fmt, after is self._after)) not in self._unscaled:
                self._unscaled[key] = self._count(fmt, after)
            counts = self._unscaled[key]
        sums = counts.intended, counts.applied[..., 0], counts.frozen[..., 0]
        return NearestSums(*map(self._by_tensor, sums))

    def _count(self, fmt: Format, after: np.ndarray) -> Counts:
        known = np.broadcast_to(self._largest, (len(after), len(self._largest)))
        return cpu.count(Updates(self._before, after, self._segments, known), [fmt])

    def losses(self, fmt: Format, factor: Factor = 1.0) -> np.ndarray:
        """Return the share of each tensor's total update that nearest rounding loses, by step."""
        sums = self.nearest(fmt, factor, trim=True)
        if np.all(factor == 1):
            return (1 - ratio(sums.applied, sums.intended)) * self._unscaled_step_weights
        return update_lost(sums.applied, sums.intended)

    @cached_property
    def _unscaled_step_weights(self) -> np.ndarray:
        return _step_weights(self._sum((self._trimmed - self._before).astype(float) ** 2))

    def stochastic_and_kahan(self, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
        """Return stochastic rounding's variance, and sum(applied * d) under Kahan summation."""
        d = self._after - self._before
        total = self._round(self._before, fmt, None) + d
        near = self._round(total, fmt, 0.0)
        far = self._round(total, fmt, 1 - 2.0**-RANDOM_BITS)
        with np.errstate(invalid="ignore"):
            variance = np.abs((total - near).astype(float) * (far - total))
            # A buffer must pass half the gap to move its weight, so a value near that decides.
            buffer = cpu.round_array(np.copysign(0.375 * np.abs(far - near), d), kahan_format(fmt))
            applied = cpu.round_array(buffer + d, kahan_format(fmt)) - buffer
            return self._sum(variance), self._sum(applied.astype(float) * d)

    def movement_in_ulps(self, fmt: Format) -> float | None:
        """Return the median displacement over the run, in ULPs, among the weights that move."""
        if (ulps := self._movement_in_fp32_ulps) is None:
            return None
        # Only the mantissa counts, since a scaled format's exponent range follows the weights.
        return ulps * 2.0 ** min(fmt.mantissa_bits - MANTISSAS, 0)

    @cached_property
    def _movement_in_fp32_ulps(self) -> float | None:
        subset = slice(None, None, self._before.shape[1] // _QUANTILE_SAMPLE | 1)
        start, end = self._before[0, subset], self._after[-1, subset]
        scale = np.bincount(self._of_tensor, self._scale)
        sizes = scale.repeat(self._segments.length)[subset] * (start != end)
        if not sizes.any():
            return None
        gaps = reference.spacing(np.maximum(abs(start), abs(end)), FORMATS["fp32"])
        order = np.argsort(ulps := np.abs(end - start) / gaps)
        return float(ulps[order[np.searchsorted(np.cumsum(sizes[order]), sizes.sum() / 2)]])

    def accumulated_noise(self, variance: np.ndarray, steps: int) -> float:
        """Return stochastic rounding's noise over the whole run, relative to the weights' RMS."""
        norm = self._sum(self._after.astype(float) ** 2)[-1].sum()
        return float(np.sqrt(ratio(variance.sum(axis=1).mean() * steps, norm)))

    def _round(self, x: np.ndarray, fmt: Format, random: float | None) -> np.ndarray:
        def rounded(part: np.ndarray, row: int, largest: float) -> np.ndarray:
            fractions = None if random is None else np.full(part.size, random)
            rows = reference.round_to(part.reshape(-1, row), fmt, fractions, largest)
            return rows.reshape(part.shape)

        if not (fmt.scaled or fmt.block):
            return rounded(x, 1, 0.0)
        parts = np.split(x, self._segments.start[1:], axis=1)
        return np.concatenate(list(map(rounded, parts, self._segments.row, self._largest)), axis=1)


def ratio(applied: np.ndarray, intended: np.ndarray) -> np.ndarray:
    return np.divide(applied, intended, np.ones_like(applied, float), where=intended > 0)


def update_lost(applied: np.ndarray, intended: np.ndarray) -> np.ndarray:
    """Return each step's part of the share of a tensor's total update that is lost."""
    return (1 - ratio(applied, intended)) * _step_weights(intended)


def _step_weights(intended: np.ndarray) -> np.ndarray:
    """Weight a step by its length, as its effect on the loss is, and not by its squared length."""
    length = np.sqrt(intended)
    cap = np.quantile(length, _STEP_QUANTILE, axis=0)
    length = np.where(cap > 0, np.minimum(length, cap), length)
    return length / length.sum(axis=0).clip(1e-300)
