"""A trainer trains after a trial as it would have without one."""

import copy

import pytest
import torch

from tests.setups.helpers import tiny_llama
from tests.trials.test_trainer_and_command import trainer as plain_trainer
from ulpfreeze import InputError, preflight, trial

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
WORDS = ["to be or", "not to be", "that is the", "question to"] * 2


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), "float32")


def trl_trainer(name, llama, folder, columns, **keywords):
    arguments = getattr(trl, f"{name}Config")(
        str(folder),
        max_steps=6,
        learning_rate=1e-2,
        logging_steps=3,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict(columns)
    return getattr(trl, f"{name}Trainer")(
        llama, args=arguments, train_dataset=data, eval_dataset=data, **keywords
    )


def logs_of_training(trainer):
    trainer.train()
    return trainer.state.log_history[:-1]  # the last entry holds the wall time


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("SFT", {"text": WORDS}),
        ("DPO", {"prompt": WORDS, "chosen": [" yes"] * 8, "rejected": [" no"] * 8}),
    ],
)
def test_a_trial_leaves_nothing_in_trl_metrics(name, columns, llama, tmp_path):
    tried, fresh = (trl_trainer(name, llama, tmp_path, columns) for _ in range(2))
    trial(tried)
    assert tried._metrics == {"train": {}, "eval": {}}
    assert tried.accelerator._dataloaders == []
    assert logs_of_training(tried) == logs_of_training(fresh)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_trainer_that_generates_its_data_is_refused(name, llama, tmp_path):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    trainer = trl_trainer(name, llama, tmp_path, {"prompt": WORDS}, reward_funcs=length)
    with pytest.raises(InputError, match=f"{name}Trainer trains on text that it generates"):
        trial(trainer)


class Counting(transformers.Trainer):
    def compute_loss(self, model, inputs, **keywords):
        loss = super().compute_loss(model, inputs, **keywords)
        self.seen["losses"].append(loss.item())
        self.total += loss.item()
        self.log({"calls": len(self.seen["losses"])})
        if len(self.seen["losses"]) == self.interrupt_at:
            raise KeyboardInterrupt
        return loss * (1 + len(self.seen["losses"]) / 100)

    def training_step(self, *arguments):
        return super().training_step(*arguments)


class Noisy:
    def __init__(self):
        self.generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(0)
        batch = transformers.default_data_collator(rows)
        return batch | {"x": batch["x"] + torch.randn(8, generator=self.generator) / 100}


@pytest.mark.parametrize("interrupt_at", [None, 20])
def test_subclass_state_collator_and_loggers_are_unchanged(interrupt_at, tmp_path, capsys):
    trainer = plain_trainer(tmp_path, max_steps=12, learning_rate=1e-2)
    trainer.__class__, trainer.data_collator, trainer.interrupt_at = Counting, Noisy(), interrupt_at
    trainer.seen, trainer.total = {"losses": []}, torch.zeros(())
    state = copy.deepcopy(trainer.state)
    if interrupt_at:
        with pytest.raises(KeyboardInterrupt):
            trial(trainer)
    else:
        result = trial(trainer, formats="m23")
        assert result["m23"].training_loss == pytest.approx(result.training_loss, rel=1e-4)
        assert "Counting has its own training_step" in result.notes[0]
    assert (trainer.seen, trainer.total, trainer.state) == ({"losses": []}, 0, state)
    assert trainer.data_collator.generator is None
    assert "calls" not in capsys.readouterr().out


def test_counting_a_trainers_steps_leaves_no_loader_in_its_accelerator(tmp_path):
    trainer = plain_trainer(tmp_path, max_steps=-1)
    preflight(trainer)
    assert trainer.accelerator._dataloaders == []
