"""Gradient descent on a quadratic, with the weight rounded after each step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import binade, gaps, holds, limits, nearest, saturating, stored
from ulpfreeze.formats import Format


class QuadraticFreeze(NamedTuple):
    """Where and when rounded descent stops."""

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
    """Descent on `curvature * (w - optimum)^2 / 2` from `start`, for `lr * curvature <= 1`.

    `weight` is exactly where the rounded run stops, and `loss` its floor. `step` is the run's first
    frozen step, to within about two steps for each power of two that it passes. `reference_step` is
    the first step at which unrounded descent has as small an update: it is later as a rule, since
    the rounded run's last updates round up. A diagonal quadratic is an array of these. To vary the
    mantissa length, use the formats `"m1"` to `"m23"`. Raises InputError if descent overshoots, or
    `fmt` cannot hold either end.
    """
    grid = check.plain_format(fmt)
    stored("optimum", optimum, grid)
    q, goal, rate, steepness = check.together(
        start=stored("start", start, grid),
        optimum=check.finite("optimum", optimum),
        lr=check.positive("lr", lr),
        curvature=check.positive("curvature", curvature),
    )
    a = rate * steepness
    check.require("lr * curvature", a, a <= 1, "at most 1, past which descent overshoots")
    # Mirrored, so that every run goes downward.
    mirror = np.where(q < goal, -1.0, 1.0)
    q, goal = q * mirror, goal * mirror
    distance, elapsed, stall = q - goal, np.zeros(q.shape), q - goal
    with np.errstate(divide="ignore"):
        contraction = -np.log1p(-a)

    # One pass for each stretch of equal gaps.
    while (moving := ~holds(limits(q, grid), a * (goal - q)) & (q > goal)).any():
        inward, outward = gaps(q, grid)
        gap = np.where(q > 0, inward, outward)
        edge = np.where(q > 0, binade(q - gap), -2 * binade(q))
        edge_near_zero = np.where((q > 0) & (not grid.subnormals), 0.0, -grid.smallest_normal)
        edge = np.where(np.abs(edge) < grid.smallest_normal, edge_near_zero, edge)
        # The first value within reach of the optimum. If that is an odd tie, the next pass moves.
        reach = gap / (2 * a)
        end = np.maximum(np.minimum(np.floor((goal + reach) / gap) * gap, q - gap), edge)
        entry, leave = (a * (x + gap / 2 - goal) / gap for x in (q, end))
        steps = np.maximum(_descent_time(entry) - _descent_time(leave), 0) / contraction
        elapsed = elapsed + np.where(moving, steps, 0)
        stall = np.where(moving, np.maximum(reach, end - goal), stall)
        q = np.where(moving, end, q)
    # A step of the whole distance does not visit the values on the way.
    q = np.where(a == 1, nearest(goal, saturating(grid)), q)

    moved = q - goal != distance
    with np.errstate(divide="ignore", invalid="ignore"):
        reference = np.ceil(np.log(distance / stall) / contraction)
    counts = np.rint(elapsed), reference
    step, reference = (1 + np.where(moved, np.maximum(n, 1), 0) for n in counts)
    return QuadraticFreeze(step, reference, q * mirror, steepness * (q - goal) ** 2 / 2)


def _descent_time(x: np.ndarray) -> np.ndarray:
    """The integral of 1/round(y) from 1/2 to x, for an update of x gaps."""
    from scipy.special import digamma

    n = np.maximum(np.floor(x + 0.5), 1)
    return digamma(n) + np.euler_gamma + (x - n + 0.5) / n
