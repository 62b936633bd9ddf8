"""Counting a sharded sample on each rank, and adding the counts up to what one process would get.

A sample's row is the flat array of all its weights at one step. Each rank runs the ordinary counter
on its own portion of the row, and keeps the sums unscaled. `ShardCounter.exchange` adds them over
the ranks, scales them up to the whole tensors once, and merges them into the whole sample's tally.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Segments, Updates
from ulpfreeze.ranks.collectives import HostGroup, all_gather
from ulpfreeze.replay.audit import Audit
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.replay.snapshots import GroupSnapshots
from ulpfreeze.replay.sources import counter_for
from ulpfreeze.replay.tally import LARGEST, Sums, Tally
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory
from ulpfreeze.stream.sampler import SweepSample

# For a wider portion, copying range by range is as fast, and needs no index array.
_MAX_INDEXED_WIDTH = 1 << 16


@dataclass(frozen=True)
class Portion:
    """The ranges of a sample's row that one rank counts, one for each tensor.

    The rank's local row is these ranges concatenated, and then one zero of padding, so that no
    rank's row is empty.
    """

    start: np.ndarray
    end: np.ndarray

    @property
    def width(self) -> int:
        return int((self.end - self.start).sum())

    def cut(self, row: np.ndarray) -> np.ndarray:
        """Return the local row, given the whole sample's."""
        ranges = [row[..., a:b] for a, b in zip(self.start, self.end, strict=True)]
        return np.concatenate([*ranges, np.zeros_like(row[..., :1])], axis=-1)

    def paste(self, local: np.ndarray, row: np.ndarray) -> None:
        """Write the `local` row into its places in the whole sample's `row`."""
        if self.width <= _MAX_INDEXED_WIDTH:  # rank 0 does this for every rank and step
            row[..., self._index] = local[..., :-1]
            return
        for a, b, at in zip(self.start, self.end, self._local_starts(), strict=True):
            row[..., a:b] = local[..., at : at + b - a]

    def clip(self, segments: Segments) -> tuple[np.ndarray, np.ndarray, Segments]:
        """Clip segments of the whole row to this portion, and drop those outside it.

        Returns their indices, their starts in the whole row, and their segments in the local row.
        """
        tensor = np.searchsorted(self.end, segments.start, "right").clip(max=len(self.end) - 1)
        start = np.maximum(segments.start, self.start[tensor])
        length = np.minimum(segments.start + segments.length, self.end[tensor]) - start
        local = start - self.start[tensor] + self._local_starts()[tensor]
        overlapping = np.flatnonzero(length > 0)
        clipped = Segments(local, length, np.minimum(segments.row, length))
        return overlapping, start[overlapping], clipped.take(overlapping)

    @cached_property
    def _index(self) -> np.ndarray:
        offsets = np.repeat(self.start - self._local_starts(), self.end - self.start)
        return offsets + np.arange(self.width)

    def _local_starts(self) -> np.ndarray:
        return Segments.packed(self.end - self.start).start


