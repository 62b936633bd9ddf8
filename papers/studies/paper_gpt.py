"""The small GPT at the paper's size."""

from __future__ import annotations

from papers.section import Picture, Section, panels
from papers.stored import Stored
from papers.studies import _crossing, _pairs
from papers.studies.small_gpt import headline_findings

ORDER = 4.5
TITLE = "The small GPT at the paper's size"


def section(stored: Stored) -> Section:
    size, pairs = _pairs.described(stored, "predicted-seed=0"), _pairs.from_training_runs(stored)
    figure, axes = panels(2)
    _pairs.draw_shares(axes[0], pairs)
    _crossing.draw(axes[1], pairs[0])
    groups = {"projected": pairs, "carried": _pairs.from_training_runs(stored, method="carried")}
    findings = headline_findings(pairs, size)
    if native := _pairs.from_training_runs(stored, variant="native"):
        groups["projected, against native bfloat16"] = native
        findings += headline_findings(native, f"native bfloat16; {size}")
    blocks: list[str | Picture] = [
        f"The paper's four layers, parameter count and length **[2nd]**, in bf16: {size}. The "
        "paper's batch size and learning rates are not known, so this uses the small GPT's "
        "learning rates.",
        Picture(
            "paper_gpt", "The first seed's frozen share, and the steps around its freeze", figure
        ),
        _pairs.steps_table(groups, "Replay"),
        "A single dip can decide a seed's error: see "
        "[the smaller model's spread](#where-the-error-comes-from).",
    ]
    return Section(blocks, findings)
