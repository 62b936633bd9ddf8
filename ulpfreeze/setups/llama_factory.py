"""LLaMA-Factory."""

from ulpfreeze.rules import NAMED, UNKNOWN
from ulpfreeze.setups import trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.optimizers import Optimizer
from ulpfreeze.setups.tensors import module_globs
from ulpfreeze.setups.training import SAVED, Edit, Lora, Training

_OPTIMIZERS = ("use_muon", "use_galore", "use_apollo", "use_badam", "use_adam_mini")


def owns(config: Config) -> bool:
    return trainer.owns(config) and config.has(
        "stage", "finetuning_type", "cutoff_len", "pure_bf16"
    )


def read(config: Config) -> Training:
    training = trainer.from_arguments(config, "llama-factory", SAVED)
    training.read_in, training.open_launcher = "LLaMA-Factory 0.9.6 (ff6d4d1)", False
    training.from_scratch = config.flag("train_from_scratch")
    training.edits.pop()  # it has no dtype to set
    if key := next(filter(config.flag, _OPTIMIZERS), None):
        rule = NAMED["muon-rms"] if key == "use_muon" else UNKNOWN
        training.optimizer, training.edits = Optimizer(key.removeprefix("use_"), rule), []
    if short := [key for key in ("pure_bf16", "use_badam") if config.flag(key)]:
        training.stored = "bf16" if "pure_bf16" in short else SAVED
        training.because = [
            f"with {config.quote(short[0])}, LLaMA-Factory leaves the weights short"
        ]
        training.edits.append(Edit(dict.fromkeys(short, False) | {"bf16": True}))
    else:
        training.in_fp32 = ["*"]
        training.because = ["with no `pure_bf16`, LLaMA-Factory casts what it trains to fp32"]
    kind = config.text("finetuning_type", "lora")
    if kind in ("lora", "oft"):
        targets = config.names("lora_target")
        rank, stored = int(config.number("lora_rank", 8)), None if short else "fp32"
        training.lora = Lora(rank, None if targets in ([], ["all"]) else targets, stored)
        training.trained = module_globs(config.names("additional_target"))
    elif kind == "freeze":
        training.notes.append("Every layer is taken to train: choose yours with --include.")
    if config.flag("use_mca") or config.flag("use_megatron_bridge"):
        training.in_fp32, training.master = [], None
        training.because = ["Megatron decides by its own options whether it keeps a master"]
    return training
