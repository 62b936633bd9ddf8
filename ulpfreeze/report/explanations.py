"""The sentences that explain a headline's terms, and give a format's further numbers."""

import math
from collections.abc import Iterator

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.report import words
from ulpfreeze.report.words import count, harm_percent, join_sentences, percent
from ulpfreeze.results import findings
from ulpfreeze.results.harm import MINOR_FROM, Harm
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction

_CAUSE_LABELS = {
    Cause.ROUNDED: "Updates rounded away in",
    Cause.UNDETERMINED: "Cause undetermined, since these files cannot tell a freeze from a zero "
    "gradient or from updates that add up in a master copy or the optimizer, for",
    Cause.NO_GRADIENT: "No gradient, which is not caused by rounding, in",
}


def explain_headline(prediction: Prediction, name: str) -> list[str]:
    """Explain the terms of one format's headline, with the likely range of each number."""
    result = prediction[name]
    if prediction.master:
        if prediction.setup and prediction.setup.stored == "fp32":
            return []
        size = words.byte_size(result.sync_bytes or 0)
        return [
            "The master loses nothing. Its copy moves in rounded jumps, so the change that the "
            "copy keeps can be near 0% or above 100%.",
            f"Sending only the changed values to an inference server takes {size} per step.",
        ]
    lines = []
    if result.delivered_progress is not None:
        lines.append(_update_explanation(result))
    lines.append(_harm_explanation(result, name))
    lines.append(join_sentences(_freeze_definition(prediction), _freeze_range(result)))
    return lines


def definitions(prediction: Prediction) -> list[str]:
    """Explain the terms of the headlines briefly, for a result with several formats."""
    if prediction.master:
        return []
    return [words.HARM_DEFINITION, _freeze_definition(prediction)]


def _harm_explanation(result: FormatResult, name: str) -> str:
    interval = result.gain_lost_interval
    if interval is None or name == "fp32":
        return words.HARM_DEFINITION
    than_fp32 = f"less with {name} weights than with fp32"
    if findings.is_surely_harmless(result):
        return (
            f"Harm: {name} weights lose under {MINOR_FROM:.1%} of fp32's held-out loss improvement."
        )
    low, high = map(harm_percent, interval)
    if result.gain_lost is not None:
        amount = (
            f"about {harm_percent(result.gain_lost)} {than_fp32} (likely range: {low} to {high})"
        )
    elif interval[0] < MINOR_FROM and interval[1] > 1 - MINOR_FROM:
        return words.HARM_DEFINITION  # such a range says nothing
    else:
        amount = f"{low} to {high} {than_fp32}"
    levels = words.HARM_LEVELS
    if findings.may_beat_fp32(interval):
        levels = (
            f"Below 0%, {name} does better, as it does if the learning rate is too high for fp32. "
            "Only training can tell."
        )
    return join_sentences(f"Harm: held-out loss improves {amount}.", _in_nats(result), levels)


def _in_nats(result: FormatResult) -> str | None:
    if result.loss_gap is None or result.loss_gap_interval is None:
        return None
    low, high = result.loss_gap_interval
    nats = f"From scratch, that is {result.loss_gap:+.2g} nats ({low:+.2g} to {high:+.2g})"
    if result.harm == Harm.UNDETERMINED:
        return f"{nats}, or at worst {math.expm1(high):+.0%} in perplexity."
    return f"{nats}, or {math.expm1(result.loss_gap):+.1%} in perplexity."


def _update_explanation(result: FormatResult) -> str:
    share = percent(result.delivered_progress)
    text = f"Update: {share} of the optimizer's weight change survives rounding"
    if result.progress_interval:
        low, high = map(percent, result.progress_interval)
        if low != high:
            text += f" (likely range: {low} to {high})"
    if findings.huge_updates_dominate(result):
        return f"{text}. A few huge updates dominate that number; the typical update is lost."
    if result.equivalent_lr_interval and findings.acts_as_lower_lr(result.equivalent_lr_ratio):
        low, high = map(words.learning_rate, result.equivalent_lr_interval)
        return f"{text}. The fp32 learning rate that trains alike is likely {low} to {high}."
    return f"{text}."


