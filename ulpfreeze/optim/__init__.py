"""Optimizers: AdamW for bf16, low-precision storage, Gradient Agreement Filtering, zero-order."""

from ulpfreeze.optim.adamw import AdamW
from ulpfreeze.optim.cdrge import CDRGE
from ulpfreeze.optim.gaf import GAF
from ulpfreeze.optim.lost_probes import ProbeFreeze, probe_freeze, smallest_epsilon
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.optim.sampler import MatchedBatchSampler

__all__ = [
    "CDRGE",
    "GAF",
    "AdamW",
    "LowPrecision",
    "MatchedBatchSampler",
    "ProbeFreeze",
    "probe_freeze",
    "smallest_epsilon",
]
