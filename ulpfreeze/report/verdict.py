"""The headline of a prediction, and the setup that was read from a config or a live trainer."""

import math

from ulpfreeze.report import words
from ulpfreeze.report.words import count, percent
from ulpfreeze.results import findings
from ulpfreeze.results.harm import Harm
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction
from ulpfreeze.results.setup import BY_LAUNCHER, BY_RUN, Setup
from ulpfreeze.results.stall import Stall, stalled_averages

HARM_LABELS = {
    Harm.NONE: "no harm",
    Harm.MINOR: "minor harm",
    Harm.SEVERE: "severe harm",
    Harm.UNDETERMINED: "harm undetermined",
}
ROUNDING_NAMES = {"stochastic": "stochastic rounding", "kahan": "Kahan summation"}
_MASTER_COPY = {
    True: "with an fp32 master copy",
    False: "with no fp32 master copy",
    None: "possibly with an fp32 master copy",
}
_USEFUL_BOUND = 0.9  # an upper bound on the progress that is higher would read as an all-clear


def headline(prediction: Prediction, name: str) -> str:
    """Summarize what gets through in one format, the harm, and the freeze step."""
    result, setup = prediction[name], prediction.setup
    if prediction.master:
        return _copy_headline(result, name) + about_averages(result.stalls)

    subject = name
    if prediction.rounding in ROUNDING_NAMES:
        subject += f" with {ROUNDING_NAMES[prediction.rounding]}"
    if setup and name in setup.what_if:
        subject = f"If the weights were stored in {subject}"

    harm, clauses, doubt = result.harm, [], ""
    if setup and name == setup.stored and setup.harm_without_master:
        harm = setup.harm_without_master
        if setup.settled_by == BY_LAUNCHER:
            subject += ", in a plain launch (python or torchrun)"
            doubt = " The harm is undetermined until you rule out DeepSpeed and FSDP."
        elif setup.settled_by == BY_RUN:
            subject = (
                "Harm undetermined: only a run can show how the trained weights are stored. If in "
                f"{subject}, with no fp32 master copy"
            )
        else:
            subject += (
                ": harm undetermined. This run may keep an fp32 master copy, which prevents the "
                "harm. Without one"
            )
    if result.delivered_progress is not None:
        clauses.append(_what_gets_through(result))
    elif result.progress_interval:
        clauses.append(_most_that_gets_through(result.progress_interval[1]))
    clauses.append(_estimated(harm))
    if prediction.kind == "audit":
        clauses.append(_audited_freeze(result))
    elif not findings.is_unsettled_run(prediction, name):
        clauses.append(_predicted_freeze(prediction, result))
    return f"{subject}: {'; '.join(clauses)}.{doubt}{about_averages(result.stalls)}"


def about_averages(stalls: dict[str, Stall] | None) -> str:
    """Return the sentence that follows a headline if a moving average stalls, with its space."""
    stalled = stalled_averages(stalls)
    return f" But rounding stalls {' and '.join(stalled)}." if stalled else ""


def shown_harm(harm: str, stalls: dict[str, Stall] | None) -> str:
    """Return the harm whose colour a verdict has. That of a stalled average is not estimated."""
    return Harm.UNDETERMINED.value if harm == Harm.NONE and stalled_averages(stalls) else harm


def _what_gets_through(result: FormatResult) -> str:
    text = f"{percent(result.delivered_progress)} of the update gets through"
    ratio = result.equivalent_lr_ratio
    if ratio is None or not findings.acts_as_lower_lr(ratio):
        return text
    if result.equivalent_lr is None:
        return f"{text}, like fp32 at a learning rate {words.factor(1 / ratio)} times lower"
    own, equivalent = map(words.learning_rate, (result.equivalent_lr / ratio, result.equivalent_lr))
    return f"{text}, so a learning rate of {own} trains like {equivalent} in fp32"


def _most_that_gets_through(bound: float) -> str:
    if bound > _USEFUL_BOUND:
        return "part of the update is lost"
    return f"at most {percent(bound)} of the update gets through"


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


def master_copy_verdict(prediction: Prediction) -> str | None:
    """Say that the run is safe, if it is known to keep fp32 weights."""
    setup = prediction.setup
    if setup is None or not setup.master_weights:
        return None
    return f"No harm, since small updates add up in fp32: {'; '.join(setup.because)}."


def setup_summary(setup: Setup) -> str:
    """Say how the run stores its weights, and which settings decide that."""
    trained = "adapters" if setup.trained == "adapters" else "weights"
    if setup.settled_by == BY_RUN:
        return f"Why it is undetermined (read as {setup.trainer}): {'; '.join(setup.because)}."
    text = f"Detected setup ({setup.trainer}): {trained} stored in {setup.stored}"
    if setup.stored != "fp32":
        text += f", {_MASTER_COPY[setup.master_weights]}"
    if setup.optimizer:
        text += f"; optimizer {setup.optimizer}, with {setup.moments} state"
    if setup.master_weights:  # `master_copy_verdict` gives the reasons
        return f"{text}."
    return f"{text}. How this is known: {'; '.join(setup.because)}."
