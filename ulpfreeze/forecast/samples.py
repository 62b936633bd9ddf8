"""The same few coordinates of a tensor from each checkpoint, and of its optimizer state."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.errors import InputError
from ulpfreeze.replay.snapshots import choose_blocks
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.lazy import LazyTensor

MOST_CHECKPOINTS = 10  # that are sampled, so that memory does not grow with the run
_IN_ALL = 1 << 17  # coordinates, shared out by size
_MANY_TENSORS = 512  # past this, each gets less
_FEWEST = 256


def spread(checkpoints: Sequence[Checkpoint], most: int) -> list[Checkpoint]:
    """At most `most` of them, evenly, always with the last."""
    count = min(most, len(checkpoints))
    places = np.linspace(len(checkpoints) - 1, 0, count).round().astype(int)
    return [checkpoints[i] for i in places[::-1]]


class Sampler:
    """Samples `checkpoints`. Reading through `read` takes the sample while the pages are in."""

    def __init__(
        self, checkpoints: Sequence[Checkpoint], shapes: dict[str, Shape], least: int
    ) -> None:
        self.checkpoints, self.shapes = checkpoints, shapes
        total = sum(map(math.prod, shapes.values()))
        least = max(_FEWEST, min(least, least * _MANY_TENSORS // len(shapes)))
        self._positions: dict[str, np.ndarray] = {}
        self.rows: dict[str, int] = {}  # the length of each sample's blocks
        for name, shape in shapes.items():
            size = math.prod(shape)
            wanted = max(least, size * _IN_ALL // total)
            positions, self.rows[name] = choose_blocks(size, shape[-1] if shape else 1, wanted)
            # A tiny tensor is repeated, to meet enough different draws of a modelled update.
            self._positions[name] = np.tile(positions, max(1, _FEWEST // len(positions)))
        self.partial = any(len(self._positions[n]) < math.prod(s) for n, s in shapes.items())
        self._names: dict[int, str] = {}
        for saved in checkpoints:
            for name in shapes:
                last = saved.last_step.get(name)
                for tensor in (saved.weights[name], *((last.first, last.second) if last else ())):
                    self._names[id(tensor)] = name
        self._taken: dict[int, np.ndarray] = {}
        self._largest: dict[str, float] = {}

    def read(self, tensor: LazyTensor) -> np.ndarray:
        values = tensor.read()
        if name := self._names.get(id(tensor)):
            self._taken[id(tensor)] = values.reshape(-1)[self._positions[name]]
        return values

    def sample(self, name: str, tensor: LazyTensor, saved: Checkpoint) -> np.ndarray:
        values = self._taken.get(id(tensor))
        if values is None:
            values = tensor.read().reshape(-1)[self._positions[name]]
        _check(values, name, saved)
        return values

    def know_largest(self, largest: dict[str, float]) -> None:
        self._largest |= largest

    def largest(self, name: str) -> float:
        """The whole tensor's largest magnitude: at the last checkpoint, unless already known."""
        if name not in self._largest:
            saved = self.checkpoints[-1]
            values = self.read(saved.weights[name])
            ends = np.array([values.min(), values.max()])
            _check(ends, name, saved)
            self._largest[name] = float(np.abs(ends).max())
        return self._largest[name]


def _check(values: np.ndarray, name: str, saved: Checkpoint) -> None:
    if not np.isfinite(values).all():
        raise InputError(
            f"{saved.path}: {name!r} or its optimizer state holds NaN or infinity; use weights "
            "from before the run diverged, or exclude the tensor if it is no weight"
        )
