"""A result as one HTML page that needs no other file and no network."""

import base64
import gzip
import hashlib
import json
from importlib.resources import files
from string import Template

from markupsafe import Markup

from ulpfreeze.report import html, words
from ulpfreeze.report.html import code, html_table, join, tag
from ulpfreeze.report.page_data import heat_is_forecast, measure, page_data
from ulpfreeze.report.tables import DETAILED, Table, distinct_fixes, fixes_table, kinds_table
from ulpfreeze.results.plain import SCHEMA
from ulpfreeze.results.prediction import Fix, FormatResult, Prediction
from ulpfreeze.support.version import __version__

_SCRIPTS = ("draw.js", "curves.js", "heat.js", "table.js", "main.js")
_TITLES = {"predict": "Prediction", "preflight": "Pre-flight check", "audit": "Audit"}


def as_page(prediction: Prediction) -> str:
    style = _asset("page.css")
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    # The browser runs this script and this style alone, and fetches nothing.
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    data = json.dumps(
        page_data(prediction), separators=(",", ":"), allow_nan=False, default=lambda n: n.item()
    )
    forecast = heat_is_forecast(next(iter(prediction.values())))
    return Template(_asset("page.html")).substitute(
        policy=policy,
        style=style,
        script=script,
        data=base64.b64encode(gzip.compress(data.encode(), 6, mtime=0)).decode(),
        version=f"ulpfreeze {__version__}, schema {SCHEMA}",
        title=_TITLES.get(prediction.kind, "Result"),
        measure=measure(prediction).capitalize(),
        heat_measure=("forecast " if forecast else "") + measure(prediction),
        options=join(tag("option", name) for name in prediction),
        verdicts=_verdicts(prediction),
        basis=html.basis(prediction),
        kinds=_kinds(prediction),
        mantissas=_mantissas(prediction),
        fixes=_fixes(prediction),
        left_out=_left_out(prediction),
    )


def _asset(name: str) -> str:
    return (files("ulpfreeze.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _for_format(index: int, *children: str | None) -> Markup:
    """A part that shows while that format is chosen."""
    return tag("div", *children, data_format=str(index))


def _scrolling(label: str, child: Markup) -> Markup:
    return tag("div", child, class_="scroll", tabindex="0", role="region", aria_label=label)


def _verdicts(prediction: Prediction) -> Markup:
    verdicts = [html.format_verdict(prediction, name) for name in prediction]
    if len(verdicts) <= DETAILED:
        return join(verdicts)
    every = _scrolling("Every format", html.formats_table(prediction))
    return join([*(_for_format(i, verdict) for i, verdict in enumerate(verdicts)), every])


def _mantissas(prediction: Prediction) -> Markup:
    if prediction.mantissa_freeze_steps is None:
        return Markup()
    rows = (
        (f"m{bits}", "never" if step is None else f"{step:,}")
        for bits, step in enumerate(prediction.mantissa_freeze_steps, 1)
    )
    table = html_table(Table(("format", "freezes at"), rows))
    label = "The freeze step for each mantissa length. The table below has the same figures."
    return tag(
        "section",
        tag("h2", "Freeze step by mantissa length"),
        tag("p", words.mantissa_sentence(prediction)),
        tag("div", id="mantissas", role="img", aria_label=label),
        tag("p", "Each length is tried with float32's exponent range.", class_="quiet"),
        tag("details", tag("summary", "As a table"), table),
    )


def _fixes(prediction: Prediction) -> Markup:
    parts = [
        _for_format(i, tag("h2", f"Fixes for {name}"), _advice(result))
        for i, (name, result) in enumerate(prediction.items())
        if result.advice and result.advice.fixes
    ]
    return tag("section", *parts, id="fixes") if parts else Markup()


def _advice(result: FormatResult) -> Markup:
    codes = (
        tag("details", tag("summary", f"Code for {fix.description}"), code(_all_code(fix)))
        for fix in distinct_fixes(result)
        if fix.code
    )
    return join([_scrolling("Fixes", html_table(fixes_table(result))), *codes])


def _all_code(fix: Fix) -> str:
    places = {"loop": "A plain loop", "trainer": "Trainer", "lightning": "Lightning"}
    places["backward"] = "Stepping in the backward pass"
    pairs = (fix.code_for or {"loop": fix.code}).items()
    return "\n\n".join(f"# {places.get(key, key)}\n{text}" for key, text in pairs)


def _kinds(prediction: Prediction) -> Markup:
    parts = [
        _for_format(
            i, tag("h2", f"Kinds of tensor in {name}"), _scrolling("Kinds", html_table(table))
        )
        for i, name in enumerate(prediction)
        if (table := kinds_table(prediction, [name]))
    ]
    return tag("section", *parts, id="kinds") if parts else Markup()


def _left_out(prediction: Prediction) -> Markup:
    if not prediction.left_out:
        return Markup()
    summary = tag("summary", f"{words.count(len(prediction.left_out), 'tensor')} left out")
    rows = html_table(Table(("tensor", "reason"), prediction.left_out.items(), text_columns=2))
    return tag("details", summary, _scrolling("Tensors left out", rows))
