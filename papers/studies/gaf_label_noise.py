"""GAF against averaging under label noise, with and without matched classes."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from papers.section import Finding, Picture, Section, panels
from papers.stored import Stored
from papers.studies import _gaf
from papers.studies._gaf import Cell, percent

ORDER = 8
TITLE = "GAF under label noise"
SAMPLERS = {"matched classes": "", "plain shuffle": "shuffled-"}
PUBLISHED_GAIN = 18.2


def section(stored: Stored) -> Section:
    noisy, random = (
        [
            (name, cell)
            for name, prefix in SAMPLERS.items()
            for cell in _gaf.cells(stored, f"{prefix}noise={noise}")
        ]
        for noise in (0.4, 1.0)
    )
    matched, shuffled = (Cell(stored, f"{p}noise=0.4", "tau=0.92") for p in SAMPLERS.values())
    size = _gaf.described(matched)
    top = max(_gaf.cells(stored, "noise=0.4")[1:], key=lambda cell: np.median(cell.gain))
    blocks: list[str | Picture] = [
        f"Two micro-batches of {matched.records[0]['config']['batch']} under the authors' Nesterov "
        f"SGD at a learning rate of 0.01: {size}. The validation labels have no noise. Accuracies "
        "are percentages, and a gain is in percentage points over averaging's last step on the "
        "same seed. The best step is chosen on the validation images themselves.",
        "A redrawn label may turn out to be the correct one, and the micro-batches' classes are "
        "matched on the noisy labels. The authors' CIFAR-100 example differs in both ways: it "
        "always draws a wrong label, and it sorts the images into classes before it adds noise.",
        Picture("gaf_label_noise", "Accuracy against the updates that were made", _figure(stored)),
        "With 40% of the training labels redrawn:",
        _gaf.validation_table(noisy),
        "With all of them redrawn:",
        _gaf.training_table(random),
        "Skipping steps is also a way of stopping early, and the last column is the control for "
        f"that. At {top.label}, GAF ends {percent(top.gain, '+')} points from averaging's last "
        f"step, {percent(top.final() - top.control(), '+')} from averaging after as many updates, "
        f"and {percent(top.final() - top.averaging.best(), '+')} from averaging's best step. The "
        "plain shuffle was added after the other runs had been seen.",
    ]
    findings = [
        Finding(
            "gaf-accuracy",
            f"{percent(top.gain, '+')} points at the best tau, {top.tau}, with 40% of labels "
            f"redrawn; {percent(top.final() - top.averaging.best(), '+')} against early stopping",
            size,
            "on CIFAR-100, the median gain is at least half the published one",
            bool(np.median(top.gain) >= PUBLISHED_GAIN / 2) if _gaf.on_cifar(top) else None,
        ),
        Finding(
            "gaf-composition",
            f"a gain at tau 0.92 of {percent(matched.gain, '+')} points with matched classes, and "
            f"{percent(shuffled.gain, '+')} without",
            size,
            "in each seed, the gain is smaller without matched classes",
            list(shuffled.gain < matched.gain),
        ),
        *map(_gaf.pure_noise, _gaf.cells(stored, "noise=1.0")[1:]),
    ]
    return Section(blocks, findings)


def _figure(stored: Stored) -> Figure:
    figure, axes = panels(2)
    views = (
        ("noise=0.4", "val", "40% of labels redrawn", "validation accuracy (%)"),
        ("noise=1.0", "train", "all labels redrawn", "training accuracy (%)"),
    )
    colors: dict[str, str] = {}
    for panel, (group, part, title, label) in zip(axes, views, strict=True):
        averaging, *filtered = _gaf.cells(stored, group)
        steps, rows = averaging.curves(part)
        for seed, row in enumerate(rows):
            panel.plot(steps, row, "0.4", lw=1, label=None if seed else "averaging, each seed")
        for cell in filtered:
            color = colors.setdefault(cell.label, f"C{len(colors)}")
            updates = steps[-1] * (1 - cell.skipped / 100)
            panel.plot(updates, cell.final(part), "o", color=color, label=f"end of {cell.label}")
        panel.set(title=title, xlabel="updates made", ylabel=label)
        panel.legend(fontsize=8, frameon=False)
    return figure
