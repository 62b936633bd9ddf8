"""What a cast and a merge lose of real fine-tunings, and how much of a master's copy changes."""

from __future__ import annotations

import numpy as np

from papers.section import Section, table
from papers.stored import Record, Stored

ORDER = 7.7
TITLE = "Lost on the way out"
# By rate: changed at each step, shown at the end, and shown by a stochastic cast. From
# results/summary.md of github.com/Sebastianrodaaa/quantlag.
OUTSIDE = {1e-6: (0.0023, 0.072, 0.999), 3e-6: (0.0052, 0.146, 0.999), 1e-5: (0.0126, 0.329, 1.0)}
ROUNDINGS = ("nearest", "stochastic")


def section(stored: Stored) -> Section:
    records = sorted(stored.records.values(), key=lambda record: record["config"]["lr"])
    config = records[0]["config"]
    gains = ["Run", "Held-out loss: base, fp32", *(f"Gain kept: {each}" for each in ROUNDINGS)]
    copies = ["Rate", "Changed at each step", "Shown at the end", "Shown by a stochastic cast"]
    full = [r for r in records if not r["config"]["lora"] and r["config"]["lr"] in OUTSIDE]
    return Section(
        [
            f"{config['model']} was tuned in fp32 on Shakespeare, for {config['steps']} steps of "
            f"{config['window']} tokens under AdamW, with one seed. [`export`](../docs/export.md) "
            "wrote each result in bf16, and all were judged in float32 arithmetic.",
            table(gains, map(_gains, records)),
            "The bf16 copy of the master follows, as recorded, and then as `preflight` forecast it "
            "and as [quantlag](https://github.com/Sebastianrodaaa/quantlag) reports it. That is "
            "one small, unreviewed study of the same model on other data.",
            table(copies, map(_copies, full)),
        ]
    )


def _gains(record: Record) -> list[str]:
    config, loss = record["config"], record["result"]["loss"]
    kept = ((loss["base"] - loss[each]) / (loss["base"] - loss["fp32"]) for each in ROUNDINGS)
    return [
        f"{'LoRA' if config['lora'] else 'every weight'}, at {config['lr']:g}",
        f"{loss['base']:.3f}, {loss['fp32']:.3f}",
        *(f"{share:.1%}" for share in kept),
    ]


def _copies(record: Record) -> list[str]:
    lr, result = record["config"]["lr"], record["result"]
    ours, (changed, shown, stochastic) = (result["recorded"], result["preflight"]), OUTSIDE[lr]
    shares = *(np.mean(each["changed_share"]) for each in ours), changed
    return [
        f"{lr:g}",
        "{:.2%} (preflight {:.2%}, quantlag {:.2%})".format(*shares),
        "{:.3f} ({:.3f}, {:.3f})".format(*(each["shown_share"] for each in ours), shown),
        f"{result['stochastic']['delivered_progress']:.3f} (quantlag {stochastic:.3f})",
    ]
