"""Axolotl."""

from dataclasses import replace

from ulpfreeze.rules import NAMED
from ulpfreeze.setups import optimizers, trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.settings import Edit, Lora, TrainerSettings
from ulpfreeze.setups.tensors import module_globs
from ulpfreeze.spec.optimizer import QUANTIZED_STATES, OptimizerSpec

# Axolotl casts these to fp32, and casts them back only for FSDP, an adapter or a fused attention.
_UPCAST = ["*norm*", "*embed_tokens*", "*lm_head*"]
_CAST_BACK = ("adapter", "fsdp", "fsdp_config", "cut_cross_entropy", "plugins")
_ATTENTIONS = ("flash", "flex", "xformers", "sage")  # each with the key `..._attention`


def owns(config: Config) -> bool:
    return config.has("base_model")


def read(config: Config, saved_format: str) -> TrainerSettings:
    model_format, key = _dtype(config)
    optimizer = _optimizer(config)
    if not config.has("learning_rate"):
        raise config.wrong("learning_rate", "a number")
    lr = config.number("learning_rate")
    schedule = trainer.schedule_arguments(config, lr, "lr_scheduler", "cosine")
    if floor := config.number("cosine_min_lr_ratio", most=1):
        schedule["lr_scheduler_type"] = "cosine_with_min_lr"
        schedule["lr_scheduler_kwargs"] = {"min_lr_rate": floor}
    if not config.has("warmup_steps", "warmup_ratio"):
        schedule["warmup_steps"] = min(int(0.03 * (trainer.max_steps(config) or 1000)), 100)
    settings = TrainerSettings(
        trainer="axolotl",
        read_in="Axolotl 0.18 (067b021)",
        model=config.text("base_model"),
        revision=config.text("revision_of_model"),
        model_format=model_format,
        because=[f"with {config.quote(key)}, Axolotl loads the model in {model_format}"],
        mixed_precision=None if model_format == "fp32" else model_format,
        four_bit=config.flag("load_in_4bit"),
        optimizer=optimizer,
        schedule=schedule,
        steps=trainer.max_steps(config),
        from_scratch=config.flag("reinit_weights"),
    )
    settings.edits = _edits(config, settings)
    attention = config.text("attn_implementation", "sdpa") not in ("sdpa", "eager")
    keys = (*_CAST_BACK, *(f"{name}_attention" for name in _ATTENTIONS))
    if not (attention or any(map(config.get, keys))):
        settings.in_fp32 = _UPCAST
    if config.has("adapter"):
        _add_lora(config, settings)
    elif config.has("unfrozen_parameters"):
        settings.notes.append("`unfrozen_parameters` is not applied: choose them with --include.")
    return settings


def _optimizer(config: Config) -> OptimizerSpec:
    options = optimizers.arguments(config.get("optim_args"))
    optimizer = optimizers.by_name(config.text("optimizer", "adamw_torch_fused"), options)
    if optimizer.name == "muon":  # Moonshot's, or Dion's under FSDP
        optimizer = replace(optimizer, rule=NAMED["muon-spectral" if _fsdp(config) else "muon-rms"])
    weight_decay = config.number("weight_decay", 0.0)
    return replace(optimizer, betas=trainer.adam_betas(config), weight_decay=weight_decay)


def _dtype(config: Config) -> tuple[str, str]:
    """Return the model's format on a GPU that has bf16, and the key that decides it."""
    if config.get("bf16", "auto") == "auto":
        return ("fp16", "fp16") if config.flag("fp16") else ("bf16", "bf16")
    for name, keys in {
        "bf16": ("bf16", "bfloat16"),
        "fp16": ("fp16", "float16", "load_in_8bit"),
    }.items():
        if key := next(filter(config.flag, keys), None):
            return name, key
    return "fp32", "bf16"


def _fsdp(config: Config) -> bool:
    return config.has("fsdp", "fsdp_config")


def _edits(config: Config, settings: TrainerSettings) -> list[Edit]:
    edits = []
    if settings.uses_adamw and settings.optimizer.state_format in QUANTIZED_STATES:
        stochastic = {
            "optimizer": "adamw_torch_8bit",
            "optim_args": trainer.STOCHASTIC["optim_args"],
        }
        edits.append(Edit(dict(stochastic), "torchao-8bit"))
    if settings.uses_adamw and not _fsdp(config):
        edits.append(Edit({"optimizer": "optimi_adamw"}, "kahan"))
    if config.has("adapter"):
        edits.insert(0, Edit({"peft_autocast_adapter_dtype": True}))
    # Fused attention kernels do not run in fp32, so the last edit turns them off.
    fused = [f"{name}_attention" for name in _ATTENTIONS if config.get(f"{name}_attention")]
    plain: dict[str, object] = dict.fromkeys(fused, False)
    if config.has("attn_implementation"):
        plain["attn_implementation"] = "sdpa"
    return [*edits, Edit({"bf16": False, "fp16": False, **plain})]


def _add_lora(config: Config, settings: TrainerSettings) -> None:
    targets = config.names("lora_target_modules")
    every = config.flag("lora_target_linear") or targets in ([], ["all-linear"])
    upcast = config.flag("peft_autocast_adapter_dtype", True)
    rank = int(config.number("lora_r", 8))
    settings.lora = Lora(rank, None if every else targets, "fp32" if upcast else None)
    settings.trained = module_globs(config.names("lora_modules_to_save"))
    if not upcast:
        settings.because.append("`peft_autocast_adapter_dtype: false` keeps the adapters in it too")
    elif settings.trained:
        settings.because.append("`lora_modules_to_save` train in that format, beside fp32 adapters")
    else:
        adapter = config.quote("adapter")
        settings.because = [f"with {adapter} only the adapters train, and PEFT makes them fp32"]
