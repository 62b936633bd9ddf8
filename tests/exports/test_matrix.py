"""Each architecture under each kind of training: the written folder against the live model.

PEFT's unmerged model is the reference, since its own merge is wrong for a LoRA on a tied tensor.
"""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from tests.exports.models import (
    MODELS,
    VOCABULARY,
    assert_same_logits,
    load,
    load_fp32,
    logits,
    nudged,
    save_base,
    stored,
)
from ulpfreeze import InputError, export

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ATTENTION = {"gpt2": ["c_attn", "c_proj"], "neox": ["query_key_value"], "t5": ["q", "v"]}
ATTENTION |= {"deepseek": ["q_b_proj", "o_proj"], "bert": ["value"], "classifier": ["value"]}
# For each kind: its modules_to_save, its extra LoRA targets, and its other LoraConfig options.
ADAPTERS = {
    "lora": ((), (), {}),
    "all-linear": ((), (), {"target_modules": "all-linear", "use_rslora": True, "r": 3}),
    "saved embedding": (["embedding"], (), {}),
    "saved head": (["head"], (), {}),
    "saved both": (["embedding", "head"], (), {}),
    "saved and tied": (["embedding"], (), {"ensure_weight_tying": True}),
    "lora on embedding": ((), ["embedding"], {}),
    "lora on head": ((), ["head"], {}),
    "lora on both, tied": ((), ["embedding"], {"ensure_weight_tying": True}),
    "resized, lora": ((), (), {}),
    "resized, saved embedding": (["embedding"], (), {}),
    "new head, lora": ((), (), {"task_type": "SEQ_CLS"}),
    "dora": ((), (), {"use_dora": True}),
}
KINDS = ["full", "resized, full", "new head, full", *ADAPTERS]
# Every other cell must give the trained model's logits.
REFUSED = {(name, "dora"): "`use_dora`" for name in MODELS}
REFUSED |= {
    ("deepseek", "all-linear"): "`target_parameters`",
    # PEFT saves none of these, so the trained model is not in the files.
    ("gemma3", "resized, saved embedding"): "lm_head.weight.*resized a tensor",
    ("llava", "resized, saved embedding"): "lm_head.weight.*resized a tensor",
    ("t5", "new head, lora"): "needs classification_head.*never saved",
    ("bart", "new head, lora"): "needs classification_head.*never saved",
    ("bert", "new head, lora"): "needs bert.pooler.*never saved",
}
# transformers has no LLaVA that classifies.
CELLS = [(n, kind) for n in MODELS for kind in KINDS if n != "llava" or "new head" not in kind]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: save_base(name, tmp_path_factory.mktemp(name)) for name in MODELS}


def train(name, kind, base):
    torch.manual_seed(0)
    if "new head" in kind:
        options = {"num_labels": 3, "ignore_mismatched_sizes": True}
        model = load_fp32(base, hf.AutoModelForSequenceClassification, **options)
    else:
        model = load_fp32(base)
    if "resized" in kind:
        model.resize_token_embeddings(VOCABULARY + 5, mean_resizing=False)
    if "full" in kind:
        return nudged(model, 0.05)
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings() or getattr(model, "classifier", None)
    embeddings = {"embedding": names[model.get_input_embeddings()], "head": names.get(head)}
    saved, adapted, options = ADAPTERS[kind]
    targets = ATTENTION.get(name, ["q_proj", "v_proj"])
    targets = targets + [embeddings[role].rpartition(".")[2] for role in adapted]
    defaults = {"target_modules": targets, "modules_to_save": [embeddings[role] for role in saved]}
    return nudged(get_peft_model(model, LoraConfig(**defaults | options)), 0.05)


@pytest.mark.parametrize(("name", "kind"), CELLS)
def test_the_written_model_is_the_trained_one(bases, name, kind, tmp_path):
    base, tuned, out = bases[name], tmp_path / "tuned", tmp_path / "out"
    trained = train(name, kind, base)
    if kind == "resized, lora" and name in ("gemma3", "llava"):  # PEFT does not notice by itself
        trained.save_pretrained(tuned, save_embedding_layers=True)
    else:
        trained.save_pretrained(tuned)
    if (name, kind) in REFUSED:
        with pytest.raises(InputError, match=REFUSED[name, kind]):
            export(base, tuned, out=out)
        assert not out.exists()
        return
    export(base, tuned, "fp32", out=out)  # nothing is rounded, so any difference is a bug
    written = load(out)
    assert_same_logits(written, trained)
    if not written.config.is_encoder_decoder and written.get_output_embeddings():
        embeddings = written.get_input_embeddings(), written.get_output_embeddings()
        assert written.config.tie_word_embeddings == torch.equal(
            embeddings[0].weight, embeddings[1].weight
        )
    if kind in ("full", "lora"):
        assert not torch.allclose(logits(load_fp32(base)), logits(trained), atol=1e-3)
        export(base, tuned, "bf16", out=tmp_path / "bf16")
        assert torch.equal(logits(load(tmp_path / "bf16")), logits(load(out, dtype=torch.bfloat16)))
        assert stored(tmp_path / "bf16").keys() == stored(base).keys()
