"""An audit in plain words."""

from __future__ import annotations

import numpy as np

from ulpfreeze.report.words import at_end, count, percent
from ulpfreeze.results.prediction import Cause, FormatResult, Shares

_NAMED = 3
_CAUSES = {
    Cause.ROUNDED: "Updates rounded away",
    Cause.UNDETERMINED: "Cause undetermined, since without optimizer state a zero gradient and "
    "rounding, in training or at export, look the same",
    Cause.NO_GRADIENT: "No gradient, which is not rounding's fault",
}


def unchanged_at_end(shares: Shares) -> float:
    return at_end(shares, shares.unchanged_share)


def stillest_tensors(result: FormatResult) -> list[tuple[str, Shares]]:
    """The tensors, with those that rounding stopped, and stopped longest, at the front."""

    def order(item: tuple[str, Shares]) -> tuple[float, ...]:
        shares = item[1]
        since = np.inf if shares.unchanged_since is None else shares.unchanged_since
        rank = [*_CAUSES, shares.cause].index(shares.cause)
        return rank, since, -np.nan_to_num(unchanged_at_end(shares))

    return sorted(result.tensors.items(), key=order)


def audit_verdict(result: FormatResult, name: str) -> tuple[str, str]:
    ranked = stillest_tensors(result)
    by_cause = {cause: [n for n, shares in ranked if shares.cause == cause] for cause in _CAUSES}
    stopped = len(by_cause[Cause.ROUNDED]) + len(by_cause[Cause.UNDETERMINED])
    tensors, share = count(len(ranked), "tensor"), unchanged_at_end(result)
    if np.isnan(share):
        headline = f"{name}: {stopped:,} of {tensors} are still all ones or all zeros."
        sentences = ["One checkpoint shows no more than that: give two or more to compare them."]
    else:
        whole = sum(
            s.unchanged_since is not None and s.cause != Cause.NO_GRADIENT for _, s in ranked
        )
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
            more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
            sentences.append(f"{_CAUSES[cause]}: {', '.join(names[:_NAMED])}{more}.")
    return headline, " ".join(sentences)
