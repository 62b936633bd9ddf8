"""What casting or merging loses of real fine-tunings, and how much a low-precision copy changes."""

from __future__ import annotations

import numpy as np

from papers.section import Section, table
from papers.stored import Record, Stored

ORDER = 7.7
TITLE = "Lost on the way out"
# By learning rate: the share of weights changed at each step, the share of the displacement shown
# at the end, and that shown by a stochastic cast. From results/summary.md of
# github.com/Sebastianrodaaa/quantlag.
QUANTLAG = {1e-6: (0.0023, 0.072, 0.999), 3e-6: (0.0052, 0.146, 0.999), 1e-5: (0.0126, 0.329, 1.0)}
ROUNDINGS = ("nearest", "stochastic")


def section(stored: Stored) -> Section:
    records = sorted(stored.records.values(), key=lambda record: record["config"]["lr"])
    config = records[0]["config"]
    loss_header = ["Run", "Held-out loss: base, fp32"]
    loss_header += [f"Loss improvement kept: {rounding}" for rounding in ROUNDINGS]
    copy_header = ["Learning rate", "Weights changed at each step", "Displacement shown at the end"]
    copy_header += ["Displacement shown by a stochastic cast"]
    full = [r for r in records if not r["config"]["lora"] and r["config"]["lr"] in QUANTLAG]
    return Section(
        [
            f"{config['model']} was fine-tuned in fp32 on Shakespeare, for {config['steps']} steps "
            f"of {config['window']} tokens under AdamW, with one seed. "
            "[`export`](../docs/shipping.md#export) wrote each result in bf16, and all were "
            "evaluated in float32 arithmetic.",
            table(loss_header, map(_loss_row, records)),
            "The next table is for [the bf16 copy of the master weights]"
            "(../docs/shipping.md#the-low-precision-copy-of-a-master). Each cell has the measured "
            "value, and in brackets what `preflight` forecast and what "
            "[quantlag](https://github.com/Sebastianrodaaa/quantlag) reports. That is "
            "one small, unreviewed study of the same model on other data.",
            table(copy_header, map(_copy_row, full)),
        ]
    )


def _loss_row(record: Record) -> list[str]:
    config, loss = record["config"], record["result"]["loss"]
    kept = ((loss["base"] - loss[each]) / (loss["base"] - loss["fp32"]) for each in ROUNDINGS)
    return [
        f"{'LoRA' if config['lora'] else 'every weight'}, at {config['lr']:g}",
        f"{loss['base']:.3f}, {loss['fp32']:.3f}",
        *(f"{share:.1%}" for share in kept),
    ]


def _copy_row(record: Record) -> list[str]:
    lr, result = record["config"]["lr"], record["result"]
    ours, (changed, shown, stochastic) = (result["recorded"], result["preflight"]), QUANTLAG[lr]
    shares = *(np.mean(each["changed_share"]) for each in ours), changed
    return [
        f"{lr:g}",
        "{:.2%} (preflight {:.2%}, quantlag {:.2%})".format(*shares),
        "{:.3f} ({:.3f}, {:.3f})".format(*(each["shown_share"] for each in ours), shown),
        f"{result['stochastic']['delivered_progress']:.3f} (quantlag {stochastic:.3f})",
    ]
