"""Extrapolating the loss gap of a pair of proxy runs to the real run. See docs/methods.md.

Gaps are worked out as shares of the *improvement*: how much the fp32 proxy run lowered the held-out
loss. Such a share is the result's `gain_lost`.

1. measured = (final loss with low-precision weights - final loss in fp32) / improvement.
2. Two runs drift apart by chance, and this noise can hide a small gap. So `measured` is averaged
   with the estimate from lost updates, each weighted by the inverse of its variance.
3. The real run's weights move `shortfall` times as far. For that, the odds x / (1 - x) of the share
   and the improvement itself are each adjusted in proportion to log(shortfall).
4. The 90% interval covers the noise, the held-out batches' standard error, the error of step 3,
   and overfitting.

`validation.studies.calibration` fits `SLOPE_NEAR_BEST_LR`, and the other constants were tuned on
`validation.settings.TUNING`. Never tune them on the settings whose results the validation reports.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpfreeze.advice import harm
from ulpfreeze.advice.equivalent_lr import UpdateLost
from ulpfreeze.advice.gain_curve import GainCurves
from ulpfreeze.advice.run_traits import traits_of_samples
from ulpfreeze.advice.sampled_updates import SampledUpdates, ratio
from ulpfreeze.replay.snapshots import Snapshots
from ulpfreeze.results.freeze import Z90
from ulpfreeze.results.harm import Harm, judge
from ulpfreeze.results.trial import Cost
from ulpfreeze.trials.compressed_schedule import CompressedSchedule
from ulpfreeze.trials.proxy_run import ProxyRun
from ulpfreeze.trials.storage import Variant

# The final loss over the improvement, at which the loss counts as near 0, and as far from 0.
_NEAR_ZERO, _FAR_FROM_ZERO = 0.15, 0.7

# Slopes against log(shortfall).
_IMPROVEMENT_SLOPE = 0.11  # of the improvement, relative to the proxy run's; half of it near 0
_LOG_ODDS_SLOPES = (-0.35, 0.25)  # of the share's log odds: with the loss near 0, and far from 0
# The same for a pretrained model whose proxy runs cannot repeat their updates. Its learning rate is
# about the best or higher, so its fp32 loss levels off, and the slower run catches up.
SLOPE_NEAR_BEST_LR = -0.45
_NEAR_BEST_REPEATS, _FAR_FROM_BEST_REPEATS = 3, 16  # the mean repeats, between which that fades
_SIGMA_SLOPE = 0.15  # of the standard deviation of those log odds

# The standard deviation of the log odds with no shortfall.
_SIGMA_STABLE, _SIGMA_NEAR_LIMIT = 0.12, 0.25
# The standard deviation of the share between two runs whose updates are uncorrelated.
_NOISE_STABLE, _NOISE_NEAR_LIMIT = 0.004, 0.035
_SIGMA_FLOOR = 0.0005  # of the share

# Beyond this many epochs, the interval's low end falls by the slope against log(epochs).
_OVERFITTING_EPOCHS, _OVERFITTING_SLOPE = 2.0, 0.02


@dataclass(frozen=True)
class Extrapolation:
    """Forecasts the real run's loss gap for any proxy run that is paired with `reference`."""

    reference: ProxyRun  # in fp32
    schedule: CompressedSchedule
    near_stability_limit: bool  # a higher amplification did not help the probes
    epochs: float  # of the real run; 0 if unknown

    @property
    def is_whole_run(self) -> bool:
        """True if the proxy runs are as long as the real run, so that gaps are measured."""
        return len(self.schedule) == self._real_steps

    @property
    def _real_steps(self) -> int:
        return int(self.schedule.real_steps[-1])

    @property
    def improvement(self) -> float:
        return self.reference.initial_loss - self.reference.final_loss

    def cost(self, run: ProxyRun, variant: Variant) -> Cost:
        """Return the forecast for `variant`, given its proxy run."""
        if run.diverged_at is not None:
            return self._diverged_cost(run)

        # 1. The share of the improvement that is lost, on each held-out batch and on average.
        by_batch = (run.final_batch_losses - self.reference.final_batch_losses) / self.improvement
        measured = float(by_batch.mean())

        # 2. Move it toward the estimate, by at most two standard deviations of the noise.
        noise = self._run_to_run_noise(run)
        estimate, sigma = self._estimate_from_lost_updates(variant)
        weight = noise**2 / (noise**2 + sigma**2 + _SIGMA_FLOOR**2)
        blended = measured + float(np.clip(weight * (estimate - measured), -2 * noise, 2 * noise))

        # 3. Extrapolate over the shortfall.
        log_shortfall = math.log(self.schedule.shortfall)
        headroom = self._loss_headroom()
        log_odds_shift = log_shortfall * self._log_odds_slope(headroom)
        lost = shift_log_odds(blended, log_odds_shift)
        growth = _IMPROVEMENT_SLOPE * log_shortfall * (0.5 + headroom / 2)
        real_improvement = self.improvement * (1 + growth)

        # 4. Take the interval of the proxy runs' share, and extrapolate both of its ends.
        margin = Z90 * math.hypot(noise, standard_error(by_batch), _SIGMA_FLOOR)
        proxy_low = min(measured - margin, blended) - self._overfitting_margin()
        proxy_high = max(measured + margin, blended)
        log_odds_margin = Z90 * self._log_odds_sigma()
        # The last factor keeps the interval open near a share of 1, where odds have no effect.
        ends = [
            shift_log_odds(end, log_odds_shift + error) * math.exp(error / 4)
            for end in (proxy_low, proxy_high)
            for error in (-log_odds_margin, log_odds_margin)
        ]
        low, high = min(ends), max(ends)

        return Cost(
            harm=judge(lost, (low, high)),
            loss_gap=lost * real_improvement,
            loss_gap_interval=(low * real_improvement, high * real_improvement),
            gain_lost=lost,
            gain_lost_interval=(low, high),
            short_gap=measured * self.improvement,
            training_loss=np.array(run.training_losses),
            held_out_loss=run.held_out_curve,
        )

    def _diverged_cost(self, run: ProxyRun) -> Cost:
        # Near the stability limit, the amplified learning rate may be the cause, not the format.
        format_is_cause = self.is_whole_run or not self.near_stability_limit or run.diverged_at == 0
        level = Harm.SEVERE if format_is_cause else Harm.UNDETERMINED
        return Cost(
            harm=level.value,
            loss_gap=None,
            loss_gap_interval=None,
            gain_lost=None,
            gain_lost_interval=None,
            short_gap=None,
            training_loss=np.array(run.training_losses),
            held_out_loss=run.held_out_curve,
        )

    def _log_odds_slope(self, headroom: float) -> float:
        slope = float(np.interp(headroom, (0, 1), _LOG_ODDS_SLOPES))
        repeats = np.log([_NEAR_BEST_REPEATS, _FAR_FROM_BEST_REPEATS])
        near_best = float(np.interp(math.log(self.schedule.repeats.mean()), repeats, (1, 0)))
        pretrained = 1 - self._harm_model.curves.chance_of_scratch
        return slope + near_best * pretrained * min(SLOPE_NEAR_BEST_LR - slope, 0)

    @cached_property
    def _harm_model(self) -> harm.HarmModel:
        traits = traits_of_samples(self.reference.snapshots, self.reference.sizes, self._real_steps)
        return harm.HarmModel(GainCurves(traits))

    @cached_property
    def _updates(self) -> SampledUpdates:
        return SampledUpdates(self.reference.snapshots, self.reference.sizes)

    def _loss_headroom(self) -> float:
        """Return from 0, for a loss near 0 where every gap shrinks with it, to 1 far from 0."""
        remaining = abs(self.reference.final_loss) / self.improvement
        return float(np.interp(remaining, (_NEAR_ZERO, _FAR_FROM_ZERO), (0, 1)))

    def _run_to_run_noise(self, run: ProxyRun) -> float:
        """Return the standard deviation that chance gives the measured share.

        It grows as sqrt(1 - agreement), where the agreement is the mean cosine between the two
        runs' updates in their second halves. Tensors count by the square root of their size.
        """
        if self.is_whole_run:
            return 0.0
        cosines = []
        for name, snapshots in run.snapshots.items():
            a = _second_half_updates(snapshots)
            b = _second_half_updates(self.reference.snapshots[name])
            norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
            cosines.append(ratio((a * b).sum(axis=1), norms).mean())
        agreement = np.average(cosines, weights=np.sqrt(list(run.sizes.values())))
        full_noise = _NOISE_NEAR_LIMIT if self.near_stability_limit else _NOISE_STABLE
        return full_noise * math.sqrt(np.clip(1 - agreement, 0, 1))

    def equivalent_lr_ratio(self, variant: Variant) -> float:
        """Return the ratio that `predict` would give for the fp32 run's updates."""
        return self._predicted(variant).equivalent_lr_ratio or 1.0

    def _estimate_from_lost_updates(self, variant: Variant) -> tuple[float, float]:
        """Return the `gain_lost` that `predict` would estimate, and its standard deviation."""
        predicted = self._predicted(variant)
        low, high = predicted.gain_lost_interval or (0.0, 0.0)
        return predicted.gain_lost or 0.0, (high - low) / (2 * Z90)

    def _predicted(self, variant: Variant) -> harm.HarmEstimate:
        if variant.lr_factor != 1:  # that learning rate was chosen to train like no fix at all
            variant = Variant(variant.fmt)
        if variant.rounding != "nearest":
            return harm.HARMLESS
        sizes, updates = self.reference.sizes, self._updates
        is_rounded = np.array([name not in variant.in_fp32 for name in sizes])
        by_step = updates.losses(variant.fmt)[updates.steps < variant.master_from]
        lost = by_step.sum(axis=0) @ (harm.importance(sizes) * is_rounded)
        return self._harm_model.in_replay(UpdateLost.exactly(lost), variant.fmt)

    def _log_odds_sigma(self) -> float:
        """Return the standard deviation of the extrapolation's error, in log odds."""
        if self.is_whole_run:
            return 0.0
        sigma = _SIGMA_NEAR_LIMIT if self.near_stability_limit else _SIGMA_STABLE
        return math.hypot(sigma, _SIGMA_SLOPE * math.log(self.schedule.shortfall))

    def _overfitting_margin(self) -> float:
        """Return how much smaller the share may be if the real fp32 run overfits."""
        if self.is_whole_run:
            return 0.0
        return _OVERFITTING_SLOPE * math.log(max(self.epochs / _OVERFITTING_EPOCHS, 1))


def _second_half_updates(snapshots: Snapshots) -> np.ndarray:
    updates = snapshots.after - snapshots.before
    return updates[len(snapshots.steps) // 2 :].astype(float)


def shift_log_odds(share: float, shift: float) -> float:
    """Multiply the odds share / (1 - share) by exp(shift), so that a share under 1 stays under 1.

    A negative share is multiplied by exp(shift), and one above 1 is left as it is.
    """
    factor = math.exp(shift)
    return factor * share / (1 + (factor - 1) * min(max(share, 0), 1))


def standard_error(values: np.ndarray) -> float:
    """Return the standard error of the mean, or 0 for a single value."""
    if len(values) <= 1:
        return 0.0
    return float(values.std(ddof=1) / math.sqrt(len(values)))
