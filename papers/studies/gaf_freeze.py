"""Whether filtering moves the freeze, and whether the fp32 twin predicts that."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from matplotlib.figure import Figure

from papers.section import Picture, Section, count, panels, spread, table
from papers.stored import Record, Stored
from papers.studies._pairs import WINDOW, moving_mean, rms
from ulpfreeze.results.freeze import freeze_step

ORDER = 9
TITLE = "GAF in low precision"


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
        return moving_mean(self.filled)

    @property
    def crossing(self) -> int | None:
        return freeze_step(np.arange(len(self.took)) + 1, self.trend, 0.5)


Twins = tuple[Shares, Shares]  # the fp32 run's prediction, and the bf16 run


def section(stored: Stored) -> Section:
    runs: dict[str, list[Twins]] = {}  # by filter, in order of seed
    for name in sorted(stored.names("*-bf16"), key=lambda n: stored.record(n)["config"]["seed"]):
        twins = Shares.of(stored[name.replace("bf16", "fp32")]), Shares.of(stored[name])
        runs.setdefault(f"tau {stored.record(name)['config']['gaf']['threshold']}", []).append(
            twins
        )
    first, seeds = stored.record("tau=0.97-seed=0-bf16"), max(map(len, runs.values()))
    config, native = first["config"], first["config"]["dtype"] == "bfloat16"
    gpt, real = stored.beside("paper_gpt" if native else "small_gpt"), "bf16" + "-native" * native
    ran = takewhile(lambda seed: gpt.names(f"measured-seed={seed}-{real}"), range(seeds))
    plain = [_averaging(gpt, seed, real) for seed in ran]
    shown = {"averaging": plain} | runs if plain else runs
    blocks: list[str | Picture] = [
        f"The character GPT with its matrices in {'native ' * native}bf16: "
        f"{first['result']['parameters']:,} weights, "
        f"{config['steps']:,} steps of two micro-batches of {config['batch']}, "
        f"{count(seeds, 'seed')}. Shares and freeze steps pass over skipped steps, through which "
        "the schedule runs on.",
        Picture("gaf_freeze", "Frozen shares under GAF and averaging", _figure(shown)),
        table(
            [
                *("Filter", "Real freeze step", "The twin's error", "RMSE on steps taken"),
                *("RMSE on all steps", "Steps skipped", "Decisions that differ", "Validation loss"),
            ],
            ([kind, *_errors(twins)] for kind, twins in shown.items()),
        ),
        "The twin does not predict which steps are taken: the two runs drift apart, and a distance "
        "near tau falls on either side. The RMSE on steps taken draws the twin's curve through its "
        "own skips. The RMSE on all steps counts a skipped step as a share of 1.",
    ]
    if plain:
        blocks += [
            "Each GAF run less plain averaging, which is the same GPT above on the "
            "same seed and batches. A freeze step can jump by "
            "[one dip of the curve](#where-the-error-comes-from), so the crossing of the moving "
            "mean is the steadier measure of a shift.",
            table(
                [
                    "Filter",
                    "Run",
                    "Freeze step",
                    f"Crossing of the {WINDOW}-step mean",
                    "Mean share",
                ],
                (
                    [
                        kind,
                        name,
                        *_shifts([(a[i], b[i]) for a, b in zip(twins, plain, strict=False)]),
                    ]
                    for kind, twins in runs.items()
                    for i, name in enumerate(("the fp32 twin's prediction", "bf16"))
                ),
            ),
        ]
    return Section(blocks)


def _averaging(stored: Stored, seed: int, variant: str) -> Twins:
    twin, real = stored[f"predicted-seed={seed}"], stored[f"measured-seed={seed}-{variant}"]

    def shares(run: Record, curve: Record) -> Shares:
        values = np.repeat(curve["frozen_share"]["values"], curve["frozen_share"]["every"])
        return Shares(np.ones(len(values), bool), values, run["final"]["val_loss"])

    return shares(twin, twin["predicted"]["projected"]["bf16"]), shares(real, real["measured"])


def _errors(seeds: list[Twins]) -> list[str]:
    def rmse_on_all(twin: Shares, real: Shares) -> float:
        shares = np.ones((2, len(real.took)))
        shares[0, twin.took], shares[1, real.took] = twin.share, real.share
        return rms(shares[0] - shares[1])

    errors = (_gap(twin.freeze, real.freeze) for twin, real in seeds)
    return [
        spread(real.freeze for _, real in seeds),
        spread(error and abs(error) for error in errors),
        spread((rms(twin.filled[real.took] - real.share) for twin, real in seeds), ".3f"),
        spread((rmse_on_all(*twins) for twins in seeds), ".3f"),
        spread((1 - real.took.mean() for _, real in seeds), ".0%"),
        spread((np.mean(twin.took != real.took) for twin, real in seeds), ".0%"),
        spread((real.loss for _, real in seeds), ".3f"),
    ]


def _shifts(pairs: list[tuple[Shares, Shares]]) -> list[str]:
    return [
        spread((_gap(ours.freeze, plain.freeze) for ours, plain in pairs), "+g"),
        spread((_gap(ours.crossing, plain.crossing) for ours, plain in pairs), "+g"),
        spread((np.mean(ours.filled - plain.filled) for ours, plain in pairs), "+.3f"),
    ]


def _gap(step: int | None, other: int | None) -> int | None:
    return step - other if step and other else None


def _figure(runs: dict[str, list[Twins]]) -> Figure:
    figure, (whole, shift) = panels(2)
    first = {kind: seeds[0] for kind, seeds in runs.items()}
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
