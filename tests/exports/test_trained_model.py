"""The written folder is the trained model: its files, ties, fp32 tensors and final weights."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from tests.exports.models import (
    MODELS,
    TEXT,
    assert_same_logits,
    load,
    load_fp32,
    nudged,
    save_base,
    stored,
)
from tests.setups.helpers import tiny_llama
from ulpfreeze import Export, InputError, export

pytestmark = pytest.mark.filterwarnings("ignore")
ROUTER = "model.layers.0.mlp.gate.e_score_correction_bias"


def lora(base, folder, size=0.05, **options):
    torch.manual_seed(0)
    model = nudged(get_peft_model(load_fp32(base), LoraConfig(**options)), size)
    model.save_pretrained(folder)
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def chat_base(tmp_path):
    tiny_llama(tmp_path / "base", "bfloat16")
    (tmp_path / "base" / "chat_template.jinja").write_text("the base's")
    return tmp_path / "base"


def test_the_config_tokenizer_and_generation_settings_are_the_tuned_ones(chat_base, tmp_path):
    tuned, out = tmp_path / "tuned", tmp_path / "out"
    model = nudged(load_fp32(chat_base))
    model.config.rope_parameters["rope_theta"] = 5e5
    model.generation_config.eos_token_id = 65
    model.save_pretrained(tuned)
    hf.AutoTokenizer.from_pretrained(chat_base, eos_token="A").save_pretrained(tuned)
    # As transformers 4 saved it. The base's file would win over this.
    (tuned / "chat_template.jinja").unlink()
    edit(tuned / "tokenizer_config.json", chat_template="the tuned")
    (tuned / "train.py").write_text("TOKEN = 'secret'")

    result = export(chat_base, tuned, out=out)
    written, tokenizer = load(out), hf.AutoTokenizer.from_pretrained(out)
    assert (written.config.rope_parameters["rope_theta"], written.dtype) == (5e5, torch.bfloat16)
    assert (written.generation_config.eos_token_id, tokenizer.eos_token) == (65, "A")
    assert tokenizer.chat_template == "the tuned"
    assert not (out / "train.py").exists()
    result.save(tmp_path / "result.json")
    saved = Export.load(tmp_path / "result.json")
    assert (saved.source, set(saved.files.values())) == (str(tuned), {"tuned"})


def test_a_checkpoint_takes_its_runs_tokenizer_before_the_bases(chat_base, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    lora(chat_base, run / "checkpoint-5")
    tokenizer = hf.AutoTokenizer.from_pretrained(chat_base, chat_template="the run's")
    tokenizer.chat_template = "the run's"
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained(run)
    result = export(chat_base, run / "checkpoint-5", out=out)
    assert hf.AutoTokenizer.from_pretrained(out).chat_template == "the run's"
    assert "From the base model: config.json, generation_config.json" in str(result)
    assert any("<end>" in note and "may not stop" in note for note in result.notes)
    assert any("no rows for the tuned tokenizer's <end>" in note for note in result.notes)


def test_stray_files_beside_the_weights_are_not_taken_for_a_tokenizer(chat_base, tmp_path):
    torch.save(nudged(load_fp32(chat_base)).state_dict(), tmp_path / "tuned.pt")
    (tmp_path / "vocab.txt").write_text("words")
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    result = export(chat_base, tmp_path / "tuned.pt", out=tmp_path / "out")
    assert set(result.files.values()) == {"base"}
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "the base's"


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_saved_embedding_does_not_become_the_head(tmp_path, rounding):
    base, out = save_base("tied", tmp_path / "base"), tmp_path / "out"
    trained = lora(base, tmp_path / "lora", modules_to_save=["embed_tokens"])
    result = export(base, tmp_path / "lora", rounding=rounding, out=out)
    written = load(out)
    assert written.config.tie_word_embeddings is False
    assert torch.equal(written.lm_head.weight, load(base).lm_head.weight)
    embedding = trained.get_input_embeddings().weight
    torch.testing.assert_close(written.model.embed_tokens.weight, embedding.bfloat16())
    assert "untied" in str(result)


@pytest.mark.parametrize("classes", [None, ["LlamaModel"]])
def test_a_head_that_the_bases_config_does_not_name_is_untied_too(tmp_path, classes):
    base = save_base("tied", tmp_path / "base")
    trained = lora(base, tmp_path / "lora", modules_to_save=["embed_tokens"], task_type="CAUSAL_LM")
    edit(base / "config.json", architectures=classes)
    export(base, tmp_path / "lora", "fp32", out=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), trained)


def test_a_tie_that_full_training_broke_is_measured_from_the_embedding(tmp_path):
    base = save_base("tied", tmp_path / "base")
    model = load_fp32(base)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    nudged(model, 1e-3).save_pretrained(tmp_path / "tuned")  # its config still says tied
    changed = model.lm_head.weight.bfloat16() != load(base).lm_head.weight
    for i, tuned in enumerate((tmp_path / "tuned", model, model.state_dict())):
        result = export(base, tuned, out=tmp_path / f"out{i}")
        written = load(tmp_path / f"out{i}")
        assert written.config.tie_word_embeddings is False
        assert torch.equal(written.lm_head.weight, model.lm_head.weight.bfloat16())
        share = result["bf16"].tensors["lm_head.weight"].changed_share
        assert share == changed.double().mean().item()


def test_a_tie_that_the_base_stores_twice_is_rounded_once(tmp_path):
    base = save_base("tied", tmp_path / "base")
    tensors = stored(base)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    model = load_fp32(base)
    model.lm_head.weight = model.model.embed_tokens.weight  # transformers 5.0 loads them apart
    nudged(model, 1e-4).save_pretrained(tmp_path / "tuned")
    export(base, tmp_path / "tuned", rounding="stochastic", out=tmp_path / "out")
    written = stored(tmp_path / "out")
    assert torch.equal(written["lm_head.weight"], written["model.embed_tokens.weight"])
    assert not torch.equal(written["lm_head.weight"], tensors["lm_head.weight"])
    assert load(tmp_path / "out").config.tie_word_embeddings


@pytest.mark.parametrize("fmt", ["bf16", "e4m3:scaled"])
def test_a_router_bias_stays_in_fp32(tmp_path, fmt):
    base = save_base("deepseek", tmp_path / "base")
    lora(base, tmp_path / "lora", target_modules=["o_proj"])
    result = export(base, tmp_path / "lora", fmt, out=tmp_path / "out")
    assert torch.equal(load(tmp_path / "out").state_dict()[ROUTER], torch.linspace(6.817, 7.063, 8))
    assert result.left_out[ROUTER] == "kept in fp32"
    assert ROUTER in str(result).partition("Left in fp32")[2]


def test_what_transformers_keeps_in_fp32_stays_in_fp32_from_an_fp32_base(tmp_path):
    model = load_fp32(save_base("deepseek", tmp_path / "bf16"))
    model.save_pretrained(tmp_path / "base")
    export(tmp_path / "base", nudged(model), out=tmp_path / "out")
    in_fp32 = {name for name, t in stored(tmp_path / "out").items() if t.dtype == torch.float32}
    loaded = load(tmp_path / "base", dtype=torch.bfloat16).state_dict()
    assert ROUTER in in_fp32 and in_fp32 == {n for n in loaded if loaded[n].dtype == torch.float32}


def test_any_model_keeps_its_fp32_tensors_and_its_trained_buffers(tmp_path):
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(8, 8).bfloat16(), torch.nn.BatchNorm1d(8))
    tuned = nudged(copy.deepcopy(base).float(), 1e-3)
    tuned(torch.randn(4, 8))
    export(base, tuned, out=tmp_path)
    tuned[0].bfloat16()
    torch.testing.assert_close(stored(tmp_path), dict(tuned.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma3", "deepseek", "gpt2", "t5"])
def test_a_module_is_written_as_it_is(tmp_path, name):
    base = save_base(name, tmp_path / "base")
    model = nudged(load_fp32(base), 0.05)
    model.generation_config.max_new_tokens = 7
    export(load(base) if name == "t5" else base, model, "fp32", out=tmp_path / "out")
    written = load(tmp_path / "out")
    assert_same_logits(written, model)
    assert written.generation_config.max_new_tokens == 7


def test_new_tensors_and_rows_do_not_count_as_change(tmp_path):
    base = save_base("llama", tmp_path / "base")
    model = nudged(load_fp32(base), 1e-4)
    before = export(base, model)["bf16"]
    model.resize_token_embeddings(60, mean_resizing=False)
    assert vars(export(base, model)["bf16"].nearest) == vars(before.nearest)
    assert before.recommended == "stochastic"

    probe = load_fp32(base, hf.AutoModelForSequenceClassification)
    result = export(base, probe, out=tmp_path / "out")
    assert result.left_out["score.weight"] == "new" and result["bf16"].delivered_progress is None
    assert "no change to measure" in str(result).replace("\n", " ")
    assert torch.equal(load(tmp_path / "out").score.weight, probe.score.weight.bfloat16())


@pytest.mark.parametrize("final", ["", "final", "final_model"])
@pytest.mark.parametrize("shard", ["3kB", "1GB"])
def test_the_final_model_comes_before_the_checkpoints(tmp_path, final, shard):
    base, run = save_base("llama", tmp_path / "base"), tmp_path / "run"
    model = load_fp32(base)
    nudged(model, 0.05).save_pretrained(run / "checkpoint-500")
    assert "last checkpoint is used: checkpoint-500" in export(base, run).notes[0]
    nudged(model, 0.05).save_pretrained(run / final, max_shard_size=shard)
    result = export(base, run, "fp32", out=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), model)
    assert "final model" in result.notes[0] and "checkpoint-500" not in result.source


def test_a_final_model_older_than_the_last_checkpoint_is_not_used(tmp_path):
    base, run = save_base("llama", tmp_path / "base"), tmp_path / "run"
    model = load_fp32(base)
    nudged(model).save_pretrained(run)
    (run / "trainer_state.json").write_text('{"global_step": 300}')
    nudged(model).save_pretrained(run / "checkpoint-500")
    assert export(base, run).source == str(run / "checkpoint-500")


def test_an_adapter_with_the_names_of_transformers_4(tmp_path):
    base, folder = save_base("llava", tmp_path / "base"), tmp_path / "lora"
    trained = lora(base, folder, target_modules=r".*language_model.*q_proj")
    tensors = stored(folder)
    old = {n.replace("model.language_model", "language_model.model"): tensors[n] for n in tensors}
    assert old.keys().isdisjoint(tensors)
    save_file(old, folder / "adapter_model.safetensors")
    export(base, folder, "fp32", out=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), trained)


def test_a_lora_on_a_convolution(tmp_path):
    base = save_base("llava", tmp_path / "base")
    trained = lora(base, tmp_path / "lora", target_modules=["patch_embedding"])
    export(base, tmp_path / "lora", "fp32", out=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), trained)


def test_a_config_beside_the_adapter_gives_its_settings_and_not_its_quantization(tmp_path):
    base, folder = save_base("tied", tmp_path / "base"), tmp_path / "lora"
    trained = lora(base, folder)
    shutil.copy(base / "config.json", folder)
    quantized = {"quantization_config": {"load_in_4bit": True}}
    edit(folder / "config.json", eos_token_id=9, tie_word_embeddings=False, **quantized)
    export(base, folder, "fp32", out=tmp_path / "out")
    written = load(tmp_path / "out")
    assert_same_logits(written, trained)
    assert written.config.eos_token_id == 9


@pytest.mark.parametrize("key", ["kasa_config", "use_something_new", "later_config"])
def test_an_unknown_kind_of_adapter_is_refused_by_name(tmp_path, key):
    base = save_base("llama", tmp_path / "base")
    lora(base, tmp_path / "lora")
    edit(tmp_path / "lora" / "adapter_config.json", **{key: {"beta": 1e-4}})
    with pytest.raises(InputError, match=f"with `{key}`, and only plain LoRA"):
        export(base, tmp_path / "lora")


def test_what_cannot_be_reproduced_is_refused_for_its_cause(tmp_path):
    base = save_base("tied", tmp_path / "base")
    with pytest.raises(InputError, match="LoRA matrices and no adapter_config"):
        export(base, lora(base, tmp_path / "lora", modules_to_save=["embed_tokens"]))
    edit(base / "config.json", model_type="own", architectures=["OwnModel"])
    with pytest.raises(InputError, match=r"a head may be tied.*custom code is never run"):
        export(base, tmp_path / "lora")

    deep = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match=r"lacks model\.layers\.1"):
        export(deep, MODELS["llama"]())

    experts = save_base("deepseek", tmp_path / "experts")
    with pytest.raises(InputError, match="the layout that transformers uses in memory"):
        export(experts, nudged(load_fp32(experts)).state_dict())
    lora(experts, tmp_path / "whole", target_modules=["o_proj"], modules_to_save=["mlp.experts"])
    with pytest.raises(InputError, match="fuses, splits or permutes"):
        export(experts, tmp_path / "whole")


def test_a_base_whose_name_only_shares_a_prefix_gets_a_note(tmp_path):
    base = save_base("llama", tmp_path / "Small-Instruct")
    lora(base, tmp_path / "lora")
    for named, is_noted in (("maker/Small", True), ("maker/Small-Instruct", False)):
        edit(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path=named)
        assert any(named in note for note in export(base, tmp_path / "lora").notes) == is_noted


@pytest.mark.slow
def test_the_plain_models_need_nothing_of_transformers():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from ulpfreeze.exports.architecture import PLAIN_MODELS

    for name in PLAIN_MODELS:
        kind = hf.MODEL_FOR_CAUSAL_LM_MAPPING[hf.CONFIG_MAPPING[name]]
        assert not get_checkpoint_conversion_mapping(name)
        assert not (kind._keep_in_fp32_modules or kind._keep_in_fp32_modules_strict)


@pytest.mark.slow
def test_gpt2_is_exported_without_importing_torch_or_transformers(tmp_path):
    """Those imports take 400 MB. A checkpoint's optimizer state must not bring them in."""
    base, checkpoint = save_base("gpt2", tmp_path / "base"), tmp_path / "run" / "checkpoint-1"
    lora(base, tmp_path / "lora")
    model = nudged(load_fp32(base))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(4)[None]).logits.sum().backward()
    optimizer.step()
    model.save_pretrained(checkpoint)
    torch.save(optimizer.state_dict(), checkpoint / "optimizer.pt")
    script = (
        "import sys, ulpfreeze\n"
        "for tuned in ('run', 'lora'):\n"
        "    ulpfreeze.export('base', tuned, out=tuned + '-out')\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
