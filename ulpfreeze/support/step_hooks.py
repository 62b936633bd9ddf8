"""What identifies torch's step hooks. A watched job imports it, so it must not load the kernels."""

from torch.optim import Optimizer

# The function in torch that runs an optimizer's hooks around its step.
HOOK_DISPATCHER = Optimizer.profile_hook_step(len).__code__  # type: ignore[attr-defined]
