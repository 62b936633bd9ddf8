"""A result in plain words, for the terminal and the page alike."""

import numpy as np

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares
from ulpfreeze.stream.tensor_names import Reason

EVIDENCE = {
    "every-step": "every step of the reference run",
    "optimizer-state": "each checkpoint's last update, rebuilt from the optimizer's state",
    "schedule": "the weights, the lr schedule and a model of the update size",
    "weights-only": "the weights alone",
}
MODELLED = (
    "This models weights stored in the format, with no fp32 master copy. Under autocast, or "
    "bf16=True on an fp32 model, small updates add up and nothing freezes."
)
NO_FIX = "No fix is needed: every tensor gets nearly all of its progress."
_MOSTLY_IDLE = 0.05  # an idle share worth a mention
_CAUSES = {
    Cause.ROUNDED: "Updates rounded away",
    Cause.UNDETERMINED: "Cause undetermined, since without optimizer state a zero gradient and "
    "rounding, in training or at export, look the same",
    Cause.NO_GRADIENT: "No gradient, which is not rounding's fault",
}


def percent(share: float | None) -> str:
    if share is None or not np.isfinite(share):
        return "-"
    near_end = 0 < share < 0.01 or 0.99 < share < 1 - 1e-9
    return f"{min(max(share, 0.001), 0.999):.1%}" if near_end else f"{share:.0%}"


def span(steps: tuple[int, int] | None) -> str:
    return "never" if steps is None else f"{steps[0]:,} to {steps[1]:,}"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def last_step(prediction: Prediction) -> int:
    steps = prediction.forecast_steps
    return int((next(iter(prediction.values())).steps if steps is None else steps)[-1])


def at_end(shares: Shares, values: np.ndarray | None = None) -> float:
    """The frozen share, or one of `values`, at the last step that is not wholly idle."""
    if values is None and shares.forecast_share is not None:
        return float(shares.forecast_share[-1])
    values = shares.frozen_share if values is None else values
    active = np.flatnonzero([] if shares.idle_share is None else shares.idle_share < 1)
    return float(values[active[-1] if len(active) else -1])


def optional_at_end(shares: Shares, values: np.ndarray | None) -> float | None:
    return None if values is None else at_end(shares, values)


def usually_idle(shares: Shares) -> float:
    """The median idle share. The last step's says little, since a rate near 0 idles everything."""
    idle = np.zeros(0) if shares.idle_share is None else shares.idle_share[shares.idle_share < 1]
    return float(np.median(idle)) if idle.size else 0.0


def worst_tensors(result: FormatResult) -> list[tuple[str, Shares]]:
    """The tensors, those that freeze first and deliver least at the front."""

    def harm(shares: Shares) -> tuple[float, ...]:
        progress = shares.delivered_progress
        step = np.inf if shares.freeze_step is None else shares.freeze_step
        return step, 1.0 if progress is None else progress, -at_end(shares)

    return sorted(result.tensors.items(), key=lambda item: harm(item[1]))


def verdict(prediction: Prediction, name: str) -> tuple[str, str]:
    """A headline for one format, and the sentences that follow it."""
    if prediction.kind == "audit":
        return audit_verdict(prediction[name], name)
    result, end = prediction[name], last_step(prediction)
    frozen = [t for t, shares in worst_tensors(result) if shares.freeze_step is not None]
    remedy = {"stochastic": " with stochastic rounding", "kahan": " with Kahan summation"}
    subject = name + remedy.get(prediction.rounding, "")
    interval = result.freeze_interval
    if result.freeze_step is not None and interval and prediction.evidence == "weights-only":
        headline = f"{subject} may freeze between steps {interval[0]:,} and {interval[1]:,}."
    elif result.freeze_step is not None:
        likely = f" (likely {span(interval)})" if interval and interval[0] < interval[1] else ""
        headline = f"{subject} freezes at step {result.freeze_step:,} of {end:,}{likely}."
    elif interval is not None:
        headline = f"{subject} may freeze from step {interval[0]:,} of {end:,}, or not at all."
    elif frozen:
        headline = f"{subject} does not freeze as a whole, but {count(len(frozen), 'tensor')} will."
    else:
        headline = f"{subject} does not freeze in {count(end, 'step')}."

    share = percent(at_end(result))
    if result.sampling_error is not None:
        share += f" (±{max(at_end(result, result.sampling_error), 0.001):.1%} from sampling)"
    sentences = []
    if result.likely_freeze_step not in (None, result.freeze_step):
        sentences.append(
            "The share wavers about the threshold there, so the best guess for a real run is step "
            f"{result.likely_freeze_step:,}."
        )
    sentences.append(f"At the end, {share} of the weights lose their update at each step.")
    if (idle := usually_idle(result)) >= _MOSTLY_IDLE:
        sentences.append(
            f"On a typical step {percent(idle)} are idle, which counts as frozen but is not "
            "rounding's fault."
        )
    if result.unchanged_share is not None:
        sentences.append(
            f"{percent(at_end(result, result.unchanged_share))} keep their value on any one step, "
            "which is no freeze: their updates add up."
        )
    if result.never_moved_share is not None:
        sentences.append(f"{percent(result.never_moved_share[-1])} never move.")
    if result.delivered_progress is not None:
        delivered = f"The run gets {percent(result.delivered_progress)} of its intended progress"
        if result.equivalent_lr is not None:
            delivered += f", as if its peak lr were {result.equivalent_lr:.2g}"
        sentences.append(delivered + ".")
    if result.noise_to_signal is not None and prediction.rounding == "stochastic":
        noise = result.noise_to_signal
        sentences.append(f"A step's rounding noise is {noise:.2g} times its update.")
    if result.critical_lr is not None:
        sentences.append(f"It is frozen at any lr below {result.critical_lr:.2g}.")
    if frozen and len(result.tensors) > 1:
        tensors = count(len(result.tensors), "tensor")
        sentences.append(f"{len(frozen):,} of {tensors} freeze, first {frozen[0]}.")
    return headline, " ".join(sentences)


