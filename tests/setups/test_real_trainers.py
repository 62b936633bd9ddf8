"""Trainer and TRL, started from the same file that `preflight` reads."""

import json
from unittest import mock

import pytest
import torch
import yaml

from tests.setups.helpers import assert_the_edit_fixes, written
from ulpfreeze import Schedule, optim, preflight

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
COMMON = {
    "learning_rate": 1e-5,
    "max_steps": 40,
    "use_cpu": True,
    "bf16": True,
    "report_to": "none",
}


def start_trainer(path):
    """As transformers' run_clm.py does."""
    from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

    values = yaml.safe_load(path.read_text())
    (args,) = HfArgumentParser(TrainingArguments).parse_yaml_file(path, allow_extra_keys=True)
    model = AutoModelForCausalLM.from_pretrained(
        values["model_name_or_path"], dtype=values.get("dtype")
    )
    return Trainer(model, args, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16)


class Started(Exception):
    pass


def start_trl(path):
    from trl import SFTTrainer
    from trl.scripts import sft

    def stop(trainer, *_, **__):
        raise Started(trainer)

    parsed = sft.make_parser().parse_args_and_config(["--config", str(path)])
    with mock.patch.object(SFTTrainer, "train", stop), pytest.raises(Started) as started:
        sft.main(*parsed)
    return started.value.args[0]


@pytest.fixture
def values(tmp_path, models):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text((json.dumps({"text": "to be"}) + "\n") * 16)

    def of(start, saved, keys):
        own = {"block_size": 8}
        if start is start_trl:
            own = {"dataset_name": str(tmp_path / "data"), "max_length": 8, "packing": False}
        paths = {"model_name_or_path": models[saved], "output_dir": str(tmp_path / "out")}
        return COMMON | paths | own | keys

    return of


def shortest(trainer):
    trained = (p.dtype for p in trainer.model.parameters() if p.requires_grad)
    return FORMATS[min(trained, key=lambda dtype: dtype.itemsize)]


LORA = {"dtype": "bfloat16", "use_peft": True}
IN_KWARGS = {"dtype": "float32", "model_init_kwargs": {"dtype": "bfloat16"}}
IN_JSON = {"model_init_kwargs": '{"dtype": "bfloat16"}'}
SETUPS = [
    (start_trainer, "bfloat16", {}, "bf16"),
    (start_trainer, "float32", {}, "fp32"),
    (start_trainer, "bfloat16", {"dtype": "float32"}, "fp32"),
    (start_trainer, "float32", {"dtype": "bfloat16"}, "bf16"),
    (start_trl, "bfloat16", {}, "fp32"),
    (start_trl, "bfloat16", {"dtype": "auto"}, "bf16"),
    (start_trl, "float32", {"dtype": "bfloat16"}, "bf16"),
    (start_trl, "bfloat16", {"dtype": None}, "bf16"),
    (start_trl, "float32", IN_KWARGS, "bf16"),
    (start_trl, "float32", IN_JSON, "bf16"),
    (start_trl, "bfloat16", {"model_init_kwargs": {"dtype": None}}, "bf16"),
    (start_trl, "bfloat16", LORA, "fp32"),
    (start_trl, "bfloat16", LORA | {"lora_modules_to_save": ["lm_head"]}, "bf16"),
    (start_trl, "bfloat16", LORA | {"load_in_4bit": True}, "bf16"),
]


@pytest.mark.parametrize(("start", "saved", "keys", "stored"), SETUPS)
def test_the_trainers_dtypes_are_those_of_the_setup(start, saved, keys, stored, values, tmp_path):
    path = written(tmp_path, values(start, saved, keys))
    read, trainer = preflight(path), start(path)
    live = preflight(trainer)
    assert trainer.optimizer is None and trainer.lr_scheduler is None
    trainer.args.max_steps = 1
    trainer.train()
    assert shortest(trainer) == read.setup.stored == live.setup.stored == stored
    assert read.setup.master_weights is live.setup.master_weights is (stored == "fp32")
    assert (read.setup.harm, read.parameters) == (live.setup.harm, live.parameters)
    assert read.lr == pytest.approx(live.lr)


@pytest.mark.parametrize("start", [start_trainer, start_trl])
def test_the_edit_gives_the_trainer_fp32_weights(start, values, tmp_path):
    edited = assert_the_edit_fixes(tmp_path, values(start, "bfloat16", {"dtype": "auto"}))
    assert shortest(start(written(tmp_path, edited))) == "fp32"


