"""Counting this rank's part of a sample, and adding the parts up to one process's counts.

A rank runs the usual counter on its own coordinates, and keeps the sums unscaled. At an exchange
they are added over the ranks, scaled once, and appended to a counter for the whole sample.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ulpfreeze.api.predict import counter_for
from ulpfreeze.errors import InputError
from ulpfreeze.kernels.types import Segments, Updates
from ulpfreeze.ranks.collectives import Hosts
from ulpfreeze.replay.mantissas import Runs
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.replay.tally import _GroupSums
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory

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

    def paste(self, own: np.ndarray, row: np.ndarray) -> None:
        if self.width <= _INDEXED:  # rank 0 does this for every rank and step
            row[..., self._index] = own[..., :-1]
            return
        for a, b, at in zip(self.start, self.end, self._packed(), strict=True):
            row[..., a:b] = own[..., at : at + b - a]

    def clip(self, segments: Segments) -> tuple[np.ndarray, np.ndarray, Segments]:
        """Which segments reach into it, and those clipped: their starts, and them in its row."""
        tensor = np.searchsorted(self.end, segments.start, "right").clip(max=len(self.end) - 1)
        start = np.maximum(segments.start, self.start[tensor])
        length = np.minimum(segments.start + segments.length, self.end[tensor]) - start
        own = start - self.start[tensor] + self._packed()[tensor]
        held = np.flatnonzero(length > 0)
        return held, start[held], Segments(own, length, np.minimum(segments.row, length)).take(held)

    @cached_property
    def _index(self) -> np.ndarray:
        return np.repeat(self.start - self._packed(), self.end - self.start) + np.arange(self.width)

    def _packed(self) -> np.ndarray:
        return Segments.packed(self.end - self.start).start


@dataclass(frozen=True, eq=False)
class _OwnGroup(Group):
    """A rank's parts of `sample`'s tensors. What it gives for the counter to keep adds up."""

    sample: Group
    tensors: np.ndarray  # which of the whole's it has, without the spare
    blocks: np.ndarray  # likewise, of the whole's parts
    straddling: np.ndarray  # the whole's parts that lie on several ranks

    @property
    def sampled(self) -> bool:  # type: ignore[override]
        return self.sample.sampled

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        return np.add.reduceat(sums, self.first_part, axis=1)

    def sampling_variance(self, counts: np.ndarray) -> np.ndarray:
        """The moments that give it. A straddling block is squared only once it is whole."""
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
        share, seen = counts / whole.spans.length, whole.spans.length / whole.sizes
        lengths = np.add.reduceat(whole.parts.length.astype(float) ** 2, whole.first_part)
        spread = np.maximum(squares - 2 * share * products + share**2 * lengths, 0)
        blocks = np.diff(whole.first_part, append=len(whole.parts))
        return spread * blocks / np.maximum(blocks - 1, 1) * (1 - seen) / seen**2


class _OwnRuns(Runs):
    """A rank's pieces of the sweep's stretches, with a scale for each."""

    def by_tensor(self, sums: np.ndarray) -> np.ndarray:
        return (sums * self.scale[:, None]).sum(axis=1, keepdims=True)


class ShardCounter:
    """Takes chunks of this rank's row. After `exchange`, `whole` has every rank's counts."""

    def __init__(
        self,
        hosts: Hosts,
        trajectory: Trajectory,
        group: Group,
        portions: list[Portion],
        own: Portion,
        options: Options,
    ) -> None:
        self.whole, self._hosts, self._portion = counter_for(trajectory, options), hosts, own
        self._own: Any = counter_for(trajectory, options)
        # Random bits follow a coordinate's place in the row, so that replay needs the whole row's.
        random = options.rounding == "stochastic" and isinstance(self.whole, Replay)
        self._spare = max(own.end[-1], (group.spans.start + group.spans.length)[-1])
        self._in_place, self._steps = random, list[int]()
        tensors, spans = self._clip(group.spans)
        blocks, parts = self._clip(group.parts)
        reached = np.concatenate([portion.clip(group.parts)[0] for portion in portions])
        self._group = _OwnGroup(
            (*(group.names[i] for i in tensors), ""),
            spans.length,
            spans,
            parts,
            np.append(np.searchsorted(blocks, group.first_part[tensors]), len(blocks)),
            group,
            tensors,
            blocks,
            np.flatnonzero(np.bincount(reached) > 1),
        )
        if isinstance(self.whole, Replay):
            self._share_out(self.whole, trajectory.size)

    def _clip(self, segments: Segments) -> tuple[np.ndarray, Segments]:
        held, start, own = self._portion.clip(segments)
        spare = self._spare if self._in_place else self._portion.width
        start = np.append(start if self._in_place else own.start, spare)
        return held, Segments(start, np.append(own.length, 1), np.append(own.row, 1))

    def _share_out(self, whole: Replay, size: int) -> None:
        """Take this rank's part of the coordinates that the sweep and the advice look at."""
        group = self._group.sample
        runs = Runs.of(group, size)
        self._sums = whole.tally._groups[group] = _GroupSums(group, runs)
        held, segments = self._clip(runs.segments)
        scale = np.append(runs.scale[np.searchsorted(runs.first, held, "right") - 1], 0)
        self._own_sums = _GroupSums(self._group, _OwnRuns(segments, held, scale))
        self._own.tally._groups[self._group], self._own.tally._lengths = self._own_sums, {}
        taker = self._own_sums.snapshots = copy.deepcopy(self._sums.snapshots)
        ones = np.ones_like(taker._positions)
        self._watched, own = self._clip(Segments(taker._positions, ones, ones))
        taker._positions = own.start

    def add(self, chunk: Chunk) -> None:
        rows: Any = chunk.updates.before, chunk.updates.after
        if self._in_place:
            wide = np.zeros((2, len(chunk.steps), self._spare + 1), rows[1].dtype)
            self._portion.paste(np.stack(rows), wide)
            rows = wide
        updates = Updates(rows[0], rows[1], self._group.parts)
        self._own.add(replace(chunk, group=self._group, updates=updates))
        self._steps += chunk.steps.tolist()

    def exchange(self, failure: InputError | None) -> InputError | None:
        """Add up the steps since the last exchange. Gives the first failure of any rank."""
        steps, self._steps = self._steps, []
        said = self._hosts.gather([failure and str(failure), steps[:1], steps[-1:], len(steps)])
        if refusal := next((text for text, *_ in said if text), None):
            return InputError(refusal)
        if any(other != said[0] for other in said):
            return InputError("the ranks took different steps: call optimizer.step() on them all")
        if steps and isinstance(self.whole, Replay):
            self._merge_replay(self.whole)
        elif steps:
            self._merge_measurement(self.whole)
        return None

    def _add_up(self, columns: dict[Any, list[np.ndarray]], sampled: str) -> dict[Any, np.ndarray]:
        """The whole tensors' sums. A `variance` is that of the column `sampled` beside it."""

        def beside(key: Any) -> Any:
            if key == "variance":
                return sampled
            return (key[0], sampled) if key[1:] == ("variance",) else None

        group, own = self._group, {key: _drain(parts) for key, parts in columns.items()}
        wide = [values if beside(key) else group.widen(values) for key, values in own.items()]
        edges = np.cumsum([values.shape[1] for values in wide])[:-1]
        added = np.split(self._hosts.add_up(np.hstack(wide)), edges, axis=1)
        sums = dict(zip(own, added, strict=True))
        return {
            key: group.variance(sums[beside(key)], values)
            if beside(key)
            else group.estimate(np.ascontiguousarray(values))
            for key, values in sums.items()
        }

    def _merge_replay(self, whole: Any) -> None:
        own, sums, group = self._own_sums, self._sums, self._group
        for key, values in self._add_up(own.columns, "frozen").items():
            sums.columns[key].append(values)
        sums.trained |= (sums.columns[None, "idle"][-1] < group.sample.sizes).any(axis=0)
        sums.sweep.append(self._hosts.add_up(_drain(own.sweep)))
        sums.largest.append(self._hosts.add_up(group.widen(_drain(own.largest)), largest=True))
        sums.steps.append(_drain(own.steps))
        sums.lr.append(_drain(own.lr))
        whole.started, whole._sampled = True, group.sampled

    def _merge_measurement(self, whole: Any) -> None:
        own, group = dict(self._own._columns[self._group]), self._group.sample
        new = {name: _drain(own.pop(name)) for name in ("steps", "lr")}
        new |= self._add_up(own, "unchanged")
        columns = whole._columns.setdefault(group, {})
        for name, values in new.items():
            columns.setdefault(name, []).append(values)
        active = (new["idle"] < group.sizes).any(axis=0)
        whole._trained[group] = active | whole._trained.get(group, False)

    def exchange_snapshots(self) -> None:
        """Put together the few weights on which the advice tries its fixes."""
        if not (isinstance(self.whole, Replay) and self.whole.started):
            return
        kept, taker = self._own_sums.snapshots._kept, self._sums.snapshots
        own = np.stack([pair for _, pair in kept.values()])
        pairs = np.zeros((*own.shape[:2], len(taker._positions)), own.dtype)
        pairs[..., self._watched] = own[..., :-1]
        pairs = self._hosts.add_up(pairs)
        taker._kept = {i: (kept[i][0], pair) for i, pair in zip(kept, pairs, strict=True)}


def _drain(parts: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(parts)
    parts.clear()
    return joined
