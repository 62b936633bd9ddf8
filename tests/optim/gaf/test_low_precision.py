import pytest
import torch

import ulpfreeze
from tests.optim.gaf.helpers import offer
from ulpfreeze.optim import GAF, LowPrecision

# From 1.5, bf16 loses a step of 0.001 and keeps one of 0.1. The second and fourth are skipped.
STEPS = [
    ([0.1, 0.1], [0.1, 0.1]),
    ([0.1, 0.1], [-0.1, -0.1]),
    ([0.1, 0.001], [0.1, 0.001]),
    ([0.1, 0.1], [-0.1, -0.1]),
]


def start(dtype=torch.float32):
    model = torch.nn.ParameterList([torch.full((2,), 1.5, dtype=dtype)])
    return model, torch.optim.SGD(model.parameters(), lr=1)


def train(model, gaf, outermost):
    for micro in STEPS:
        for vector in micro:
            offer(gaf, list(model), vector)
        outermost.step()


def test_a_recorded_skip_is_idle_and_starts_no_freeze():
    model, optimizer = start()
    gaf = GAF(optimizer)
    with ulpfreeze.record(model, gaf, sample=None) as recording:
        train(model, gaf, gaf)
    result = ulpfreeze.predict(recording)["bf16"]
    assert result.idle_share.tolist() == [0, 1, 0, 1]
    assert result.frozen_share[::2].tolist() == [0, 0.5]
    assert result.freeze_step == 3


@pytest.mark.parametrize(
    ("gaf_outside", "dtype"),
    [(True, torch.float32), (True, torch.bfloat16), (False, torch.float32)],
)
def test_either_nesting_rounds_the_filtered_step(gaf_outside, dtype):
    model, optimizer = start(dtype)
    if gaf_outside:
        outermost = gaf = GAF(LowPrecision(optimizer, "bf16"))
    else:
        outermost = LowPrecision(gaf := GAF(optimizer), "bf16")
    train(model, gaf, outermost)
    assert model[0].tolist() == [1.5 - 26 / 128, 1.5 - 13 / 128]


def test_measured_steps_are_numbered_as_recorded_ones():
    model, optimizer = start()
    gaf = GAF(LowPrecision(optimizer, "bf16"))
    train(model, gaf, gaf)
    result = gaf.optimizer.measured()
    assert result.idle_share.tolist() == [0, 1, 0, 1]
    assert result.freeze_step == 3
