"""Small tanh networks, with weights rounded to a range of mantissa lengths."""

from __future__ import annotations

from papers.section import Picture, Section, panels, spread, table
from papers.stored import Stored
from papers.studies import _pairs
from ulpfreeze.report.words import count

ORDER = 2
TITLE = "Small tanh networks"


def section(stored: Stored) -> Section:
    config = stored.record("measured")["config"]
    pairs = _pairs.from_grid(stored, "predicted", "measured")
    first, last = config["formats"][0], config["formats"][-1]
    setting = (
        f"{first} to {last} ({2 ** (_pairs.bits(last) - _pairs.bits(first))}x), "
        f"{config['steps']:,} steps, {count(config['seeds'], 'seed')}"
    )
    figure, axes = panels(2)
    _pairs.draw_against_bits(axes[0], {"predicted": pairs}, "freeze_step", "freeze step")
    axes[0].set_yscale("log")
    _pairs.draw_shares(axes[1], [p for p in pairs if _pairs.bits(p.format) % 2 == 0])
    rows = [
        [
            fmt,
            spread(pair.measured["freeze_step"] for pair in group),
            spread(_pairs.absolute_errors(group)),
            _pairs.coverage(group),
            spread((pair.rmse for pair in group), ".3f"),
            _pairs.final_loss_ratios(group),
        ]
        for fmt, group in _pairs.by_format(pairs).items()
    ]
    relative = [abs(p.error) / p.measured["freeze_step"] for p in pairs if p.error is not None]
    blocks: list[str | Picture] = [
        f"A student network of {config['student']} tanh units learns to imitate a teacher of "
        f"{config['teacher']} on {config['examples']:,} Gaussian examples, by full-batch gradient "
        "descent at a constant learning rate. The arithmetic is float64, and only the weights are "
        f"rounded: {setting}.",
        Picture("tanh_networks", "Freeze steps, and the first seed's frozen shares", figure),
        table(
            [
                "Format",
                "Real step",
                "Error",
                "Interval held",
                "Curve RMSE",
                "Predicted / real final loss",
            ],
            rows,
        ),
        f"As a share of the real freeze step, the error is {spread(relative, '.1%')}. Without "
        "learning rate decay, the frozen share rises slowly, so a small gap between two curves "
        "amounts to many steps. The final loss is predicted as in the regression, without "
        "feedback.",
    ]
    return Section(blocks, [_pairs.carries_over("emulator", pairs, setting)])
