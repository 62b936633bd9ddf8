import numpy as np
import pytest
import torch

from tests.analytic.oracle import nearest
from ulpfreeze import analytic
from ulpfreeze.analytic import Schedule

SCHEDULES = [
    Schedule(1e-3, steps, kind, warmup, floor)
    for kind in ("cosine", "linear", "wsd", "exponential", "constant")
    for steps, warmup in [(1000, 0), (997, 100), (50, 45), (10, 10), (10, 9), (2, 1), (1, 0)]
    for floor in (0, 1e-4, 1e-3)
    if (kind, floor) not in [("exponential", 0), ("constant", 1e-4)]
] + [
    Schedule(1e-3, 500, "wsd", 20, decay_steps=33),
    Schedule.from_points([1, 20, 60, 80, 100], [0, 1e-3, 1e-5, 5e-4, 0], total_steps=110),
    Schedule.from_points([1, 50], [1e-3, 2e-4]),
]


def test_the_closed_forms_match_a_search_of_every_steps_lr():
    critical = np.r_[0, np.geomspace(1.1e-9, 2e-3, 40), np.arange(1, 11) * 1e-4, np.inf]
    for schedule in SCHEDULES:
        steps = np.arange(1, schedule.steps + 1)
        lrs = schedule.rates(steps)
        expected = []
        for limit in critical:
            moving = steps[lrs > limit * (1 + 1e-13)]
            later = steps[(steps > moving.max(initial=0)) & (lrs > 0)]
            window = (moving[0], moving[-1]) if moving.size else (np.nan, np.nan)
            expected.append((later[0] if later.size else np.inf, *window))
        got = analytic.freeze_step(schedule, critical), *analytic.moving_window(schedule, critical)
        np.testing.assert_array_equal(np.transpose(got), expected, err_msg=repr(schedule))


@pytest.mark.parametrize(
    ("kind", "scheduler"),
    [
        ("cosine", lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 200, eta_min=2e-4)),
        ("linear", lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0.01, 200)),
        ("exponential", lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.01 ** (1 / 200))),
    ],
)
def test_the_freeze_step_of_a_weight_under_torchs_schedulers(kind, scheduler):
    weight = torch.full((1,), 1.5, dtype=torch.float64)
    optimizer = torch.optim.SGD([weight], lr=0.02)
    schedule, last_move = scheduler(optimizer), 0
    for step in range(1, 201):
        before, weight.grad = weight.item(), torch.full_like(weight, (-1) ** step)
        optimizer.step()
        schedule.step()
        weight.fill_(float(nearest(weight.item(), "bf16")))
        last_move = step if weight.item() != before else last_move
    same = Schedule(0.02, 200, kind, min_lr=2e-4)
    assert analytic.freeze_step(same, analytic.critical_lr(1.5)) == last_move + 1
