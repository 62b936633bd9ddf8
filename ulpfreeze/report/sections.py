"""The verdict and the fixes as HTML, for the page and the notebook alike."""

from __future__ import annotations

import math

from ulpfreeze.report import words
from ulpfreeze.report.markup import Markup, code, join, table, tag
from ulpfreeze.report.words import percent
from ulpfreeze.results.prediction import Advice, FormatResult, Prediction

DETAILED = 3  # formats; more get one row each


def verdict(prediction: Prediction, name: str) -> Markup:
    result = prediction[name]
    headline, detail = words.verdict(prediction, name)
    stalls = (tag("p", stall.description) for stall in (result.stalls or {}).values())
    return tag(
        "div",
        tag("p", tag("strong", headline), class_="headline"),
        tag("p", detail),
        *stalls,
        class_=f"verdict {_tone(result)}",
    )


def _tone(result: FormatResult) -> str:
    if result.freeze_step is not None:
        return "bad"
    harmed = any(tensor.freeze_step is not None for tensor in result.tensors.values())
    stalled = any(stall.stalls for stall in (result.stalls or {}).values())
    unsure = result.freeze_interval or math.isnan(words.at_end(result))
    return "mixed" if harmed or stalled or unsure else "good"


def formats_table(prediction: Prediction) -> Markup:
    rows = (
        (
            words.verdict(prediction, name)[0],
            f"{sum(t.freeze_step is not None for t in result.tensors.values()):,}",
            percent(words.at_end(result)),
            percent(result.delivered_progress),
        )
        for name, result in prediction.items()
    )
    return table(("verdict", "tensors that freeze", "frozen at end", "progress"), rows)


def fixes_table(advice: Advice) -> Markup:
    rows = (
        (
            tag("strong", fix.description) if fix.kind == advice.recommended else fix.description,
            f"{fix.bytes_per_parameter:.3g}",
            percent(fix.delivered_progress),
            percent(fix.worst_tensor_progress),
            "yes" if fix.suffices else "no",
        )
        for fix in advice.fixes
    )
    return table(("fix", "bytes/weight", "progress", "worst tensor", "suffices"), rows)


def recommendation(advice: Advice) -> Markup:
    if advice.recommended == "none":
        return tag("p", tag("strong", words.NO_FIX))
    return join(
        part
        for fix in advice.fixes
        if fix.kind == advice.recommended
        for part in (
            tag("p", tag("strong", f"Cheapest fix that suffices: {fix.description}")),
            code(fix.code),
        )
    )


def basis(prediction: Prediction) -> Markup:
    """What the result rests on, which no display leaves out."""
    sentences = (
        words.basis(prediction),
        None if prediction.kind == "audit" else words.MODELLED,
        words.left_out_sentence(prediction),
    )
    return join(
        [
            *(tag("p", f"Note: {note}", class_="note") for note in prediction.notes),
            *(tag("p", sentence, class_="quiet") for sentence in sentences if sentence),
        ]
    )
