"""A config that its trainer's rules do not cover gets no all-clear and no confident alarm."""

import dataclasses
import json
import re

import pytest
from typer.testing import CliRunner

from tests.setups.helpers import written
from tests.setups.test_configs import AXOLOTL, FACTORY, HF, TRL, TUNE, ZERO
from ulpfreeze import InputError, Prediction, Schedule, preflight
from ulpfreeze.cli.commands import app
from ulpfreeze.setups import keys
from ulpfreeze.setups.config import Config

TRAINERS = ["trl", "trainer", "axolotl", "llama-factory", "torchtune"]
SAFE_TRL = TRL | {"dtype": "float32"}
VERL = {
    "data": {"train_batch_size": 64},
    "actor_rollout_ref": {
        "model": {"path": "org/model"},
        "actor": {"optim": {"lr": 1e-6}, "fsdp_config": {"model_dtype": "bfloat16"}},
    },
    "trainer": {"total_epochs": 1},
}
SWIFT = {
    "model": "org/model",
    "tuner_type": "lora",
    "torch_dtype": "bfloat16",
    "learning_rate": 1e-5,
    "max_steps": 60,
    "max_length": 2048,
    "output_dir": "out",
    "per_device_train_batch_size": 1,
}


def text_of(prediction):
    return " ".join(str(prediction).split())


def assert_only_a_run_can_tell(prediction, cause):
    setup = prediction.setup
    assert (setup.harm, setup.master_weights, setup.edit) == ("undetermined", None, None)
    assert str(prediction).startswith("Harm undetermined")
    assert "ulpfreeze run --stop-after 40 -- COMMAND" in text_of(prediction)
    assert cause in text_of(prediction) and len(str(prediction).splitlines()) <= 28


@pytest.mark.parametrize("trainer", [None, *TRAINERS])
def test_verls_keys_are_refused_as_any_trainers(check, trainer):
    with pytest.raises(InputError, match="ulpfreeze run") as raised:
        check(VERL, trainer=trainer)
    assert "--trainer" not in str(raised.value)


