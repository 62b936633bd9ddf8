"""Axolotl."""

from ulpfreeze.rules import NAMED
from ulpfreeze.setups import optimizers, trainer
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.tensors import module_globs
from ulpfreeze.setups.training import Edit, Lora, Training

# Its loader casts these to fp32, and back only for FSDP, an adapter or a fused attention.
_UPCAST = ["*norm*", "*embed_tokens*", "*lm_head*"]
_CAST_BACK = ("adapter", "fsdp", "fsdp_config", "cut_cross_entropy", "plugins")
_ATTENTIONS = ("flash", "flex", "xformers", "sage")  # each with the key `..._attention`


def owns(config: Config) -> bool:
    return config.has("base_model")


def read(config: Config) -> Training:
    stored, key = _dtype(config)
    options = optimizers.arguments(config.get("optim_args"))
    optimizer = optimizers.by_name(config.text("optimizer", "adamw_torch_fused"), options)
    if optimizer.name == "muon":  # Moonshot's, or on several devices Dion's
        optimizer = optimizer._replace(rule=NAMED["muon-spectral" if _fsdp(config) else "muon-rms"])
    if not config.has("learning_rate"):
        raise config.wrong("learning_rate", "a number")
    rates = trainer.rates(config, config.number("learning_rate"), "lr_scheduler", "cosine")
    if floor := config.number("cosine_min_lr_ratio", most=1):
        rates |= {"lr_scheduler_type": "cosine_with_min_lr"}
        rates |= {"lr_scheduler_kwargs": {"min_lr_rate": floor}}
    if not config.has("warmup_steps", "warmup_ratio"):
        rates["warmup_steps"] = min(int(0.03 * (trainer.max_steps(config) or 1000)), 100)
    training = Training(
        trainer="axolotl",
        read_in="Axolotl 0.18 (067b021)",
        model=config.text("base_model"),
        revision=config.text("revision_of_model"),
        stored=stored,
        because=[f"with {config.quote(key)}, Axolotl loads the model in {stored}"],
        mixed=None if stored == "fp32" else stored,
        four_bit=config.flag("load_in_4bit"),
        optimizer=optimizer,
        betas=trainer.adam_betas(config),
        weight_decay=config.number("weight_decay", 0.0),
        rates=rates,
        steps=trainer.max_steps(config),
        from_scratch=config.flag("reinit_weights"),
        edits=_edits(config, optimizer),
    )
    attention = config.text("attn_implementation", "sdpa") not in ("sdpa", "eager")
    keys = (*_CAST_BACK, *(f"{name}_attention" for name in _ATTENTIONS))
    if not (attention or any(map(config.get, keys))):
        training.in_fp32 = _UPCAST
    if config.has("adapter"):
        _add_lora(config, training)
    elif config.has("unfrozen_parameters"):
        training.notes.append("`unfrozen_parameters` is not applied: choose them with --include.")
    return training


def _dtype(config: Config) -> tuple[str, str]:
    """The model's format on a GPU that has bf16, and the key that decides it."""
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


def _edits(config: Config, optimizer: optimizers.Optimizer) -> list[Edit]:
    edits = []
    if optimizer.is_adamw and optimizer.eight_bit:
        stochastic = {
            "optimizer": "adamw_torch_8bit",
            "optim_args": trainer.STOCHASTIC["optim_args"],
        }
        edits.append(Edit(dict(stochastic), "torchao-8bit"))
    if optimizer.is_adamw and not _fsdp(config):
        edits.append(Edit({"optimizer": "optimi_adamw"}, "kahan"))
    if config.has("adapter"):
        edits.insert(0, Edit({"peft_autocast_adapter_dtype": True}))
    # A fused attention takes no fp32.
    fused = [f"{name}_attention" for name in _ATTENTIONS if config.get(f"{name}_attention")]
    plain: dict[str, object] = dict.fromkeys(fused, False)
    plain |= {"attn_implementation": "sdpa"} if config.has("attn_implementation") else {}
    return [*edits, Edit({"bf16": False, "fp16": False, **plain})]


def _add_lora(config: Config, training: Training) -> None:
    targets = config.names("lora_target_modules")
    every = config.flag("lora_target_linear") or targets in ([], ["all-linear"])
    upcast = config.flag("peft_autocast_adapter_dtype", True)
    rank = int(config.number("lora_r", 8))
    training.lora = Lora(rank, None if every else targets, "fp32" if upcast else None)
    training.trained = module_globs(config.names("lora_modules_to_save"))
    if not upcast:
        training.because.append("`peft_autocast_adapter_dtype: false` leaves the adapters in that")
    elif training.trained:
        training.because.append("`lora_modules_to_save` train in that, beside fp32 adapters")
    else:
        adapter = config.quote("adapter")
        training.because = [f"with {adapter} only the adapters train, and PEFT makes them fp32"]
