"""How a live optimizer stores its weights."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.formats import get_format
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.optim.wrapper import chain
from ulpfreeze.rules import rounding_in
from ulpfreeze.stream.chunks import Storage


def _low_precision(optimizer: Optimizer) -> LowPrecision | None:
    return next((link for link in chain(optimizer) if isinstance(link, LowPrecision)), None)


def storage_of(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Storage | None:
    """None for a run whose weights are in full precision, which can serve as a reference."""
    if wrapper := _low_precision(optimizer):
        late_masters = wrapper._master_from is not None and wrapper.rounding == "nearest"
        return Storage(wrapper.format.name, "master" if late_masters else wrapper.rounding)
    short = [p for p in parameters if p.requires_grad and p.element_size() < 4]
    options = [*map(vars, chain(optimizer)), *optimizer.param_groups]
    return Storage(get_format(short[0].dtype).name, rounding_in(options)) if short else None


def kept_in_fp32(optimizer: Optimizer) -> set[Tensor] | None:
    """The parameters that LowPrecision's `keep_fp32` names; None with no LowPrecision."""
    return wrapper._kept if (wrapper := _low_precision(optimizer)) else None
