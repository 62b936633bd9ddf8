"""One file for each optimizer, behind `UpdateRule`. Nothing else branches on which it is."""

from collections.abc import Mapping, Sequence

from ulpfreeze.rules.adafactor import Adafactor
from ulpfreeze.rules.adam import VERSION_KEY, Adam
from ulpfreeze.rules.base import Footprint, ParamGroup, UpdateRule
from ulpfreeze.rules.sgd import SGD

ADAM, UNKNOWN = Adam(), UpdateRule()
# The first that owns a group is its rule.
RULES = (ADAM, SGD(), Adafactor(relative=True), Adafactor(relative=False), UNKNOWN)

# The options of torchao, optimi, torchdistx and apex, and the rounding that each amounts to.
_ROUNDING_OPTIONS = {
    "bf16_stochastic_round": "stochastic",
    "kahan_sum": "kahan",
    "use_kahan_summation": "kahan",
    "master_weights": "master",
}


def rule_for(group: ParamGroup) -> UpdateRule:
    return next(rule for rule in RULES if rule.owns(group))


def footprint_of(groups: Sequence[ParamGroup]) -> Footprint:
    """The largest of the groups'. It is AdamW's only if all of them are."""
    if not (each := [rule_for(group).footprint(group) for group in groups]):
        return Footprint()
    eight_bit, is_adamw = any(f.eight_bit for f in each), all(f.is_adamw for f in each)
    return Footprint(max(f.values for f in each), eight_bit, is_adamw)


def rounding_in(options: Sequence[Mapping[str, object]]) -> str:
    """How an optimizer stores its steps, from its attributes and its groups."""
    for holder in options:
        if VERSION_KEY in holder:
            return str(holder["rounding"])
    for option, rounding in _ROUNDING_OPTIONS.items():
        if any(holder.get(option) is True for holder in options):
            return rounding
    return "nearest"
