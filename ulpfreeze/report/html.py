"""HTML for a notebook, and the pieces that the page shares. Every plain string is escaped."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

from ulpfreeze.errors import printable
from ulpfreeze.report import actions, explanations, page_data, tables, verdict, words
from ulpfreeze.report.actions import Action
from ulpfreeze.report.tables import MAX_DETAILED_FORMATS, MAX_TENSOR_ROWS, Table
from ulpfreeze.results import findings
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.results.stall import other_stalls

_CHART_POINTS = 400
_HARM_CLASSES = {"none": "good", "minor": "mixed", "severe": "bad", "undetermined": "unknown"}
_NOTEBOOK_STYLE = Markup(
    ".ulpfreeze .verdict{border-left:4px solid #2e9e5b;padding-left:.8em;margin:.8em 0}"
    ".ulpfreeze .bad{border-color:#d9482b}.ulpfreeze .mixed{border-color:#c98a00}"
    ".ulpfreeze .unknown{border-color:#888}"
    ".ulpfreeze .quiet{opacity:.75}.ulpfreeze p{margin:.4em 0}"
    ".ulpfreeze td,.ulpfreeze th{padding:.2em .6em;text-align:right}"
    ".ulpfreeze table{margin:.6em 0}.ulpfreeze table .text{text-align:left}"
)


def join(children: Iterable[str | None]) -> Markup:
    """Concatenate markup and plain text. The text is escaped, and None is skipped."""
    return Markup().join(
        child if isinstance(child, Markup) else printable(child) for child in children if child
    )


def tag(name: str, /, *children: str | None, **attributes: str | None) -> Markup:
    """Build an element. `class_="x"` gives `class="x"`, and `aria_label` gives `aria-label`."""
    pairs = [
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value)
        for key, value in attributes.items()
        if value is not None
    ]
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), join(children))


def html_table(table: Table) -> Markup:
    def row(cell_tag: str, texts: Sequence[str], bold: bool = False) -> Markup:
        cells = []
        for i, text in enumerate(texts):
            content = tag("strong", text) if bold and i == 0 else text
            cells.append(tag(cell_tag, content, class_="text" if i < table.text_columns else None))
        return tag("tr", *cells)

    rows = (row("td", texts, i in table.bold_rows) for i, texts in enumerate(table.rows))
    return tag("table", tag("thead", row("th", table.header)), tag("tbody", *rows))


def code_block(code: str) -> Markup:
    return tag("pre", Markup("\n").join(map(printable, code.splitlines())), tabindex="0")


def verdict_box(harm: str, headline: str, to_do: list[Action], *details: str | None) -> Markup:
    """Build a box in the colour of the harm, with the headline, what to do, and any details."""
    children = [tag("p", tag("strong", headline), class_="headline")]
    for action in to_do:
        children.append(tag("p", action.instruction))
        if action.code:
            children.append(code_block(action.code))
        if action.remarks:
            children.append(tag("p", action.remarks))
    children += [tag("p", text) for text in details if text]
    return tag("div", *children, class_=f"verdict {_HARM_CLASSES[harm]}")


def format_verdict(prediction: Prediction, name: str) -> Markup:
    """Build the verdict box for one format."""
    result, setup = prediction[name], prediction.setup
    has_master = verdict.master_copy_verdict(prediction)
    return verdict_box(
        verdict.shown_harm("none" if has_master else result.harm, result.stalls),
        words.join_sentences(has_master, verdict.headline(prediction, name)),
        actions.actions(prediction, name),
        verdict.setup_summary(setup) if setup else None,
        *explanations.explain_headline(prediction, name),
        *explanations.details(prediction, name),
        *(stall.description for stall in other_stalls(result.stalls).values()),
    )


def formats_table(prediction: Prediction) -> Markup:
    """Build a table with one row for each format."""
    rows = [
        (
            verdict.headline(prediction, name),
            f"{findings.count_frozen_tensors(result):,}",
            words.percent(findings.at_end(result)),
        )
        for name, result in prediction.items()
    ]
    return html_table(Table(("verdict", "tensors that freeze", "weights frozen at end"), rows))


def notes_and_evidence(prediction: Prediction) -> Markup:
    """Build the paragraphs on what the result is based on and what it assumes."""
    sentences = (
        words.evidence_in_detail(prediction),
        words.no_master_assumption(prediction),
        words.left_out_tensors(prediction),
    )
    notes = join(tag("p", f"Note: {note}", class_="note") for note in prediction.notes)
    return notes + join(tag("p", sentence, class_="quiet") for sentence in sentences if sentence)


def as_html(prediction: Prediction) -> str:
    """Return the result for display in a notebook."""
    if len(prediction) > MAX_DETAILED_FORMATS:
        blocks = [formats_table(prediction)]
        blocks += [tag("p", line) for line in explanations.definitions(prediction)]
    else:
        blocks = [_format_details(prediction, name) for name in prediction]
    if mantissa_summary := words.mantissa_summary(prediction):
        blocks.append(tag("p", mantissa_summary))
    return notebook_block(*blocks, notes_and_evidence(prediction))


def notebook_block(*children: Markup) -> str:
    """Wrap markup for a notebook. It has no script, and its style affects nothing outside it."""
    # Without these classes, MathJax would read a tensor name with two $ signs as a formula.
    classes = "ulpfreeze tex2jax_ignore mathjax_ignore"
    block = tag("div", tag("style", _NOTEBOOK_STYLE), *children, class_=classes)
    return str(block)  # a plain str, which any notebook can store


def _format_details(prediction: Prediction, name: str) -> Markup:
    result = prediction[name]
    blocks = [format_verdict(prediction, name), _chart(prediction, result)]
    if kinds := tables.kinds_table(prediction, [name]):
        blocks.append(html_table(kinds))
    if len(result.tensors) > 1:
        columns = tables.tensor_columns(prediction, result)
        blocks.append(html_table(tables.worst_tensors_table(prediction, result, columns)))
    unlisted = len(result.tensors) - MAX_TENSOR_ROWS
    if unlisted > 0:
        more = words.count(unlisted, "more tensor")
        blocks.append(tag("p", f"... and {more}. to_frame() lists them all.", class_="quiet"))
    if result.advice and len(result.advice.fixes) > 1:
        blocks.append(html_table(tables.fixes_table(result)))
    return join(blocks)


def _chart(prediction: Prediction, result: FormatResult) -> Markup:
    """Draw the model's frozen share at each step as SVG, labelled in the notebook's text colour."""
    forecast = page_data.forecast_curve(prediction, result, _CHART_POINTS)
    points = forecast or page_data.reported_curve(result, result.frozen_share, _CHART_POINTS)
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

    title = f"{page_data.share_label(prediction)} by step"
    if forecast:
        title += " (forecast)"
    threshold = prediction.threshold
    return tag(
        "svg",
        line([start, start, end], [1, 0, 0], stroke="#888"),
        line([start, end], [threshold, threshold], stroke="#888", stroke_dasharray="2 3"),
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
