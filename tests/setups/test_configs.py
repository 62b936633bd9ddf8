import json
import re

import pytest
from typer.testing import CliRunner

from tests.setups.helpers import assert_the_edit_fixes, written
from ulpfreeze import InputError, Prediction, Schedule, preflight
from ulpfreeze.cli.commands import app
from ulpfreeze.setups.config import Config

HF = {"model_name_or_path": "org/model", "learning_rate": 1e-5, "max_steps": 60, "bf16": True}
TRL = HF | {"packing": True, "dtype": "bfloat16"}
AXOLOTL = {"base_model": "org/model", "learning_rate": 1e-5, "max_steps": 60, "bf16": "auto"}
FACTORY = HF | {"stage": "sft", "finetuning_type": "full"}
TUNE = {
    "model": {"_component_": "torchtune.models.llama3.llama3_8b"},
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": "1e-5"},
    "dtype": "bf16",
    "max_steps_per_epoch": 60,
}
TUNE_LORA = {
    "_component_": "torchtune.models.llama3.lora_llama3_8b",
    "lora_attn_modules": ["q_proj"],
}
ZERO = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": "auto"}}
SHORT_ZERO = ZERO | {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}
DDP = {"distributed_type": "MULTI_GPU", "mixed_precision": "bf16"}
FSDP2 = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}, "mixed_precision": "no"}
ACCELERATE_ZERO = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}}
QLORA = {"use_peft": True, "load_in_4bit": True}

# A config and its launcher; then the trainer, the stored format and whether there is a master.
READINGS = [
    (HF | {"block_size": 64}, "none", "trainer", "bf16", False),
    (HF, "none", "trainer", "bf16", None),  # TRL would load it in fp32
    (HF, None, "trainer", "bf16", None),
    (HF | {"dtype": "float32"}, None, "trainer", "fp32", True),
    (HF | {"packing": True}, None, "trl", "fp32", True),
    (TRL, None, "trl", "bf16", None),
    (TRL, DDP, "trl", "bf16", False),
    (TRL | {"dtype": "auto"}, "none", "trl", "bf16", False),
    (TRL | {"dtype": "float16", "bf16": False}, "none", "trl", "fp16", False),
    (TRL, FSDP2, "trl", "fp32", True),
    (TRL | {"bf16": False}, FSDP2, "trl", "bf16", False),
    (TRL, ACCELERATE_ZERO, "trl", "bf16", True),
    (TRL, ZERO, "trl", "bf16", True),
    (TRL | {"dtype": "float32"}, SHORT_ZERO, "trl", "bf16", False),
    (TRL | {"deepspeed": "absent.json"}, None, "trl", "bf16", None),
    (TRL | {"use_peft": True}, None, "trl", "fp32", True),
    (TRL | QLORA, FSDP2, "trl", "bf16", False),
    (TRL | {"optim": "galore_adamw"}, "none", "trl", "bf16", None),
    (AXOLOTL, None, "axolotl", "bf16", False),
    (AXOLOTL | {"bf16": False}, None, "axolotl", "fp32", True),
    (AXOLOTL | {"adapter": "qlora"}, None, "axolotl", "fp32", True),
    (
        AXOLOTL | {"adapter": "lora", "lora_modules_to_save": ["lm_head"]},
        None,
        "axolotl",
        "bf16",
        False,
    ),
    (AXOLOTL | {"fsdp_config": {"fsdp_version": 2}}, None, "axolotl", "bf16", False),
    (AXOLOTL | {"fsdp_config": {"offload_params": False}}, None, "axolotl", "fp32", True),
    (AXOLOTL | {"deepspeed": ZERO}, None, "axolotl", "bf16", True),
    (FACTORY, None, "llama-factory", "fp32", True),
    (FACTORY | {"pure_bf16": True}, None, "llama-factory", "bf16", False),
    (FACTORY | {"pure_bf16": True, "finetuning_type": "lora"}, None, "llama-factory", "fp32", True),
    (TUNE, None, "torchtune", "bf16", False),
    (TUNE | {"model": TUNE_LORA}, None, "torchtune", "bf16", False),
    (TUNE | {"dtype": "fp32"}, None, "torchtune", "fp32", True),
]


@pytest.mark.parametrize(("values", "launcher", "trainer", "stored", "master"), READINGS)
def test_trainer_format_and_master_copy_are_read(check, values, launcher, trainer, stored, master):
    prediction = check(values, launcher)
    setup, first = prediction.setup, str(prediction).splitlines()[0]
    assert (setup.trainer, setup.stored, setup.master_weights) == (trainer, stored, master)
    assert setup.because and len(str(prediction).splitlines()) <= 28
    assert [result.harm for result in prediction.values()] == [setup.harm]
    if master:
        assert setup.harm == "none" and first.startswith("No harm, since")
    elif master is None:
        assert (setup.harm, setup.harm_without_master) == ("undetermined", "severe")
        text = " ".join(str(prediction).split())
        assert re.search(r"(Without one|plain launch \(.*?\)): [^;]*; severe", text)
        assert setup.settled_by.split()[0] in str(prediction)
    elif setup.trained == "all":
        assert setup.harm != "none"


@pytest.mark.parametrize(
    "values",
    [
        TRL | {"optim": "paged_adamw_8bit"},
        TRL | QLORA,
        AXOLOTL,
        AXOLOTL | {"optimizer": "adamw_bnb_8bit"},
        AXOLOTL | {"optimizer": "adafactor", "flash_attention": True},
        AXOLOTL | {"adapter": "lora", "peft_autocast_adapter_dtype": False},
        FACTORY | {"pure_bf16": True},
        TUNE,
        TUNE | {"optimizer": {"_component_": "bitsandbytes.optim.PagedAdamW8bit", "lr": 1e-5}},
        TRL | {"deepspeed": SHORT_ZERO},
    ],
)
def test_the_printed_edit_removes_the_harm(values, tmp_path, models):
    assert_the_edit_fixes(tmp_path, values, model=models["bfloat16"], launcher="none")


def test_formats_that_are_asked_for_are_a_what_if_and_trip_no_gate(tmp_path, models):
    path = written(tmp_path, TRL | {"dtype": "float32", "model_name_or_path": models["float32"]})
    command = ["preflight", str(path), "--format", "bf16", "--fail-on", "minor", "--fail-on-freeze"]
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 0
    assert done.stdout.startswith("No harm")
    assert re.search(r"If the weights were stored in bf16: [^;]*;\ssevere", done.stdout)
    plain = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert (plain["setup"]["what_if"], plain["setup"]["edit"]) == (["bf16"], None)


def test_what_is_not_settled_trips_the_gate_and_saves_whole(tmp_path, models):
    path = written(tmp_path, TRL | {"model_name_or_path": models["bfloat16"]})
    done = CliRunner().invoke(app, ["preflight", str(path), "--fail-on", "severe", "--json"])
    assert done.exit_code == 1 and json.loads(done.stdout)["setup"]["master_weights"] is None
    (tmp_path / "result.json").write_text(done.stdout)
    assert Prediction.load(tmp_path / "result.json").to_dict() == json.loads(done.stdout)


def test_flags_override_the_file_in_parts(tmp_path, models):
    values = TRL | {"lr_scheduler_type": "cosine", "warmup_ratio": 0.1, "max_steps": -1}
    command = [
        "preflight",
        str(written(tmp_path, values)),
        "--weights",
        models["bfloat16"],
        "--json",
    ]

    def rates(*flags):
        plain = json.loads(CliRunner().invoke(app, [*command, *flags]).stdout)
        return plain["lr"], " ".join(plain["notes"])

    assert "1,000 steps are assumed: give --steps" in rates()[1]
    lr, notes = rates("--steps", "40", "--lr", "3e-4")
    assert lr == pytest.approx(Schedule(3e-4, 40, "cosine", 4).rates(range(1, 41)))
    assert "assumed" not in notes
    lr, _ = rates("--steps", "40", "--schedule", "linear", "--warmup", "0")
    assert lr == pytest.approx(Schedule(1e-5, 40, "linear").rates(range(1, 41)))