@dataclass(frozen=True, eq=False, kw_only=True)
class _ShardGroup(Group):
    """One rank's shards of `sample`'s tensors. Its sums are unscaled, so they add up over ranks."""

    sample: Group
    tensors: np.ndarray  # the indices of `sample`'s tensors that this rank has, without the padding
    blocks: np.ndarray  # the indices of the sampled blocks (`sample.parts`) that this rank has
    straddling: np.ndarray  # the indices of the blocks that are split between ranks
    sweep: SweepSample
    snapshot_positions: np.ndarray

    @property
    def sampled(self) -> bool:  # type: ignore[override]
        return self.sample.sampled

    @property
    def complete(self) -> bool:
        return False

    def sweep_sample(self, model_size: int) -> SweepSample:
        return self.sweep

    def snapshot_blocks(self, tensors: int) -> list[tuple[np.ndarray, int]]:
        return [(self.snapshot_positions, 1)]

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        return np.add.reduceat(sums, self.first_part, axis=1)

    def sampling_variance(self, counts: np.ndarray) -> np.ndarray:
        """Return the terms that `variance` needs, once they are added up over the ranks.

        The count of a block that is split between ranks is kept separate, to be squared when whole.
        """
        is_straddling = np.append(np.isin(self.blocks, self.straddling), False)
        pieces = np.zeros((len(counts), len(self.straddling)))
        columns = np.searchsorted(self.straddling, self.blocks[is_straddling[:-1]])
        pieces[:, columns] = counts[:, is_straddling]
        lengths = np.append(self.sample.parts.length[self.blocks], 0)
        moments = (counts**2 * ~is_straddling, counts * lengths)
        return np.hstack([*(self.to_all_tensors(self.by_tensor(m)) for m in moments), pieces])

    def to_all_tensors(self, sums: np.ndarray) -> np.ndarray:
        """Give `sums` a column for every tensor of the sample, with zeros for those not here."""
        table = np.zeros((len(sums), len(self.sample.names)))
        table[:, self.tensors] = sums[:, :-1]
        return table

    def estimate(self, sums: np.ndarray) -> np.ndarray:
        """Scale the sums of a sample up to estimates for the whole tensors."""
        whole = self.sample
        return sums / whole.spans.length * whole.sizes if whole.sampled else sums

    def variance(self, counts: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Return `sample.sampling_variance`, from the counts and moments summed over the ranks."""
        whole, n = self.sample, len(self.sample.names)
        squares, products, pieces = np.split(moments, [n, 2 * n], axis=1)
        owners = np.searchsorted(whole.first_part, self.straddling, "right") - 1
        np.add.at(squares.T, owners, pieces.T**2)
        share, fraction = counts / whole.spans.length, whole.spans.length / whole.sizes
        lengths = np.add.reduceat(whole.parts.length.astype(float) ** 2, whole.first_part)
        spread = np.maximum(squares - 2 * share * products + share**2 * lengths, 0)
        blocks = whole.part_counts
        return spread * blocks / np.maximum(blocks - 1, 1) * (1 - fraction) / fraction**2


class _ShardSweep(SweepSample):
    """One rank's pieces of the sample for the mantissa sweep, with a scale for each piece."""

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        return (sums * self.scale[:, None]).sum(axis=1, keepdims=True)


class ShardCounter:
    """Counts chunks of this rank's local row. After `exchange`, `whole` has all ranks' counts."""

    def __init__(
        self,
        hosts: HostGroup,
        trajectory: Trajectory,
        group: Group,
        portions: list[Portion],
        portion: Portion,
        options: Options,
    ) -> None:
        self.whole, self._local = counter_for(trajectory, options), counter_for(trajectory, options)
        self._hosts, self._portion = hosts, portion
        self._meter = None
        if isinstance(self.whole, Audit) and isinstance(self._local, Audit):
            self._meter, self._local.meter = self.whole.meter, None  # it needs whole tensors
        self._for_the_meter: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        # Stochastic rounding's bits depend on a weight's position in the whole row, so keep that.
        self._keeps_positions = options.rounding == "stochastic" and isinstance(self.whole, Replay)
        self._padding_position = max(portion.end[-1], (group.spans.start + group.spans.length)[-1])

        sweep = group.sweep_sample(trajectory.size)
        self._snapshot_blocks = group.snapshot_blocks(len(trajectory.shapes))
        sweep_indices, sweep_segments = self._clip(sweep.segments)
        scale = np.append(sweep.scale[np.searchsorted(sweep.first, sweep_indices, "right") - 1], 0)
        positions = np.concatenate([at for at, _ in self._snapshot_blocks])
        ones = np.ones_like(positions)
        self._snapshot_columns, snapshot_segments = self._clip(Segments(positions, ones, ones))
        tensors, spans = self._clip(group.spans)
        blocks, parts = self._clip(group.parts)
        blocks_of_all_ranks = np.concatenate(
            [rank_portion.clip(group.parts)[0] for rank_portion in portions]
        )
        self._group = _ShardGroup(
            (*(group.names[i] for i in tensors), ""),
            spans.length,
            spans,
            parts,
            np.append(np.searchsorted(blocks, group.first_part[tensors]), len(blocks)),
            sample=group,
            tensors=tensors,
            blocks=blocks,
            straddling=np.flatnonzero(np.bincount(blocks_of_all_ranks) > 1),
            sweep=_ShardSweep(sweep_segments, sweep_indices, scale),
            snapshot_positions=snapshot_segments.start,
        )

    def _clip(self, segments: Segments) -> tuple[np.ndarray, Segments]:
        """Return the indices of the segments on this rank, and those segments plus the padding."""
        overlapping, start, local = self._portion.clip(segments)
        padding = self._padding_position if self._keeps_positions else self._portion.width
        start = np.append(start if self._keeps_positions else local.start, padding)
        return overlapping, Segments(start, np.append(local.length, 1), np.append(local.row, 1))

    def add(self, chunk: Chunk) -> None:
        before, after = weights_before(chunk.updates), chunk.updates.after
        if self._meter and (wanted := self._meter.wanted(len(chunk.steps))).any():
            assert chunk.lr is not None and chunk.has_gradient is not None
            values = np.stack([x[wanted] for x in (before, after, chunk.has_gradient)])
            self._for_the_meter.append((chunk.steps[wanted], chunk.lr[wanted], values))
        if self._keeps_positions:
            rows = np.zeros((2, len(chunk.steps), self._padding_position + 1), after.dtype)
            self._portion.paste(np.stack([before, after]), rows)
            before, after = rows
        updates = Updates(before, after, self._group.parts)
        self._local.add(replace(chunk, group=self._group, updates=updates))

    def exchange(self, failure: InputError | None) -> InputError | None:
        """Add up the steps since the last exchange. Returns the first failure of any rank."""
        state, self._local.tally = self._local.tally.state(), Tally()
        for_the_meter, self._for_the_meter = self._for_the_meter, []
        taken = [(sums.steps[0], sums.steps[-1], len(sums.steps)) for sums in state]
        reports = all_gather((str(failure or ""), taken), self._hosts.group)
        if message := next((message for message, _ in reports if message), None):
            return InputError(message)
        if any(report != reports[0] for report in reports):
            return InputError("the ranks took different steps: call optimizer.step() on them all")
        self.whole.tally.merge(map(self._all_reduce, state))
        if self._meter and for_the_meter:
            steps, lrs, local = zip(*for_the_meter, strict=True)
            values = np.concatenate(local, axis=1)
            rows = np.zeros((*values.shape[:2], self._padding_position + 1), values.dtype)
            self._portion.paste(values, rows)
            whole = self._hosts.all_reduce(rows)
            self._meter.add_rows(
                self._group.sample, np.concatenate(steps), np.concatenate(lrs), *whole
            )
        return None

    def _all_reduce(self, local: Sums) -> Sums:
        group, all_reduce = self._group, self._hosts.all_reduce
        addends = {
            column: values if column[1] == "variance" else group.to_all_tensors(values)
            for column, values in local.columns.items()
        }
        largest = addends.pop(LARGEST, None)
        edges = np.cumsum([values.shape[1] for values in addends.values()])[:-1]
        added = np.split(all_reduce(np.hstack(list(addends.values()))), edges, axis=1)
        totals = dict(zip(addends, added, strict=True))
        columns = {}
        for (fmt, quantity), values in totals.items():
            if quantity == "variance":
                columns[fmt, quantity] = group.variance(totals[fmt, "frozen"], values)
            else:
                columns[fmt, quantity] = group.estimate(np.ascontiguousarray(values))
        if largest is not None:
            columns[LARGEST] = all_reduce(largest, maximum=True)
        sweep = None if local.sweep is None else all_reduce(local.sweep)
        return Sums(group.sample.names, group.sample.sizes, local.steps, columns, local.lr, sweep)

    def exchange_snapshots(self) -> None:
        """Gather from all the ranks the few weights on which the advice evaluates its fixes."""
        if isinstance(self.whole, Replay) and isinstance(self._local, Replay) and self.whole.tally:
            (local,), blocks = self._local.snapshots(), self._snapshot_blocks
            width = sum(len(at) for at, _ in blocks)
            weights = np.zeros((2, len(local.steps), width), local.weights.dtype)
            weights[..., self._snapshot_columns] = local.weights[..., :-1]
            names, weights = self._group.sample.names, self._hosts.all_reduce(weights)
            self.whole.merge_snapshots([GroupSnapshots(names, blocks, local.steps, weights)])
