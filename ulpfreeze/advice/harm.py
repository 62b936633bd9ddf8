"""Estimates the harm of a freeze from the updates that are lost. See docs/methods.md.

The constants here were tuned on `validation.settings.TUNING`. The others are in `calibration`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulpfreeze.advice.calibration import FITTED
from ulpfreeze.advice.equivalent_lr import (
    Offset,
    UpdateLost,
    lr_ratio_with_interval,
    offset_of,
    sticking,
)
from ulpfreeze.advice.gain_curve import GainCurves
from ulpfreeze.advice.sampled_updates import SampledUpdates, ratio, update_lost
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.results.freeze import Z90
from ulpfreeze.results.harm import MINOR_FROM, SEVERE_FROM, Harm, Interval, judge
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares, tensor_sizes
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of

MIN_NORM_IMPORTANCE = 0.04  # the norm weights' share of the importance, however few they are
FROZEN_POWER = 4  # an audit's frozen share, to this power, stands for the update lost
# The odds of a real run's delivered progress over those of its fp32 reference's replay. The range
# reaches far down because real weights move until they reach a value where they stick.
PROGRESS_ODDS = (0.38, 1.2)
PROGRESS_MARGIN = 0.005
NOISE_LIMIT = 0.6  # on stochastic rounding's accumulated noise, relative to the weights' RMS
_SETTLED_WITHIN = 0.05  # an audit's two bounds on the update lost count as one if this close
# A language model's loss falls by about this share of the log of its vocabulary's size.
_FALL_FROM_SCRATCH = 0.7
_SURELY_SCRATCH = 0.8  # the chance from which the harm is given in nats too


class HarmEstimate(NamedTuple):
    """The fields of `FormatResult` of these names."""

    harm: str = Harm.UNDETERMINED.value
    gain_lost: float | None = None
    gain_lost_interval: Interval | None = None
    loss_gap: float | None = None
    loss_gap_interval: Interval | None = None
    progress_interval: Interval | None = None
    equivalent_lr_ratio: float | None = None
    equivalent_lr: float | None = None
    equivalent_lr_interval: Interval | None = None


HARMLESS = HarmEstimate(Harm.NONE.value, 0.0, (0.0, 0.0))


@dataclass(frozen=True)
class HarmModel:
    """Turns a share of the update that one run loses into its harm."""

    curves: GainCurves
    peak_lr: float | None = None

    def in_replay(self, lost: UpdateLost, fmt: Format) -> HarmEstimate:
        """For a share that was found by rounding each of the run's fp32 steps to `fmt`."""
        traits = self.curves.traits
        stuck = sticking(traits.steps or 1, fmt.mantissa_bits)
        return self._estimate(lost, offset_of(FITTED.replay_offset, traits, stuck))

    def in_audit(self, share: float) -> HarmEstimate:
        """For a share that a real low-precision run is known to have lost."""
        offset = offset_of(FITTED.audit_offset, self.curves.traits)
        return self._estimate(UpdateLost.exactly(share), offset)

    def _estimate(self, lost: UpdateLost, offset: Offset) -> HarmEstimate:
        gain_lost, interval = self.curves.gain_lost(lost, offset)
        lr_ratio, lr_ratios = lr_ratio_with_interval(lost, offset)
        loss_gap, loss_gaps = _scaled(gain_lost, interval, self._improvement_in_nats())
        lr, lrs = _scaled(lr_ratio, lr_ratios, self.peak_lr)
        return HarmEstimate(
            harm=_judge_estimate(gain_lost, interval),
            gain_lost=gain_lost,
            gain_lost_interval=interval,
            loss_gap=loss_gap,
            loss_gap_interval=loss_gaps,
            equivalent_lr_ratio=lr_ratio,
            equivalent_lr=lr,
            equivalent_lr_interval=lrs,
        )

    def _improvement_in_nats(self) -> float | None:
        vocabulary = self.curves.traits.vocabulary
        if vocabulary is None or self.curves.chance_of_scratch < _SURELY_SCRATCH:
            return None
        return _FALL_FROM_SCRATCH * math.log(vocabulary)


