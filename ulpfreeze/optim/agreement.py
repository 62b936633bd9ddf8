"""The running sum of the gradients that agree."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.optim.batches import in_batches
from ulpfreeze.optim.widening import wide_dtype
from ulpfreeze.ranks.collectives import Ranks

Metric = Literal["cosine", "sign", "l2"]
Blocks = int | Literal["tensor"]
Gradient = list[Tensor | None]  # one flat tensor a parameter; None where it has no gradient
Row = tuple["Piece", Tensor, Tensor | None]  # a piece, and two gradients' values in it

PIECE = 2**20  # coordinates in a piece; the dot products are added in float64
TINY = 1e-24  # above this, what underflow takes from a piece's square is below float32's rounding


class Piece(NamedTuple):
    tensor: int
    start: int
    stop: int
    block: int

    def of(self, flat: Tensor) -> Tensor:
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


def cut(sizes: Sequence[int], blocks: Blocks, spans: Sequence[range]) -> Iterator[Piece]:
    """Pieces that each lie in one tensor and one block, within this rank's span of the tensor."""
    length, offset = -(-sum(sizes) // (1 if blocks == "tensor" else blocks)), 0
    for tensor, (size, span) in enumerate(zip(sizes, spans, strict=True)):
        start = span.start
        while start < span.stop:
            block, stop = tensor, min(span.stop, start + PIECE)
            if blocks != "tensor":
                block = (offset + start) // length
                stop = min(stop, (block + 1) * length - offset)
            yield Piece(tensor, start - span.start, stop - span.start, block)
            start = stop
        offset += size


class Agreement:
    """One step's filter. With `ranks`, each of them holds a span of every tensor: an equal share,
    or with `held` its own shard. A tensor that several ranks hold is `counted` on one of them.

    The few numbers of each block are Python floats: on a small model, NumPy's calls would cost as
    much as the dot products.
    """

    def __init__(
        self,
        sizes: list[int],
        blocks: Blocks,
        tau: float,
        metric: Metric,
        ranks: Ranks | None,
        held: Sequence[range] = (),
        counted: Sequence[bool] = (),
    ) -> None:
        spans = held or [ranks.span(size) if ranks else range(size) for size in sizes]
        self.pieces, self._counted = list(cut(sizes, blocks, spans)), counted or [True] * len(sizes)
        self.threshold, self.metric, self.ranks = tau, metric, ranks
        self.sums: Gradient = [None] * len(sizes)
        self.counts = [0] * (len(sizes) if blocks == "tensor" else blocks)
        self.offered = 0
        self.distances: list[list[float]] = []
        self._parts: Gradient = [None] * len(self.pieces)  # of the sum; None until added to
        self._squares: list[float] | None = None  # sum.sum in each block, while it is known

    def offer(self, gradient: Gradient) -> None:
        """Add `gradient` to the blocks in which it agrees. The first finite one is the pivot."""
        self.offered += 1
        parts = self._cut(gradient)
        new, both = self._products(parts, self._parts)
        if not math.isfinite(sum(new)):
            self.distances.append([math.nan] * len(new))
        elif not self.counts[0]:
            self.counts = [1] * len(new)
            self.sums = [None if flat is None else _as_sum(flat) for flat in gradient]
            self._parts, self._squares = self._cut(self.sums), new
        else:
            old = self._squares or self._products(self._parts, [None] * len(parts))[0]
            self.distances.append(list(map(self._distance, old, both, new, self.counts)))
            accepted = [distance <= self.threshold for distance in self.distances[-1]]
            self._squares = self._squares_after(old, both, new, accepted)
            if any(accepted):
                self._add(gradient, parts, accepted)

    def mean(self) -> tuple[Gradient, list[bool]]:
        """The mean, zero where nothing agreed with the pivot, and which tensors it is kept for."""
        agreed = [False] * len(self.sums)
        by_count: dict[int, list[Tensor]] = {}
        for piece, part in zip(self.pieces, self._parts, strict=True):
            if part is not None:
                by_count.setdefault(self.counts[piece.block], []).append(part)
                agreed[piece.tensor] |= self.counts[piece.block] > 1
        for count, parts in by_count.items():
            if count > 1:
                torch._foreach_div_(parts, count)
            else:
                torch._foreach_zero_(parts)
        self._parts = []
        if self.ranks:
            agreed = (self.ranks.all_reduce_sum(np.array(agreed)) > 0).tolist()
        return self.sums, agreed

    def _cut(self, flats: Gradient) -> Gradient:
        return [None if (flat := flats[p.tensor]) is None else p.of(flat) for p in self.pieces]

    def _products(self, parts: Gradient, others: Gradient) -> list[list[float]]:
        """part.part in each block, and part.other."""
        triples = zip(self.pieces, parts, others, strict=True)
        present = ((piece, part, other) for piece, part, other in triples if part is not None)
        rows = list(in_batches(present, lambda row: row[1], self._kind))
        dots = self._dots(rows, torch.float32)
        safe = [TINY < square < math.inf and math.isfinite(both) for square, both in dots]
        if again := [i for i, ok in enumerate(safe) if not ok]:  # outside float32's range, perhaps
            wide = self._dots([rows[i] for i in again], torch.float64)
            for i, pair in zip(again, wide, strict=True):
                dots[i] = pair
        table = [[0.0] * len(self.counts) for _ in range(2)]
        for ((piece, _, _), *_), (square, both) in zip(rows, dots, strict=True):
            if self._counted[piece.tensor]:
                table[0][piece.block] += square
                table[1][piece.block] += both
        return self.ranks.all_reduce_sum(np.array(table)).tolist() if self.ranks else table

    def _kind(self, row: Row) -> object:
        """Rows of one kind can share a dot product."""
        piece, part, other = row
        if part.is_cpu:  # where joining them would cost more than it saves
            return piece
        return piece.block, self._counted[piece.tensor], part.dtype, other is None

    def _dots(self, batches: list[list[Row]], least: torch.dtype) -> list[tuple[float, float]]:
        dots = []
        for rows in batches:
            part = self._values([row[1] for row in rows], least)
            dots.append(part.dot(part))
            if others := [row[2] for row in rows if row[2] is not None]:
                dots.append(part.dot(self._values(others, least)))
        numbers = iter(_read(dots))
        return [(next(numbers), 0.0 if rows[0][2] is None else next(numbers)) for rows in batches]

    def _values(self, parts: list[Tensor], least: torch.dtype) -> Tensor:
        part = parts[0] if len(parts) == 1 else torch.cat(parts)
        values = part.to(least) if part.itemsize < least.itemsize else part
        # Adding 0 * x gives NaN for a NaN or an infinity, which sign() would make finite.
        return values.sign().add_(values * 0) if self.metric == "sign" else values

    def _distance(self, old: float, both: float, new: float, count: int) -> float:
        if self.metric == "l2":  # |mean - new|^2 / (|mean|^2 + |new|^2)
            scale = (old / count + new * count) / 2
        else:  # equal lengths apart, so that a gradient's distance from itself is exactly 0
            scale = old if old == new else math.sqrt(old) * math.sqrt(new)
        return min(max(1 - both / scale, 0.0), 2.0) if scale else 1.0

    def _squares_after(
        self, old: list[float], both: list[float], new: list[float], accepted: list[bool]
    ) -> list[float] | None:
        """The sum's squares with no pass over it; None for signs, or if the terms would cancel."""
        terms = list(zip(old, both, new, accepted, strict=True))
        if any(ok and (self.metric == "sign" or -4 * b > a + c) for a, b, c, ok in terms):
            return None
        return [a + 2 * b + c if ok else a for a, b, c, ok in terms]

    def _add(self, gradient: Gradient, parts: Gradient, accepted: list[bool]) -> None:
        self.counts = [count + ok for count, ok in zip(self.counts, accepted, strict=True)]
        for tensor, new in enumerate(gradient):  # on every rank, even one that holds none of it
            if new is not None and self.sums[tensor] is None:
                self.sums[tensor] = torch.zeros_like(new, dtype=wide_dtype(new))
        sums, added = [], []
        for index, (piece, part) in enumerate(zip(self.pieces, parts, strict=True)):
            flat, old = self.sums[piece.tensor], self._parts[index]
            if accepted[piece.block] and part is not None and flat is not None:
                sums.append(piece.of(flat) if old is None else old)
                added.append(part)
                self._parts[index] = sums[-1]
        if sums:
            torch._foreach_add_(sums, added)


def _read(scalars: list[Tensor]) -> list[float]:
    """Their values, with one wait for the device if they are not on the host."""
    if all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()


def _as_sum(flat: Tensor) -> Tensor:
    """`flat` as the sum's buffer: itself, unless it is narrow or lies in a larger bucket."""
    shared = flat.untyped_storage().nbytes() > flat.nbytes
    return flat.to(wide_dtype(flat), copy=True) if shared or flat.itemsize < 4 else flat
