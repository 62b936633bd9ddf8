"""The scorecard: what ulpfreeze says of runs that others published."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from papers.section import Picture, Section, panels, table
from papers.stored import Record, Stored
from ulpfreeze.report.words import learning_rate

ORDER = 6.8
TITLE = "Runs that others published"


@dataclass(frozen=True)
class Row:
    name: str
    pair: Record
    now: Record
    released: Record

    @property
    def gap(self) -> float:
        return self.pair["bf16_loss"] - self.pair["master_loss"]

    @property
    def gain_lost(self) -> float:
        return self.gap / (self.pair["start_loss"] - self.pair["master_loss"])

    def holds(self, estimate: Record) -> bool:
        low, high = estimate["gain_lost_interval"]
        return low <= self.gain_lost <= high


def section(stored: Stored) -> Section:
    names = [name.removeprefix("preflight-") for name in stored.names("preflight-*")]
    rows = [
        Row(
            name,
            stored.record(f"preflight-{name}")["config"],
            stored[f"preflight-{name}"],
            stored[f"released-{name}"],
        )
        for name in names
    ]
    rows.sort(key=lambda row: (row.pair["source"], row.pair["recipe"]["lr"]))
    losses = [row for row in rows if row.pair["bf16_loss"] is not None]
    blocks: list[str | Picture] = [
        "Each row is one published recipe, run with bf16 weights and with an fp32 master copy. "
        "`preflight` got only that recipe. No constant was fitted on these rows, but they are no "
        "blind test. All were known when the estimate was designed, and a miss on `smollm2` led to "
        "separate constants for language models and for new heads. The baseline is commit 11a3736.",
        "- `smollm2`: SmolLM2-135M on GSM8K, five seeds on H100s, not peer-reviewed "
        "(JuiceB0xC0de/bf16-update-realization-in-transformers).\n"
        "- `gpt`: from scratch on Wikipedia, for 20,000 steps (Collage, arXiv 2405.03637). The "
        "recipes are the authors', and the perplexities are **[2nd]**.\n"
        "- `qwen3`: GRPO on GSM8K, from a draft in the fork csgoogle/torchtitan.\n"
        "- `qwen2.5`: GRPO, from areal-project/AReaL's pull request 1634, read as an excerpt.",
        "Only SmolLM2's weights were at hand. Random weights of the same width, with four layers, "
        "stand in for the others.",
        Picture("outside_runs", "Estimated and published gain lost", _figure(losses)),
        _loss_table(losses),
        _never_moved_table([row for row in rows if row.pair["never_moved_share"]]),
        "The two constants of that share were fitted on a finer grid of values after a coarse one "
        "had missed the last row by 0.10.",
        "The runs with rewards have no loss, but show which learning rate trains alike:",
        _lr_table([row for row in rows if row not in losses]),
    ]
    tried = [row for row in losses if stored.names(f"trial-{row.name}")]
    if not tried:
        return Section([*blocks, "`trial` has not been run on these recipes."])
    introduction = (
        "`ulpfreeze trial` at its default length, with one window of GSM8K in a step. For these "
        "rows, the study's command below also needs `--data DIR`."
    )
    return Section([*blocks, introduction, _trial_table(stored, tried)])


def _estimate(row: Row, estimate: Record) -> str:
    low, high = estimate["gain_lost_interval"]
    text = f"{estimate['gain_lost']:.1%} ({low:.1%} to {high:.1%})"
    return text if row.holds(estimate) else f"**{text}: missed**"


def _loss_table(rows: list[Row]) -> str:
    def nats(row: Row) -> str:
        if row.now["loss_gap"] is None:
            return ""
        return "{:.3f} ({:.3f} to {:.3f})".format(
            row.now["loss_gap"], *row.now["loss_gap_interval"]
        )

    header = ["Run", "Gain lost", "Estimated", "Baseline", "Gap in nats", "Estimated"]
    cells = (
        [
            row.name,
            f"{row.gain_lost:.1%}",
            _estimate(row, row.now),
            _estimate(row, row.released),
            f"{row.gap:.3f}",
            nats(row),
        ]
        for row in rows
    )
    return table(header, cells)


def _never_moved_table(rows: list[Row]) -> str:
    cells = (
        [row.name, f"{row.pair['never_moved_share']:.3f}", f"{row.now['never_moved_share']:.3f}"]
        for row in rows
    )
    return table(["Run", "Share that never moved", "Estimated"], cells)


def _lr_table(rows: list[Row]) -> str:
    def published(pair: Record) -> str:
        if pair["retuned_lr"]:
            return f"retuned to {learning_rate(pair['retuned_lr'])} with a master copy"
        rates = dict.fromkeys(map(learning_rate, pair["matching_lrs"]))
        return f"scored like a master copy at {' to '.join(rates)}"

    def cells(row: Row) -> list[str]:
        low, high = map(learning_rate, row.now["equivalent_lr_interval"])
        now, released = (learning_rate(each["equivalent_lr"]) for each in (row.now, row.released))
        lr = learning_rate(row.pair["recipe"]["lr"])
        return [row.name, lr, published(row.pair), f"{now} ({low} to {high})", released]

    return table(
        ["Run", "lr in bf16", "Published", "`equivalent_lr`", "Baseline"], map(cells, rows)
    )


def _trial_table(stored: Stored, rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        cost = stored[f"trial-{row.name}"]["formats"]["bf16"]
        forecast = "{:+.3f} ({:+.3f} to {:+.3f})".format(
            cost["loss_gap"], *cost["loss_gap_interval"]
        )
        return [row.name, f"{row.gap:+.3f}", forecast, f"{cost['short_gap']:+.3f}"]

    return table(["Run", "Gap in nats", "Forecast", "In the proxy runs"], map(cells, rows))


def _figure(rows: list[Row]) -> Figure:
    figure, (panel,) = panels()
    places = np.arange(len(rows))
    for label, shift, colour, estimates in (
        ("estimate", -0.12, "C0", [row.now for row in rows]),
        ("baseline", 0.12, "0.6", [row.released for row in rows]),
    ):
        low, high = np.transpose([each["gain_lost_interval"] for each in estimates])
        panel.hlines(places + shift, low, high, color=colour)
        points = [each["gain_lost"] for each in estimates]
        panel.plot(points, places + shift, "o", color=colour, label=label)
    panel.plot([row.gain_lost for row in rows], places, "k|", ms=20, mew=2, label="published")
    panel.axvline(0, color="0.85", lw=0.8, zorder=0)
    panel.set_xscale("symlog", linthresh=0.01)
    panel.xaxis.set_major_formatter("{x:.0%}")
    panel.set_yticks(places, [row.name for row in rows])
    panel.set(xlabel="gain lost, with its 90% interval", ylim=(len(rows) - 0.5, -0.5))
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure
