"""The RMSNorm and SwiGLU decoder."""

from __future__ import annotations

from dataclasses import replace

from papers.section import Picture, Section, panels
from papers.stored import Stored
from papers.studies import _pairs

ORDER = 5
TITLE = "An RMSNorm and SwiGLU decoder"


def section(stored: Stored) -> Section:
    size, pairs = _pairs.described(stored, "predicted-seed=0"), _pairs.from_training_runs(stored)
    figure, (axes,) = panels()
    _pairs.draw_shares(axes, pairs)
    groups = _pairs.by_format(pairs)
    carried = _pairs.from_training_runs(stored, method="carried")
    groups["bf16, carried replay"] = _pairs.by_format(carried)["bf16"]
    groups["native bfloat16"] = _pairs.from_training_runs(stored, variant="native")
    fails = replace(
        _pairs.carries_over("decoder-fails", pairs, size),
        test="the claim holds in each run whose error is over 1% of its length",
        held=[not pair.close for pair in pairs],
    )
    blocks: list[str | Picture] = [
        f"Llama's architecture, with the small GPT's data and recipe: {size}. The paper's decoder, "
        "forecast and tests are not known, so this tests the replay of every step on a model of "
        "the same kind.",
        Picture("decoder", "The first seed's frozen shares", figure),
        _pairs.steps_table(groups),
    ]
    return Section(blocks, [fails])
