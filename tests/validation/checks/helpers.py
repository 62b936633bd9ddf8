"""What the checks of several studies share."""

import math
from itertools import pairwise

import numpy as np
from pytest import approx


def named(runs, prefix):
    """The runs whose names start with `prefix`, by the rest of the name. There must be some."""
    matches = {name.removeprefix(prefix): r for name, r in runs.items() if name.startswith(prefix)}
    assert matches, prefix
    return matches


def curve(result, key="frozen_share"):
    values = result[key]
    return np.array(values["values"] if isinstance(values, dict) else values, float)


def rmse(a, b):
    return math.dist(a, b) / math.sqrt(len(a))


def val_loss(run):
    return run["final"]["val_loss"]


def gap_closed(fp32, nearest, fixed):
    gap = val_loss(nearest) - val_loss(fp32)
    return approx((val_loss(nearest) - val_loss(fixed)) / gap, rel=1e-5)


def assert_freeze_step(result):
    """Check that the freeze step is that of the curve, allowing for the curve's rounding."""
    shares = np.nan_to_num(curve(result))
    moving = (np.flatnonzero(shares < threshold) for threshold in (0.4999, 0.5001))
    earliest, latest = (max(steps, default=-1) + 2 for steps in moving)
    assert earliest <= (result["freeze_step"] or len(shares) + 1) <= latest


def assert_predicts(predicted, measured, tolerance):
    assert_freeze_step(predicted)
    assert_freeze_step(measured)
    assert rmse(curve(predicted), curve(measured)) < tolerance


def assert_coarser_freezes_more(by_format):
    names = sorted(by_format, key=lambda name: 7 if name == "bf16" else int(name[1:]))
    for coarse, fine in pairwise(curve(by_format[name]) for name in names):
        assert coarse.mean() >= fine.mean()
