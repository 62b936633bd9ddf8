"""From a short pair's gap to the real run's, with its interval. docs/harm.md gives the method.

The constants were set on `validation.settings.TUNING`. Never tune on the settings that it reports.
"""

import math
from dataclasses import dataclass

import numpy as np

from ulpfreeze.advice import harm
from ulpfreeze.advice.sampled_updates import SampledUpdates, ratio
from ulpfreeze.results.freeze import Z90
from ulpfreeze.results.harm import Harm, judge
from ulpfreeze.results.trial import Cost
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.trials.short_run import ShortRun
from ulpfreeze.trials.storage import Variant

# Each is for a factor of e in the shortfall.
MORE_GAIN = 0.11  # of the short run's
MORE_ODDS = (-0.35, 0.25)  # of losing the gain, as a log: where the loss nears 0, and far from it
MORE_SIGMA = 0.15
NEAR_ZERO, FAR_FROM_ZERO = 0.15, 0.7  # the loss that is left, over the gain

SIGMA = (0.12, 0.25)  # of the log of the odds: far from the limit of stability, and near it
CHAOS = (0.004, 0.035)  # of the gain, between two runs whose updates no longer agree; likewise
FLOOR = 0.0005  # of the gain
PRIOR_SIGMA = 0.7  # of the harm that is estimated from lost updates, over that harm
OVERFITS_FROM, OVERFITTING = 2.0, 0.02  # epochs; of the gain, for each factor of e beyond


@dataclass(frozen=True)
class Extrapolation:
    reference: ShortRun  # in fp32
    shortfall: float
    near_limit: bool
    epochs: float  # of the real run; 0 if unknown
    exact: bool  # the short runs are the real ones

    @property
    def gain(self) -> float:
        return float(self.reference.held_out[0].mean()) - self.reference.final

    def cost(self, run: ShortRun, variant: Variant) -> Cost:
        curves: StateDict = {
            "training_loss": np.array(run.training),
            "held_out_loss": np.array([losses.mean() for losses in run.held_out.values()]),
        }
        if run.diverged_at is not None:
            # Later on, the amplified rate may be to blame.
            surely = self.exact or not self.near_limit or not run.diverged_at
            unknown: StateDict = dict.fromkeys(["loss_gap", "loss_gap_interval", "short_gap"])
            level = Harm.SEVERE if surely else Harm.UNDETERMINED
            return Cost(
                harm=level.value, gain_lost=None, gain_lost_interval=None, **unknown, **curves
            )

        gaps = (run.last - self.reference.last) / self.gain
        measured, noise = float(gaps.mean()), self._chaos(run)
        estimate = self._estimate(variant)
        # Where chaos drowns a small gap, the lost updates say more, within what was measured.
        trust = noise**2 / (noise**2 + (PRIOR_SIGMA * estimate) ** 2 + FLOOR**2)
        lost = measured + float(np.clip(trust * (estimate - measured), -2 * noise, 2 * noise))

        farther, room = math.log(self.shortfall), self._room()
        odds = farther * float(np.interp(room, (0, 1), MORE_ODDS))
        gain = self.gain * (1 + MORE_GAIN * farther * (0.5 + room / 2))
        sigma = 0 if self.exact else math.hypot(SIGMA[self.near_limit], MORE_SIGMA * farther)
        noise = Z90 * math.hypot(noise, standard_error(gaps), FLOOR)
        overfitting = OVERFITTING * math.log(max(self.epochs / OVERFITS_FROM, 1)) * (not self.exact)
        ends = [
            _scaled(end, odds + shift) * math.exp(shift / 4)
            for end in (min(measured - noise, lost) - overfitting, max(measured + noise, lost))
            for shift in (-Z90 * sigma, Z90 * sigma)
        ]
        lost, low, high = _scaled(lost, odds), min(ends), max(ends)
        return Cost(
            harm=judge(lost, (low, high)),
            loss_gap=lost * gain,
            loss_gap_interval=(low * gain, high * gain),
            gain_lost=lost,
            gain_lost_interval=(low, high),
            short_gap=measured * self.gain,
            **curves,
        )

    def _room(self) -> float:
        """0 for a loss that nears 0, where every gap shrinks with it; 1 for one far from 0."""
        left = abs(self.reference.final) / self.gain
        return float(np.interp(left, (NEAR_ZERO, FAR_FROM_ZERO), (0, 1)))

    def _chaos(self, run: ShortRun) -> float:
        """By how far the two runs' updates have ceased to agree in their second halves."""
        if self.exact:
            return 0.0
        cosines = []
        for name, ours in run.snapshots.items():
            pair = ours, self.reference.snapshots[name]
            a, b = ((s.after - s.before)[len(s.steps) // 2 :].astype(float) for s in pair)
            norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
            cosines.append(ratio((a * b).sum(axis=1), norms).mean())
        agreement = np.average(cosines, weights=np.sqrt(list(run.sizes.values())))
        return CHAOS[self.near_limit] * math.sqrt(np.clip(1 - agreement, 0, 1))

    def _estimate(self, variant: Variant) -> float:
        """The gain lost that `predict` would estimate from the fp32 run's updates."""
        if variant.rounding != "nearest":
            return 0.0
        sizes = self.reference.sizes
        effects = SampledUpdates(
            list(self.reference.snapshots.values()), np.array(list(sizes.values()))
        )
        parts = harm.importance(sizes) * [name not in variant.in_fp32 for name in sizes]
        losses = effects.losses(variant.fmt)[effects.steps < variant.master_from]
        return harm.gain_lost(losses.sum(axis=0) @ parts)


def _scaled(lost: float, log_odds: float) -> float:
    """A share of the gain with its odds raised, so that it does not pass the whole."""
    factor = math.exp(log_odds)
    return factor * lost / (1 + (factor - 1) * min(max(lost, 0), 1))


def standard_error(values: np.ndarray) -> float:
    """Of the mean over the held-out batches; 0 for a single one."""
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else 0.0
