import pickle
import subprocess
import sys

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.optim import lr_scheduler

import ulpfreeze
from tests.callbacks.helpers import (
    SHARE,
    Net,
    examples,
    flat,
    frozen_in_bf16,
    our_warnings,
    scalars,
)
from ulpfreeze.callbacks import LightningCallback


def cosine(optimizer):
    return {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 40), "interval": "step"}


class Hooks:
    def __init__(self, schedule=cosine, lr=2e-3, crash_at=None, overflow_at=()):
        super().__init__()
        self.net, self.weights = Net(), {}
        self.schedule, self.lr, self.crash_at, self.overflow_at = (
            schedule,
            lr,
            crash_at,
            overflow_at,
        )

    def training_step(self, batch, index):
        self.weights.setdefault(self.global_step, flat(self))
        if self.global_step == self.crash_at:
            raise RuntimeError("the machine is gone")
        loss = self.net(**batch)["loss"]
        self.log("loss", loss)
        return loss * torch.inf if self.global_step + 1 in self.overflow_at else loss

    def on_train_end(self):
        self.weights[self.global_step] = flat(self)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        return ([optimizer], [self.schedule(optimizer)]) if self.schedule else optimizer


class Module(Hooks, pl.LightningModule):
    pass


def fit(folder, module, *callbacks, package=pl, resume=None, **options):
    defaults = {
        "max_epochs": 4,
        "accumulate_grad_batches": 2,
        "log_every_n_steps": 4,
        "accelerator": "cpu",
        "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with our_warnings() as messages:
        trainer = package.Trainer(
            default_root_dir=folder, callbacks=list(callbacks), **defaults | options
        )
        trainer.fit(module, torch.utils.data.DataLoader(examples(), 4), ckpt_path=resume)
    return messages


def test_tensorboard_gets_the_true_shares_and_training_is_untouched(tmp_path):
    callback, module = pickle.loads(pickle.dumps(LightningCallback())), Module()
    (message,) = fit(tmp_path / "a", module, callback, precision="bf16-mixed")
    assert "forecast" in message
    assert "not at risk" in message
    w = module.weights
    truth = [frozen_in_bf16(w[t - 1], w[t]) for t in range(1, 41)]
    logged = scalars(tmp_path / "a", SHARE)
    assert list(logged) == list(scalars(tmp_path / "a", "loss")) == list(range(3, 40, 4))
    assert list(logged.values()) == pytest.approx(truth[3::4])
    assert callback.result()["bf16"].steps.tolist() == list(range(1, 41))
    assert callback.result()["bf16"].frozen_share == pytest.approx(truth)
    assert callback.path == tmp_path / "a/lightning_logs/version_0/_ulpfreeze.ulptrace"

    plain = Module()
    fit(tmp_path / "b", plain, precision="bf16-mixed")
    assert flat(plain).tobytes() == flat(module).tobytes()


def test_true_bf16_is_audited_and_at_risk_under_the_other_package_name(tmp_path):
    class Other(Hooks, pytorch_lightning.LightningModule):
        pass

    callback, module = LightningCallback(preflight=False), Other(lr=5e-5)
    options = {"package": pytorch_lightning, "precision": "bf16-true", "logger": False}
    (message,) = fit(tmp_path, module, callback, **options)
    assert "since step 1, rounding to bf16 has left at least 50%" in message
    assert "This run is at risk" in message
    result, w = callback.result(), module.weights
    assert result.kind == "audit"
    assert result["bf16"].frozen_share == pytest.approx(
        [np.mean(w[t - 1] == w[t]) for t in range(1, 41)]
    )


def test_steps_that_the_scaler_skips_keep_their_numbers(tmp_path):
    callback = LightningCallback()
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fit(tmp_path, Module(overflow_at=(1, 8)), callback, plugins=[plugin], max_epochs=2)
    assert callback.result()["bf16"].steps.tolist() == [t for t in range(2, 21) if t != 8]
    assert list(scalars(tmp_path, "loss")) == [3, 7, 11, 15, 19]
    assert list(scalars(tmp_path, SHARE)) == [3, 11, 15, 19]
    assert callback.forecast is not None


def test_a_resumed_run_continues_the_trace_with_no_step_doubled(tmp_path):
    first, resumed = LightningCallback(), LightningCallback()
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "saved")
    crashed, module = Module(crash_at=27), Module()
    with pytest.raises(RuntimeError, match="machine is gone"):
        fit(tmp_path, crashed, first, saver)
    fit(tmp_path, module, resumed, resume=saver.best_model_path)
    assert min(module.weights) == 20
    assert resumed.path == first.path
    w = crashed.weights | module.weights
    for result in (resumed.result(), ulpfreeze.predict(resumed.path)):
        assert result["bf16"].steps.tolist() == list(range(1, 41))
        truth = [frozen_in_bf16(w[t - 1], w[t]) for t in range(1, 41)]
        assert result["bf16"].frozen_share == pytest.approx(truth)
    forecast = resumed.forecast
    assert forecast.forecast_lr == pytest.approx(result.lr[forecast.forecast_steps - 1])


def warm_then_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.01, total_iters=8),
        lr_scheduler.CosineAnnealingLR(optimizer, 32),
    ]
    return {"scheduler": lr_scheduler.SequentialLR(optimizer, parts, [8]), "interval": "step"}


@pytest.mark.parametrize(
    "schedule", [None, warm_then_cosine, lambda o: lr_scheduler.ExponentialLR(o, 0.3)]
)
def test_the_forecast_has_the_learning_rates_that_the_run_uses(tmp_path, schedule):
    callback = LightningCallback(trace=False)
    fit(tmp_path, Module(schedule), callback, logger=False)
    forecast = callback.forecast
    assert forecast.forecast_steps[-1] == 40
    assert forecast.forecast_lr == pytest.approx(callback.result().lr[forecast.forecast_steps - 1])


def test_an_lr_set_by_hand_gets_no_forecast_and_its_warm_up_no_warning(tmp_path):
    class ByHand(Module):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = min(1e-6 * 2**self.global_step, 2e-2)

    callback = LightningCallback()
    assert fit(tmp_path, ByHand(None, lr=1e-6), callback, logger=False) == []
    assert callback.forecast is None
    assert (callback.result()["bf16"].frozen_share[:6] > 0.5).all()


@pytest.mark.slow
def test_each_framework_loads_only_when_used_and_its_absence_names_the_extra():
    script = """
import sys
import ulpfreeze.callbacks
assert not {"torch", "transformers", "lightning"} & set(sys.modules)
sys.modules.update(transformers=None, lightning=None, pytorch_lightning=None)
for name in ulpfreeze.callbacks.__all__:
    try:
        getattr(ulpfreeze.callbacks, name)
    except ImportError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"lightning" extra' in done.stdout
    assert '"trainer" extra' in done.stdout
