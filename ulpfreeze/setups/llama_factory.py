"""LLaMA-Factory."""

from dataclasses import replace

from ulpfreeze.rules import NAMED, UNKNOWN
from ulpfreeze.setups import launchers, trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.saved_model import SavedModel
from ulpfreeze.setups.settings import Lora, TrainerSettings
from ulpfreeze.setups.tensors import module_globs

_OPTIMIZERS = ("use_muon", "use_galore", "use_apollo", "use_badam", "use_adam_mini")
_VERSION = "LLaMA-Factory 0.9.6"


def owns(config: Config) -> bool:
    """Many other scripts have `stage`, `template` or `cutoff_len`, so one alone is not enough."""
    has_own_key = config.has("finetuning_type", "pure_bf16", "lora_target")
    return trainer.owns(config) and (
        has_own_key or (config.has("stage") and config.has("template"))
    )


def read(config: Config, saved: SavedModel) -> TrainerSettings:
    settings = trainer.from_arguments(config, "llama-factory", saved.format)
    settings.read_in, settings.launcher_is_external = f"{_VERSION} (ff6d4d1)", False
    settings.from_scratch = config.flag("train_from_scratch")
    if key := next(filter(config.flag, _OPTIMIZERS), None):
        rule = NAMED["muon-rms"] if key == "use_muon" else UNKNOWN
        name = key.removeprefix("use_")
        settings.optimizer = replace(
            settings.optimizer, name=name, rule=rule, state_format=None, rounding="nearest"
        )
    no_upcast = [key for key in ("pure_bf16", "use_badam") if config.flag(key)]
    if no_upcast:
        _leave_as_loaded(config, settings, config.quote(no_upcast[0]))
        settings.edits = trainer.edits(settings, dict.fromkeys(no_upcast, False))
    else:
        settings.in_fp32 = ["*"]
        settings.because = ["with no `pure_bf16`, LLaMA-Factory casts what it trains to fp32"]
    kind = config.text("finetuning_type", "lora")
    if kind in ("lora", "oft"):
        targets, rank = config.names("lora_target"), int(config.number("lora_rank", 8))
        settings.lora = Lora(rank, None if targets in ([], ["all"]) else targets, "fp32")
        settings.trained = module_globs(config.names("additional_target"))
        if no_upcast and settings.trained:
            settings.because.append(
                "`additional_target` trains in that format, beside fp32 adapters"
            )
        elif no_upcast:
            settings.because = [
                f"only the adapters train, PEFT makes them fp32, and {_VERSION} leaves them so "
                f"with {config.quote(no_upcast[0])}"
            ]
    elif kind == "freeze":
        settings.notes.append("Every layer is assumed to train: choose yours with --include.")
    if config.flag("use_mca") or config.flag("use_megatron_bridge"):
        settings.doubts.append(launchers.MEGATRON)
    for key in filter(config.flag, ("use_kt", "use_hyper_parallel")):
        settings.doubts.append(f"with {config.quote(key)}, another library holds the weights")
    return settings


def _leave_as_loaded(config: Config, settings: TrainerSettings, option: str) -> None:
    """Only two ways of loading apply the compute dtype. The usual one keeps the saved format."""
    compute_format = "bf16" if config.flag("pure_bf16") else settings.mixed_precision
    is_converted = config.flag("use_unsloth") or config.get("mixture_of_depths") == "convert"
    if is_converted and compute_format:
        settings.model_format = compute_format
        settings.because = [f"with {option}, LLaMA-Factory leaves the weights in {compute_format}"]
        return
    settings.because = [
        f"with {option}, {_VERSION} leaves the weights as they were saved, in "
        f"{settings.model_format}"
    ]
    if compute_format and settings.model_format != compute_format:
        settings.because.append(f"0.9.3 and earlier would load them in {compute_format}")
