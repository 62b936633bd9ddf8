"""Replaying an fp32 run's updates in low-precision formats.

The *sweep* is a kernel pass that counts the frozen weights at every mantissa length at once.
"""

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
from ulpfreeze.replay.snapshots import GroupSnapshots, Snapshots, SnapshotTaker
from ulpfreeze.replay.tally import IDLE, INTENDED, LARGEST, Analysis, Column, Sums, Tally, summarize
from ulpfreeze.results import freeze
from ulpfreeze.results.prediction import FormatResult, Prediction
from ulpfreeze.stream.chunks import Chunk, Group, Trajectory
from ulpfreeze.stream.sampler import EXACT_UP_TO, SweepSample
from ulpfreeze.stream.tensor_names import Reason

_MIN_FORMATS_FOR_SWEEP = 8  # with this many, the sweep is faster than rounding to each


def swept_length(fmt: Format) -> int | None:
    """Return the format's mantissa length if the sweep counts that format exactly, or else None."""
    plain = fmt.overflow == "inf" and fmt.subnormals and not (fmt.scaled or fmt.block)
    same_range = (fmt.exponent_bits, fmt.bias, fmt.specials) == (8, 127, "ieee")
    return fmt.mantissa_bits if plain and same_range and fmt.mantissa_bits <= MANTISSAS else None


class Replay:
    """Replays a trajectory chunk by chunk. `result` can be called at any point."""

    def __init__(self, trajectory: Trajectory, options: Options) -> None:
        self.trajectory, self.options, self.tally = trajectory, options, Tally()
        self._backend = backend(options.device)
        lengths = {fmt: bits for fmt in options.formats if (bits := swept_length(fmt))}
        self._is_projected = not (options.carried or options.master)
        sweep_is_faster = len(lengths) >= _MIN_FORMATS_FOR_SWEEP and trajectory.size > EXACT_UP_TO
        self._swept = lengths if sweep_is_faster and self._is_projected else {}
        self._sweep_samples: dict[Group, SweepSample] = {}
        self._snapshot_takers: dict[Group, SnapshotTaker] = {}
        self._merged_snapshots: dict[tuple[str, ...], GroupSnapshots] = {}
        self.carries: dict[tuple[int, tuple[str, ...]], dict[Format, Carry]] = {}  # by group
        # With master weights: the master's, and then the copy's in each format.
        self._initial_weights: dict[Group, list[np.ndarray]] = {}

    def add(self, chunk: Chunk) -> None:
        group, updates, options = chunk.group, chunk.updates, self.options
        if group not in self._sweep_samples:
            self._sweep_samples[group] = group.sweep_sample(self.trajectory.size)
        sample = self._sweep_samples[group]
        swept = self._swept if group.complete else {}
        direct = [fmt for fmt in options.formats if fmt not in swept] if self._is_projected else []
        # Sweep every weight if formats are read off the sweep, or if its sample is all of them.
        sweep_all = bool(swept) or (group.complete and bool((sample.scale == 1).all()))
        counts = self._backend.count(updates, direct, sweep_all)
        self._check_finite(chunk, counts)

        columns = {IDLE: counts.idle, INTENDED: counts.intended, LARGEST: counts.largest}
        for i, fmt in enumerate(direct):
            columns[fmt.name, "frozen"] = counts.frozen[..., i]
            columns[fmt.name, "applied"] = counts.applied[..., i]
        if swept:
            columns |= self._columns_from_sweep(sample, updates, counts)
        if options.carried:
            columns |= self._carried_columns(chunk)
        if options.master:
            columns |= self._master_copy_columns(chunk, counts)
        if sweep_all:
            sweep = counts.sweep
        else:
            sweep = sample.by_tensor(cpu.count(sample.narrow(updates), [], True).sweep)
        sweep = sweep.sum(axis=1) if len(group.names) > 1 else sweep[:, 0].copy()
        sums = Sums.of(chunk, columns)
        self.tally.merge([replace(sums, sweep=sweep, sampled_progress=bool(swept))])

        if not isinstance(updates.before, Rebuild):  # a forecast takes its own samples
            if group not in self._snapshot_takers:
                self._snapshot_takers[group] = SnapshotTaker(group, len(self.trajectory.shapes))
            self._snapshot_takers[group].add(chunk)

    def _columns_from_sweep(
        self, sample: SweepSample, updates: Updates, counts: Counts
    ) -> dict[Column, np.ndarray]:
        """Take exact frozen counts from the sweep, and the delivered progress from its sample."""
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

    def _carried_columns(self, chunk: Chunk) -> dict[Column, np.ndarray]:
        group, updates, options = chunk.group, chunk.updates, self.options
        carries = self.carries.pop((group.index, group.names), None)
        if not carries:
            carries = {
                fmt: Carry(updates.after[0], options.rounding, options.seed, group.index)
                for fmt in options.formats
            }
        for carry in carries.values():
            carry.ends = chunk.last
        if not chunk.last:
            self.carries[group.index, group.names] = carries
        return {
            (fmt.name, quantity): values
            for fmt, carry in carries.items()
            for quantity, values in vars(self._backend.replay(updates, fmt, carry)).items()
        }

    def _master_copy_columns(self, chunk: Chunk, counts: Counts) -> dict[Column, np.ndarray]:
        """Count the copies of master weights. Those lose nothing, so only idle ones are frozen."""
        group, updates, formats = chunk.group, chunk.updates, self.options.formats
        segments, before = updates.segments, weights_before(updates)
        initial = self._initial_weights.pop(group, None) or [before[0].copy()]
        is_first_chunk = len(initial) == 1
        columns: dict[Column, np.ndarray] = {}
        for i, fmt in enumerate(formats, 1):
            old = copy_of(before, fmt, segments, updates.tensor_max)
            new = copy_of(updates.after, fmt, segments, updates.tensor_max)
            if is_first_chunk:
                initial.append(old[0].copy())
            terms = displacement_products(updates.after - initial[0], new - initial[i])
            terms["changed"] = old != new
            for quantity, values in terms.items():
                columns[fmt.name, quantity] = segments.sums(values)
            columns[fmt.name, "frozen"] = counts.idle
            columns[fmt.name, "applied"] = counts.intended
        if not chunk.last:
            self._initial_weights[group] = initial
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
            if isinstance(chunk.updates.before, np.ndarray):  # not rebuilt from this step's state
                step -= 1
        raise InputError(
            f"{self.trajectory.where(step)}: {name!r} holds NaN or infinity; use the steps before "
            "the run diverged, or exclude the tensor if it is not a weight"
        )

    def snapshots(self) -> list[GroupSnapshots]:
        return [
            *self._merged_snapshots.values(),
            *(t.state() for t in self._snapshot_takers.values()),
        ]

    def merge_snapshots(self, snapshots: Iterable[GroupSnapshots]) -> None:
        """Add another process's snapshots, replacing any earlier ones of the same tensors."""
        self._merged_snapshots |= {group.names: group for group in snapshots}

    def latest(self) -> dict[str, float]:
        """Return the last step's metrics, over the tensors that have been trained so far."""
        step, size, sums = self.tally.latest()
        metrics = {"step": step, "idle_share": sums[IDLE] / size}
        for name in (fmt.name for fmt in self.options.formats):
            metrics[f"{name}/frozen_share"] = sums[name, "frozen"] / size
            if self.options.rounding != "nearest":
                metrics[f"{name}/unchanged_share"] = sums[name, "unchanged"] / size
            if self.options.master:
                metrics[f"{name}/changed_share"] = sums[name, "changed"] / size
            elif sums[INTENDED]:
                metrics[f"{name}/progress"] = sums[name, "applied"] / sums[INTENDED]
        return metrics

    def covers(self, options: Options) -> bool:
        """True if the counts so far are enough for a result under `options`."""
        counted = self.options
        return (
            counted.carried == options.carried
            and counted.rounding == options.rounding
            and counted.master == options.master
            and (counted.seed == options.seed or counted.rounding != "stochastic")
            and set(options.formats) <= set(counted.formats)
        )

    def result(self, options: Options) -> Analysis:
        trajectory, counted = self.trajectory, self.tally.totals(self.trajectory.shapes)
        totals, untrained = counted.without_untrained(Reason.NOT_TRAINED)
        size, active, threshold = int(totals.sizes.sum()), totals.active(), options.threshold
        assert totals.sweep is not None
        # The sweep counted untrained tensors as frozen at every length, so subtract them.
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
        if options.rounding == "nearest":
            for result in prediction.values():
                result.likely_freeze_step = freeze.likely_freeze_step(
                    steps, result.frozen_share[active], threshold, result.freeze_interval
                )
        largest = counted.largest()
        snapshots: dict[str, Snapshots] = {}
        for group in self.snapshots():
            snapshots |= group.by_tensor(largest)
        return Analysis(prediction, snapshots, footprint=trajectory.footprint)


