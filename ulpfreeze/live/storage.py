"""Whether a live run can lose updates at all."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ulpfreeze.live.gather import low_precision_in, storage_of


@dataclass(frozen=True)
class Storage:
    format: str | None  # None with full-precision weights, for which a freeze is a what-if
    remedied: bool  # rounding is not to nearest, or master weights take over
    wide: list[str]  # tensors that a low-precision run keeps in full precision

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, named: dict[str, torch.Tensor]) -> Storage:
        stored = storage_of(optimizer, list(named.values()))
        if stored is None:
            return cls(None, False, [])
        own = low_precision_in(optimizer)
        wide = [n for n, p in named.items() if (own._is_kept(p) if own else p.element_size() >= 4)]
        return cls(stored[0], stored[1] != "nearest", wide)