def test_a_config_gives_the_forecast_of_the_same_weights_and_flags(check, models):
    values = TRL | {"optim": "adafactor", "weight_decay": 0.1, "learning_rate": 1e-4}
    schedule = Schedule(1e-4, 60, "linear")
    plain = preflight(
        models["bfloat16"], schedule, optimizer="adafactor-absolute", weight_decay=0.1
    )
    assert check(values)["bf16"].frozen_share.tolist() == plain["bf16"].frozen_share.tolist()


def test_only_the_adapters_of_the_named_modules_are_counted(check):
    tensors = check(TUNE | {"model": TUNE_LORA | {"lora_rank": 4}})["bf16"].tensors
    module = "model.layers.0.self_attn.q_proj"
    assert {n: t.size for n, t in tensors.items()} == {
        f"{module}.lora_{x}.weight": 128 for x in "AB"
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_save_it(tmp_path, models, check, encoding):
    lines = ["# Café", "model_name_or_path: x/y", "learning_rate: 1e-5", "max_steps: '60'"]
    lines += ["bf16: True", "packing: yes", "dtype: bfloat16", "warmup_steps:"]
    (path := tmp_path / "config.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    saved = preflight(path, model=models["bfloat16"], launcher="none").to_dict()
    assert saved == check(TRL).to_dict()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("chinese", ["学习率不要太大", "主LoRA", "LoRA用", "习注够混时"])
@pytest.mark.parametrize(
    ("name", "text"), [("c.yaml", "# {0}\nbase_model: {0}\n"), ("c.json", '{{"base_model": "{}"}}')]
)
def test_chinese_is_read_as_it_was_written(tmp_path, name, text, chinese, encoding):
    (tmp_path / name).write_bytes(text.format(chinese).encode(encoding))
    assert Config.load(tmp_path / name).values == {"base_model": chinese}


MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base_model: !!python/object/apply:os.mkdir [ran]", "line 1, is not plain YAML"),
        ("a: [1", "is not plain YAML"),
        ("- 1", "no keys and values"),
        ("#" * 1_000_001, "over 1,000,000 bytes"),
        ("a: " + "[" * 200 + "]" * 200, "limit of 100 levels"),
        (MERGES, "over 10,000 keys|not recognized"),  # newer PyYAML drops the repeats itself
        ("".join(f"k{i}: 1\n" for i in range(10_001)), "over 10,000 keys"),
        ("seed: 1", "not recognized as a config of torchtune, axolotl"),
        ("distributed_type: FSDP", "give it with --launcher"),
        ("learning_rate: 1,5e-5", "learning_rate is '1,5e-5'; give a number"),
        ("learning_rate: 1e-5\nbf16: maybe", "bf16 is 'maybe'"),
        ("learning_rate: 1e-5\nlr_scheduler_type: reduce_lr_on_plateau", "--schedule"),
        ("learning_rate: 1e-5\nmodel_name_or_path: ./gone", "does not exist.*--weights"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_configs(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        preflight("c.yaml")
    assert not (tmp_path / "ran").exists()


def test_a_component_is_never_imported(tmp_path, monkeypatch, check):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    optimizer = {"_component_": "trap.Optimizer", "lr": "${rate}"}
    prediction = check(TUNE | {"optimizer": optimizer, "rate": 1e-5, "trust_remote_code": True})
    assert (prediction.setup.harm, prediction.lr[0]) == ("undetermined", 1e-5)
    assert "does not know this optimizer" in " ".join(prediction.notes)
