"""Muon on the hidden matrices, beside AdamW on the rest."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

from tests.callbacks.helpers import our_warnings
from tests.checkpoints.makers import TinyLM, Watch, batch
from tests.checkpoints.oracle import frozen
from ulpfreeze import Schedule, predict, preflight, record
from ulpfreeze.callbacks import LightningCallback


def both(model):
    hidden = [p for name, p in model.named_parameters() if p.ndim == 2 and "blocks" in name]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
    return [torch.optim.Muon(hidden, 0.02, nesterov=False), torch.optim.AdamW(rest, 3e-4)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("run"), TinyLM(64)
    optimizers, watch = both(model), Watch(model)
    schedulers = [CosineAnnealingLR(optimizer, 50) for optimizer in optimizers]
    with record(model, optimizers, sample=None) as recording:
        for step in range(1, 41):
            model.zero_grad()
            model(batch()).backward()
            watch.before()
            for each in (*optimizers, *schedulers):
                each.step()
            watch.after()
            if step % 10 == 0:
                saved = {"optimizers": optimizers, "schedulers": schedulers}
                saved = {key: [each.state_dict() for each in parts] for key, parts in saved.items()}
                torch.save(saved | {"model": model.state_dict()}, folder / f"step_{step}.pt")
    return folder, recording, watch.live


@pytest.mark.parametrize("source", [0, 1], ids=["checkpoints", "recording"])
def test_every_tensor_is_counted(run, source):
    prediction, live = predict(run[source]), run[2]
    result = prediction["bf16"]
    assert prediction.evidence == ("optimizer-state", "every-step")[source]
    assert set(result.tensors) == set(live[1])
    for name, tensor in result.tensors.items():
        real = [frozen(*live[step][name]) / tensor.size for step in result.steps]
        np.testing.assert_allclose(tensor.frozen_share, real, atol=0 if source else 0.02)
    assert not result.advice.recommended.startswith("adamw")


def test_preflight_gives_each_optimizer_its_own_tensors(run):
    model, schedule = TinyLM(64), Schedule(0.02, 50)
    real = predict(run[1])["bf16"].tensors
    for options in ({"optimizer": both(model)}, {"optimizer": "muon", "adamw_lr": 3e-4}):
        tensors = preflight(model, schedule, **options)["bf16"].tensors
        for name in ("blocks.0.0.weight", "blocks.0.1.weight"):
            assert abs(tensors[name].delivered_progress - real[name].delivered_progress) < 0.1


def test_one_of_two_optimizers_does_not_call_the_rest_untrained():
    model = TinyLM()
    muon, adamw = both(model)
    with record(model, muon) as recording:
        model(batch()).backward()
        muon.step(), adamw.step()
    assert predict(recording).left_out["wte.weight"] != "not trained"


def test_lightning_warns_of_the_norm_weights_that_adamw_leaves_at_1(tmp_path):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = TinyLM(64), False

        def training_step(self, tokens):
            self.zero_grad()
            self.manual_backward(self.net(tokens))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return both(self)

    module, callback = Module(), LightningCallback()
    options = {"precision": "bf16-true", "accelerator": "cpu", "enable_checkpointing": False}
    trainer = pl.Trainer(default_root_dir=tmp_path, max_epochs=1, callbacks=[callback], **options)
    with our_warnings() as messages:
        trainer.fit(module, torch.utils.data.DataLoader(batch(80), 4))
    assert (module.net.blocks[0][0].weight == 1).all()
    assert any("This run is at risk" in message for message in messages)
    result = callback.result()["bf16"]
    assert result.tensors["net.blocks.0.0.weight"].cause == "rounded away"
    assert result.tensors["net.blocks.0.1.weight"].cause == "moving"
    assert len(result.steps) == 20
