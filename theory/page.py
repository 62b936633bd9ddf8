"""Renders docs/formulas.md: each derivation, followed by the functions that implement it."""

from __future__ import annotations

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import sympy as sp

from theory import TOPICS
from theory.proof import Derivation, Formula, Lemma
from ulpfreeze import analytic

PATH = Path(__file__).resolve().parent.parent / "docs" / "formulas.md"
_SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Raises):\n", re.MULTILINE)


def render() -> str:
    blocks = [Path(__file__).with_name("introduction.md").read_text("utf-8").strip()]
    blocks.append("\n".join(_contents()))
    for topic, derivations in TOPICS.items():
        for derivation in derivations:
            blocks.extend(_section(topic, derivation))
    return "\n\n".join(blocks) + "\n"


def _contents() -> Iterator[str]:
    yield "| Topic | Functions |\n|---|---|"
    for derivations in TOPICS.values():
        for derivation in derivations:
            words = "".join(c for c in derivation.title.lower() if c.isalnum() or c in " -")
            names = ", ".join(f"`{name}`" for name in derivation.functions)
            yield f"| [{derivation.title}](#{words.replace(' ', '-')}) | {names} |"


def _section(topic: str, derivation: Derivation) -> Iterator[str]:
    yield f"## {derivation.title}"
    yield derivation.assumptions
    rows = ["| Result | Formula |", "|---|---|"]
    for claim in derivation.claims:
        if isinstance(claim, Formula):
            title = claim.name[0].upper() + claim.name[1:]
            rows.append(f"| {title} | $`{claim.label} = {sp.latex(claim.stated)}`$ |")
    yield "\n".join(rows)
    lemmas = "; ".join(c.name for c in derivation.claims if isinstance(c, Lemma))
    source = f"[theory/{topic}.py](../theory/{topic}.py)"
    if lemmas:
        yield f"Derived in {source}, which also shows that {lemmas}."
    else:
        yield f"Derived in {source}."
    for name in derivation.functions:
        value = getattr(analytic, name)
        if dataclasses.is_dataclass(value):
            yield f"### `{name}`\n\n{_markdown(value)}"
            for member in vars(value):
                method = getattr(value, member)
                if callable(method) and not member.startswith("_"):
                    yield _entry("####", f"{name}.{member}", method)
        else:
            yield _entry("###", name, value)


def _entry(heading: str, name: str, function: Callable[..., object]) -> str:
    """Render a function's signature and docstring, and the named tuple that it returns."""
    signature = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = f"{heading} `{name}{inspect.Signature(parameters)}`\n\n{_markdown(function)}"
    result = signature.return_annotation
    if hasattr(result, "_fields"):
        text += f"\n\n**`{result.__name__}({', '.join(result._fields)})`:** {_markdown(result)}"
    return text


def _markdown(documented: object) -> str:
    """Convert a Google-style docstring to Markdown."""
    description, *sections = _SECTION_HEADING.split(inspect.getdoc(documented) or "")
    blocks = [description.strip()]
    for heading, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if heading == "Returns":
            blocks.append(f"**Returns:** {body}")
            continue
        # Each entry starts with `name:`, and its further lines are indented.
        entries = re.sub(r"^(\w+):", r"`\1`:", body, flags=re.MULTILINE)
        if heading == "Raises":
            blocks.append("**Raises** " + entries.replace("\n    ", "\n"))
        else:
            bullets = re.sub(r"^`", "- `", entries, flags=re.MULTILINE)
            blocks.append(bullets.replace("\n    ", "\n  "))
    return "\n\n".join(blocks)
