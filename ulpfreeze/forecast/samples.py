"""Samples the same few weights of a tensor, and their optimizer state, from each checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.checkpoints.files.tensor import read_flat
from ulpfreeze.checkpoints.trajectories import float_type, saved_tensors
from ulpfreeze.errors import InputError
from ulpfreeze.kernels.types import Rebuild
from ulpfreeze.stream.chunks import Chunk, Group
from ulpfreeze.stream.sampler import equal_blocks
from ulpfreeze.support.arrays import LazyTensor, Shape

MAX_CHECKPOINTS = 10  # no more are sampled, so that memory does not grow with the run
TOTAL_SAMPLE = 1 << 17  # weights, divided among the tensors by size
_MANY_TENSORS = 512  # with more tensors than this, each gets a smaller sample
_MIN_SAMPLE = 256


def spread(checkpoints: Sequence[Checkpoint], max_count: int) -> list[Checkpoint]:
    """Pick at most `max_count` checkpoints, evenly spaced, always with the last."""
    count = min(max_count, len(checkpoints))
    indices = np.linspace(len(checkpoints) - 1, 0, count).round().astype(int)
    return [checkpoints[i] for i in indices[::-1]]


@dataclass(frozen=True)
class TensorSample:
    """The sampled weights of one tensor or of a pool, at each of the sampled checkpoints."""

    names: tuple[str, ...]
    shape: Shape  # of each whole tensor
    largest: float  # the largest magnitude in the whole tensors
    row: int  # the length of the sample's blocks
    steps: np.ndarray  # of the checkpoints
    weights: np.ndarray  # (checkpoints, sampled weights)
    moments: dict[int, np.ndarray]  # by checkpoint: a row for exp_avg, and any for exp_avg_sq

    @property
    def size(self) -> int:
        return len(self.names) * math.prod(self.shape)


class CheckpointSampler:
    """Decides which weights of each tensor are sampled from `checkpoints`."""

    def __init__(
        self, checkpoints: list[Checkpoint], shapes: dict[str, Shape], min_sample: int
    ) -> None:
        self.checkpoints, self.shapes = checkpoints, shapes
        self.steps = [checkpoint.step or 0 for checkpoint in checkpoints]
        total = sum(map(math.prod, shapes.values()))
        min_sample = max(_MIN_SAMPLE, min(min_sample, min_sample * _MANY_TENSORS // len(shapes)))
        self.blocks: dict[Shape, tuple[np.ndarray, int]] = {}  # as `equal_blocks` gives them
        for shape in set(shapes.values()):
            size = math.prod(shape)
            wanted = max(min_sample, size * TOTAL_SAMPLE // total)
            positions, row = equal_blocks(size, shape[-1] if shape else 1, wanted)
            # A tiny tensor is repeated, to meet enough different draws of a modelled update.
            self.blocks[shape] = np.tile(positions, max(1, _MIN_SAMPLE // len(positions))), row
        self.partial = any(len(at) < math.prod(shape) for shape, (at, _) in self.blocks.items())


class GroupSampler:
    """Samples one of the `update_groups`, all of its tensors at once."""

    def __init__(self, sampler: CheckpointSampler, group: Group) -> None:
        self._sampler, self._group = sampler, group
        self._dtype = float_type(sampler.checkpoints[-1], group)
        self._within = [sampler.blocks[sampler.shapes[name]][0] for name in group.names]
        widths = list(map(len, self._within))
        self._ends = np.cumsum(widths)
        self._positions = np.concatenate(self._within) + np.repeat(group.spans.start, widths)
        self._taken: dict[int, np.ndarray] = {}  # by step: a row of weights, and one per moment

    def add(self, chunk: Chunk) -> None:
        """Take the sample from a chunk of `update_chunks`, which saves reading it again."""
        state, step = chunk.updates.before, int(chunk.steps[0])
        assert isinstance(state, Rebuild)
        if step in self._sampler.steps:
            arrays = chunk.updates.after, state.exp_avg, state.exp_avg_sq
            self._taken[step] = np.array([a[0, self._positions] for a in arrays if a is not None])

    def samples(self, largest: Sequence[float] | None = None) -> dict[str, TensorSample]:
        """Return each tensor's sample. The `largest` magnitudes are by default the last ones."""
        sampler, names = self._sampler, self._group.names
        taken = list(map(self._checked, sampler.checkpoints, sampler.steps))
        if largest is None:
            largest = self._last_largest()
        # Checked last, so that an error names the earliest checkpoint that has diverged.
        if not (finite := np.isfinite(largest)).all():
            raise _diverged(names[finite.argmin()], sampler.checkpoints[-1])
        weights, steps = np.stack([rows[0] for rows in taken]), np.array(sampler.steps)
        states = {i: rows[1:].copy() for i, rows in enumerate(taken) if len(rows) > 1}
        samples = {}
        for name, end, magnitude in zip(names, self._ends.tolist(), largest, strict=True):
            shape = sampler.shapes[name]
            positions, row = sampler.blocks[shape]
            span = slice(end - len(positions), end)
            moments = {i: state[:, span] for i, state in states.items()}
            samples[name] = TensorSample(
                (name,), shape, magnitude, row, steps, weights[:, span], moments
            )
        return samples

    def _checked(self, checkpoint: Checkpoint, step: int) -> np.ndarray:
        if (rows := self._taken.pop(step, None)) is None:
            rows = np.array(list(map(self._read, saved_tensors(checkpoint, self._group))))
        if not (finite := np.isfinite(rows).all(axis=0)).all():
            tensor = np.searchsorted(self._ends, finite.argmin(), "right")
            raise _diverged(self._group.names[tensor], checkpoint)
        return rows

    def _read(self, tensors: list[LazyTensor]) -> np.ndarray:
        if len(tensors) > 1 and not any(tensor.sampled for tensor in tensors):
            return read_flat(tensors, self._dtype)[self._positions]
        parts = [
            tensor.take(at) if tensor.take and tensor.shape else tensor.read().reshape(-1)[at]
            for tensor, at in zip(tensors, self._within, strict=True)
        ]
        return np.concatenate(parts, dtype=self._dtype)

    def _last_largest(self) -> list[float]:
        """Of a remote tensor, only a part is read."""
        weights = saved_tensors(self._sampler.checkpoints[-1], self._group)[0]
        if any(tensor.sampled for tensor in weights):
            return [float(np.abs(tensor.peek(TOTAL_SAMPLE)).max()) for tensor in weights]
        flat, starts = read_flat(weights, self._dtype), self._group.spans.start
        ends = np.minimum.reduceat(flat, starts), np.maximum.reduceat(flat, starts)
        return list(np.abs(ends).max(axis=0).tolist())


def _diverged(name: str, saved: Checkpoint) -> InputError:
    return InputError(
        f"{saved.path}: {name!r} or its optimizer state holds NaN or infinity; use weights "
        "from before the run diverged, or exclude the tensor if it is not a weight"
    )
