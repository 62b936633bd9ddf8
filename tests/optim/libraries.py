"""The optimizers that `fix` is tested on, each from its own library."""

import importlib

import pytest

_TRAINERS = {"scale_parameter": False, "relative_step": False}
# The learning rates are low enough for bf16 to lose most of the update.
OPTIMIZERS = {
    "AdamW": ("torch.optim.AdamW", 2e-5, {}),
    "AdamW, amsgrad": ("torch.optim.AdamW", 2e-5, {"amsgrad": True}),
    "Adam": ("torch.optim.Adam", 2e-5, {"weight_decay": 0.01}),
    "Adam, fused": ("torch.optim.Adam", 2e-5, {"weight_decay": 0.01, "fused": True}),
    "NAdam": ("torch.optim.NAdam", 2e-5, {"foreach": True}),
    "Adagrad": ("torch.optim.Adagrad", 5e-5, {}),
    "SGD": ("torch.optim.SGD", 2e-5, {}),
    "SGD, momentum": ("torch.optim.SGD", 5e-6, {"momentum": 0.9, "nesterov": True}),
    "Lion": ("lion_pytorch.Lion", 2e-5, {"weight_decay": 0.1}),
    "Muon": ("torch.optim.Muon", 2e-4, {}),
    "Adafactor, torch": ("torch.optim.Adafactor", 2e-4, {}),
    "Adafactor, transformers": ("transformers.Adafactor", 2e-5, _TRAINERS | {"beta1": 0.9}),
    "8-bit, bitsandbytes": ("bitsandbytes.optim.AdamW8bit", 2e-5, {}),
    "8-bit, torchao": ("torchao.optim.AdamW8bit", 2e-5, {}),
}


def build(name, parameters):
    path, lr, options = OPTIMIZERS[name]
    module, _, kind = path.rpartition(".")
    pytest.importorskip(module)
    parameters = [p for p in parameters if p.ndim == 2 or kind != "Muon"]
    return getattr(importlib.import_module(module), kind)(parameters, lr=lr, **options)
