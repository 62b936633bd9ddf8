"""`run` on unchanged scripts, against each process's own dtypes and a float32 shadow's progress."""

import sys

import pytest

from tests.watch.helpers import LOOP, SCRIPTS, TRAINERS, finish, run, start
from ulpfreeze import Trial

pytestmark = pytest.mark.slow
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch", "--cpu"]
COMMANDS = {
    "loop": LOOP,
    "Trainer": [*TRAINERS, "transformers", "bfloat16"],
    "SFT": [*TRAINERS, "sft", "bfloat16"],
    "GRPO": [*TRAINERS, "grpo", "bfloat16"],
    "Lightning": [*TRAINERS, "lightning", "bfloat16"],
    "accelerate": [*ACCELERATE, SCRIPTS / "loop.py", "--launcher", "accelerate"],
    "DDP": [*TORCHRUN, SCRIPTS / "loop.py", "--launcher", "ddp"],
    "FSDP2": [*TORCHRUN, SCRIPTS / "loop.py", "--launcher", "fsdp"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_it_sees_what_the_process_does(name, tmp_path):
    done = run(tmp_path, COMMANDS[name])
    result, truth = done.result, done.truth
    assert done.code == 0 and truth["dtypes"] == ["torch.bfloat16"]
    assert (result.setup.stored, result.setup.master_weights) == ("bf16", False)
    assert (result.setup.optimizer, result.setup.moments) == ("AdamW", "bf16")
    assert result["bf16"].delivered_progress == pytest.approx(truth["progress"], abs=0.05)
    assert result["bf16"].harm == "severe"
    assert not any(name.startswith(("optimizer.", "module.")) for name in result["bf16"].tensors)
    assert done.err.count("at the end, after") == 1 and "ulpfreeze" not in done.out


@pytest.mark.parametrize(("library", "steps"), [("transformers", 5000), ("lightning", 400)])
def test_a_check_before_the_launch_forecasts_the_trainers_whole_run(library, steps, tmp_path):
    done = run(
        tmp_path,
        [*TRAINERS, library, "bfloat16", steps, 3e-3],
        "--stop-after",
        40,
        "--fail-on",
        "severe",
    )
    result = done.result
    assert "trained" not in done.out and "stopped after 40 steps" in done.said
    assert result["bf16"].steps[-1] == steps and result.lr.max() == pytest.approx(3e-3, rel=0.02)
    assert result.lr[-1] < 0.2 * result.lr.max()
    assert result["bf16"].delivered_progress > 0.9 and result.trainer == result.setup.trainer


def test_every_rank_stops_and_is_fixed(tmp_path):
    done = run(tmp_path, [*COMMANDS["FSDP2"], "--steps", 10**6], "--stop-after", 40, "--fix")
    assert (done.code, done.out) == (0, "") and "Traceback" not in done.err
    assert (done.result.rounding, done.result["bf16"].harm) == ("stochastic", "none")


def test_fix_reaches_a_trainer_and_prints_the_equivalent_learning_rate(tmp_path):
    done = run(tmp_path, COMMANDS["Trainer"], "--fix", "--fail-on", "minor")
    assert done.code == 0 and done.truth["progress"] == pytest.approx(1, abs=0.05)
    assert "to train as before" in done.said and "Keep --fix" in done.said


@pytest.mark.parametrize("library", ["transformers", "sft"])
def test_a_trial_takes_the_place_of_training_and_holds_rows_out(library, tmp_path):
    flags = "--trial", "--report", "page.html", "--fail-on", "minor"
    done = run(tmp_path, [*TRAINERS, library, "bfloat16", 30], *flags)
    assert done.code == 1 and "trained" not in done.out, done.err
    trial = Trial.load(tmp_path / "result.json")
    assert trial.steps == 30 and trial["bf16"].loss_gap > 0
    assert "rows were held out" in (tmp_path / "page.html").read_text()


def test_a_trial_never_lets_the_real_training_start(tmp_path):
    done = run(tmp_path, LOOP, "--trial")
    assert (done.code, done.out) == (2, "") and "builds a Hugging Face Trainer" in done.said


def test_the_run_is_its_own(tmp_path):
    """The last line has a digest of the weights, and a draw from each random generator."""
    command = [*LOOP, "--optimizer", "stochastic", "--steps", 100]
    alone, watched = finish(start(tmp_path, command), tmp_path), run(tmp_path, command)
    assert (watched.code, watched.out) == (0, alone.out) and len(alone.out) > 64
    assert (watched.result.rounding, watched.result["bf16"].harm) == ("stochastic", "none")
