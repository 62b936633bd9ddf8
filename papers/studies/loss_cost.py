"""The forecast loss gap and the estimated harm, against the real ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from papers.section import Picture, Section, panels, spread, table
from papers.stored import Record, Stored
from ulpfreeze.report.words import count
from ulpfreeze.results.harm import Harm

ORDER = 7
TITLE = "What the freeze costs in loss"
ABSOLUTE_TOLERANCE = 0.01  # a forecast this near the true loss gap is close, whatever their ratio
FACTORS = {"fine-tuned or LoRA": 1.5, "from scratch": 2.0}  # the tolerance as a ratio
METHODS = ("trial", "plain short pair", "carried replay")


@dataclass(frozen=True)
class Setting:
    """One recipe in one format."""

    stored: Stored
    name: str
    format: str

    @property
    def trial_run(self) -> Record:
        return self.stored[f"trial-{self.name}"]

    @property
    def fp32(self) -> Record:
        return self.stored[f"fp32-{self.name}"]

    @property
    def real(self) -> Record:
        return self.stored[f"measured-{self.name}-{self.format}"]

    @property
    def trial(self) -> Record:
        return self.trial_run["trial"][self.format]

    @property
    def group(self) -> str:
        return "from scratch" if "scratch" in self.name else "fine-tuned or LoRA"

    @property
    def gap(self) -> float:
        return self.real["loss"] - self.fp32["loss"]

    @property
    def gain_lost(self) -> float:
        return self.gap / (self.trial_run["start"] - self.fp32["loss"])

    @property
    def harm(self) -> str:
        return Harm.of(self.gain_lost).value

    def forecast(self, method: str) -> float:
        if method == "plain short pair":
            return self.stored[f"pair-{self.name}"][self.format]
        return self.trial["loss_gap"] if method == "trial" else self.fp32["carried"][self.format]

    def close(self, method: str = "trial") -> bool:
        error = abs(self.forecast(method) - self.gap)
        return error <= ABSOLUTE_TOLERANCE or self.within_factor(method)

    def within_factor(self, method: str) -> bool:
        factor = FACTORS[self.group]
        return self.gap / factor <= self.forecast(method) <= self.gap * factor

    def error(self, method: str = "trial") -> float:
        return abs(self.forecast(method) / self.gap - 1)

    @property
    def covered(self) -> bool:
        return _within(self.gap, self.trial["loss_gap_interval"])

    def estimate(self, command: str) -> Record | None:
        if command == "audit":
            return self.real["audit"]
        by_format = (self.fp32 if command == "predict" else self.trial_run).get(command)
        return by_format and by_format[self.format]


def _within(value: float, interval: Sequence[float]) -> bool:
    return interval[0] <= value <= interval[1]


def _share(settings: Sequence[Setting], test: Callable[[Setting], bool]) -> str:
    passed = sum(map(test, settings))
    return f"{passed} of {len(settings)} ({passed / len(settings):.0%})"


def section(stored: Stored) -> Section:
    every = [
        Setting(stored, name.removeprefix("trial-"), fmt)
        for name in stored.names("trial-*")
        for fmt in stored.record(name)["config"]["formats"]
    ]
    settings = [s for s in every if not s.name.startswith("long-")]
    longer = [s for s in every if s not in settings]
    recipes = {
        s.name: stored.record(f"trial-{s.name}")["config"]["problem"]["recipe"] for s in settings
    }
    cost = (
        stored[f"trial-{name}"]["steps_for_one_format"] / r["steps"] for name, r in recipes.items()
    )
    harms = Counter(s.harm for s in settings)
    blocks: list[str | Picture] = [
        f"{count(len(settings), 'setting')} on which neither "
        "[the trial](../docs/methods.md#the-trial) nor "
        "[the harm estimate](../docs/methods.md#the-harm-estimate) was tuned: "
        f"{count(len(recipes), 'recipe')}, each with every trained tensor in "
        f"{', '.join(dict.fromkeys(s.format for s in settings))}. The models are a character-level "
        "GPT, an RMSNorm decoder, a CNN and three layers of the pretrained all-MiniLM-L6-v2; no "
        "tuning run used the decoder. Learning rates, schedules and optimizers are drawn at "
        f"random, and the runs have {spread(r['steps'] for r in recipes.values())} steps. For one "
        f"format, a trial takes {spread(cost, '.0%')} as many.",
        "There are two baselines. The *plain short pair* is an fp32 run and a low-precision run, "
        "each with the schedule compressed into a quarter of the steps. The *carried replay* is "
        "the held-out loss of that replay's final weights, and needs the whole fp32 run.",
        Picture("loss_cost", "Forecast against true loss gap", _figure(settings, longer)),
        _method_table(settings),
    ]
    if misses := [s for s in settings if not s.close()]:
        blocks += ["The trial's misses:", _forecast_table(misses)]
    blocks += [
        "### The class of harm",
        f"The real runs have {harms['none']} settings with no harm, {harms['minor']} with minor "
        f"and {harms['severe']} with severe. `preflight` was run on those that use AdamW. "
        "`audit` read a recording of the real run, and went by its unchanged weights alone. A live "
        "audit also measures the progress where it can, which this row does not cover.",
        _harm_table(settings),
    ]
    if longer:
        original = [Setting(stored, s.name.removeprefix("long-"), s.format) for s in longer]
        header = [
            "Real run",
            f"Within the factor, or {ABSOLUTE_TOLERANCE}",
            "Median error",
            "Interval held",
            "Called fair",
            "Right class",
        ]
        rows = (
            [
                label,
                _share(group, Setting.close),
                f"{np.median([s.error() for s in group]):.0%}",
                _share(group, lambda s: s.covered),
                _share(group, lambda s: s.trial_run["fair"]),
                _share(group, lambda s: s.trial["harm"] == s.harm),
            ]
            for label, group in (("as above", original), ("ten times as long", longer))
        )
        blocks += [
            "### Ten times as long",
            "Some of the same recipes were run with ten times the steps. The trial's proxy runs "
            "kept their length.",
            table(header, rows),
            _forecast_table(longer),
        ]
    return Section(blocks)


def _method_table(settings: list[Setting]) -> str:
    rows = []
    for label, factor in FACTORS.items():
        group = [s for s in settings if s.group == label]
        if not group:
            continue
        for method in METHODS:
            rows.append(
                [
                    f"{label}: {factor:g}" if method == "trial" else "",
                    method,
                    _share(group, partial(Setting.within_factor, method=method)),
                    _share(group, partial(Setting.close, method=method)),
                    f"{np.median([s.error(method) for s in group]):.0%}",
                    _share(group, lambda s: s.covered) if method == "trial" else "",
                ]
            )
    header = ["Runs: factor", "Method", "Within the factor"]
    header += [f"Within the factor, or {ABSOLUTE_TOLERANCE}", "Median error", "Interval held"]
    return table(header, rows)


def _forecast_table(settings: list[Setting]) -> str:
    rows = (
        [
            s.name.removeprefix("long-"),
            s.format,
            f"{s.gap:.3f}",
            "{:.3f} ({:.3f} to {:.3f})".format(s.forecast("trial"), *s.trial["loss_gap_interval"]),
            "yes" if s.trial_run["fair"] else "no",
        ]
        for s in settings
    )
    return table(["Recipe", "Format", "True gap", "Forecast", "Called fair"], rows)


def _harm_table(settings: list[Setting]) -> str:
    header = ["", "Right class", "Undetermined", "None for severe, or the reverse"]
    header += ["`gain_lost` in its interval", "Delivered progress in its interval"]
    commands = ("predict", "preflight", "audit", "trial")
    return table(header, (_harm_row(command, settings) for command in commands))


def _harm_row(command: str, settings: list[Setting]) -> list[object]:
    estimates = {s: estimate for s in settings if (estimate := s.estimate(command))}

    def held(field: str, truth: Callable[[Setting], float]) -> str:
        if not all(field in estimate for estimate in estimates.values()):
            return ""
        return _share(list(estimates), lambda s: _within(truth(s), estimates[s][field]))

    return [
        f"`{command}`",
        _share(list(estimates), lambda s: estimates[s]["harm"] == s.harm),
        sum(estimate["harm"] == "undetermined" for estimate in estimates.values()),
        sum({estimate["harm"], s.harm} == {"none", "severe"} for s, estimate in estimates.items()),
        held("gain_lost_interval", lambda s: s.gain_lost),
        held("progress_interval", lambda s: s.real["delivered_progress"]),
    ]


def _figure(settings: list[Setting], longer: list[Setting]) -> Figure:
    figure, axes = panels(3, sharex=True, sharey=True)
    line = np.geomspace(1e-4, 20, 50)
    for panel, method in zip(axes, METHODS, strict=True):
        panel.fill_between(line, line / 1.5, line * 1.5, color="0.9")
        panel.plot(line, line, color="0.5", lw=0.8)
        series = {label: [s for s in settings if s.group == label] for label in FACTORS}
        if method == "trial":
            series["ten times as long"] = longer
        for marker, (label, group) in zip("o^x", series.items(), strict=False):
            points = [s.gap for s in group], [s.forecast(method) for s in group]
            panel.plot(*points, marker, ms=4, alpha=0.75, label=label)
        panel.set_xscale("symlog", linthresh=ABSOLUTE_TOLERANCE)
        panel.set_yscale("symlog", linthresh=ABSOLUTE_TOLERANCE)
        panel.set(title=method, xlabel="true loss gap")
    axes[0].set_ylabel("forecast (the band is a factor of 1.5)")
    axes[0].legend(fontsize=8, frameon=False)
    return figure
