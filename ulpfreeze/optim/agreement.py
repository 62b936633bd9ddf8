"""The running sum of the gradients that agree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

Metric = Literal["cosine", "sign", "l2"]
Blocks = int | Literal["tensor"]
Gradient = list[Tensor | None]  # one flat tensor a parameter; None where it has no gradient

PIECE = 2**20  # coordinates in one float32 dot product; the pieces are added in float64
TINY = 1e-24  # above this, what underflow takes from a piece's square is below float32's rounding


class Piece(NamedTuple):
    tensor: int
    start: int
    stop: int
    block: int

    def of(self, flat: Tensor) -> Tensor:
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


def cut(sizes: Sequence[int], blocks: Blocks, held: Sequence[range]) -> Iterator[Piece]:
    """Pieces that each lie in one tensor and one block, counted from the start of `held[i]`."""
    length, offset = -(-sum(sizes) // (1 if blocks == "tensor" else blocks)), 0
    for tensor, (size, span) in enumerate(zip(sizes, held, strict=True)):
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
    """One step's filter. `add_up` sums a table over the ranks when each holds part of a tensor."""

    def __init__(
        self,
        pieces: list[Piece],
        tensors: int,
        blocks: int,
        threshold: float,
        metric: Metric,
        add_up: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.pieces, self.threshold, self.metric, self.add_up = pieces, threshold, metric, add_up
        self.sums: Gradient = [None] * tensors
        self.counts = np.zeros(blocks, np.int64)
        self.offered = 0
        self.distances: list[np.ndarray] = []
        self._given = np.zeros(len(pieces), bool)  # an accepted gradient had this piece

    def offer(self, gradient: Gradient) -> None:
        """Add `gradient` to the blocks in which it agrees. The first finite one is the pivot."""
        self.offered += 1
        products = self._products(gradient)
        if not np.isfinite(products).all():
            self.distances.append(np.full(len(self.counts), np.nan))
            return
        if self.counts.any():
            self.distances.append(self._distance(products))
            self._add(gradient, self.distances[-1] <= self.threshold)
            return
        self.counts += 1
        self.sums = [None if flat is None else _own(flat) for flat in gradient]
        self._given[:] = [gradient[piece.tensor] is not None for piece in self.pieces]

    def mean(self) -> tuple[Gradient, np.ndarray]:
        """The mean, zero where nothing agreed with the pivot, and which tensors it is kept for."""
        kept = np.zeros(len(self.sums), bool)
        counts = self.counts.tolist()
        for piece, given in zip(self.pieces, self._given, strict=True):
            flat = self.sums[piece.tensor]
            if flat is not None and given and counts[piece.block] > 1:
                piece.of(flat).div_(counts[piece.block])
                kept[piece.tensor] = True
            elif flat is not None:
                piece.of(flat).zero_()
        return self.sums, self.add_up(kept.astype(np.float64)) > 0 if self.add_up else kept

    def _products(self, gradient: Gradient) -> np.ndarray:
        """sum.sum, sum.new and new.new in each block."""
        found = self._dots(self.pieces, gradient, torch.float32)
        squares = found[:, ::2]
        absent = np.array(
            [[f[p.tensor] is None for f in (self.sums, gradient)] for p in self.pieces]
        )
        safe = absent.reshape(-1, 2) | ((squares > TINY) & np.isfinite(squares))
        if len(again := np.flatnonzero(~safe.all(1))):  # a square may have left float32's range
            found[again] = self._dots([self.pieces[i] for i in again], gradient, torch.float64)
        table = np.zeros((len(self.counts), 3))
        with np.errstate(invalid="ignore"):
            np.add.at(table, [piece.block for piece in self.pieces], found)
        return self.add_up(table) if self.add_up else table

    def _dots(self, pieces: list[Piece], gradient: Gradient, least: torch.dtype) -> np.ndarray:
        found: dict[torch.device, tuple[list[Tensor], list[int]]] = {}
        for row, piece in enumerate(pieces):
            old, new = (self._values(piece, f[piece.tensor], least) for f in (self.sums, gradient))
            for column, (a, b) in enumerate(((old, old), (old, new), (new, new))):
                if a is not None and b is not None:
                    values, places = found.setdefault(a.device, ([], []))
                    values.append(torch.dot(a, b))
                    places.append(3 * row + column)
        table = np.zeros(3 * len(pieces))
        for values, places in found.values():  # one wait for each device
            table[places] = torch.stack(values).tolist()
        return table.reshape(-1, 3)

    def _values(self, piece: Piece, flat: Tensor | None, least: torch.dtype) -> Tensor | None:
        if flat is None:
            return None
        values = piece.of(flat)
        if values.element_size() < least.itemsize:
            values = values.to(least)
        # Adding 0 * x keeps a NaN or an infinity in sight, which sign() would hide.
        return values.sign().add_(values * 0) if self.metric == "sign" else values

    def _distance(self, products: np.ndarray) -> np.ndarray:
        old, both, new = products.T
        if self.metric == "l2":  # |mean - new|^2 / (|mean|^2 + |new|^2)
            scale = (old / self.counts + new * self.counts) / 2
        else:  # equal lengths apart, so that a gradient's distance from itself is exactly 0
            scale = np.where(old == new, old, np.sqrt(old) * np.sqrt(new))
        return np.clip(1 - np.divide(both, scale, out=np.zeros_like(both), where=scale > 0), 0, 2)

    def _add(self, gradient: Gradient, accepted: np.ndarray) -> None:
        self.counts += accepted
        for tensor, new in enumerate(gradient):
            if new is not None and self.sums[tensor] is None:
                self.sums[tensor] = torch.zeros_like(new, dtype=_sum_dtype(new))
        for index, piece in enumerate(self.pieces):
            flat, new = self.sums[piece.tensor], gradient[piece.tensor]
            if flat is not None and new is not None and accepted[piece.block]:
                piece.of(flat).add_(piece.of(new))
                self._given[index] = True


def _sum_dtype(flat: Tensor) -> torch.dtype:
    return torch.promote_types(flat.dtype, torch.float32)


def _own(flat: Tensor) -> Tensor:
    """`flat` as the sum's buffer: itself, unless it is narrow or lies in a larger bucket."""
    shared = flat.untyped_storage().nbytes() > flat.nbytes
    return flat.to(_sum_dtype(flat), copy=shared)
