"""From each tensor's motion to the result: summaries one by one, then their sum."""

import math
from dataclasses import dataclass

import numpy as np

from ulpfreeze.forecast import constants as tuned
from ulpfreeze.forecast.stalls import Stalls
from ulpfreeze.forecast.summary import Summary, TensorProbe
from ulpfreeze.forecast.timeline import LearningRates, Timeline
from ulpfreeze.forecast.timing import Timing
from ulpfreeze.forecast.update_model import UpdateModel
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.kernels.types import MANTISSAS
from ulpfreeze.replay.copies import add_copy
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import overflow_notes, swept_length
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.results.freeze import shortest_mantissa
from ulpfreeze.results.prediction import FormatResult, Prediction, Shares
from ulpfreeze.support.progress import progress_bar

REFERENCE_FORMAT = FORMATS["bf16"]  # each further mantissa bit halves its critical rate


@dataclass
class Forecast:
    """What is asked of a forecast, beside the tensors' motions."""

    timeline: Timeline
    options: Options
    shown: np.ndarray  # the result's `steps`
    rates: LearningRates | None  # the main schedule; None if the rates are unknown
    sampled: bool  # whether the samples leave out any coordinate
    exact: dict[str, FormatResult] | None = None  # counts at `shown`, of some tensors or all
    beta2: float | None = None
    ema_decay: float | None = None

    def result(
        self,
        motions: dict[str, UpdateModel],
        evidence: str,
        left_out: dict[str, str],
        notes: list[str],
    ) -> Analysis:
        options, timeline = self.options, self.timeline
        rounding = "master" if options.master else options.rounding
        nearest = rounding == "nearest"
        merged = {fmt: Summary(timeline) for fmt in options.formats}
        has_reference = nearest and REFERENCE_FORMAT in merged
        reference = merged[REFERENCE_FORMAT] if has_reference else Summary(timeline)
        stalls = {fmt: Stalls(fmt, self.beta2, self.ema_decay) for fmt in merged}
        tensors: dict[Format, dict[str, Shares]] = {fmt: {} for fmt in merged}
        snapshots = {}
        with progress_bar("Forecasting", len(motions)) as advance:
            for name, motion in motions.items():
                probed = TensorProbe(motion, timeline)
                for fmt, total in merged.items():
                    exact = self.exact[fmt.name].tensors.get(name) if self.exact else None
                    known = (self.shown, exact.frozen_share) if exact else None
                    summary = probed.summary(fmt, rounding, known)
                    tensors[fmt][name] = self._shares(summary, exact, motion.rates)
                    total.add(summary)
                    stalls[fmt].add(motion)
                if not has_reference:
                    reference.add(probed.summary(REFERENCE_FORMAT, "nearest"))
                snapshots[name] = probed.snapshots()
                advance(1)

        formats = {}
        for fmt, total in merged.items():
            counted = self.exact[fmt.name] if self.exact else None
            model = self._shares(total, counted if counted and counted.size == total.size else None)
            stalled = (stalls[fmt].result() or None) if nearest and self.rates else None
            formats[fmt.name] = FormatResult(
                **vars(model), steps=self.shown, tensors=tensors[fmt], stalls=stalled
            )
        peaks = {name: motion.sample.largest for name, motion in motions.items()}
        lengths = self._mantissas(reference, formats)
        prediction = Prediction(
            evidence=evidence,
            method="projected" if self.exact else "forecast",
            rounding=options.rounding,
            threshold=options.threshold,
            parameters=reference.size,
            formats=formats,
            shortest_mantissa=shortest_mantissa(lengths),
            mantissa_freeze_steps=lengths,
            sampled=self.exact is None and self.sampled,
            mantissa_sampled=True,
            lr=self.rates.schedule.rates(self.shown) if self.rates else None,
            forecast_steps=timeline.steps,
            forecast_lr=self.rates.schedule.rates(timeline.steps) if self.rates else None,
            left_out=left_out,
            notes=[*notes, *overflow_notes(peaks, options.formats, with_policy=False)],
        )
        weights = np.sqrt(reference.curves["intended"]) * timeline.spans + 1e-300
        early, late = (np.average(reference.mean(c), weights=weights) for c in ("smaller", "late"))
        return Analysis(prediction, snapshots, (float(early), float(late)))

    def _shares(
        self, summary: Summary, exact: Shares | None, tensor_rates: LearningRates | None = None
    ) -> Shares:
        timeline, curves = self.timeline, summary.curves
        counted = self.exact is not None and (exact is not None or tensor_rates is None)
        timing = Timing(summary, self.options.threshold, self.shown if counted else None)
        at = np.searchsorted(timeline.steps, self.shown)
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
            frozen_share=exact.frozen_share if exact else share[at],
            idle_share=exact.idle_share if exact else summary.mean("idle")[at],
            progress=exact.progress if exact else progress,
            forecast_share=share,
        )
        if "unchanged" in curves:
            shares.unchanged_share = summary.mean("unchanged")[at]
            noise = float(curves["noise"] @ timeline.spans)
            shares.noise_to_signal = math.sqrt(noise / intended) if intended else None
        if "changed" in curves:
            way = {what: curves[what][-1] for what in ("travel", "shown", "copy")}
            add_copy(shares, summary.mean("changed"), timeline.spans, **way)
            shares.changed_share = summary.mean("changed")[at]
        elif self.rates is not None:
            peak = (tensor_rates or self.rates).peak
            if shares.delivered_progress is not None:
                shares.equivalent_lr = shares.delivered_progress * peak
            if self.options.rounding == "nearest":
                step = max(shares.freeze_step or timeline.steps[-1], tuned.SETTLED)
                shares.critical_lr = timing.critical_rate(step, peak)
        return shares

    def _interval(self, summary: Summary, timing: Timing) -> tuple[int, int] | None:
        steps = self.timeline.steps
        active = np.searchsorted(steps, timing.steps)
        early, late = summary.mean("early")[active], summary.mean("late")[active]
        interval = timing.interval(early, late)
        idle = summary.mean("idle") * (steps < self.shown[0])
        if interval and idle[active].max() > tuned.SOME_IDLE and interval[1] < self.shown[0]:
            # What is idle at the first checkpoint may have moved before it, as ReLUs do until dead.
            raised = idle + self.options.threshold * (1 - idle)
            alive = Timing(summary, raised, counted=None).interval(early, late)
            latest = min(alive[1] if alive else steps[-1], self.shown[0])
            interval = interval[0], max(interval[1], int(latest))
        # Nothing is known of the steps before the forecast's first.
        return (1, interval[1]) if interval and interval[0] == steps[0] else interval

    def _mantissas(self, reference: Summary, formats: dict[str, FormatResult]) -> list[int | None]:
        timing = Timing(reference, self.options.threshold, self.shown if self.exact else None)
        steps = [
            timing.freeze_step((REFERENCE_FORMAT.mantissa_bits - bits) * math.log(2))
            for bits in range(1, MANTISSAS + 1)
        ]
        own = self.options.rounding == "nearest" and not self.options.master
        for fmt in self.options.formats if own else ():
            if bits := swept_length(fmt):
                steps[bits - 1] = formats[fmt.name].freeze_step
        return steps
