"""Accelerate, DeepSpeed and FSDP, which may keep an fp32 master of short weights.

Read in Accelerate 1.16 and DeepSpeed 0.20.
"""

import math
from pathlib import Path

from ulpfreeze.errors import InputError
from ulpfreeze.setups import optimizers
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.training import Edit, Training

PLAIN = "none"  # for --launcher: python or torchrun
_FLAG = "--launcher FILE, or --launcher none for python or torchrun"
_SCHEDULERS = {
    "WarmupLR": "constant_with_warmup",
    "WarmupDecayLR": "linear",
    "WarmupCosineLR": "cosine",
}


def owns(config: Config) -> bool:
    return config.has("distributed_type") or _is_deepspeed(config)


def _is_deepspeed(config: Config) -> bool:
    return config.has("zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size")


def apply(config: Config, training: Training, named: str | None) -> None:
    """By the trainer's own keys, and the launcher's file if one is `named`."""
    launcher = Config.load(Path(named)) if named not in (None, PLAIN) and named else None
    if launcher and not owns(launcher):
        raise InputError(f"{launcher.path} is no Accelerate or DeepSpeed config: check --launcher")
    kind = launcher.text("distributed_type", "").upper() if launcher else ""
    if launcher and launcher.get("mixed_precision") in ("bf16", "fp16", "fp8"):
        training.mixed = training.mixed or launcher.get("mixed_precision")
    if launcher and _is_deepspeed(launcher):
        deepspeed(launcher, training)
    elif config.has("deepspeed"):
        _named_deepspeed(config, "deepspeed", training)
    elif launcher and kind == "DEEPSPEED":
        if launcher.has(key := "deepspeed_config.deepspeed_config_file"):
            _named_deepspeed(launcher, key, training)
        else:
            stage = launcher.get("deepspeed_config.zero_stage", 2)
            deepspeed(Config(launcher.path, {"zero_optimization": {"stage": stage}}), training)
    elif config.get("fsdp") or (training.trainer == "axolotl" and config.has("fsdp_config")):
        _own_fsdp(config, training)
    elif launcher and kind == "FSDP":
        version = launcher.number("fsdp_config.fsdp_version", 1, least=1, most=2)
        fsdp(training, version, f"{launcher.path.name} starts FSDP")
    elif launcher and kind == "MEGATRON_LM":
        _leave_open(training, "Megatron decides by its own options whether it keeps a master")
    elif named is None and training.open_launcher:
        _leave_open(training, "DeepSpeed or FSDP would keep a master, and no launcher is named")
    else:
        _decide(training, False, "nothing keeps a master")


def _decide(training: Training, master: bool, why: str) -> None:
    if training.shortest == "fp32":
        return
    if master:
        training.master, training.settled_by, training.because = True, None, [why]
    elif training.master is not None:
        mixed = f", which {training.mixed} arithmetic does not change" * bool(training.mixed)
        training.because.append(
            why + mixed * (why.startswith("nothing") and training.open_launcher)
        )


def _leave_open(training: Training, why: str) -> None:
    if training.shortest != "fp32":
        flags = filter(None, [training.settled_by, _FLAG])
        training.master, training.settled_by = None, "; and ".join(flags)
        training.because.append(why)


def _named_deepspeed(config: Config, key: str, training: Training) -> None:
    if isinstance(inline := config.get(key), dict):
        deepspeed(Config(config.path, inline), training, f"{key}.")
    elif path := config.beside(config.text(key)):
        deepspeed(Config.load(path), training)
    else:
        _leave_open(training, f"{config.quote(key)} decides on a master, and that file is not here")


def deepspeed(config: Config, training: Training, inline: str = "") -> None:
    """It casts the model to its own format. `inline` is the key under which a trainer holds it."""

    def enabled(name: str) -> bool:
        auto = config.get(f"{name}.enabled", "auto") == "auto"
        return training.mixed == name if auto else config.flag(f"{name}.enabled")

    short, where = next(filter(enabled, ("bf16", "fp16")), None), config.path.name
    stage = _unless_auto(config, "zero_optimization.stage", most=3)
    if short:
        training.stored, training.in_fp32 = short, []
        training.lora = training.lora and training.lora._replace(stored=None)
    if name := config.text("optimizer.type"):
        training.optimizer = optimizers.by_name(name)
        if lr := _unless_auto(config, "optimizer.params.lr"):
            training.rates["learning_rate"] = lr
    if name := config.text("scheduler.type"):
        training.rates |= {"lr_scheduler_type": _SCHEDULERS.get(name, name)}
    if short and config.flag(key := f"{short}.{short}_master_weights_and_grads"):
        training.because = [f"{config.quote(key)} in {where} makes DeepSpeed's masters {short}"]
        training.master, training.edits = False, [Edit({inline + key: False})] * bool(inline)
        training.notes.append(f"To keep fp32 masters, set `{key}` to false in {where}.")
    elif short or stage:
        _decide(training, True, f"DeepSpeed keeps an fp32 master, under {where}")
    else:
        _decide(training, False, f"with no ZeRO stage and no bf16 in {where}, DeepSpeed keeps none")


def _unless_auto(config: Config, key: str, most: float = math.inf) -> float | None:
    """A DeepSpeed number. The trainer fills in one that is `auto`."""
    return None if config.get(key) == "auto" else config.number(key, most=most)


def _own_fsdp(config: Config, training: Training) -> None:
    key = config.first("fsdp_version", "fsdp_config.fsdp_version", "fsdp_config.version")
    version = config.number(key, 1 if training.trainer == "axolotl" else 2, least=1, most=2)
    if config.get("fsdp_config.xla") or (
        isinstance(config.get("fsdp_config"), str) and training.four_bit
    ):
        _leave_open(training, "its `fsdp_config` is not read")
    elif training.trainer == "axolotl" and version == 2:
        _decide(training, False, f"under {config.quote(key)} it shards them itself, with no upcast")
    else:
        fsdp(training, version, f"{config.quote(config.first('fsdp', 'fsdp_config'))} starts FSDP")


def fsdp(training: Training, version: float, started: str) -> None:
    if not training.mixed:
        _decide(training, False, f"{started}, which without mixed precision leaves them so")
    elif training.four_bit and version == 2:
        _decide(training, False, f"{started}, which leaves a 4-bit model's weights so")
    else:
        _decide(training, True, f"{started}, and under mixed precision that casts them to fp32")
        training.in_fp32 = ["*"]
        training.lora = training.lora and training.lora._replace(stored="fp32")
