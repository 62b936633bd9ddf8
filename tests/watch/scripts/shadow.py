"""What the scripts share: small models, and the truth from a float32 shadow of the optimizer.

It knows nothing of ulpfreeze.
"""

import copy
import json
import os

import torch
from torch import nn


def language_model(dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=128, num_hidden_layers=1, pad_token_id=0, **sizes)
    return LlamaForCausalLM(config).to(dtype)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({str(i): i for i in range(128)}, "1"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="0", eos_token="2")


def network(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 64))
    for layer in model[0], model[3]:
        nn.init.normal_(layer.weight, std=0.03)
    return model.to(dtype)


def loss_of(model):
    x = torch.randn(8, 32)
    outputs = model(x.to(next(model.parameters()).dtype)).float()
    return (outputs - x.repeat(1, 2) - torch.randn(8, 64)).square().mean()


def whole(x):
    return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().float().clone()


class Shadow:
    """Steps a float32 optimizer of the same kind on the real run's weights and gradients.

    It is stepped without hooks, so that a watcher does not see it.
    """

    def __init__(self, optimizer, kind=None):
        self.optimizer = optimizer = getattr(optimizer, "optimizer", optimizer)
        self.real = [p for group in optimizer.param_groups for p in group["params"]]
        self.kind, self.twin = kind or type(optimizer), None
        self.applied = self.intended = 0.0
        optimizer.register_step_pre_hook(self.before)
        optimizer.register_step_post_hook(self.after)

    def before(self, *_):
        self.old = list(map(whole, self.real))

    def after(self, *_):
        if self.twin is None:
            self.copies = dict(zip(self.real, copy.deepcopy(self.old), strict=True))
            groups = self.optimizer.param_groups
            self.twin = self.kind(
                [g | {"params": [self.copies[p] for p in g["params"]]} for g in groups]
            )
        for real, twin in zip(self.optimizer.param_groups, self.twin.param_groups, strict=True):
            twin["lr"] = real["lr"]
        for (p, x), old in zip(self.copies.items(), self.old, strict=True):
            x.copy_(old).grad = None if p.grad is None else whole(p.grad)
        step = self.kind.step
        while getattr(step, "hooked", False):
            step = step.__wrapped__
        step(self.twin)
        for (p, x), old in zip(self.copies.items(), self.old, strict=True):
            self.applied += float(((whole(p) - old) * (x - old)).sum())
            self.intended += float((x - old).square().sum())

    def write(self):
        if os.environ.get("RANK", "0") == "0":
            dtypes = sorted({str(p.dtype) for p in self.real})
            with open("truth.json", "w") as file:
                json.dump({"progress": self.applied / self.intended, "dtypes": dtypes}, file)
