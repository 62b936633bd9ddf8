"""The two ways that CD-RGE can freeze: its updates round away, or its probes do."""

from __future__ import annotations

import numpy as np

from papers.section import Picture, Section, panels, table
from papers.stored import Record, Stored

ORDER = 10.1
TITLE = "CD-RGE's two freezes"


def section(stored: Stored) -> Section:
    runs: dict[tuple[float, int], tuple[Record, Record]] = {}
    for name in stored.names("*-bf16"):
        config = stored.record(name)["config"]
        key = config["optimizer_options"]["epsilon"], config["seed"]
        runs[key] = stored[name.replace("bf16", "fp32")], stored[name]
    runs = dict(sorted(runs.items(), key=lambda item: (-item[0][0], item[0][1])))
    first = stored.record("epsilon=0.001-seed=0-bf16")
    config = first["config"]

    figure, (axes,) = panels()
    shown = {epsilon: pair for (epsilon, seed), pair in runs.items() if not seed}
    for epsilon, (_, real) in shown.items():
        label = f"real, epsilon {epsilon:g}: {real['lost_probe_share']:.0%} of probes lost"
        axes.plot(real["measured"]["steps"], real["measured"]["frozen_share"], lw=1.5, label=label)
    for index, (reference, _) in enumerate(shown.values()):
        curve, caption = reference["predicted"]["bf16"], "" if index else "predicted, each epsilon"
        axes.plot(curve["steps"], curve["frozen_share"], "k", lw=0.5, label=caption)
    axes.axhline(0.5, color="0.5", lw=0.8, ls=":")
    axes.set(xlabel="step", ylabel="frozen share")
    axes.legend(fontsize=8, frameon=False)

    header = ["Epsilon", "Seed", "Lost probes", "RMSE of the frozen share", "Freeze step"]
    blocks: list[str | Picture] = [
        "With low-precision weights, [either the update or the probe]"
        "(../docs/gaf-and-zero-order.md#two-ways-to-freeze) can round away. A character-level "
        f"LSTM of {first['result']['parameters']:,} weights trains on "
        f"Shakespeare in bf16, for {config['steps']:,} steps of "
        f"{config['optimizer_options']['probes']} probes, with a learning rate that decays on a "
        f"cosine from {config['lr']} to {config['min_lr']}. In each pair of numbers, the first is "
        "from the fp32 reference run and the second from the bf16 run. Lost probes are counted at "
        "the final weights.",
        Picture("cdrge_freeze", "Frozen shares of the first seed, by the size of a probe", figure),
        table([*header, "Validation loss"], ([*key, *_row(*pair)] for key, pair in runs.items())),
        "Where most probes are lost, the reference run predicts that, but not the frozen share. "
        "Its own probes are not rounded away, so its updates differ from those of the bf16 run.",
    ]
    return Section(blocks)


def _row(reference: Record, real: Record) -> list[str]:
    predicted, measured = reference["predicted"]["bf16"], real["measured"]
    gaps = np.subtract(predicted["frozen_share"], measured["frozen_share"])
    return [
        f"{reference['lost_probe_share']:.1%}, {real['lost_probe_share']:.1%}",
        f"{np.sqrt(np.mean(gaps**2)):.3f}",
        f"{predicted['freeze_step'] or 'none'}, {measured['freeze_step'] or 'none'}",
        f"{reference['final']['val_loss']:.2f}, {real['final']['val_loss']:.2f}",
    ]
