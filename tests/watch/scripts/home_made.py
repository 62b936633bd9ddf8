"""An optimizer that no rule knows, and that names none of its ways in its options."""

import torch


class HomeMade(torch.optim.Optimizer):
    """Normalized momentum, and one of several ways of storing the result."""

    def __init__(self, parameters, lr=1e-3, way="nearest"):
        super().__init__(parameters, {"lr": lr})
        self.way, self.hidden = way, {}

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                momentum = state.setdefault("momentum", torch.zeros_like(p, dtype=torch.float32))
                momentum.lerp_(p.grad.float(), 0.1)
                self.store(p, -0.3 * group["lr"] * momentum / (momentum.std() + 1e-12), state)

    def store(self, p, update, state):
        if self.way in ("master", "hidden-master"):
            holder, key = (state, "copy") if self.way == "master" else (self.hidden, p)
            p.copy_(holder.setdefault(key, p.float()).add_(update))
        elif self.way == "kahan":
            new = p.float() + state.get("rest", 0) + update
            state["rest"] = (new - p.copy_(new)).bfloat16()
        elif self.way == "stochastic":
            bits = (p.float() + update).view(torch.int32)
            p.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -65536).view(torch.float32))
        else:
            p.copy_(p.float() + update)
