"""Closed-form results on frozen weights. docs/formulas.md gives derivations and assumptions.

Arguments are numbers, arrays or tensors, and broadcast together. Results are NumPy values in
float64. Weights are first rounded to `fmt`. The sum of a weight and its update is taken as exact:
an optimizer that forms it in float32 moves each threshold by up to half a float32 gap.

Block-scaled formats are refused. Tensor-scaled ones work only where a whole tensor is given.
"""

from ulpfreeze.analytic.adam import adam_step_after_silence, adam_step_bound, adam_update_size
from ulpfreeze.analytic.fixes import (
    StochasticStep,
    kahan_buffer_limit,
    kahan_thresholds,
    stochastic_snr,
    stochastic_step,
)
from ulpfreeze.analytic.grid import (
    Thresholds,
    critical_lr,
    is_frozen,
    largest_moving_weight,
    mantissa_needed,
    rho,
    thresholds,
    ulp,
)
from ulpfreeze.analytic.optimizers import (
    adafactor_update_size,
    lion_update_size,
    muon_update_size,
    rmsprop_update_size,
    sgd_update_size,
)
from ulpfreeze.analytic.quadratic import QuadraticFreeze, quadratic_freeze
from ulpfreeze.analytic.schedules import Window, freeze_step, moving_window
from ulpfreeze.analytic.shares import Histogram, delivered_progress, frozen_share
from ulpfreeze.analytic.stalls import (
    DecayLimits,
    decay_limits,
    decay_stalls,
    ema_dead_zone,
    ema_stalls,
    second_moment_stall_chance,
)
from ulpfreeze.schedules.schedule import Schedule

__all__ = [
    "DecayLimits",
    "Histogram",
    "QuadraticFreeze",
    "Schedule",
    "StochasticStep",
    "Thresholds",
    "Window",
    "adafactor_update_size",
    "adam_step_after_silence",
    "adam_step_bound",
    "adam_update_size",
    "critical_lr",
    "decay_limits",
    "decay_stalls",
    "delivered_progress",
    "ema_dead_zone",
    "ema_stalls",
    "freeze_step",
    "frozen_share",
    "is_frozen",
    "kahan_buffer_limit",
    "kahan_thresholds",
    "largest_moving_weight",
    "lion_update_size",
    "mantissa_needed",
    "moving_window",
    "muon_update_size",
    "quadratic_freeze",
    "rho",
    "rmsprop_update_size",
    "second_moment_stall_chance",
    "sgd_update_size",
    "stochastic_snr",
    "stochastic_step",
    "thresholds",
    "ulp",
]
