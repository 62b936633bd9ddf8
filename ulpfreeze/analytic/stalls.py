"""When weight decay, Adam's second moment and a moving average stop changing."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import Thresholds, as_stored, is_within, stored_thresholds, thresholds
from ulpfreeze.formats import Format
from ulpfreeze.support.checks import check_choice


class DecayLimits(NamedTuple):
    """The range of decay rates in which it depends on the value whether decay is lost.

    Attributes:
        all_stall: At or below this decay rate, no value changes.
        none_stall: Above this decay rate, every value above the smallest normal one changes.
    """

    all_stall: float
    none_stall: float


def decay_stalls(value: ArrayLike, rate: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """Tell whether `value * (1 - rate)` rounds back to the stored value, so the decay is lost.

    The decay is rounded separately from the update, as in torch's AdamW unless that is fused.

    Args:
        value: The weight or moment, which is first rounded to `fmt`.
        rate: The decay rate: `lr * weight_decay` for decoupled weight decay, and `1 - beta` for a
            moment with no gradient.
        fmt: The storage format.

    Returns:
        True where the value does not change.

    Raises:
        InputError: If `rate` is outside [0, 1], or `fmt` cannot hold `value`.
    """
    grid = check.supported_format(fmt)
    q, r = as_stored("value", value, grid), check.not_negative("rate", rate)
    check.broadcast(value=q, rate=check.require("rate", r, r <= 1, "at most 1"))
    return is_within(stored_thresholds(q, grid), -r * q)


def decay_limits(fmt: str | Format = "bf16") -> DecayLimits:
    """Return the decay rates between which `decay_stalls` depends on the value.

    The smallest normal value and the subnormals are exceptions: they also stall at higher rates.

    Args:
        fmt: The storage format. A tensor scale does not change the limits.

    Returns:
        The `DecayLimits`: 0.00195 and 0.00388 for bf16.

    Raises:
        InputError: If `fmt` has block scales.
    """
    bits = check.supported_format(fmt, allow_tensor_scale=True).mantissa_bits
    return DecayLimits(2.0 ** -(bits + 2), 1 / (2.0 ** (bits + 1) + 2))


def second_moment_stall_chance(
    beta2: ArrayLike = 0.999,
    fmt: str | Format = "bf16",
    *,
    moment: ArrayLike | None = None,
    ratio: ArrayLike = 1.0,
    rounding: Literal["nearest", "stochastic"] = "nearest",
) -> np.ndarray:
    """Return the probability that one step leaves Adam's second moment unchanged.

    The gradient is Gaussian with mean 0, and the step is rounded once. Where
    `decay_stalls(moment, 1 - beta2)` is true, the moment can rise but never fall. `ratio` then
    sinks during a run, and the probability approaches 1.

    Args:
        beta2: The decay of the second moment.
        fmt: The format in which the moment is stored.
        moment: The moment's value. None stands for a normal number with the mean significand,
            1 / ln(2).
        ratio: The gradient's variance divided by the moment.
        rounding: How the step is rounded: `"nearest"` or `"stochastic"`.

    Returns:
        The probability: 0.946 at the defaults.

    Raises:
        InputError: If `moment` is not above 0 once rounded to `fmt`, `beta2` is outside [0, 1),
            `ratio` is not above 0, or `rounding` is unknown.
    """
    from scipy.special import gammainc

    check_choice("rounding", rounding, ("nearest", "stochastic"))
    grid = check.supported_format(fmt)
    if moment is None:
        down = up = np.asarray(np.log(2) / 2.0 ** (grid.mantissa_bits + 1))
    else:
        v = as_stored("moment", moment, grid)
        check.require("moment", v, v > 0, f"above 0 when stored in {grid.name}")
        down, up = (threshold / v for threshold in stored_thresholds(v, grid)[:2])
    b2, mean = check.beta("beta2", beta2), check.positive("ratio", ratio)
    b2, _, mean = check.broadcast(beta2=b2, moment=down, ratio=mean)
    down, up = down / (1 - b2), up / (1 - b2)

    def mass(low: ArrayLike, high: ArrayLike, power: int = 0) -> np.ndarray:
        """E[z^power; low < z < high], for z = g^2 / moment and a power of 0 or 1."""
        a, b = (gammainc(power + 0.5, np.maximum(z, 0) / (2 * mean)) for z in (low, high))
        return mean**power * (b - a)

    if rounding == "nearest":
        return mass(1 - down, 1 + up)
    # The probability of staying falls linearly from 1, at z = 1, to 0 a whole gap away.
    below, above = mass(1 - 2 * down, 1), mass(1, 1 + 2 * up)
    lost_below = (below - mass(1 - 2 * down, 1, 1)) / (2 * down)
    lost_above = (mass(1, 1 + 2 * up, 1) - above) / (2 * up)
    return below + above - lost_below - lost_above


def ema_dead_zone(average: ArrayLike, decay: ArrayLike, fmt: str | Format = "bf16") -> Thresholds:
    """Return how far a target can be from a stored moving average without changing it.

    The step `average + (1 - decay) * (target - average)` is rounded once.

    Args:
        average: The exponential moving average, which is first rounded to `fmt`.
        decay: The average's decay, such as 0.999.
        fmt: The storage format.

    Returns:
        The distances below and above the average, as `Thresholds`.

    Raises:
        InputError: If `decay` is outside [0, 1), or `fmt` cannot hold `average`.
    """
    grid = check.supported_format(fmt)
    q, decays = as_stored("average", average, grid), check.beta("decay", decay)
    q, decays = check.broadcast(average=q, decay=decays)
    down, up, ties_stay = thresholds(q, grid)
    return Thresholds(down / (1 - decays), up / (1 - decays), ties_stay)


def ema_stalls(
    average: ArrayLike, target: ArrayLike, decay: ArrayLike, fmt: str | Format = "bf16"
) -> np.ndarray:
    """Tell whether `target` lies within the stored moving average's `ema_dead_zone`.

    Args:
        average: The exponential moving average, which is first rounded to `fmt`.
        target: The value that the average follows.
        decay: The average's decay, such as 0.999.
        fmt: The storage format.

    Returns:
        True where the average does not change.

    Raises:
        InputError: If `decay` is outside [0, 1), `fmt` cannot hold `average`, or `target` is not
            finite.
    """
    grid = check.supported_format(fmt)
    q, targets, decays = check.broadcast(
        average=as_stored("average", average, grid),
        target=check.finite("target", target),
        decay=check.beta("decay", decay),
    )
    return is_within(stored_thresholds(q, grid), (1 - decays) * (targets - q))
