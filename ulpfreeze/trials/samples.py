"""A few weights of each tensor, and the real-sized updates that a short run meant for them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.stream.sampler import equal_blocks
from ulpfreeze.trials.clock import Clock

_STEPS, _PER_TENSOR = 32, 256


class Sampler:
    """Call `before` and `after` around each of the optimizer's steps, ahead of any rounding."""

    def __init__(self, named: Mapping[str, Tensor], clock: Clock) -> None:
        self._named, self._clock = {name: p for name, p in named.items() if p.numel()}, clock
        real_steps = (np.arange(_STEPS) + 0.5) / _STEPS * clock.reached[-1]
        self._wanted = np.searchsorted(clock.reached, real_steps) + 1  # even over the real run
        self._blocks = [
            equal_blocks(p.numel(), p.shape[-1] if p.ndim else 1, _PER_TENSOR)
            for p in self._named.values()
        ]
        self._taken: dict[int, list[np.ndarray]] = {}

    def _take(self) -> np.ndarray:
        pairs = zip(self._named.values(), self._blocks, strict=True)
        parts = [p.detach().take(torch.tensor(at, device=p.device)).cpu() for p, (at, _) in pairs]
        return torch.cat(parts).numpy()

    def before(self, step: int) -> None:
        if step in self._wanted:
            self._taken[step] = [self._take()]

    def after(self, step: int) -> None:
        if step in self._wanted:
            (old,), count = self._taken[step], int(self._clock.counts[step - 1])
            self._taken[step].append(old + (self._take() - old) / count)

    def snapshots(self) -> dict[str, Snapshots]:
        """Of a run that has ended."""
        weights = np.stack([self._taken[step] for step in self._wanted], axis=1)
        parts = np.split(weights, np.cumsum([len(at) for at, _ in self._blocks])[:-1], axis=2)
        steps = self._clock.reached[self._wanted - 1]
        return {
            name: Snapshots(steps, part[0], part[1], row, p.detach().abs().max().item())
            for (name, p), (_, row), part in zip(
                self._named.items(), self._blocks, parts, strict=True
            )
        }
