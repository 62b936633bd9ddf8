"""Rademacher probes, rebuilt from seeds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor


def signs(seed: int, step: int, probes: Sequence[int], params: list[Tensor]) -> Iterator[Tensor]:
    """For each parameter in turn, float32 +-1 of shape (len(probes), *param.shape).

    A probe depends on its seed, step and number alone: not on the device, or on its company.
    """
    streams = [np.random.PCG64([seed, step, probe]) for probe in probes]
    for param in params:
        size = param.numel()
        words = np.stack([stream.random_raw(-(-size // 64)) for stream in streams])
        codes = torch.from_numpy(words.view(np.uint8)).to(param.device)
        unpacked = _table(param.device).index_select(0, codes.view(-1).int())
        yield unpacked.view(len(probes), -1)[:, :size].reshape(len(probes), *param.shape)


@cache
def _table(device: torch.device) -> Tensor:
    """The eight signs in each byte."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return torch.tensor(2.0 * bits - 1, dtype=torch.float32, device=device)
