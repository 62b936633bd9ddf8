"""Estimates the harm of a freeze from the updates that are lost. docs/methods.md has the formulas.

The constants were tuned on `validation.settings.TUNING`. Never tune on a setting that is reported.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ulpfreeze.advice.sampled_updates import SampledUpdates, ratio, update_lost
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.results.freeze import Z90
from ulpfreeze.results.harm import SEVERE_FROM, Harm, Interval, judge
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares, tensor_sizes
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of

# The odds of the update lost, over the odds of the loss improvement lost. It is above 1 because
# the weights that still move make up for some of those that do not.
ODDS_RATIO = 5.5
MIN_NORM_IMPORTANCE = 0.04  # the norm weights' share of the importance, however few they are
ODDS_SPREAD = (3.0, 2.2)  # the 90% interval's factors on the odds, down and up, if little is lost
ALL_LOST_SPREAD = 3.0  # a further factor if all is lost: it then matters when the loss levels off
CHANCE_LOSS = 0.002  # the share of the loss improvement that chance alone can cost
FROZEN_POWER = 4  # an audit's frozen share, to this power, stands for the update lost
# The odds of a real run's delivered progress over those of its fp32 reference's replay. The range
# reaches far down because real weights move until they reach a value where they stick.
PROGRESS_ODDS = (0.38, 1.2)
PROGRESS_MARGIN = 0.005
NOISE_LIMIT = 0.6  # on stochastic rounding's accumulated noise, relative to the weights' RMS


class HarmEstimate(NamedTuple):
    """The fields of `FormatResult` of these names."""

    harm: str = Harm.UNDETERMINED.value
    gain_lost: float | None = None
    gain_lost_interval: Interval | None = None
    progress_interval: Interval | None = None


def _judged(
    lost: float | None, interval: Interval, progress: Interval | None = None
) -> HarmEstimate:
    return HarmEstimate(judge(lost, interval), lost, interval, progress)


HARMLESS = _judged(0.0, (0.0, 0.0))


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


def gain_lost(lost: float, odds_factor: float = 1.0) -> float:
    """Return the share of the loss improvement lost, for that share of the update `lost`."""
    lost = min(max(float(lost), 0.0), 1.0)
    return odds_factor * lost / (odds_factor * lost + ODDS_RATIO * (1 - lost))


def estimate(
    result: FormatResult,
    fmt: Format,
    rounding: str,
    updates: SampledUpdates,
    log_sigma: tuple[float, float],
    steps: int,
) -> HarmEstimate:
    """Estimate the harm in a run of so many `steps`. `log_sigma` is that of its `Analysis`."""
    if updates.overflows(fmt).any():
        return _judged(1.0, (SEVERE_FROM, 1.0))
    weights = importance(tensor_sizes(result))
    if rounding == "nearest":
        smaller, larger = log_sigma
        lost, high, low = (
            updates.losses(fmt, factor).sum(axis=0) @ weights
            for factor in (None, math.exp(-Z90 * smaller), math.exp(Z90 * larger))
        )
        progress = _progress_interval(result, fmt, updates, log_sigma)
        return _judged(gain_lost(lost), _interval(lost, low, high), progress)
    variance, kahan_applied = updates.stochastic_and_kahan(fmt)
    if rounding == "kahan":
        lost = update_lost(kahan_applied, updates.intended).sum(axis=0) @ weights
        return _judged(gain_lost(lost), _interval(lost, lost, lost))
    if updates.accumulated_noise(variance, steps) <= NOISE_LIMIT:
        return _judged(0.0, _interval(0, 0, 0))
    return HarmEstimate()


def _interval(lost: float, low: float, high: float) -> Interval:
    """Return the interval of `gain_lost`, for an update lost between `low` and `high`."""

    def log_odds(share: float) -> float:
        share = min(max(share, 1e-4), 1 - 1e-4)
        return math.log(share / (1 - share))

    calibration = np.log(ODDS_SPREAD) + np.clip(lost, 0, 1) * math.log(ALL_LOST_SPREAD)
    evidence = [log_odds(end) - log_odds(lost) for end in (low, high)]
    down, up = np.hypot(calibration, evidence)  # the two errors are independent
    upper = gain_lost(max(lost, 1e-4), math.exp(up)) + CHANCE_LOSS
    return gain_lost(lost, math.exp(-down)), min(upper, 1)


def _progress_interval(
    result: FormatResult, fmt: Format, updates: SampledUpdates, log_sigma: tuple[float, float]
) -> Interval | None:
    if (progress := result.delivered_progress) is None:
        return None

    def sampled_progress(factor: float) -> float:
        counts = updates.nearest([fmt], factor)
        return float(ratio(counts.applied.sum(), counts.intended.sum()))

    factors = np.exp(Z90 * np.array([-log_sigma[0], 0, log_sigma[1]]))
    sampled = np.array(list(map(sampled_progress, factors)))
    ends = np.clip(progress - sampled[1] + [sampled.min(), sampled.max()], 0, 1)
    odds = ends * PROGRESS_ODDS
    low, high = odds / (odds + 1 - ends) + [-PROGRESS_MARGIN, PROGRESS_MARGIN]
    return max(float(low), 0.0), max(min(float(high), 1.0), progress)


def estimate_audit(audit: Prediction, lr: np.ndarray | None) -> HarmEstimate:
    """Estimate the harm from an audit, which shows unchanged weights but no update's size."""
    ((name, result),) = audit.items()
    if name == "fp32" or audit.rounding == "kahan":
        return HARMLESS
    if audit.rounding == "stochastic" and _noise_bound(name, result) <= NOISE_LIMIT:
        return HARMLESS
    if audit.rounding != "nearest":
        # An audit sees neither the rounding noise nor the steps before a master copy began.
        return HarmEstimate()
    lrs = np.ones(len(result.steps)) if lr is None else np.nan_to_num(lr)
    weights, tensors = importance(tensor_sizes(result)), result.tensors.values()
    known = np.array([t.idle_share is not None and t.cause != Cause.UNDETERMINED for t in tensors])
    lost = np.array([_audited_update_lost(tensor, lrs) for tensor in tensors]) * weights
    low, high = lost[known].sum(), lost.sum()
    if audit.evidence != "every-step" or np.ptp(result.steps) > 2 * len(result.steps):
        high = 1.0  # a weight that moved once in a gap may have lost every other update
    interval = _interval(low, low, low)[0], _interval(high, high, high)[1]
    same_class = Harm.of(gain_lost(low)) is Harm.of(gain_lost(high))
    return _judged(gain_lost(low) if same_class else None, interval)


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
