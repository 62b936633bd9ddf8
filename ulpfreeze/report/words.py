"""Number formatting, and the sentences that the terminal, the notebook and the page share."""

import math
from collections.abc import Iterable

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.results import findings
from ulpfreeze.results.harm import MINOR_FROM, SEVERE_FROM, Harm
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.stream.tensor_names import Reason

HARM_LEVELS = f"Minor harm starts at {MINOR_FROM:.1%}, and severe harm at {SEVERE_FROM:.0%}."
HARM_DEFINITION = (
    "Harm: the share of fp32's held-out loss improvement that is lost; minor from "
    f"{MINOR_FROM:.1%}, severe from {SEVERE_FROM:.0%}."
)
_PREDICTION_EVIDENCE = {
    "every-step": "computed from every step of the fp32 reference run",
    "optimizer-state": "computed from each checkpoint's last update, in its optimizer state",
    "optimizer-model": "updates are modelled from the saved weights and optimizer state",
    "schedule": "a forecast from the weights, the lr schedule and a model of the update size",
    "weights-only": "updates are estimated from the saved weights alone",
    "watched": "measured from the running process's weights, in windows of consecutive steps",
}
_AUDIT_EVIDENCE = {
    "every-step": "measured by comparing each set of weights with the one before",
    "optimizer-state": "measured from the saved weights and optimizer state",
    "weights-only": "measured from the saved weights alone",
}
_METHODS = {
    "projected": "Each update is applied to the rounded fp32 weights (--method projected).",
    "carried": "Rounding errors carry over from step to step (--method carried).",
}
_NO_MASTER_ASSUMPTION = (
    "This assumes no fp32 master copy. bf16=True keeps fp32 weights only if they are loaded in "
    "fp32, and transformers 5 loads bf16 checkpoints as bf16. To check, give `ulpfreeze preflight` "
    "your config."
)
_BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB")


def percent(share: float | None) -> str:
    """Format a share. One that is close to 0% or 100% gets a decimal, so it is not taken for it."""
    if share is None or not math.isfinite(share):
        return "-"
    if 0 < share < 0.01 or 0.99 < share < 1 - 1e-9:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def small_percent(share: float | None) -> str:
    """Format a share that may be tiny, with two significant digits."""
    if share is not None and 0 < share < 0.1:
        return f"{share * 100:.2g}%"
    return percent(share)


def harm_percent(gain_lost: float) -> str:
    """Format a `gain_lost`. Small ones are rounded toward 0, to stay in their level of harm."""
    if abs(gain_lost) >= 0.1:
        return f"{gain_lost:.0%}"
    return f"{math.trunc(gain_lost * 1000) / 1000:.1%}"


def learning_rate(lr: float) -> str:
    """Format a learning rate as people type it, such as 2.5e-6."""
    digits, _, exponent = f"{lr:.1e}".partition("e")
    return f"{lr:.2g}" if lr >= 0.01 else f"{digits.removesuffix('.0')}e{int(exponent)}"


def factor(ratio: float) -> str:
    """Format a factor above 1, with two significant digits."""
    return f"{float(f'{ratio:.2g}'):,g}"


def learning_rate_advice(name: str, ratio: float | None, equivalent_lr: float | None) -> str:
    """Say which learning rate to use with a fix. `ratio` is an `equivalent_lr_ratio`."""
    if ratio is None:
        return f"If the learning rate was tuned in {name}, tune it again: a fix enlarges the steps."
    if not findings.acts_as_lower_lr(ratio):
        return "Keep the learning rate."
    times = factor(1 / ratio)
    use = (
        f"divide it by {times}" if equivalent_lr is None else f"use {learning_rate(equivalent_lr)}"
    )
    return (
        "Keep the learning rate if it was chosen for fp32 or mixed precision. If it was tuned in "
        f"{name}, the fix makes the steps {times} times as large: {use} to train as before."
    )


def byte_size(size: float) -> str:
    rounded = float(f"{size:.3g}")  # first, so that 999.9 MB becomes 1 GB
    power = min(int(math.log10(max(rounded, 1))) // 3, len(_BYTE_UNITS) - 1)
    return f"{rounded / 1000**power:.3g} {_BYTE_UNITS[power]}"


def step_range(steps: tuple[int, int]) -> str:
    return f"{steps[0]:,} to {steps[1]:,}"


def count(n: int, noun: str) -> str:
    """Return the number with its noun, as in "1 step" or "1,000 steps"."""
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def join_sentences(*sentences: str | None) -> str:
    """Join sentences with spaces, skipping those that are None or empty."""
    return " ".join(sentence for sentence in sentences if sentence)


def assumes_no_master(prediction: Prediction) -> bool:
    """Return True unless the input showed whether the run keeps an fp32 master copy."""
    return not (prediction.kind == "audit" or prediction.master or prediction.setup)


def no_master_assumption(prediction: Prediction) -> str | None:
    if not assumes_no_master(prediction):
        return None
    harmed = [result for result in prediction.values() if result.harm != Harm.NONE]
    return join_sentences(_NO_MASTER_ASSUMPTION, final_cast_warning(harmed[:1]))


def final_cast_warning(results: Iterable[FormatResult]) -> str | None:
    """Warn that fp32 master weights are not enough, if a cast after training would lose much."""
    ulps = findings.movement_too_small_to_cast(results)
    if ulps is None:
        return None
    return (
        f"Over a whole fp32 run, the median weight moves only {ulps:.2g} times the gap between "
        "adjacent low-precision values, so a final cast can undo much of the training: see "
        "`ulpfreeze export`."
    )


def mantissa_summary(prediction: Prediction) -> str | None:
    """Say how many mantissa bits the run needs."""
    if prediction.mantissa_freeze_steps is None:
        return None
    sentences = []
    if prediction.shortest_mantissa is not None:
        sampled = " (estimated from a sample)" if prediction.mantissa_sampled else ""
        sentences.append(
            "To never freeze under round-to-nearest, this run needs "
            f"{count(prediction.shortest_mantissa, 'mantissa bit')}{sampled}; bf16 has 7 and fp16 "
            "has 10."
        )
    if late := findings.late_freezing_mantissa(prediction):
        bits, step = late
        sentences.append(
            f"With {count(bits, 'mantissa bit')}, the model does not freeze until step {step:,}."
        )
    return join_sentences(*sentences) or None


def evidence(prediction: Prediction) -> str:
    """Say what data the result is based on."""
    meanings = _AUDIT_EVIDENCE if prediction.kind == "audit" else _PREDICTION_EVIDENCE
    # A later release may add a level.
    return f"Evidence: {meanings.get(prediction.evidence, prediction.evidence)}."


def evidence_in_detail(prediction: Prediction) -> str:
    sampled = ", by sampling" if prediction.sampled else ""
    coverage = f"The result covers {count(prediction.parameters, 'weight')}{sampled}."
    level = f"This level of evidence is called {prediction.evidence}."
    return join_sentences(evidence(prediction), level, _METHODS.get(prediction.method), coverage)


def left_out_tensors(prediction: Prediction) -> str | None:
    """Name the tensors that are not in the result, grouped by the reason."""
    if not prediction.left_out:
        return None
    by_reason: dict[str, list[str]] = {}
    for name, reason in prediction.left_out.items():
        label = "tied to another tensor" if Reason.parse(reason) is Reason.TIED else reason
        by_reason.setdefault(label, []).append(name)
    groups = [f"{abbreviate_names(names)} ({reason})" for reason, names in by_reason.items()]
    return f"Tensors left out of the totals: {'; '.join(groups)}."
