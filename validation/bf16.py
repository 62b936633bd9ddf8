"""Real bfloat16 parameters on a CPU that has no bfloat16 arithmetic."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def store_in(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Give the parameters and their gradients `dtype`. The model still computes in float32."""
    plain = copy.copy(model)
    for p in model.parameters():
        p.data = p.data.to(dtype)

    def forward(*inputs: Any) -> Any:
        upcast = {name: p.float() for name, p in model.named_parameters()}
        return functional_call(plain, upcast, inputs)

    model.forward = forward
    return model


class FastProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices in float32 and rounds the result, as hardware does.

    Muon needs this, since torch's own product is up to 100 times slower on such a CPU.
    """

    def __torch_dispatch__(
        self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in _PRODUCTS and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return function(*(x.float() for x in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})