def replayed_shares(totals: Sums, options: Options) -> dict[str, FormatResult]:
    rounding, threshold, margin = options.rounding, options.threshold, freeze.REPLAY_MARGIN
    names = (fmt.name for fmt in options.formats)
    return {name: summarize(totals, name, rounding, threshold, margin) for name in names}


def overflow_notes(
    largest: dict[str, float], formats: Iterable[Format], with_policy: bool
) -> Iterator[str]:
    """Warn of each unscaled format that some tensor overflows, or that is normally scaled.

    `largest` is each tensor's largest magnitude. `with_policy` also names what an overflow gives.
    """
    for fmt in formats:
        if fmt.name == "nvfp4":
            yield (
                "nvfp4 here has no per-tensor scale, while NVIDIA's NVFP4 has one: use "
                "nvfp4:scaled for that."
            )
        names = [name for name, value in largest.items() if value > fmt.largest]
        if names and not (fmt.scaled or fmt.block):
            policy = f" (overflow: {fmt.overflow})" if with_policy else ""
            note = (
                f"The range of {fmt.name} is too narrow: weights of {abbreviate_names(names, 1)} "
                f"exceed its largest value, {fmt.largest:g}{policy}. However few weights freeze, "
                "such a run needs a scale or more exponent bits."
            )
            if fmt.name == "e4m3":
                note += " torch 2.13's own cast saturates, as e4m3:saturate does."
            yield note


def _notes(totals: Sums, options: Options) -> Iterator[str]:
    if totals.sampled_progress:
        yield (
            "With this many mantissa lengths, the frozen shares are exact, but the share of the "
            "update that gets through is estimated from a sample. Ask for fewer than "
            f"{_MIN_FORMATS_FOR_SWEEP} formats to get it exactly."
        )
    yield from overflow_notes(totals.largest(), options.formats, with_policy=True)
    if missing := np.ptp(totals.steps) + 1 - len(totals.steps):
        yield f"{missing:,} steps within the run were not recorded."
