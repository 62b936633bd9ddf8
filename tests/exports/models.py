"""Tiny models of real architectures, and training that moves them far enough to show in logits."""

import copy

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

VOCABULARY, IMAGE = 48, 47
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24}
TEXT |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
BART = {"vocab_size": VOCABULARY, "d_model": 16, "max_position_embeddings": 16, "init_std": 0.2}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
DEEPSEEK = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
DEEPSEEK |= {"first_k_dense_replace": 0, "moe_intermediate_size": 8, "num_key_value_heads": 2}
DEEPSEEK |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}

MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)),
    "tied": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **TEXT)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_positions=16, **TEXT)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)),
    "deepseek": lambda: hf.DeepseekV3ForCausalLM(
        hf.DeepseekV3Config(v_head_dim=4, **TEXT, **DEEPSEEK)
    ),
    "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(
            text_config=TEXT | {"head_dim": 8, "num_key_value_heads": 2},
            vision_config=VISION,
            mm_tokens_per_image=4,
            image_token_index=IMAGE,
        )
    ),
    "llava": lambda: hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(
            text_config=hf.LlamaConfig(**TEXT),
            vision_config=hf.CLIPVisionConfig(**VISION),
            image_token_index=IMAGE,
            vision_feature_layer=-1,
        )
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    ),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "classifier": lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)),
}


def save_base(name, folder):
    """Save a tiny model in bf16, with the quirks of the real model's files."""
    torch.manual_seed(0)
    model = nudged(MODELS[name](), 0.05)  # Gemma 3's projector begins at 0
    if name == "gpt2":  # in fp32, and without the prefix `transformer.`
        model.config.architectures = ["GPT2LMHeadModel"]
        model.config.save_pretrained(folder)
        save_file(model.transformer.state_dict(), folder / "model.safetensors", {"format": "pt"})
        return folder
    model.bfloat16()
    if name == "deepseek":
        model.model.layers[0].mlp.gate.e_score_correction_bias = torch.linspace(6.817, 7.063, 8)
    model.save_pretrained(folder, max_shard_size="3kB" if name == "llama" else "1GB")
    return folder


def load(folder, auto=None, **options):
    """Load the class that the config names. A weight may be missing only with `auto`."""
    model_class = auto or getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert auto or not report["missing_keys"]
    return model


def load_fp32(folder, auto=None, **options):
    """Load in fp32, sharing no memory with the files."""
    return copy.deepcopy(load(folder, auto, dtype=torch.float32, **options))


def nudged(model, size=2e-5):
    generator = torch.Generator().manual_seed(1)
    for p in model.parameters():
        p.data += torch.randn(p.shape, generator=generator) * size * p.requires_grad
    return model


@torch.no_grad()
def logits(model):
    config, tokens = model.config, torch.arange(3, 43, 4)[None]
    inputs = {"input_ids": tokens}
    if config.is_encoder_decoder:
        tokens[0, -1] = config.eos_token_id
        inputs["decoder_input_ids"] = tokens
    if hasattr(config, "vision_config"):
        tokens[0, 1:5] = IMAGE
        inputs["pixel_values"] = torch.linspace(-1, 1, 48).view(1, 3, 4, 4).sin().to(model.dtype)
    return model.eval()(**inputs).logits


def assert_same_logits(written, trained):
    torch.testing.assert_close(logits(written), logits(trained), rtol=1e-4, atol=1e-4)


def stored(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
