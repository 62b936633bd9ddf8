"""Building HTML in which every plain string stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from ulpfreeze.support.text import printable


class Markup(str):
    """HTML that is already safe."""


def join(children: Iterable[str | None]) -> Markup:
    return Markup(
        "".join(c if isinstance(c, Markup) else escape(printable(c)) for c in children if c)
    )


def tag(name: str, /, *children: str | None, **attributes: str | None) -> Markup:
    """`class_="x"` gives `class="x"`, and `aria_label` gives `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{join(children)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Markup:
    """The first `left` columns hold text, and the others numbers."""

    def line(cell: str, texts: Sequence[str]) -> Markup:
        kinds = ["text"] * left + [None] * (len(texts) - left)
        return tag("tr", *(tag(cell, t, class_=k) for t, k in zip(texts, kinds, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("table", tag("thead", line("th", header)), body)


def code(text: str) -> Markup:
    return tag("pre", Markup("\n".join(join([line]) for line in text.splitlines())), tabindex="0")
