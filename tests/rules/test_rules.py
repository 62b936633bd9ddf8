import numpy as np
import pytest
import torch

from tests.forecast.helpers import SCHEDULE, assert_counted, noise_run
from ulpfreeze import predict, rules
from ulpfreeze.rules.base import LastUpdate, ParamGroup, UpdateRule
from ulpfreeze.support.arrays import LazyTensor


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "Adam") for kind in (torch.optim.Adam, torch.optim.AdamW)),
        (torch.optim.SGD, "SGD"),
        (torch.optim.RMSprop, "RMSprop"),
        *((kind, rules.UNKNOWN.name) for kind in (torch.optim.RAdam, torch.optim.NAdam)),
    ],
)
def test_a_group_has_the_same_rule_saved_and_live(kind, name):
    p = torch.nn.Parameter(torch.ones(2))
    p.grad, optimizer = torch.ones(2), kind([p])
    optimizer.step()
    (options,) = optimizer.state_dict()["param_groups"]
    assert rules.rule_for(ParamGroup(options, state_keys=set(optimizer.state[p]))).name == name
    assert rules.rule_for(ParamGroup(options, optimizer_type=kind)).name == name


def test_adams_typical_size_is_that_of_torchs_updates_on_noise():
    p, sizes = torch.nn.Parameter(torch.zeros(20_000)), []
    optimizer, generator = torch.optim.Adam([p], 1.0), torch.Generator().manual_seed(0)
    for _ in range(60):
        p.data.zero_()
        p.grad = torch.randn(p.shape, generator=generator)
        optimizer.step()
        sizes.append(p.detach().square().mean().sqrt().item())
    np.testing.assert_allclose(rules.ADAM.update_size(np.arange(1, 61), 0.9, 0.0), sizes, rtol=0.03)


class NormalizedMomentum(torch.optim.Optimizer):
    """Not elementwise: each step has the same norm."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1.0, "step_norm": 20.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                buffer = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
                buffer.lerp_(p.grad, 0.1)
                p.sub_(buffer / buffer.norm() * group["step_norm"], alpha=group["lr"])


class NormalizedMomentumRule(UpdateRule):
    def owns(self, group):
        return "step_norm" in group.options

    def why_not_rebuildable(self, group):
        return None

    def last_update(self, group, state, lr, momentum):
        buffer, norm = state["momentum_buffer"], np.float32(group.options["step_norm"])
        direction = LazyTensor(
            buffer.shape, buffer.dtype, lambda: buffer.read() / np.linalg.norm(buffer.read()) * norm
        )
        return LastUpdate(self, direction, None, lr, (0.9, 0.0))


def test_a_new_rule_needs_only_its_registration(tmp_path, monkeypatch):
    run = noise_run(tmp_path, optimizer=NormalizedMomentum)
    assert predict(run.files("state"), schedule=SCHEDULE).evidence == "schedule"
    monkeypatch.setattr(rules, "RULES", (NormalizedMomentumRule(), *rules.RULES))
    prediction = predict(run.files("state"), schedule=SCHEDULE)
    assert prediction.evidence == "optimizer-state"
    assert_counted(prediction, run)
