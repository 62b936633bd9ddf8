"""Builds the result from the tensors' update models: each tensor's shares, then the model's."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.chooser import ChosenModels
from ulpfreeze.forecast.stalls import StallCounter
from ulpfreeze.forecast.sticking import Follower
from ulpfreeze.forecast.summary import Summary, TensorProbe
from ulpfreeze.forecast.timeline import LearningRates, Timeline
from ulpfreeze.forecast.timing import Timing
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.kernels.types import MANTISSAS
from ulpfreeze.replay.copies import add_copy
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import overflow_notes, swept_length
from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.freeze import shortest_mantissa
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.spec.run_spec import RunSpec
from ulpfreeze.support.progress import progress_bar

# The sweep over mantissa lengths scales this format's result: each further bit halves the
# critical learning rate.
REFERENCE_FORMAT = FORMATS["bf16"]


@dataclass(frozen=True)
class Forecast:
    spec: RunSpec
    options: Options
    timeline: Timeline
    reported: np.ndarray  # the result's `steps`
    sampled: bool  # True if the samples leave out any weight
    exact: dict[str, FormatResult] | None = None  # counts at `reported`, of some tensors or all
    kind: str = "predict"

    @property
    def _lrs(self) -> LearningRates | None:
        """The main schedule's, if it is known."""
        return self.timeline.lrs[self.spec.schedule] if self.spec.schedule_is_known else None

    def result(self, chosen: ChosenModels, notes: list[str]) -> Analysis:
        spec, options, timeline, lrs = self.spec, self.options, self.timeline, self._lrs
        rounding = "master" if options.master else options.rounding
        totals = {fmt: Summary(timeline) for fmt in options.formats}
        nearest = rounding == "nearest"
        has_reference = nearest and REFERENCE_FORMAT in totals
        reference = totals[REFERENCE_FORMAT] if has_reference else Summary(timeline)
        stalls = {fmt: StallCounter(fmt, spec, chosen.beta2, nearest) for fmt in totals}
        tensors: dict[Format, dict[str, Shares]] = {fmt: {} for fmt in totals}
        followers = {fmt: Follower(fmt, timeline) for fmt in totals if self._follows(fmt, rounding)}
        snapshots: dict[str, Snapshots] = {}
        with progress_bar("Forecasting", len(chosen.models)) as advance:
            for model in chosen.models:
                probed, names = TensorProbe(model, timeline), model.sample.names
                for fmt, total in totals.items():
                    exact = self._counts(fmt, names)
                    known = None
                    if exact:
                        known = self.reported, np.mean([each.frozen_share for each in exact], 0)
                    summary = probed.summary(fmt, rounding, known)
                    if fmt in followers:
                        followed = followers[fmt].follow(model, spec.tensors[names[0]].betas[1])
                        summary.curves["applied"] *= followed.progress_factor
                        summary.curves["never_moved"] = followed.never_moved * summary.size
                    shares = self._shares(summary, bool(exact), model.lrs)
                    tensors[fmt] |= _by_tensor(shares, names, exact)
                    total.add(summary)
                    stalls[fmt].add(model)
                if not has_reference:
                    reference.add(probed.summary(REFERENCE_FORMAT, "nearest"))
                snapshots |= dict.fromkeys(names, probed.snapshots())
                advance(1)

        formats = {}
        for fmt, total in totals.items():
            shares = self._shares(total, self.exact is not None)
            if self.exact and self.exact[fmt.name].size == total.size:  # none was only modelled
                shares = replace(shares, **_counted(self.exact[fmt.name]))
            formats[fmt.name] = FormatResult(
                **vars(shares),
                steps=self.reported,
                tensors={name: tensors[fmt][name] for name in spec.tensors if name in snapshots},
                stalls=stalls[fmt].result() if lrs else None,
            )
        largest = {name: m.sample.largest for m in chosen.models for name in m.sample.names}
        overflows = overflow_notes(largest, options.formats, with_policy=False)
        by_mantissa = self._mantissa_freeze_steps(reference, formats)
        prediction = Prediction(
            kind=self.kind,
            evidence=chosen.evidence,
            method="projected" if self.exact else "forecast",
            rounding=options.rounding,
            threshold=options.threshold,
            parameters=reference.size,
            formats=formats,
            shortest_mantissa=shortest_mantissa(by_mantissa),
            mantissa_freeze_steps=by_mantissa,
            sampled=self.exact is None and self.sampled,
            mantissa_sampled=True,
            lr=spec.schedule.rates(self.reported) if lrs else None,
            forecast_steps=timeline.steps,
            forecast_lr=spec.schedule.rates(timeline.steps) if lrs else None,
            left_out={**spec.left_out, **chosen.left_out},
            notes=[*spec.notes, *notes, *chosen.notes, *overflows],
        )
        # The updates' uncertainty over the whole run, with each step weighted by its movement.
        movement = np.sqrt(reference.curves["intended"]) * timeline.spans + 1e-300
        smaller = float(np.average(reference.mean("smaller"), weights=movement))
        larger = float(np.average(reference.mean("late"), weights=movement))
        return Analysis(
            prediction,
            snapshots,
            (smaller, larger),
            spec.footprint,
            running_stats=spec.running_stats,
        )

    def _follows(self, fmt: Format, rounding: str) -> bool:
        """True if the forecast follows the stored weights. Checkpoints show only the fp32 ones."""
        return self.kind == "preflight" and rounding == "nearest" and not fmt.block

    def _counts(self, fmt: Format, names: tuple[str, ...]) -> list[Shares]:
        """Return the counts of one model's tensors. Either all of them have counts, or none."""
        counted = self.exact[fmt.name].tensors if self.exact else {}
        return [counted[name] for name in names if name in counted]

    def _shares(
        self, summary: Summary, counted: bool, tensor_lrs: LearningRates | None = None
    ) -> Shares:
        """Return the shares of a tensor or a pool, or without `tensor_lrs` the whole model's."""
        timeline, curves = self.timeline, summary.curves
        timing = Timing(summary, self.options.threshold, self.reported if counted else None)
        at = np.searchsorted(timeline.steps, self.reported)
        share = np.clip(summary.mean("frozen"), 0, 1)
        applied, intended = (float(curves[c] @ timeline.spans) for c in ("applied", "intended"))
        with np.errstate(invalid="ignore", divide="ignore"):
            progress = (curves["applied"] / curves["intended"])[at]
        shares = Shares(
            size=summary.size,
            freeze_step=timing.freeze_step(),
            freeze_interval=self._interval(summary, timing),
            moving_window=timing.window(),
            delivered_progress=applied / intended if intended else None,
            frozen_share=share[at],
            idle_share=summary.mean("idle")[at],
            progress=progress,
            forecast_share=share,
        )
        if "never_moved" in curves:
            shares.never_moved_share = summary.mean("never_moved")[at]
        if "unchanged" in curves:
            shares.unchanged_share = summary.mean("unchanged")[at]
            noise = float(curves["noise"] @ timeline.spans)
            shares.noise_to_signal = math.sqrt(noise / intended) if intended else None
        if "changed" in curves:
            sums = {what: curves[what][-1] for what in ("travel", "shown", "copy")}
            add_copy(shares, summary.mean("changed"), timeline.spans, **sums)
            shares.changed_share = summary.mean("changed")[at]
        elif (lrs := self._lrs) is not None:
            peak = (tensor_lrs or lrs).peak
            if tensor_lrs and shares.delivered_progress is not None:
                shares.equivalent_lr = shares.delivered_progress * peak
            if self.options.rounding == "nearest":
                step = max(shares.freeze_step or timeline.steps[-1], tuned.SETTLED_STEP)
                shares.critical_lr = timing.critical_lr(step, peak)
        return shares

    def _interval(self, summary: Summary, timing: Timing) -> tuple[int, int] | None:
        steps = self.timeline.steps
        active = np.searchsorted(steps, timing.steps)
        early, late = summary.mean("early")[active], summary.mean("late")[active]
        interval = timing.interval(early, late)
        idle = summary.mean("idle") * (steps < self.reported[0])
        if interval and idle[active].max() > tuned.NOTABLE_IDLE and interval[1] < self.reported[0]:
            # Weights that are idle at the first checkpoint may have moved before their ReLUs died.
            raised = idle + self.options.threshold * (1 - idle)
            alive = Timing(summary, raised, counted=None).interval(early, late)
            latest = min(alive[1] if alive else steps[-1], self.reported[0])
            interval = interval[0], max(interval[1], int(latest))
        # Nothing is known of the steps before the forecast's first.
        return (1, interval[1]) if interval and interval[0] == steps[0] else interval

    def _mantissa_freeze_steps(
        self, reference: Summary, formats: dict[str, FormatResult]
    ) -> list[int | None]:
        timing = Timing(reference, self.options.threshold, self.reported if self.exact else None)
        steps = [
            timing.freeze_step((REFERENCE_FORMAT.mantissa_bits - bits) * math.log(2))
            for bits in range(1, MANTISSAS + 1)
        ]
        if self.options.rounding == "nearest" and not self.options.master:
            # A length that was itself forecast uses that result, so that the two agree.
            for fmt in self.options.formats:
                if bits := swept_length(fmt):
                    steps[bits - 1] = formats[fmt.name].freeze_step
        return steps


def _by_tensor(pool: Shares, names: tuple[str, ...], exact: list[Shares]) -> dict[str, Shares]:
    """Give each tensor its pool's forecast, whose curves they share, and its own counts."""
    size = pool.size // len(names)
    counts = map(_counted, exact) if exact else [{}] * len(names)
    return {name: replace(pool, size=size, **own) for name, own in zip(names, counts, strict=True)}


def _counted(exact: Shares) -> dict[str, Any]:
    """Return the fields that counts give, in place of the forecast's."""
    return {name: getattr(exact, name) for name in ("frozen_share", "idle_share", "progress")}
