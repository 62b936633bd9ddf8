"""`AdamW`: torch's, for weights and moments that are stored in bf16."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ulpfreeze.errors import InputError
from ulpfreeze.optim import widening
from ulpfreeze.optim.adamw_batch import MOMENTS, Batch, Plan, complete_states
from ulpfreeze.optim.scaling import SkipsOverflows
from ulpfreeze.optim.scheduler_link import SchedulerLink
from ulpfreeze.ranks import shards
from ulpfreeze.rules.adam import VERSION_KEY
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.support.checks import check_choice, check_fraction, check_number, check_seed
from ulpfreeze.support.frames import in_dcp_state_dict
from ulpfreeze.support.uncompiled import uncompiled

STATE_VERSION = 1
_NOT_ADAMS = {"momentum", "alpha", "beta2_decay", "clip_threshold", "momentum_decay", "lr_decay"}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_Kind = tuple[int, torch.device, torch.dtype]  # with the group's index: what a batch has in common


class AdamW(SkipsOverflows, torch.optim.AdamW):  # type: ignore[override]
    """torch's AdamW in 8 bytes a weight, without the freeze.

    For bfloat16 and float16 parameters, one pass computes in float32 and rounds the weight and
    both bfloat16 moments stochastically. Other parameters take torch's own fused step.

    params, lr, betas, eps, weight_decay, maximize: as torch's. `params` may be the `param_groups`
        of torch's AdamW; a scheduler that was made for that one then drives this one too.
    rounding: `stochastic`; or `kahan`, which keeps what rounding drops, in 2 more bytes.
    seed: fixes the random bits, with each tensor's place and step. Give every rank the same one,
        and every other optimizer in a process its own.
    foreach, fused, capturable: accepted, and of no effect.
    Raises InputError for amsgrad, differentiable, or an option out of range.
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
                "the sixth argument is rounding, and amsgrad is not supported: drop it"
            )
        defaults = {
            **{"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            **{"amsgrad": amsgrad, "maximize": maximize, "foreach": None, "capturable": False},
            **{"differentiable": differentiable, "fused": None, "decoupled_weight_decay": True},
            # With the groups, which is all that torch.distributed.checkpoint keeps of the options.
            **{"rounding": rounding, "seed": seed, VERSION_KEY: STATE_VERSION},
        }
        _check_options(defaults)
        self._plans: dict[_Kind, Plan] = {}
        self._links: dict[int, SchedulerLink] = {}  # by the group's index
        torch.optim.Optimizer.__init__(self, params, defaults)

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        self._plans = {}
        vars(self).setdefault("_links", {})  # a copy has none

    def add_param_group(self, param_group: StateDict) -> None:
        if foreign := param_group.keys() & _NOT_ADAMS:
            raise InputError(
                f"AdamW has no option {min(foreign)}: for that optimizer, use LowPrecision"
            )
        _check_options(self.defaults | param_group)
        super().add_param_group(dict(param_group))  # a copy, since it may be another optimizer's
        try:
            for p in self.param_groups[-1]["params"]:
                shards.check_layout(p, "a parameter")
                if p.dtype not in _DTYPES:
                    raise InputError(
                        f"AdamW cannot step a {dtype_name(p)} parameter: use bfloat16, float16, "
                        "float32 or float64"
                    )
        except InputError:
            self.param_groups.pop()
            raise
        if "amsgrad" in param_group:  # only an optimizer's own group has every option
            self._links[len(self.param_groups) - 1] = SchedulerLink(param_group)

    def _follow_scheduler(self) -> None:
        for g, group in enumerate(self.param_groups):
            if g in self._links:
                self._links[g].pull(group)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Returns what `closure` does.

        A sparse gradient, or a shape that no longer fits, raises InputError and changes no weight.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if (scale := self._unscaling()) is None:
            return loss
        self._follow_scheduler()
        with torch.no_grad():
            batches = {
                kind: Batch(self.param_groups[kind[0]], places, self.state, self._plans.get(kind))
                for kind, places in self._by_kind(_has_gradient).items()
            }
            self._plans = {kind: batch.plan for kind, batch in batches.items()}
            if not in_dcp_state_dict():  # which takes a step only so that the state exists
                for batch in batches.values():
                    batch.step(scale)
        return loss

    def _by_kind(self, wanted: Callable[[Tensor, int], object]) -> dict[_Kind, dict[Tensor, int]]:
        """The parameters that one launch can take, each with its place among all of them."""
        kinds: dict[_Kind, dict[Tensor, int]] = defaultdict(dict)
        first = 0
        for g, group in enumerate(self.param_groups):
            for place, p in enumerate(group["params"], first):
                if wanted(p, place):
                    kinds[g, p.device, p.dtype][p] = place
            first += len(group["params"])
        return kinds

    def state_dict(self) -> StateDict:
        self._follow_scheduler()
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load this class's state or torch's AdamW's, or raise InputError and change nothing."""
        widening.check_fits(self, state_dict)
        groups = [
            {key: ours[key] for key in self.defaults} | saved
            for ours, saved in zip(self.param_groups, state_dict["param_groups"], strict=True)
        ]
        for group in groups:
            _check_options(group)
        for state in filter(None, state_dict["state"].values()):
            if missing := {"step", *MOMENTS} - state.keys():
                raise InputError(
                    f"this is no state of AdamW's: it lacks {', '.join(sorted(missing))}"
                )
        # A cast to float16, as torch's own would be, takes most second moments to 0.
        widening.load_state(
            self, {"state": state_dict["state"], "param_groups": groups}, torch.bfloat16
        )
        for (g, _, _), places in self._by_kind(lambda p, _: self.state.get(p)).items():
            complete_states(self.param_groups[g], {p: self.state[p] for p in places})
        for g, group in enumerate(self.param_groups):
            if g in self._links:
                self._links[g].push(group)


def _has_gradient(p: Tensor, place: int) -> bool:
    if (grad := p.grad) is not None and grad.layout is not torch.strided:
        raise InputError(
            f"parameter {place} has a sparse gradient, which AdamW does not support: "
            "use sparse=False in its embedding, or torch's SparseAdam for it"
        )
    return grad is not None


def _check_options(group: StateDict) -> None:
    for option in ("amsgrad", "differentiable"):
        if group[option]:
            raise InputError(f"AdamW does not support {option}: drop it, or use optim.LowPrecision")
    if group["weight_decay"] and not group["decoupled_weight_decay"]:
        raise InputError("this is Adam's coupled weight_decay, not AdamW's: use optim.LowPrecision")
    if group[VERSION_KEY] > STATE_VERSION:
        raise InputError(
            f"the state has version {group[VERSION_KEY]}: upgrade ulpfreeze to load it"
        )
    for option in ("lr", "eps", "weight_decay"):
        check_number(option, group[option])
    if len(group["betas"]) != 2:
        raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {group['betas']!r}")
    for beta in group["betas"]:
        check_fraction("each of betas", beta.item() if torch.is_tensor(beta) else beta, "0.9")
    check_choice("rounding", group["rounding"], ("stochastic", "kahan"))
    check_seed(group["seed"])
