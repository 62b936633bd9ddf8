"""torchtune. Its `_component_` keys are read as text, and never imported."""

import re
from dataclasses import replace

from ulpfreeze.rules import NAMED
from ulpfreeze.setups import optimizers
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.saved_model import SavedModel
from ulpfreeze.setups.settings import DTYPES, Edit, Lora, TrainerSettings
from ulpfreeze.spec.optimizer import QUANTIZED_STATES, OptimizerSpec
from ulpfreeze.support.arrays import as_number
from ulpfreeze.support.checks import MAX_STEPS

_COMPONENT = "optimizer._component_"


def owns(config: Config) -> bool:
    return config.has("model._component_", "checkpointer._component_")


def read(config: Config, saved: SavedModel) -> TrainerSettings:
    model_format = DTYPES.get(config.text("dtype", "fp32"), "")
    if model_format not in ("bf16", "fp32"):
        raise config.wrong("dtype", "bf16 or fp32")
    optimizer = _optimizer(config)
    scheduler = config.text("lr_scheduler._component_", "constant")
    if scheduler.endswith("cosine_schedule_with_warmup"):
        scheduler = "cosine"
    steps = None
    if per_epoch := config.number("max_steps_per_epoch", most=MAX_STEPS):
        steps = int(per_epoch * config.number("epochs", 1, most=MAX_STEPS))
    lora = _lora(config)
    because = f"with {config.quote('dtype')}, torchtune keeps every weight in {model_format}"
    if lora:
        because += ", adapters too"
    settings = TrainerSettings(
        trainer="torchtune",
        read_in="torchtune 0.7 (bd2a0fc)",
        model=config.label("checkpointer.checkpoint_dir"),
        model_format=model_format,
        because=[because],
        optimizer=optimizer,
        schedule={
            "learning_rate": config.number("optimizer.lr", 1e-3),
            "lr_scheduler_type": scheduler,
            "warmup_steps": config.number("lr_scheduler.num_warmup_steps", most=MAX_STEPS),
        },
        steps=steps,
        lora=lora,
        trained=[] if lora else None,
    )
    settings.edits = [*_rounding_edits(settings), Edit({"dtype": "fp32"})]
    return settings


def _optimizer(config: Config) -> OptimizerSpec:
    if not config.has("optimizer.lr", _COMPONENT):
        raise config.wrong("optimizer", "the optimizer of a training recipe")
    name = config.text(_COMPONENT, "torch.optim.AdamW")
    optimizer = optimizers.by_name(name, optimizers.arguments(config, "optimizer"))
    rule = optimizer.rule
    if rule is NAMED["muon"] and config.get("optimizer.adjust_lr_fn") == "match_rms_adamw":
        rule = NAMED["muon-rms"]
    weight_decay = config.number("optimizer.weight_decay", 0.01 if "adamw" in name.lower() else 0.0)
    return replace(optimizer, rule=rule, betas=_betas(config), weight_decay=weight_decay)


def _lora(config: Config) -> Lora | None:
    if not re.search(r"\.q?[ld]ora_", config.text("model._component_", "")):
        return None
    targets = [name.replace("output_", "o_") for name in config.names("model.lora_attn_modules")]
    if config.flag("model.apply_lora_to_mlp"):
        targets += ["gate_proj", "up_proj", "down_proj"]
    if config.flag("model.apply_lora_to_output"):
        targets.append("lm_head")
    return Lora(int(config.number("model.lora_rank", 8)), targets, None)


def _betas(config: Config) -> tuple[float, float] | None:
    if (betas := config.get("optimizer.betas")) is None:
        return None
    numbers = [as_number(beta) for beta in betas] if isinstance(betas, list) else []
    if len(numbers) != 2 or numbers[0] is None or numbers[1] is None:
        raise config.wrong("optimizer.betas", "two numbers")
    return numbers[0], numbers[1]


def _rounding_edits(settings: TrainerSettings) -> list[Edit]:
    if not settings.uses_adamw:
        return []
    if settings.optimizer.state_format in QUANTIZED_STATES:
        torchao = {_COMPONENT: "torchao.optim.AdamW8bit", "optimizer.bf16_stochastic_round": True}
        return [Edit(torchao, "torchao-8bit")]
    return [Edit({_COMPONENT: "ulpfreeze.optim.AdamW"}, "adamw")]
