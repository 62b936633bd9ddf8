"""GAF's claims, one factor at a time."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from papers.section import Finding, Picture, Section, panels, spread
from papers.stored import Stored
from papers.studies import _gaf
from papers.studies._gaf import Cell, percent

ORDER = 8.1
TITLE = "GAF, one factor at a time"
NOISES = (0.0, 0.05, 0.4)
BASE = "base-noise=0.4"
VARIANTS = {"sign": "sign agreement", "l2": "L2 distance", "blocks": "4 blocks"}


def section(stored: Stored) -> Section:
    by_noise = {noise: _gaf.cells(stored, f"base-noise={noise}") for noise in NOISES}
    cosine, adamw = Cell(stored, BASE, "tau=0.92"), _gaf.cells(stored, "adamw-noise=0.4")
    variants = {name: Cell(stored, BASE, key) for key, name in VARIANTS.items()}
    random = {
        name: _gaf.cells(stored, f"{group}-noise=1.0")
        for name, group in (("SGD", "base"), ("AdamW", "adamw"))
    }
    sizes = sorted(stored.record(n)["config"]["batch"] for n in stored.names("batch*ing-seed=0"))
    size, calibration = _gaf.described(cosine), stored["thresholds"]
    factors = [("AdamW", cell) for cell in adamw] + [
        (f"micro-batches of {batch}", cell)
        for batch in sizes
        for cell in _gaf.cells(stored, f"batch={batch}-noise=0.4")
    ]
    blocks: list[str | Picture] = [
        "This starts from [the study above](#gaf-under-label-noise) with 40% of the labels "
        f"redrawn, at this size: {size}. The columns are the same.",
        "The tests of the claims use the sign of a difference. Where that difference is under one "
        "percentage point and the seeds disagree, read the verdict as no effect found.",
        "### Label noise against tau",
        Picture("gaf_grid", "Final validation accuracy against tau", _figure(by_noise)),
        _gaf.validation_table(
            (f"{noise:.0%} redrawn", cell) for noise, cells in by_noise.items() for cell in cells
        ),
        "With all labels redrawn:",
        _gaf.training_table((name, cell) for name, cells in random.items() for cell in cells),
        "### The optimizer and the micro-batch",
        "AdamW has a learning rate of 0.001 and a weight decay of 0.01, untuned. The number of "
        "steps stays the same, so a smaller micro-batch means fewer epochs.",
        _gaf.validation_table(factors),
        "### The variants",
        "Each threshold was set by a rule, before its runs. In a run of plain averaging on another "
        f"seed, a cosine distance of 0.92 would accept {calibration['accepted']:.1%} of the pairs, "
        "and each variant gets the threshold at which it would accept as many. With blocks, a step "
        "counts as skipped only if no block agrees, so the last column is not a control for them.",
        _gaf.validation_table(
            (f"{name}, threshold {cell.tau:.3f}", cell) for name, cell in variants.items()
        ),
    ]
    findings = [
        *_tau_findings(stored, by_noise),
        *(
            _gaf.pure_noise(cell, name)
            for name, cells in random.items()
            for cell in cells[1:]
            if cell.tau < 1  # the claim is about filters that reject opposed gradients
        ),
        Finding(
            "gaf-adam",
            "; ".join(f"{percent(c.gain, '+')} points at {c.label}" for c in adamw[1:]),
            f"AdamW, 40% of labels redrawn; {_gaf.described(adamw[1])}",
            "at each tau, each seed ends above averaging",
            [gain > 0 for cell in adamw[1:] for gain in cell.gain],
        ),
        *_variant_findings(variants, cosine),
    ]
    return Section(blocks, findings)


def _tau_findings(stored: Stored, by_noise: dict[float, list[Cell]]) -> list[Finding]:
    seeds = min(len(cell.runs) for cells in by_noise.values() for cell in cells)
    best = {
        noise: max(cells[1:], key=lambda cell: np.median(cell.final()[:seeds])).tau
        for noise, cells in by_noise.items()
    }
    wide, two = Cell(stored, "base-noise=0.05", "tau=1.05"), Cell(stored, BASE, "tau=2")
    equal = [
        ours["evaluations"] == plain["evaluations"]
        for ours, plain in zip(two.runs, two.averaging.runs, strict=False)
    ]
    return [
        Finding(
            "gaf-best-tau",
            "the best is " + ", ".join(f"{tau} at {n:.0%} noise" for n, tau in best.items()),
            _gaf.described(
                min((c for cs in by_noise.values() for c in cs), key=lambda c: len(c.runs))
            ),
            "at each noise level, the tau with the highest median final accuracy is in that range",
            [0.92 <= tau <= 0.999 for tau in best.values()],
        ),
        Finding(
            "gaf-tau-1.05",
            f"{spread(wide.gain, '+.2f')} points from averaging",
            _gaf.described(wide),
            "each seed ends below averaging",
            list(wide.gain < 0),
        ),
        Finding(
            "gaf-tau-2",
            f"{percent(two.gain, '+')} points from averaging",
            _gaf.described(two),
            "in each seed, every evaluation is the same to 7 digits",
            equal,
        ),
    ]


def _variant_findings(variants: dict[str, Cell], cosine: Cell) -> list[Finding]:
    size = _gaf.described(min(variants.values(), key=lambda cell: len(cell.runs)))
    *gates, blocks = [(name, cell.lead(cosine)) for name, cell in variants.items()]
    return [
        *(
            Finding(
                "gaf-gates",
                f"{name}: {percent(lead, '+')} points from cosine distance",
                size,
                "no seed ends above cosine distance",
                list(lead <= 0),
            )
            for name, lead in gates
        ),
        Finding(
            "gaf-blocks",
            f"{blocks[0]}: {percent(blocks[1], '+')} points from filtering the whole model",
            size,
            "it works as well: no seed ends more than a point lower",
            list(blocks[1] >= -1),
        ),
    ]


def _figure(by_noise: dict[float, list[Cell]]) -> Figure:
    figure, axes = panels(len(by_noise), sharex=True, sharey=True)
    taus = sorted({cell.tau for cells in by_noise.values() for cell in cells[1:]})
    for panel, (noise, (averaging, *cells)) in zip(axes, by_noise.items(), strict=True):
        for values, color, label in (
            (averaging.best(), "C2", "averaging, best step"),
            (averaging.final(), "0.4", "averaging, last step"),
        ):
            panel.axhline(np.median(values), color=color, lw=1, label=label)
            panel.axhspan(values.min(), values.max(), color=color, alpha=0.15, lw=0)
        for index, cell in enumerate(cells):
            places = [taus.index(cell.tau)] * len(cell.runs)
            panel.plot(places, cell.final(), "C0o", ms=5, label=None if index else "GAF, last step")
        panel.set_xticks(range(len(taus)), [f"{tau:g}" for tau in taus])
        panel.set(title=f"{noise:.0%} of labels redrawn", xlabel="tau (not to scale)")
    axes[0].set_ylabel("validation accuracy (%)")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure
