"""Hugging Face's Trainer, under its example scripts' arguments. Other trainers extend them."""

import json
import math
from contextlib import suppress

from ulpfreeze.setups import optimizers
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.training import DTYPES, SAVED, Edit, Training
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.checks import MAX_STEPS

READ_IN = "transformers 5.27, PEFT 0.22"
# The example scripts' own arguments, which TRL's lack.
_OWN_KEYS = ("block_size", "train_file", "tokenizer_name", "config_name", "task_name")
# torchao's AdamW, which keeps the run's 8-bit state.
STOCHASTIC = {"optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}
# The numbers among lr_scheduler_kwargs, and the most that each may be.
_SCHEDULER_NUMBERS = {
    **dict.fromkeys(("min_lr", "lr_end", "power"), math.inf),
    **dict.fromkeys(("min_lr_rate", "min_lr_ratio", "warmup_lr_rate"), 1),
    **dict.fromkeys(("num_cycles", "timescale", "num_decay_steps", "num_stable_steps"), MAX_STEPS),
}
_NO_CLIPPING = 1000  # a max_grad_norm this high is there to turn clipping off


def owns(config: Config) -> bool:
    return config.has("model_name_or_path", "learning_rate", "per_device_train_batch_size")


def read(config: Config) -> Training:
    training = from_arguments(config, "trainer", SAVED)
    if training.stored == SAVED:
        key = config.quote(dtype_key(config))
        training.because = [f"with {key}, transformers 5 loads the model as it was saved"]
    return training


def allow_for_trl(config: Config, training: Training) -> None:
    """TRL takes the same keys, and loads float32 unless it is told otherwise."""
    if not config.has(dtype_key(config), *_OWN_KEYS):
        training.master, training.settled_by = None, "--trainer trl, or --trainer trainer"
        training.because.append("TRL would load it in fp32, and the config could be either's")


def dtype_key(config: Config) -> str:
    return config.first(
        "dtype", "torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype"
    )


def from_arguments(config: Config, trainer: str, usual: str, lr: float = 5e-5) -> Training:
    """`usual` and `lr` are the trainer's own defaults for the model's format and for the rate."""
    key = dtype_key(config)
    named = config.text(key)
    if (stored := DTYPES.get(named.lower().removeprefix("torch.")) if named else usual) is None:
        raise config.wrong(key, "auto, bfloat16, float16 or float32")
    options = optimizers.arguments(config.get("optim_args"))
    optimizer = optimizers.by_name(config.text("optim", "adamw_torch_fused"), options)
    mixed = "fp16" if config.flag("fp16") else "bf16" if config.flag("bf16") else None
    edits = [Edit(dict(STOCHASTIC), "torchao-8bit")] * (optimizer.is_adamw and optimizer.eight_bit)
    training = Training(
        trainer=trainer,
        read_in=READ_IN,
        model=config.text("model_name_or_path"),
        revision=config.text("model_revision"),
        stored=stored,
        because=[f"{config.quote(key)} loads the model in {stored}"],
        mixed=mixed,
        open_launcher=not config.flag("use_cpu"),
        optimizer=optimizer,
        betas=adam_betas(config),
        weight_decay=config.number("weight_decay", 0.0),
        grad_norm=_clipped_norm(config),
        rates=rates(config, config.number("learning_rate", lr), "lr_scheduler_type", "linear"),
        steps=max_steps(config),
        edits=[*edits, Edit({key: "float32"} | ({} if mixed else {"bf16": True}))],
    )
    if not config.has("learning_rate"):
        training.notes.append(f"With no learning_rate, {lr:g} is assumed: give --lr if it differs.")
    return training


def _clipped_norm(config: Config) -> float | None:
    norm = config.number("max_grad_norm", 1.0)
    return norm if 0 < norm < _NO_CLIPPING else None


def adam_betas(config: Config) -> tuple[float, float]:
    return config.number("adam_beta1", 0.9), config.number("adam_beta2", 0.999)


def max_steps(config: Config) -> int | None:
    """Trainer takes any number below 1 to mean that the data decides."""
    steps = config.number("max_steps", -1, least=-math.inf, most=MAX_STEPS)
    return int(steps) if steps >= 1 else None


def rates(config: Config, lr: float, kind_key: str, usual_kind: str) -> StateDict:
    return {
        "learning_rate": lr,
        "lr_scheduler_type": config.text(kind_key, usual_kind).lower(),
        "lr_scheduler_kwargs": _scheduler_options(config),
        "warmup_steps": config.number("warmup_steps", most=MAX_STEPS),
        "warmup_ratio": config.number("warmup_ratio", most=1),
    }


def _scheduler_options(config: Config) -> StateDict:
    key = "lr_scheduler_kwargs"
    options = config.get(key, {})
    if isinstance(options, str):
        with suppress(ValueError, RecursionError):
            options = json.loads(options)
    if not isinstance(options, dict):
        raise config.wrong(key, "a mapping")
    parsed = Config(config.path, config.values | {key: options})
    numbers = {
        name: parsed.number(f"{key}.{name}", most=most)
        for name, most in _SCHEDULER_NUMBERS.items()
        if name in options
    }
    return options | numbers
