"""Axolotl."""

from dataclasses import replace

from ulpfreeze.rules import NAMED
from ulpfreeze.setups import optimizers, saved_model, trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.saved_model import SavedModel
from ulpfreeze.setups.settings import Edit, Lora, TrainerSettings
from ulpfreeze.setups.tensors import module_globs
from ulpfreeze.spec.optimizer import QUANTIZED_STATES, OptimizerSpec

# Axolotl casts these to fp32, and casts them back only for FSDP, an adapter or a fused attention.
_UPCAST = ["*norm*", "*embed_tokens*", "*lm_head*"]
_CAST_BACK = ("adapter", "fsdp", "fsdp_config", "cut_cross_entropy", "plugins")
_ATTENTIONS = ("flash", "flex", "xformers", "sage")  # each with the key `..._attention`
# The kinds of `rl` whose TRL trainers cast a quantized model's adapters. ORPO's and SimPO's do not.
_CASTING_RL = ("dpo", "ipo", "kto", "grpo", "gdpo", "ebft")
# The plugins in `axolotl.integrations` that do not change how the weights are stored.
_PLAIN_PLUGINS = (
    *("cut_cross_entropy", "densemixer", "diffusion", "expert_parallel", "grokfast", "kd"),
    *("kernels", "liger", "llm_compressor", "lm_eval", "nemo_gym", "spectrum", "swanlab"),
)


def owns(config: Config) -> bool:
    return config.has("base_model")


def read(config: Config, saved: SavedModel) -> TrainerSettings:
    model_format, key = _dtype(config)
    optimizer = _optimizer(config)
    if not config.has("learning_rate"):
        raise config.wrong("learning_rate", "a number")
    lr = config.number("learning_rate", 5e-5)  # the default stands in for an unresolved reference
    schedule = trainer.schedule_arguments(config, lr, "lr_scheduler", "cosine")
    if floor := config.number("cosine_min_lr_ratio", most=1):
        schedule["lr_scheduler_type"] = "cosine_with_min_lr"
        schedule["lr_scheduler_kwargs"] = {"min_lr_rate": floor}
    if not config.has("warmup_steps", "warmup_ratio"):
        schedule["warmup_steps"] = min(int(0.03 * (trainer.max_steps(config) or 1000)), 100)
    settings = TrainerSettings(
        trainer="axolotl",
        read_in="Axolotl 0.18 (067b021), TRL 1.8",
        model=config.label("base_model"),
        revision=config.label("revision_of_model"),
        model_format=model_format,
        because=[f"with {config.quote(key)}, Axolotl loads the model in {model_format}"],
        mixed_precision=None if model_format == "fp32" else model_format,
        four_bit=config.flag("load_in_4bit") or saved.bnb_bits == 4,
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
    plain_plugins = tuple(f"axolotl.integrations.{name}." for name in _PLAIN_PLUGINS)
    for plugin in config.names("plugins"):
        if not plugin.startswith(plain_plugins):
            settings.doubts.append(f"the plugin {plugin[:80]} may change the precision")
    if config.get("adapter"):
        _add_lora(config, settings)
        _cast_adapters(config, settings, saved)
    elif config.has("unfrozen_parameters"):
        settings.notes.append("`unfrozen_parameters` is not applied: choose them with --include.")
    return settings


def _optimizer(config: Config) -> OptimizerSpec:
    options = optimizers.arguments(config, "optim_args")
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
    return bool(config.get("fsdp") or config.get("fsdp_config"))


def _edits(config: Config, settings: TrainerSettings) -> list[Edit]:
    edits = []
    stochastic = {"optimizer": "adamw_torch_8bit", "optim_args": trainer.STOCHASTIC["optim_args"]}
    if settings.uses_adamw and settings.optimizer.state_format in QUANTIZED_STATES:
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
    if config.flag("fp16"):
        plain["fp16"] = False
    edits.append(Edit({"bf16": False, **plain}))
    if settings.uses_adamw and config.has("adapter"):  # TRL may cast adapters whatever `bf16` says
        edits.append(Edit(dict(stochastic), "stochastic"))
    return edits


def _add_lora(config: Config, settings: TrainerSettings) -> None:
    if config.text("adapter") not in ("lora", "qlora"):
        settings.doubts.append(f"the dtype of {config.quote('adapter')} is unknown")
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


def _cast_adapters(config: Config, settings: TrainerSettings, saved: SavedModel) -> None:
    """Follow the casts that come after PEFT has made the adapters."""
    rl = config.text("rl", "").lower()
    is_cast_by_trl = config.flag("reward_model") or (
        rl in _CASTING_RL and config.get("ebft.mode") != "strided"  # that mode uses plain Trainer
    )
    is_quantized = settings.four_bit or config.flag("load_in_8bit") or saved.bnb_bits
    if rl and _fsdp(config):  # its `ensure_dtype`
        settings.cast_to(settings.model_format)
        settings.because = [
            f"with {config.quote('rl')} under FSDP, Axolotl casts the adapters to "
            f"{settings.model_format}"
        ]
    elif is_cast_by_trl and is_quantized:
        key = config.quote("rl" if rl else "reward_model")
        settings.cast_to("bf16")
        settings.because = [f"with {key} on a quantized model, TRL casts the adapters to bf16"]
    elif is_cast_by_trl:
        saved_model.allow_for_quantized(settings, saved)
    elif _fsdp(config) and saved.is_quantized and not saved.bnb_bits:
        settings.doubts.append("under FSDP, Axolotl casts the adapters of some quantized models")
