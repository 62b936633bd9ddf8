"""Each optimizer's forecasts against its real bf16 run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from papers.section import Picture, Section, panels, table
from papers.stored import Record, Stored
from papers.studies._pairs import Pair

ORDER = 7.5
TITLE = "Other optimizers"
# The largest acceptable errors: in the freeze step, as a share of the run, and in the delivered
# progress.
TARGETS = {"checkpoints": (0.03, 0.05), "preflight": (0.10, 0.10)}
_PLOTTED = "Muon, with AdamW"


@dataclass(frozen=True)
class Run:
    config: Record
    predicted: Record
    measured: Record

    def _step(self, result: Record) -> int:
        """A run that does not freeze counts as freezing just after its end."""
        return result["freeze_step"] or self.config["recipe"]["steps"] + 1

    def errors(self, level: str) -> tuple[float, float]:
        forecast, real = self.predicted[level], self.measured
        late = (self._step(forecast) - self._step(real)) / self.config["recipe"]["steps"]
        return late, forecast["progress"] - real["progress"]

    def held(self, level: str) -> tuple[bool, bool]:
        forecast, steps = self.predicted[level], self.config["recipe"]["steps"]
        least, most = forecast["progress_interval"]
        step_held = Pair("bf16", forecast, self.measured, steps).covered
        return step_held, least <= self.measured["progress"] <= most


def runs_of(stored: Stored) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {}
    for name in stored.names("predicted-*"):
        config, real = stored.record(name)["config"], name.replace("predicted", "measured", 1)
        runs.setdefault(config["optimizer"], []).append(Run(config, stored[name], stored[real]))
    return runs


def section(stored: Stored) -> Section:
    runs = runs_of(stored)
    every = [run for each in runs.values() for run in each]
    header = ["From", "Freeze step within", "Delivered progress within"]
    header += ["Intervals held: freeze step, delivered progress"]
    blocks: list[str | Picture] = [
        f"{len(runs)} optimizers, each from its own library, on a GPT and a decoder: {len(every)} "
        f"runs of {every[0].config['recipe']['steps']} steps, on seeds that no update rule was "
        "tuned on. The forecasts are from ten checkpoints of the fp32 run, and from `preflight` on "
        "the initial weights. [The manual](../docs/methods.md#accuracy-by-optimizer) has the worst "
        "errors.",
        table(header, (_totals(level, every) for level in TARGETS)),
    ]
    if misses := [row for run in every for level in TARGETS if (row := _miss(run, level))]:
        columns = ["Optimizer", "Run", "From", "Freeze step: forecast, real"]
        columns += ["Delivered progress: forecast, real"]
        blocks += ["The misses:", table(columns, misses)]
    if _PLOTTED in runs:
        first_seed = [run for run in runs[_PLOTTED] if run.config["recipe"]["seed"] == 0]
        caption = "Muon and AdamW in bf16: predicted against measured"
        blocks.append(Picture("optimizers", caption, _figure(first_seed)))
    return Section(blocks)


def _totals(level: str, runs: list[Run]) -> list[str]:
    step, progress = TARGETS[level]
    within = (np.abs([run.errors(level) for run in runs]) <= TARGETS[level]).sum(axis=0)
    held = np.mean([run.held(level) for run in runs], axis=0)
    return [
        level,
        f"{step:.0%} of the run: {within[0]} of {len(runs)}",
        f"{progress:.2f}: {within[1]} of {len(runs)}",
        f"{held[0]:.0%}, {held[1]:.0%}",
    ]


def _miss(run: Run, level: str) -> list[str] | None:
    if (np.abs(run.errors(level)) <= TARGETS[level]).all():
        return None
    both = run.predicted[level], run.measured
    return [
        run.config["optimizer"],
        f"{run.config['model']}, seed {run.config['recipe']['seed']}",
        level,
        ", ".join(str(each["freeze_step"] or "none") for each in both),
        ", ".join(f"{each['progress']:.2f}" for each in both),
    ]


def _figure(runs: list[Run]) -> Figure:
    figure, all_axes = panels(len(runs), sharey=True)
    for axes, run in zip(all_axes, runs, strict=True):
        real = run.measured
        steps = np.arange(1, len(real["share"]) + 1) * real["every"]
        axes.plot(steps, real["share"], color="0.2", lw=2.5, alpha=0.5, label="measured in bf16")
        for level in TARGETS:
            forecast = run.predicted[level]
            axes.plot(forecast["steps"], forecast["share"], lw=1.2, label=f"from {level}")
        axes.axhline(0.5, color="0.5", lw=0.8, ls=":")
        axes.set(title=run.config["model"], xlabel="step", ylim=(0, 1))
    all_axes[0].set_ylabel("frozen share")
    all_axes[0].legend(fontsize=8, frameon=False)
    return figure
