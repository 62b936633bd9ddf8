"""GAF's running sum of the micro-batch gradients that agree.

The model is divided into blocks, each of which accepts or rejects a gradient separately. For the
arithmetic, a gradient is cut into pieces that each lie within one tensor and one block.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.optim.tensor_batches import in_batches
from ulpfreeze.optim.widening import upcast_dtype
from ulpfreeze.ranks.collectives import Ranks

Metric = Literal["cosine", "sign", "l2"]
Blocks = int | Literal["tensor"]
Gradient = list[Tensor | None]  # a flat tensor for each parameter; None if it has no gradient
PieceValues = list[Tensor | None]  # a gradient's values in each piece; None if it has none there
PiecePair = tuple["Piece", Tensor, Tensor | None]  # a piece, and two gradients' values in it

MAX_PIECE_SIZE = 2**20  # the dot products of the pieces are added up in float64
# If a piece's squared norm is above this, underflow has cost it less than float32's rounding.
_MIN_SAFE_SQUARE = 1e-24


class Piece(NamedTuple):
    tensor: int
    start: int
    stop: int
    block: int

    def of(self, flat: Tensor) -> Tensor:
        return flat if self.stop - self.start == flat.numel() else flat[self.start : self.stop]


def _pieces(sizes: Sequence[int], blocks: Blocks, spans: Sequence[range]) -> Iterator[Piece]:
    """Cut this rank's span of each tensor into pieces that do not cross the edge of a block."""
    block_size = -(-sum(sizes) // (1 if blocks == "tensor" else blocks))
    offset = 0  # of the tensor within the whole model
    for tensor, (size, span) in enumerate(zip(sizes, spans, strict=True)):
        start = span.start
        while start < span.stop:
            block, stop = tensor, min(span.stop, start + MAX_PIECE_SIZE)
            if blocks != "tensor":
                block = (offset + start) // block_size
                stop = min(stop, (block + 1) * block_size - offset)
            yield Piece(tensor, start - span.start, stop - span.start, block)
            start = stop
        offset += size


class Agreement:
    """Filters and sums the gradients of one step.

    With `ranks`, each rank works on one span of every tensor: an equal share by default, or the
    `local_ranges` of a sharded model. If several ranks hold the same span, `counted` is True for
    that tensor on only one of them.

    The few numbers for each block are Python floats, because on a small model NumPy's calls would
    cost as much as the dot products.
    """

    def __init__(
        self,
        sizes: list[int],
        blocks: Blocks,
        threshold: float,
        metric: Metric,
        ranks: Ranks | None,
        local_ranges: Sequence[range] = (),
        counted: Sequence[bool] = (),
    ) -> None:
        spans = local_ranges or [ranks.span(size) if ranks else range(size) for size in sizes]
        self.pieces = list(_pieces(sizes, blocks, spans))
        self._counted = counted or [True] * len(sizes)
        self.threshold, self.metric, self.ranks = threshold, metric, ranks
        self.sums: Gradient = [None] * len(sizes)
        self.counts = [0] * (len(sizes) if blocks == "tensor" else blocks)  # accepted, by block
        self.offered = 0
        self.distances: list[list[float]] = []
        self._sum_pieces: PieceValues = [None] * len(self.pieces)  # None until something is added
        self._squares: list[float] | None = None  # each block's squared norm of the sum, if known

    def offer(self, gradient: Gradient) -> None:
        """Add `gradient` to the blocks in which it agrees. The first finite one is the pivot."""
        self.offered += 1
        values = self._cut(gradient)
        new_squares, dots = self._block_products(values, self._sum_pieces)
        if not math.isfinite(sum(new_squares)):
            self.distances.append([math.nan] * len(new_squares))
            return
        if not self.counts[0]:
            self.counts = [1] * len(new_squares)
            self.sums = [None if flat is None else _as_sum_buffer(flat) for flat in gradient]
            self._sum_pieces, self._squares = self._cut(self.sums), new_squares
            return
        sum_squares = self._squares
        if sum_squares is None:
            sum_squares, _ = self._block_products(self._sum_pieces, [None] * len(values))
        distances = list(map(self._distance, sum_squares, dots, new_squares, self.counts))
        self.distances.append(distances)
        accepted = [distance <= self.threshold for distance in distances]
        self._squares = self._squares_after_adding(sum_squares, dots, new_squares, accepted)
        if any(accepted):
            self._add(gradient, values, accepted)

    def mean(self) -> tuple[Gradient, list[bool]]:
        """Return the mean, and for each tensor whether any gradient agreed with the pivot in it.

        The mean is zero in the blocks where none agreed.
        """
        agreed = [False] * len(self.sums)
        by_count: dict[int, list[Tensor]] = {}
        for piece, total in zip(self.pieces, self._sum_pieces, strict=True):
            if total is not None:
                by_count.setdefault(self.counts[piece.block], []).append(total)
                agreed[piece.tensor] |= self.counts[piece.block] > 1
        for count, totals in by_count.items():
            if count > 1:
                torch._foreach_div_(totals, count)
            else:
                torch._foreach_zero_(totals)
        self._sum_pieces = []
        if self.ranks:
            agreed = (self.ranks.all_reduce_sum(np.array(agreed)) > 0).tolist()
        return self.sums, agreed

    def _cut(self, gradient: Gradient) -> PieceValues:
        values: PieceValues = []
        for piece in self.pieces:
            flat = gradient[piece.tensor]
            values.append(None if flat is None else piece.of(flat))
        return values

    def _block_products(self, xs: PieceValues, ys: PieceValues) -> list[list[float]]:
        """Return two lists: `x . x` in each block, and `x . y` in each block."""
        pairs = zip(self.pieces, xs, ys, strict=True)
        present = ((piece, x, y) for piece, x, y in pairs if x is not None)
        batches = list(in_batches(present, lambda pair: pair[1], self._batch_key))
        products = self._batch_products(batches, torch.float32)
        out_of_range = [
            i
            for i, (square, dot) in enumerate(products)
            if not (_MIN_SAFE_SQUARE < square < math.inf and math.isfinite(dot))
        ]
        if out_of_range:  # float32 may have underflowed or overflowed
            in_float64 = self._batch_products([batches[i] for i in out_of_range], torch.float64)
            for i, product in zip(out_of_range, in_float64, strict=True):
                products[i] = product
        table = [[0.0] * len(self.counts) for _ in range(2)]
        for batch, (square, dot) in zip(batches, products, strict=True):
            piece = batch[0][0]
            if self._counted[piece.tensor]:
                table[0][piece.block] += square
                table[1][piece.block] += dot
        return self.ranks.all_reduce_sum(np.array(table)).tolist() if self.ranks else table

    def _batch_key(self, pair: PiecePair) -> object:
        """Return a key that is equal for pieces that can be concatenated into one dot product."""
        piece, x, y = pair
        if x.is_cpu:  # on a CPU, concatenating would cost more than it saves
            return piece
        return piece.block, self._counted[piece.tensor], x.dtype, y is None

    def _batch_products(
        self, batches: list[list[PiecePair]], min_dtype: torch.dtype
    ) -> list[tuple[float, float]]:
        """Return `x . x` and `x . y` for each batch. A missing `y` counts as zeros."""
        dots = []
        for batch in batches:
            x = self._compared_values([pair[1] for pair in batch], min_dtype)
            dots.append(x.dot(x))
            if ys := [pair[2] for pair in batch if pair[2] is not None]:
                dots.append(x.dot(self._compared_values(ys, min_dtype)))
        numbers = iter(_read(dots))
        products = []
        for batch in batches:
            square = next(numbers)
            has_y = batch[0][2] is not None
            products.append((square, next(numbers) if has_y else 0.0))
        return products

    def _compared_values(self, tensors: list[Tensor], min_dtype: torch.dtype) -> Tensor:
        """Concatenate and upcast the tensors. For the sign metric, return only their signs."""
        values = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        if values.itemsize < min_dtype.itemsize:
            values = values.to(min_dtype)
        if self.metric == "sign":
            # Adding 0 * x gives NaN for a NaN or an infinity, which sign() would make finite.
            return values.sign().add_(values * 0)
        return values

    def _distance(self, sum_square: float, dot: float, new_square: float, count: int) -> float:
        if self.metric == "l2":  # |mean - new|^2 / (|mean|^2 + |new|^2)
            scale = (sum_square / count + new_square * count) / 2
        elif sum_square == new_square:  # no square roots, so that equal gradients are at exactly 0
            scale = sum_square
        else:
            scale = math.sqrt(sum_square) * math.sqrt(new_square)
        if not scale:
            return 1.0
        return min(max(1 - dot / scale, 0.0), 2.0)

    def _squares_after_adding(
        self,
        sum_squares: list[float],
        dots: list[float],
        new_squares: list[float],
        accepted: list[bool],
    ) -> list[float] | None:
        """Return the new sum's squared norms from |s + g|^2 = s.s + 2 s.g + g.g, without a pass.

        Returns None for the sign metric, or if cancellation would make the formula inaccurate.
        """
        squares = []
        for old, dot, new, is_accepted in zip(
            sum_squares, dots, new_squares, accepted, strict=True
        ):
            if not is_accepted:
                squares.append(old)
            elif self.metric == "sign" or -4 * dot > old + new:
                return None
            else:
                squares.append(old + 2 * dot + new)
        return squares

    def _add(self, gradient: Gradient, values: PieceValues, accepted: list[bool]) -> None:
        for block, is_accepted in enumerate(accepted):
            if is_accepted:
                self.counts[block] += 1
        for tensor, new in enumerate(gradient):  # on every rank, even one that holds none of it
            if new is not None and self.sums[tensor] is None:
                self.sums[tensor] = torch.zeros_like(new, dtype=upcast_dtype(new))
        totals, addends = [], []
        for index, (piece, addend) in enumerate(zip(self.pieces, values, strict=True)):
            flat, total = self.sums[piece.tensor], self._sum_pieces[index]
            if accepted[piece.block] and addend is not None and flat is not None:
                if total is None:
                    total = self._sum_pieces[index] = piece.of(flat)
                totals.append(total)
                addends.append(addend)
        if totals:
            torch._foreach_add_(totals, addends)


def _read(scalars: list[Tensor]) -> list[float]:
    """Return the scalars as floats, waiting for the GPU at most once."""
    if all(scalar.is_cpu for scalar in scalars):
        return [scalar.item() for scalar in scalars]
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).tolist()


def _as_sum_buffer(flat: Tensor) -> Tensor:
    """Reuse `flat` for the sum, but copy it if it is low-precision or a view of a larger bucket."""
    is_view = flat.untyped_storage().nbytes() > flat.nbytes
    return flat.to(upcast_dtype(flat), copy=True) if is_view or flat.itemsize < 4 else flat
