"""Checks that checkpoints form one run: rollbacks, step counts, and tensors that stop training."""

import itertools
import random
import shutil

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from tests.checkpoints.makers import TinyLM, batch, dict_run, hf_model, trainer_run
from tests.checkpoints.oracle import assert_rebuilt
from ulpfreeze import InputError, predict
from ulpfreeze.checkpoints.run import open_run


def cosine(steps):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, steps)


def linear(steps, warmup=0):
    def factor(done):
        return done / warmup if done < warmup else (steps - done) / (steps - warmup)

    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, factor)


def edit(folder, change):
    for path in folder.glob("step_*.pt"):
        saved = torch.load(path, weights_only=False)
        change(saved)
        torch.save(saved, path)


def results(paths):
    result = predict(paths).to_dict()
    return result["evidence"], result["formats"]


@pytest.mark.parametrize(
    "again", [{"max_steps": 16}, {"max_steps": 16, "learning_rate": 1e-4}, {"stop": 16, "seed": 7}]
)
def test_a_rollback_names_the_stale_checkpoints(tmp_path, again):
    settings = {"max_steps": 32, "warmup_steps": 0, "logging_steps": 2}
    trainer_run(tmp_path, hf_model("llama"), stop=24, **settings)
    trainer_run(tmp_path, hf_model("llama"), resume=tmp_path / "checkpoint-8", **settings | again)
    with pytest.raises(InputError, match="stale: checkpoint-20, checkpoint-24"):
        predict(tmp_path)


def test_a_run_that_was_made_longer_is_one_run(tmp_path):
    trainer_run(tmp_path, hf_model("llama"), max_steps=8)
    trainer_run(tmp_path, hf_model("llama"), resume=tmp_path / "checkpoint-8", max_steps=16)
    assert predict(tmp_path).forecast_steps[-1] == 16


@pytest.mark.parametrize("stop", [60, 80, 119])
def test_tensors_that_stop_training_are_idle_from_then(tmp_path, stop):
    model = TinyLM()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = cosine(200)(optimizer)
    for step in range(1, 201):
        optimizer.zero_grad()
        model(batch()).backward()
        optimizer.step()
        scheduler.step()
        if step == stop:
            model.blocks[0].requires_grad_(False)
        if step % 40 == 0:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"step": step}, tmp_path / f"step_{step}.pt")
    prediction = predict(tmp_path)
    result = prediction["bf16"]
    assert prediction.evidence == "optimizer-state" and len(result.steps) == 5
    stopped = result.tensors["blocks.0.1.weight"]
    assert stopped.freeze_step is None or stopped.freeze_step <= stop + 1
    assert (stopped.idle_share[result.steps > stop] == 1).all()
    assert (stopped.idle_share[result.steps <= stop] < 0.1).all()
    assert any(f"step {stop + 1}" in note and "blocks.0" in note for note in prediction.notes)


@pytest.mark.parametrize(
    "count", [lambda s: 4 * s, lambda s: 4 * s - 1, lambda s: 16 * s, lambda s: s // 10]
)
def test_a_saved_step_that_counts_batches_or_epochs(tmp_path, count):
    dict_run(tmp_path, scheduler=cosine(40), steps=40)
    expected = results(tmp_path)
    edit(tmp_path, lambda saved: saved.update(step=count(saved["step"])))
    assert results(tmp_path) == expected
    assert any("optimizer's steps are used" in note for note in predict(tmp_path).notes)


def test_counts_that_fit_no_run_are_refused(tmp_path):
    dict_run(tmp_path, scheduler=cosine(40), steps=40)
    edit(tmp_path, lambda saved: saved.update(step=100 + saved["step"] // 10))
    with pytest.raises(InputError, match=r"not optimizer steps, or .* not from one run"):
        predict(tmp_path)


@pytest.mark.parametrize(("steps", "warmup"), [(40, 0), (50, 0), (40, 5), (100, 8)])
def test_a_fourth_checkpoint_of_a_linear_decay_still_rebuilds_every_step(tmp_path, steps, warmup):
    live = dict_run(tmp_path, scheduler=linear(steps, warmup), steps=40)
    files = [tmp_path / f"step_{step}.pt" for step in (10, 20, 30, 40)]
    assert_rebuilt(open_run(files[:3]), live)
    assert_rebuilt(open_run(files), live)


LEVELS = ["optimizer-state", "optimizer-model", "schedule", "weights-only"]
SCHEDULERS = [
    None,
    cosine(50),
    linear(50),
    linear(60, 15),
    lambda optimizer: lr_scheduler.StepLR(optimizer, 15),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda done: (1 + done) ** -0.5),
]


@pytest.mark.parametrize("seed", range(12))
def test_more_checkpoints_or_names_never_weaken_the_evidence(tmp_path, seed):
    rng, levels = random.Random(seed), LEVELS
    options = {"scheduler": SCHEDULERS[seed % 6], "steps": 50, "save_scheduler": seed < 6}
    dict_run(tmp_path / "plain", **options)
    dict_run(tmp_path / "named", lambda m: torch.optim.AdamW(m.named_parameters(), 1e-3), **options)
    steps = rng.sample(range(10, 51, 10), 5)

    def level(folder, count):
        return levels.index(
            predict([tmp_path / folder / f"step_{step}.pt" for step in steps[:count]]).evidence
        )

    plain = [level("plain", count) for count in range(2, 6)]
    assert plain == sorted(plain, reverse=True)  # the best level is the first
    assert all(level("named", count) <= plain[count - 2] for count in (2, 5))


@pytest.mark.parametrize("seed", range(4))
def test_other_files_and_the_order_of_paths_change_nothing(tmp_path, seed):
    rng = random.Random(seed)
    dict_run(tmp_path, scheduler=SCHEDULERS[seed], steps=40)
    files, expected = sorted(tmp_path.iterdir()), results(tmp_path)
    for order in rng.sample(list(itertools.permutations(files)), 3):
        assert results(order) == expected
    others = [
        lambda: (tmp_path / "events.out.tfevents.17").write_bytes(rng.randbytes(99)),
        lambda: (tmp_path / "config.json").write_text('{"lr": 5}'),
        lambda: (tmp_path / "train_50.log").write_text("step 50"),
        lambda: torch.save({"cpu": torch.get_rng_state()}, tmp_path / "rng_state.pth"),
        lambda: np.save(tmp_path / "losses.npy", np.ones(40)),
        lambda: shutil.copy(files[-1], tmp_path / "last.pt"),
        lambda: (tmp_path / "wandb" / "run-20260101_1200").mkdir(parents=True),
    ]
    for add in rng.sample(others, len(others)):
        add()
        assert results(tmp_path) == expected


@pytest.mark.parametrize("name", ["lost+found", ".snapshot", ".Trash-1000", "private"])
def test_a_folder_that_cannot_be_listed_is_skipped(tmp_path, monkeypatch, name):
    dict_run(tmp_path)
    expected, iterdir = results(tmp_path), type(tmp_path).iterdir
    (tmp_path / name).mkdir(0)

    def refusing(path):  # root may list any folder
        if path.name == name:
            raise PermissionError(13, "Permission denied", str(path))
        return iterdir(path)

    monkeypatch.setattr(type(tmp_path), "iterdir", refusing)
    monkeypatch.setattr("os.access", lambda path, _: not str(path).endswith(name))
    assert results(tmp_path) == expected
