"""The RMSNorm and SwiGLU decoder."""

from __future__ import annotations

from dataclasses import replace

from papers.section import Picture, Section, panels
from papers.stored import Stored
from papers.studies import _pairs

ORDER = 5
TITLE = "An RMSNorm and SwiGLU decoder"


def section(stored: Stored) -> Section:
    size, pairs = _pairs.described(stored, "predicted-seed=0"), _pairs.trained(stored)
    figure, (axes,) = panels()
    _pairs.draw_shares(axes, pairs)
    groups = _pairs.by_format(pairs)
    groups["bf16, carried replay"] = _pairs.by_format(_pairs.trained(stored, method="carried"))[
        "bf16"
    ]
    groups["native bfloat16"] = _pairs.trained(stored, variant="native")
    fails = replace(
        _pairs.carries_over("decoder-fails", pairs, size),
        test="the claim holds in each run whose error is over 1% of its length",
        held=[not pair.close for pair in pairs],
    )
    blocks: list[str | Picture] = [
        f"Llama's layout, on the small GPT's data and recipe: {size}. The paper's own decoder, "
        "forecast and tests are not known, so this tests the replay of every step on a model of "
        "the same kind.",
        Picture("decoder", "The first seed's frozen shares", figure),
        _pairs.steps_table(groups),
    ]
    return Section(blocks, [fails])