def mantissa_sentence(prediction: Prediction) -> str | None:
    if prediction.mantissa_freeze_steps is None:
        return None
    how = " (from a sample)" if prediction.mantissa_sampled else ""
    shortest, late = prediction.shortest_mantissa, 0.95 * last_step(prediction)
    if shortest is None:
        sentence = f"Every mantissa freezes by the last step{how}, where fp32 stands still too."
    else:
        sentence = (
            "The shortest mantissa that never freezes, rounding to nearest, has "
            f"{count(shortest, 'bit')}{how}; bf16 has 7 and fp16 has 10."
        )
    # A rate that decays to 0 freezes long mantissas too, but only where it no longer matters.
    for bits, step in enumerate(prediction.mantissa_freeze_steps, 1):
        if step is not None and step > late and bits + 2 <= (shortest or 99):
            return f"{sentence} With {count(bits, 'bit')} it moves until step {step:,}."
    return sentence


def basis(prediction: Prediction) -> str:
    how = "" if prediction.method in ("measured", "forecast") else f", {prediction.method} replay"
    what = EVIDENCE.get(prediction.evidence, "") if prediction.kind != "audit" else "measured"
    sampled = ", sampled" if prediction.sampled else ""
    return (
        f"Evidence: {prediction.evidence} ({what}){how}. {count(prediction.parameters, 'weight')}"
        f"{sampled}; a freeze is a share of {percent(prediction.threshold)} or more to the end."
    )


def left_out_sentence(prediction: Prediction) -> str | None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in prediction.left_out.items():
        label = "tied" if Reason.parse(reason) is Reason.TIED else reason
        by_reason.setdefault(label, []).append(name)
    parts = [f"{abbreviate_names(names)} ({reason})" for reason, names in by_reason.items()]
    return f"Left out of the totals: {'; '.join(parts)}." if parts else None


def unchanged_at_end(shares: Shares) -> float:
    return at_end(shares, shares.unchanged_share)


def stillest_tensors(result: FormatResult) -> list[tuple[str, Shares]]:
    """The tensors, with those that rounding stopped, and stopped longest, at the front."""

    def order(shares: Shares) -> tuple[float, ...]:
        since = np.inf if shares.unchanged_since is None else shares.unchanged_since
        rank = [*_CAUSES, shares.cause].index(shares.cause)
        return rank, since, -np.nan_to_num(unchanged_at_end(shares))

    return sorted(result.tensors.items(), key=lambda item: order(item[1]))


def audit_verdict(result: FormatResult, name: str) -> tuple[str, str]:
    ranked = stillest_tensors(result)
    by_cause = {cause: [n for n, shares in ranked if shares.cause == cause] for cause in _CAUSES}
    stopped = len(by_cause[Cause.ROUNDED]) + len(by_cause[Cause.UNDETERMINED])
    tensors, share = count(len(ranked), "tensor"), unchanged_at_end(result)
    if np.isnan(share):
        headline = f"{name}: {stopped:,} of {tensors} are still all ones or all zeros."
        sentences = ["One checkpoint shows no more than that: give two or more to compare them."]
    else:
        with_gradient = [shares for _, shares in ranked if shares.cause != Cause.NO_GRADIENT]
        whole = sum(shares.unchanged_since is not None for shares in with_gradient)
        headline = f"{name}: none of {tensors} is frozen."
        if stopped:
            headline = f"{name}: {stopped:,} of {tensors} have stopped, {whole:,} of them wholly."
        sentences = [f"{percent(share)} of the weights were unchanged at step {result.steps[-1]:,}"]
        if result.never_moved_share is not None:
            sentences[0] += f", and {percent(result.never_moved_share[-1])} never changed"
        sentences[0] += "."
        if result.unchanged_share is not None:
            sentences.append("Under this run's rounding that is no freeze: their updates add up.")
    for cause, names in by_cause.items():
        if names:
            sentences.append(f"{_CAUSES[cause]}: {abbreviate_names(names)}.")
    return headline, " ".join(sentences)
