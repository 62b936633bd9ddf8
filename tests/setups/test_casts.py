"""Settings that decide the trained weights' dtype or rounding, and those that only seem to."""

import json
import shutil

import pytest

from tests.setups.helpers import assert_the_edit_fixes, written
from tests.setups.test_configs import AXOLOTL, FACTORY, FSDP2, TRL, TUNE, ZERO
from ulpfreeze import InputError, preflight

FP32 = TRL | {"dtype": "float32"}
LORA = TRL | {"use_peft": True}
BATCHING = FP32 | {"use_transformers_continuous_batching": True}
QLORA = AXOLOTL | {"adapter": "qlora", "load_in_4bit": True}
SHARDED_LORA = AXOLOTL | {"adapter": "lora", "fsdp_config": {"fsdp_version": 2}}
PURE = FACTORY | {"pure_bf16": True}
TORCHAO = {"optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}
KAHAN = {"optim_args": "use_kahan_summation=True"}
OPTIMI = {"_component_": "optimi.AdamW", "lr": 1e-5, "kahan_sum": "${k}"}
IN_KWARGS = {"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}

# A config and its launcher; then the stored format and whether there is a master copy.
STORAGE = [
    (FP32 | {"model_init_kwargs": {"dtype": "bfloat16"}}, "none", "bf16", False),
    (FP32 | {"model_init_kwargs": '{"dtype": "bfloat16"}'}, "none", "bf16", False),
    (TRL | {"model_init_kwargs": {"dtype": "float32"}}, "none", "fp32", True),
    (LORA | IN_KWARGS, "none", "bf16", False),
    (BATCHING, "none", "bf16", False),
    (BATCHING | {"use_peft": True}, "none", "bf16", False),
    (BATCHING | {"bf16": False, "fp16": True}, "none", "fp16", False),
    (BATCHING | {"bf16": False}, "none", "fp32", True),
    (BATCHING | {"use_vllm": True}, "none", "fp32", True),
    (BATCHING, ZERO, "bf16", True),
    (BATCHING, FSDP2, "bf16", None),
    (FP32 | {"use_transformers_paged": True}, "none", "bf16", False),
    (LORA | {"chat_template_path": "org/chat-model"}, "none", "bf16", None),
    (LORA | {"chat_template_path": "org/chat-model"}, ZERO, "bf16", True),
    (LORA | {"chat_template_path": "org/chat-model", "dtype": "float32"}, "none", "fp32", True),
    (LORA | {"chat_template_path": "chat.jinja"}, "none", "fp32", True),
    (TRL | {"deepspeed": {}}, "none", "bf16", False),
    (AXOLOTL | {"deepspeed": {}, "fsdp_config": {}}, None, "bf16", False),
    (QLORA | {"rl": "dpo"}, None, "bf16", False),
    (QLORA | {"rl": "grpo", "fp16": True}, None, "bf16", False),
    (QLORA | {"rl": "orpo"}, None, "fp32", True),
    (
        AXOLOTL | {"adapter": "lora", "load_in_8bit": True, "reward_model": True},
        None,
        "bf16",
        False,
    ),
    (AXOLOTL | {"adapter": "lora", "rl": "dpo"}, None, "fp32", True),
    (SHARDED_LORA | {"rl": "orpo"}, None, "bf16", False),
    (SHARDED_LORA | {"rl": "dpo", "fsdp_config": {"fsdp_version": 1}}, None, "fp32", True),
    (SHARDED_LORA, None, "fp32", True),
    (PURE | {"finetuning_type": "lora", "additional_target": "lm_head"}, None, "bf16", False),
]


@pytest.mark.parametrize(("values", "launcher", "stored", "master"), STORAGE)
def test_the_format_and_the_master_copy(check, values, launcher, stored, master):
    prediction = check(values, launcher)
    assert (prediction.setup.stored, prediction.setup.master_weights) == (stored, master)
    assert len(str(prediction).splitlines()) <= 28


def test_a_cloned_chat_template_may_train_the_head(check):
    prediction = check(LORA | {"chat_template_path": "org/chat-model"}, None)
    assert list(prediction["bf16"].tensors) == ["lm_head.weight"]
    assert (
        prediction.setup.harm == "undetermined" and "ulpfreeze run" in prediction.setup.settled_by
    )


@pytest.mark.parametrize(
    ("values", "rounding"),
    [
        (TRL | TORCHAO, "stochastic"),
        (TRL | TORCHAO | {"dtype": "float16"}, "nearest"),
        (TRL | KAHAN | {"optim": "adamw_anyprecision"}, "kahan"),
        (TRL | KAHAN | {"optim": "adamw_torch"}, "nearest"),
        (AXOLOTL | KAHAN, "nearest"),
        (TUNE | {"optimizer": OPTIMI, "k": True}, "kahan"),
        (TUNE | {"optimizer": OPTIMI, "k": False}, "nearest"),
    ],
)
def test_a_rounding_option_counts_only_where_it_has_an_effect(check, values, rounding):
    assert check(values).rounding == rounding


def test_torchaos_rounding_is_not_advised_for_fp16(check):
    values = TRL | {"dtype": "float16", "learning_rate": 1e-6, "optim": "paged_adamw_8bit"}
    setup = check(values).setup
    assert (setup.edit, setup.cheaper_edit) == ({"dtype": "float32"}, None)


@pytest.mark.parametrize(
    "values",
    [
        FP32 | {"model_init_kwargs": {"dtype": "bfloat16"}},
        TRL | {"model_init_kwargs": '{"dtype": "bfloat16", "use_cache": false}'},
        BATCHING,
        BATCHING | {"dtype": "bfloat16"},
        QLORA | {"rl": "dpo", "learning_rate": 1e-6},
        SHARDED_LORA | {"rl": "dpo", "learning_rate": 1e-6},
    ],
)
def test_the_printed_edit_undoes_the_cast(values, tmp_path, models):
    assert_the_edit_fixes(tmp_path, values, model=models["bfloat16"], launcher="none")


@pytest.mark.parametrize("launcher", ["none", None])
def test_full_fine_tuning_is_told_the_cheapest_keys_too(check, launcher):
    prediction = check(TRL, launcher)
    setup, text = prediction.setup, " ".join(str(prediction).split())
    assert setup.edit == {"dtype": "float32"} and setup.cheaper_edit
    assert all(f"`{key}: {value}`" in text for key, value in setup.cheaper_edit.items())
    after = check(TRL | setup.cheaper_edit).setup
    assert after.harm == "none"
    assert after.bytes_per_parameter == setup.cheaper_edit_bytes_per_parameter == 6


@pytest.mark.parametrize(("method", "stored"), [("bitsandbytes", "bf16"), ("gptq", "fp32")])
@pytest.mark.parametrize(
    ("values", "key"),
    [(LORA, "model_name_or_path"), (AXOLOTL | {"adapter": "lora", "rl": "dpo"}, "base_model")],
)
def test_the_configs_own_model_says_whether_it_is_quantized(
    check, tmp_path, values, key, method, stored
):
    options = {"quant_method": method, "load_in_4bit": method == "bitsandbytes"}
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "config.json").write_text(json.dumps({"quantization_config": options}))
    assert check(values | {key: str(tmp_path / "base")}).setup.stored == stored


def test_a_model_that_is_not_here_is_judged_by_its_name(check):
    assert check(LORA | {"model_name_or_path": "org/model-bnb-4bit"}).setup.harm == "undetermined"
    assert "assumed not to be saved quantized" in " ".join(str(check(LORA)).split())


def test_the_refusal_of_a_quantized_model_gives_no_all_clear(tmp_path, models):
    base = shutil.copytree(models["bfloat16"], tmp_path / "base")
    (base / "config.json").write_text(json.dumps({"quantization_config": {"load_in_4bit": True}}))
    with pytest.raises(InputError, match=r"quantized.*--weights") as raised:
        preflight(written(tmp_path, LORA | {"model_name_or_path": str(base)}))
    assert "fp32" not in str(raised.value)


def test_pure_bf16_leaves_a_model_as_it_was_saved_and_names_the_version(tmp_path, models):
    prediction = preflight(written(tmp_path, PURE), model=models["float32"])
    assert (prediction.setup.stored, prediction.setup.harm) == ("fp32", "none")
    assert "0.9.6" in str(prediction) and "0.9.3" in str(prediction)
    converted = written(tmp_path, PURE | {"mixture_of_depths": "convert"})
    assert preflight(converted, model=models["float32"]).setup.stored == "bf16"
