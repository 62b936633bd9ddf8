"""The Adams of bitsandbytes, torchao, optimi and DeepSpeed, and those that are built into Muons."""

from dataclasses import replace

from ulpfreeze.rules.adam import Adam, is_torchao
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, State, UpdateRule
from ulpfreeze.rules.quantized import BNB_KEYS, bnb_moment, torchao_moment
from ulpfreeze.support.arrays import StateDict, as_count

_CLASSES = r"(Paged|Fused|DeepSpeedCPU|_)?AdamW?(\d+bit|Fp8)?|.*Muon.*"
_KEYS = {"step", "exp_avg", "exp_avg_sq", "kahan_comp", "moment1", "moment2", "use_muon"}
_MANY_STEPS = 10**9  # enough for the bias correction to be 1


class OtherAdam(Adam):
    """Weight decay is assumed to be decoupled, their default, unless an option says otherwise."""

    def owns(self, group: ParamGroup) -> bool:
        options, keys = group.options, group.state_keys
        if not (group.betas and group.number("eps") and group.may_be(_CLASSES)) or group.is_variant:
            return False
        if group.optimizer_type is not None:
            return not super().owns(group) and not options.get("use_muon")
        if "state2" in keys:  # AdEMAMix has an alpha, and LAMB's keys hold its norm
            return keys <= BNB_KEYS and not group.number("alpha")
        fused = options.get("bias_correction") is True and not {"amsgrad", "max_coeff"} & {*options}
        known = fused or "decouple_wd" in options or options.get("use_muon") is False
        return (known or is_torchao(group)) and keys <= _KEYS | {"max_exp_avg_sq"}

    def split(self, group: ParamGroup, state: dict[str, StateDict]) -> list[ParamGroup]:
        """DeepSpeed counts a group's steps in the state of its last tensor alone."""
        if "bias_correction" not in group.options:
            return [group]
        holders = [group.options, *(state.get(key, {}) for key in group.keys)]
        steps = max(as_count(holder.get("step")) or 0 for holder in holders)
        return [replace(group, options=group.options | {"step": steps})]

    def decode(self, group: ParamGroup, state: StateDict) -> StateDict:
        decoded = {key: torchao_moment(value) for key, value in state.items()}
        for number, key in enumerate(("exp_avg", "exp_avg_sq"), 1):
            decoded.setdefault(key, bnb_moment(state, number) or state.get(f"moment{number}"))
        return decoded | {"step": group.options.get("step") or state.get("step")}

    def keeps_fp32_state(self, group: ParamGroup) -> bool:
        return "state1" in group.state_keys

    def rounds_to_nearest(self, group: ParamGroup) -> bool:
        return not is_torchao(group)

    def footprint(self, group: ParamGroup) -> Footprint:
        eight_bit = UpdateRule.footprint(self, group).eight_bit
        return replace(super().footprint(group), eight_bit=eight_bit)

    def weight_decay(self, group: ParamGroup) -> float | None:
        options, decay = group.options, group.number("weight_decay")
        if options.get("decouple_lr"):  # optimi's, which follows the schedule but not the peak
            return decay / (group.number("max_lr") or 1)
        return decay if options.get("decouple_wd", True) else 0.0

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        update = super().last_update(group, state, lr, momentum)
        # optimi corrects the bias in its betas.
        return (
            replace(update, step=_MANY_STEPS)
            if update and "decouple_wd" in group.options
            else update
        )
