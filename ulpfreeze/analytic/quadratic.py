"""Gradient descent on a quadratic, with the weight rounded after each step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import (
    as_stored,
    binade,
    gaps,
    is_within,
    nearest,
    saturating,
    stored_thresholds,
)
from ulpfreeze.formats import Format


class QuadraticFreeze(NamedTuple):
    """Where and when gradient descent with a rounded weight stops changing it.

    Attributes:
        step: The rounded run's first frozen step, to within about two steps for each power of two
            that the weight passes.
        reference_step: The first step at which unrounded descent has as small an update. It is
            usually later than `step`, since the rounded run's last updates round up.
        weight: The exact value at which the weight stays.
        loss: The loss at that weight, which the run never improves on.
    """

    step: np.ndarray
    reference_step: np.ndarray
    weight: np.ndarray
    loss: np.ndarray


def quadratic_freeze(
    start: ArrayLike,
    optimum: ArrayLike,
    lr: ArrayLike,
    fmt: str | Format = "bf16",
    *,
    curvature: ArrayLike = 1.0,
) -> QuadraticFreeze:
    """Find where gradient descent on `curvature * (w - optimum)^2 / 2` freezes.

    The weight is rounded after each step. For a diagonal quadratic, pass arrays.

    Args:
        start: The initial weight, which is first rounded to `fmt`.
        optimum: The weight at which the loss is 0.
        lr: The learning rate.
        fmt: The storage format. To vary the mantissa length, use `"m1"` to `"m23"`.
        curvature: The second derivative of the loss.

    Returns:
        A `QuadraticFreeze`.

    Raises:
        InputError: If `lr * curvature` is above 1, where descent overshoots, or either factor is
            not above 0; or if `fmt` cannot hold `start` or `optimum`.
    """
    grid = check.supported_format(fmt)
    as_stored("optimum", optimum, grid)
    q, target, lrs, curvatures = check.broadcast(
        start=as_stored("start", start, grid),
        optimum=check.finite("optimum", optimum),
        lr=check.positive("lr", lr),
        curvature=check.positive("curvature", curvature),
    )
    a = lrs * curvatures
    check.require("lr * curvature", a, a <= 1, "at most 1, past which descent overshoots")
    # Mirrored, so that every run goes downward.
    mirror = np.where(q < target, -1.0, 1.0)
    q, target = q * mirror, target * mirror
    distance = stall = q - target
    elapsed = np.zeros(q.shape)
    with np.errstate(divide="ignore"):
        contraction = -np.log1p(-a)

    # Each iteration crosses one range of equal gaps.
    while True:
        moving = ~is_within(stored_thresholds(q, grid), a * (target - q)) & (q > target)
        if not moving.any():
            break
        inward, outward = gaps(q, grid)
        gap = np.where(q > 0, inward, outward)
        edge = np.where(q > 0, binade(q - gap), -2 * binade(q))
        edge_near_zero = np.where((q > 0) & (not grid.subnormals), 0.0, -grid.smallest_normal)
        edge = np.where(np.abs(edge) < grid.smallest_normal, edge_near_zero, edge)
        # `end` is the first value within the stall distance of the optimum. If it is odd and on a
        # tie, the next iteration moves it on.
        stall_distance = gap / (2 * a)
        end = np.maximum(np.minimum(np.floor((target + stall_distance) / gap) * gap, q - gap), edge)
        entry, leave = (a * (x + gap / 2 - target) / gap for x in (q, end))
        steps = np.maximum(_descent_time(entry) - _descent_time(leave), 0) / contraction
        elapsed = elapsed + np.where(moving, steps, 0)
        stall = np.where(moving, np.maximum(stall_distance, end - target), stall)
        q = np.where(moving, end, q)
    # If one step covers the whole distance, it skips the values in between.
    q = np.where(a == 1, nearest(target, saturating(grid)), q)

    moved = q - target != distance
    with np.errstate(divide="ignore", invalid="ignore"):
        reference = np.ceil(np.log(distance / stall) / contraction)
    step = 1 + np.where(moved, np.maximum(np.rint(elapsed), 1), 0)
    reference_step = 1 + np.where(moved, np.maximum(reference, 1), 0)
    return QuadraticFreeze(step, reference_step, q * mirror, curvatures * (q - target) ** 2 / 2)


def _descent_time(x: np.ndarray) -> np.ndarray:
    """Return the integral of 1/round(y) from 1/2 to x, for an update of x gaps."""
    from scipy.special import digamma

    n = np.maximum(np.floor(x + 0.5), 1)
    return digamma(n) + np.euler_gamma + (x - n + 0.5) / n
