"""The coordinates that a recording samples, its per-step frames, and their batching into chunks."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ulpfreeze.kernels.types import Segments, Updates
from ulpfreeze.stream.chunks import CHUNK, Chunk, Group
from ulpfreeze.stream.sampler import BLOCK, recorded_blocks
from ulpfreeze.support.arrays import Shape


@dataclass(frozen=True)
class Sample:
    """The coordinates that a recording follows in each tensor."""

    shapes: dict[str, Shape]
    # The flat positions at which each tensor's blocks start; None if all of it is followed.
    starts: dict[str, np.ndarray | None]

    @classmethod
    def draw(cls, shapes: dict[str, Shape], per_tensor: int | None, seed: int) -> Self:
        total = sum(map(math.prod, shapes.values()))
        starts = {n: recorded_blocks(n, shapes[n], per_tensor, total, seed) for n in shapes}
        return cls(shapes, starts)

    def _block_lengths(self, name: str) -> np.ndarray:
        shape, starts = self.shapes[name], self.starts[name]
        if starts is None:
            return np.array([math.prod(shape)])
        return np.minimum(BLOCK, shape[-1] - starts % shape[-1])

    def positions(self, name: str) -> np.ndarray | None:
        """Return the sampled flat positions of a tensor, or None if all of it is followed."""
        if (starts := self.starts[name]) is None:
            return None
        offsets = np.arange(BLOCK)
        return (starts[:, None] + offsets)[offsets < self._block_lengths(name)[:, None]]

    @cached_property
    def group(self) -> Group:
        whole = Group.whole(self.shapes)
        lengths = [self._block_lengths(name) for name in self.shapes]
        sampled = np.array([starts is not None for starts in self.starts.values()])
        counts = np.array([len(blocks) for blocks in lengths])
        rows = np.where(sampled, np.minimum(whole.spans.row, BLOCK), whole.spans.row)
        all_lengths = np.concatenate(lengths)
        spans = Segments.packed([blocks.sum() for blocks in lengths], rows)
        blocks = Segments.packed(all_lengths, np.minimum(np.repeat(rows, counts), all_lengths))
        return Group(whole.names, whole.sizes, spans, blocks, np.cumsum(counts) - counts)


@dataclass(frozen=True)
class Frame:
    """The sampled weights before and after one optimizer step."""

    step: int
    lr: float
    before: np.ndarray
    after: np.ndarray
    largest: np.ndarray  # each whole tensor's largest magnitude, as last measured
    has_gradient: np.ndarray | None = None
    more_groups: bool = False  # True if parameter groups were added since the recording began


class Batcher:
    """Batches frames into chunks, for the tensors in `names`.

    The buffers are reused, so a chunk is valid only until the next one is made.
    """

    def __init__(self, sample: Sample, names: Collection[str]) -> None:
        self._group, self._chosen = sample.group.subset(names)
        self._spans = sample.group.spans
        self._frames: list[Frame] = []
        self._stacks: dict[str, np.ndarray] = {}
        self._steps_per_chunk = max(1, min(CHUNK // 2 // sample.group.width, 1024))

    def add(self, frame: Frame) -> Chunk | None:
        self._frames.append(frame)
        return self.flush() if len(self._frames) >= self._steps_per_chunk else None

    def chunks(self, frames: Iterable[Frame]) -> Iterator[Chunk]:
        yield from filter(None, map(self.add, frames))
        yield from filter(None, [self.flush()])

    def flush(self) -> Chunk | None:
        frames, self._frames = self._frames, []
        if not frames:
            return None

        def stacked(field: str) -> np.ndarray:
            arrays = [getattr(frame, field) for frame in frames]
            if len(arrays) == 1:
                return arrays[0][None]
            if field not in self._stacks:  # allocating each time would cost more than the copy
                self._stacks[field] = np.empty(
                    (self._steps_per_chunk, *arrays[0].shape), arrays[0].dtype
                )
            return np.stack(arrays, out=self._stacks[field][: len(arrays)])

        group, before, after, tensor_max = self._group, stacked("before"), stacked("after"), None
        if group.sampled:
            # The sample may have outgrown the last measurement of the whole tensor.
            highest = np.maximum.reduceat(after, self._spans.start, axis=1)
            lowest = np.minimum.reduceat(after, self._spans.start, axis=1)
            sample_max = np.maximum(np.abs(highest), np.abs(lowest))
            largest = np.maximum(stacked("largest"), sample_max)[:, self._chosen]
            tensor_max = group.spread(np.where(group.spans.length < group.sizes, largest, 0))
        steps = np.array([frame.step for frame in frames])
        lr = np.array([frame.lr for frame in frames])
        has_gradient = None if frames[0].has_gradient is None else stacked("has_gradient")
        updates = Updates(before, after, group.parts, tensor_max)
        return Chunk(group, steps, updates, lr, has_gradient)
