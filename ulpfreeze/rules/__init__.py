"""One file for each optimizer, behind `UpdateRule`. Nothing else branches on which it is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ulpfreeze.rules.adafactor import Adafactor
from ulpfreeze.rules.adam import VERSION_KEY, Adam
from ulpfreeze.rules.base import Footprint, ParamGroup, UpdateRule
from ulpfreeze.rules.lion import Lion
from ulpfreeze.rules.muon import Muon
from ulpfreeze.rules.other_adams import OtherAdam
from ulpfreeze.rules.quantized import unnested
from ulpfreeze.rules.rmsprop import RMSprop
from ulpfreeze.rules.sgd import SGD
from ulpfreeze.support.arrays import StateDict

ADAM, UNKNOWN = Adam(), UpdateRule()
# By the names that `preflight` takes, each with its library's defaults.
NAMED = {
    "adamw": ADAM,
    "sgd": SGD(),
    "sgd-momentum": SGD(momentum=0.9),
    "lion": Lion(),
    "rmsprop": RMSprop(),
    "adafactor": Adafactor(relative=True),
    "adafactor-absolute": Adafactor(),  # as Trainer builds it, with scale_parameter=False
    "muon": Muon(),
    "muon-rms": Muon("match_rms_adamw"),
    "muon-spectral": Muon("spectral_norm"),
}
RULES = (*{type(rule): rule for rule in NAMED.values()}.values(), OtherAdam())

# The options of torchao, optimi, torchdistx and apex, and the rounding that each amounts to.
_ROUNDING_OPTIONS = {
    "bf16_stochastic_round": "stochastic",
    "kahan_sum": "kahan",
    "use_kahan_summation": "kahan",
    "master_weights": "master",
}


def rule_for(group: ParamGroup) -> UpdateRule:
    """UNKNOWN if no rule owns the group, or if two do."""
    owners = [rule for rule in RULES if rule.owns(group)]
    return owners[0].for_group(group) if len(owners) == 1 else UNKNOWN


def with_state(groups: Sequence[ParamGroup], state: dict[str, StateDict]) -> list[ParamGroup]:
    """The groups with their `state_keys`, and split so that each follows one rule."""

    def described(group: ParamGroup) -> ParamGroup:
        keys = {str(name) for key in group.keys for name in unnested(state.get(key, {}))}
        return replace(group, state_keys={k for k in keys if not k.startswith("low_precision")})

    whole = map(described, groups)
    return [described(part) for group in whole for part in rule_for(group).split(group, state)]


def decoded(groups: Sequence[ParamGroup], state: dict[str, StateDict]) -> dict[str, StateDict]:
    """Saved state under torch's names, and in its tensors' shapes."""
    plain = dict(state)
    for group in groups:
        rule = rule_for(group)
        plain |= {k: rule.decode(group, unnested(state[k])) for k in group.keys if state.get(k)}
    return plain


def footprint_of(groups: Sequence[ParamGroup]) -> Footprint:
    return largest([rule_for(group).footprint(group) for group in groups])


def largest(each: Sequence[Footprint]) -> Footprint:
    """It is AdamW's only if all of them are."""
    if not each:
        return Footprint()
    eight_bit, is_adamw = any(f.eight_bit for f in each), all(f.is_adamw for f in each)
    return Footprint(max(f.values for f in each), eight_bit, is_adamw)


def rounding_in(options: Sequence[Mapping[str, object]]) -> str:
    """How an optimizer stores its steps, from its attributes and its groups."""
    for holder in options:
        if VERSION_KEY in holder:
            return str(holder["rounding"])
        if holder.get("setup") is False and holder.get("kahan_sum", False) is None:
            return "kahan"  # optimi turns it on for short weights, at its first step
    for option, rounding in _ROUNDING_OPTIONS.items():
        if any(isinstance(on := h.get(option), int) and on for h in options):  # Trainer's is 1
            return rounding
    return "nearest"
