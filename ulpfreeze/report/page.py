"""A result as one HTML page that needs no other file and no network."""

import base64
import gzip
import hashlib
import json
from importlib.resources import files
from string import Template

from markupsafe import Markup

from ulpfreeze.report import html, words
from ulpfreeze.report.html import code_block, html_table, join, tag
from ulpfreeze.report.page_data import heat_map_is_forecast, page_data, share_label
from ulpfreeze.report.tables import MAX_DETAILED_FORMATS, Table, fixes_table, kinds_table
from ulpfreeze.results.findings import distinct_fixes
from ulpfreeze.results.prediction import Fix, FormatResult, Prediction
from ulpfreeze.results.serialization import SCHEMA
from ulpfreeze.support.version import __version__

_SCRIPTS = ("draw.js", "curves.js", "heat.js", "table.js", "main.js")
_TITLES = {"predict": "Prediction", "preflight": "Pre-flight check", "audit": "Audit", "run": "Run"}
_CODE_LABELS = {
    "loop": "A plain loop",
    "trainer": "Trainer",
    "lightning": "Lightning",
    "backward": "Stepping in the backward pass",
}


def as_page(prediction: Prediction) -> str:
    style = _asset("page.css")
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    # This policy lets the browser use only this script and this style, and fetch nothing.
    policy = (
        f"default-src 'none'; script-src {_policy_hash(script)}; style-src {_policy_hash(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    data = json.dumps(
        page_data(prediction), separators=(",", ":"), allow_nan=False, default=lambda n: n.item()
    )
    heat_measure = share_label(prediction)
    if heat_map_is_forecast(next(iter(prediction.values()))):
        heat_measure = f"forecast {heat_measure}"
    return Template(_asset("page.html")).substitute(
        policy=policy,
        style=style,
        script=script,
        data=base64.b64encode(gzip.compress(data.encode(), 6, mtime=0)).decode(),
        version=f"ulpfreeze {__version__}, schema {SCHEMA}",
        title=_TITLES.get(prediction.kind, "Result"),
        measure=share_label(prediction).capitalize(),
        heat_measure=heat_measure,
        options=join(tag("option", name) for name in prediction),
        verdicts=_verdicts(prediction),
        evidence=html.notes_and_evidence(prediction),
        kinds=_kinds(prediction),
        mantissas=_mantissas(prediction),
        fixes=_fixes(prediction),
        left_out=_left_out(prediction),
    )


def as_plain_page(title: str, block: str) -> str:
    """Wrap a result's HTML for a notebook, which has its own style and no script."""
    return f'<!doctype html><meta charset="utf-8">{tag("title", title)}{block}'


def _asset(name: str) -> str:
    return (files("ulpfreeze.report") / "assets" / name).read_text(encoding="utf-8")


def _policy_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _for_format(index: int, *children: str | None) -> Markup:
    """Wrap content that is visible only while the format with that index is selected."""
    return tag("div", *children, data_format=str(index))


def _scrolling(label: str, child: Markup) -> Markup:
    return tag("div", child, class_="scroll", tabindex="0", role="region", aria_label=label)


def _verdicts(prediction: Prediction) -> Markup:
    verdicts = [html.format_verdict(prediction, name) for name in prediction]
    if len(verdicts) <= MAX_DETAILED_FORMATS:
        return join(verdicts)
    all_formats = _scrolling("All formats", html.formats_table(prediction))
    return join([*(_for_format(i, verdict) for i, verdict in enumerate(verdicts)), all_formats])


def _mantissas(prediction: Prediction) -> Markup:
    if prediction.mantissa_freeze_steps is None:
        return Markup()
    rows = (
        (f"m{bits}", "never" if step is None else f"{step:,}")
        for bits, step in enumerate(prediction.mantissa_freeze_steps, 1)
    )
    table = html_table(Table(("format", "freezes at step"), rows))
    label = "The freeze step for each mantissa length. The table below has the same numbers."
    return tag(
        "section",
        tag("h2", "Freeze step by mantissa length"),
        tag("p", words.mantissa_summary(prediction)),
        tag("div", id="mantissas", role="img", aria_label=label),
        tag("p", "Each format has float32's exponent range.", class_="quiet"),
        tag("details", tag("summary", "As a table"), table),
    )


def _fixes(prediction: Prediction) -> Markup:
    blocks = [
        _for_format(i, tag("h2", f"Fixes for {name}"), _fixes_with_code(result))
        for i, (name, result) in enumerate(prediction.items())
        if result.advice and result.advice.fixes
    ]
    return tag("section", *blocks, id="fixes") if blocks else Markup()


def _fixes_with_code(result: FormatResult) -> Markup:
    code_blocks = (
        tag(
            "details",
            tag("summary", f"Code for {fix.description}"),
            code_block(_code_for_each_trainer(fix)),
        )
        for fix in distinct_fixes(result)
        if fix.code
    )
    return join([_scrolling("Fixes", html_table(fixes_table(result))), *code_blocks])


def _code_for_each_trainer(fix: Fix) -> str:
    code_for = fix.code_for or {"loop": fix.code}
    return "\n\n".join(f"# {_CODE_LABELS.get(key, key)}\n{code}" for key, code in code_for.items())


def _kinds(prediction: Prediction) -> Markup:
    blocks = []
    for i, name in enumerate(prediction):
        if table := kinds_table(prediction, [name]):
            title = tag("h2", f"Tensor types in {name}")
            blocks.append(_for_format(i, title, _scrolling("Tensor types", html_table(table))))
    return tag("section", *blocks, id="kinds") if blocks else Markup()


def _left_out(prediction: Prediction) -> Markup:
    if not prediction.left_out:
        return Markup()
    tensors = words.count(len(prediction.left_out), "tensor")
    summary = tag("summary", f"{tensors} left out of the totals")
    rows = html_table(Table(("tensor", "reason"), prediction.left_out.items(), text_columns=2))
    return tag("details", summary, _scrolling("Tensors left out", rows))
