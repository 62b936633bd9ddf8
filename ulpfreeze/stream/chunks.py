"""The one stream that every source becomes."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.types import Segments, Updates
from ulpfreeze.support.arrays import Shape
from ulpfreeze.support.progress import progress_bar

CHUNK = 1 << 21  # coordinates times steps worth gathering for one call of a kernel
_LARGE = 1 << 17  # a tensor of this size is worth a call of its own, uncopied


@dataclass(frozen=True, eq=False)
class Group:
    """Tensors that lie side by side in one flat array, whole or as samples."""

    names: tuple[str, ...]
    sizes: np.ndarray  # of the whole tensors
    spans: Segments  # what the array holds of each
    parts: Segments  # the same, cut into the sample's blocks
    first_part: np.ndarray  # of each tensor

    @classmethod
    def whole(cls, shapes: dict[str, Shape]) -> Group:
        sizes = [math.prod(shape) for shape in shapes.values()]
        spans = Segments.packed(sizes, [shape[-1] if shape else 1 for shape in shapes.values()])
        return cls(tuple(shapes), spans.length, spans, spans, np.arange(len(sizes)))

    @property
    def width(self) -> int:
        return int(self.spans.length.sum())

    @cached_property
    def sampled(self) -> bool:
        return bool((self.spans.length < self.sizes).any())

    def subset(self, names: Collection[str]) -> tuple[Group, np.ndarray]:
        """Some of the tensors, where they lie in the same array, and which those are."""
        kept = np.array([name in names for name in self.names])
        parts = np.diff(self.first_part, append=len(self.parts))
        group = Group(
            tuple(name for name in self.names if name in names),
            self.sizes[kept],
            self.spans.take(kept),
            self.parts.take(np.repeat(kept, parts)),
            np.cumsum(parts[kept]) - parts[kept],
        )
        return group, kept

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From (steps, tensors) to (steps, parts)."""
        return np.repeat(values, np.diff(self.first_part, append=len(self.parts)), axis=1)

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        """From sums over parts, (steps, parts), to estimates for the whole tensors."""
        if not self.sampled:
            return np.ascontiguousarray(sums)
        # Divided first, so that a share of exactly 1 stays exactly 1.
        return np.add.reduceat(sums, self.first_part, axis=1) / self.spans.length * self.sizes

    def sampling_variance(self, counts: np.ndarray) -> np.ndarray:
        """The variance of `by_tensor(counts)`, from the spread between the sampled blocks."""
        blocks = np.diff(self.first_part, append=len(self.parts))
        share = self.spread(self.by_tensor(counts) / self.sizes)
        squares = np.add.reduceat(
            (counts - share * self.parts.length) ** 2, self.first_part, axis=1
        )
        seen = self.spans.length / self.sizes
        return squares * blocks / np.maximum(blocks - 1, 1) * (1 - seen) / seen**2


@dataclass(frozen=True)
class Chunk:
    """Some steps of one group. Each group's chunks come in step order, and cover the same steps."""

    group: Group
    steps: np.ndarray
    updates: Updates
    lr: np.ndarray | None = None
    has_gradient: np.ndarray | None = None  # like the weights; only from a low-precision run
    last: bool = False  # of its group, where that is known: the group's state can then go


@dataclass
class Trajectory:
    """A run as a stream of chunks, with what is known of it beforehand."""

    shapes: dict[str, Shape]  # of the tensors in scope
    chunks: Iterable[Chunk]
    step_count: int | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stored: tuple[str, str] | None = None  # a low-precision run's format and rounding
    where: Callable[[int], str] = "step {}".format  # the source of the weights after a step

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def feed(self, add: Callable[[Chunk], None]) -> None:
        """Pass every chunk to `add`, with a progress bar if that takes long."""
        size = self.size
        with progress_bar("Reading the run", self.step_count) as advance:
            for chunk in self.chunks:
                add(chunk)
                advance(len(chunk.steps) * chunk.group.sizes.sum() / size)


@dataclass(frozen=True)
class Scope:
    """The tensors that `--include` and `--exclude` leave."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @classmethod
    def of(cls, include: str | Iterable[str] | None, exclude: str | Iterable[str] | None) -> Scope:
        return cls(as_patterns(include), as_patterns(exclude))

    def select(self, shapes: dict[str, Shape], left_out: dict[str, str]) -> dict[str, Shape]:
        """The shapes in scope. The others are added to `left_out`."""
        for pattern in self.include:
            if not any(matches(name, [pattern]) for name in shapes):
                raise InputError(
                    f"include pattern {pattern!r} matches no tensor: "
                    f"names look like {next(iter(shapes), '')!r}, and * matches any text"
                )
        kept = {}
        for name, shape in shapes.items():
            if (self.include and not matches(name, self.include)) or matches(name, self.exclude):
                left_out[name] = "excluded"
            elif not math.prod(shape):
                left_out[name] = "empty"
            else:
                kept[name] = shape
        if not kept:
            raise InputError(
                "no floating-point tensor is in scope: check the source and the exclude patterns"
            )
        return kept


def as_patterns(patterns: str | Iterable[str] | None) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def pack(shapes: dict[str, Shape], wide: Callable[[str], bool]) -> list[Group]:
    """Each large tensor alone and the small ones together, keeping float64 (`wide`) apart."""
    packed: list[dict[str, Shape]] = []
    filling: dict[bool, tuple[dict[str, Shape], int]] = {}
    for name, shape in shapes.items():
        size = math.prod(shape)
        if size >= _LARGE:
            packed.append({name: shape})
            continue
        members, width = filling.get(wide(name), ({}, CHUNK))
        if width + size > CHUNK // 2:
            members, width = {}, 0
            packed.append(members)
        members[name] = shape
        filling[wide(name)] = members, width + size
    return [Group.whole(members) for members in packed]
