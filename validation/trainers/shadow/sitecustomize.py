"""Records a training process's own dtypes, and its progress against a float32 AdamW.

`ulpfreeze run` loads this file after its own sitecustomize. It uses none of ulpfreeze's code.
"""

import atexit
import json
import os
from collections import defaultdict
from typing import Any


class Shadow:
    """Takes the real run's weights and gradients at each step, and keeps its own moments."""

    def __init__(self) -> None:
        self.model_dtypes: set[str] = set()
        self.states: dict[Any, dict[str, Any]] = defaultdict(lambda: {"t": 0, "m": 0.0, "v": 0.0})
        self.applied: dict[str, float] = defaultdict(float)
        self.intended: dict[str, float] = defaultdict(float)

    def before_forward(self, module: Any, _: object) -> None:
        self.model_dtypes.update(_dtype(p) for p in module.parameters(False) if p.requires_grad)

    def before_step(self, optimizer: Any, *_: object) -> None:
        for group in optimizer.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self._follow(p, group)

    def _follow(self, p: Any, group: dict[str, Any]) -> None:
        state, weights, gradient = self.states[p], p.detach().float().clone(), p.grad.float()
        if state["t"]:
            change = weights - state["weights"]
            self.applied[_dtype(p)] += float((change * state["update"]).sum())
            self.intended[_dtype(p)] += float(state["update"].square().sum())
        beta1, beta2 = group.get("betas") or (group["beta1"], group["beta2"])
        t = state["t"] + 1
        m = beta1 * state["m"] + (1 - beta1) * gradient
        v = beta2 * state["v"] + (1 - beta2) * gradient.square()
        direction = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
        update = -float(group["lr"]) * (direction + group["weight_decay"] * weights)
        state.update(t=t, m=m, v=v, weights=weights, update=update)

    def write(self) -> None:
        if self.intended:
            progress = {name: self.applied[name] / x for name, x in self.intended.items()}
            with open("shadow.json", "w") as file:
                json.dump({"model": sorted(self.model_dtypes), "progress": progress}, file)


def _dtype(p: Any) -> str:
    return str(p.dtype).replace("torch.bfloat", "bf").replace("torch.float", "fp")


if "ULPFREEZE_RUN" in os.environ:  # so not in the command's own process
    from torch.nn.modules.module import register_module_forward_pre_hook
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    shadow = Shadow()
    register_module_forward_pre_hook(shadow.before_forward)
    register_optimizer_step_pre_hook(shadow.before_step)
    atexit.register(shadow.write)
