"""A prediction in sentences: the headline, what to do, and what the headline means."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import yaml

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.report import words
from ulpfreeze.report.words import count, harm_percent, join_sentences, percent
from ulpfreeze.results import findings
from ulpfreeze.results.harm import MINOR_FROM, Harm, other_possible_levels
from ulpfreeze.results.prediction import Advice, Cause, Fix, FormatResult, Prediction
from ulpfreeze.results.setup import Setup
from ulpfreeze.support.arrays import StateDict

HARM_LABELS = {
    Harm.NONE: "no harm",
    Harm.MINOR: "minor harm",
    Harm.SEVERE: "severe harm",
    Harm.UNDETERMINED: "harm undetermined",
}
ROUNDING_NAMES = {"stochastic": "stochastic rounding", "kahan": "Kahan summation"}
_CAUSE_LABELS = {
    Cause.ROUNDED: "Updates rounded away in",
    Cause.UNDETERMINED: "Cause undetermined, since these files cannot tell a freeze from a zero "
    "gradient or from updates that add up in a master copy or the optimizer, for",
    Cause.NO_GRADIENT: "No gradient, which is not caused by rounding, in",
}
_MASTER_COPY = {
    True: "with an fp32 master copy",
    False: "with no fp32 master copy",
    None: "possibly with an fp32 master copy",
}
_MERGE_WARNING = (
    "Merging the adapters into low-precision weights can lose much of what they learned: see "
    "`ulpfreeze export`."
)
_TRIAL_MEASURES = "`ulpfreeze trial` measures it with short training runs"
_KEEP_THE_MASTER = "Nothing to change in the training, as long as it keeps fp32 master weights."
_TRAIN_AGAIN = "It cannot bring back the updates that were lost: for those, train again."


class Action(NamedTuple):
    """What the user should do, in the order in which it is shown."""

    instruction: str
    code: str = ""
    remarks: str = ""


# The headline


def headline(prediction: Prediction, name: str) -> str:
    """Summarize one format's harm, share of the update that gets through, and freeze step."""
    result, setup = prediction[name], prediction.setup
    if prediction.master:
        return _copy_headline(result, name)

    subject = name
    if prediction.rounding in ROUNDING_NAMES:
        subject += f" with {ROUNDING_NAMES[prediction.rounding]}"
    if setup and name in setup.what_if:
        subject = f"If the weights were stored in {subject}"

    if setup and name == setup.stored and setup.harm_without_master:
        clauses = [
            "harm undetermined. This run may keep an fp32 master copy, which prevents the harm. "
            f"Without one: {_estimated(setup.harm_without_master)}"
        ]
    else:
        clauses = [_estimated(result.harm)]
    if result.delivered_progress is not None:
        clauses.append(f"{percent(result.delivered_progress)} of the update gets through")
    if prediction.kind == "audit":
        clauses.append(_audited_freeze(result))
    else:
        clauses.append(_predicted_freeze(prediction, result))
    return f"{subject}: {'; '.join(clauses)}."


def _estimated(harm: str) -> str:
    label = HARM_LABELS[Harm(harm)]
    return label if harm == Harm.UNDETERMINED else f"{label} (estimated)"


def _copy_headline(result: FormatResult, name: str) -> str:
    changed = words.small_percent(result.mean_changed_share)
    text = f"The {name} copy of the fp32 master weights: {changed} of its values change per step"
    if result.shown_share is None:
        return f"{text}."
    return f"{text}, and it keeps {percent(result.shown_share)} of the master's total change."


def _predicted_freeze(prediction: Prediction, result: FormatResult) -> str:
    step, interval = result.freeze_step, result.freeze_interval
    last_step = findings.last_step(prediction)
    if step is not None:
        if interval and prediction.evidence == "weights-only":
            return f"may freeze between steps {interval[0]:,} and {interval[1]:,}"
        if result.harm == Harm.NONE:
            return f"harmless freeze at step {step:,} of {last_step:,}"
        return f"freezes at step {step:,} of {last_step:,}"
    if interval is not None:
        return f"may freeze from step {interval[0]:,} of {last_step:,}"
    if frozen := findings.count_frozen_tensors(result):
        return f"only {frozen:,} of {count(len(result.tensors), 'tensor')} will freeze"
    return f"no freeze in {count(last_step, 'step')}"


