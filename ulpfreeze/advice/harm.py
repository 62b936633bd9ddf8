"""The harm of a freeze, estimated from lost updates. docs/harm.md gives the method.

The constants were set on `validation.settings.TUNING`. Never tune on the settings that it reports.
"""

import math
from collections.abc import Mapping

import numpy as np

from ulpfreeze.advice.sampled_updates import SampledUpdates, ratio, update_lost
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.results.freeze import Z90
from ulpfreeze.results.harm import SEVERE_FROM, Harm, Interval, judge
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares, tensor_sizes
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of

ODDS = 5.5  # of losing the way, over those of losing the gain: the other weights make up for some
GAINS = 0.04  # of the way is the norms' gains', however few weights they are
SPREAD = (3.0, 2.2)  # a 90% interval's factors in the odds, down and up, when little is lost
WIDER = 3.0  # and times this when all is: then it matters how soon the loss levels off
FLOOR = 0.002  # of the gain, which chance alone can cost
FROZEN_POWER = 4  # an audit's frozen share, to this power, stands for the way lost
PROGRESS_ODDS = (0.38, 1.2)  # a real run's, over its twin's: its weights move until they stick
PROGRESS_MARGIN = 0.005
NOISE_LIMIT = 0.6  # stochastic rounding's summed noise, against the weights' own size


def importance(sizes: Mapping[str, int]) -> np.ndarray:
    """Each tensor's part in the whole way. It goes with the root of its size."""
    gains = np.array([kind is Kind.NORMS for kind in kinds_of(sizes).values()])
    parts = np.sqrt(list(sizes.values()))
    share = max(GAINS, parts[gains].sum() / parts.sum()) if gains.any() else 0.0
    for chosen, total in ((gains, share), (~gains, 1 - share)):
        parts[chosen] *= total / (parts[chosen].sum() or 1)
    return parts


def gain_lost(way_lost: float, factor: float = 1.0) -> float:
    """With the odds multiplied by `factor`."""
    way_lost = min(max(float(way_lost), 0.0), 1.0)
    return factor * way_lost / (factor * way_lost + ODDS * (1 - way_lost))


def estimate(
    result: FormatResult,
    fmt: Format,
    rounding: str,
    effects: SampledUpdates,
    log_sigma: tuple[float, float],
    steps: int,
) -> None:
    """Fill in a prediction's harm. `log_sigma` is that of its `Analysis`."""
    parts = importance(tensor_sizes(result))
    if effects.overflows(fmt).any():
        _set(result, 1.0, (SEVERE_FROM, 1.0))
    elif rounding == "nearest":
        smaller, larger = log_sigma
        lost, most, least = (
            effects.losses(fmt, stretch).sum(axis=0) @ parts
            for stretch in (None, math.exp(-Z90 * smaller), math.exp(Z90 * larger))
        )
        _set(result, gain_lost(lost), _interval(lost, least, most))
        result.progress_interval = _progress_interval(result, fmt, effects, log_sigma)
    else:
        variance, kahan = effects.remedies(fmt)
        lost = (
            update_lost(kahan, effects.intended).sum(axis=0) @ parts if rounding == "kahan" else 0
        )
        if rounding == "kahan" or effects.summed_noise(variance, steps) <= NOISE_LIMIT:
            _set(result, gain_lost(lost), _interval(lost, lost, lost))


def _interval(lost: float, least: float, most: float) -> Interval:
    """The calibration's error and the evidence's are independent, so they add as squares."""

    def log_odds(way: float) -> float:
        way = min(max(way, 1e-4), 1 - 1e-4)
        return math.log(way / (1 - way))

    spreads = np.log(SPREAD) + np.clip(lost, 0, 1) * math.log(WIDER)
    down, up = np.hypot(spreads, [log_odds(end) - log_odds(lost) for end in (least, most)])
    return gain_lost(lost, math.exp(-down)), min(
        gain_lost(max(lost, 1e-4), math.exp(up)) + FLOOR, 1
    )


def _progress_interval(
    result: FormatResult, fmt: Format, effects: SampledUpdates, log_sigma: tuple[float, float]
) -> Interval | None:
    if (progress := result.delivered_progress) is None:
        return None

    def sampled(stretch: float) -> float:
        counts = effects.nearest([fmt], stretch)
        return float(ratio(counts.applied.sum(), counts.intended.sum()))

    stretches = np.exp(Z90 * np.array([-log_sigma[0], 0, log_sigma[1]]))
    shifted = np.array(list(map(sampled, stretches)))
    ends = np.clip(progress - shifted[1] + [shifted.min(), shifted.max()], 0, 1)
    odds = ends * PROGRESS_ODDS
    low, high = odds / (odds + 1 - ends) + [-PROGRESS_MARGIN, PROGRESS_MARGIN]
    return max(float(low), 0.0), max(min(float(high), 1.0), progress)


def estimate_audit(prediction: Prediction) -> None:
    """Fill in an audit's harm. It shows how many weights stood still, but no update's size."""
    ((name, result),) = prediction.items()
    quiet = prediction.rounding == "stochastic" and _most_noise(name, result) <= NOISE_LIMIT
    if name == "fp32" or prediction.rounding == "kahan" or quiet:
        set_harmless(result)
        return
    if prediction.rounding != "nearest":  # its noise, or the steps before its masters, are unseen
        return
    rates = np.ones(len(result.steps)) if prediction.lr is None else np.nan_to_num(prediction.lr)
    parts, tensors = importance(tensor_sizes(result)), result.tensors.values()
    known = np.array([t.idle_share is not None and t.cause != Cause.UNDETERMINED for t in tensors])
    lost = np.array([_audited_loss(tensor, rates) for tensor in tensors]) * parts
    least, most = lost[known].sum(), lost.sum()
    if prediction.evidence != "every-step" or np.ptp(result.steps) > 2 * len(result.steps):
        most = 1.0  # a weight that moved once in a gap may have lost every other update
    interval = _interval(least, least, least)[0], _interval(most, most, most)[1]
    agree = Harm.of(gain_lost(least)) is Harm.of(gain_lost(most))
    _set(result, gain_lost(least) if agree else None, interval)


def _most_noise(name: str, result: FormatResult) -> float:
    """A bound on stochastic rounding's summed noise, against the weights: half a ULP each step."""
    if name not in FORMATS:
        return math.inf
    return math.sqrt(result.steps[-1]) * 2.0 ** -(FORMATS[name].mantissa_bits + 1)


def _audited_loss(tensor: Shares, rates: np.ndarray) -> float:
    idle = np.zeros(len(rates)) if tensor.idle_share is None else tensor.idle_share
    frozen = ratio(np.nan_to_num(tensor.frozen_share) - idle, 1 - idle)
    weights = rates * (idle < 1)
    return float(weights @ frozen**FROZEN_POWER / (weights.sum() or 1))


def set_harmless(result: FormatResult) -> None:
    _set(result, 0.0, (0.0, 0.0))


def _set(result: FormatResult, lost: float | None, interval: Interval) -> None:
    result.harm = judge(lost, interval)
    result.gain_lost, result.gain_lost_interval = lost, interval
