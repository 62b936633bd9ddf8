"""TRL's scripts and command line."""

from ulpfreeze.setups import trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.settings import Edit, Lora, TrainerSettings
from ulpfreeze.setups.tensors import module_globs

# Keys of preference and RL training, whose default learning rate is lower than SFT's.
_PREFERENCES = ("beta", "reward_funcs", "num_generations", "max_completion_length")
_OWN_KEYS = (
    *("use_peft", "lora_r", "load_in_4bit", "load_in_8bit", "packing", "max_length", "loss_type"),
    *(
        "dataset_text_field",
        "dataset_num_proc",
        "dataset_train_split",
        "dataset_config",
        "datasets",
    ),
    *("model_init_kwargs", "assistant_only_loss", "completion_only_loss", "eos_token", "use_vllm"),
    *_PREFERENCES,
)
# PEFT has a default for each architecture. Nearly all are among these.
_DEFAULT_TARGETS = ["q_proj", "v_proj", "c_attn", "query_key_value", "query", "value", "q", "v"]


def owns(config: Config) -> bool:
    return trainer.owns(config) and config.has(*_OWN_KEYS)


def read(config: Config, saved_format: str) -> TrainerSettings:
    lr = 1e-6 if config.has(*_PREFERENCES) else 2e-5
    settings = trainer.from_arguments(config, "trl", saved_format, "fp32", lr)
    settings.read_in = f"TRL 1.20, {trainer.READ_IN}"
    if not settings.mixed_precision and config.flag("bf16", True):
        settings.mixed_precision = "bf16"
    if not config.has(key := trainer.dtype_key(config)):
        settings.because = ["with no `dtype`, TRL loads the model in fp32"]
    elif key == "torch_dtype":
        settings.notes.append(
            "This result is for older TRL versions, which apply `torch_dtype`. TRL 1.20's scripts "
            "ignore that key and load fp32, which does not freeze."
        )
    if config.flag("use_peft"):
        _add_lora(config, settings)
    return settings


def _add_lora(config: Config, settings: TrainerSettings) -> None:
    targets = config.names("lora_target_modules") or _DEFAULT_TARGETS
    settings.four_bit = config.flag("load_in_4bit")
    quantized = settings.four_bit or config.flag("load_in_8bit")
    cast = quantized and settings.mixed_precision == "bf16"
    rank, adapter_format = int(config.number("lora_r", 16)), "bf16" if cast else "fp32"
    settings.lora = Lora(rank, None if targets == ["all-linear"] else targets, adapter_format)
    settings.trained = module_globs(config.names("lora_modules_to_save"))
    if cast:
        key = config.quote("load_in_4bit" if settings.four_bit else "load_in_8bit")
        settings.model_format = "bf16"
        settings.because = [f"with {key} and bf16 mixed precision, TRL casts the adapters to bf16"]
        settings.edits = [
            Edit(dict(trainer.STOCHASTIC), "stochastic"),
            Edit({"bf16": False, "fp16": True}),
        ]
    elif settings.trained:
        settings.because.append("`lora_modules_to_save` train in that format, beside fp32 adapters")
    else:
        settings.because = [
            "with `use_peft: true` only the adapters train, and PEFT makes them fp32"
        ]