def _audited_freeze(result: FormatResult) -> str:
    rounded = findings.count_tensors_with_cause(result, Cause.ROUNDED)
    unknown = findings.count_tensors_with_cause(result, Cause.UNDETERMINED)
    tensors = count(len(result.tensors), "tensor")
    if math.isnan(findings.unchanged_at_end(result)):  # a single checkpoint
        return f"{rounded + unknown:,} of {tensors} are still all ones or all zeros, as initialized"
    if rounded:
        text = f"rounding has frozen {rounded:,} of {tensors}"
        if result.cause == Cause.ROUNDED and result.freeze_step is not None:
            return f"{text}, from step {result.freeze_step:,} or earlier"
        return text
    if unknown:
        return f"the files cannot tell whether {unknown:,} of {tensors} are frozen"
    return f"none of {tensors} is frozen"


# The setup that was read from a config or a live trainer


def master_copy_verdict(prediction: Prediction) -> str | None:
    """Say that the run is safe, if it is known to keep fp32 weights."""
    setup = prediction.setup
    if setup is None or not setup.master_weights:
        return None
    return f"No harm, since small updates add up in fp32: {'; '.join(setup.because)}."


def setup_summary(setup: Setup) -> str:
    """Say how the run stores its weights, and which settings decide that."""
    trained = "adapters" if setup.trained == "adapters" else "weights"
    text = f"Detected setup ({setup.trainer}): {trained} stored in {setup.stored}"
    if setup.stored != "fp32":
        text += f", {_MASTER_COPY[setup.master_weights]}"
    if setup.optimizer:
        text += f"; optimizer {setup.optimizer}, with {setup.moments} state"
    if setup.master_weights:  # `master_copy_verdict` gives the reasons
        return f"{text}."
    return f"{text}. How this is known: {'; '.join(setup.because)}."


# What to do


def action(prediction: Prediction, name: str) -> Action:
    result, setup = prediction[name], prediction.setup
    if prediction.master:
        if setup and setup.trained == "adapters":
            return Action(_KEEP_THE_MASTER, remarks=_MERGE_WARNING)
        warning = words.final_cast_warning([result])
        return Action(_KEEP_THE_MASTER, remarks=warning or "")
    if setup and setup.master_weights:
        warning = words.final_cast_warning([result])
        return Action("Nothing to change while the run keeps fp32 weights.", remarks=warning or "")
    if setup and name == setup.stored and (setup.edit or setup.harm_without_master):
        return _config_action(prediction, setup, result)
    return _fix_action(prediction, result)


def _fix_action(prediction: Prediction, result: FormatResult) -> Action:
    other_levels = other_possible_levels(result.harm, result.gain_lost_interval)
    doubt = harm_doubt(other_levels, _TRIAL_MEASURES)
    if result.harm == Harm.NONE:
        return Action("Nothing to change.", remarks=doubt)

    advice = result.advice  # read only here, since it is computed on first use
    if result.harm == Harm.UNDETERMINED:
        if prediction.kind != "audit" or advice is None:
            return Action(f"To do: find out the size of the harm. {_TRIAL_MEASURES}.")
        doubt = f"The size of the harm is unknown; {_TRIAL_MEASURES}."
    fix = findings.recommended_fix(advice) if advice else None
    to_do = "To do:"
    if words.assumes_no_master(prediction):
        to_do = "To do: if you keep no fp32 master weights,"
    if advice is None or fix is None:
        instruction = f"{to_do} store the weights in fp32, or in a format with more bits."
        return Action(instruction, remarks=doubt)
    code = select_code(fix.code_for or {"loop": fix.code}, prediction.trainer, len(prediction))
    too_late = _TRAIN_AGAIN if prediction.kind == "audit" else None
    remarks = join_sentences(_fix_memory(prediction, fix, advice), too_late, doubt)
    return Action(f"{to_do} use {fix.description}.", code, remarks)


def _config_action(prediction: Prediction, setup: Setup, result: FormatResult) -> Action:
    find_out = "To do: find out whether this run keeps an fp32 master copy."
    if setup.settled_by:
        find_out = f"To do: to find out, run this check again with {setup.settled_by}."
    if not setup.edit:
        return Action(find_out)

    instruction = "To do: set this in the config:"
    if setup.harm_without_master:
        instruction = f"{find_out} If there is no master copy, set this in the config:"
    memory_after = setup.edit_bytes_per_parameter or 0
    remarks = _memory_change(prediction, setup.bytes_per_parameter or 0, memory_after)
    if setup.trainer in ("trainer", "trl"):  # these run from a script that the user can edit
        adamw = findings.cheaper_adamw(result.advice, memory_after)
        if adamw:
            remarks += f" If you can edit the script, {_adamw_alternative(prediction, adamw)}."
    return Action(instruction, _as_yaml(setup.edit), remarks)


