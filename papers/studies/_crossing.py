"""Why a freeze step is harder to predict than its curve."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from papers.section import Picture, panels, spread, table
from papers.stored import Record
from papers.studies import _pairs
from papers.studies._pairs import WINDOW, Pair
from ulpfreeze.report.words import count
from ulpfreeze.results.freeze import REPLAY_MARGIN, freeze_interval, freeze_step, likely_freeze_step

THRESHOLDS = np.linspace(0.45, 0.65, 21)
SEEDS_PER_GROUP = 5
REPLAY, LIKELY, LATE = "The replay's step", "The likely step", "A real run, in bf16 from half way"
ERRORS = ["Error in steps", "Mean error", "Within 4 steps", "Within 1% of the run"]


def diagnosis(
    bf16: list[Pair], late: list[Pair], unseen: list[Pair], native: list[Pair]
) -> list[str | Picture]:
    """`late`, `unseen` and `native` hold variants of the first few seeds of `bf16`."""

    def against(variants: list[Pair]) -> list[Pair]:
        return [replace(p, predicted=v.measured) for p, v in zip(bf16, variants, strict=False)]

    predictions = {REPLAY: bf16, LIKELY: [p.likely for p in bf16], LATE: against(late)}
    others = {
        "A real run in another data order": against(unseen),
        "A real run in native bfloat16": against(native),
    }
    rows = [
        [name, len(pairs), "" if name == LIKELY else _rmse_near_freeze(pairs), *_errors(pairs)]
        for name, pairs in (predictions | others).items()
        if pairs
    ]
    by_seed = {
        REPLAY: [_swept(p, freeze_step) for p in bf16],
        LIKELY: [_swept(p, _likely_step) for p in bf16],
        LATE: [_swept(p, freeze_step) for p in predictions[LATE]],
    }
    swept = {name: [p for seed in seeds for p in seed] for name, seeds in by_seed.items()}
    closer = sum(
        sum(_pairs.absolute_errors(likely)) < sum(_pairs.absolute_errors(replay))
        for likely, replay in zip(by_seed[LIKELY], by_seed[REPLAY], strict=True)
    )
    slope = [np.diff(_trend(p.measured)[_near(p)]).mean() for p in bf16]
    jitter = [(_share(p.measured) - _trend(p.measured))[_near(p)].std() for p in bf16]
    groups = [
        _pairs.absolute_errors(bf16[i : i + SEEDS_PER_GROUP])
        for i in range(0, len(bf16), SEEDS_PER_GROUP)
    ]
    return [
        "### Where the error comes from",
        "The freeze step is the last time that a noisy curve crosses 0.5. Near that step, the real "
        f"frozen share rises by {spread(slope, '.4f')} per step, and each batch moves it by about "
        f"{spread(jitter, '.3f')}. So it dips below 0.5 many times. The replay follows the dips, "
        "but not exactly, since rounded weights have different gradients. If one dip ends on the "
        "other side of 0.5, the freeze step jumps to another dip. So the error is either close to "
        "zero or the distance between two dips, and a few seeds say little. Taken "
        f"{SEEDS_PER_GROUP} at a time, in order, the seeds have errors of "
        f"{'; '.join(map(spread, groups))}.",
        Picture(
            "small_gpt-crossing", "Each seed's error, and the worst seed", _figure(predictions)
        ),
        table(
            ["Against the real bf16 run", "Runs", "RMSE of the curve near the freeze", *ERRORS],
            rows,
        ),
        "The run that switches to bf16 half way is a point of comparison, not a prediction. It is "
        "the fp32 run until then, and afterwards has the true gradients of rounded weights, which "
        "no replay has. Its remaining error comes only from the drift in the first half.",
        "One crossing per seed is a small sample, so the next table uses "
        f"{count(len(THRESHOLDS), 'threshold')} from {THRESHOLDS[0]} to {THRESHOLDS[-1]}, on the "
        "same stored curves. Neighbouring thresholds often share a dip. Over these thresholds, the "
        "likely freeze step is closer than the replay's in "
        f"{closer} of {count(len(bf16), 'seed')}. Its constants were tuned on other seeds.",
        table(
            ["Against the real bf16 run", "Crossings", *ERRORS],
            ([name, len(pairs), *_errors(pairs)] for name, pairs in swept.items() if pairs),
        ),
    ]


def draw(axes: Axes, pair: Pair) -> None:
    """Plot both curves over the steps around the freeze."""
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


def _errors(pairs: list[Pair]) -> list[str]:
    sizes = _pairs.absolute_errors(pairs)
    return [
        spread(sizes),
        f"{np.mean(sizes):.1f}" if sizes else "none",
        f"{sum(size <= 4 for size in sizes) / len(pairs):.0%}",
        f"{np.mean([pair.close for pair in pairs]):.0%}",
    ]


def _swept(
    pair: Pair, find_step: Callable[[np.ndarray, np.ndarray, float], int | None]
) -> list[Pair]:
    """Return the pair's freeze steps at each of `THRESHOLDS`."""
    predicted, real = (_pairs.curve(run["frozen_share"]) for run in (pair.predicted, pair.measured))
    return [
        replace(
            pair,
            predicted={"freeze_step": find_step(*predicted, threshold)},
            measured={"freeze_step": freeze_step(*real, threshold)},
        )
        for threshold in THRESHOLDS
    ]


def _likely_step(steps: np.ndarray, share: np.ndarray, threshold: float) -> int | None:
    interval = freeze_interval(steps, share - REPLAY_MARGIN, share + REPLAY_MARGIN, threshold)
    return likely_freeze_step(steps, share, threshold, interval)


def _near(pair: Pair) -> np.ndarray:
    steps, _ = _pairs.curve(pair.measured["frozen_share"])
    return np.abs(steps - (pair.measured["freeze_step"] or pair.steps)) <= WINDOW


def _share(run: Record) -> np.ndarray:
    return _pairs.curve(run["frozen_share"])[1]


def _trend(run: Record) -> np.ndarray:
    return _pairs.moving_mean(_share(run))


def _rmse_near_freeze(pairs: list[Pair]) -> str:
    gaps = ((_share(p.predicted) - _share(p.measured))[_near(p)] for p in pairs)
    return spread((np.sqrt(np.nanmean(gap**2)) for gap in gaps), ".4f")


def _figure(predictions: dict[str, list[Pair]]) -> Figure:
    figure, (seeds, worst) = panels(2)
    bf16 = predictions[REPLAY]
    seeds.axhspan(-bf16[0].steps / 100, bf16[0].steps / 100, color="0.93", label="1% of the run")
    for (name, pairs), style in zip(predictions.items(), ("ko", "C0x", "C1_"), strict=True):
        errors = np.array([pair.error for pair in pairs], float)
        seeds.plot(errors, style, mfc="none", ms=7, label=name)
    seeds.set(xlabel="seed", ylabel="steps after the real freeze")
    seeds.locator_params(axis="x", integer=True)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    draw(worst, max(bf16, key=lambda pair: np.inf if pair.error is None else abs(pair.error)))
    worst.set_title("the replay's worst seed")
    return figure
