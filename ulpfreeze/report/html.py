"""HTML: what the page and the notebook share, and the notebook's. Every plain string stays text."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

from ulpfreeze.errors import printable
from ulpfreeze.report import verdict, words
from ulpfreeze.report.page_data import active, curve, forecast_of, measure
from ulpfreeze.report.setup import found, opening
from ulpfreeze.report.tables import (
    DETAILED,
    WORST,
    Table,
    columns,
    fixes_table,
    kinds_table,
    tensor_table,
)
from ulpfreeze.report.verdict import Action
from ulpfreeze.report.words import percent
from ulpfreeze.results.prediction import FormatResult, Prediction

_TONES = {"none": "good", "minor": "mixed", "severe": "bad", "undetermined": "unknown"}
_STYLE = Markup(
    ".ulpfreeze .verdict{border-left:4px solid #2e9e5b;padding-left:.8em;margin:.8em 0}"
    ".ulpfreeze .bad{border-color:#d9482b}.ulpfreeze .mixed{border-color:#c98a00}"
    ".ulpfreeze .unknown{border-color:#888}"
    ".ulpfreeze .quiet{opacity:.75}.ulpfreeze p{margin:.4em 0}"
    ".ulpfreeze td,.ulpfreeze th{padding:.2em .6em;text-align:right}"
    ".ulpfreeze table{margin:.6em 0}.ulpfreeze table .text{text-align:left}"
)


def join(children: Iterable[str | None]) -> Markup:
    return Markup().join(c if isinstance(c, Markup) else printable(c) for c in children if c)


def tag(name: str, /, *children: str | None, **attributes: str | None) -> Markup:
    """`class_="x"` gives `class="x"`, and `aria_label` gives `aria-label`."""
    named = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    pairs = [Markup(' {}="{}"').format(k, v) for k, v in named.items() if v is not None]
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), join(children))


def html_table(table: Table) -> Markup:
    def line(cell: str, texts: Sequence[str], strong: bool = False) -> Markup:
        texts = [tag("strong", texts[0]) if strong else texts[0], *texts[1:]]
        kinds = ["text" if i < table.text_columns else None for i in range(len(texts))]
        return tag("tr", *(tag(cell, t, class_=k) for t, k in zip(texts, kinds, strict=True)))

    rows = (line("td", row, i in table.strong_rows) for i, row in enumerate(table.rows))
    return tag("table", tag("thead", line("th", table.header)), tag("tbody", *rows))


def code(text: str) -> Markup:
    return tag("pre", Markup("\n").join(map(printable, text.splitlines())), tabindex="0")


def verdict_box(harm: str, headline: str, action: Action, *details: str | None) -> Markup:
    parts = [tag("p", tag("strong", headline), class_="headline"), tag("p", action.sentence)]
    parts += [code(action.code)] * bool(action.code)
    return tag(
        "div",
        *parts,
        *(tag("p", text) for text in details if text),
        class_=f"verdict {_TONES[harm]}",
    )


def format_verdict(prediction: Prediction, name: str) -> Markup:
    result, setup, safe = prediction[name], prediction.setup, opening(prediction)
    return verdict_box(
        "none" if safe else result.harm,
        " ".join(filter(None, [safe, verdict.headline(prediction, name)])),
        verdict.action(prediction, name),
        found(setup) if setup else None,
        verdict.cost(prediction, name),
        verdict.details(prediction, name),
        *(stall.description for stall in (result.stalls or {}).values()),
    )


def formats_table(prediction: Prediction) -> Markup:
    rows = []
    for name, result in prediction.items():
        frozen = sum(tensor.freeze_step is not None for tensor in result.tensors.values())
        figures = [percent(words.at_end(result))]
        rows.append((verdict.headline(prediction, name), f"{frozen:,}", *figures))
    return html_table(Table(("verdict", "tensors that freeze", "frozen at end"), rows))


def basis(prediction: Prediction) -> Markup:
    """What the result rests on, which no display leaves out."""
    sentences = (
        words.basis(prediction),
        words.modelled(prediction),
        words.left_out_sentence(prediction),
    )
    notes = join(tag("p", f"Note: {note}", class_="note") for note in prediction.notes)
    return notes + join(tag("p", sentence, class_="quiet") for sentence in sentences if sentence)


def as_html(prediction: Prediction) -> str:
    """A result in a notebook: no script, and a style that reaches nothing else."""
    if len(prediction) > DETAILED:
        parts = [formats_table(prediction)]
    else:
        parts = [_format(prediction, name) for name in prediction]
    if sentence := words.mantissa_sentence(prediction):
        parts.append(tag("p", sentence))
    return for_notebook(*parts, basis(prediction))


def for_notebook(*parts: Markup) -> str:
    classes = "ulpfreeze tex2jax_ignore mathjax_ignore"  # a name with two $ is no formula
    block = tag("div", tag("style", _STYLE), *parts, class_=classes)
    return str(block)  # a plain str, which any notebook can store


def _format(prediction: Prediction, name: str) -> Markup:
    result = prediction[name]
    parts = [format_verdict(prediction, name), _chart(prediction, result)]
    if kinds := kinds_table(prediction, [name]):
        parts.append(html_table(kinds))
    if len(result.tensors) > 1:
        shown = columns(prediction, result)
        parts.append(html_table(tensor_table(prediction, result, shown, "worst tensors")))
    if (more := len(result.tensors) - WORST) > 0:
        parts.append(tag("p", f"and {more:,} more; to_frame() lists them all", class_="quiet"))
    if result.advice and len(result.advice.fixes) > 1:
        parts.append(html_table(fixes_table(result)))
    return join(parts)


def _chart(prediction: Prediction, result: FormatResult) -> Markup:
    """The model's share against the step, in the notebook's own text colour."""
    forecast = curve(prediction.forecast_steps, forecast_of(prediction, result), 400)
    points = forecast or curve(result.steps, active(result, result.frozen_share), 400)
    if points is None or len(points["x"]) < 2:
        return Markup()
    start, end = points["x"][0], points["x"][-1]

    def line(steps: list[float], shares: list[float], **style: str) -> Markup:
        pairs = (
            f"{44 + 460 * (step - start) / (end - start):.1f},{110 - 100 * share:.1f}"
            for step, share in zip(steps, shares, strict=True)
        )
        return tag("polyline", points=" ".join(pairs), fill="none", **style)

    def label(text: str, x: float, y: float, anchor: str = "end") -> Markup:
        return tag("text", text, x=str(x), y=str(y), text_anchor=anchor, fill="currentColor")

    title = f"{'forecast ' if forecast else ''}{measure(prediction)} by step"
    level = prediction.threshold
    return tag(
        "svg",
        line([start, start, end], [1, 0, 0], stroke="#888"),
        line([start, end], [level, level], stroke="#888", stroke_dasharray="2 3"),
        line(points["x"], points["y"], stroke="#2f7ed8", stroke_width="1.5"),
        *(label(f"{share:.0%}", 39, 114 - 100 * share) for share in (0, 0.5, 1)),
        label(f"{start:,}", 44, 126, "start"),
        label(title, 274, 126, "middle"),
        label(f"{end:,}", 504, 126),
        viewBox="0 0 510 132",
        width="510",
        style="max-width:100%;font-size:12px",
        role="img",
        aria_label=title,
    )
