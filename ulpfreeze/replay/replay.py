"""Replaying an fp32 run's updates in short formats."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.formats import Format
from ulpfreeze.kernels import backend, cpu
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import MANTISSAS, Carry, Counts, Rebuild, Updates
from ulpfreeze.replay.copies import copy_of, displacement_products
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.snapshots import GroupSnapshots, SnapshotTaker
from ulpfreeze.replay.tally import IDLE, INTENDED, LARGEST, Analysis, Column, Sums, Tally, summarize
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory
from ulpfreeze.stream.sampler import EXACT_UP_TO, SweepSample
from ulpfreeze.stream.tensor_names import Reason

_MANY_LENGTHS = 8  # from here on, the sweep beats rounding to each


def swept_length(fmt: Format) -> int | None:
    """The mantissa length of a format that the sweep counts as it is."""
    plain = fmt.overflow == "inf" and fmt.subnormals and not (fmt.scaled or fmt.block)
    same_range = (fmt.exponent_bits, fmt.bias, fmt.specials) == (8, 127, "ieee")
    return fmt.mantissa_bits if plain and same_range and fmt.mantissa_bits <= MANTISSAS else None


class Replay:
    """A trajectory's replay so far. A result can be had at any point."""

    def __init__(self, trajectory: Trajectory, options: Options) -> None:
        self.trajectory, self.options, self.tally = trajectory, options, Tally()
        self._backend = backend(options.device)
        lengths = {fmt: bits for fmt in options.formats if (bits := swept_length(fmt))}
        many = len(lengths) >= _MANY_LENGTHS and trajectory.size > EXACT_UP_TO
        self._swept = lengths if many and not (options.carried or options.master) else {}
        self._sweep_samples: dict[Group, SweepSample] = {}
        self._takers: dict[Group, SnapshotTaker] = {}
        self._merged_snapshots: dict[tuple[str, ...], GroupSnapshots] = {}
        self.carries: dict[tuple[int, tuple[str, ...]], dict[Format, Carry]] = {}  # by group
        self._starts: dict[Group, list[np.ndarray]] = {}  # a master's, and then each copy's

    def add(self, chunk: Chunk) -> None:
        group, updates, options = chunk.group, chunk.updates, self.options
        if group not in self._sweep_samples:
            self._sweep_samples[group] = group.sweep_sample(self.trajectory.size)
        sample, swept = self._sweep_samples[group], self._swept if group.complete else {}
        projected = () if options.carried or options.master else options.formats
        direct = [fmt for fmt in projected if fmt not in swept]
        sweep_all = bool(swept) or (group.complete and bool((sample.scale == 1).all()))
        counts = self._backend.count(updates, direct, sweep_all)
        self._check_finite(chunk, counts)

        columns = {IDLE: counts.idle, INTENDED: counts.intended, LARGEST: counts.largest}
        for i, fmt in enumerate(direct):
            columns[fmt.name, "frozen"] = counts.frozen[..., i]
            columns[fmt.name, "applied"] = counts.applied[..., i]
        if swept:
            columns |= self._from_sweep(sample, updates, counts)
        if options.carried:
            columns |= self._carry(chunk)
        if options.master:
            columns |= self._copies(chunk, counts)
        sweep = counts.sweep
        if not sweep_all:
            sweep = sample.by_tensor(cpu.count(sample.narrow(updates), [], True).sweep)
        sweep = sweep.sum(axis=1) if len(group.names) > 1 else sweep[:, 0].copy()
        sums = Sums.of(chunk, columns)
        self.tally.merge([replace(sums, sweep=sweep, sampled_progress=bool(swept))])

        if not isinstance(updates.before, Rebuild):  # a forecast takes its own samples
            if group not in self._takers:
                self._takers[group] = SnapshotTaker(group, len(self.trajectory.shapes))
            self._takers[group].add(chunk)

    def _from_sweep(
        self, sample: SweepSample, updates: Updates, counts: Counts
    ) -> dict[Column, np.ndarray]:
        """Exact frozen counts from the sweep, and the progress from its sample."""
        sampled = cpu.count(sample.narrow(updates), list(self._swept))
        applied = sample.by_tensor(sampled.applied)
        intended = sample.by_tensor(sampled.intended[..., None])
        progress = np.divide(applied, intended, np.full_like(applied, np.nan), where=intended > 0)
        progress[counts.intended == 0] = 0
        columns: dict[Column, np.ndarray] = {}
        for i, (fmt, bits) in enumerate(self._swept.items()):
            columns[fmt.name, "frozen"] = counts.sweep[..., bits - 1]
            columns[fmt.name, "applied"] = progress[..., i] * counts.intended
        return columns

    def _carry(self, chunk: Chunk) -> dict[Column, np.ndarray]:
        group, updates, options = chunk.group, chunk.updates, self.options
        carries = self.carries.pop((group.index, group.names), None) or {
            fmt: Carry(updates.after[0], options.rounding, options.seed, group.index)
            for fmt in options.formats
        }
        for carry in carries.values():
            carry.ends = chunk.last
        if not chunk.last:
            self.carries[group.index, group.names] = carries
        return {
            (fmt.name, what): values
            for fmt, carry in carries.items()
            for what, values in vars(self._backend.replay(updates, fmt, carry)).items()
        }

    def _copies(self, chunk: Chunk, counts: Counts) -> dict[Column, np.ndarray]:
        """The master loses nothing, so only what is idle counts as frozen."""
        group, updates, formats = chunk.group, chunk.updates, self.options.formats
        parts, before = updates.segments, weights_before(updates)
        starts = self._starts.pop(group, None) or [before[0].copy()]
        columns: dict[Column, np.ndarray] = {}
        for i, fmt in enumerate(formats, 1):
            old, new = (copy_of(w, fmt, parts, updates.tensor_max) for w in (before, updates.after))
            starts += [old[0].copy()] * (len(starts) == i)
            each = displacement_products(updates.after - starts[0], new - starts[i]) | {
                "changed": old != new
            }
            columns |= {(fmt.name, what): parts.sums(values) for what, values in each.items()}
            columns |= {(fmt.name, "frozen"): counts.idle, (fmt.name, "applied"): counts.intended}
        if not chunk.last:
            self._starts[group] = starts
        return columns

    def _check_finite(self, chunk: Chunk, counts: Counts) -> None:
        finite = np.isfinite(counts.largest + counts.intended)
        if finite.all():
            return
        t, part = np.argwhere(~finite)[0]
        name = chunk.group.names[np.searchsorted(chunk.group.first_part, part, "right") - 1]
        span, step = chunk.updates.segments.span(part), int(chunk.steps[t])
        if np.isfinite(chunk.updates.after[t, span]).all():
            if np.isfinite(weights_before(chunk.updates)[t, span]).all():
                raise InputError(
                    f"{self.trajectory.where(step)}: the update of {name!r} overflows; the run has "
                    "diverged, so use the steps before it"
                )
            step -= isinstance(chunk.updates.before, np.ndarray)
        raise InputError(
            f"{self.trajectory.where(step)}: {name!r} holds NaN or infinity; use the steps before "
            "the run diverged, or exclude the tensor if it is no weight"
        )

    def snapshots(self) -> list[GroupSnapshots]:
        return [*self._merged_snapshots.values(), *(t.state() for t in self._takers.values())]

    def merge_snapshots(self, snapshots: Iterable[GroupSnapshots]) -> None:
        """Take those of another process, in place of any earlier ones of the same tensors."""
        self._merged_snapshots |= {group.names: group for group in snapshots}

    def latest(self) -> dict[str, float]:
        """The last step's figures, over the tensors that have been trained so far."""
        step, size, sums = self.tally.latest()
        figures = {"step": step, "idle_share": sums[IDLE] / size}
        for name in (fmt.name for fmt in self.options.formats):
            figures[f"{name}/frozen_share"] = sums[name, "frozen"] / size
            if self.options.rounding != "nearest":
                figures[f"{name}/unchanged_share"] = sums[name, "unchanged"] / size
            if self.options.master:
                figures[f"{name}/changed_share"] = sums[name, "changed"] / size
            elif sums[INTENDED]:
                figures[f"{name}/progress"] = sums[name, "applied"] / sums[INTENDED]
        return figures

    def covers(self, options: Options) -> bool:
        """Whether what was counted answers `options`."""
        counted = self.options
        same = (counted.carried, counted.rounding) == (options.carried, options.rounding)
        same_draw = counted.seed == options.seed or counted.rounding != "stochastic"
        same &= counted.master == options.master
        return same and same_draw and set(options.formats) <= set(counted.formats)

    def result(self, options: Options) -> Analysis:
        trajectory, counted = self.trajectory, self.tally.totals(self.trajectory.shapes)
        totals, untrained = counted.without_untrained(Reason.NOT_TRAINED)
        size, active, threshold = int(totals.sizes.sum()), totals.active(), options.threshold
        assert totals.sweep is not None
        # Untrained tensors are frozen at every length, and are no part of the total.
        sweep = (totals.sweep[active] - (trajectory.size - size)) / size
        steps = totals.steps[active]
        by_mantissa = [freeze.freeze_step(steps, share, threshold) for share in sweep.T]
        prediction = Prediction(
            evidence="every-step",
            method="carried" if options.carried else "projected",
            rounding=options.rounding,
            threshold=threshold,
            parameters=size,
            formats=replayed_shares(totals, options),
            shortest_mantissa=freeze.shortest_mantissa(by_mantissa),
            mantissa_freeze_steps=by_mantissa,
            sampled=totals.sampled,
            mantissa_sampled=totals.sampled or trajectory.size > EXACT_UP_TO,
            lr=totals.lr,
            left_out=trajectory.left_out | untrained,
            notes=[*trajectory.notes, *_notes(totals, options)],
        )
        for result in prediction.values() if options.rounding == "nearest" else ():
            share, interval = result.frozen_share[active], result.freeze_interval
            result.likely_freeze_step = freeze.likely_freeze_step(steps, share, threshold, interval)
        largest = counted.largest()
        groups = (group.by_tensor(largest) for group in self.snapshots())
        return Analysis(
            prediction,
            {name: s for group in groups for name, s in group.items()},
            footprint=trajectory.footprint,
        )


