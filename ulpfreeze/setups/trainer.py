"""Hugging Face's Trainer, under its example scripts' arguments. Other trainers extend them."""

import math
from dataclasses import replace

from ulpfreeze.setups import optimizers
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.saved_model import SavedModel
from ulpfreeze.setups.settings import DTYPES, Edit, TrainerSettings
from ulpfreeze.spec.optimizer import QUANTIZED_STATES
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.checks import MAX_STEPS

READ_IN = "transformers 5.27, PEFT 0.22"
# Arguments of Trainer's example scripts that TRL's scripts lack.
OWN_KEYS = ("block_size", "train_file", "tokenizer_name", "config_name", "task_name")
# Selects torchao's 8-bit AdamW, with stochastic rounding.
STOCHASTIC = {"optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}
# The numbers among lr_scheduler_kwargs, and each one's maximum.
_SCHEDULER_NUMBERS = {
    **dict.fromkeys(("min_lr", "lr_end", "power"), math.inf),
    **dict.fromkeys(("min_lr_rate", "min_lr_ratio", "warmup_lr_rate"), 1),
    **dict.fromkeys(("num_cycles", "timescale", "num_decay_steps", "num_stable_steps"), MAX_STEPS),
}
_NO_CLIPPING = 1000  # a max_grad_norm this high is there to turn clipping off


def owns(config: Config) -> bool:
    return config.has("model_name_or_path", "learning_rate", "per_device_train_batch_size")


def read(config: Config, saved: SavedModel) -> TrainerSettings:
    key = _dtype_key(config)
    named = named_format(config, key)
    settings = from_arguments(config, "trainer", saved.format if named in (None, "auto") else named)
    if named in (None, "auto"):
        settings.because = [
            f"with {config.quote(key)}, transformers 5 loads the model as it was saved, in "
            f"{saved.format}"
        ]
    else:
        settings.because = [f"{config.quote(key)} loads the model in {named}"]
    settings.edits = edits(settings, {key: "float32"})
    return settings


def allow_for_trl(config: Config, settings: TrainerSettings) -> None:
    """Leave the answer open for a config that may be TRL's, which loads fp32 by default."""
    if settings.model_format != "fp32" and not config.has(_dtype_key(config), *OWN_KEYS):
        settings.master_copy, settings.settled_by = None, "--trainer trl, or --trainer trainer"
        settings.because.append("TRL would load it in fp32, and the config could be either's")


def _dtype_key(config: Config) -> str:
    return config.first("dtype", "torch_dtype")


def named_format(config: Config, key: str) -> str | None:
    """Return the format that this key loads the model in, "auto", or None if it names none."""
    if not (named := config.text(key)):
        return None
    named = named.lower().removeprefix("torch.")
    if named != "auto" and named not in DTYPES:
        raise config.wrong(key, "auto, bfloat16, float16 or float32")
    return DTYPES.get(named, "auto")


def from_arguments(
    config: Config, trainer: str, model_format: str, default_lr: float = 5e-5
) -> TrainerSettings:
    """Read the keys of TrainingArguments. The caller adds `because` and `edits`."""
    mixed = None
    if config.flag("fp16"):
        mixed = "fp16"
    elif config.flag("bf16"):
        mixed = "bf16"
    options = optimizers.arguments(config, "optim_args")
    optimizer = replace(
        optimizers.by_name(config.text("optim", "adamw_torch_fused"), options),
        betas=adam_betas(config),
        weight_decay=config.number("weight_decay", 0.0),
        grad_norm=_clipped_norm(config),
    )
    lr = config.number("learning_rate", default_lr)
    settings = TrainerSettings(
        trainer=trainer,
        read_in=READ_IN,
        model=config.label("model_name_or_path"),
        revision=config.label("model_revision"),
        model_format=model_format,
        because=[],
        mixed_precision=mixed,
        launcher_is_external=not config.flag("use_cpu"),
        optimizer=optimizer,
        schedule=schedule_arguments(config, lr, "lr_scheduler_type", "linear"),
        steps=max_steps(config),
    )
    if not config.has("learning_rate"):
        settings.notes.append(f"With no learning_rate, {lr:g} is assumed: give --lr if it differs.")
    return settings


def edits(settings: TrainerSettings, *for_fp32: dict[str, object]) -> list[Edit]:
    """Return the candidate edits, given those that should keep the weights in fp32."""
    mixed = {} if settings.mixed_precision else {"bf16": True}
    in_fp32 = [Edit(values | mixed) for values in for_fp32]
    if not settings.uses_adamw:
        return in_fp32
    if settings.optimizer.state_format in QUANTIZED_STATES:
        return [Edit(dict(STOCHASTIC), "torchao-8bit"), *in_fp32]
    return [*in_fp32, Edit(dict(STOCHASTIC), "stochastic")]


def _clipped_norm(config: Config) -> float | None:
    norm = config.number("max_grad_norm", 1.0)
    return norm if 0 < norm < _NO_CLIPPING else None


def adam_betas(config: Config) -> tuple[float, float]:
    return config.number("adam_beta1", 0.9), config.number("adam_beta2", 0.999)


def max_steps(config: Config) -> int | None:
    """Trainer takes any number below 1 to mean that the epochs and the data decide."""
    steps = config.number("max_steps", -1, least=-math.inf, most=MAX_STEPS)
    return int(steps) if steps >= 1 else None


def schedule_arguments(config: Config, lr: float, kind_key: str, default_kind: str) -> StateDict:
    return {
        "learning_rate": lr,
        "lr_scheduler_type": config.text(kind_key, default_kind).lower(),
        "lr_scheduler_kwargs": _scheduler_options(config),
        "warmup_steps": config.number("warmup_steps", most=MAX_STEPS),
        "warmup_ratio": config.number("warmup_ratio", most=1),
    }


def _scheduler_options(config: Config) -> StateDict:
    key = "lr_scheduler_kwargs"
    options = config.mapping(key)
    numbers = {
        name: config.number(f"{key}.{name}", most=most)
        for name, most in _SCHEDULER_NUMBERS.items()
        if name in options
    }
    return options | numbers
