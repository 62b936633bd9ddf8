"""torchtune. Its `_component_` keys are read as text."""

import re

from ulpfreeze.rules import NAMED
from ulpfreeze.setups import optimizers
from ulpfreeze.setups.config import Config
from ulpfreeze.setups.training import DTYPES, Edit, Lora, Training
from ulpfreeze.support.arrays import as_number
from ulpfreeze.support.checks import MAX_STEPS

_COMPONENT = "optimizer._component_"


def owns(config: Config) -> bool:
    return config.has("model._component_", "checkpointer._component_")


def read(config: Config) -> Training:
    if (stored := DTYPES.get(config.text("dtype", "fp32"))) not in ("bf16", "fp32"):
        raise config.wrong("dtype", "bf16 or fp32")
    if not config.has("optimizer.lr", _COMPONENT):
        raise config.wrong("optimizer", "the optimizer of a training recipe")
    name = config.text(_COMPONENT, "torch.optim.AdamW")
    optimizer = optimizers.by_name(name, optimizers.arguments(config.get("optimizer")))
    if (
        optimizer.rule is NAMED["muon"]
        and config.get("optimizer.adjust_lr_fn") == "match_rms_adamw"
    ):
        optimizer = optimizer._replace(rule=NAMED["muon-rms"])
    scheduler = config.text("lr_scheduler._component_", "constant")
    per_epoch = config.number("max_steps_per_epoch", most=MAX_STEPS)
    training = Training(
        trainer="torchtune",
        read_in="torchtune 0.7 (bd2a0fc)",
        model=config.text("checkpointer.checkpoint_dir"),
        stored=stored or "fp32",
        because=[f"with {config.quote('dtype')}, torchtune keeps every weight in {stored}"],
        optimizer=optimizer,
        betas=_betas(config),
        weight_decay=config.number("optimizer.weight_decay", 0.01 * ("adamw" in name.lower())),
        rates={
            "learning_rate": config.number("optimizer.lr", 1e-3),
            "lr_scheduler_type": "cosine"
            if scheduler.endswith("cosine_schedule_with_warmup")
            else scheduler,
            "warmup_steps": config.number("lr_scheduler.num_warmup_steps", most=MAX_STEPS),
        },
        steps=int(per_epoch * config.number("epochs", 1, most=MAX_STEPS)) if per_epoch else None,
        edits=[*_rounding_edits(config, optimizer), Edit({"dtype": "fp32"})],
    )
    if re.search(r"\.q?[ld]ora_", config.text("model._component_", "")):
        targets = [
            name.replace("output_", "o_") for name in config.names("model.lora_attn_modules")
        ]
        targets += ["gate_proj", "up_proj", "down_proj"] * config.flag("model.apply_lora_to_mlp")
        targets += ["lm_head"] * config.flag("model.apply_lora_to_output")
        training.lora = Lora(int(config.number("model.lora_rank", 8)), targets, None)
        training.trained = []
        training.because[0] += ", adapters too"
    return training


def _betas(config: Config) -> tuple[float, float] | None:
    if (betas := config.get("optimizer.betas")) is None:
        return None
    numbers = [as_number(beta) for beta in betas] if isinstance(betas, list) else []
    if len(numbers) != 2 or numbers[0] is None or numbers[1] is None:
        raise config.wrong("optimizer.betas", "two numbers")
    return numbers[0], numbers[1]


def _rounding_edits(config: Config, optimizer: optimizers.Optimizer) -> list[Edit]:
    if not optimizer.is_adamw:
        return []
    if optimizer.eight_bit:
        torchao = {_COMPONENT: "torchao.optim.AdamW8bit", "optimizer.bf16_stochastic_round": True}
        return [Edit(torchao, "torchao-8bit")]
    return [Edit({_COMPONENT: "ulpfreeze.optim.AdamW"}, "adamw")]