def harm_doubt(other_levels: Sequence[Harm], how_to_find_out: str) -> str:
    """Name the other levels of harm that the likely range includes. Empty if there are none."""
    if not other_levels:
        return ""
    levels = ["negligible" if level == Harm.NONE else level for level in other_levels]
    return f"The harm is uncertain and could be {' or '.join(levels)}; {how_to_find_out}."


def select_code(code_for: dict[str, str], trainer: str | None, format_count: int) -> str:
    """Return the code for that trainer.

    If the trainer is unknown, return the code for a plain loop. With a single format there is
    space to add the code for Hugging Face's Trainer.
    """
    if trainer in code_for:
        return code_for[trainer]
    if format_count > 1 or "trainer" not in code_for:
        return code_for["loop"]
    return (
        f"# in a loop, or in Lightning's configure_optimizers:\n{code_for['loop']}\n"
        f"# for Trainer, before trainer.train():\n{code_for['trainer']}"
    )


def _as_yaml(edit: dict[str, object]) -> str:
    """Format a config edit as YAML, with dotted keys nested."""
    nested: StateDict = {}
    for dotted_key, value in edit.items():
        *parent_keys, key = dotted_key.split(".")
        section = nested
        for parent_key in parent_keys:
            section = section.setdefault(parent_key, {})
        section[key] = value
    return yaml.safe_dump(nested, sort_keys=False).strip()


def _fix_memory(prediction: Prediction, fix: Fix, advice: Advice) -> str:
    before, after = advice.current_bytes_per_parameter, fix.total_bytes_per_parameter
    if before is None or after is None:  # a result saved by an older release
        return ""
    text = _memory_change(prediction, before, after)
    if adamw := findings.cheaper_adamw(advice, after):
        text += f" If your optimizer is AdamW, {_adamw_alternative(prediction, adamw)}."
    return text


def _memory_change(prediction: Prediction, before: float, after: float) -> str:
    """Describe a change in memory. `before` and `after` are in bytes per weight."""
    total_before = findings.total_bytes(prediction, before)
    total_after = findings.total_bytes(prediction, after)
    if after == before:
        if total_after is None:
            return "This needs no extra memory per trained weight."
        return "This needs no extra memory."

    if after == 2 * before:
        verb = "doubles"
    elif after > before:
        verb = "raises"
    else:
        verb = "lowers"
    if total_before is None or total_after is None:
        return (
            f"This {verb} the memory for each trained weight, with its gradient and optimizer "
            f"state, from {before:.3g} to {after:.3g} bytes."
        )
    return (
        f"This {verb} the memory for the {count(prediction.parameters, 'weight')} checked, with "
        f"gradients and optimizer state, from {words.byte_size(total_before)} to "
        f"{words.byte_size(total_after)}."
    )


def _adamw_alternative(prediction: Prediction, adamw: Fix) -> str:
    per_weight = adamw.total_bytes_per_parameter or 0
    total = findings.total_bytes(prediction, per_weight)
    memory = f"{per_weight:.3g} bytes" if total is None else words.byte_size(total)
    return f"ulpfreeze.optim.AdamW works with {memory} in all"


def format_choice(harms: Mapping[str, str]) -> str:
    """Say which of many formats to use. `harms` is by format name."""
    smallest = findings.smallest_harmless_format(harms)
    if smallest is None:
        return "None of these formats is known to be harmless. Check one alone to see its fixes."
    return (
        f"The smallest of these formats in which rounding the weights does no harm is {smallest}. "
        "Overflow and underflow in activations and gradients are not checked."
    )


# What the headline means


def explanations(prediction: Prediction, name: str) -> list[str]:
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
    lines = [_harm_explanation(result, name)]
    if result.delivered_progress is not None:
        lines.append(_update_explanation(result))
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
    elif interval[0] <= 0 and interval[1] >= 1:
        return words.HARM_DEFINITION  # such a range says nothing
    else:
        amount = f"{low} to {high} {than_fp32}"
    return f"Harm: held-out loss improves {amount}. {words.HARM_LEVELS}"


def _update_explanation(result: FormatResult) -> str:
    share = percent(result.delivered_progress)
    text = f"Update: {share} of the optimizer's weight change survives rounding"
    if result.progress_interval:
        low, high = map(percent, result.progress_interval)
        if low != high:
            text += f" (likely range: {low} to {high})"
    if findings.huge_updates_dominate(result):
        return f"{text}. A few huge updates dominate that number; the typical update is lost."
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
    if result.equivalent_lr is not None:
        yield f"The weights move as if the peak learning rate were {result.equivalent_lr:.2g}."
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
