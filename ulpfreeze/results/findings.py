"""Numbers and conclusions that are derived from a finished `Prediction`.

They use only what the JSON holds, so a loaded result gives the same findings as a fresh one.
`report` puts them into words.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.results.freeze import freeze_step
from ulpfreeze.results.harm import MINOR_FROM, SEVERE_FROM, Harm, possible_levels
from ulpfreeze.results.prediction import (
    Advice,
    Cause,
    Fix,
    FormatResult,
    Prediction,
    Shares,
    tensor_sizes,
)
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.stream.tensor_names import Reason

_NEARLY_ALL = 0.95  # of the update getting through
_SAME_LR_FROM = 0.8  # of `equivalent_lr_ratio`. No one tunes a learning rate more finely.
_BADLY_FROZEN_BELOW = 0.5  # of a tensor's update getting through
_NOTABLY_IDLE_FROM = 0.05  # of the weights
_MOSTLY_IDLE_FROM = 0.5
_LATE_FROM = 0.95  # of the run's steps
_SMALL_MOVEMENT = 1.0  # in ULPs. A cast loses much of a smaller displacement.
_CAUSES_WORST_FIRST = (Cause.ROUNDED, Cause.UNDETERMINED, Cause.NO_GRADIENT)
# A tensor that is left out for one of these reasons does not hold further weights of the model.
_NOT_FURTHER_WEIGHTS = (
    Reason.TIED,
    Reason.BUFFER,
    Reason.NOT_FLOAT,
    Reason.AVERAGE,
    Reason.OPTIMIZER_STATE,
    Reason.EMPTY,
)


# Single numbers from curves


def last_step(prediction: Prediction) -> int:
    """Return the last step of the forecast, or without one the last reported step."""
    if prediction.forecast_steps is not None:
        return int(prediction.forecast_steps[-1])
    first_result = next(iter(prediction.values()))
    return int(first_result.steps[-1])


def at_end(shares: Shares, values: np.ndarray | None = None) -> float:
    """Return the value at the last step in which some update is not zero.

    Without `values`, return the frozen share, from the forecast if there is one.
    """
    if values is None:
        if shares.forecast_share is not None:
            return float(shares.forecast_share[-1])
        values = shares.frozen_share
    if shares.idle_share is not None:
        active = np.flatnonzero(shares.idle_share < 1)
        if len(active):
            return float(values[active[-1]])
    return float(values[-1])


def optional_at_end(shares: Shares, values: np.ndarray | None) -> float | None:
    return None if values is None else at_end(shares, values)


def unchanged_at_end(shares: Shares) -> float:
    """Return the share of the weights that kept their value. NaN for a single checkpoint."""
    return at_end(shares, shares.unchanged_share)


def median_idle_share(shares: Shares) -> float:
    """Return the share of the weights whose update is zero at a typical step.

    The last step is not typical, since a learning rate near 0 makes every update zero.
    """
    if shares.idle_share is None:
        return 0.0
    idle = shares.idle_share[shares.idle_share < 1]
    return float(np.median(idle)) if idle.size else 0.0


# Conclusions about a tensor or a format


def is_notably_idle(shares: Shares) -> bool:
    return median_idle_share(shares) >= _NOTABLY_IDLE_FROM


def is_mostly_idle(shares: Shares) -> bool:
    return median_idle_share(shares) >= _MOSTLY_IDLE_FROM


def nearly_all_gets_through(shares: Shares) -> bool:
    return (shares.delivered_progress or 0) >= _NEARLY_ALL


def acts_as_lower_lr(equivalent_lr_ratio: float | None) -> bool:
    return equivalent_lr_ratio is not None and equivalent_lr_ratio < _SAME_LR_FROM


def may_beat_fp32(gain_lost_interval: tuple[float, float] | None) -> bool:
    """True if the likely range includes doing noticeably better than fp32."""
    return gain_lost_interval is not None and gain_lost_interval[0] <= -MINOR_FROM


def is_surely_harmless(result: FormatResult) -> bool:
    """True if even the upper end of the likely range means no harm."""
    return possible_levels(result.gain_lost_interval) == (Harm.NONE,)


def huge_updates_dominate(result: FormatResult) -> bool:
    """True if the harm is severe although nearly all of the update gets through.

    `delivered_progress` weights each update by its square, so a few huge ones can hide that the
    typical update is lost. A `gain_lost` of 1 has another cause: overflow.
    """
    return SEVERE_FROM <= (result.gain_lost or 0) < 1 and nearly_all_gets_through(result)


def movement_too_small_to_cast(results: Iterable[FormatResult]) -> float | None:
    """Return the smallest `movement_in_ulps`, if a final cast would lose much of that movement."""
    ulps = [result.movement_in_ulps for result in results if result.movement_in_ulps is not None]
    if not ulps or min(ulps) >= _SMALL_MOVEMENT:
        return None
    return min(ulps)


def smallest_harmless_format(harms: Mapping[str, str]) -> str | None:
    """Return the format with the fewest bits whose harm is none. `harms` is by format name."""
    harmless = [name for name, harm in harms.items() if harm == Harm.NONE]
    return min(harmless, key=_bits, default=None)


def _bits(name: str) -> float:
    try:
        return get_format(name).bits
    except InputError:  # a user-defined `Format`, which cannot be looked up by name
        return math.inf


def late_freezing_mantissa(prediction: Prediction) -> tuple[int, int] | None:
    """Return the fewest mantissa bits that freeze only at the very end, and that freeze step.

    A learning rate that decays to 0 freezes long mantissas too, but only when it no longer
    matters. The result is None unless this saves at least 2 bits on `shortest_mantissa`.
    """
    late = _LATE_FROM * last_step(prediction)
    never_freezes = prediction.shortest_mantissa or math.inf
    for bits, step in enumerate(prediction.mantissa_freeze_steps or [], 1):
        if step is not None and step > late and bits + 2 <= never_freezes:
            return bits, step
    return None


# Ranking and grouping tensors


def tensors_worst_first(prediction: Prediction, result: FormatResult) -> dict[str, Shares]:
    key = _audited_rank if prediction.kind == "audit" else _predicted_rank
    return dict(sorted(result.tensors.items(), key=lambda item: key(item[1])))


def _predicted_rank(shares: Shares) -> tuple[float, ...]:
    """Sort by how little of the update gets through, and then by how early the tensor freezes."""
    progress = shares.delivered_progress if shares.shown_share is None else shares.shown_share
    rounded_progress = 1.0 if progress is None else round(progress, 2)
    step = math.inf if shares.freeze_step is None else shares.freeze_step
    return rounded_progress, step, -at_end(shares)


def _audited_rank(shares: Shares) -> tuple[float, ...]:
    """Sort by cause, with rounding first, and then by how long the tensor has been unchanged."""
    cause_rank = len(_CAUSES_WORST_FIRST)
    if shares.cause in _CAUSES_WORST_FIRST:
        cause_rank = _CAUSES_WORST_FIRST.index(shares.cause)
    since = math.inf if shares.unchanged_since is None else shares.unchanged_since
    return cause_rank, since, -np.nan_to_num(unchanged_at_end(shares))


def count_frozen_tensors(result: FormatResult) -> int:
    return sum(tensor.freeze_step is not None for tensor in result.tensors.values())


def count_tensors_with_cause(result: FormatResult, cause: Cause) -> int:
    return sum(tensor.cause == cause for tensor in result.tensors.values())


def first_tensor_to_freeze(prediction: Prediction, result: FormatResult) -> str | None:
    """Return the name of the tensor that freezes first. Among equals it is the worst one."""
    steps = {
        name: tensor.freeze_step
        for name, tensor in tensors_worst_first(prediction, result).items()
        if tensor.freeze_step is not None
    }
    return min(steps, key=lambda name: steps[name], default=None)


def badly_frozen_minority(prediction: Prediction, result: FormatResult) -> list[str]:
    """Return the frozen tensors that get less than half of their update, worst first.

    The list is empty if most tensors are like that, since naming some would not help then.
    """
    names = [
        name
        for name, tensor in tensors_worst_first(prediction, result).items()
        if tensor.freeze_step is not None and (tensor.delivered_progress or 0) < _BADLY_FROZEN_BELOW
    ]
    return names if len(names) <= len(result.tensors) / 2 else []


class KindSummary(NamedTuple):
    """All the tensors of one kind, such as attention or norms, taken together."""

    tensor_count: int
    shares: Shares  # averaged by tensor size


def summarize_by_kind(prediction: Prediction, result: FormatResult) -> dict[Kind, KindSummary]:
    """Return a summary for each kind of tensor, starting with the kind that has most weights."""
    groups: dict[Kind, list[Shares]] = {}
    for name, kind in kinds_of(tensor_sizes(result)).items():
        groups.setdefault(kind, []).append(result.tensors[name])
    summaries = {
        kind: KindSummary(len(group), _merge(prediction, result, group))
        for kind, group in groups.items()
    }
    return dict(sorted(summaries.items(), key=lambda item: -item[1].shares.size))


def _merge(prediction: Prediction, result: FormatResult, group: list[Shares]) -> Shares:
    frozen = _mean_by_size(group, "frozen_share")
    idle = _mean_by_size(group, "idle_share")
    forecast = _mean_by_size(group, "forecast_share")

    # Steps at which every update is zero do not count towards a freeze.
    if forecast is not None and prediction.forecast_steps is not None:
        steps, share = prediction.forecast_steps, forecast
        active = slice(None) if prediction.forecast_lr is None else prediction.forecast_lr > 0
    else:
        steps, share = result.steps, frozen
        active = slice(None) if idle is None else idle < 1
    step = freeze_step(steps[active], share[active], prediction.threshold)

    # The tensors' freeze steps are more precise than the forecast curve, so stay within them.
    tensor_steps = [tensor.freeze_step for tensor in group if tensor.freeze_step is not None]
    if step and len(tensor_steps) == len(group):
        step = int(np.clip(step, min(tensor_steps), max(tensor_steps)))

    return Shares(
        size=sum(tensor.size for tensor in group),
        freeze_step=step,
        freeze_interval=None,
        moving_window=None,
        delivered_progress=_mean_by_size(group, "delivered_progress"),
        frozen_share=frozen,
        idle_share=idle,
        mean_changed_share=_mean_by_size(group, "mean_changed_share"),
        shown_share=_mean_by_size(group, "shown_share"),
        unchanged_share=_mean_by_size(group, "unchanged_share"),
        never_moved_share=_mean_by_size(group, "never_moved_share"),
    )


def _mean_by_size(group: list[Shares], field: str) -> Any:
    """Average a field over the tensors that have it. None if none has it, or its shapes differ."""
    tensors = [tensor for tensor in group if getattr(tensor, field) is not None]
    if len({np.shape(getattr(tensor, field)) for tensor in tensors}) != 1:
        return None
    total = sum(getattr(tensor, field) * tensor.size for tensor in tensors)
    return total / sum(tensor.size for tensor in tensors)


# Fixes and their memory


def recommended_fix(advice: Advice) -> Fix | None:
    return next((fix for fix in advice.fixes if fix.kind == advice.recommended), None)


def in_place_fix(advice: Advice | None, kind: str) -> Fix | None:
    """Return the fix of that kind, if it suffices and `ulpfreeze.fix` applies it."""
    for fix in advice.fixes if advice else ():
        if fix.kind == kind and fix.suffices and fix.code.startswith("ulpfreeze.fix("):
            return fix
    return None


def distinct_fixes(result: FormatResult) -> list[Fix]:
    """Return the fixes without duplicates, but always with the recommended one.

    Keeping no tensor in fp32 duplicates changing nothing, and keeping all of them duplicates
    master weights.
    """
    assert result.advice is not None
    seen_tensor_lists = [[], list(result.tensors)]
    fixes = []
    for fix in result.advice.fixes:
        if fix.tensors in seen_tensor_lists and fix.kind != result.advice.recommended:
            continue
        fixes.append(fix)
        if fix.tensors is not None:
            seen_tensor_lists.append(fix.tensors)
    return fixes


def extra_bytes_per_parameter(fix: Fix, advice: Advice) -> float | None:
    """Return the memory that a fix adds. None for a result saved by an older release."""
    if fix.total_bytes_per_parameter is None or advice.current_bytes_per_parameter is None:
        return None
    return fix.total_bytes_per_parameter - advice.current_bytes_per_parameter


def total_bytes(prediction: Prediction, bytes_per_parameter: float) -> float | None:
    """Return the memory for all of the result's weights.

    The result is None if the model has further weights, such as excluded tensors or a LoRA's base
    model. A total would then be mistaken for that of the whole model.
    """
    if prediction.setup is not None and prediction.setup.trained == "adapters":
        return None
    reasons = set(prediction.left_out.values())
    if any(Reason.parse(reason) not in _NOT_FURTHER_WEIGHTS for reason in reasons):
        return None
    return prediction.parameters * bytes_per_parameter


def is_unsettled_run(prediction: Prediction, name: str) -> bool:
    """Return True if a watched run's steps so far show too little for a verdict."""
    return prediction.kind == "run" and prediction[name].cause == Cause.UNDETERMINED
