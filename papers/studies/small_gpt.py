"""The small GPT, and why its freeze step is harder to predict than its curve."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from papers.section import Finding, Picture, Section, count, panels, spread, table
from papers.stored import Record, Stored
from papers.studies import _pairs
from papers.studies._pairs import Pair
from ulpfreeze.prediction.freeze import freeze_step

ORDER = 4
TITLE = "The small GPT"
WINDOW = 51  # steps, of the moving mean and on each side of a crossing
REMEDIES = {"stochastic": "stochastic rounding", "kahan": "Kahan summation"}


def section(stored: Stored) -> Section:
    size, pairs = _pairs.described(stored, "predicted-seed=0"), _pairs.trained(stored)
    groups = _pairs.by_format(pairs)
    bf16, others = groups.pop("bf16"), [pair for pair in pairs if pair.format != "bf16"]
    unseen, native = (_pairs.trained(stored, variant=name) for name in ("unseen", "native"))
    rows = {
        "bf16": bf16,
        "bf16, carried replay": _pairs.by_format(_pairs.trained(stored, method="carried"))["bf16"],
        "bf16, unseen data order": unseen,
        "native bfloat16": native,
    }
    figure, (axes,) = panels()
    _pairs.draw_shares(axes, pairs)
    _mark_bf16(axes, bf16[0])
    blocks: list[str | Picture] = [
        f"A character GPT on Shakespeare, under AdamW and cosine decay: {size}. Its matrices are "
        "on the grid, and the replay follows every one of their weights. The replay is projected "
        "unless a row says otherwise.",
        Picture("small_gpt", "Real frozen shares, and their prediction from one fp32 run", figure),
        _pairs.steps_table(rows | groups, "Run"),
        *(f"Not run: {name}." for name, runs in rows.items() if not runs),
        *_diagnosis(bf16, unseen, native),
    ]
    findings = [
        _pairs.carries_over("mantissa-alone", others, f"{', '.join(groups)}; {size}"),
        *headline_findings(bf16, size),
        *_remedies(stored, bf16, size),
    ]
    return Section(blocks, findings)


def headline_findings(pairs: list[Pair], size: str) -> list[Finding]:
    when = [(step := p.measured["freeze_step"]) and step / p.steps for p in pairs]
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
            _pairs.errors_in_words(pairs),
            size,
            "the median error is at most 4 steps",
            bool(np.median([np.inf if p.error is None else abs(p.error) for p in pairs]) <= 4),
        ),
    ]


def draw_crossing(axes: Axes, pair: Pair) -> None:
    near = _near(pair)
    for name, run, color, width in (
        ("real", pair.measured, "C2", 2.5),
        ("predicted", pair.predicted, "k", 0.8),
    ):
        steps, share = _pairs.curve(run["frozen_share"])
        label = f"{name}: {run['freeze_step'] or 'no freeze'}"
        axes.plot(steps[near], share[near], color, lw=width, alpha=0.7, label=label)
        if run["freeze_step"]:
            axes.axvline(run["freeze_step"], color=color, lw=width, alpha=0.7, ls="--")
    axes.axhline(0.5, color="0.5", lw=0.8, ls=":")
    axes.set(xlabel="step", ylabel="frozen share")
    axes.legend(fontsize=8, frameon=False, loc="lower right")


def _mark_bf16(axes: Axes, pair: Pair) -> None:
    real, predicted = pair.measured["freeze_step"], pair.predicted["freeze_step"]
    if real and predicted:
        text = f"bf16, first seed: predicted to freeze at step {predicted:,}, froze at {real:,}"
        axes.set_title(text, fontsize=10)
        axes.plot(real, 0.5, "ko", mfc="none", ms=10)


def _near(pair: Pair) -> np.ndarray:
    steps, _ = _pairs.curve(pair.measured["frozen_share"])
    return np.abs(steps - (pair.measured["freeze_step"] or pair.steps)) <= WINDOW


def _share(run: Record) -> np.ndarray:
    return _pairs.curve(run["frozen_share"])[1]


def _trend(run: Record) -> np.ndarray:
    padded = np.pad(_share(run), WINDOW // 2, "edge")
    return np.convolve(padded, np.ones(WINDOW) / WINDOW, "valid")


def _smoothed(run: Record) -> Record:
    steps, _ = _pairs.curve(run["frozen_share"])
    return {"freeze_step": freeze_step(steps, _trend(run), 0.5)}


def _diagnosis(bf16: list[Pair], unseen: list[Pair], native: list[Pair]) -> list[str | Picture]:
    slope = [np.diff(_trend(p.measured)[_near(p)]).mean() for p in bf16]
    jitter = [(_share(p.measured) - _trend(p.measured))[_near(p)].std() for p in bf16]
    # The seeds are in the same order, so each variant meets the plain run of its own seed.
    comparisons = {
        "The prediction": bf16,
        "A real run in another data order": [
            replace(p, predicted=other.measured) for p, other in zip(bf16, unseen, strict=False)
        ],
        "A real run in native bfloat16": [
            replace(p, predicted=other.measured) for p, other in zip(bf16, native, strict=False)
        ],
    }
    rows = [
        [
            name,
            len(pairs),
            spread(map(_gap, pairs), ".4f"),
            spread(_pairs.misses(pairs)),
            spread(
                _pairs.misses(
                    replace(p, predicted=_smoothed(p.predicted), measured=_smoothed(p.measured))
                    for p in pairs
                )
            ),
        ]
        for name, pairs in comparisons.items()
        if pairs
    ]
    header = ["Against the real bf16 run", "Runs", "RMS gap in share near the freeze"]
    return [
        "### Where the error comes from",
        "The freeze step is the last time that a noisy curve crosses 0.5. Near it the real share "
        f"climbs by {spread(slope, '.4f')} a step, and each batch moves it by about "
        f"{spread(jitter, '.3f')}. So the share dips below 0.5 many times. The replay follows the "
        "dips, but not exactly, since rounded weights have other gradients. If one dip ends on the "
        "other side of 0.5, the freeze step jumps to another dip. The error is within 1% of the "
        f"run in {sum(p.close for p in bf16)} of {count(len(bf16), 'seed')}.",
        Picture("small_gpt-crossing", "The steps around the freeze", _crossings(bf16)),
        table([*header, "Steps apart", f"Steps apart, of the {WINDOW}-step means"], rows),
        "The last column is the crossing of each curve's moving mean, which no single dip decides. "
        "It is not the freeze step, and it was chosen after the first four seeds had been seen.",
    ]


def _gap(pair: Pair) -> float:
    return np.sqrt(np.mean((_share(pair.predicted) - _share(pair.measured))[_near(pair)] ** 2))


def _crossings(pairs: list[Pair]) -> Figure:
    ranked = sorted(pairs, key=lambda pair: np.inf if pair.error is None else abs(pair.error))
    figure, axes = panels(2, sharey=True)
    for panel, pair, title in zip(axes, (ranked[0], ranked[-1]), ("best", "worst"), strict=True):
        draw_crossing(panel, pair)
        panel.set_title(f"the {title} seed")
    return figure


def _remedies(stored: Stored, bf16: list[Pair], size: str) -> list[Finding]:
    findings = []
    for variant, name in REMEDIES.items():
        costs = np.array(
            list(map(_pairs.loss_cost, _pairs.trained(stored, variant=variant))), float
        )
        nearest = np.array(list(map(_pairs.loss_cost, bf16[: len(costs)])), float)
        if len(costs):
            measured = (
                f"validation loss above fp32's: {name} {spread(costs, '+.4f')}, "
                f"nearest {spread(nearest, '+.4f')}, in {count(len(costs), 'seed')}"
            )
            test = "under a tenth of nearest's cost is left"
            findings.append(Finding("remedies", measured, size, test, list(costs < nearest / 10)))
    return findings
