"""From a stream of real updates to a result."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulpfreeze.advice.fixes import attach_advice
from ulpfreeze.replay.mantissas import EXACT_UP_TO, add_mantissas
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.summary import Totals, summarize
from ulpfreeze.replay.tally import Tally
from ulpfreeze.results.freeze import likely_freeze_step
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.stream.chunks import Chunk, Trajectory


class Replay:
    """A trajectory's replay so far. A result can be had at any point."""

    def __init__(self, trajectory: Trajectory, options: Options) -> None:
        self.trajectory, self.started, self._sampled = trajectory, False, False
        self.tally = Tally(options, trajectory.size, trajectory.where)

    @classmethod
    def of(cls, trajectory: Trajectory, options: Options) -> Replay:
        """The replay of all of it."""
        replay = cls(trajectory, options)
        trajectory.feed(replay.add)
        return replay

    def add(self, chunk: Chunk) -> None:
        self.tally.add(chunk)
        self.started, self._sampled = True, self._sampled or chunk.group.sampled

    def latest(self) -> dict[str, float]:
        """The last step's figures, over the tensors that have been trained so far."""
        return self.tally.latest()

    def covers(self, options: Options) -> bool:
        """Whether what was counted answers `options`."""
        own = self.tally.options
        same = (own.carried, own.rounding) == (options.carried, options.rounding)
        same_draw = own.seed == options.seed or own.rounding != "stochastic"
        return same and same_draw and set(options.formats) <= set(own.formats)

    def result(self, options: Options, evidence: str = "every-step") -> Prediction:
        trajectory = self.trajectory
        counted = replace(self.tally.totals(list(trajectory.shapes)), left_out=trajectory.left_out)
        counted.formats = {fmt.name: counted.formats[fmt.name] for fmt in options.formats}
        totals = counted.without(counted.untrained())
        prediction = summarize(
            totals,
            options.threshold,
            evidence=evidence,
            method="carried" if options.carried else "projected",
            rounding=options.rounding,
        )
        # Untrained tensors are frozen at every length, and are no part of the total.
        untrained = trajectory.size - prediction.parameters
        add_mantissas(prediction, totals, (self.tally.sweep() - untrained) / prediction.parameters)
        prediction.notes = [*trajectory.notes, *self.tally.notes, *self._overflows(totals, options)]
        if evidence == "every-step" and (missing := np.ptp(totals.steps) + 1 - len(totals.steps)):
            prediction.notes.append(f"{missing:,} steps within the run were not recorded.")
        prediction.sampled = self._sampled
        prediction.mantissa_sampled = self._sampled or trajectory.size > EXACT_UP_TO
        if options.rounding == "nearest" and evidence == "every-step":
            attach_advice(prediction, self.tally.snapshots(), options)
            active = totals.active()
            for result in prediction.values():
                shown = result.steps[active], result.frozen_share[active]
                result.likely_freeze_step = likely_freeze_step(
                    *shown, options.threshold, result.freeze_interval
                )
        return prediction

    def _overflows(self, totals: Totals, options: Options) -> list[str]:
        largest = {name: values.max() for name, values in self.tally.largest().items()}
        notes = []
        for fmt in options.formats:
            over = [name for name in totals.names if largest[name] > fmt.largest]
            if over and not (fmt.scaled or fmt.block):
                others = f" and {len(over) - 1} more" if len(over) > 1 else ""
                notes.append(
                    f"{fmt.name} is too narrow: weights of {over[0]}{others} pass its largest "
                    f"value, {fmt.largest:g} (overflow: {fmt.overflow}). Whatever the shares say, "
                    "such a run needs a scale or more exponent bits."
                )
        return notes
