"""The error and the interval of each level of evidence."""

from __future__ import annotations

from matplotlib.figure import Figure

from papers.section import Finding, Picture, Section, panels
from papers.stored import Record, Stored

ORDER = 7
TITLE = "Levels of evidence"
LEVELS = ("every-step", "optimizer-state", "schedule", "weights-only")
TUNING = (
    "The forecast's constants (`ulpfreeze/forecast/constants.py`) were tuned on different seeds "
    "from these. The LSTM was added after the CNN's results were seen, and no run of it was used "
    "for tuning. The `every-step` margin of 0.015 holds on the tuning seeds, but was chosen after "
    "a narrower one had missed on some of the seeds here. So that level's coverage is not an "
    "independent check. The two constants of [the likely freeze step]"
    "(../docs/methods.md#the-likely-freeze-step) were tuned on seeds 100 to 103, which no study "
    "of the freeze reports."
)


def section(stored: Stored) -> Section:
    summary = stored["summary"]
    models = list(summary[LEVELS[0]]["runs"])
    blocks: list[str | Picture] = [
        "Every level predicts from the same fp32 run, and is compared with the same real bf16 run, "
        f"for each of these models: {', '.join(models)}. Apart from `every-step`, the levels and "
        "baselines read ten checkpoints unless their names say otherwise. "
        "[The manual](../docs/methods.md#accuracy-of-the-freeze-step) has the numbers in a table.",
        TUNING,
        Picture("evidence", "Each run's error, by level of evidence", _figure(summary, models)),
    ]
    measured = "ulpfreeze's intervals contain it in: " + "; ".join(
        "{} {} (width {})".format(name, *_interval(summary[name])) for name in LEVELS
    )
    test = "none: these are not the paper's intervals"
    return Section(blocks, [Finding("coverage", measured, ", ".join(models), test, None)])


def _interval(level: Record) -> list[str]:
    return [f"{level['held']} of {level['of']}", f"{level['median_width']:.1%}"]


def _figure(summary: Record, models: list[str]) -> Figure:
    figure, (axes,) = panels()
    figure.set_figheight(4.4)
    for i, model in enumerate(models):
        offset = (i - (len(models) - 1) / 2) / (len(models) + 2)
        points = [
            (100 * run["error"], row + offset)
            for row, level in enumerate(summary.values())
            for run in level["runs"].get(model, [])
        ]
        axes.plot(*zip(*points, strict=True), "o", ms=4, alpha=0.7, label=model)
    for row in range(1, len(summary), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.axvline(0, color="0.5", lw=0.8)
    axes.set_xscale("symlog", linthresh=1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(summary)), list(summary), fontsize=9)
    axes.set(
        xlabel="predicted less real step, in % of the run (log scale past 1)",
        ylim=(len(summary) - 0.5, -0.5),
    )
    axes.legend(fontsize=8, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