def _judge_estimate(gain_lost: float | None, interval: Interval) -> str:
    """Like `judge`, but a guess that the learning rate is too high never clears a run."""
    harm, (low, high) = judge(gain_lost, interval), interval
    if harm == Harm.NONE and high >= MINOR_FROM and high - low > SEVERE_FROM:
        return Harm.UNDETERMINED.value
    return harm


def _scaled(
    value: float, interval: Interval, factor: float | None
) -> tuple[float, Interval] | tuple[None, None]:
    if factor is None:
        return None, None
    return value * factor, (interval[0] * factor, interval[1] * factor)


def importance(sizes: Mapping[str, int]) -> np.ndarray:
    """Return each tensor's weight in the model's update lost: the root of its size, normalized."""
    is_norm = np.array([kind is Kind.NORMS for kind in kinds_of(sizes).values()])
    weights = np.sqrt(list(sizes.values()))
    norm_share = 0.0
    if is_norm.any():
        norm_share = max(MIN_NORM_IMPORTANCE, weights[is_norm].sum() / weights.sum())
    for chosen, total in ((is_norm, norm_share), (~is_norm, 1 - norm_share)):
        weights[chosen] *= total / (weights[chosen].sum() or 1)
    return weights


def nearest_update_lost(
    updates: SampledUpdates, fmt: Format, weights: np.ndarray, log_sigma: tuple[float, float]
) -> UpdateLost:
    """`weights` are the tensors' `importance`, and `log_sigma` is that of the run's `Analysis`."""
    high, share, low = _over_update_sizes(
        lambda factor: float(updates.losses(fmt, factor).sum(axis=0) @ weights), log_sigma
    )
    return UpdateLost(share, low, high)


def _over_update_sizes(
    measure: Callable[[float], float], log_sigma: tuple[float, float]
) -> list[float]:
    """Measure with the updates at the low end of their 90% interval, as given, and at its top."""
    factors = math.exp(-Z90 * log_sigma[0]), 1.0, math.exp(Z90 * log_sigma[1])
    measured = {factor: measure(factor) for factor in set(factors)}  # in a replay, all are 1
    return [measured[factor] for factor in factors]


def estimate(
    result: FormatResult,
    fmt: Format,
    rounding: str,
    updates: SampledUpdates,
    log_sigma: tuple[float, float],
    model: HarmModel,
) -> HarmEstimate:
    """Estimate the harm from a replay or a forecast. `log_sigma` is that of its `Analysis`."""
    if updates.overflows(fmt).any():
        return HarmEstimate(Harm.SEVERE.value, 1.0, (SEVERE_FROM, 1.0))
    weights = importance(tensor_sizes(result))
    if rounding == "nearest":
        estimated = model.in_replay(nearest_update_lost(updates, fmt, weights, log_sigma), fmt)
        progress = _progress_interval(result, fmt, updates, log_sigma)
        return estimated._replace(progress_interval=progress)
    variance, kahan_applied = updates.stochastic_and_kahan(fmt)
    lost = 0.0
    if rounding == "kahan":
        lost = update_lost(kahan_applied, updates.intended).sum(axis=0) @ weights
    elif updates.accumulated_noise(variance, model.curves.traits.steps or 1) > NOISE_LIMIT:
        return HarmEstimate()
    return model.in_replay(UpdateLost.exactly(lost), fmt)


def _progress_interval(
    result: FormatResult, fmt: Format, updates: SampledUpdates, log_sigma: tuple[float, float]
) -> Interval | None:
    if (progress := result.delivered_progress) is None:
        return None

    def sampled_progress(factor: float) -> float:
        counts = updates.nearest(fmt, factor)
        return float(ratio(counts.applied.sum(), counts.intended.sum()))

    sampled = np.array(_over_update_sizes(sampled_progress, log_sigma))
    # A result that follows the stored weights has already allowed for those that stick.
    projected = progress if result.never_moved_share is None else max(sampled[1], progress)
    ends = np.clip(projected - sampled[1] + [sampled.min(), sampled.max()], 0, 1)
    if projected > 0:
        ends[0] *= progress / projected
    odds = ends * PROGRESS_ODDS
    low, high = odds / (odds + 1 - ends) + [-PROGRESS_MARGIN, PROGRESS_MARGIN]
    return max(float(low), 0.0), max(min(float(high), 1.0), progress)


