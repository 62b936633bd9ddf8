"""Replaying a stream, and keeping only its sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels import backend, cpu
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Carry, Counts, Rebuild, Updates
from ulpfreeze.replay.mantissas import EXACT_UP_TO, Runs, swept_length
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.snapshots import Snapshots, SnapshotTaker
from ulpfreeze.replay.summary import Totals
from ulpfreeze.stream.chunks import Chunk, Group

_MANY_LENGTHS = 8  # from here on, the sweep beats rounding to each
Column = tuple[str | None, str]  # a format's name, or None for all, and the sum's


class Tally:
    """The sums of one trajectory, chunk by chunk. `size` is the model's."""

    def __init__(self, options: Options, size: int, where: Callable[[int], str]) -> None:
        self.options, self._size, self._where = options, size, where
        self._backend = backend(options.device)
        lengths = {f: m for f in options.formats if (m := swept_length(f))}
        many = len(lengths) >= _MANY_LENGTHS and size > EXACT_UP_TO and not options.carried
        self._lengths = lengths if many else {}
        self._groups: dict[Group, _GroupSums] = {}
        self.notes: list[str] = []

    def add(self, chunk: Chunk) -> None:
        group, updates = chunk.group, chunk.updates
        if group not in self._groups:
            self._groups[group] = _GroupSums(group, Runs.of(group, self._size))
        sums, options = self._groups[group], self.options
        swept = {} if group.sampled else self._lengths
        direct = [] if options.carried else [f for f in options.formats if f not in swept]
        whole_sweep = bool(swept) or (not group.sampled and bool((sums.runs.scale == 1).all()))

        counts = self._backend.count(updates, direct, whole_sweep)
        self._check(chunk, counts)
        sums.put(None, "idle", counts.idle)
        sums.trained |= (sums.columns[None, "idle"][-1] < group.sizes).any(axis=0)
        sums.put(None, "intended", counts.intended)
        sums.largest.append(np.maximum.reduceat(counts.largest, group.first_part, axis=1))
        for i, fmt in enumerate(direct):
            sums.put(fmt.name, "frozen", counts.frozen[..., i])
            sums.put(fmt.name, "applied", counts.applied[..., i])
        if swept:
            self._add_swept(sums, updates, counts, swept)
        if options.carried:
            self._add_carried(sums, updates)
        if whole_sweep:
            sweep = counts.sweep
        else:
            sweep = sums.runs.by_tensor(cpu.count(sums.runs.narrow(updates), [], True).sweep)
        sums.sweep.append(sweep.sum(axis=1) if len(group.names) > 1 else sweep[:, 0].copy())
        sums.steps.append(chunk.steps)
        if chunk.lr is not None:
            sums.lr.append(chunk.lr)
        if not isinstance(updates.before, Rebuild):  # a forecast takes its own samples
            sums.snapshots.add(chunk)
        if chunk.last:
            sums.carries.clear()

    def _add_swept(
        self, sums: _GroupSums, updates: Updates, counts: Counts, lengths: dict[Format, int]
    ) -> None:
        few = cpu.count(sums.runs.narrow(updates), list(lengths))
        applied = sums.runs.by_tensor(few.applied)
        intended = sums.runs.by_tensor(few.intended[..., None])
        progress = np.divide(applied, intended, np.full_like(applied, np.nan), where=intended > 0)
        progress[counts.intended == 0] = 0
        for i, (fmt, length) in enumerate(lengths.items()):
            sums.put(fmt.name, "frozen", counts.sweep[..., length - 1])
            sums.put(fmt.name, "applied", progress[..., i] * counts.intended)
        self.notes = [
            "With this many mantissa lengths, frozen shares are exact but delivered progress "
            f"comes from a sample. Ask for under {_MANY_LENGTHS} to have it exact."
        ]

    def _add_carried(self, sums: _GroupSums, updates: Updates) -> None:
        options = self.options
        for fmt in options.formats:
            if fmt not in sums.carries:
                index = list(self._groups).index(sums.group)
                sums.carries[fmt] = Carry(updates.after[0], options.rounding, options.seed, index)
            for name, values in vars(cpu.replay(updates, fmt, sums.carries[fmt])).items():
                sums.put(fmt.name, name, values)

    def _check(self, chunk: Chunk, counts: Counts) -> None:
        finite = np.isfinite(counts.largest + counts.intended)
        if finite.all():
            return
        t, part = np.argwhere(~finite)[0]
        name = chunk.group.names[np.searchsorted(chunk.group.first_part, part, "right") - 1]
        parts = chunk.updates.segments
        span = slice(parts.start[part], parts.start[part] + parts.length[part])
        step = int(chunk.steps[t])
        if np.isfinite(chunk.updates.after[t, span]).all():
            if np.isfinite(weights_before(chunk.updates)[t, span]).all():
                raise InputError(
                    f"{self._where(step)}: the update of {name!r} overflows; the run has diverged, "
                    "so use the steps before it"
                )
            step -= isinstance(chunk.updates.before, np.ndarray)
        raise InputError(
            f"{self._where(step)}: {name!r} holds NaN or infinity; use the steps before the run "
            "diverged, or exclude the tensor if it is no weight"
        )

    def totals(self, order: list[str]) -> Totals:
        """The sums so far, with the tensors in `order`."""
        groups = list(self._groups.values())
        names = [name for sums in groups for name in sums.group.names]
        position = {name: i for i, name in enumerate(names)}
        picked = [position[name] for name in order] if order != names else slice(None)
        columns: dict[str | None, dict[str, np.ndarray]] = defaultdict(dict)
        for column in groups[0].columns:
            joined = _join([_join(sums.columns[column], 0) for sums in groups], 1)
            columns[column[0]][column[1]] = joined[:, picked]
        return Totals(
            _join(groups[0].steps, 0),
            order,
            _join([sums.group.sizes for sums in groups], 0)[picked],
            columns[None]["idle"],
            columns[None]["intended"],
            {fmt.name: columns[fmt.name] for fmt in self.options.formats},
            _join(groups[0].lr, 0) if groups[0].lr else None,
        )

    def latest(self) -> dict[str, float]:
        """The last step's figures for a stream of one group, over the tensors trained so far."""
        (sums,) = self._groups.values()
        trained = sums.trained if sums.trained.any() else slice(None)
        last = {key: float(parts[-1][-1, trained].sum()) for key, parts in sums.columns.items()}
        size, intended = int(sums.group.sizes[trained].sum()), last[None, "intended"]
        figures = {"step": int(sums.steps[-1][-1]), "idle_share": last[None, "idle"] / size}
        for name in (fmt.name for fmt in self.options.formats):
            figures[f"{name}/frozen_share"] = last[name, "frozen"] / size
            if self.options.rounding != "nearest":
                figures[f"{name}/unchanged_share"] = last[name, "unchanged"] / size
            if intended:
                figures[f"{name}/progress"] = last[name, "applied"] / intended
        return figures

    def sweep(self) -> np.ndarray:
        """The frozen counts of all tensors together, (steps, mantissas)."""
        return sum(_join(sums.sweep, 0) for sums in self._groups.values())  # type: ignore[return-value]

    def largest(self) -> dict[str, np.ndarray]:
        """Each tensor's largest magnitude after each step."""
        return {
            name: column
            for sums in self._groups.values()
            for name, column in zip(sums.group.names, _join(sums.largest, 0).T, strict=True)
        }

    def snapshots(self) -> dict[str, Snapshots]:
        largest = {name: float(values.max()) for name, values in self.largest().items()}
        taken = (sums.snapshots.taken(largest) for sums in self._groups.values())
        return {name: snapshots for group in taken for name, snapshots in group.items()}


def _join(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


class _GroupSums:
    def __init__(self, group: Group, runs: Runs) -> None:
        self.group, self.runs = group, runs
        self.columns: dict[Column, list[np.ndarray]] = defaultdict(list)
        self.steps: list[np.ndarray] = []
        self.lr: list[np.ndarray] = []
        self.largest: list[np.ndarray] = []
        self.sweep: list[np.ndarray] = []
        self.trained = np.zeros(len(group.names), bool)
        self.carries: dict[Format, Carry] = {}
        self.snapshots = SnapshotTaker(group)

    def put(self, fmt: str | None, name: str, values: np.ndarray) -> None:
        self.columns[fmt, name].append(self.group.by_tensor(values))
        if name == "frozen" and self.group.sampled:
            self.columns[fmt, "variance"].append(self.group.sampling_variance(values))
