"""`use_gaf` in the real trainers, against a plain loop."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from tests.callbacks.helpers import Net, examples, flat
from tests.callbacks.test_trainer import trainer_for
from ulpfreeze import InputError
from ulpfreeze.callbacks import use_gaf
from ulpfreeze.optim import GAF

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
THRESHOLD, CLIP = 0.8, 0.3


class BatchRecordingNet(Net):
    def __init__(self):
        super().__init__()
        self.layers[2].p, self.seen = 0.0, []

    def forward(self, x, labels):
        self.seen.append({"x": x, "labels": labels})
        return super().forward(x, labels)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def assert_equals_a_plain_loop(model, gaf, micro_batches):
    reference = BatchRecordingNet()
    alone = GAF(sgd(reference), THRESHOLD, max_norm=CLIP)
    for start in range(0, len(model.seen) - micro_batches + 1, micro_batches):
        for batch in model.seen[start : start + micro_batches]:
            reference(**batch)["loss"].backward()
            alone.accumulate()
        alone.step()
    assert 0 < alone.skipped < len(alone.history)
    assert gaf.history[: len(alone.history)] == pytest.approx(alone.history, abs=1e-4)
    assert flat(model) == pytest.approx(flat(reference), abs=1e-5)


@pytest.mark.parametrize("wrapped", [False, True])
def test_in_trainer(tmp_path, wrapped):
    model = BatchRecordingNet()
    options = {"lr_scheduler_type": "constant", "gradient_accumulation_steps": 2, "max_steps": 20}
    optimizer = GAF(sgd(model), THRESHOLD) if wrapped else sgd(model)
    trainer = trainer_for(tmp_path, model=model, optimizer=optimizer, max_grad_norm=CLIP, **options)
    filtering = use_gaf(trainer, THRESHOLD)
    trainer.train()
    assert_equals_a_plain_loop(model, filtering.gaf, 2)


@pytest.mark.parametrize("wrapped", [False, True])
def test_in_lightning_with_an_odd_last_batch(wrapped):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = BatchRecordingNet()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return GAF(sgd(self), THRESHOLD) if wrapped else sgd(self)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=3, gradient_clip_val=CLIP, accelerator="cpu", **quiet
    )
    filtering = use_gaf(trainer, THRESHOLD)
    trainer.fit(module := Module(), DataLoader(examples(8 * 31), 8))
    assert_equals_a_plain_loop(module.net, filtering.gaf, 3)
    assert len(filtering.gaf.history) == 11


def test_unsupported_setups_are_refused_with_the_cause(tmp_path):
    with pytest.raises(InputError, match="gradient_accumulation_steps to 2"):
        use_gaf(trainer_for(tmp_path, gradient_accumulation_steps=1))
    with pytest.raises(InputError, match="accumulate_grad_batches to 2"):
        use_gaf(lightning.Trainer(logger=False, accelerator="cpu"))
    with pytest.raises(InputError, match="not pivot"):
        use_gaf(trainer_for(tmp_path), pivot="random")
