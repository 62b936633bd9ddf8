"""A CNN on MNIST."""

from __future__ import annotations

from papers.section import Picture, Section, panels
from papers.stored import Stored
from papers.studies import _pairs

ORDER = 3
TITLE = "A CNN on MNIST"
OPTIMIZERS = {"sgd": "SGD with momentum", "adamw": "AdamW"}


def section(stored: Stored) -> Section:
    size = _pairs.described(stored, "predicted-sgd-seed=0")
    data = stored.record("predicted-sgd-seed=0")["data"]
    figure, axes = panels(2, sharey=True)
    groups: dict[str, list[_pairs.Pair]] = {}
    findings = []
    for panel, (key, name) in zip(axes, OPTIMIZERS.items(), strict=True):
        pairs = _pairs.from_training_runs(stored, key)
        _pairs.draw_shares(panel, pairs)
        panel.set_title(name)
        groups |= {f"{name}, {fmt}": runs for fmt, runs in _pairs.by_format(pairs).items()}
        groups[f"{name}, native bfloat16"] = _pairs.from_training_runs(stored, key, "native")
        findings.append(_pairs.carries_over("cnn", pairs, f"{name}, {size}"))
    blocks: list[str | Picture] = [
        f"Two convolutions and two dense layers under cosine decay: {size}. It trains on "
        f"{data['train']:,} images ({data.get('split', data['name'])}).",
        Picture("cnn", "The first seed's frozen shares", figure),
        _pairs.steps_table(groups, "Run"),
    ]
    return Section(blocks, findings)