def _freeze_definition(prediction: Prediction) -> str:
    share = percent(prediction.threshold)
    if prediction.kind == "audit":
        return (
            f"A tensor is frozen if rounding erases the update of at least {share} of its weights."
        )
    return (
        f"Freeze: from that step on, {share} or more of the weights lose their update. The rest "
        "still train."
    )


def _freeze_range(result: FormatResult) -> str | None:
    interval = result.freeze_interval
    if not result.freeze_step or not interval or interval[0] >= interval[1]:
        return None
    text = f"The freeze likely starts between steps {interval[0]:,} and {interval[1]:,}"
    if result.likely_freeze_step in (None, result.freeze_step):
        return f"{text}."
    return f"{text}; the best guess is step {result.likely_freeze_step:,}."


def badly_frozen_tensors(prediction: Prediction, name: str) -> str | None:
    names = findings.badly_frozen_minority(prediction, prediction[name])
    if not names:
        return None
    return f"Rounding erases most of the update of these tensors: {abbreviate_names(names)}."


def details(prediction: Prediction, name: str) -> list[str]:
    """Return paragraphs with one format's further numbers."""
    result = prediction[name]
    if prediction.master:
        return [
            f"Over the run, the median weight moves {result.movement_in_ulps or 0:.2g} times the "
            f"gap between adjacent {name} values (one ULP). The copy's rounding noise is "
            f"{result.noise_to_signal or 0:.2g} times the master's total change."
        ]
    if prediction.kind == "audit":
        return list(_audit_details(prediction, result))
    return [join_sentences(*_prediction_details(prediction, result))]


def _prediction_details(prediction: Prediction, result: FormatResult) -> Iterator[str]:
    if result.likely_freeze_step not in (None, result.freeze_step):
        yield (
            "The share of frozen weights hovers around the threshold near the freeze, so the best "
            f"guess for a real run is step {result.likely_freeze_step:,}."
        )
    frozen = percent(findings.at_end(result))
    if result.sampling_error is not None:
        error = max(findings.at_end(result, result.sampling_error), 0.001)  # never print ±0.0%
        frozen += f" (±{error:.1%} from sampling)"
    yield f"At the end of the run, {frozen} of the weights lose their whole update at each step."
    if findings.is_notably_idle(result):
        yield (
            f"At a typical step, {percent(findings.median_idle_share(result))} of the weights are "
            "idle: their update is exactly zero. They count as frozen, but rounding is not the "
            "cause."
        )
    if result.unchanged_share is not None:
        unchanged = percent(findings.at_end(result, result.unchanged_share))
        yield (
            f"{unchanged} of the weights keep their value at any one step, but that is not a "
            "freeze: their updates add up over time."
        )
    if result.never_moved_share is not None:
        yield f"{percent(result.never_moved_share[-1])} of the weights never change."
    if result.noise_to_signal is not None and prediction.rounding == "stochastic":
        yield f"The rounding noise of one step is {result.noise_to_signal:.2g} times its update."
    if result.critical_lr is not None:
        yield f"The model is frozen at any learning rate below {result.critical_lr:.2g}."
    first = findings.first_tensor_to_freeze(prediction, result)
    if first is not None and len(result.tensors) > 1:
        tensors = count(len(result.tensors), "tensor")
        frozen_count = findings.count_frozen_tensors(result)
        yield f"{frozen_count:,} of {tensors} freeze, starting with {first}."


def _audit_details(prediction: Prediction, result: FormatResult) -> Iterator[str]:
    unchanged = findings.unchanged_at_end(result)
    if math.isnan(unchanged):
        yield "One checkpoint cannot show which other weights change: give two or more to compare."
    else:
        text = f"{percent(unchanged)} of the weights were unchanged"
        if len(result.steps) > 1:
            text += f" in the last comparison (step {result.steps[-1]:,})"
            if result.never_moved_share is not None:
                text += f", and {percent(result.never_moved_share[-1])} never changed"
        yield f"{text}."
        if result.unchanged_share is not None:
            yield "Under this run's rounding that is not a freeze: their updates add up over time."
    tensors = findings.tensors_worst_first(prediction, result)
    for cause, label in _CAUSE_LABELS.items():
        names = [name for name, shares in tensors.items() if shares.cause == cause]
        if names:
            yield f"{label} {count(len(names), 'tensor')}: {abbreviate_names(names)}."