def estimate_audit(audit: Prediction, lr: np.ndarray | None, model: HarmModel) -> HarmEstimate:
    """Estimate the harm from an audit's delivered progress, or else from its unchanged weights."""
    ((name, result),) = audit.items()
    if name == "fp32" or audit.rounding == "kahan":
        return HARMLESS
    if audit.rounding == "stochastic" and _noise_bound(name, result) <= NOISE_LIMIT:
        return HARMLESS
    if audit.rounding != "nearest":
        # An audit sees neither the rounding noise nor the steps before a master copy began.
        return HarmEstimate()
    if result.delivered_progress is not None:
        return _between(*_lost_by_progress(result), model)
    if progress := result.progress_interval:
        return _between(1 - progress[1], 1 - progress[0], model)._replace(
            progress_interval=progress
        )
    return _between(*_lost_by_frozen_shares(audit, lr), model)


def _between(low: float, high: float, model: HarmModel) -> HarmEstimate:
    """Estimate the harm from an audit's two bounds on the update lost."""
    least = model.in_audit(low)
    if low == high:
        return least
    most = model.in_audit(high)
    ends = *(least.gain_lost_interval or ()), *(most.gain_lost_interval or ())
    interval = min(ends), max(ends)
    if least.harm != most.harm:
        return HarmEstimate(gain_lost_interval=interval)
    harm = _judge_estimate(least.gain_lost, interval)
    if high - low > _SETTLED_WITHIN:  # the rate that trains alike is then too open to give
        return HarmEstimate(harm, least.gain_lost, interval)
    return least._replace(harm=harm, gain_lost_interval=interval)


def _lost_by_progress(result: FormatResult) -> tuple[float, float]:
    """Bound the update lost. A tensor with no measured progress may have lost all, or nothing."""
    tensors = result.tensors.values()
    weights = importance(tensor_sizes(result)) * [t.cause != Cause.NO_GRADIENT for t in tensors]
    weights /= weights.sum() or 1
    lost = 1 - np.array([t.delivered_progress for t in tensors], float)
    return float(weights @ np.nan_to_num(lost)), float(weights @ np.nan_to_num(lost, nan=1))


def _lost_by_frozen_shares(audit: Prediction, lr: np.ndarray | None) -> tuple[float, float]:
    """Bound the update lost: by the tensors whose cause is known, and by all."""
    (result,) = audit.values()
    lrs = np.ones(len(result.steps)) if lr is None else np.nan_to_num(lr)
    weights, tensors = importance(tensor_sizes(result)), result.tensors.values()
    known = np.array([t.idle_share is not None and t.cause != Cause.UNDETERMINED for t in tensors])
    lost = np.array([_audited_update_lost(tensor, lrs) for tensor in tensors]) * weights
    if audit.evidence != "every-step" or np.ptp(result.steps) > 2 * len(result.steps):
        return lost[known].sum(), 1.0  # a weight that moved once in a gap may have lost the rest
    return lost[known].sum(), lost.sum()


def _noise_bound(name: str, result: FormatResult) -> float:
    """Bound stochastic rounding's accumulated noise, relative to the weights: half a ULP a step."""
    if name not in FORMATS:
        return math.inf
    return math.sqrt(result.steps[-1]) * 2.0 ** -(FORMATS[name].mantissa_bits + 1)


def _audited_update_lost(tensor: Shares, lrs: np.ndarray) -> float:
    idle = np.zeros(len(lrs)) if tensor.idle_share is None else tensor.idle_share
    frozen = ratio(np.nan_to_num(tensor.frozen_share) - idle, 1 - idle)
    weights = lrs * (idle < 1)
    return float(weights @ frozen**FROZEN_POWER / (weights.sum() or 1))
