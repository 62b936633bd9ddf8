"""When weight decay, Adam's second moment and a moving average stop changing."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import Thresholds, holds, limits, stored, thresholds
from ulpfreeze.formats import Format
from ulpfreeze.support.checks import check_choice


class DecayLimits(NamedTuple):
    """Decay rates: every value stalls up to `all_stall`, and none stalls above `none_stall`."""

    all_stall: float
    none_stall: float


def decay_stalls(value: ArrayLike, rate: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """Whether `value * (1 - rate)` rounds back to the stored value.

    `rate` is `lr * weight_decay` for decoupled weight decay, and `1 - beta` for a moment with no
    gradient. The decay is rounded by itself, as torch's AdamW does unless it is fused. Raises
    InputError unless it is in [0, 1], and `fmt` holds `value`.
    """
    grid = check.plain_format(fmt)
    q, r = stored("value", value, grid), check.not_negative("rate", rate)
    check.together(value=q, rate=check.require("rate", r, r <= 1, "at most 1"))
    return holds(limits(q, grid), -r * q)


def decay_limits(fmt: str | Format = "bf16") -> DecayLimits:
    """The rates between which `decay_stalls` depends on the value: 0.00195 and 0.00388 in bf16.

    A tensor scale does not change them. The smallest normal value and the subnormals are the
    exception: they stall at higher rates too. Raises InputError if `fmt` has a block scale.
    """
    bits = check.plain_format(fmt, scaled_too=True).mantissa_bits
    return DecayLimits(2.0 ** -(bits + 2), 1 / (2.0 ** (bits + 1) + 2))


def second_moment_stall_chance(
    beta2: ArrayLike = 0.999,
    fmt: str | Format = "bf16",
    *,
    moment: ArrayLike | None = None,
    ratio: ArrayLike = 1.0,
    rounding: Literal["nearest", "stochastic"] = "nearest",
) -> np.ndarray:
    """The chance that one step leaves Adam's second moment as it was: 0.946 at the defaults.

    The gradient is Gaussian with mean 0 and variance `ratio * moment`, and the step is rounded
    once. With no `moment`, it is a normal number with the mean significand, 1/ln 2. Where
    `decay_stalls(moment, 1 - beta2)`, the moment can rise and never fall: `ratio` then sinks during
    a run, and the chance nears 1. `rounding` is that of the step. Raises InputError for a moment
    that is 0 in `fmt`.
    """
    from scipy.special import gammainc

    check_choice("rounding", rounding, ("nearest", "stochastic"))
    grid = check.plain_format(fmt)
    if moment is None:
        down = up = np.asarray(np.log(2) / 2.0 ** (grid.mantissa_bits + 1))
    else:
        v = stored("moment", moment, grid)
        check.require("moment", v, v > 0, f"above 0 when stored in {grid.name}")
        down, up = (threshold / v for threshold in limits(v, grid)[:2])
    b2, mean = check.beta("beta2", beta2), check.positive("ratio", ratio)
    b2, _, mean = check.together(beta2=b2, moment=down, ratio=mean)
    down, up = down / (1 - b2), up / (1 - b2)

    def mass(low: ArrayLike, high: ArrayLike, power: int = 0) -> np.ndarray:
        """E[z^power; low < z < high], for z = g^2 / moment and a power of 0 or 1."""
        a, b = (gammainc(power + 0.5, np.maximum(z, 0) / (2 * mean)) for z in (low, high))
        return mean**power * (b - a)

    if rounding == "nearest":
        return mass(1 - down, 1 + up)
    # The chance to stay falls in a line from 1, at z = 1, to 0 a whole gap away.
    below, above = mass(1 - 2 * down, 1), mass(1, 1 + 2 * up)
    lost_below = (below - mass(1 - 2 * down, 1, 1)) / (2 * down)
    lost_above = (mass(1, 1 + 2 * up, 1) - above) / (2 * up)
    return below + above - lost_below - lost_above


def ema_dead_zone(average: ArrayLike, decay: ArrayLike, fmt: str | Format = "bf16") -> Thresholds:
    """How far below and above the stored average its target can be without moving it.

    The step `average + (1 - decay) * (target - average)` is rounded once. Raises InputError unless
    `decay` is in [0, 1), and `fmt` holds `average`.
    """
    grid = check.plain_format(fmt)
    q, keep = stored("average", average, grid), check.beta("decay", decay)
    q, keep = check.together(average=q, decay=keep)
    down, up, ties_stay = thresholds(q, grid)
    return Thresholds(down / (1 - keep), up / (1 - keep), ties_stay)


def ema_stalls(
    average: ArrayLike, target: ArrayLike, decay: ArrayLike, fmt: str | Format = "bf16"
) -> np.ndarray:
    """Whether `target` lies in the stored average's `ema_dead_zone`.

    Raises InputError as that does for `average`, `decay` and `fmt`.
    """
    grid = check.plain_format(fmt)
    q, goal, keep = check.together(
        average=stored("average", average, grid),
        target=check.finite("target", target),
        decay=check.beta("decay", decay),
    )
    return holds(limits(q, grid), (1 - keep) * (goal - q))
