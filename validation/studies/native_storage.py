"""The memory and the step time of real bfloat16 storage, beside torchao's and optimi's."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ulpfreeze.optim import LowPrecision
from validation.context import Context, Result
from validation.speed.timing import medians

BENCHMARK = True
Make = Callable[[list[torch.Tensor]], Any]


def _contenders(compile_too: bool) -> Iterator[tuple[str, torch.dtype, Make]]:
    fused = partial(torch.optim.AdamW, lr=1e-4, fused=True)
    yield "torch fp32", torch.float32, fused
    yield "torch bf16", torch.bfloat16, fused
    for rounding in ("nearest", "stochastic", "kahan"):
        wrap = partial(LowPrecision, format="bf16", rounding=rounding)
        yield f"LowPrecision {rounding}", torch.bfloat16, lambda p, wrap=wrap: wrap(fused(p))  # type: ignore[misc]
    if compile_too and importlib.util.find_spec("torchao"):
        from torchao.optim import _AdamW

        yield (
            "torchao stochastic",
            torch.bfloat16,
            partial(_AdamW, lr=1e-4, bf16_stochastic_round=True),
        )
    if importlib.util.find_spec("optimi"):
        import optimi

        yield "optimi kahan", torch.bfloat16, partial(optimi.AdamW, lr=1e-4, kahan_sum=True)


def _bytes(held: Any) -> int:
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return held.nbytes if isinstance(held, torch.Tensor) else 0


def _measure(dtype: torch.dtype, make: Make, shapes: list[tuple[int, int]], device: str) -> Result:
    torch.manual_seed(0)
    parameters = [
        (0.02 * torch.randn(shape)).to(device, dtype).requires_grad_() for shape in shapes
    ]
    for p in parameters:
        p.grad = torch.randn_like(p)
    optimizer = make(parameters)

    def step() -> None:
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    seconds, size = medians({"step": step}, 5)["step"], sum(p.numel() for p in parameters)
    held = 2 * sum(p.nbytes for p in parameters) + _bytes(optimizer.state_dict())
    return {"bytes_per_parameter": held / size, "ns_per_parameter": 1e9 * seconds / size}


def run(context: Context) -> None:
    """Bytes are what lasts between steps: weights, gradients and the optimizer's state."""
    shapes = context.pick(smoke=[(8, 32)] * 2, cpu=[(768, 3072)] * 16)
    summary = {
        name: context.run(
            f"{context.device}-{name}",
            partial(_measure, dtype, make, shapes, context.device),
            config={"shapes": shapes, "threads": torch.get_num_threads()},
        )
        for name, dtype, make in _contenders(compile_too=not context.tiny)
    }
    context.summarize(summary, f"{context.device}-summary")
