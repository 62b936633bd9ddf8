"""The freeze step under every mantissa length, from a sample where the model is large."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels.types import MANTISSAS, Segments, Updates
from ulpfreeze.replay.summary import Totals
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.stream.chunks import Group

EXACT_UP_TO = 1 << 17  # coordinates in the model
_RUN = 128  # neighbours taken together, since memory is read in lines


def swept_length(fmt: Format) -> int | None:
    """The mantissa length of a format that the sweep counts as it is."""
    plain = fmt.overflow == "inf" and fmt.subnormals and not (fmt.scaled or fmt.block)
    same_range = (fmt.exponent_bits, fmt.bias, fmt.specials) == (8, 127, "ieee")
    return fmt.mantissa_bits if plain and same_range and fmt.mantissa_bits <= MANTISSAS else None


@dataclass(frozen=True)
class Runs:
    """An even, seeded choice of stretches from each tensor of a group."""

    segments: Segments
    first: np.ndarray  # of each tensor
    scale: np.ndarray  # from a tensor's stretches to all of it

    @classmethod
    def of(cls, group: Group, model_size: int) -> Runs:
        spans = group.spans
        fraction = max(1 / 1024, (1 << 14) / model_size)
        runs = np.maximum(np.ceil(spans.length * fraction / _RUN).astype(np.int64), 2)
        whole = (runs * _RUN >= spans.length) | (model_size <= EXACT_UP_TO) | group.sampled
        runs[whole] = 1
        first = np.cumsum(runs) - runs
        owner = np.repeat(np.arange(len(runs)), runs)
        index, length = np.arange(len(owner)) - first[owner], spans.length[owner]
        low, high = index * length // runs[owner], (index + 1) * length // runs[owner]
        taken = np.where(whole[owner], length, _RUN)
        start = spans.start[owner] + np.random.default_rng(0).integers(low, high - taken + 1)
        return cls(
            Segments(start, taken, taken), first, group.sizes / np.add.reduceat(taken, first)
        )

    def narrow(self, updates: Updates) -> Updates:
        return replace(updates, segments=self.segments, tensor_max=None)

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        """From (steps, stretches, k) to (steps, tensors, k)."""
        if len(self.first) < len(self.segments):
            sums = np.add.reduceat(sums, self.first, axis=1)
        return sums * self.scale[:, None]


def add_mantissas(prediction: Prediction, totals: Totals, shares: np.ndarray) -> None:
    """`shares` is the model's frozen share, (steps, mantissas)."""
    active = totals.active()
    steps, shares = totals.steps[active], shares[active]
    threshold = prediction.threshold
    prediction.mantissa_freeze_steps = [freeze.freeze_step(steps, s, threshold) for s in shares.T]
    prediction.shortest_mantissa = freeze.shortest_mantissa(shares[-1], threshold)
