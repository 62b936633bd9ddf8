"""Optimizers by the names that configs give them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ulpfreeze.rules import NAMED, UNKNOWN
from ulpfreeze.rules.base import ParamGroup, UpdateRule

# What may stand beside a rule's name without making it another rule.
_PLAIN = re.compile(
    r"torch(ao)?|optimi|optim|bitsandbytes|ulpfreeze|transformers|deepspeed(cpu)?|prototype|low_bit"
    r"|anyprecision|paged|fused|apex|xla|npu|bnb|(?<![a-z])ao_|\d+bit|fp8|cpu|[._]"
)
_MOMENTS = {"8bit|fp8": "8-bit", "4bit": "4-bit", "32bit|bitsandbytes|bnb|adafactor": "fp32"}


class Optimizer(NamedTuple):
    name: str  # as the config has it
    rule: UpdateRule
    moments: str | None = None  # their format; None if it is the weights'
    rounding: str = "nearest"

    @property
    def values(self) -> int:
        return self.rule.footprint(ParamGroup({})).values

    @property
    def is_adamw(self) -> bool:
        return self.rule is NAMED["adamw"]

    @property
    def eight_bit(self) -> bool:
        return self.moments in ("8-bit", "4-bit")


def by_name(name: str, options: Mapping[str, object] | None = None) -> Optimizer:
    """One of Trainer's names, or a class's path. `options` are its arguments."""
    text, said = name.lower(), {key: str(value).lower() for key, value in (options or {}).items()}
    key = _PLAIN.sub("", text)
    key = {"adam": "adamw", "sgd": "sgd-momentum" if "momentum" in said else "sgd"}.get(key, key)
    if text == "adafactor" or (key == "adafactor" and said.get("scale_parameter") == "false"):
        key = "adafactor-absolute"  # which is what Trainer builds for its name
    moments = next((kind for pattern, kind in _MOMENTS.items() if re.search(pattern, text)), None)
    on = {option for option, value in said.items() if value in ("true", "1", "yes")}
    rounding = "nearest"
    if text.startswith("ulpfreeze."):
        rounding = said.get("rounding", "stochastic")
    elif "bf16_stochastic_round" in on and re.search("torchao|torch_.bit|^ao_", text):
        rounding = "stochastic"
    elif (
        said.get("kahan_sum") != "false"
        if re.match("optimi[._]", text)
        else "use_kahan_summation" in on
    ):
        rounding = "kahan"
    return Optimizer(name, NAMED.get(key, UNKNOWN), moments, rounding)


def arguments(value: object) -> dict[str, object]:
    """`optim_args`: a mapping, or text such as "a=1, b=2"."""
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items() if not isinstance(item, dict | list)}
    return dict(re.findall(r"(\w+)\s*=\s*([^,\s]+)", value)) if isinstance(value, str) else {}
