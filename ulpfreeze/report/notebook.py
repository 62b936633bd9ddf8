"""A result in a notebook: no script, and a style that reaches nothing else."""

from __future__ import annotations

from ulpfreeze.report import sections, words
from ulpfreeze.report.columns import columns, worst_first
from ulpfreeze.report.markup import Markup, join, table, tag
from ulpfreeze.report.page_data import active, curve, forecast_of, measure
from ulpfreeze.results.prediction import FormatResult, Prediction

_WORST = 8
_STYLE = Markup(
    ".ulpfreeze .verdict{border-left:4px solid #2e9e5b;padding-left:.8em;margin:.8em 0}"
    ".ulpfreeze .bad{border-color:#d9482b}.ulpfreeze .mixed{border-color:#c98a00}"
    ".ulpfreeze .quiet{opacity:.75}.ulpfreeze p{margin:.4em 0}"
    ".ulpfreeze td,.ulpfreeze th{padding:.2em .6em;text-align:right}"
    ".ulpfreeze table{margin:.6em 0}.ulpfreeze table .text{text-align:left}"
)


def as_html(prediction: Prediction) -> str:
    if len(prediction) > sections.DETAILED:
        parts = [sections.formats_table(prediction)]
    else:
        parts = [_format(prediction, name) for name in prediction]
    sentence = words.mantissa_sentence(prediction)
    made = tag(
        "div",
        tag("style", _STYLE),
        *parts,
        sentence and tag("p", sentence),
        sections.basis(prediction),
        class_="ulpfreeze tex2jax_ignore mathjax_ignore",  # a name with two $ is no formula
    )
    return "".join(made)  # a plain str, which any notebook can store


def _format(prediction: Prediction, name: str) -> Markup:
    result = prediction[name]
    parts = [sections.verdict(prediction, name), _chart(prediction, result)]
    if len(result.tensors) > 1:
        shown = columns(prediction, result)
        rows = (
            (tensor, *(column.cell(shares)[1] for column in shown))
            for tensor, shares in worst_first(prediction, result)[:_WORST]
        )
        parts.append(table(("worst tensors", *(column.title for column in shown)), rows))
    if (more := len(result.tensors) - _WORST) > 0:
        parts.append(tag("p", f"and {more:,} more; to_frame() lists them all", class_="quiet"))
    if result.advice and result.advice.fixes:
        parts += [sections.fixes_table(result.advice), sections.recommendation(result.advice)]
    return join(parts)


def _chart(prediction: Prediction, result: FormatResult) -> Markup:
    """The model's share against the step, in the notebook's own text colour."""
    forecast = curve(prediction.forecast_steps, forecast_of(prediction, result), 400)
    points = forecast or curve(result.steps, active(result, result.frozen_share), 400)
    if points is None or len(points["x"]) < 2:
        return Markup()
    first, last = points["x"][0], points["x"][-1]

    def line(steps: list[int], shares: list[float], **style: str) -> Markup:
        pairs = (
            f"{44 + 460 * (step - first) / (last - first):.1f},{110 - 100 * share:.1f}"
            for step, share in zip(steps, shares, strict=True)
        )
        return tag("polyline", points=" ".join(pairs), fill="none", **style)

    def label(text: str, x: float, y: float, anchor: str = "end") -> Markup:
        return tag("text", text, x=str(x), y=str(y), text_anchor=anchor, fill="currentColor")

    title = f"{'forecast ' if forecast else ''}{measure(prediction)} by step"
    level = prediction.threshold
    return tag(
        "svg",
        line([first, first, last], [1, 0, 0], stroke="#888"),
        line([first, last], [level, level], stroke="#888", stroke_dasharray="2 3"),
        line(points["x"], points["y"], stroke="#2f7ed8", stroke_width="1.5"),
        *(label(f"{share:.0%}", 39, 114 - 100 * share) for share in (0, 0.5, 1)),
        label(f"{first:,}", 44, 126, "start"),
        label(title, 274, 126, "middle"),
        label(f"{last:,}", 504, 126),
        viewBox="0 0 510 132",
        width="510",
        style="max-width:100%;font-size:12px",
        role="img",
        aria_label=title,
    )
