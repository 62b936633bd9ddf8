"""GPT-2 (Radford et al., 2019), newly initialized and without dropout: 124M parameters."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ALIGN = 64  # tensor cores are several times slower on an odd number of classes


class GPT2(nn.Module):
    """In plain torch, with transformers' names and options. `autocast` computes in bfloat16."""

    def __init__(
        self,
        classes: int = 50_257,
        n_embd: int = 768,
        n_layer: int = 12,
        n_head: int = 12,
        n_positions: int = 1024,
        autocast: bool = False,
    ) -> None:
        super().__init__()
        self.autocast = autocast
        self.wte = nn.Embedding(classes, n_embd)
        self.wpe = nn.Embedding(n_positions, n_embd)
        self.h = nn.Sequential(*(_Block(n_embd, n_head) for _ in range(n_layer)))
        self.ln_f = nn.LayerNorm(n_embd)
        for name, p in self.named_parameters():
            if p.ndim == 2:
                residual = name.endswith("c_proj.weight")
                nn.init.normal_(p, std=0.02 / (2 * n_layer) ** 0.5 if residual else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(p)

    def forward(self, tokens: Tensor) -> Tensor:
        classes = self.wte.num_embeddings
        with torch.autocast(tokens.device.type, torch.bfloat16, self.autocast):
            x = self.ln_f(self.h(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]))
            return F.linear(x, F.pad(self.wte.weight, (0, 0, 0, -classes % _ALIGN)))[..., :classes]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        )
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.attn["c_attn"](self.ln_1(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["c_proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))
