"""The estimate, its advice and the audit, against sweeps that no constant was fitted on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from papers.section import Picture, Section, panels, table
from papers.stored import Record, Stored
from ulpfreeze.report.words import learning_rate

ORDER = 6.9
TITLE = "The estimate over a range of learning rates"
LR_FACTOR, PROGRESS_TOLERANCE = 2, 0.1
# The kind of saved run and its key, for each estimate.
SOURCES = {
    "`preflight`": ("preflight", "runs"),
    "`preflight` of commit 11a3736": ("released", "runs"),
    "`audit BASE TUNED`": ("audit", "nearest"),
    "`audit BASE CHECKPOINT`, with the loss log": ("audit", "with_log"),
}


@dataclass(frozen=True)
class Setting:
    """One sweep at one learning rate."""

    sweep: str
    best_lr: float
    real: Record
    estimates: dict[str, Record]  # by the keys of `SOURCES`


def section(stored: Stored) -> Section:
    sweeps = [name.removeprefix("truth-") for name in stored.names("truth-*")]
    settings = [
        Setting(
            sweep,
            stored[f"truth-{sweep}"]["best_lr"],
            real,
            {label: stored[f"{kind}-{sweep}"][key][i] for label, (kind, key) in SOURCES.items()},
        )
        for sweep in sweeps
        for i, real in enumerate(stored[f"truth-{sweep}"]["runs"])
    ]
    return Section(
        [
            f"{len(settings)} settings of models that [no constant was fitted "
            "on](../docs/methods.md#the-sweeps), with one seed each. A rate above the best is left "
            "out if fp32 there keeps under half of its best loss improvement.",
            Picture("unseen_sweeps", "Estimated and real gain lost", _figure(sweeps, settings)),
            _gain_table(settings),
            "The constant guess is the best one in hindsight: the median of these settings, with "
            "the interval that holds 90% of them.",
            "### The equivalent learning rate",
            "Below the best rate, the fp32 rate whose loss matches bf16's is interpolated between "
            "the fp32 runs. If bf16 did worse than all of them, the setting counts as a miss.",
            _lr_table([s for s in settings if s.real["lr"] < s.best_lr]),
            "### Following the advice",
            "Each model was trained at its best rate for bf16, and again with `optim.AdamW` at the "
            "rate that `preflight` printed. A cost is a share of the bf16 run's loss improvement.",
            _advice_table(stored, sweeps),
            "### Auditing two models",
            _audit_table(stored, sweeps, settings),
        ]
    )


def _share(passed: Iterable[bool]) -> str:
    cases = list(passed)
    return f"{sum(cases)} of {len(cases)} ({np.mean(cases):.0%})"


def _within(value: float | None, interval: Sequence[float] | None) -> bool:
    return value is not None and interval is not None and interval[0] <= value <= interval[1]


def _gain_table(settings: list[Setting]) -> str:
    truth = np.array([s.real["gain_lost"] for s in settings])
    low, median, high = np.quantile(truth, [0.05, 0.5, 0.95])
    estimates = {label: [s.estimates[label] for s in settings] for label in SOURCES}
    guess = {"gain_lost": median, "gain_lost_interval": [low, high]}
    rows = []
    for label, each in (estimates | {"A constant guess": [guess] * len(truth)}).items():
        intervals = [e["gain_lost_interval"] for e in each]
        errors = np.abs(np.array([e["gain_lost"] for e in each], float) - truth)
        width = np.mean([np.ptp(interval) for interval in intervals if interval])
        held = _share(map(_within, truth, intervals))
        rows.append(
            [label, held, f"{width:.2f}", f"{np.nanmean(errors):.3f}", np.isnan(errors).sum()]
        )
    return table(["Gain lost, by", "Interval held", "Mean width", "Mean error", "No value"], rows)


def _lr_table(settings: list[Setting]) -> str:
    rows = []
    for label in list(SOURCES)[:2]:
        pairs = [(s.real["matching_lr"], s.estimates[label]) for s in settings]
        ratios = np.array([(match or np.nan) / e["equivalent_lr"] for match, e in pairs])
        held = ""
        if pairs[0][1]["equivalent_lr_interval"]:
            held = _share(_within(match, e["equivalent_lr_interval"]) for match, e in pairs)
        close = _share(np.abs(np.log(ratios)) <= np.log(LR_FACTOR))
        rows.append([label, close, f"{np.nanmin(ratios):.2f} to {np.nanmax(ratios):.2f}", held])
    header = ["", f"Within a factor of {LR_FACTOR}", "Matching over estimated", "Interval held"]
    return table(header, rows)


def _advice_table(stored: Stored, sweeps: list[str]) -> str:
    def cells(sweep: str) -> list[str]:
        advice = stored[f"advice-{sweep}"]
        rates = (learning_rate(advice[key]) for key in ("lr", "advised_lr"))
        costs = (f"{advice[key]:+.1%}" for key in ("cost", "cost_of_fp32_at_same_lr"))
        return [sweep, *rates, "yes" if advice["advises_a_fix"] else "no", *costs]

    header = ["Model", "Best lr in bf16", "Advised lr", "A fix is advised", "Cost of the fix"]
    return table([*header, "Baseline: fp32 at the same lr"], map(cells, sweeps))


def _audit_table(stored: Stored, sweeps: list[str], settings: list[Setting]) -> str:
    nearest = [s.estimates["`audit BASE TUNED`"] for s in settings]
    groups = {"Nearest rounding": (nearest, [s.real["delivered_progress"] for s in settings])}
    for label, key in (("fp32, saved in bf16", "master"), ("Stochastic rounding", "stochastic")):
        audits = [audit for sweep in sweeps for audit in stored[f"audit-{sweep}"][key]]
        groups[label] = audits, [1.0] * len(audits)
    rows = []
    for label, (audits, real) in groups.items():
        errors = np.abs(np.array([audit["delivered_progress"] for audit in audits], float) - real)
        bounds = [audit.get("progress_interval") for audit in audits]
        bounded = sum(map(bool, bounds))
        lost = bounded + sum((audit["delivered_progress"] or 1) < 1 for audit in audits)
        blamed = sum(
            a["harm"] in ("minor", "severe") or a["cause"] == "rounded away" for a in audits
        )
        held = f"{bounded}, and {sum(map(_within, real, bounds))} held" if bounded else 0
        too_small = np.isnan(errors).sum() - bounded
        rows.append([label, _share(errors <= PROGRESS_TOLERANCE), held, too_small, lost, blamed])
    header = ["Runs", f"Progress within {PROGRESS_TOLERANCE}", "Only an upper bound"]
    header += ["Too small to tell", "Said to have lost updates", "Called harmed or frozen"]
    return table(header, rows)


def _figure(sweeps: list[str], settings: list[Setting]) -> Figure:
    figure, axes = panels(3, -(-len(sweeps) // 3), sharey=True)
    for panel, sweep in zip(axes, sweeps, strict=False):
        own = [s for s in settings if s.sweep == sweep]
        lrs = [s.real["lr"] for s in own]
        now, released = ([s.estimates[label] for s in own] for label in list(SOURCES)[:2])
        low, high = np.transpose([each["gain_lost_interval"] for each in now])
        panel.fill_between(lrs, low, high, alpha=0.2, lw=0)
        panel.plot(lrs, [each["gain_lost"] for each in now], label="estimate")
        panel.plot(lrs, [each["gain_lost"] for each in released], "--", c="0.5", label="baseline")
        panel.plot(lrs, [s.real["gain_lost"] for s in own], "ko", ms=4, label="real")
        panel.axvline(own[0].best_lr, color="0.85", lw=0.8, zorder=0)
        panel.set(title=sweep, xscale="log", xlabel="learning rate (the line is fp32's best)")
    for unused in axes[len(sweeps) :]:
        unused.remove()
    axes[0].set_ylabel("gain lost")
    axes[0].legend(fontsize=8, frameon=False)
    return figure
