"""Trial steps on a copy of an optimizer, which show what its options and state do not."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.optim.widening import Float32Stepper, copy_marks, is_low_precision, upcast_copies
from ulpfreeze.ranks.shards import local
from ulpfreeze.rules.adam import KAHAN_KEY
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.step_hooks import HOOK_DISPATCHER

_TRIAL_STEPS = 3
_TRIAL_LR = 1e-3  # in place of a learning rate that a warm-up has set to 0


def without_hooks(step: Any) -> Callable[..., Any]:
    """Return an optimizer class's `step` as it was written, before torch added its hooks."""
    while step.__code__ is HOOK_DISPATCHER:
        step = step.__wrapped__
    return step


def _twin(optimizer: Optimizer, kind: type, group: StateDict, weights: Sequence[Tensor]) -> Any:
    """Return an optimizer of class `kind` with this one's settings, for other weights."""

    def detached(value: object) -> object:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return copy.copy(value) if isinstance(value, list | dict | set) else value

    twin: Any = object.__new__(kind)
    for name, value in vars(optimizer).items():
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            vars(twin)[name] = {}
        elif name not in ("step", "state"):
            vars(twin)[name] = detached(value)
    twin.param_groups = [{key: detached(value) for key, value in group.items()}]
    twin.param_groups[0]["params"] = list(weights)
    twin.state = defaultdict(dict)
    return twin


def _forked_rng(x: Tensor) -> Any:
    devices = [] if x.is_cpu else [x.device]
    return torch.random.fork_rng(devices, device_type=x.device.type)


def low_precision_keys(
    optimizer: Optimizer, kind: type, group: StateDict, weights: Tensor, state: StateDict
) -> set[str]:
    """Return the keys of the state that the optimizer keeps in 16 bits, for these 16-bit weights.

    It steps `weights`, which have a gradient, from a copy of `state`.
    """
    twin = _twin(optimizer, kind, group, [weights])
    twin.state[weights] = copy.deepcopy(state)
    try:
        with _forked_rng(weights):
            without_hooks(kind.step)(twin)  # type: ignore[attr-defined]
    except RuntimeError:  # it needs an operation that has no 16-bit kernel
        return set()
    return {key for key, value in twin.state[weights].items() if is_low_precision(value)}


@torch.no_grad()
def steps_tensors_independently(
    optimizer: Optimizer, kind: type, group: StateDict, p: Tensor
) -> bool:
    """Return True if two tensors like `p` get the same updates together as one after the other."""
    state = {k: v for k, v in optimizer.state.get(p, {}).items() if k != KAHAN_KEY}
    if "lr" in group and group["lr"] == 0:
        group = group | {"lr": group["lr"] + _TRIAL_LR}

    def updates(together: bool) -> tuple[Tensor, bool]:
        pair, generator = upcast_copies([p, p]), torch.Generator().manual_seed(0)
        for x, gradient_scale in zip(pair, (1e-2, 1e2), strict=True):
            copy_marks(p, x)
            x.grad = torch.empty_like(x)
            shape = local(x).shape
            local(x).copy_(0.02 * torch.randn(shape, generator=generator, device="cpu"))
            local(x.grad).copy_(
                gradient_scale * torch.randn(shape, generator=generator, device="cpu")
            )
        twin = _twin(optimizer, kind, group, pair)
        twin.step = lambda: without_hooks(kind.step)(twin)  # type: ignore[attr-defined]
        twin.state.update({x: copy.deepcopy(state) for x in pair})
        copies, pools = dict(zip(pair, upcast_copies(pair), strict=True)), False
        with _forked_rng(p):
            for _ in range(_TRIAL_STEPS):
                with Float32Stepper(twin) as stepper:
                    for batch in [copies] if together else [{x: copies[x]} for x in pair]:
                        stepper.step(batch)
                pools |= stepper.pools_statistics
        return torch.stack([local(copies[x]) - local(x) for x in pair]), pools

    (together, _), (apart, pools) = updates(together=True), updates(together=False)
    return not pools and torch.allclose(together, apart, rtol=1e-3, atol=1e-8, equal_nan=True)
