"""A short run's weights on a format's grid, with each update counted several times."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels import tensors
from ulpfreeze.kernels.types import Key

_MOST_ROUNDINGS = 16  # of one update; beyond that, each stands for several


@dataclass(frozen=True)
class Variant:
    """A way to store the weights: a format, and perhaps a fix."""

    fmt: Format
    rounding: str = "nearest"
    in_fp32: frozenset[str] = frozenset()
    master_from: float = float("inf")  # a step of the real run
    min_lr: float = 0.0


class ShortWeights:
    """An optimizer steps at `count` times the rate. `settle` replaces that by `count` real steps.

    Each of those is rounded by itself, so a weight stops where the real one would, and stochastic
    rounding gets the real run's noise.
    """

    @torch.no_grad()
    def __init__(self, named: Mapping[str, Tensor], variant: Variant, seed: int) -> None:
        self._variant, self._seed, self._roundings = variant, seed, 0
        self._parameters = [p for name, p in named.items() if name not in variant.in_fp32]
        self._stored = [tensors.round_tensor(p, variant.fmt).contiguous() for p in self._parameters]
        kahan = variant.rounding == "kahan"
        self._buffers = [torch.zeros_like(q) if kahan else None for q in self._stored]
        for p, stored in zip(self._parameters, self._stored, strict=True):
            p.copy_(stored)

    @torch.no_grad()
    def settle(self, count: int, real_step: int) -> None:
        if real_step >= self._variant.master_from:
            return
        rounds = min(count, _MOST_ROUNDINGS)
        repeats = [count // rounds + (i < count % rounds) for i in range(rounds)]
        for index, p in enumerate(self._parameters):
            update = ((p - self._stored[index]) / count).contiguous()
            for i, repeat in enumerate(repeats):
                self._add(index, update, repeat, self._roundings + i + 1)
            p.copy_(self._stored[index])
        self._roundings += rounds

    def _add(self, index: int, update: Tensor, repeat: int, step: int) -> None:
        old, fmt, rounding = self._stored[index], self._variant.fmt, self._variant.rounding
        if rounding == "nearest":
            new = tensors.round_tensor(old + update, fmt)
            if repeat > 1:  # after rounding, so that the same updates are lost
                new = tensors.round_tensor(old + repeat * (new - old), fmt)
        else:  # these keep an update's mean, whatever its size
            key = Key(self._seed, step, index) if rounding == "stochastic" else None
            new = old + repeat * update
            tensors.store(old, new, fmt, key, self._buffers[index])
        self._stored[index] = new