@pytest.mark.parametrize("keys", [IN_KWARGS, IN_JSON])
def test_the_edit_reaches_a_dtype_in_model_init_kwargs(keys, values, tmp_path):
    edited = assert_the_edit_fixes(tmp_path, values(start_trl, "bfloat16", keys))
    assert shortest(start_trl(written(tmp_path, edited))) == "fp32"


def test_trl_casts_the_adapters_of_a_model_that_was_saved_quantized(values, tmp_path, models):
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    original, base = models["bfloat16"], tmp_path / "base"
    four_bit = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(original, quantization_config=four_bit)
    model.save_pretrained(base)
    AutoTokenizer.from_pretrained(original).save_pretrained(base)
    keys = LORA | {"model_name_or_path": str(base)}
    path = written(tmp_path, values(start_trl, "bfloat16", keys))
    assert shortest(start_trl(path)) == preflight(path, model=original).setup.stored == "bf16"


def test_trl_trains_the_head_for_a_chat_template_that_adds_tokens(values, tmp_path, models):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(models["bfloat16"])
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = "{{ messages }}<turn>"
    tokenizer.save_pretrained(tmp_path / "chat")
    keys = LORA | {"chat_template_path": str(tmp_path / "chat")}
    path = written(tmp_path, values(start_trl, "bfloat16", keys))
    setup = preflight(path).setup
    assert shortest(start_trl(path)) == setup.stored == "bf16" and setup.harm == "undetermined"


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize("key", ["use_transformers_continuous_batching", "use_transformers_paged"])
def test_generation_casts_an_fp32_model_for_good(kind, key, tmp_path, models):
    import trl
    from datasets import Dataset

    keys = COMMON | {key: True, "output_dir": str(tmp_path / "out"), "num_generations": 2}
    trainer = getattr(trl, f"{kind}Trainer")(
        model=models["float32"],
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=getattr(trl, f"{kind}Config")(**keys),
        train_dataset=Dataset.from_dict({"prompt": ["to be"] * 16}),
    )
    live = preflight(trainer).setup
    read = preflight(written(tmp_path, keys | {"model_name_or_path": models["float32"]})).setup
    assert shortest(trainer) == "fp32"
    stop = mock.patch.object(type(trainer.model), "generate_batch", side_effect=Started)
    with stop, pytest.raises(Started):
        trainer.train()
    assert shortest(trainer) == live.stored == read.stored == "bf16"
    assert live.harm == read.harm == "severe"


def test_torchao_does_not_round_fp16_weights_stochastically(values, tmp_path):
    keys = {"dtype": "float16", "optim": "adamw_torch_8bit", "learning_rate": 1e-7}
    keys["optim_args"] = "bf16_stochastic_round=True"
    path = written(tmp_path, values(start_trainer, "float32", keys))
    assert preflight(path).rounding == preflight(start_trainer(path)).rounding == "nearest"


def test_the_edit_for_8_bit_state_gives_an_optimizer_that_rounds_stochastically(values, tmp_path):
    keys = {"dtype": "auto", "optim": "paged_adamw_8bit"}
    edited = assert_the_edit_fixes(tmp_path, values(start_trl, "bfloat16", keys))
    trainer = start_trl(written(tmp_path, edited))
    live = preflight(trainer)
    assert trainer.create_optimizer().bf16_stochastic_round
    assert (live.rounding, live.setup.harm, live.setup.moments) == ("stochastic", "none", "8-bit")


def test_a_module_is_judged_by_its_own_dtypes_and_groups():
    torch.manual_seed(0)
    model, schedule = torch.nn.TransformerEncoderLayer(32, 2, 64), Schedule(1e-2, 50, "constant")
    what_if = preflight(model, Schedule(1e-5, 50))
    assert (what_if.setup.harm, what_if["bf16"].harm) == ("none", "severe")

    model.bfloat16().linear2.float()
    slow = list(model.linear1.parameters())
    rest = [p for name, p in model.named_parameters() if not name.startswith("linear1")]
    groups = [{"params": slow, "lr": 1e-5}, {"params": rest, "lr": 1e-2}]
    result = preflight(model, schedule, optimizer=torch.optim.AdamW(groups))
    progress = {name: t.delivered_progress for name, t in result["bf16"].tensors.items()}
    assert progress["linear1.weight"] < 0.1 < 0.9 < progress["self_attn.in_proj_weight"]
    assert result.left_out["linear2.weight"] == "kept in fp32"
    assert preflight(model, schedule, optimizer=optim.AdamW(groups)).setup.harm == "none"
