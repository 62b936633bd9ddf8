"""Optimizers for low-precision weights, Gradient Agreement Filtering and zero-order training."""

from ulpfreeze.optim.adamw import AdamW
from ulpfreeze.optim.cdrge import CDRGE
from ulpfreeze.optim.gaf import GAF
from ulpfreeze.optim.lost_probes import ProbeFreeze, probe_freeze, smallest_epsilon
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.optim.moving_average import ema
from ulpfreeze.optim.sampler import MatchedBatchSampler

__all__ = [
    "CDRGE",
    "GAF",
    "AdamW",
    "LowPrecision",
    "MatchedBatchSampler",
    "ProbeFreeze",
    "ema",
    "probe_freeze",
    "smallest_epsilon",
]
