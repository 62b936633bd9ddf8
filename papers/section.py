"""What a study contributes to the write-up, and helpers for its text, tables and figures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from papers.claims import CLAIMS


@dataclass(frozen=True)
class Finding:
    """One test of a claim. `held` is computed from the results, by the rule in `test`.

    With one value of `held` for each case, a mixture gives the verdict "partly". None means that
    these runs cannot decide the claim.
    """

    claim: str  # a key of papers.claims.CLAIMS
    measured: str  # with its spread over seeds
    setting: str  # the model, data and length, in a few words
    test: str
    held: bool | Sequence[bool] | None

    def __post_init__(self) -> None:
        if self.claim not in CLAIMS:
            raise KeyError(f"{self.claim!r} is not in papers.claims")

    @property
    def verdict(self) -> str:
        cases = np.atleast_1d([] if self.held is None else self.held)
        if not len(cases):
            return "cannot tell"
        if cases.all() or not cases.any():
            return "**held**" if cases.all() else "**did not hold**"
        return f"**partly** ({cases.sum()} of {len(cases)})"


@dataclass(frozen=True)
class Picture:
    name: str  # of the file, without its suffix
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Section:
    blocks: Sequence[str | Picture]  # paragraphs, tables and figures, in order
    findings: Sequence[Finding] = field(default_factory=list)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ((str(cell).replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def spread(values: Iterable[float | None], spec: str = ",g") -> str:
    """Format the median and range as `3 (1 to 9)`, and count any None (no freeze) separately."""
    given = list(values)
    known = [value for value in given if value is not None]
    if not known:
        return "none"
    low, middle, high = (format(value, spec) for value in np.quantile(known, [0, 0.5, 1]))
    text = middle if low == high else f"{middle} ({low} to {high})"
    return text if len(known) == len(given) else f"{text}; none in {len(given) - len(known)}"


def panels(columns: int = 1, rows: int = 1, **options: Any) -> tuple[Figure, Any]:
    """A figure, and its axes as a flat array."""
    figure = Figure(figsize=(max(8.4, 4.2 * columns), 3.6 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes
