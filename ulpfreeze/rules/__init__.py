"""One `UpdateRule` for each optimizer. No other layer branches on an optimizer's name.

The rules' tuned constants were set on the runs of `validation.studies.optimizers`, under seed 100.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ulpfreeze.rules.adafactor import Adafactor
from ulpfreeze.rules.adam import ADAM, KAHAN_KEY, VERSION_KEY
from ulpfreeze.rules.base import Footprint, ParamGroup, UpdateRule
from ulpfreeze.rules.lion import Lion
from ulpfreeze.rules.muon import Muon
from ulpfreeze.rules.other_adams import OtherAdam
from ulpfreeze.rules.quantized import unnested
from ulpfreeze.rules.rmsprop import RMSprop
from ulpfreeze.rules.sgd import SGD
from ulpfreeze.rules.unknown import UNKNOWN
from ulpfreeze.support.arrays import StateDict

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

# What `fix` writes into an optimizer's groups. An unfixed optimizer that loads them keeps them.
FIX_VERSION_KEY, FIX_ROUNDING_KEY = "ulpfreeze_fix_version", "ulpfreeze_rounding"
FIX_STEPS_KEY = "ulpfreeze_fixed_steps"
FIX_ROUNDING = "_ulpfreeze_rounding"  # an attribute of a fixed optimizer, which is not saved
# The options of torchao, adv_optm, optimi, torchdistx and apex, and the rounding that each gives.
_ROUNDING_OPTIONS = {
    "bf16_stochastic_round": "stochastic",
    "stochastic_rounding": "stochastic",
    "kahan_sum": "kahan",
    "use_kahan_summation": "kahan",
    "master_weights": "master",
}


def rule_for(group: ParamGroup) -> UpdateRule:
    """Return the group's update rule, or UNKNOWN if no rule or more than one recognizes it."""
    owners = [rule for rule in RULES if rule.owns(group)]
    return owners[0].for_group(group) if len(owners) == 1 else UNKNOWN


def with_state(groups: Sequence[ParamGroup], state: dict[str, StateDict]) -> list[ParamGroup]:
    """Fill in each group's `state_keys`, and split groups so that each follows one rule."""

    def described(group: ParamGroup) -> ParamGroup:
        keys = {str(name) for key in group.keys for name in unnested(state.get(key, {}))}
        ours = {key for key in keys if key.startswith("low_precision") or key == KAHAN_KEY}
        return replace(group, state_keys=keys - ours)

    result = []
    for group in map(described, groups):
        result += [described(part) for part in rule_for(group).split(group, state)]
    return result


def decoded(groups: Sequence[ParamGroup], state: dict[str, StateDict]) -> dict[str, StateDict]:
    """Convert saved state to torch's key names and to its parameters' shapes."""
    plain = dict(state)
    for group in groups:
        rule = rule_for(group)
        plain |= {k: rule.decode(group, unnested(state[k])) for k in group.keys if state.get(k)}
    return plain


def footprint_of(groups: Sequence[ParamGroup]) -> Footprint:
    return largest([rule_for(group).footprint(group) for group in groups])


def largest(footprints: Sequence[Footprint]) -> Footprint:
    """Combine several groups' footprints. The result is AdamW's only if all of them are."""
    if not footprints:
        return Footprint()
    return Footprint(
        values=max(footprint.values for footprint in footprints),
        eight_bit=any(footprint.eight_bit for footprint in footprints),
        is_adamw=all(footprint.is_adamw for footprint in footprints),
    )


def rounding_in(options: Sequence[Mapping[str, object]]) -> str:
    """Return how an optimizer rounds its updates, given its attributes and its groups' options."""
    for mapping in options:
        if VERSION_KEY in mapping:
            return str(mapping["rounding"])
        if FIX_ROUNDING in mapping:
            return str(mapping[FIX_ROUNDING])
        if mapping.get("setup") is False and mapping.get("kahan_sum", False) is None:
            return "kahan"  # optimi turns it on for low-precision weights, at its first step
    for option, rounding in _ROUNDING_OPTIONS.items():
        values = [mapping.get(option) for mapping in options]
        # Trainer passes 1 for True.
        if any(isinstance(value, int) and value for value in values):
            return rounding
    return "nearest"
