"""Optimizers by the names that configs give them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ulpfreeze.rules import NAMED, UNKNOWN, rounding_in
from ulpfreeze.rules.adam import VERSION_KEY
from ulpfreeze.setups.config import Config
from ulpfreeze.spec.optimizer import OptimizerSpec

# The parts of a name that say which library or implementation it is, and not which update rule.
_IMPLEMENTATION = re.compile(
    r"torch(ao)?|optimi|optim|bitsandbytes|ulpfreeze|transformers|deepspeed(cpu)?|prototype|low_bit"
    r"|anyprecision|paged|fused|apex|xla|npu|bnb|(?<![a-z])ao_|\d+bit|fp8|cpu|[._]"
)
_STATE_FORMATS = {"8bit|fp8": "8-bit", "4bit": "4-bit", "32bit|bitsandbytes|bnb|adafactor": "fp32"}
_TRUE = ("true", "1", "yes", "on", "t", "y")
_FALSE = ("false", "0")
_TORCHAO = re.compile("torchao|torch_.bit|^ao_")


def by_name(name: str, arguments: Mapping[str, object] | None = None) -> OptimizerSpec:
    """`name` is one of Trainer's optimizer names, or a class's import path."""
    lower = name.lower()
    values = {key: str(value).lower() for key, value in (arguments or {}).items()}
    formats = [fmt for pattern, fmt in _STATE_FORMATS.items() if re.search(pattern, lower)]
    return OptimizerSpec(
        name=name,
        rule=NAMED.get(_rule_name(lower, values), UNKNOWN),
        state_format=formats[0] if formats else None,
        rounding=rounding_in([_group_options(lower, values)]),
    )


def _rule_name(name: str, arguments: dict[str, str]) -> str:
    rule = _IMPLEMENTATION.sub("", name)
    if rule == "adam":
        return "adamw"
    if rule == "sgd" and "momentum" in arguments:
        return "sgd-momentum"
    # Trainer builds its "adafactor" with scale_parameter=False.
    if name == "adafactor" or (rule == "adafactor" and arguments.get("scale_parameter") == "false"):
        return "adafactor-absolute"
    return rule


def _group_options(name: str, arguments: dict[str, str]) -> dict[str, object]:
    """Return the rounding options that the live optimizer would have.

    Trainers ignore an argument that the optimizer does not take, so only its library's count.
    """
    if name.startswith("ulpfreeze."):
        return {VERSION_KEY: True, "rounding": arguments.get("rounding", "stochastic")}
    if re.match("optimi[._]", name):
        return {"kahan_sum": arguments.get("kahan_sum") not in _FALSE}
    if "anyprecision" in name:
        return {"use_kahan_summation": arguments.get("use_kahan_summation") in _TRUE}
    if _TORCHAO.search(name):
        return {"bf16_stochastic_round": arguments.get("bf16_stochastic_round") in _TRUE}
    return {}


def for_weights_in(fmt: str, optimizer: OptimizerSpec) -> OptimizerSpec:
    """torchao rounds only bf16 weights stochastically."""
    if fmt == "fp16" and _TORCHAO.search((optimizer.name or "").lower()):
        return replace(optimizer, rounding="nearest")
    return optimizer


def arguments(config: Config, key: str) -> dict[str, object]:
    """Parse an optimizer's arguments: a mapping, or text such as "a=1, b=2"."""
    value = config.get(key)
    if isinstance(value, dict):
        items = config.mapping(key).items()
        return {name: item for name, item in items if not isinstance(item, dict | list)}
    if isinstance(value, str):
        return dict(re.findall(r"(\w+)\s*=\s*([^,\s]+)", value))
    return {}
