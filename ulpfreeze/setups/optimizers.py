"""Optimizers by the names that configs give them."""

import re
from collections.abc import Mapping

from ulpfreeze.rules import NAMED, UNKNOWN, rounding_in
from ulpfreeze.rules.adam import VERSION_KEY
from ulpfreeze.spec.optimizer import OptimizerSpec

# The parts of a name that say which library or implementation it is, and not which update rule.
_IMPLEMENTATION = re.compile(
    r"torch(ao)?|optimi|optim|bitsandbytes|ulpfreeze|transformers|deepspeed(cpu)?|prototype|low_bit"
    r"|anyprecision|paged|fused|apex|xla|npu|bnb|(?<![a-z])ao_|\d+bit|fp8|cpu|[._]"
)
_STATE_FORMATS = {"8bit|fp8": "8-bit", "4bit": "4-bit", "32bit|bitsandbytes|bnb|adafactor": "fp32"}
_TRUE = ("true", "1", "yes")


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
        return {"kahan_sum": arguments.get("kahan_sum") != "false"}
    options = ["use_kahan_summation"]
    if re.search("torchao|torch_.bit|^ao_", name):
        options.append("bf16_stochastic_round")
    return {option: arguments.get(option) in _TRUE for option in options}


def arguments(value: object) -> dict[str, object]:
    """Parse `optim_args`: a mapping, or text such as "a=1, b=2"."""
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items() if not isinstance(item, dict | list)}
    if isinstance(value, str):
        return dict(re.findall(r"(\w+)\s*=\s*([^,\s]+)", value))
    return {}
