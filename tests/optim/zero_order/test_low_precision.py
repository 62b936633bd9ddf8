import pytest
import torch

import ulpfreeze
from tests.optim.gaf.helpers import batches, flat, network
from ulpfreeze.errors import InputError
from ulpfreeze.optim import CDRGE, LowPrecision, probe_freeze


def test_emulated_bf16_gives_the_probes_and_weights_of_native_bf16():
    start = torch.randn(500, generator=torch.Generator().manual_seed(0))

    def run(native):
        w, seen = start.to(torch.bfloat16 if native else torch.float32, copy=True), []
        optimizer = CDRGE([w.requires_grad_()], 0.01, 1e-3, probes=4)
        optimizer = optimizer if native else LowPrecision(optimizer, "bf16")
        for _ in range(3):
            optimizer.step(lambda: seen.append(w.double()) or seen[-1].square().sum())
        return torch.stack([*seen, w.double()])

    emulated = run(native=False)
    assert torch.equal(emulated, run(native=True))
    lost = (emulated[0] == emulated[1]).double().mean()
    assert 0 < lost == probe_freeze(start, "bf16", 1e-3).lost_share


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(("kept", "moves"), [([], False), (["*.bias"], True)])
def test_probes_that_all_round_away_give_no_update(batch, kept, moves):
    model, (inputs, _) = network(), batches(1, 1)[0][0]
    inner = CDRGE(model.parameters(), 1.0, 1e-6, probes=8, batch=batch, model=model)
    optimizer = LowPrecision(inner, "bf16", keep_fp32=kept, model=model)
    before = flat(model.parameters())
    optimizer.step(lambda: model(inputs).double().square().sum())
    assert torch.equal(flat(model.parameters()), before) != moves


def test_a_recording_sees_updates_and_not_probes():
    model = torch.nn.ParameterList([torch.tensor([1.5], dtype=torch.float64)])
    optimizer = CDRGE(model.parameters(), 1.0, 0.25, probes=2)
    with ulpfreeze.record(model, optimizer, sample=None) as recording:
        for slope in (0.1, 0.001):
            optimizer.step(lambda slope=slope: slope * model[0])
    assert ulpfreeze.predict(recording)["bf16"].frozen_share.tolist() == [0, 1]


def test_native_bf16_under_low_precision_is_refused():
    with pytest.raises(InputError, match="float32 parameters"):
        LowPrecision(CDRGE(network().bfloat16().parameters(), 0.1), "bf16")
