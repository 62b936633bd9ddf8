"""A model wrapper that tracks which weights change, independently of ulpfreeze's own counting.

The counts are buffers, so a resumed run keeps them.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

STRIDE = 97  # a prime, so that the sample visits every row and column alike
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class MovementTracker(nn.Module):
    """Tracks every 97th weight of each matrix. Call `update` before the first step and after each.

    native: a key of `FP8`, to store the matrices in torch's own one-byte type. The parameters are
        then only a working copy, cast from those bytes after every step.
    """

    last: Tensor
    moved: Tensor
    unchanged: Tensor
    never_moved: Tensor
    stored: Tensor

    def __init__(self, inner: nn.Module, steps: int, native: str | None = None) -> None:
        super().__init__()
        self.inner, self._fp8 = inner, FP8[native] if native else None
        size = sum(p.numel() for p in self._matrices()) if native else 0
        self.register_buffer("stored", torch.zeros(size, dtype=torch.uint8))
        self.register_buffer("last", self._sample())
        self.register_buffer("moved", torch.zeros_like(self.last, dtype=torch.bool))
        for name in ("unchanged", "never_moved"):  # integers, so casting the model keeps them
            self.register_buffer(name, torch.zeros(steps, dtype=torch.int64))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:  # the loop evaluates before it calls `update`
            self._store()
        return self.inner(inputs)

    @torch.no_grad()
    def update(self, step: int) -> None:
        self._store()
        now = self._sample()
        if step:
            self.moved |= now != self.last
            self.unchanged[step - 1] = (now == self.last).sum()
            self.never_moved[step - 1] = (~self.moved).sum()
        self.last.copy_(now)

    def shares(self) -> tuple[Tensor, Tensor]:
        """For each step, the share of weights that it left unchanged, and the never-moved share."""
        return self.unchanged.cpu() / len(self.last), self.never_moved.cpu() / len(self.last)

    @torch.no_grad()
    def _store(self) -> None:
        if self._fp8 is None:
            return
        matrices = self._matrices()
        held = self.stored.view(self._fp8).split([p.numel() for p in matrices])
        for p, stored in zip(matrices, held, strict=True):
            p.copy_(stored.view_as(p).copy_(p))

    def _matrices(self) -> list[Tensor]:
        return [p for p in self.inner.parameters() if p.ndim >= 2]

    def _sample(self) -> Tensor:
        return torch.cat([p.detach().flatten()[::STRIDE] for p in self._matrices()])
