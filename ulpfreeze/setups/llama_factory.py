"""LLaMA-Factory."""

from dataclasses import replace

from ulpfreeze.rules import NAMED, UNKNOWN
from ulpfreeze.setups import trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.settings import Edit, Lora, TrainerSettings
from ulpfreeze.setups.tensors import module_globs

_OPTIMIZERS = ("use_muon", "use_galore", "use_apollo", "use_badam", "use_adam_mini")


def owns(config: Config) -> bool:
    return trainer.owns(config) and config.has(
        "stage", "finetuning_type", "cutoff_len", "pure_bf16"
    )


def read(config: Config, saved_format: str) -> TrainerSettings:
    settings = trainer.from_arguments(config, "llama-factory", saved_format, saved_format)
    settings.read_in, settings.launcher_is_external = "LLaMA-Factory 0.9.6 (ff6d4d1)", False
    settings.from_scratch = config.flag("train_from_scratch")
    settings.edits.pop()  # the edit that sets `dtype`, a key that LLaMA-Factory lacks
    if key := next(filter(config.flag, _OPTIMIZERS), None):
        rule = NAMED["muon-rms"] if key == "use_muon" else UNKNOWN
        name = key.removeprefix("use_")
        settings.optimizer = replace(
            settings.optimizer, name=name, rule=rule, state_format=None, rounding="nearest"
        )
        settings.edits = []
    no_upcast = [key for key in ("pure_bf16", "use_badam") if config.flag(key)]
    if no_upcast:
        settings.model_format = "bf16" if "pure_bf16" in no_upcast else saved_format
        settings.because = [
            f"with {config.quote(no_upcast[0])}, LLaMA-Factory leaves the weights in "
            f"{settings.model_format}"
        ]
        settings.edits.append(Edit(dict.fromkeys(no_upcast, False) | {"bf16": True}))
    else:
        settings.in_fp32 = ["*"]
        settings.because = ["with no `pure_bf16`, LLaMA-Factory casts what it trains to fp32"]
    kind = config.text("finetuning_type", "lora")
    if kind in ("lora", "oft"):
        targets = config.names("lora_target")
        rank, adapter_format = int(config.number("lora_rank", 8)), None if no_upcast else "fp32"
        settings.lora = Lora(rank, None if targets in ([], ["all"]) else targets, adapter_format)
        settings.trained = module_globs(config.names("additional_target"))
    elif kind == "freeze":
        settings.notes.append("Every layer is assumed to train: choose yours with --include.")
    if config.flag("use_mca") or config.flag("use_megatron_bridge"):
        settings.in_fp32, settings.master_copy = [], None
        settings.because = ["Megatron decides by its own options whether it keeps a master copy"]
    return settings
