"""Counting this rank's part of a sample, and adding the parts up to one process's counts.

A rank runs the usual counter on its own coordinates, and keeps the sums unscaled. At an exchange
they are added over the ranks, scaled once, and merged into the tally of the whole sample.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Segments, Updates
from ulpfreeze.ranks.collectives import HostGroup, all_gather
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.replay.snapshots import GroupSnapshots
from ulpfreeze.replay.sources import counter_for
from ulpfreeze.replay.tally import LARGEST, Sums, Tally
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory
from ulpfreeze.stream.sampler import SweepSample

_INDEXED = 1 << 16  # coordinates; past this, copying stretch by stretch is as quick, with no index


@dataclass(frozen=True)
class Portion:
    """The stretches of a sample's row that one rank counts, one for each tensor.

    Its own row packs them and ends with a spare zero, so that no rank's is empty.
    """

    start: np.ndarray
    end: np.ndarray

    @property
    def width(self) -> int:
        return int((self.end - self.start).sum())

    def cut(self, row: np.ndarray) -> np.ndarray:
        parts = [row[..., a:b] for a, b in zip(self.start, self.end, strict=True)]
        return np.concatenate([*parts, np.zeros_like(row[..., :1])], axis=-1)

    def paste(self, local: np.ndarray, row: np.ndarray) -> None:
        if self.width <= _INDEXED:  # rank 0 does this for every rank and step
            row[..., self._index] = local[..., :-1]
            return
        for a, b, at in zip(self.start, self.end, self._packed(), strict=True):
            row[..., a:b] = local[..., at : at + b - a]

    def clip(self, segments: Segments) -> tuple[np.ndarray, np.ndarray, Segments]:
        """The segments that overlap it, clipped: indices, starts, and segments of its own row."""
        tensor = np.searchsorted(self.end, segments.start, "right").clip(max=len(self.end) - 1)
        start = np.maximum(segments.start, self.start[tensor])
        length = np.minimum(segments.start + segments.length, self.end[tensor]) - start
        local = start - self.start[tensor] + self._packed()[tensor]
        inside = np.flatnonzero(length > 0)
        clipped = Segments(local, length, np.minimum(segments.row, length))
        return inside, start[inside], clipped.take(inside)

    @cached_property
    def _index(self) -> np.ndarray:
        return np.repeat(self.start - self._packed(), self.end - self.start) + np.arange(self.width)

    def _packed(self) -> np.ndarray:
        return Segments.packed(self.end - self.start).start


@dataclass(frozen=True, eq=False, kw_only=True)
class _ShardGroup(Group):
    """A rank's parts of `sample`'s tensors. Its sums are unscaled, so they add up over ranks."""

    sample: Group
    tensors: np.ndarray  # the indices of `sample`'s tensors that it has, without the spare
    blocks: np.ndarray  # likewise, of `sample`'s parts
    straddling: np.ndarray  # the parts that lie on several ranks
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
        """The moments for `variance`, which squares a straddling block once it is whole."""
        apart = np.append(np.isin(self.blocks, self.straddling), False)
        pieces = np.zeros((len(counts), len(self.straddling)))
        pieces[:, np.searchsorted(self.straddling, self.blocks[apart[:-1]])] = counts[:, apart]
        lengths = np.append(self.sample.parts.length[self.blocks], 0)
        moments = (counts**2 * ~apart, counts * lengths)
        return np.hstack([*(self.widen(self.by_tensor(m)) for m in moments), pieces])

    def widen(self, sums: np.ndarray) -> np.ndarray:
        wide = np.zeros((len(sums), len(self.sample.names)))
        wide[:, self.tensors] = sums[:, :-1]
        return wide

    def estimate(self, sums: np.ndarray) -> np.ndarray:
        whole = self.sample
        return sums / whole.spans.length * whole.sizes if whole.sampled else sums

    def variance(self, counts: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """`sample.sampling_variance`, from the counts and moments of all the ranks."""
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
    """A rank's pieces of the sweep's stretches, with a scale for each."""

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        return (sums * self.scale[:, None]).sum(axis=1, keepdims=True)


class ShardCounter:
    """Takes chunks of this rank's row. After `exchange`, `whole` has every rank's counts."""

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
        # Random bits follow a coordinate's place in the row, so that replay needs the whole row's.
        self._in_place = options.rounding == "stochastic" and isinstance(self.whole, Replay)
        self._spare = max(portion.end[-1], (group.spans.start + group.spans.length)[-1])

        sweep, self._snapshot_blocks = (
            group.sweep_sample(trajectory.size),
            group.snapshot_blocks(len(trajectory.shapes)),
        )
        stretches, sweep_segments = self._clip(sweep.segments)
        scale = np.append(sweep.scale[np.searchsorted(sweep.first, stretches, "right") - 1], 0)
        positions = np.concatenate([at for at, _ in self._snapshot_blocks])
        ones = np.ones_like(positions)
        self._snapshot_columns, snapshot_segments = self._clip(Segments(positions, ones, ones))
        (tensors, spans), (blocks, parts) = self._clip(group.spans), self._clip(group.parts)
        reached = np.concatenate([each.clip(group.parts)[0] for each in portions])
        self._group = _ShardGroup(
            (*(group.names[i] for i in tensors), ""),
            spans.length,
            spans,
            parts,
            np.append(np.searchsorted(blocks, group.first_part[tensors]), len(blocks)),
            sample=group,
            tensors=tensors,
            blocks=blocks,
            straddling=np.flatnonzero(np.bincount(reached) > 1),
            sweep=_ShardSweep(sweep_segments, stretches, scale),
            snapshot_positions=snapshot_segments.start,
        )

    def _clip(self, segments: Segments) -> tuple[np.ndarray, Segments]:
        """The segments that overlap this rank's portion: indices, and local ones with the spare."""
        inside, start, local = self._portion.clip(segments)
        spare = self._spare if self._in_place else self._portion.width
        start = np.append(start if self._in_place else local.start, spare)
        return inside, Segments(start, np.append(local.length, 1), np.append(local.row, 1))

    def add(self, chunk: Chunk) -> None:
        before, after = weights_before(chunk.updates), chunk.updates.after
        if self._in_place:
            rows = np.zeros((2, len(chunk.steps), self._spare + 1), after.dtype)
            self._portion.paste(np.stack([before, after]), rows)
            before, after = rows
        updates = Updates(before, after, self._group.parts)
        self._local.add(replace(chunk, group=self._group, updates=updates))

    def exchange(self, failure: InputError | None) -> InputError | None:
        """Add up the steps since the last exchange. Gives the first failure of any rank."""
        state, self._local.tally = self._local.tally.state(), Tally()
        steps = [(sums.steps[0], sums.steps[-1], len(sums.steps)) for sums in state]
        reports = all_gather((str(failure or ""), steps), self._hosts.group)
        if message := next((message for message, _ in reports if message), None):
            return InputError(message)
        if any(report != reports[0] for report in reports):
            return InputError("the ranks took different steps: call optimizer.step() on them all")
        self.whole.tally.merge(map(self._all_reduce, state))
        return None

    def _all_reduce(self, local: Sums) -> Sums:
        group, all_reduce = self._group, self._hosts.all_reduce
        addends = {
            column: values if column[1] == "variance" else group.widen(values)
            for column, values in local.columns.items()
        }
        largest = addends.pop(LARGEST, None)
        edges = np.cumsum([values.shape[1] for values in addends.values()])[:-1]
        added = np.split(all_reduce(np.hstack(list(addends.values()))), edges, axis=1)
        totals = dict(zip(addends, added, strict=True))
        columns = {
            (fmt, what): group.variance(totals[fmt, "frozen"], values)
            if what == "variance"
            else group.estimate(np.ascontiguousarray(values))
            for (fmt, what), values in totals.items()
        }
        if largest is not None:
            columns[LARGEST] = all_reduce(largest, maximum=True)
        sweep = None if local.sweep is None else all_reduce(local.sweep)
        return Sums(group.sample.names, group.sample.sizes, local.steps, columns, local.lr, sweep)

    def exchange_snapshots(self) -> None:
        """Put together the few weights on which the advice tries its fixes."""
        if isinstance(self.whole, Replay) and isinstance(self._local, Replay) and self.whole.tally:
            (local,), blocks = self._local.snapshots(), self._snapshot_blocks
            width = sum(len(at) for at, _ in blocks)
            weights = np.zeros((2, len(local.steps), width), local.weights.dtype)
            weights[..., self._snapshot_columns] = local.weights[..., :-1]
            names, weights = self._group.sample.names, self._hosts.all_reduce(weights)
            self.whole.merge_snapshots([GroupSnapshots(names, blocks, local.steps, weights)])
