"""How much of an update gets through under stochastic rounding and Kahan summation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import (
    Thresholds,
    as_stored,
    binade,
    gaps,
    nearest,
    saturating,
    stored_thresholds,
)
from ulpfreeze.formats import Format


class StochasticStep(NamedTuple):
    """The statistics of one stochastically rounded step.

    Attributes:
        move_chance: The probability that the weight changes.
        bias: The mean of the rounding error.
        variance: The variance of the rounding error.
    """

    move_chance: np.ndarray
    bias: np.ndarray
    variance: np.ndarray


def stochastic_step(
    weight: ArrayLike,
    update: ArrayLike,
    fmt: str | Format = "bf16",
    *,
    random_bits: ArrayLike | None = None,
) -> StochasticStep:
    """Return the statistics of one stochastically rounded update of the stored weight.

    The bias is 0 for ideal random numbers, except past the largest value of a format that
    saturates.

    Args:
        weight: The weight, which is first rounded to `fmt`.
        update: The signed update.
        fmt: The storage format.
        random_bits: The number of random bits that are added below the mantissa before the sum is
            truncated, which biases it toward zero. None stands for ideal random numbers.

    Returns:
        A `StochasticStep`.

    Raises:
        InputError: If `fmt` cannot hold `weight`, `update` is not finite, or their sum overflows a
            format that does not saturate.
    """
    grid = check.supported_format(fmt)
    q, d, bits = check.broadcast(
        weight=as_stored("weight", weight, grid),
        update=check.finite("update", update),
        random_bits=check.positive_integer(
            "random_bits", 1 if random_bits is None else random_bits
        ),
    )
    x = q + d
    if grid.overflow != "saturate":
        wanted = f"within the range of {grid.name}, which ends at {grid.largest:g}"
        check.require("weight + update", x, np.abs(x) <= grid.largest, wanted)
    # Compute the distance from the nearest value from d, which may be too small to show in q + d.
    near = nearest(x, saturating(grid))
    side = np.where(x < 0, -1.0, 1.0)
    offset = side * (d - (near - q))
    inward, outward = gaps(near, grid)
    gap = np.where(offset < 0, inward, outward)
    far_probability = np.abs(offset) / gap  # of rounding to the farther neighbour
    if random_bits is not None:
        levels = 2.0 ** np.minimum(bits, 500)
        in_levels = far_probability * levels
        far_probability = np.where(offset < 0, np.ceil(in_levels), np.floor(in_levels)) / levels
    far_probability = np.where((np.abs(near) == grid.largest) & (offset > 0), 0.0, far_probability)
    jump = side * np.copysign(gap, offset)
    chance = np.where(
        near == q, far_probability, np.where(near + jump == q, 1 - far_probability, 1.0)
    )
    bias = far_probability * jump - side * offset + 0.0  # adding 0.0 turns -0 into +0
    variance = far_probability * (1 - far_probability) * gap**2
    return StochasticStep(chance[()], bias, variance)


def stochastic_snr(
    weight: ArrayLike, update: ArrayLike, steps: ArrayLike, fmt: str | Format = "bf16"
) -> np.ndarray:
    """Return the signal-to-noise ratio of many equal updates under stochastic rounding.

    It reaches 1 at about the step when the updates add up to one gap. It assumes that the gap stays
    the same as the weight moves.

    Args:
        weight: The initial weight, which is first rounded to `fmt`.
        update: The signed update of each step.
        steps: The number of steps.
        fmt: The storage format.

    Returns:
        The expected displacement divided by its standard deviation. It is infinite where the sum
        needs no rounding, and 0 where the weight never changes.

    Raises:
        InputError: If `steps` is not a positive integer, or `stochastic_step` refuses the other
            arguments.
    """
    chance, _, variance = stochastic_step(weight, update, fmt)
    d, n = check.finite("update", update), check.positive_integer("steps", steps)
    _, d, n = check.broadcast(weight=chance, update=d, steps=n)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(chance == 0, 0.0, np.abs(d) * np.sqrt(n / variance))[()]


def kahan_buffer_limit(update: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """Return the magnitude at which a low-precision sum of equal updates stops growing.

    Args:
        update: The update of each step. The sum starts from 0.
        fmt: The format in which the sum is stored.

    Returns:
        The sum's final magnitude. It is infinite where the sum overflows first.

    Raises:
        InputError: If `update` is not finite.
    """
    grid = check.supported_format(fmt)
    d = np.abs(check.finite("update", update))
    ceiling = np.where(binade(d) == d, d, 2 * binade(d))
    limit = np.where(d <= grid.smallest / 2, 0.0, np.ldexp(ceiling, grid.mantissa_bits + 1))
    on_overflow = grid.largest if grid.overflow == "saturate" else np.inf
    return np.where(limit > grid.largest, on_overflow, limit)[()]


def kahan_thresholds(
    weight: ArrayLike, fmt: str | Format = "bf16", *, buffer: str | Format | None = None
) -> Thresholds:
    """Return the constant updates at or below which Kahan summation never changes the weight.

    The compensation buffer starts at 0, and with such updates it freezes before it reaches the
    weight's threshold. For a bf16 buffer the results are 1/256 of `thresholds`, or 1/512 for an odd
    weight (one whose last bit is 1), which then changes once.

    Args:
        weight: The weight, which is first rounded to `fmt`.
        fmt: The storage format.
        buffer: The buffer's format. The default is `fmt`.

    Returns:
        The `Thresholds` of each weight.

    Raises:
        InputError: If `fmt` cannot hold `weight`, or the buffer's format cannot hold its threshold.
    """
    grid = check.supported_format(fmt)
    buffer_format = grid if buffer is None else check.supported_format(buffer)
    down, up, even = stored_thresholds(as_stored("weight", weight, grid), grid)

    def through_buffer(threshold: np.ndarray) -> np.ndarray:
        reachable = np.where(np.isinf(threshold), 0.0, threshold)
        wanted = f"within the range of the buffer's format, {buffer_format.name}"
        check.require("weight's threshold", reachable, reachable <= buffer_format.largest, wanted)
        # A buffer that stops exactly on the threshold moves an odd weight, but not an even one.
        inward, outward = gaps(nearest(reachable, buffer_format), buffer_format)
        gap = np.maximum(np.where(even, outward, inward), buffer_format.smallest)
        return np.where(np.isinf(threshold), np.inf, gap / 2)[()]

    return Thresholds(through_buffer(down), through_buffer(up), np.ones_like(even)[()])
