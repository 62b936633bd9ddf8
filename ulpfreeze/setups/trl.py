"""TRL's scripts and command line."""

from ulpfreeze.setups import trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.tensors import module_globs
from ulpfreeze.setups.training import Edit, Lora, Training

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
_USUAL_TARGETS = ["q_proj", "v_proj", "c_attn", "query_key_value", "query", "value", "q", "v"]


def owns(config: Config) -> bool:
    return trainer.owns(config) and config.has(*_OWN_KEYS)


def read(config: Config) -> Training:
    lr = 1e-6 if config.has(*_PREFERENCES) else 2e-5
    training = trainer.from_arguments(config, "trl", "fp32", lr)
    training.read_in = f"TRL 1.20, {trainer.READ_IN}"
    training.mixed = training.mixed or ("bf16" if config.flag("bf16", True) else None)
    if not config.has(key := trainer.dtype_key(config)):
        training.because = ["with no `dtype`, TRL loads the model in fp32"]
    elif key == "torch_dtype":
        training.notes.append(
            "`torch_dtype` is read as the TRL that had it did. TRL 1.20's scripts pass over it, "
            "and load fp32."
        )
    if config.flag("use_peft"):
        _add_lora(config, training)
    return training


def _add_lora(config: Config, training: Training) -> None:
    targets = config.names("lora_target_modules") or _USUAL_TARGETS
    training.four_bit = config.flag("load_in_4bit")
    quantized = training.four_bit or config.flag("load_in_8bit")
    cast = quantized and training.mixed == "bf16"
    rank, stored = int(config.number("lora_r", 16)), "bf16" if cast else "fp32"
    training.lora = Lora(rank, None if targets == ["all-linear"] else targets, stored)
    training.trained = module_globs(config.names("lora_modules_to_save"))
    if cast:
        key = config.quote("load_in_4bit" if training.four_bit else "load_in_8bit")
        training.stored = "bf16"
        training.because = [f"with {key} and bf16 arithmetic, TRL casts the adapters to bf16"]
        training.edits = [
            Edit(dict(trainer.STOCHASTIC), "stochastic"),
            Edit({"bf16": False, "fp16": True}),
        ]
    elif training.trained:
        training.because.append("`lora_modules_to_save` train in that, beside fp32 adapters")
    else:
        training.because = [
            "with `use_peft: true` only the adapters train, and PEFT makes them fp32"
        ]
