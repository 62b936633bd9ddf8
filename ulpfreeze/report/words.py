"""Figures and sentences that the terminal, the notebook and the page share."""

import math
from collections.abc import Iterable

import numpy as np

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.results.prediction import Cause, FormatResult, Prediction, Shares
from ulpfreeze.stream.tensor_names import Reason

EVIDENCE = {
    "every-step": "every step of the reference run",
    "optimizer-state": "each checkpoint's last update, rebuilt from the optimizer's state",
    "optimizer-model": "a model of the optimizer's update, from its state and the weights",
    "schedule": "the weights, the lr schedule and a model of the update size",
    "weights-only": "the weights alone",
}
_MODELLED = (
    "This models weights stored in the format, with no fp32 master copy. bf16=True and autocast "
    "keep one only if the model is loaded in fp32, and transformers 5 loads it as it was saved. "
    "`ulpfreeze preflight CONFIG` tells."
)
_SMALL_WAY = 1.0  # ULPs: a cast then loses much of it
CAUSES = {
    Cause.ROUNDED: "Updates rounded away",
    Cause.UNDETERMINED: "Cause undetermined, since these files cannot tell a freeze from a zero "
    "gradient, or from updates that add up unseen",
    Cause.NO_GRADIENT: "No gradient, which is not rounding's fault",
}


def modelled(prediction: Prediction) -> str | None:
    """What the figures are of, where nothing else says so."""
    if prediction.kind == "audit" or prediction.master or prediction.setup:
        return None
    harmed = [result for result in prediction.values() if result.harm != "none"]
    return _MODELLED + on_export(harmed[:1])


def on_export(results: Iterable[FormatResult]) -> str:
    """A sentence to follow one that calls a master safe; empty if the weights move far enough."""
    ulps = [result.movement_in_ulps for result in results if result.movement_in_ulps is not None]
    if not ulps or min(ulps) >= _SMALL_WAY:
        return ""
    return (
        f" A master moves only {min(ulps):.2g} ULP here, so a cast at the end can lose much of "
        "that: see `ulpfreeze export`."
    )


def small_percent(share: float | None) -> str:
    return f"{share * 100:.2g}%" if share is not None and 0 < share < 0.1 else percent(share)


def size(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def percent(share: float | None) -> str:
    if share is None or not np.isfinite(share):
        return "-"
    near_end = 0 < share < 0.01 or 0.99 < share < 1 - 1e-9
    return f"{min(max(share, 0.001), 0.999):.1%}" if near_end else f"{share:.0%}"


def lost(share: float) -> str:
    """A share of the gain. It is cut, not rounded, so that it stays in its class."""
    if share >= 0.1:
        return f"{share:.0%}"
    return f"{math.floor(max(share, 0) * 1000) / 1000:.1%}"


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
    """The tensors, with those that deliver least, and then freeze first, at the front."""

    def order(shares: Shares) -> tuple[float, ...]:
        progress = shares.delivered_progress if shares.shown_share is None else shares.shown_share
        step = np.inf if shares.freeze_step is None else shares.freeze_step
        return 1.0 if progress is None else round(progress, 2), step, -at_end(shares)

    return sorted(result.tensors.items(), key=lambda item: order(item[1]))


def mantissa_sentence(prediction: Prediction) -> str | None:
    if prediction.mantissa_freeze_steps is None:
        return None
    how = " (from a sample)" if prediction.mantissa_sampled else ""
    shortest, late = prediction.shortest_mantissa, 0.95 * last_step(prediction)
    sentences = []
    if shortest is not None:
        sentences.append(
            "The shortest mantissa that never freezes, rounding to nearest, has "
            f"{count(shortest, 'bit')}{how}; bf16 has 7 and fp16 has 10."
        )
    # A rate that decays to 0 freezes long mantissas too, but only where it no longer matters.
    for bits, step in enumerate(prediction.mantissa_freeze_steps, 1):
        if step is not None and step > late and bits + 2 <= (shortest or 99):
            sentences.append(f"With {count(bits, 'mantissa bit')} it moves until step {step:,}.")
            break
    return " ".join(sentences) or None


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
        rank = [*CAUSES, shares.cause].index(shares.cause)
        return rank, since, -np.nan_to_num(unchanged_at_end(shares))

    return sorted(result.tensors.items(), key=lambda item: order(item[1]))
