"""Frozen-feature regression."""

from __future__ import annotations

from papers.section import Picture, Section, panels, spread, table
from papers.stored import Stored
from papers.studies import _pairs
from ulpfreeze.report.words import count

ORDER = 1
TITLE = "Frozen-feature regression"


def section(stored: Stored) -> Section:
    config = stored.record("measured-whitened")["config"]
    white = _pairs.from_grid(stored, "predicted-whitened", "measured-whitened")
    closed = _pairs.from_grid(stored, "closed-form-whitened", "measured-whitened")
    correlated = _pairs.from_grid(stored, "predicted-correlated", "measured-correlated")
    setting = (
        f"{config['features']} features, {config['formats'][0]} to {config['formats'][-1]}, "
        f"{config['steps']:,} steps, {count(config['seeds'], 'seed')}"
    )
    figure, axes = panels(2, 2, sharex=True)
    kinds = {
        "whitened": {"replay": white, "closed form": closed},
        "correlated": {"replay": correlated},
    }
    for column, (kind, series) in enumerate(kinds.items()):
        _pairs.draw_against_bits(axes[column], series, "freeze_step", "freeze step")
        _pairs.draw_against_bits(axes[2 + column], series, "loss", "loss floor")
        axes[column].set(title=f"{kind} features", xlabel="")
        axes[2 + column].set_yscale("log")
    rows = [
        [
            kind,
            name,
            spread((p.error for p in pairs), "+g"),
            _pairs.coverage(pairs) if name == "replay" else "",
            _pairs.final_loss_ratios(pairs),
        ]
        for kind, series in kinds.items()
        for name, pairs in series.items()
    ]
    blocks: list[str | Picture] = [
        "Full-batch gradient descent in float64 fits a linear head from a random, frozen tanh "
        f"layer to MNIST's one-hot labels ({setting}). The loss is the excess over the "
        "least-squares minimum, and the *loss floor* is its final value. With whitened features, "
        "each weight minimizes an independent quadratic, which is the case covered by "
        "[the closed form](../docs/formulas.md#gradient-descent-on-a-quadratic).",
        Picture("regression", "Freeze step and loss floor against mantissa length", figure),
        table(
            [
                "Features",
                "Prediction",
                "Predicted minus real step",
                "Interval held",
                "Predicted / real loss floor",
            ],
            rows,
        ),
        "The replay predicts the loss floor by keeping each weight where the replay last moves it. "
        "That leaves out feedback: with correlated features, the weights that still move make up "
        "for the frozen ones. The freeze interval allows for an error in the frozen share, not for "
        "a shift in time, so on a curve this steep it is narrower than the error.",
    ]
    return Section(blocks, [_pairs.carries_over("regression", white + correlated, setting)])
