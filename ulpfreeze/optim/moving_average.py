"""`ema`: an exponential moving average of 16-bit weights that does not stall."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ulpfreeze.kernels.downcast import Downcast, salts
from ulpfreeze.kernels.tensors import downcast_all
from ulpfreeze.optim.tensor_batches import in_batches, widened_at_a_time
from ulpfreeze.optim.widening import is_low_precision, upcast_copies
from ulpfreeze.ranks.shards import local, local_range
from ulpfreeze.support.checks import check_fraction, check_seed
from ulpfreeze.support.uncompiled import uncompiled


def ema(decay: float = 0.999, seed: int = 0) -> Callable[..., None]:
    """Return a `multi_avg_fn` for torch's `AveragedModel`, whose 16-bit average does not stall.

    Each update is computed in float32 and rounded stochastically. Tensors of other dtypes get
    torch's own update.

    Args:
        decay: the share of the average that each update keeps.
        seed: fixes the random bits, together with the number of updates. Give every rank the same.

    Returns:
        The function. It takes a list of averages, a list of weights and the number of updates so
        far, and updates the averages in place.

    Raises:
        InputError: if `decay` is outside [0, 1), or `seed` is out of range.
    """
    return _Update(check_fraction("decay", decay, "0.999"), check_seed(seed))


@dataclass(frozen=True)
class _Update:
    """A class and not a closure, so that the `AveragedModel` can be pickled."""

    decay: float
    seed: int

    @uncompiled
    @torch.no_grad()
    def __call__(
        self, averages: Sequence[Tensor], weights: Sequence[Tensor], count: Tensor | int
    ) -> None:
        pairs = list(enumerate(zip(averages, weights, strict=True)))
        torch_update = get_ema_multi_avg_fn(self.decay)
        for dtype in {x.dtype for x in averages if not is_low_precision(x)}:
            chosen = [(x, y.to(dtype)) for _, (x, y) in pairs if x.dtype == dtype]
            torch_update(*map(list, zip(*chosen, strict=True)), count)

        narrow = [(i, x, y) for i, (x, y) in pairs if is_low_precision(x)]
        pieces = (piece for entry in narrow for piece in self._pieces(*entry))
        step = int(count)
        for batch in in_batches(pieces, lambda piece: piece.target, limit_of=widened_at_a_time):
            new = upcast_copies([piece.target for piece in batch])
            torch._foreach_lerp_(
                new, upcast_copies([piece.source for piece in batch]), 1 - self.decay
            )
            downcast_all([job._replace(source=x) for job, x in zip(batch, new, strict=True)], step)
        torch.autograd.graph.increment_version([x for _, x, _ in narrow])

    def _pieces(self, index: int, average: Tensor, weights: Tensor) -> Iterator[Downcast]:
        """Split along the first axis. Each piece's `source` is that part of the weights."""
        keys, offset = salts(self.seed, "ema", index), local_range(average).start
        target, source = torch.atleast_1d(local(average), local(weights))
        rows = max(widened_at_a_time(target) * len(target) // max(target.numel(), 1), 1)
        for part, of_weights in zip(target.split(rows), source.split(rows), strict=True):
            yield Downcast(of_weights, part, None, keys, offset)
            offset += part.numel()
