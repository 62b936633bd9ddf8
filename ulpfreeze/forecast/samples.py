"""Samples the same few weights of a tensor, and their optimizer state, from each checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.errors import InputError
from ulpfreeze.stream.sampler import equal_blocks
from ulpfreeze.support.arrays import LazyTensor, Shape

MAX_CHECKPOINTS = 10  # no more are sampled, so that memory does not grow with the run
_TOTAL_SAMPLE = 1 << 17  # weights, divided among the tensors by size
_MANY_TENSORS = 512  # with more tensors than this, each gets a smaller sample
_MIN_SAMPLE = 256


def spread(checkpoints: Sequence[Checkpoint], max_count: int) -> list[Checkpoint]:
    """Pick at most `max_count` checkpoints, evenly spaced, always with the last."""
    count = min(max_count, len(checkpoints))
    indices = np.linspace(len(checkpoints) - 1, 0, count).round().astype(int)
    return [checkpoints[i] for i in indices[::-1]]


@dataclass(frozen=True)
class TensorSample:
    """One tensor's sampled weights, at each of the sampled checkpoints."""

    shape: Shape  # of the whole tensor
    largest: float  # the largest magnitude in the whole tensor
    row: int  # the length of the sample's blocks
    steps: np.ndarray  # of the checkpoints
    weights: np.ndarray  # (checkpoints, sampled weights)
    moments: dict[int, list[np.ndarray]]  # by checkpoint: exp_avg, and any exp_avg_sq

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class CheckpointSampler:
    """Samples `checkpoints`. A tensor that goes through `read` need not be read a second time."""

    def __init__(
        self, checkpoints: list[Checkpoint], shapes: dict[str, Shape], min_sample: int
    ) -> None:
        self.checkpoints, self.shapes = checkpoints, shapes
        self.steps = [checkpoint.step or 0 for checkpoint in checkpoints]
        total = sum(map(math.prod, shapes.values()))
        min_sample = max(_MIN_SAMPLE, min(min_sample, min_sample * _MANY_TENSORS // len(shapes)))
        self._blocks: dict[str, tuple[np.ndarray, int]] = {}
        for name, shape in shapes.items():
            size = math.prod(shape)
            wanted = max(min_sample, size * _TOTAL_SAMPLE // total)
            positions, row = equal_blocks(size, shape[-1] if shape else 1, wanted)
            # A tiny tensor is repeated, to meet enough different draws of a modelled update.
            self._blocks[name] = np.tile(positions, max(1, _MIN_SAMPLE // len(positions))), row
        self.partial = any(len(self._blocks[n][0]) < math.prod(s) for n, s in shapes.items())
        self._names = {
            id(tensor): name
            for checkpoint in checkpoints
            for name in shapes
            for tensor in (checkpoint.weights[name], *_moments(checkpoint, name))
        }
        self._taken: dict[int, np.ndarray] = {}

    def read(self, tensor: LazyTensor) -> np.ndarray:
        """Read a tensor and keep its sample. Of a remote tensor, only a part is returned."""
        if tensor.sampled and tensor.take:
            self._taken[id(tensor)] = tensor.take(self._blocks[self._names[id(tensor)]][0])
            return tensor.peek(_TOTAL_SAMPLE)
        values = tensor.read()
        if (name := self._names.get(id(tensor))) is not None:
            self._taken[id(tensor)] = values.reshape(-1)[self._blocks[name][0]]
        return values

    def take(self, name: str, largest: float | None = None) -> TensorSample:
        """Return a tensor's sample. Its `largest` magnitude is by default the last checkpoint's."""

        def sample(tensor: LazyTensor, checkpoint: Checkpoint) -> np.ndarray:
            if id(tensor) not in self._taken:
                self.read(tensor)
            return _finite(self._taken.pop(id(tensor)), name, checkpoint)

        if largest is None:
            values = self.read(self.checkpoints[-1].weights[name])
            largest = float(np.abs([values.min(), values.max()]).max())
            del values  # before the next tensor is read
        weights = np.stack([sample(c.weights[name], c) for c in self.checkpoints])
        moments = {
            i: [sample(tensor, checkpoint) for tensor in _moments(checkpoint, name)]
            for i, checkpoint in enumerate(self.checkpoints)
            if name in checkpoint.last_updates
        }
        # Checked last, so that an error names the earliest checkpoint that has diverged.
        _finite(np.array(largest), name, self.checkpoints[-1])
        shape, row = self.shapes[name], self._blocks[name][1]
        return TensorSample(shape, largest, row, np.array(self.steps), weights, moments)


def _moments(checkpoint: Checkpoint, name: str) -> list[LazyTensor]:
    update = checkpoint.last_updates.get(name)
    if update is None:
        return []
    return [tensor for tensor in (update.exp_avg, update.exp_avg_sq) if tensor]


def _finite(values: np.ndarray, name: str, saved: Checkpoint) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(
            f"{saved.path}: {name!r} or its optimizer state holds NaN or infinity; use weights "
            "from before the run diverged, or exclude the tensor if it is not a weight"
        )
    return values
