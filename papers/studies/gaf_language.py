"""The distances between a language model's micro-gradients."""

from __future__ import annotations

import numpy as np

from papers.section import Finding, Picture, Section, panels, spread, table
from papers.stored import Stored
from ulpfreeze.report.words import count

ORDER = 8.2
TITLE = "GAF in a language model"
PAIRINGS = {"same": "the same task", "mixed": "different tasks"}
NEAR_TWO = 1.9


def section(stored: Stored) -> Section:
    seeds = range(max(1, len(stored.names("mixed-tau=0.97-*"))))  # each seed's last run
    runs = {
        (pairing, tau): [stored[f"{pairing}-tau={tau}-seed={seed}"] for seed in seeds]
        for pairing in PAIRINGS
        for tau in (2, 0.97)
    }
    first = stored.record("same-tau=2-seed=0")
    config = first["config"]
    size = (
        f"a character-level GPT of {first['result']['parameters']:,} weights, "
        f"{config['steps']:,} steps, {count(len(runs['same', 2]), 'seed')}"
    )
    kinds = {
        "distances": f"{config['batch']} windows of {config['context']}, in training",
        "one_window": "one window, last weights",
        "one_token": "one token, last weights",
    }
    distances = {
        (kind, pairing): np.concatenate([run[kind] for run in runs[pairing, 2]])
        for kind in kinds
        for pairing in PAIRINGS
    }
    loss = {key: np.array([r["final"]["val_loss"] for r in found]) for key, found in runs.items()}
    cost = {pairing: loss[pairing, 0.97] - loss[pairing, 2] for pairing in PAIRINGS}

    figure, axes = panels(len(kinds), sharex=True)
    for panel, (kind, title) in zip(axes, kinds.items(), strict=True):
        for pairing, label in PAIRINGS.items():
            bins = np.linspace(0, 2, 41)
            panel.hist(distances[kind, pairing], bins, histtype="step", lw=1.5, label=label)
        panel.axvline(0.97, color="0.5", lw=0.8, ls=":", label="tau 0.97")
        panel.set(title=title, xlabel="cosine distance")
    axes[0].set_ylabel("pairs")
    axes[0].legend(fontsize=8, frameon=False)
    blocks: list[str | Picture] = [
        f"One model learns two tasks, Shakespeare forwards and backwards: {size}. A step's two "
        "micro-batches have the same task, or one each. The distances are from runs of plain "
        "averaging, with the seeds pooled.",
        Picture("gaf_language", "Distances between two micro-gradients", figure),
        table(
            ["Micro-batch", "Pair", "Pairs", "Median distance", "Largest"],
            (
                [
                    kinds[kind],
                    PAIRINGS[pairing],
                    f"{len(d):,}",
                    f"{np.median(d):.2f}",
                    f"{d.max():.2f}",
                ]
                for (kind, pairing), d in distances.items()
            ),
        ),
        table(
            ["Pair", "Validation loss, averaging", "At tau 0.97", "Steps skipped"],
            (
                [
                    label,
                    *(spread(loss[pairing, tau], ".3f") for tau in (2, 0.97)),
                    spread((run["skip_rate"] for run in runs[pairing, 0.97]), ".0%"),
                ]
                for pairing, label in PAIRINGS.items()
            ),
        ),
    ]
    largest = {kind: max(distances[kind, p].max() for p in PAIRINGS) for kind in kinds}
    findings = [
        Finding(
            "gaf-same-task",
            f"tau 0.97 changes the validation loss by {spread(cost['same'], '+.3f')} with the same "
            f"task, and by {spread(cost['mixed'], '+.3f')} with different ones",
            size,
            "in each seed, filtering does worse with different tasks",
            list(cost["mixed"] > cost["same"]),
        ),
        Finding(
            "gaf-distance-2",
            f"at most {largest['distances']:.2f} in training, and "
            f"{largest['one_token']:.2f} between single tokens",
            size,
            f"some pair reaches {NEAR_TWO}",
            bool(max(largest.values()) >= NEAR_TWO),
        ),
    ]
    return Section(blocks, findings)
