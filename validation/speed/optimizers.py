"""An optimizer's step on GPT-2's shapes, beside torch's fused AdamW and a copy of its bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.kernels.types import ROUNDINGS
from ulpfreeze.optim import LowPrecision
from validation.speed.timing import device_medians

Make = Callable[[list[Tensor]], Optimizer]
_fused = partial(torch.optim.AdamW, lr=1e-4, fused=True)


def _low_precision(rounding: str) -> Make:
    return lambda parameters: LowPrecision(_fused(parameters), "bf16", rounding)


def steps(shapes: Sequence[torch.Size], repeats: int, device: str) -> dict[str, float]:
    """Seconds a step. AdamW in bf16 reads 8 bytes a weight and writes 6; the copy, 7 and 7."""
    optimizers: dict[str, tuple[Make, torch.dtype]] = {
        "torch fused, bf16": (_fused, torch.bfloat16),
        "torch fused, fp32": (_fused, torch.float32),
        **{f"LowPrecision, {name}": (_low_precision(name), torch.bfloat16) for name in ROUNDINGS},
        "LowPrecision, nearest, on fp32 parameters": (_low_precision("nearest"), torch.float32),
    }
    source = torch.randint(
        256, (7 * sum(map(torch.Size.numel, shapes)),), dtype=torch.uint8, device=device
    )
    work: dict[str, Callable[[], object]] = {
        "copy": partial(torch.empty_like(source).copy_, source)
    }
    for name, (make, dtype) in optimizers.items():
        parameters = [
            (0.02 * torch.randn(s, device=device)).to(dtype).requires_grad_() for s in shapes
        ]
        for p in parameters:
            p.grad = torch.randn_like(p)
        work[name] = make(parameters).step
    return device_medians(work, repeats, device)
