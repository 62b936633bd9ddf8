"""`AdamW`: a replacement for torch's AdamW, for weights and moments that are stored in bf16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ulpfreeze.errors import InputError
from ulpfreeze.optim import state_dicts
from ulpfreeze.optim.adamw_batch import MOMENTS
from ulpfreeze.optim.adamw_steps import FusedSteps, complete_loaded_states
from ulpfreeze.optim.scaling import UnscalesGradients
from ulpfreeze.ranks import shards
from ulpfreeze.rules.adam import VERSION_KEY
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.support.checks import check_choice, check_fraction, check_number, check_seed
from ulpfreeze.support.uncompiled import uncompiled

STATE_VERSION = 1
_OTHER_OPTIMIZERS_OPTIONS = {
    "momentum",
    "alpha",
    "beta2_decay",
    "clip_threshold",
    "momentum_decay",
    "lr_decay",
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SCHEDULED_OPTIONS = ("lr", "betas")  # OneCycleLR and CyclicLR also set the betas


class AdamW(UnscalesGradients, torch.optim.AdamW):  # type: ignore[override]
    """AdamW for bf16 weights that does not lose small updates, in 8 bytes a weight.

    For bfloat16 and float16 parameters, one kernel computes the update in float32, and rounds the
    weight and both bfloat16 moments stochastically. Other parameters use torch's fused AdamW.

    Args:
        params: the parameters or parameter groups. They may be the `param_groups` of torch's
            AdamW; a scheduler that was created for that optimizer then drives this one too.
        lr: the learning rate.
        betas: the decay factors of the first and second moment.
        eps: added to the denominator of the update.
        weight_decay: the decoupled weight decay.
        rounding: "stochastic", or "kahan", which keeps the rounding error of each weight in 2 more
            bytes and adds it to later updates.
        seed: fixes the random bits, together with each tensor's index and step. Give every rank
            the same seed, and each optimizer in one process a different one.
        amsgrad: must be False.
        maximize: True maximizes the objective.
        foreach: accepted for compatibility, and ignored.
        capturable: accepted for compatibility, and ignored.
        differentiable: must be False.
        fused: accepted for compatibility, and ignored.

    Raises:
        InputError: if `amsgrad` or `differentiable` is set, or an option is out of range.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        rounding: str = "stochastic",
        seed: int = 0,
        *,
        amsgrad: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if isinstance(rounding, bool):
            raise InputError(
                "AdamW's sixth argument is rounding, not amsgrad, which is unsupported: remove it"
            )
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": None,
            "capturable": False,
            "differentiable": differentiable,
            "fused": None,
            "decoupled_weight_decay": True,
            # These go into the groups, since torch.distributed.checkpoint saves no other options.
            "rounding": rounding,
            "seed": seed,
            VERSION_KEY: STATE_VERSION,
        }
        _check_options(defaults)
        self._fused = FusedSteps()
        self._links: dict[int, _SchedulerLink] = {}  # by the index of the parameter group
        torch.optim.Optimizer.__init__(self, params, defaults)

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        self._fused = FusedSteps()
        vars(self).setdefault("_links", {})  # a copied or unpickled optimizer has none

    def add_param_group(self, param_group: StateDict) -> None:
        """Add a parameter group.

        Args:
            param_group: the parameters under "params", and their options.

        Raises:
            InputError: if an option, a dtype or a sharding is unsupported. The group is not added.
        """
        if foreign := param_group.keys() & _OTHER_OPTIMIZERS_OPTIONS:
            raise InputError(
                f"AdamW has no option {min(foreign)}: to use the optimizer that has it, pass that "
                "one to ulpfreeze.fix"
            )
        _check_options(self.defaults | param_group)
        super().add_param_group(dict(param_group))  # a copy, since it may be another optimizer's
        try:
            for p in self.param_groups[-1]["params"]:
                shards.check_layout(p, "a parameter")
                if p.dtype not in _DTYPES:
                    raise InputError(
                        f"AdamW cannot update a {dtype_name(p)} parameter: use bfloat16, float16, "
                        "float32 or float64"
                    )
        except InputError:
            self.param_groups.pop()
            raise
        if "amsgrad" in param_group:  # only a group from another optimizer has every option
            self._links[len(self.param_groups) - 1] = _SchedulerLink(param_group)

    def _follow_scheduler(self) -> None:
        for g, group in enumerate(self.param_groups):
            if g in self._links:
                self._links[g].pull(group)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient.

        Args:
            closure: recomputes the loss, as for torch's optimizers.

        Returns:
            What `closure` returns, if there is one.

        Raises:
            InputError: if a gradient is sparse, or a parameter no longer matches its gradient or
                its state. No weight is changed then.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        gradient_factor = self._gradient_factor()
        if gradient_factor is None:
            return loss
        self._follow_scheduler()
        self._fused.step(self.param_groups, self.state, gradient_factor)
        return loss

    def state_dict(self) -> StateDict:
        """Return everything that a resumed run needs, apart from the model's weights.

        Returns:
            A state dict in the layout of torch's AdamW, with `rounding` and `seed` in its groups.
        """
        self._follow_scheduler()
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a saved state.

        Args:
            state_dict: what `state_dict()` of this class, or of torch's AdamW, returned.

        Raises:
            InputError: if it is another optimizer's, has other parameters or unsupported options,
                or was saved by a newer ulpfreeze. Nothing is changed then.
        """
        state_dicts.check_fits(self, state_dict)
        groups = [
            {key: current[key] for key in self.defaults} | saved
            for current, saved in zip(self.param_groups, state_dict["param_groups"], strict=True)
        ]
        for group in groups:
            _check_options(group)
        for state in filter(None, state_dict["state"].values()):
            if missing := {"step", *MOMENTS} - state.keys():
                raise InputError(
                    f"this is not a state dict of AdamW: it lacks {', '.join(sorted(missing))}"
                )
        # torch would cast the moments to a float16 parameter's dtype, and most second moments to 0.
        with state_dicts.loading_as(self, torch.bfloat16):
            super().load_state_dict({"state": state_dict["state"], "param_groups": groups})
        complete_loaded_states(self.param_groups, self.state)
        for g, group in enumerate(self.param_groups):
            if g in self._links:
                self._links[g].push(group)


class _SchedulerLink:
    """Keeps a copied parameter group in step with its source, to which a scheduler still writes.

    The two optimizers cannot share one dict, since our options in it would mark the other
    optimizer's checkpoints as stochastically rounded.
    """

    def __init__(self, source: StateDict) -> None:
        self._source = source
        self._last_in_source = {key: source[key] for key in _SCHEDULED_OPTIONS if key in source}
        self._last_in_copy = dict(self._last_in_source)

    def pull(self, group: StateDict) -> None:
        """Copy each option that was set in the source since the last call, but not in `group`."""
        source = self._source
        for key in self._last_in_source:
            set_in_source = source[key] is not self._last_in_source[key]
            if set_in_source and group[key] is self._last_in_copy[key]:
                group[key] = source[key]
            self._last_in_source[key], self._last_in_copy[key] = source[key], group[key]

    def push(self, group: StateDict) -> None:
        """Copy resumed options to the source, as many schedulers derive each lr from the last."""
        for key in self._last_in_source:
            self._source[key] = self._last_in_source[key] = self._last_in_copy[key] = group[key]


def _check_options(group: StateDict) -> None:
    for option in ("amsgrad", "differentiable"):
        if group[option]:
            raise InputError(
                f"AdamW does not support {option}: remove it, or pass torch's AdamW to "
                "ulpfreeze.fix"
            )
    if group["weight_decay"] and not group["decoupled_weight_decay"]:
        raise InputError(
            "AdamW has only decoupled weight_decay, and this group has Adam's coupled one: pass "
            "torch's Adam to ulpfreeze.fix"
        )
    if group[VERSION_KEY] > STATE_VERSION:
        raise InputError(
            f"the state dict has version {group[VERSION_KEY]}: upgrade ulpfreeze to load it"
        )
    for option in ("lr", "eps", "weight_decay"):
        check_number(option, group[option])
    if len(group["betas"]) != 2:
        raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {group['betas']!r}")
    for beta in group["betas"]:
        check_fraction("each of betas", beta.item() if torch.is_tensor(beta) else beta, "0.9")
    check_choice("rounding", group["rounding"], ("stochastic", "kahan"))
    check_seed(group["seed"])
