"""The page of formulas: the derivations, each with the functions that rest on it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path

import sympy as sp

from theory import TOPICS
from theory.proof import Derivation, Formula, Lemma
from ulpfreeze import analytic

PATH = Path(__file__).resolve().parent.parent / "docs" / "formulas.md"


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
    rows = [
        f"| {c.name[0].upper()}{c.name[1:]} | $`{c.label} = {sp.latex(c.stated)}`$ |"
        for c in derivation.claims
        if isinstance(c, Formula)
    ]
    yield "\n".join(["| Result | Formula |", "|---|---|", *rows])
    lemmas = "; ".join(c.name for c in derivation.claims if isinstance(c, Lemma))
    source = f"[theory/{topic}.py](../theory/{topic}.py)"
    yield f"Derived in {source}" + (f", which also shows that {lemmas}." if lemmas else ".")
    for name in derivation.functions:
        thing = getattr(analytic, name)
        if dataclasses.is_dataclass(thing):
            yield f"### `{name}`\n\n{inspect.getdoc(thing)}"
            for member in vars(thing):
                if not member.startswith("_") and callable(method := getattr(thing, member)):
                    yield _entry("####", f"{name}.{member}", method)
        else:
            yield _entry("###", name, thing)


def _entry(heading: str, name: str, function: Callable[..., object]) -> str:
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = f"{heading} `{name}{inspect.Signature(bare)}`\n\n{inspect.getdoc(function)}"
    kind = getattr(signature.return_annotation, "__name__", str(signature.return_annotation))
    result = getattr(analytic, kind, None)
    if fields := getattr(result, "_fields", None):
        text += f"\n\nReturns `{kind}({', '.join(fields)})`. {inspect.getdoc(result)}"
    return text
