"""torch's SGD."""

from ulpfreeze.rules.base import LastUpdate, ParamGroup, State, UpdateRule, UpdateScale
from ulpfreeze.support.arrays import LazyTensor, as_number


class SGD(UpdateRule):
    name = "SGD"
    scale = UpdateScale.GRADIENT

    def owns(self, group: ParamGroup) -> bool:
        has_options = {"momentum", "dampening", "nesterov"} <= group.options.keys()
        return has_options and group.state_keys <= {"momentum_buffer"} and not group.is_variant

    def obstacle(self, group: ParamGroup) -> str | None:
        if group.options["nesterov"]:
            return "Nesterov's update needs the gradient, which is not saved"
        return "SGD without momentum saves no state" if self.is_stateless(group) else None

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        if not isinstance(buffer := state.get("momentum_buffer"), LazyTensor):
            return None
        beta = momentum or as_number(group.options["momentum"]) or 0.0
        return LastUpdate(self, buffer, None, lr, (beta, 0.0))
