"""A number that no run could have gets a message that names it."""

import math

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from tests.setups.helpers import merged, written
from ulpfreeze import InputError, preflight
from ulpfreeze.cli.commands import app

TRL = {"learning_rate": 1e-5, "max_steps": 20, "packing": True, "dtype": "bfloat16"}
TUNE = {
    "model": {"_component_": "torchtune.models.llama3.lora_llama3_8b"},
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-5},
    "dtype": "bf16",
    "max_steps_per_epoch": 20,
}
AXOLOTL = {"base_model": "org/model", "learning_rate": 1e-5, "max_steps": 20}
IMPOSSIBLE = ["1e30", 1e300, 10**400, math.inf, math.nan, "many", [1]]


@pytest.fixture
def model(tmp_path):
    weights = np.random.default_rng(0).normal(0, 0.02, (16, 16)).astype(np.float32)
    save_file({"layers.0.q_proj.weight": weights}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def with_key(config, key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return merged(config, value)


@pytest.mark.parametrize(
    ("config", "key", "named"),
    [
        (TRL, "max_steps", "max_steps"),
        (TRL, "learning_rate", "learning.rate"),
        (TRL, "warmup_steps", "warmup_steps"),
        (TRL, "warmup_ratio", "warmup_ratio"),
        (TRL, "weight_decay", "weight_decay"),
        (TRL, "adam_beta2", "beta"),
        (TRL, "lr_scheduler_kwargs.num_cycles", "num_cycles"),
        (TRL, "lr_scheduler_kwargs.min_lr_rate", "min_lr_rate"),
        (TRL, "deepspeed.zero_optimization.stage", "stage"),
        (TRL | {"fsdp": True}, "fsdp_version", "fsdp_version"),
        (TRL | {"use_peft": True}, "lora_r", "lora_r|LoRA rank"),
        (AXOLOTL, "cosine_min_lr_ratio", "cosine_min_lr_ratio"),
        (TUNE, "epochs", "epochs"),
        (TUNE, "max_steps_per_epoch", "max_steps_per_epoch"),
        (TUNE, "model.lora_rank", "lora_rank|LoRA rank"),
        (TUNE, "lr_scheduler.num_warmup_steps", "num_warmup_steps"),
    ],
)
def test_an_absurd_number_in_a_config_is_named(tmp_path, model, config, key, named):
    negative = [] if key == "max_steps" else [-5]  # to Trainer, that leaves it to the data
    for value in (*IMPOSSIBLE, *negative):
        path = written(tmp_path, with_key(config, key, value))
        with pytest.raises(InputError) as raised:
            preflight(path, model=model, launcher="none")
        raised.match(rf"(?:config\.yaml: |^)[^/]*({named})")  # not in the folder's name


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TRL | {"learning_rate": "2e5"}, "minus sign"),
        (TRL | {"learning_rate": 1e-15}, "too low"),
        (TRL | {"warmup_steps": 1e9}, "length of the warm-up"),
        (TUNE | {"epochs": 0}, "the run's length is 0"),
        (TUNE | {"epochs": 1e12, "max_steps_per_epoch": 1e12}, "the run's length"),
    ],
)
def test_numbers_that_make_no_run(tmp_path, model, config, message):
    with pytest.raises(InputError, match=message):
        preflight(written(tmp_path, config), model=model, launcher="none")


def test_the_longest_run_is_forecast(tmp_path, model):
    path = written(tmp_path, TRL | {"max_steps": 1e15})
    assert preflight(path, model=model, launcher="none")["bf16"].steps[-1] == 10**15


def test_a_max_grad_norm_that_turns_clipping_off_is_not_the_gradients_norm(tmp_path, model):
    def forecast(norm):
        path = written(tmp_path, TRL | {"optim": "sgd", "max_grad_norm": norm})
        return preflight(path, model=model, launcher="none").to_dict()

    assert forecast(1e9) == forecast(0)


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 1e-4 --steps {}",
        "--steps 20 --lr {}",
        "--lr 1e-4 --steps 20 --warmup {}",
        "--lr 1e-4 --steps 20 --schedule wsd --decay-steps {}",
        "--lr 1e-4 --steps 20 --weight-decay {}",
        "--lr 1e-4 --steps 20 --optimizer sgd --grad-norm {}",
        "--lr-file lr.csv --steps {}",
        "--lr-file huge.csv",
    ],
)
@pytest.mark.parametrize("value", [10**30, 10**400, -5], ids=["1e30", "1e400", "-5"])
def test_an_absurd_number_in_a_flag_or_a_log_is_named(tmp_path, monkeypatch, model, flags, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr.csv").write_text("step,lr\n1,1e-3\n2,9e-4\n3,8e-4\n")
    (tmp_path / "huge.csv").write_text(f"step,lr\n1,1e-3\n{value},9e-4\n")
    done = CliRunner().invoke(app, ["preflight", str(model), *flags.format(value).split()])
    assert isinstance(done.exception, InputError)
