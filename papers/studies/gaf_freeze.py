"""Whether filtering moves the freeze, and whether the fp32 twin predicts that."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from papers.section import Picture, Section, count, panels, spread, table
from papers.stored import Record, Stored
from ulpfreeze.prediction.freeze import freeze_step

ORDER = 9
TITLE = "GAF in low precision"
WINDOW = 51  # steps, of the moving mean


@dataclass(frozen=True)
class Shares:
    """One run's frozen share, on the steps that it took."""

    took: np.ndarray
    share: np.ndarray
    loss: float

    @classmethod
    def of(cls, run: Record) -> Shares:
        took = np.array(run["took"], bool)
        if "predicted" in run:
            curve = run["predicted"]["bf16"]
            share = np.array(curve["frozen_share"])[np.array(curve["idle_share"]) < 1]
        else:
            share = np.array(run["measured"]["frozen_share"])
        return cls(took, share, run["final"]["val_loss"])

    @property
    def steps(self) -> np.ndarray:
        return np.flatnonzero(self.took) + 1

    @property
    def freeze(self) -> int | None:
        return freeze_step(self.steps, self.share, 0.5)

    @property
    def filled(self) -> np.ndarray:
        """At every step, drawn through the skips."""
        return np.interp(np.arange(len(self.took)) + 1, self.steps, self.share)

    @property
    def trend(self) -> np.ndarray:
        padded = np.pad(self.filled, WINDOW // 2, "edge")
        return np.convolve(padded, np.ones(WINDOW) / WINDOW, "valid")

    @property
    def crossing(self) -> int | None:
        return freeze_step(np.arange(len(self.took)) + 1, self.trend, 0.5)


Twins = tuple[Shares, Shares]  # the fp32 run's prediction, and the bf16 run


def section(stored: Stored) -> Section:
    runs: dict[tuple[str, str], Twins] = {}
    for name in stored.names("*-bf16"):
        stem = name.removesuffix("-bf16")
        kind, _, seed = stem.replace("tau=", "tau ").partition("-seed=")
        runs[kind, seed] = Shares.of(stored[f"{stem}-fp32"]), Shares.of(stored[name])
    first = stored.record("tau=0.97-seed=0-bf16")
    config, seeds = first["config"], {seed for _, seed in runs}
    gpt = stored.beside("small_gpt")
    plain = {s: _averaging(gpt, s) for s in sorted(seeds) if gpt.names(f"measured-seed={s}-bf16")}
    shown = {("averaging", seed): twins for seed, twins in plain.items()} | runs
    blocks: list[str | Picture] = [
        f"The character GPT with its matrices in bf16: {first['result']['parameters']:,} weights, "
        f"{config['steps']:,} steps of two micro-batches of {config['batch']}, "
        f"{count(len(seeds), 'seed')}. Shares and freeze steps pass over skipped steps, through "
        "which the schedule runs on. Each pair of figures is the fp32 twin's, then the bf16 run's.",
        Picture("gaf_freeze", "Frozen shares under GAF and averaging", _figure(shown)),
        table(
            [
                *("Filter", "Seed", "Freeze step", "RMSE on steps taken", "RMSE on all steps"),
                *("Steps skipped", "Decisions that differ", "Validation loss"),
            ],
            ([*key, *_errors(*twins)] for key, twins in shown.items()),
        ),
        "The twin does not predict which steps are taken: the two runs drift apart, and a distance "
        "near tau falls on either side. The RMSE on steps taken draws the twin's curve through its "
        "own skips. The RMSE on all steps counts a skipped step as a share of 1.",
    ]
    if plain:
        moved = [
            [
                _gap(ours.crossing, theirs.crossing)
                for ours, theirs in zip(twins, plain[seed], strict=True)
            ]
            for (_, seed), twins in runs.items()
            if seed in plain
        ]
        blocks += [
            "Each GAF run less plain averaging, which is [the small GPT](#the-small-gpt) on the "
            "same seed and batches:",
            table(
                [
                    "Filter",
                    "Seed",
                    "Freeze step",
                    f"Crossing of the {WINDOW}-step mean",
                    "Mean share",
                ],
                ([*key, *_shifts(runs[key], plain[key[1]])] for key in runs if key[1] in plain),
            ),
            "A freeze step can jump by [one dip of the curve](#where-the-error-comes-from). The "
            "crossing of the moving mean is the steadier measure of a shift. Filtering moves it by "
            f"{spread((real for _, real in moved), '+g')} steps, and the twins say "
            f"{spread((twin for twin, _ in moved), '+g')}.",
        ]
    return Section(blocks)


def _averaging(stored: Stored, seed: str) -> Twins:
    twin, real = stored[f"predicted-seed={seed}"], stored[f"measured-seed={seed}-bf16"]

    def shares(run: Record, curve: Record) -> Shares:
        values = np.repeat(curve["frozen_share"]["values"], curve["frozen_share"]["every"])
        return Shares(np.ones(len(values), bool), values, run["final"]["val_loss"])

    return shares(twin, twin["predicted"]["projected"]["bf16"]), shares(real, real["measured"])


def _errors(twin: Shares, real: Shares) -> list[str]:
    every_step = np.ones((2, len(real.took)))
    every_step[0, twin.took], every_step[1, real.took] = twin.share, real.share
    return [
        f"{twin.freeze or 'none'}, {real.freeze or 'none'}",
        f"{np.sqrt(np.mean((twin.filled[real.took] - real.share) ** 2)):.3f}",
        f"{np.sqrt(np.mean(np.subtract(*every_step) ** 2)):.3f}",
        f"{1 - twin.took.mean():.0%}, {1 - real.took.mean():.0%}",
        f"{np.mean(twin.took != real.took):.0%}",
        f"{twin.loss:.3f}, {real.loss:.3f}",
    ]


def _shifts(twins: Twins, plain: Twins) -> list[str]:
    pairs = list(zip(twins, plain, strict=True))
    return [
        ", ".join(_less(ours.freeze, theirs.freeze) for ours, theirs in pairs),
        ", ".join(_less(ours.crossing, theirs.crossing) for ours, theirs in pairs),
        ", ".join(f"{np.mean(ours.filled - theirs.filled):+.3f}" for ours, theirs in pairs),
    ]


def _less(step: int | None, other: int | None) -> str:
    return "no freeze" if (gap := _gap(step, other)) is None else f"{gap:+}"


def _gap(step: int | None, other: int | None) -> int | None:
    return step - other if step and other else None


def _figure(runs: dict[tuple[str, str], Twins]) -> Figure:
    figure, (whole, shift) = panels(2)
    first = {kind: twins for (kind, seed), twins in runs.items() if seed == "0"}
    base = next(iter(first))
    for index, (kind, twins) in enumerate(first.items()):
        for run, plain, style in zip(twins, first[base], ("--", "-"), strict=True):
            steps, look = (
                np.arange(len(run.took)) + 1,
                {"color": f"C{index}", "ls": style, "lw": 1.2},
            )
            whole.plot(steps, run.trend, label=kind if style == "-" else None, **look)
            shift.plot(steps, run.trend - plain.trend, **look)
    whole.axhline(0.5, color="0.5", lw=0.8, ls=":")
    whole.set(title="first seed: real, and predicted (dashed)", xlabel="step")
    whole.set_ylabel(f"frozen share, {WINDOW}-step mean")
    whole.legend(fontsize=8, frameon=False)
    shift.set(title=f"less that of {base}", xlabel="step", ylabel="difference in share")
    return figure
