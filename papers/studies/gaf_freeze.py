"""Whether filtering moves the freeze, and whether the fp32 reference run predicts that."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from matplotlib.figure import Figure

from papers.section import Picture, Section, panels, spread, table
from papers.stored import Record, Stored
from papers.studies._pairs import WINDOW, moving_mean, rms
from ulpfreeze.report.words import count
from ulpfreeze.results.freeze import freeze_step

ORDER = 9
TITLE = "GAF in low precision"


@dataclass(frozen=True)
class Shares:
    """One run's frozen share, on the steps that GAF did not skip."""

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
        """The frozen share at every step, interpolated over the skipped ones."""
        return np.interp(np.arange(len(self.took)) + 1, self.steps, self.share)

    @property
    def trend(self) -> np.ndarray:
        return moving_mean(self.filled)

    @property
    def crossing(self) -> int | None:
        return freeze_step(np.arange(len(self.took)) + 1, self.trend, 0.5)


RunPair = tuple[Shares, Shares]  # the fp32 run's prediction, and the bf16 run


def section(stored: Stored) -> Section:
    runs: dict[str, list[RunPair]] = {}  # by filter, in order of seed
    prefix = "" if stored.names("tau=*-bf16") else "short-"  # a first result, on a GPU
    names = stored.names(f"{prefix}tau=*-bf16")
    for name in sorted(names, key=lambda n: stored.record(n)["config"]["seed"]):
        tau = stored.record(name)["config"]["gaf"]["threshold"]
        pair = Shares.of(stored[name.replace("bf16", "fp32")]), Shares.of(stored[name])
        runs.setdefault(f"tau {tau}", []).append(pair)
    first, seeds = stored.record(f"{prefix}tau=0.97-seed=0-bf16"), max(map(len, runs.values()))
    config = first["config"]
    if config["dtype"] == "bfloat16":
        gpt, variant, storage = stored.other_study("paper_gpt"), "bf16-native", "native bf16"
    else:
        gpt, variant, storage = stored.other_study("small_gpt"), "bf16", "bf16"
    ran = takewhile(lambda seed: gpt.names(f"measured-seed={seed}-{variant}"), range(seeds))
    plain = [_averaging(gpt, seed, variant) for seed in ran if not prefix]
    shown = {"averaging": plain} | runs if plain else runs
    blocks: list[str | Picture] = [
        f"The character-level GPT with its matrices in {storage}: "
        f"{first['result']['parameters']:,} weights, "
        f"{config['steps']:,} steps of two micro-batches of {config['batch']}, "
        f"{count(seeds, 'seed')}. Frozen shares and freeze steps leave out the steps that GAF "
        "skips. The learning rate schedule still advances on those steps.",
        Picture("gaf_freeze", "Frozen shares under GAF and averaging", _figure(shown)),
        table(
            [
                *("Filter", "Real freeze step", "Error of the prediction", "RMSE on steps taken"),
                *("RMSE on all steps", "Steps skipped", "Decisions that differ", "Validation loss"),
            ],
            ([kind, *_errors(pairs)] for kind, pairs in shown.items()),
        ),
        "The fp32 reference run does not predict which steps are taken: the two runs drift apart, "
        "and a distance near tau can fall on either side of it. The RMSE on steps taken "
        "interpolates the reference run's curve over the steps that it skipped. The RMSE on all "
        "steps counts a skipped step as a frozen share of 1.",
    ]
    if plain:
        blocks += [
            "The next table gives each GAF run minus plain averaging, which is the same GPT as "
            "above on the same seed and batches. A freeze step can jump by "
            "[one dip of the curve](#where-the-error-comes-from), so the step at which the moving "
            "mean crosses the threshold is a steadier measure of a shift.",
            table(
                [
                    "Filter",
                    "Run",
                    "Freeze step",
                    f"Crossing of the {WINDOW}-step mean",
                    "Mean frozen share",
                ],
                (
                    [
                        kind,
                        name,
                        *_shifts([(a[i], b[i]) for a, b in zip(pairs, plain, strict=False)]),
                    ]
                    for kind, pairs in runs.items()
                    for i, name in enumerate(("predicted from fp32", "bf16"))
                ),
            ),
        ]
    return Section(blocks)


def _averaging(stored: Stored, seed: int, variant: str) -> RunPair:
    reference, real = stored[f"predicted-seed={seed}"], stored[f"measured-seed={seed}-{variant}"]

    def shares(run: Record, curve: Record) -> Shares:
        values = np.repeat(curve["frozen_share"]["values"], curve["frozen_share"]["every"])
        return Shares(np.ones(len(values), bool), values, run["final"]["val_loss"])

    predicted = reference["predicted"]["projected"]["bf16"]
    return shares(reference, predicted), shares(real, real["measured"])


def _errors(seeds: list[RunPair]) -> list[str]:
    def rmse_on_all(reference: Shares, real: Shares) -> float:
        shares = np.ones((2, len(real.took)))
        shares[0, reference.took], shares[1, real.took] = reference.share, real.share
        return rms(shares[0] - shares[1])

    errors = (_gap(reference.freeze, real.freeze) for reference, real in seeds)
    return [
        spread(real.freeze for _, real in seeds),
        spread(error and abs(error) for error in errors),
        spread((rms(reference.filled[real.took] - real.share) for reference, real in seeds), ".3f"),
        spread((rmse_on_all(*pair) for pair in seeds), ".3f"),
        spread((1 - real.took.mean() for _, real in seeds), ".0%"),
        spread((np.mean(reference.took != real.took) for reference, real in seeds), ".0%"),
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


def _figure(runs: dict[str, list[RunPair]]) -> Figure:
    figure, (whole, shift) = panels(2)
    first = {kind: seeds[0] for kind, seeds in runs.items()}
    base = next(iter(first))
    for index, (kind, pair) in enumerate(first.items()):
        for run, plain, style in zip(pair, first[base], ("--", "-"), strict=True):
            steps = np.arange(len(run.took)) + 1
            look = {"color": f"C{index}", "ls": style, "lw": 1.2}
            whole.plot(steps, run.trend, label=kind if style == "-" else None, **look)
            shift.plot(steps, run.trend - plain.trend, **look)
    whole.axhline(0.5, color="0.5", lw=0.8, ls=":")
    whole.set(title="first seed: real, and predicted (dashed)", xlabel="step")
    whole.set_ylabel(f"frozen share, {WINDOW}-step mean")
    whole.legend(fontsize=8, frameon=False)
    shift.set(title=f"less that of {base}", xlabel="step", ylabel="difference in share")
    return figure
