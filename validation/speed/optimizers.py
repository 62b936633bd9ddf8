"""Timing an optimizer's step, against torch's fused AdamW, other libraries and a memory copy."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.kernels.types import ROUNDINGS
from ulpfreeze.optim import AdamW, LowPrecision
from validation.speed.timing import device_medians

Make = Callable[[list[Tensor]], Optimizer]
_fused = partial(torch.optim.AdamW, lr=1e-4, fused=True)


def _low_precision(rounding: str) -> Make:
    return lambda parameters: LowPrecision(_fused(parameters), "bf16", rounding)


def _contenders(peers: bool) -> dict[str, tuple[Make, torch.dtype]]:
    in_bf16: dict[str, Make] = {
        "torch fused, bf16": _fused,
        "AdamW": partial(AdamW, lr=1e-4),
        "AdamW, kahan": partial(AdamW, lr=1e-4, rounding="kahan"),
        **{f"LowPrecision, {name}": _low_precision(name) for name in ROUNDINGS},
    }
    if peers and importlib.util.find_spec("torchao"):
        from torchao.optim import _AdamW  # which compiles its own step

        in_bf16["torchao, stochastic"] = partial(_AdamW, lr=1e-4, bf16_stochastic_round=True)
    if peers and importlib.util.find_spec("optimi"):
        import optimi

        in_bf16["optimi, kahan"] = partial(optimi.AdamW, lr=1e-4, kahan_sum=True)
    in_fp32 = {"torch fused, fp32": (_fused, torch.float32)}
    return {name: (make, torch.bfloat16) for name, make in in_bf16.items()} | in_fp32


def steps(
    shapes: Sequence[Sequence[int]], repeats: int, device: str, peers: bool
) -> dict[str, Any]:
    """Measure seconds per step, and the bytes per weight of weights, gradients and optimizer state.

    AdamW in bf16 reads 8 bytes per weight and writes 6. The baseline copy reads 7 and writes 7.
    """
    size = sum(map(math.prod, shapes))
    source = torch.randint(256, (7 * size,), dtype=torch.uint8, device=device)
    work: dict[str, Callable[[], object]] = {
        "copy": partial(torch.empty_like(source).copy_, source)
    }
    torch.manual_seed(0)
    values = [(0.02 * torch.randn(s, device=device), torch.randn(s, device=device)) for s in shapes]
    held = {}
    for name, (make, dtype) in _contenders(peers).items():
        parameters = [weights.to(dtype, copy=True).requires_grad_() for weights, _ in values]
        for p, (_, grad) in zip(parameters, values, strict=True):
            p.grad = grad.to(dtype, copy=True)
        optimizer = make(parameters)
        optimizer.step()
        work[name] = optimizer.step
        if device == "cuda" and name == "AdamW":  # without the host's work
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            work["AdamW, in a CUDA graph"] = graph.replay
        held[name] = 2 * dtype.itemsize + _bytes(optimizer.state_dict()) / size
    return {"weights": size, "bytes": held, "seconds": device_medians(work, repeats, device)}


def _bytes(held: object) -> int:
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return held.nbytes if isinstance(held, Tensor) else 0
