"""What stochastic rounding and Kahan summation deliver."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import Thresholds, binade, gaps, limits, nearest, saturating, stored
from ulpfreeze.formats import Format


class StochasticStep(NamedTuple):
    """The chance that the weight changes, and the mean and variance of the rounding error."""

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
    """One stochastically rounded step from the stored weight.

    The bias is 0 for ideal random numbers. With `random_bits`, that many are added below the
    mantissa and the sum is cut, which leans toward zero. Past its largest value a format that
    saturates is biased too, and any other is refused. Raises InputError unless `fmt` holds
    `weight`, and `update` is finite.
    """
    grid = check.plain_format(fmt)
    q, d, bits = check.together(
        weight=stored("weight", weight, grid),
        update=check.finite("update", update),
        random_bits=check.count("random_bits", 1 if random_bits is None else random_bits),
    )
    x = q + d
    if grid.overflow != "saturate":
        wanted = f"within the range of {grid.name}, which ends at {grid.largest:g}"
        check.require("weight + update", x, np.abs(x) <= grid.largest, wanted)
    # The distance from the nearest value is formed from d, which q + d may have lost.
    near = nearest(x, saturating(grid))
    side = np.where(x < 0, -1.0, 1.0)
    offset = side * (d - (near - q))
    inward, outward = gaps(near, grid)
    gap = np.where(offset < 0, inward, outward)
    far = np.abs(offset) / gap  # the chance of the neighbour that is not the nearest
    if random_bits is not None:
        levels = 2.0 ** np.minimum(bits, 500)
        far = np.where(offset < 0, np.ceil(far * levels), np.floor(far * levels)) / levels
    far = np.where((np.abs(near) == grid.largest) & (offset > 0), 0.0, far)
    jump = side * np.copysign(gap, offset)
    chance = np.where(near == q, far, np.where(near + jump == q, 1 - far, 1.0))
    return StochasticStep(chance[()], far * jump - side * offset + 0.0, far * (1 - far) * gap**2)


def stochastic_snr(
    weight: ArrayLike, update: ArrayLike, steps: ArrayLike, fmt: str | Format = "bf16"
) -> np.ndarray:
    """The distance that `steps` equal updates travel, over its standard deviation.

    It reaches 1 about when the updates add up to one gap. Assumes that the gap stays the same on
    the way. It is infinite where nothing is rounded, and 0 where nothing moves. Raises InputError
    as `stochastic_step` does for `weight`, `update` and `fmt`.
    """
    chance, _, variance = stochastic_step(weight, update, fmt)
    d, n = check.finite("update", update), check.count("steps", steps)
    _, d, n = check.together(weight=chance, update=d, steps=n)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(chance == 0, 0.0, np.abs(d) * np.sqrt(n / variance))[()]


def kahan_buffer_limit(update: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """The magnitude at which a sum of equal updates, kept in `fmt` from 0, stops growing.

    It is infinite where the sum overflows first. Raises InputError if `update` is not finite.
    """
    grid = check.plain_format(fmt)
    d = np.abs(check.finite("update", update))
    ceiling = np.where(binade(d) == d, d, 2 * binade(d))
    limit = np.where(d <= grid.smallest / 2, 0.0, np.ldexp(ceiling, grid.mantissa_bits + 1))
    past = grid.largest if grid.overflow == "saturate" else np.inf
    return np.where(limit > grid.largest, past, limit)[()]


def kahan_thresholds(
    weight: ArrayLike, fmt: str | Format = "bf16", *, buffer: str | Format | None = None
) -> Thresholds:
    """The steady updates at or below which Kahan summation never moves the stored weight.

    The buffer, in `fmt` unless `buffer` names another format, starts at 0 and freezes before it has
    reached the weight's threshold. For a bf16 buffer these are 1/256 of `thresholds`, or 1/512 for
    an odd weight, which then moves once. Raises InputError if `weight` or its threshold is out of
    range.
    """
    grid = check.plain_format(fmt)
    store = grid if buffer is None else check.plain_format(buffer)
    down, up, even = limits(stored("weight", weight, grid), grid)

    def through_buffer(threshold: np.ndarray) -> np.ndarray:
        reachable = np.where(np.isinf(threshold), 0.0, threshold)
        wanted = f"within the range of the buffer's format, {store.name}"
        check.require("weight's threshold", reachable, reachable <= store.largest, wanted)
        # An even weight outlasts a buffer that stops on its threshold; an odd one does not.
        inward, outward = gaps(nearest(reachable, store), store)
        gap = np.maximum(np.where(even, outward, inward), store.smallest)
        return np.where(np.isinf(threshold), np.inf, gap / 2)[()]

    return Thresholds(through_buffer(down), through_buffer(up), np.ones_like(even)[()])
