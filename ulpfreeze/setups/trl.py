"""TRL's scripts and command line."""

import json

from ulpfreeze.results.setup import BY_RUN
from ulpfreeze.setups import saved_model, trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.saved_model import SavedModel
from ulpfreeze.setups.settings import Edit, Lora, TrainerSettings
from ulpfreeze.setups.tensors import module_globs

# With either of these, GRPO and RLOO cast the model for generation, and never cast it back.
CASTING_KEYS = ("use_transformers_continuous_batching", "use_transformers_paged")
# Keys of preference and RL training, whose default learning rate is lower than SFT's.
_PREFERENCES = ("beta", "reward_funcs", "num_generations", "max_completion_length", *CASTING_KEYS)
# Keys that show TRL. Many other scripts have `max_length`, `dataset_config` or `lora_r` too.
_OWN_KEYS = (
    *("use_peft", "packing", "packing_strategy", "padding_free", "loss_type", "use_vllm"),
    *("dataset_text_field", "dataset_train_split", "dataset_test_split", "dataset_kwargs"),
    *("model_init_kwargs", "assistant_only_loss", "completion_only_loss", "chat_template_path"),
    *("reward_model_name_or_path", "center_rewards_coefficient", "desirable_weight"),
    *_PREFERENCES,
)
_KWARGS = "model_init_kwargs"
# PEFT has a default for each architecture. Nearly all are among these.
_DEFAULT_TARGETS = ["q_proj", "v_proj", "c_attn", "query_key_value", "query", "value", "q", "v"]


def owns(config: Config) -> bool:
    return trainer.owns(config) and config.has(*_OWN_KEYS) and not config.has(*trainer.OWN_KEYS)


def read(config: Config, saved: SavedModel) -> TrainerSettings:
    key = _dtype_key(config)
    named = "auto" if config.is_null(key) else trainer.named_format(config, key)
    model_format = saved.format if named == "auto" else named or "fp32"
    lr = 1e-6 if config.has(*_PREFERENCES) else 2e-5
    settings = trainer.from_arguments(config, "trl", model_format, lr)
    settings.read_in = f"TRL 1.21, {trainer.READ_IN}"
    if not settings.mixed_precision and config.flag("bf16", True):
        settings.mixed_precision = "bf16"
    if named is None:
        settings.because = ["with no `dtype`, TRL loads the model in fp32"]
    else:
        quoted = f"an empty `{key}`" if config.is_null(key) else config.quote(key)
        settings.because = [f"{quoted} loads the model in {model_format}"]
    if key.endswith("torch_dtype"):
        settings.notes.append(
            "This result is for older TRL versions, which apply `torch_dtype`. TRL 1.21's scripts "
            "ignore that key and load fp32, which does not freeze."
        )
    load_fp32 = _load_fp32(config, key)
    settings.edits = trainer.edits(settings, load_fp32)
    if config.flag("use_peft"):
        _add_lora(config, settings, saved)
    casting = [key for key in CASTING_KEYS if config.flag(key)]
    if casting and settings.mixed_precision and not config.flag("use_vllm"):
        cast_for_generation(settings, settings.mixed_precision, config.quote(casting[0]))
        turn_off: dict[str, object] = dict.fromkeys(casting, False)
        settings.edits = trainer.edits(settings, turn_off, turn_off | load_fp32)
    return settings


def cast_for_generation(settings: TrainerSettings, fmt: str, option: str) -> None:
    settings.cast_to(fmt)
    settings.cast_while_training = True
    settings.master_copy, settings.settled_by = False, None
    settings.because = [f"with {option}, TRL's first generation casts the model to {fmt} for good"]


def _dtype_key(config: Config) -> str:
    """TRL's scripts let `model_init_kwargs` override `dtype`, also with an empty value."""
    config.mapping(_KWARGS)  # refuses anything but a mapping
    for key in (f"{_KWARGS}.dtype", "dtype"):
        if config.has(key) or config.is_null(key):
            return key
    return config.first("dtype", f"{_KWARGS}.torch_dtype", "torch_dtype")


def _load_fp32(config: Config, key: str) -> dict[str, object]:
    section, _, name = key.rpartition(".")
    if section and isinstance(config.get(section), str):  # JSON text is replaced whole
        return {section: json.dumps(config.mapping(section) | {name: "float32"}, default=str)}
    return {key: "float32"}


def _quantization(config: Config, saved: SavedModel) -> tuple[int | None, str]:
    """Return the bits of a base model that bitsandbytes quantizes, and what says so."""
    for bits in (4, 8):
        if config.flag(key := f"load_in_{bits}bit"):
            return bits, config.quote(key)
    for key in (_KWARGS, f"{_KWARGS}.quantization_config"):
        if in_kwargs := saved_model.bnb_bits(config.mapping(key)):
            return in_kwargs, f"`load_in_{in_kwargs}bit` in `{_KWARGS}`"
    return saved.bnb_bits, f"a model that was saved in {saved.bnb_bits} bits"


def _add_lora(config: Config, settings: TrainerSettings, saved: SavedModel) -> None:
    targets = config.names("lora_target_modules") or _DEFAULT_TARGETS
    rank = int(config.number("lora_r", 16))
    settings.lora = Lora(rank, None if targets == ["all-linear"] else targets, "fp32")
    settings.trained = module_globs(config.names("lora_modules_to_save"))
    bits, cause = _quantization(config, saved)
    settings.four_bit = bits == 4
    if bits and settings.mixed_precision == "bf16":
        settings.cast_to("bf16")
        settings.because = [
            f"with {cause} and bf16 mixed precision, TRL casts the adapters to bf16"
        ]
        settings.edits = [
            Edit(dict(trainer.STOCHASTIC), "stochastic"),
            Edit({"bf16": False, "fp16": True}),
        ]
        return
    if settings.mixed_precision == "bf16":
        saved_model.allow_for_quantized(settings, saved)
    if settings.trained:
        settings.because.append("`lora_modules_to_save` train in that format, beside fp32 adapters")
    elif _clones_chat_template(config):
        _train_head_for_added_tokens(config, settings)
    else:
        settings.because = [
            "with `use_peft: true` only the adapters train, and PEFT makes them fp32"
        ]


def _clones_chat_template(config: Config) -> bool:
    path = config.text("chat_template_path")
    return bool(path) and not path.endswith((".jinja", ".j2"))


def _train_head_for_added_tokens(config: Config, settings: TrainerSettings) -> None:
    """Whether the template adds tokens depends on both tokenizers, which are not read."""
    settings.trained = module_globs(["lm_head"])
    settings.because.append(
        f"if {config.quote('chat_template_path')} adds tokens, TRL trains `lm_head` in that format"
    )
    if settings.model_format != "fp32":
        settings.master_copy, settings.settled_by = None, BY_RUN
