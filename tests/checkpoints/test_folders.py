"""Which files make up a run, and in what order."""

import os
import shutil

import numpy as np
import pytest
import torch

from tests.checkpoints.makers import dict_run
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError


def save(path, size=3, **extras):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": {"w": torch.randn(size)}, **extras}, path)


def steps(*paths, **options):
    return [checkpoint.step for checkpoint in open_run(paths, **options).checkpoints]


@pytest.mark.parametrize(
    "pattern",
    [
        "step_{}.pt",
        "{:05}.pth",
        "w{}.pt",
        "gpt2_step_{}.pt",
        "gpt2-124m-{}-seed7.pt",
        "epoch=1-step={}-val_loss=0.25.ckpt",
        "epoch3_iter{}-v1.ckpt",
        "run2_{}_lr3e-4.bin",
        "checkpoint-{}/pytorch_model.bin",
        "step{}/anything.pt",
        "checkpoints/model_{}.pth.tar",
    ],
)
def test_steps_in_names(tmp_path, pattern):
    for step in (10, 9, 100, 0):
        save(tmp_path / pattern.format(step))
    assert steps(tmp_path) == [0, 9, 10, 100]


@pytest.mark.parametrize(
    ("name", "step"),
    [("gpt2.pt", None), ("resnet-50.pt", None), ("model_epoch_3.pt", None), ("step_5k.pt", 5000)],
)
def test_a_lone_file(tmp_path, name, step):
    save(tmp_path / name)
    assert steps(tmp_path / name) == steps(tmp_path) == [step]


def test_a_saved_step_is_preferred_to_the_number_in_the_name(tmp_path):
    save(tmp_path / "ckpt_1.pt", global_step=700)
    save(tmp_path / "ckpt_2.pt", global_step=300)
    assert steps(*tmp_path.iterdir()) == [300, 700]


def test_a_saved_loop_index_is_corrected_by_the_optimizers_count(tmp_path):
    dict_run(tmp_path, steps=10)
    torch.save(torch.load(tmp_path / "step_10.pt") | {"step": 9}, tmp_path / "step_10.pt")
    assert steps(tmp_path) == [10]


@pytest.mark.parametrize("pattern", ["epoch_{}.pt", "ckpt_{}.pt"])
def test_epochs_are_not_steps(tmp_path, pattern):
    for epoch in (1, 2):
        save(tmp_path / pattern.format(epoch), epoch=epoch)
    with pytest.raises(InputError, match="count epochs"):
        open_run([tmp_path])


def test_stray_files_and_duplicates_are_skipped(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"step_{step}.pt", step=step)
    shutil.copy(tmp_path / "step_2.pt", tmp_path / "last.pt")
    save(tmp_path / "best.pt")
    torch.save({"note": "hello"}, tmp_path / "meta.pt")
    np.save(tmp_path / "losses.npy", np.ones(7))
    for name in ("run.ulptrace", "trace.bin", "notes.txt", "._step_1.pt"):
        (tmp_path / name).write_bytes(b"ULPTRACE....")
    (tmp_path / "logs").mkdir()
    run = open_run([tmp_path])
    assert [checkpoint.path.name for checkpoint in run.checkpoints] == ["step_1.pt", "step_2.pt"]
    assert all(name in " ".join(run.notes) for name in ("last.pt", "best.pt", "meta.pt"))


def test_a_numbered_file_with_other_tensors_is_skipped(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"step_{step}.pt")
    np.save(tmp_path / "samples_step_2.npy", np.ones(7))
    assert steps(tmp_path) == [1, 2, 3]


def test_two_runs_are_not_mixed(tmp_path):
    for name in ("a/step_1.pt", "a/step_2.pt", "b/step_2.pt"):
        save(tmp_path / name)
    with pytest.raises(InputError, match="several runs"):
        open_run([tmp_path])
    with pytest.raises(InputError, match="both from step 2"):
        open_run([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "truncated"),
        (lambda path: path.write_text("<html>"), "not a safetensors"),
        (lambda path: torch.save({"step": 2}, path), "no floating-point weights"),
        (lambda path: save(path, size=4), r"'w' with shape \(4,\)"),
        (lambda path: torch.save({"v": torch.ones(3)}, path), "lacks"),
    ],
)
def test_a_broken_checkpoint_is_named_and_can_be_skipped(tmp_path, damage, cause):
    for step in (1, 2, 3):
        save(tmp_path / f"step_{step}.pt")
    damage(tmp_path / "step_2.pt")
    with pytest.raises(InputError, match=rf"step_2\.pt.*{cause}.*--skip-broken"):
        open_run([tmp_path])
    assert steps(tmp_path, skip_broken=True) == [1, 3]
    assert "step_2.pt" in " ".join(open_run([tmp_path], skip_broken=True).notes)


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(InputError, match="nowhere does not exist"):
        open_run([tmp_path / "nowhere"])
    with pytest.raises(InputError, match=f"{tmp_path.name} is empty"):
        open_run([tmp_path])
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="holds no checkpoints"):
        open_run([tmp_path], skip_broken=True)


def test_wrappers_and_buffers(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    torch.save(
        {f"module._orig_mod.{k}": v for k, v in model.state_dict().items()}, tmp_path / "a.pt"
    )
    (checkpoint,) = open_run([tmp_path]).checkpoints
    assert list(checkpoint.weights) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert checkpoint.left_out["1.running_var"] == "buffer"


def test_no_file_stays_open(tmp_path):
    for step in range(200):
        np.save(tmp_path / f"step_{step}.npy", np.full(20_000, step, np.float32))
    before = len(os.listdir("/dev/fd"))
    run = open_run([tmp_path])
    assert [c.weights["weights"].read()[-1] for c in run.checkpoints] == list(range(200))
    assert len(os.listdir("/dev/fd")) <= before
