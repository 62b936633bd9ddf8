import argparse
import pathlib
import shutil

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from tests.checkpoints.makers import (
    TinyLM,
    Watch,
    batch,
    lightning_run,
    nanogpt_run,
    ranks_run,
)
from tests.checkpoints.oracle import assert_predicted, assert_rebuilt
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError


@pytest.mark.parametrize("old_warmup", [False, True])
def test_nanogpt(tmp_path, old_warmup):
    live = nanogpt_run(tmp_path, old_warmup=old_warmup)
    (tmp_path / "train.bin").write_bytes(np.arange(99, dtype=np.uint16).tobytes())
    run = open_run([tmp_path])
    assert_rebuilt(run, live)
    assert run.checkpoints[0].left_out == {
        "lm_head.weight": "tied to wte.weight",
        "wave": "not trained",
    }
    assert run.schedule.steps == 40
    for step in (10, 20, 40):
        assert_rebuilt(open_run([tmp_path / f"ckpt_{step}.pt"]), live)


def test_an_lr_set_by_the_loop_is_not_mistaken_for_a_constant(tmp_path):
    nanogpt_run(tmp_path, steps=20)
    torch.save(torch.load(tmp_path / "ckpt_10.pt") | {"config": {}}, tmp_path / "ckpt_10.pt")
    assert not open_run([tmp_path / "ckpt_10.pt"]).checkpoints[0].last_updates


def test_nanogpt_at_the_end_of_a_warm_up_of_unknown_form(tmp_path):
    nanogpt_run(tmp_path, warmup=10)
    assert [c.step for c in open_run([tmp_path]).checkpoints if c.last_updates] == [20, 30, 40]


@pytest.mark.parametrize(
    ("scheduler", "interval"),
    [
        (None, "step"),
        (lambda o: lr_scheduler.OneCycleLR(o, 1e-2, total_steps=18), "step"),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 3), "epoch"),
        (lambda o: lr_scheduler.StepLR(o, 1, 0.3), "epoch"),
    ],
)
def test_lightning(tmp_path, scheduler, interval):
    pytest.importorskip("lightning")
    folder = tmp_path / "lightning_logs" / "version_0" / "checkpoints"
    odd = {"args": argparse.Namespace(a=1), "data": pathlib.Path("x"), "lr": np.float64(1e-3)}
    live = lightning_run(folder, scheduler, interval=interval, every=3, hparams=odd)
    run = open_run([tmp_path])
    assert [checkpoint.step for checkpoint in run.checkpoints] == [3, 6, 9, 12, 15, 18]
    assert_rebuilt(run, live)
    assert_predicted(tmp_path, live)
    assert "last.ckpt" in " ".join(run.notes)
    for checkpoint in run.checkpoints:
        used = checkpoint.last_updates["net.wte.weight"].lr
        assert run.schedule.rates(checkpoint.step) == pytest.approx(used)
        assert_rebuilt(open_run([checkpoint.path]), live)


def test_lightning_with_two_optimizers(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.a, self.b = TinyLM(8), TinyLM(12)
            self.automatic_optimization = False

        def training_step(self, tokens):
            self.zero_grad()
            self.manual_backward(self.a(tokens) + self.b(tokens))
            watch.before()
            for optimizer in self.optimizers():
                optimizer.step()
            watch.after()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            a, b = torch.optim.Adam(self.a.parameters()), torch.optim.AdamW(self.b.parameters())
            return [a, b], [lr_scheduler.CosineAnnealingLR(b, 9)]

    module = Module()
    watch = Watch(module)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[saver], logger=False)
    trainer.fit(module, torch.utils.data.DataLoader(batch(16), batch_size=4))
    run = open_run([tmp_path])
    assert [checkpoint.step for checkpoint in run.checkpoints] == [4, 8]
    assert_rebuilt(run, watch.live)


@pytest.fixture(scope="module")
def distributed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    return folder, ranks_run(folder, "fsdp")


@pytest.mark.parametrize("form", ["named", "flat", "numbered"])
@pytest.mark.slow
def test_dcp_from_two_ranks(distributed, form):
    folder, live = distributed
    assert len(list((folder / form / "step-4").glob("*.distcp"))) == 2
    run = open_run([folder / form])
    assert [checkpoint.step for checkpoint in run.checkpoints] == [4, 8]
    assert_rebuilt(run, live)
    assert_rebuilt(open_run([folder / form / "step-4"]), live)
    assert_predicted(folder / form, live)


@pytest.mark.parametrize("form", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
@pytest.mark.slow
def test_the_folders_that_trainer_has_accelerate_write_under_fsdp(distributed, form):
    folder, live = distributed
    assert_rebuilt(open_run([folder / form]), live)


def test_damaged_dcp(distributed, tmp_path):
    folder = shutil.copytree(distributed[0] / "named" / "step-4", tmp_path / "step-4")
    index, shard = folder / ".metadata", folder / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"__1_0\.distcp is truncated"):
        open_run([folder])
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    shutil.copy(distributed[0] / "named" / "step-4" / shard.name, shard)
    with pytest.raises(InputError, match="outside its folder"):
        open_run([folder])
    index.unlink()
    with pytest.raises(InputError, match=r"no \.metadata"):
        open_run([folder])
