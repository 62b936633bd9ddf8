"""Timing an optimizer's step, against torch's fused AdamW, other libraries and a memory copy."""

from __future__ import annotations

import gc
import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze import fix
from ulpfreeze.kernels.types import ROUNDINGS
from ulpfreeze.optim import AdamW, LowPrecision
from validation.optimizers import Choice, step_all
from validation.speed.timing import device_medians, noting_failure

Make = Callable[[list[Tensor]], Optimizer]
_fused = partial(torch.optim.AdamW, lr=1e-4, fused=True)


def _low_precision(rounding: str) -> Make:
    return lambda parameters: LowPrecision(_fused(parameters), "bf16", rounding)


def _contenders(peers: bool) -> dict[str, tuple[Make, torch.dtype]]:
    in_bf16: dict[str, Make] = {
        "torch fused, bf16": _fused,
        "AdamW": partial(AdamW, lr=1e-4),
        "fix": lambda parameters: fix(torch.optim.AdamW(parameters, 1e-4)),
        "AdamW, kahan": partial(AdamW, lr=1e-4, rounding="kahan"),
        **{f"LowPrecision, {name}": _low_precision(name) for name in ROUNDINGS},
    }
    if peers and importlib.util.find_spec("torchao"):
        from torchao.optim import _AdamW  # which compiles its own step

        in_bf16["torchao, stochastic"] = partial(_AdamW, lr=1e-4, bf16_stochastic_round=True)
    if peers and importlib.util.find_spec("optimi"):
        import optimi

        in_bf16["optimi, kahan"] = partial(optimi.AdamW, lr=1e-4, kahan_sum=True)
    others: dict[str, tuple[Make, torch.dtype]] = {
        "torch fused, fp32": (_fused, torch.float32),
        "torch fused, fp16": (_fused, torch.float16),
        "AdamW, fp16": (partial(AdamW, lr=1e-4), torch.float16),
    }
    return {name: (make, torch.bfloat16) for name, make in in_bf16.items()} | others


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
    failed: dict[str, str] = {}
    for name, (make, dtype) in _contenders(peers).items():
        parameters = [weights.to(dtype, copy=True).requires_grad_() for weights, _ in values]
        for p, (_, grad) in zip(parameters, values, strict=True):
            p.grad = grad.to(dtype, copy=True)
        with noting_failure(name, failed):
            optimizer = make(parameters)
            optimizer.step()
            work[name] = optimizer.step
            held[name] = 2 * dtype.itemsize + _bytes(optimizer.state_dict()) / size
    seconds = device_medians(work, repeats, device)
    return {"weights": size, "bytes": held, "seconds": seconds, "not timed": failed}


def graph_steps(shapes: Sequence[Sequence[int]], repeats: int) -> dict[str, Any]:
    """Time AdamW's step in a CUDA graph, which leaves out the host's work."""
    optimizer = AdamW(_with_gradients(shapes, "cuda"), 1e-4)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    work = {"AdamW": optimizer.step, "AdamW, in a CUDA graph": graph.replay}
    return {"seconds": device_medians(work, repeats, "cuda")}


def _with_gradients(shapes: Sequence[Sequence[int]], device: str) -> list[Tensor]:
    torch.manual_seed(0)
    parameters = [
        (0.02 * torch.randn(s, device=device)).bfloat16().requires_grad_() for s in shapes
    ]
    for p in parameters:
        p.grad = torch.randn_like(p)
    return parameters


def host_steps(tensors: int, repeats: int, device: str) -> dict[str, Any]:
    """Time a step on tensors so small that only the host's work counts.

    Every step has new gradients, as after `zero_grad`. Setting those is timed apart.
    """
    work: dict[str, Callable[[], object]] = {}
    for name in ("torch fused, bf16", "AdamW", "fix"):
        parameters = _with_gradients([(8, 8)] * tensors, device)

        def reallocate(parameters: list[Any] = parameters) -> None:
            for p in parameters:
                p.grad = p.grad.clone()

        work[f"new gradients for {name}"] = reallocate
        work[name] = _contenders(peers=False)[name][0](parameters).step
    return {"seconds": device_medians(work, repeats, device)}


def fixed_steps(
    choice: Choice, shapes: Sequence[Sequence[int]], repeats: int, device: str
) -> dict[str, Any]:
    """Time an optimizer's own bf16 step and its fixed one, and weigh what each keeps in memory."""
    if choice.maker.endswith("Muon"):  # it takes neither vectors nor embeddings
        shapes = [shape for shape in shapes[2:] if len(shape) == 2]
    size = sum(map(math.prod, shapes))
    work: dict[str, Callable[[], object]] = {}
    held = {}
    for name in ("own", "fixed"):
        parameters = _with_gradients(shapes, device)
        before = _bytes_in_use()
        optimizer = choice.on(parameters)
        work[name] = partial(step_all, [fix(optimizer) if name == "fixed" else optimizer])
        work[name]()
        held[name] = (_bytes_in_use() - before) / size
    return {"weights": size, "bytes": held, "seconds": device_medians(work, repeats, device)}


def _bytes_in_use() -> int:
    """Count every tensor of the process, whether an optimizer's state shows it or not."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (Tensor, torch.nn.Parameter)]
    storages = [x.untyped_storage() for x in tensors if x.layout == torch.strided and not x.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _bytes(held: object) -> int:
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return held.nbytes if isinstance(held, Tensor) else 0
