"""CD-RGE against back-propagation through time, both tuned."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.figure import Figure

from papers.section import Finding, Picture, Section, panels, spread, table
from papers.stored import Record, Stored
from ulpfreeze.report.words import count

ORDER = 10
TITLE = "CD-RGE against BPTT"
TASKS = {
    "overfit": "cdrge-overfit",
    "reverse": "cdrge-transduction",
    "characters": "cdrge-language",
}
BPTT = {"adam": "BPTT, Adam", "sgd": "BPTT, SGD"}
METHODS = BPTT | {
    "cdrge": "CD-RGE",
    "tied": "CD-RGE, tied",
    "cdrge512": "CD-RGE, 512 probes",
    "tied512": "CD-RGE, tied, 512 probes",
}
OVERFIT_TARGET = 0.1  # the loss at which the sequence counts as fitted
MAX_STEP_RATIO = 1.25  # CD-RGE matches BPTT if it takes at most this many times BPTT's steps


@dataclass(frozen=True)
class Task:
    stored: Stored
    name: str

    @cached_property
    def runs(self) -> dict[str, list[Record]]:
        names = {method: self.stored.names(f"{self.name}-{method}-seed=*") for method in METHODS}
        return {m: list(map(self.stored.record, found)) for m, found in names.items() if found}

    @property
    def described(self) -> str:
        config = self.stored.record(f"{self.name}-adam-seed=0")["config"]
        what = {
            "overfit": "one sequence of {context} symbols",
            "reverse": "reversing {context} symbols, batches of {batch}",
            "characters": "Shakespeare, batches of {batch} x {context}",
        }[self.name].format(**config)
        return f"{what}, an LSTM of {self.memory('adam')['parameters']:,} weights"

    def memory(self, method: str) -> Record:
        return self.stored[f"{self.name}-{method}-memory"]

    def losses(self, method: str) -> list[np.ndarray]:
        return [np.array(run["result"]["loss"], float) for run in self.runs[method]]

    @cached_property
    def targets(self) -> np.ndarray:
        """For each seed, the lowest loss that both BPTT runs and some variant of CD-RGE reach."""
        reached = {method: list(map(np.nanmin, self.losses(method))) for method in self.runs}
        rivals = [reached.pop(method) for method in BPTT]
        lowest = np.max([*rivals, np.min(list(reached.values()), 0)], 0)
        return np.full_like(lowest, OVERFIT_TARGET) if self.name == "overfit" else lowest

    def steps(self, method: str) -> np.ndarray:
        """For each seed, the steps needed to reach the target; infinite if it is not reached."""
        pairs = zip(self.losses(method), self.targets, strict=True)
        reached = (np.flatnonzero(losses <= target) for losses, target in pairs)
        return np.array([steps[0] if len(steps) else np.inf for steps in reached])

    def seconds(self, method: str) -> np.ndarray:
        return self.steps(method) * [run["result"]["step_seconds"] for run in self.runs[method]]


def section(stored: Stored) -> Section:
    tasks = [Task(stored, name) for name in TASKS]
    first = stored.record("overfit-adam-seed=0")
    clock = "CPU seconds" if first["hardware"]["device"] == "cpu" else "Seconds"
    tried = len(stored.names("overfit-adam-search-*"))
    blocks: list[str | Picture] = [
        f"Every method got the same search: {count(tried, 'constant learning rate')}, half a "
        "decade apart, on a separate seed, scored by the mean log loss over the run. The best one "
        f"then ran on {count(len(tasks[0].targets), 'other seed')}. CD-RGE has 96 probes of size "
        "0.01, 96 at a time. In the *tied* variant, which is the authors' own, the probe size "
        "equals the learning rate.",
        "\n".join(f"- **{task.name}**: {task.described}." for task in tasks),
        Picture("cdrge_bptt", "Loss against steps, for each seed", _figure(tasks)),
        f"The target is a loss of {OVERFIT_TARGET} in the overfit task. In the others it is the "
        "lowest held-out loss that both BPTT runs and the best variant of CD-RGE reach on that "
        "seed. Seconds are the number of steps times the median time of a step, which on a CPU is "
        "process time. All methods run the same LSTM in plain operations, with no fused kernel.",
        table(
            ["Task", "Method", "lr", "Last loss", "Steps to the target", f"{clock} to it"],
            (_row(task, method) for task in tasks for method in task.runs),
        ),
        "The next table gives the peak tensor memory of the first step in KiB, not counting the "
        "weights and the batch. `CDRGE` forms its update from up to a million random signs at "
        "once, and those few MiB can outweigh a tiny model's activations. They do not grow with "
        "the sequence length: [the manual](../docs/speed.md#cd-rge) has longer sequences.",
        table(
            ["Task", *BPTT.values(), "CD-RGE, one probe at a time", "CD-RGE, 96 at a time"],
            ([task.name, *(f"{size / 1024:,.0f}" for size in _bytes(task))] for task in tasks),
        ),
        "### The search",
        table(
            ["Task", "Method", "Learning rate: geometric mean of the loss"],
            ([t.name, METHODS[m], _searched(t, m)] for t in tasks for m in t.runs),
        ),
    ]
    findings = [_convergence(task, rival) for task in tasks for rival in BPTT]
    return Section(blocks, [*findings, *_memory(stored, tasks)])


def _finite(values: np.ndarray, spec: str) -> str:
    return spread((value if np.isfinite(value) else None for value in values), spec)


def _search(task: Task, method: str) -> dict[float, float]:
    found = {}
    for record in map(task.stored.record, task.stored.names(f"{task.name}-{method}-search-*")):
        losses = np.array(record["result"]["loss"], float)
        found[record["config"]["lr"]] = float(np.exp(np.log(losses + 1e-6).mean()))
    return dict(sorted(found.items()))


def _searched(task: Task, method: str) -> str:
    scores = _search(task, method).items()
    return "; ".join(f"{lr:g}: {'diverged' if np.isnan(x) else f'{x:.3g}'}" for lr, x in scores)


def _row(task: Task, method: str) -> list[str]:
    lr, tried = task.runs[method][0]["config"]["lr"], _search(task, method)
    lr_text = f"{lr:g}"
    if lr in (min(tried), max(tried)):
        lr_text += ", at the edge of the search"
    return [
        task.name,
        METHODS[method],
        lr_text,
        _finite(np.array([losses[-1] for losses in task.losses(method)]), ".3g"),
        _finite(task.steps(method), ",.0f"),
        _finite(task.seconds(method), ".2f"),
    ]


def _convergence(task: Task, rival: str) -> Finding:
    """Compare the best variant of CD-RGE with BPTT under one optimizer."""
    best = min((m for m in task.runs if m not in BPTT), key=lambda m: np.median(task.steps(m)))
    ours, theirs = task.steps(best), task.steps(rival)
    with np.errstate(invalid="ignore", divide="ignore"):
        steps, seconds = ours / theirs, task.seconds(best) / task.seconds(rival)
    return Finding(
        TASKS[task.name],
        f"{METHODS[best]} takes {_finite(steps, '.1f')} times the steps of {METHODS[rival]}, and "
        f"{_finite(seconds, ',.0f')} times its seconds",
        task.described,
        f"in each seed, at most {MAX_STEP_RATIO} times the steps to the target",
        list(np.isfinite(ours) & (ours <= MAX_STEP_RATIO * theirs)),
    )


def _bytes(task: Task) -> list[int]:
    ours = task.memory("cdrge")
    return [
        *(task.memory(m)["bytes"] for m in BPTT),
        ours["bytes_one_probe_at_a_time"],
        ours["bytes"],
    ]


def _memory(stored: Stored, tasks: list[Task]) -> list[Finding]:
    test = "under a tenth of the memory of BPTT with SGD"
    ratios = [one_probe / sgd for _, sgd, one_probe, _ in map(_bytes, tasks)]
    measured = f"{spread(ratios, '.2g')} times BPTT's, one probe at a time"
    cases = [ratio < 0.1 for ratio in ratios]
    findings = [Finding("cdrge-memory", measured, "the three short tasks", test, cases)]
    basics = stored.other_study("cdrge_basics")
    if lengths := [basics.record(n)["config"]["length"] for n in basics.names("memory-bptt-*")]:
        ours, theirs = (
            basics[f"memory-{method}-length={max(lengths)}"]["added_mib"]
            for method in ("cdrge", "bptt")
        )
        measured = f"{ours / theirs:.2g} times BPTT's, in resident memory"
        setting = f"sequences of {max(lengths):,} symbols"
        findings.append(Finding("cdrge-memory", measured, setting, test, ours < theirs / 10))
    return findings


def _figure(tasks: list[Task]) -> Figure:
    figure, axes = panels(len(tasks))
    for panel, task in zip(axes, tasks, strict=True):
        for method in task.runs:
            color = f"C{list(METHODS).index(method)}"
            for seed, losses in enumerate(task.losses(method)):
                panel.plot(losses, color, lw=0.9, label=None if seed else METHODS[method])
        panel.axhline(np.median(task.targets), color="0.3", lw=0.8, ls=":", label="median target")
        panel.set(title=task.name, xlabel="step", ylabel="held-out loss")
    axes[0].set(yscale="log", ylabel="loss")
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure
