import importlib.util
import io
import json
import shutil

import numpy as np
import pytest
import torch

from tests.checkpoints.makers import hf_model, trainer_run
from tests.checkpoints.oracle import assert_predicted, assert_rebuilt
from ulpfreeze.checkpoints.files.unpickle import enum_value, unpickle
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.schedules.schedulers import trainer_plan
from ulpfreeze.stream.precision import model_format

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return folder, trainer_run(folder, hf_model("gpt2"))


@pytest.fixture
def gpt2(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "run"), made[1]


def remove(folder, name):
    for path in folder.glob(f"*/{name}"):
        path.unlink()


def test_gpt2_needs_no_flags(gpt2):
    folder, live = gpt2
    hf_model("gpt2").save_pretrained(folder)  # as Trainer.save_model leaves the final model
    run = open_run([folder])
    assert [checkpoint.step for checkpoint in run.checkpoints] == [4, 8, 12]
    assert_rebuilt(run, live)
    assert_predicted(folder, live)
    assert run.schedule == Schedule(1e-3, 12, "cosine", warmup=5)
    assert (run.rule.name, run.betas) == ("Adam", (0.9, 0.999))
    assert run.weight_decay["transformer.wte.weight"] == 0.1
    assert "transformer.ln_f.weight" not in run.weight_decay


@pytest.mark.parametrize("step", [4, 12])
def test_one_checkpoint_is_enough(gpt2, step):
    run = open_run([gpt2[0] / f"checkpoint-{step}"])
    assert_rebuilt(run, gpt2[1])
    assert run.schedule.steps == 12
    assert not run.notes


def test_sharded_llama_with_layers_that_sort_out_of_order(tmp_path):
    model = hf_model("llama", num_hidden_layers=12)
    live = trainer_run(tmp_path, model, shard="30KB", max_steps=6, save_steps=3, warmup_steps=2)
    assert len(list((tmp_path / "checkpoint-3").glob("*.safetensors"))) > 2
    assert_rebuilt(open_run([tmp_path]), live)
    assert_rebuilt(open_run([tmp_path / "checkpoint-3"]), live)
    assert_predicted(tmp_path, live)


@pytest.mark.parametrize("kind", ["gpt_neox", "opt"])
def test_renamed_keys_and_another_order(tmp_path, kind):
    def rename(name):
        return name.replace("lm_head", "embed_out")

    live = trainer_run(tmp_path, hf_model(kind), rename=rename, max_steps=4)
    assert_rebuilt(open_run([tmp_path]), live)


def test_experts_that_are_split_on_saving_stay_in_scope_unmatched(tmp_path):
    def rename(name):
        return name.replace("mlp.gate", "block_sparse_moe.gate")

    live = trainer_run(
        tmp_path, hf_model("mixtral", num_local_experts=2), rename=rename, max_steps=4
    )
    run = open_run([tmp_path])
    assert_rebuilt(run, live, every=False)
    (checkpoint,) = run.checkpoints
    experts = {name for name in checkpoint.weights if ".experts." in name}
    assert experts and set(checkpoint.weights) - set(checkpoint.last_updates) == experts
    assert "experts" in " ".join(run.notes)


def test_peft_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    hf_model("llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    targets = ["q_proj", "k_proj", "o_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=targets, modules_to_save=["lm_head"], task_type="CAUSAL_LM"
    )

    def rename(name):
        return name.replace(".default", "").replace(".modules_to_save", "")

    live = trainer_run(tmp_path / "run", peft.get_peft_model(base, config), rename=rename)
    assert_rebuilt(open_run([tmp_path / "run"]), live)
    shutil.rmtree(tmp_path / "base")
    run = open_run([tmp_path / "run" / "checkpoint-8"])
    assert not any("lora" in name for name in run.checkpoints[0].last_updates)
    assert "base model's config.json" in " ".join(run.notes)


def test_frozen_layers_are_found_because_they_do_not_change(tmp_path):
    model = hf_model("gpt2", num_hidden_layers=3)
    model.transformer.h[1].requires_grad_(False)
    live = trainer_run(tmp_path, model)
    run = open_run([tmp_path])
    assert_rebuilt(run, live)
    assert run.checkpoints[0].left_out["transformer.h.1.mlp.c_fc.weight"] == "not trained"
    # One checkpoint cannot say which of the same-shaped layers is the frozen one.
    alone = open_run([tmp_path / "checkpoint-8"])
    assert not any(".h." in name for name in alone.checkpoints[0].last_updates)


def test_without_transformers_nothing_is_guessed(gpt2, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    run = open_run([gpt2[0] / "checkpoint-8"])
    assert set(run.checkpoints[0].last_updates) == {
        "transformer.wte.weight",
        "transformer.wpe.weight",
    }
    assert "Installing transformers" in " ".join(run.notes)
    assert_rebuilt(open_run([gpt2[0]]), gpt2[1], every=False)


def test_remote_code_is_not_run(gpt2):
    folder = gpt2[0] / "checkpoint-8"
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert "could not build" in " ".join(open_run([folder]).notes)
    assert not (folder / "ran").exists()


def test_weights_only_checkpoints_keep_their_schedule(gpt2):
    remove(gpt2[0], "optimizer.pt")
    run = open_run([gpt2[0]])
    assert not any(checkpoint.last_updates for checkpoint in run.checkpoints)
    assert (run.schedule, run.rule.name) == (Schedule(1e-3, 12, warmup=5), "Adam")


def test_the_schedule_is_recovered_without_the_arguments(gpt2):
    remove(gpt2[0], "training_args.bin")
    run = open_run([gpt2[0]])
    assert_rebuilt(run, gpt2[1])
    assert run.schedule == Schedule(1e-3, 12, warmup=5)


def test_the_logged_lrs_are_used_for_an_unknown_schedule(tmp_path):
    live = trainer_run(tmp_path, hf_model("gpt2"), lr_scheduler_type="inverse_sqrt")
    remove(tmp_path, "training_args.bin")
    run = open_run([tmp_path])
    assert_rebuilt(run, live, every=False)
    assert [c.step for c in run.checkpoints if c.last_updates] == [12]  # the one that was logged
    assert "steps only" in " ".join(run.notes)


def test_the_files_schedule_wins_over_flags_that_contradict_it(gpt2):
    run = open_run([gpt2[0]], schedule=Schedule(5e-3, 12))
    assert_rebuilt(run, gpt2[1])
    assert run.schedule.lr == 1e-3
    assert "contradicts" in " ".join(run.notes)


def test_a_save_cut_short_is_named_and_can_be_skipped(gpt2):
    (gpt2[0] / "checkpoint-8" / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"checkpoint-8 holds no weights.*--skip-broken"):
        open_run([gpt2[0]])
    assert [c.step for c in open_run([gpt2[0]], skip_broken=True).checkpoints] == [4, 12]


def test_a_plain_bf16_model_folder(tmp_path):
    hf_model("llama").to(torch.bfloat16).save_pretrained(tmp_path / "llama-2")
    (checkpoint,) = open_run([tmp_path / "llama-2"]).checkpoints
    assert (checkpoint.step, model_format(checkpoint.weights.values())) == (None, "bf16")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine", {"num_cycles": 0.4}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {"power": 2.0, "lr_end": 1e-5}),
        ("inverse_sqrt", {}),
        ("cosine_with_min_lr", {"min_lr": 1e-4}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2}),
        ("warmup_stable_decay", {"num_decay_steps": 9, "min_lr_ratio": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 9, "decay_type": "1-sqrt"}),
    ],
)
def test_schedules_equal_transformers(kind, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    scheduler = transformers.get_scheduler(kind, optimizer, 7, 40, dict(options))
    expected = [1e-3 * scheduler.lr_lambdas[0](done) for done in range(41)]
    args = {"learning_rate": 1e-3, "lr_scheduler_type": kind, "warmup_steps": 0.16}
    plan = trainer_plan(args | {"lr_scheduler_kwargs": options}, 40)
    np.testing.assert_allclose(plan.rates(np.arange(1, 42)), expected, atol=1e-15)


def test_an_enum_that_was_pickled_by_its_name():
    """As Python 3.11.2 saves Trainer's arguments."""
    saved = b"c__builtin__\ngetattr\n(ctransformers\nSchedulerType\nVCOSINE_WITH_MIN_LR\ntR."
    assert enum_value(unpickle("training_args.bin", io.BytesIO(saved))) == "cosine_with_min_lr"
