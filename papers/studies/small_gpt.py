"""The small GPT."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from papers.section import Finding, Picture, Section, panels, spread
from papers.stored import Stored
from papers.studies import _crossing, _pairs
from papers.studies._pairs import Pair
from ulpfreeze.report.words import count

ORDER = 4
TITLE = "The small GPT"
MORE_SEEDS = (
    "The seeds count up from 0, and none is left out. Their number was raised from 5 to 20, once, "
    "after the first five had missed the published figure."
)
FIXES = {"stochastic": "stochastic rounding", "kahan": "Kahan summation"}


def section(stored: Stored) -> Section:
    size, pairs = _pairs.described(stored, "predicted-seed=0"), _pairs.from_training_runs(stored)
    groups = _pairs.by_format(pairs)
    bf16, others = groups.pop("bf16"), [pair for pair in pairs if pair.format != "bf16"]
    late, unseen, native = (
        _pairs.from_training_runs(stored, variant=v) for v in ("late", "unseen", "native")
    )
    carried = _pairs.from_training_runs(stored, method="carried")
    rows = {
        "bf16": bf16,
        "bf16, carried replay": _pairs.by_format(carried)["bf16"],
        "bf16, unseen data order": unseen,
        "native bfloat16": native,
    }
    figure, (axes,) = panels()
    _pairs.draw_shares(axes, pairs)
    _mark_bf16(axes, bf16[0])
    blocks: list[str | Picture] = [
        f"A character-level GPT on Shakespeare, under AdamW and cosine decay: {size}. Its matrices "
        "are stored in low precision, and the replay follows every one of their weights. The "
        "replay is projected unless a row says otherwise. The predicted step is the freeze step of "
        "the replay. The [likely step](../docs/methods.md#the-likely-freeze-step) also allows for "
        "how far a real run differs from the replay.",
        Picture("small_gpt", "Real frozen shares, and their prediction from one fp32 run", figure),
        _pairs.steps_table(rows | groups, "Run"),
    ]
    if stored.scale == "cpu":
        blocks.append(MORE_SEEDS)
    blocks += [f"Not run: {name}." for name, runs in rows.items() if not runs]
    blocks += _crossing.diagnosis(bf16, late, unseen, native)
    findings = [
        _pairs.carries_over("mantissa-alone", others, f"{', '.join(groups)}; {size}"),
        *headline_findings(bf16, size),
        *_fix_findings(stored, bf16, size),
    ]
    return Section(blocks, findings)


def headline_findings(pairs: list[Pair], size: str) -> list[Finding]:
    when = [(step := p.measured["freeze_step"]) and step / p.steps for p in pairs]
    within_four = sum(error <= 4 for error in _pairs.absolute_errors(pairs))
    return [
        Finding(
            "gpt-mid-run",
            f"at {spread(when, '.0%')} of the run, in {count(len(pairs), 'seed')}",
            size,
            "each seed freezes in the third quarter",
            [share is not None and 0.5 < share <= 0.75 for share in when],
        ),
        Finding(
            "gpt-four-steps",
            f"{_pairs.errors_in_words(pairs)}, {within_four} of them within 4",
            size,
            "the median error is at most 4 steps",
            bool(np.median([np.inf if p.error is None else abs(p.error) for p in pairs]) <= 4),
        ),
    ]


def _mark_bf16(axes: Axes, pair: Pair) -> None:
    real, predicted = pair.measured["freeze_step"], pair.predicted["freeze_step"]
    if real and predicted:
        text = f"bf16, first seed: predicted to freeze at step {predicted:,}, froze at {real:,}"
        axes.set_title(text, fontsize=10)
        axes.plot(real, 0.5, "ko", mfc="none", ms=10)


def _fix_findings(stored: Stored, bf16: list[Pair], size: str) -> list[Finding]:
    findings = []
    for variant, name in FIXES.items():
        costs = np.array(
            list(map(_pairs.loss_gap, _pairs.from_training_runs(stored, variant=variant))), float
        )
        nearest = np.array(list(map(_pairs.loss_gap, bf16[: len(costs)])), float)
        if len(costs):
            measured = (
                f"validation loss above fp32's: {name} {spread(costs, '+.4f')}, "
                f"nearest {spread(nearest, '+.4f')}, in {count(len(costs), 'seed')}"
            )
            test = "under a tenth of nearest rounding's loss gap is left"
            findings.append(Finding("remedies", measured, size, test, list(costs < nearest / 10)))
    return findings
