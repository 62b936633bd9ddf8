"""Copying a sample of the weights at each step of a window, without waiting for their device."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ulpfreeze.stream.windows import DEAD_WEIGHT, SMALL, UNIFORM
from ulpfreeze.support.arrays import dtype_name
from ulpfreeze.watch.exchange import SampledWindow

_CANDIDATES = 1 << 16  # among which the small ones are sought
_MAX_TENSORS = 1024
_GOLDEN = (math.sqrt(5) - 1) / 2


def local_values(p: Tensor) -> Tensor | None:
    """Return this rank's part of a parameter, or None if it has no plain values here."""
    x = getattr(p, "_local_tensor", p)
    if type(x) not in (Tensor, torch.nn.Parameter) and hasattr(x, "__tensor_flatten__"):
        return None
    has_values = x.layout == torch.strided and not x.is_meta and x.numel()
    return x if has_values and x.untyped_storage().nbytes() else None


def _spread(count: int, x: Tensor) -> Tensor:
    """Return positions all over a tensor. They use no random state, and suit any row length."""
    size = x.numel()
    positions = torch.arange(min(count, size), device=x.device)
    if count >= size:
        return positions
    stride = int(size * _GOLDEN)
    while math.gcd(stride, size) > 1:
        stride += 1
    return positions * stride % size


def _positions(x: Tensor) -> tuple[Tensor, int]:
    """Return a uniform sample followed by the smallest weights, and the length of the first."""
    candidates = _spread(_CANDIDATES, x)
    if len(candidates) <= UNIFORM + SMALL:
        return candidates, len(candidates)
    sizes = x.take(candidates).float().abs()
    smallest = sizes.masked_fill(sizes < DEAD_WEIGHT, math.inf).topk(SMALL, largest=False).indices
    return torch.cat([_spread(UNIFORM, x), candidates[smallest]]), UNIFORM


class WindowSampler:
    """Follows the same weights over one window. Call its methods under `no_grad`."""

    def __init__(self, first_step: int, parameters: Mapping[str, Tensor]) -> None:
        self.first_step, self.lrs = first_step, list[float]()
        values = {key: x for key, p in parameters.items() if (x := local_values(p)) is not None}
        chosen = list(values)[:: -(-len(values) // _MAX_TENSORS) or 1]
        by_kind = defaultdict(list)
        for key in chosen:
            by_kind[values[key].device, values[key].dtype].append(key)
        self._groups = list(by_kind.values())
        self.keys = [key for group in self._groups for key in group]
        self._layouts = {key: _layout(values[key]) for key in self.keys}
        self._positions = {key: _positions(values[key]) for key in self.keys}
        self._dtypes = [dtype_name(values[key]) for key in self.keys]
        self._rows: list[list[Tensor]] = []
        self.has_gradient: set[str] = set()

    @property
    def steps(self) -> int:
        return len(self._rows) - 1

    def take(self, parameters: Mapping[str, Tensor]) -> bool:
        """Add the weights as they are now. Returns False if a tensor is gone or has changed."""
        values = {key: local_values(parameters[key]) for key in self.keys if key in parameters}
        present = {key: x for key, x in values.items() if x is not None}
        if {key: _layout(x) for key, x in present.items()} != self._layouts:
            return False
        picks = ([present[key].take(self._positions[key][0]) for key in g] for g in self._groups)
        self._rows.append(list(map(torch.cat, picks)))
        return True

    def finish(self, write: Callable[[SampledWindow], None]) -> Callable[[], None]:
        """Start the copy to the host. Returns a function that waits for it, and calls `write`."""
        stacked = [torch.stack(rows) for rows in zip(*self._rows, strict=True)]
        copies = [x.to("cpu", non_blocking=x.is_cuda) for x in stacked]
        events = [torch.cuda.current_stream(x.device).record_event() for x in stacked if x.is_cuda]

        def wait_and_write() -> None:
            for event in events:
                event.synchronize()
            window = SampledWindow(
                first_step=self.first_step,
                weights=torch.cat([x.float() for x in copies], dim=1).numpy(),
                keys=self.keys,
                dtypes=self._dtypes,
                widths=[len(self._positions[key][0]) for key in self.keys],
                uniform=[self._positions[key][1] for key in self.keys],
                has_gradient=[key in self.has_gradient for key in self.keys],
                lrs=self.lrs[: self.steps],
            )
            write(window)

        return wait_and_write


def _layout(x: Tensor) -> tuple:
    return x.numel(), x.dtype, x.device
