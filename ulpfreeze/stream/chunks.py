"""The one stream that every source becomes."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ulpfreeze.kernels.types import Segments, Updates
from ulpfreeze.rules.base import Footprint
from ulpfreeze.stream.sampler import BLOCK, SweepSample, equal_blocks
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.progress import READING, Advance, progress_bar

CHUNK = 1 << 21  # coordinates times steps worth gathering for one call of a kernel
_LARGE = 1 << 17  # a tensor of this size is worth a call of its own, uncopied
_SNAPSHOT_PER_TENSOR, _SNAPSHOT_PER_GROUP = 256, 4096  # coordinates, at least
_SNAPSHOT_PER_RUN = 1 << 18  # and at most, but for a block of each tensor


@dataclass(frozen=True, eq=False)
class Group:
    """Tensors that lie side by side in one flat array, whole or as samples."""

    names: tuple[str, ...]
    sizes: np.ndarray  # of the whole tensors
    spans: Segments  # what the array holds of each
    parts: Segments  # the same, cut into the sample's blocks
    first_part: np.ndarray  # of each tensor
    index: int = 0  # its place among the run's groups, which keys its random bits

    @classmethod
    def whole(cls, shapes: dict[str, Shape], index: int = 0) -> Self:
        sizes = [math.prod(shape) for shape in shapes.values()]
        spans = Segments.packed(sizes, [shape[-1] if shape else 1 for shape in shapes.values()])
        return cls(tuple(shapes), spans.length, spans, spans, np.arange(len(sizes)), index)

    @property
    def width(self) -> int:
        return int(self.spans.length.sum())

    @property
    def part_counts(self) -> np.ndarray:
        return np.diff(self.first_part, append=len(self.parts))

    @cached_property
    def sampled(self) -> bool:
        return bool((self.spans.length < self.sizes).any())

    @property
    def complete(self) -> bool:
        """Whether the array holds every coordinate of its tensors."""
        return not self.sampled

    def sweep_sample(self, model_size: int) -> SweepSample:
        return SweepSample.of(self.spans, self.sizes, model_size)

    def snapshot_blocks(self, tensors: int) -> list[tuple[np.ndarray, int]]:
        """For each tensor, the positions in the array that snapshots keep, and their block.

        `tensors` is how many the whole run has.
        """
        wanted = max(_SNAPSHOT_PER_TENSOR, _SNAPSHOT_PER_GROUP // len(self.names))
        if tensors * _SNAPSHOT_PER_TENSOR > _SNAPSHOT_PER_RUN:
            wanted = max(_SNAPSHOT_PER_RUN // tensors // BLOCK, 1) * BLOCK
        starts, lengths, rows = self.spans.start, self.spans.length, self.spans.row
        blocks = map(equal_blocks, lengths.tolist(), rows.tolist(), itertools.repeat(wanted))
        return [(start + at, row) for start, (at, row) in zip(starts, blocks, strict=True)]

    def subset(self, names: Collection[str]) -> tuple["Group", np.ndarray]:
        """Some of the tensors, where they lie in the same array, and which those are."""
        chosen = np.array([name in names for name in self.names])
        chosen_names, counts = tuple(itertools.compress(self.names, chosen)), self.part_counts
        spans, parts = self.spans.take(chosen), self.parts.take(np.repeat(chosen, counts))
        first_part = np.cumsum(counts[chosen]) - counts[chosen]
        return Group(chosen_names, self.sizes[chosen], spans, parts, first_part), chosen

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From (steps, tensors) to (steps, parts)."""
        return np.repeat(values, self.part_counts, axis=1)

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        """From sums over parts, (steps, parts), to estimates for the whole tensors."""
        if not self.sampled:
            return np.ascontiguousarray(sums)
        # Divided first, so that a share of exactly 1 stays exactly 1.
        return np.add.reduceat(sums, self.first_part, axis=1) / self.spans.length * self.sizes

    def sampling_variance(self, counts: np.ndarray) -> np.ndarray:
        """The variance of `by_tensor(counts)`, from the spread between the sampled blocks."""
        blocks, fraction = self.part_counts, self.spans.length / self.sizes
        expected = self.spread(self.by_tensor(counts) / self.sizes) * self.parts.length
        squares = np.add.reduceat((counts - expected) ** 2, self.first_part, axis=1)
        return squares * blocks / np.maximum(blocks - 1, 1) * (1 - fraction) / fraction**2


@dataclass(frozen=True)
class Chunk:
    """Some steps of one group. Each group's chunks come in step order, and cover the same steps."""

    group: Group
    steps: np.ndarray
    updates: Updates
    lr: np.ndarray | None = None
    has_gradient: np.ndarray | None = None  # like the weights; only from a low-precision run
    last: bool = False  # of its group, where that is known: the group's state can then go


class Storage(NamedTuple):
    """How a low-precision run keeps its weights."""

    format: str
    rounding: str = "nearest"  # or "stochastic", "kahan", "master"


@dataclass
class Trajectory:
    """A run as a stream of chunks, with what is known of it beforehand."""

    shapes: dict[str, Shape]  # of the tensors in scope
    chunks: Iterable[Chunk]
    step_count: int | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    storage: Storage | None = None  # None for an fp32 reference
    where: Callable[[int], str] = "step {}".format  # the source of the weights after a step
    footprint: Footprint = field(default_factory=Footprint)

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def feed(self, add: Callable[[Chunk], None]) -> None:
        """Pass every chunk to `add`, with a progress bar if that takes long."""
        with progress_bar(READING, self.step_count and self.step_count * self.size) as advance:
            feed(self.chunks, add, advance)


def feed(chunks: Iterable[Chunk], add: Callable[[Chunk], None], advance: Advance) -> None:
    """Progress is in coordinates times steps."""
    for chunk in chunks:
        add(chunk)
        advance(len(chunk.steps) * int(chunk.group.sizes.sum()))


def pack(shapes: dict[str, Shape], is_float64: Callable[[str], bool]) -> list[Group]:
    """Each large tensor alone and the small ones together, keeping float64 apart."""
    packed: list[dict[str, Shape]] = []
    filling: dict[bool, tuple[dict[str, Shape], int]] = {}
    for name, shape in shapes.items():
        size = math.prod(shape)
        if size >= _LARGE:
            packed.append({name: shape})
            continue
        members, width = filling.get(wide := is_float64(name), ({}, CHUNK))
        if width + size > CHUNK // 2:
            members, width = {}, 0
            packed.append(members)
        members[name] = shape
        filling[wide] = members, width + size
    return [Group.whole(members, index) for index, members in enumerate(packed)]
