"""An audit of a run's folder, where the final model lies beside the checkpoints."""

import json

import pytest
import torch
from safetensors.torch import save_file

from ulpfreeze import InputError, audit


def save(folder, moved, step=None, dtype=torch.bfloat16):
    """Save 100 weights, of which the first `moved` differ from their initial values."""
    weight = torch.linspace(1, 1.7, 100)
    weight[:moved] += 1
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"w": weight.to(dtype)}, folder / "model.safetensors")
    if step:
        state = {"global_step": step, "max_steps": 25}
        (folder / "trainer_state.json").write_text(json.dumps(state))


@pytest.fixture
def run(tmp_path):
    for step in (10, 20):
        save(tmp_path / "run" / f"checkpoint-{step}", step, step)
    return tmp_path / "run"


@pytest.mark.parametrize(("saved_step", "step"), [(None, 25), (23, 23)])
def test_the_final_model_is_the_last_step(run, saved_step, step):
    save(run, 50, saved_step)
    result = audit(run)
    assert result["bf16"].steps.tolist() == [20, step]
    assert result["bf16"].frozen_share.tolist() == pytest.approx([0.9, 0.7])
    assert f"is assumed to be from step {step}" in result.notes[0]
    assert not any("Skipped" in note for note in result.notes)


def test_a_final_copy_of_the_best_checkpoint_is_not_a_later_step(run):
    save(run, 10, 25)
    result = audit(run)
    assert result["bf16"].steps.tolist() == [20]
    assert "The final model is a copy of checkpoint-10." in result.notes


def test_a_final_model_in_another_dtype_is_skipped_with_a_note(run):
    save(run, 50, dtype=torch.float16)
    result = audit(run)
    assert result["bf16"].steps.tolist() == [20]
    assert "is skipped: its w is missing, or has another shape or dtype" in result.notes[0]


def test_a_base_is_compared_with_the_final_model(run, tmp_path):
    save(tmp_path / "base", 0)
    save(run, 50)
    result = audit([tmp_path / "base", run])
    assert result["bf16"].frozen_share.tolist() == [0.5]
    assert "The final model" in result.notes[0]


def test_the_ranks_files_do_not_make_a_checkpoint_a_run(tmp_path):
    save(tmp_path / "best", 10, 10)
    for rank in (0, 1):
        torch.save({"cpu": torch.get_rng_state()}, tmp_path / "best" / f"rng_state_{rank}.pth")
    assert not any("final" in note for note in audit(tmp_path / "best").notes)


def test_a_broken_final_model_can_be_skipped(run):
    (run / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="--skip-broken"):
        audit(run)
    result = audit(run, skip_broken=True)
    assert result["bf16"].steps.tolist() == [20]
    assert sum("model.safetensors" in note for note in result.notes) == 1
