"""Accelerate, DeepSpeed and FSDP, which may keep an fp32 master copy of the weights.

The rules follow the source code of Accelerate 1.16 and DeepSpeed 0.20.
"""

import math
from dataclasses import replace
from pathlib import Path

from ulpfreeze.errors import InputError
from ulpfreeze.results.setup import AND_ALSO, BY_LAUNCHER, BY_RUN
from ulpfreeze.setups import optimizers
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.settings import Edit, TrainerSettings

PLAIN = "none"  # for --launcher: python or torchrun
MEGATRON = "Megatron decides by its own options whether it keeps a master copy"
_BY_DEEPSPEED_FILE = "--launcher COPY_OF_THE_DEEPSPEED_FILE"
_SCHEDULERS = {
    "WarmupLR": "constant_with_warmup",
    "WarmupDecayLR": "linear",
    "WarmupCosineLR": "cosine",
}


def owns(config: Config) -> bool:
    return config.has("distributed_type") or _is_deepspeed(config)


def _is_deepspeed(config: Config) -> bool:
    return config.has("zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size")


def apply(config: Config, settings: TrainerSettings, named: str | None) -> None:
    """Amend the settings by the config's own keys, and by the launcher's file if it is `named`."""
    launcher = config.related(Path(named)) if named and named != PLAIN else None
    if launcher and not owns(launcher):
        raise InputError(
            f"{launcher.path} is not an Accelerate or DeepSpeed config: check --launcher"
        )
    kind = launcher.text("distributed_type", "").upper() if launcher else ""
    if launcher and launcher.get("mixed_precision") in ("bf16", "fp16", "fp8"):
        settings.mixed_precision = settings.mixed_precision or launcher.get("mixed_precision")
    if launcher and _is_deepspeed(launcher):
        deepspeed(launcher, settings)
    elif config.get("deepspeed"):  # an empty one starts no DeepSpeed
        _named_deepspeed(config, "deepspeed", settings)
    elif launcher and kind == "DEEPSPEED":
        if launcher.get(key := "deepspeed_config.deepspeed_config_file"):
            _named_deepspeed(launcher, key, settings)
        else:
            stage = launcher.get("deepspeed_config.zero_stage", 2)
            deepspeed(launcher.related({"zero_optimization": {"stage": stage}}), settings)
    elif config.get("fsdp") or (settings.trainer == "axolotl" and config.get("fsdp_config")):
        _own_fsdp(config, settings)
    elif launcher and kind == "FSDP":
        version = launcher.number("fsdp_config.fsdp_version", 1, least=1, most=2)
        fsdp(settings, version, f"{launcher.path.name} starts FSDP")
    elif launcher and kind == "MEGATRON_LM":
        settings.doubts.append(MEGATRON)
    elif named is None and settings.launcher_is_external:
        _leave_open(
            settings,
            "no Accelerate or DeepSpeed config was given",
        )
    elif settings.mixed_precision and settings.launcher_is_external:
        mixed = settings.mixed_precision
        _decide(
            settings, False, f"nothing keeps a master copy, and {mixed} mixed precision has none"
        )
    else:
        _decide(settings, False, "nothing keeps a master copy")


def _decide(settings: TrainerSettings, master: bool, why: str) -> None:
    if settings.trained_format == "fp32":
        return
    if master:
        settings.master_copy, settings.settled_by, settings.because = True, None, [why]
    elif settings.master_copy is not None:
        settings.because.append(why)


def _leave_open(settings: TrainerSettings, why: str, settled_by: str = BY_LAUNCHER) -> None:
    if settings.trained_format == "fp32":
        return
    ways = [way for way in (settings.settled_by, settled_by) if way]
    settings.master_copy = None
    settings.settled_by = BY_RUN if BY_RUN in ways else AND_ALSO.join(ways)  # a run settles all
    settings.because.append(why)


