"""Frozen shares computed by brute force from their definition, with ml_dtypes' rounding."""

import ml_dtypes
import numpy as np


def frozen_mask(before, after, dtype=ml_dtypes.bfloat16):
    before, after = np.asarray(before), np.asarray(after)
    q = before.astype(dtype)
    return (q.astype(np.float32) + (after - before)).astype(dtype) == q


def shares(states, name=None, dtype=ml_dtypes.bfloat16):
    names = [name] if name else list(states[0])
    w = np.array([np.concatenate([np.ravel(s[n].numpy()) for n in names]) for s in states])
    return frozen_mask(w[:-1], w[1:], dtype).mean(axis=1)
