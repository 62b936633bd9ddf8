"""The advice that is printed for each outcome of a trial."""

import numpy as np
import pytest

from ulpfreeze.results.trial import Cost, Trial

GAIN_LOST = {"none": 0.001, "minor": 0.02, "severe": 0.3, "undetermined": 0.01}


def cost(harm, diverged=False, **fixes):
    lost = None if diverged else GAIN_LOST[harm]
    interval = None if diverged else (0.9 * lost, 1.1 * lost)
    return Cost(
        harm=harm,
        loss_gap=lost,
        loss_gap_interval=interval,
        gain_lost=lost,
        gain_lost_interval=interval,
        short_gap=lost,
        training_loss=np.ones(2),
        held_out_loss=np.ones(2),
        fixes={name: cost(remaining) for name, remaining in fixes.items()} or None,
    )


def printed(format_name, format_cost, is_adamw=True):
    trial = Trial(
        formats={format_name: format_cost},
        steps=12,
        trial_steps=2,
        steps_taken=4,
        fair=True,
        shortfall=1.0,
        gain=1.0,
        real_steps=np.array([6, 12]),
        evaluated_steps=np.array([0, 2]),
        training_loss=np.ones(2),
        held_out_loss=np.array([2.0, 1.0]),
        trainer="loop",
        is_adamw=is_adamw,
    )
    return " ".join(str(trial).split())


@pytest.mark.parametrize(
    ("format_cost", "advice", "has_code"),
    [
        (cost("none"), "Nothing to change.", False),
        (cost("severe", diverged=True), "use a format with a wider range", False),
        (cost("undetermined"), "run a longer trial", False),
        (cost("severe"), "To test this fix first, use `ulpfreeze trial --fix stochastic`", True),
        (cost("severe", stochastic="minor", kahan="none"), "use Kahan summation, which", True),
        (cost("severe", master="none"), "use the fix master, which", False),
        (cost("severe", stochastic="minor"), "keep fp32 master weights, since", False),
    ],
)
def test_each_outcome_gets_its_advice(format_cost, advice, has_code):
    text = printed("bf16", format_cost)
    assert advice in text
    assert ("ulpfreeze.fix(" in text) == has_code


def test_the_code_wraps_the_optimizer_for_a_format_that_torch_cannot_train_in():
    text = printed("e5m2", cost("severe"))
    assert 'LowPrecision(optimizer, "e5m2", rounding="stochastic")' in text
