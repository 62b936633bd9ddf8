"""Whether a live run can lose updates at all."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.trajectory import live

# Options with which other libraries' optimizers keep what rounding would lose.
_REMEDIES = ("bf16_stochastic_round", "kahan_sum", "use_kahan_summation", "master_weights")


def chain(optimizer: Any) -> Iterator[Any]:
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


@dataclass(frozen=True)
class Storage:
    format: str | None  # None with full-precision weights, for which a freeze is a what-if
    remedied: bool  # rounding is not to nearest, or master weights take over
    foreign_remedy: str | None  # the option of another library's optimizer
    wide: list[str]  # tensors that a low-precision run keeps in full precision

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, named: dict[str, torch.Tensor]) -> Storage:
        stored = live.storage_of(optimizer, list(named.values()))
        if stored is None:
            return cls(None, False, None, [])
        for link in chain(optimizer):
            if isinstance(link, LowPrecision):
                remedied = stored[1] != "nearest" or link._master_from is not None
                kept = [name for name, p in named.items() if link._is_kept(p)]
                return cls(stored[0], remedied, None, kept)
        options = [*map(vars, chain(optimizer)), *optimizer.param_groups]
        remedy = next((key for key in _REMEDIES if any(o.get(key) is True for o in options)), None)
        wide = [name for name, p in named.items() if p.element_size() >= 4]
        return cls(stored[0], remedy is not None or stored[1] != "nearest", remedy, wide)