def _named_deepspeed(config: Config, key: str, settings: TrainerSettings) -> None:
    if isinstance(inline := config.get(key), dict):
        deepspeed(config.related(inline), settings, f"{key}.")
    elif path := config.beside(config.text(key)):
        deepspeed(config.related(path), settings)
    else:
        _leave_open(
            settings,
            f"{config.quote(key)} decides whether there is a master copy, and that file is missing",
            _BY_DEEPSPEED_FILE,
        )


def deepspeed(config: Config, settings: TrainerSettings, inline: str = "") -> None:
    """DeepSpeed casts the model to its own format. `inline` is its keys' prefix in the config."""

    def enabled(name: str) -> bool:
        if config.get(f"{name}.enabled", "auto") == "auto":
            return settings.mixed_precision == name
        return config.flag(f"{name}.enabled")

    fmt, where = next(filter(enabled, ("bf16", "fp16")), None), config.path.name
    stage = _unless_auto(config, "zero_optimization.stage", most=3)
    if fmt:
        settings.cast_to(fmt)
    if name := config.text("optimizer.type"):
        given = settings.optimizer
        settings.optimizer = replace(
            optimizers.by_name(name),
            betas=given.betas,
            weight_decay=given.weight_decay,
            grad_norm=given.grad_norm,
        )
        if lr := _unless_auto(config, "optimizer.params.lr"):
            settings.schedule["learning_rate"] = lr
    if name := config.text("scheduler.type"):
        settings.schedule |= {"lr_scheduler_type": _SCHEDULERS.get(name, name)}
    if fmt and config.flag(key := f"{fmt}.{fmt}_master_weights_and_grads"):
        settings.because = [
            f"{config.quote(key)} in {where} keeps DeepSpeed's master copy in {fmt}"
        ]
        settings.master_copy = False
        settings.edits = [Edit({inline + key: False})] if inline else []
        settings.notes.append(f"For an fp32 master copy, set `{key}` to false in {where}.")
    elif fmt or stage:
        _decide(settings, True, f"DeepSpeed keeps an fp32 master copy, under {where}")
    else:
        why = f"with no ZeRO stage and no bf16 in {where}, DeepSpeed keeps no master copy"
        _decide(settings, False, why)


def _unless_auto(config: Config, key: str, most: float = math.inf) -> float | None:
    """Return a number of DeepSpeed's config, or None if `auto` leaves it to the trainer."""
    return None if config.get(key) == "auto" else config.number(key, most=most)


def _own_fsdp(config: Config, settings: TrainerSettings) -> None:
    key = config.first("fsdp_version", "fsdp_config.fsdp_version", "fsdp_config.version")
    version = config.number(key, 1 if settings.trainer == "axolotl" else 2, least=1, most=2)
    if config.get("fsdp_config.xla") or (
        isinstance(config.get("fsdp_config"), str) and settings.four_bit
    ):
        _leave_open(settings, "its `fsdp_config` is not read", BY_RUN)
    elif settings.trainer == "axolotl" and version == 2:
        _decide(settings, False, f"with {config.quote(key)}, Axolotl shards without upcasting")
    else:
        fsdp(settings, version, f"{config.quote(config.first('fsdp', 'fsdp_config'))} starts FSDP")


def fsdp(settings: TrainerSettings, version: float, started: str) -> None:
    if not settings.mixed_precision:
        _decide(settings, False, f"{started}, which does not upcast without mixed precision")
    elif settings.four_bit and version == 2:
        _decide(settings, False, f"{started}, which does not upcast a 4-bit model")
    elif settings.cast_while_training:
        _leave_open(
            settings, f"{started}, whose fp32 weights that cast may or may not undo", BY_RUN
        )
    else:
        _decide(settings, True, f"{started}, which under mixed precision upcasts them to fp32")
        settings.in_fp32 = ["*"]
        if settings.lora:
            settings.lora = settings.lora._replace(format="fp32")