def replayed_shares(totals: Sums, options: Options) -> dict[str, FormatResult]:
    rounding, threshold, margin = options.rounding, options.threshold, freeze.REPLAY_MARGIN
    names = (fmt.name for fmt in options.formats)
    return {name: summarize(totals, name, rounding, threshold, margin) for name in names}


def overflow_notes(
    largest: dict[str, float], formats: Iterable[Format], with_policy: bool
) -> Iterator[str]:
    """For each unscaled format whose largest value some tensors pass, or that is usually scaled."""
    for fmt in formats:
        if fmt.name == "nvfp4":
            yield "Plain nvfp4 has no scale for the tensor. NVIDIA's has one: see nvfp4:scaled."
        names = [name for name, value in largest.items() if value > fmt.largest]
        if names and not (fmt.scaled or fmt.block):
            policy = f" (overflow: {fmt.overflow})" if with_policy else ""
            yield (
                f"{fmt.name} is too narrow: weights of {abbreviate_names(names, 1)} pass its "
                f"largest value, {fmt.largest:g}{policy}. Whatever the shares say, such a run "
                "needs a scale or more exponent bits."
                + " torch 2.13 casts as e4m3:saturate does."
                * (fmt.name == "e4m3")
            )


def _notes(totals: Sums, options: Options) -> Iterator[str]:
    if totals.sampled_progress:
        yield (
            "With this many mantissa lengths, frozen shares are exact but delivered progress "
            f"comes from a sample. Ask for under {_MANY_LENGTHS} to have it exact."
        )
    yield from overflow_notes(totals.largest(), options.formats, with_policy=True)
    if missing := np.ptp(totals.steps) + 1 - len(totals.steps):
        yield f"{missing:,} steps within the run were not recorded."