@pytest.mark.parametrize("trainer", [None, "trl", "trainer", "axolotl", "llama-factory"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_ms_swifts_keys_are_undetermined(check, trainer, tuner):
    prediction = check(SWIFT | {"tuner_type": tuner}, trainer=trainer)
    assert_only_a_run_can_tell(prediction, "`tuner_type`")


@pytest.mark.parametrize(
    ("values", "trainer"),
    [
        (FACTORY, "trl"),
        (AXOLOTL | {"bf16": True}, "trl"),
        (TRL, "llama-factory"),
        (HF | {"block_size": 8}, "trl"),
    ],
)
def test_another_known_trainers_file_is_undetermined(check, values, trainer):
    assert_only_a_run_can_tell(check(values, trainer=trainer), trainer)


def test_a_foreign_files_bad_value_is_not_all_that_is_said(check):
    with pytest.raises(InputError, match=r"bf16 is 'auto'.*`base_model`.*ulpfreeze run"):
        check(AXOLOTL, trainer="trl")


@pytest.mark.parametrize(
    "shared",
    [
        {"max_length": 512},
        {"dataset_config": "main"},
        {"dataset_num_proc": 4, "eos_token": "</s>", "max_length": 512},
        {"cutoff_len": 512},
        {"stage": "sft"},
    ],
)
def test_a_shared_key_picks_no_trainer(check, shared):
    assert check(HF | shared).setup.harm == "undetermined"
    named = check(HF | shared | {"dtype": "bfloat16"}).setup
    assert (named.trainer, named.stored, named.harm) == ("trainer", "bf16", "severe")


def test_the_trainer_flag_decides_a_file_that_fits_two(check):
    values = HF | {"max_length": 512}
    harms = [check(values, trainer=name).setup.harm for name in ("trl", "trainer")]
    assert harms == ["none", "severe"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (HF | {"lora_r": 8}, "`lora_r`"),
        (HF | {"lora_r": 8, "dtype": "bfloat16"}, "`lora_r`"),
        (FACTORY | {"dtype": "bfloat16"}, "`dtype`"),
        (SAFE_TRL | {"param_dtype": "bf16"}, "`param_dtype`"),
        (SAFE_TRL | {"engine": {"weights": ["bfloat16"]}}, "`engine`"),
        (SAFE_TRL | {"half": True}, "`half`"),
        (TRL | {"master_weights": True}, "`master_weights`"),
        (TRL | {"env": {"ACCELERATE_USE_FSDP": "true"}}, "`env`"),
        (SAFE_TRL | {f"own_{i}": i for i in range(9)}, "most of these keys"),
        (SAFE_TRL | {"defaults": ["model: big", "_self_"]}, "another file"),
        (HF | {"packing": True, "defaults": [{"model": "big"}]}, "another file"),
        (FACTORY | {"overrides": "more.yaml"}, "another file"),
        (TUNE | {"dtype": "fp32", "_base_": "a"}, "another file"),
        (TRL | {"dtype": "${model.dtype}"}, "`dtype` refers"),
        (TRL | {"dtype": "???"}, "`dtype` refers"),
        (TUNE | {"dtype": "${oc.env:DTYPE,fp32}"}, "`dtype` refers"),
        (TUNE | {"dtype": "${a}", "a": "${dtype}"}, "`dtype` refers"),
        (FACTORY | {"pure_bf16": "$PURE"}, "`pure_bf16` refers"),
        (TRL | {"deepspeed": ZERO | {"bf16": "${b}"}}, "`bf16.enabled` refers"),
        (AXOLOTL | {"learning_rate": "${lr}"}, "`learning_rate` refers"),
        (AXOLOTL | {"adapter": "lora", "trainer_cls": "mine.Trainer"}, "`trainer_cls`"),
        (AXOLOTL | {"adapter": "lora", "plugins": ["mine.Plugin"]}, "mine.Plugin"),
        (FACTORY | {"use_mca": True}, "Megatron"),
    ],
)
def test_what_is_not_understood_is_undetermined(check, values, cause):
    assert_only_a_run_can_tell(check(values), cause)


@pytest.mark.parametrize(
    "extra",
    [
        {"wandb_run_name": "llama-bf16-lora", "system_prompt": "Round to the nearest half."},
        {"chat_template": "{%- if tools %} half of the adapters, in bf16, and then the rest"},
        {"output_dir": "${oc.env:HOME}/out", "model_name_or_path": "${oc.env:MODEL}"},
        {"param_dtype": None},
        {"my_dtype": "float32", "dtype": "${my_dtype}"},
    ],
)
def test_keys_that_cannot_matter_leave_it_decided(check, extra):
    assert check(SAFE_TRL | extra).setup.harm == "none"


def test_flags_settle_what_they_override(check):
    values = TRL | {"learning_rate": "${lr}"}
    assert check(values, schedule=Schedule(1e-5, 60)).setup.harm == "severe"
    assert check(values, master=True).setup.harm == "none"


def test_a_doubt_fails_the_gate_even_if_what_was_read_is_harmless(tmp_path, models):
    stochastic = {"optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}
    values = TRL | stochastic | {"model_name_or_path": models["bfloat16"]}
    command = ["preflight", "--launcher", "none", "--fail-on", "severe", "--json"]
    assert CliRunner().invoke(app, [*command, str(written(tmp_path, values))]).exit_code == 0
    path = written(tmp_path, values | {"defaults": ["base"]})
    done = CliRunner().invoke(app, [*command, str(path)])
    assert done.exit_code == 1 and json.loads(done.stdout)["setup"]["harm"] == "undetermined"
    (tmp_path / "result.json").write_text(done.stdout)
    assert_only_a_run_can_tell(Prediction.load(tmp_path / "result.json"), "`defaults`")


@pytest.mark.slow
def test_every_argument_of_the_installed_trainers_is_known(tmp_path):
    import transformers
    import trl

    configs = [trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.RLOOConfig, trl.RewardConfig]
    by_trainer = {
        "trainer": [transformers.Seq2SeqTrainingArguments],
        "trl": [*configs, trl.ModelConfig, trl.ScriptArguments],
    }
    for trainer, classes in by_trainer.items():
        names = [field.name for cls in classes for field in dataclasses.fields(cls) if field.init]
        config = Config(tmp_path, dict.fromkeys(names, 1))
        unknown = keys.unknown_keys(config, trainer)
        assert len(names) > 100
        assert [key for key in unknown if keys.may_bear_on_precision(config, key)] == []


@pytest.mark.parametrize("name", ["train.py", "run.sh", "config.toml", "job.SLURM"])
@pytest.mark.parametrize("flags", [[], ["--lr", "1e-5", "--steps", "10"], ["--trainer", "trl"]])
def test_a_script_is_sent_to_run(tmp_path, name, flags):
    (path := tmp_path / name).write_text("lr = 1e-5\n")
    error = CliRunner().invoke(app, ["preflight", str(path), *flags]).exception
    assert isinstance(error, InputError) and "`ulpfreeze run" in str(error)
    with pytest.raises(InputError, match="`ulpfreeze run"):
        preflight(path)


def test_a_yaml_include_is_sent_to_run(tmp_path):
    (path := tmp_path / "c.yaml").write_text("model: !include model.yaml")
    with pytest.raises(InputError, match=r"!include.*`ulpfreeze run"):
        preflight(path)


def test_a_missing_deepspeed_file_has_a_way_forward(check):
    values = TRL | {"deepspeed": "absent.json"}
    text = text_of(check(values, "none"))
    assert "--launcher none" not in text and "`ulpfreeze run`" in text
    assert "--launcher COPY_OF_THE_DEEPSPEED_FILE" in text
    assert check(values, ZERO).setup.harm == "none"


def test_with_no_launcher_the_first_sentence_is_for_a_plain_launch(check):
    unnamed, plain = check(TRL, None), check(TRL, "none")
    first, second = re.split(r"\. ", text_of(unnamed))[:2]
    assert first.partition(": ")[2] == text_of(plain).split(". ")[0].partition(": ")[2]
    assert "plain launch" in first and "DeepSpeed" in second and "undetermined" in second
    setup = unnamed.setup
    assert (setup.master_weights, setup.harm) == (None, "undetermined")
    assert setup.harm_without_master == plain.setup.harm == "severe"


def test_an_unknown_optimizer_gets_no_answer_for_a_plain_launch(check):
    assert str(check(TRL | {"optim": "lomo"}, None)).startswith("bf16: harm undetermined")
