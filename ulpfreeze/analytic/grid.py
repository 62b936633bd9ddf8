"""The gaps between a stored weight and its neighbours, and the updates needed to cross them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.formats import Format
from ulpfreeze.kernels.reference import round_to, spacing


class Thresholds(NamedTuple):
    """The updates that a weight must exceed to change: it stays while `-down < update < up`.

    Attributes:
        down: The magnitude of the threshold for a negative update.
        up: The threshold for a positive update.
        ties_stay: True where the weight also stays at an update exactly on either threshold.
    """

    down: np.ndarray
    up: np.ndarray
    ties_stay: np.ndarray


def ulp(weight: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """Return the gap from the stored weight to the next representable value away from zero.

    Args:
        weight: The weight, which is first rounded to `fmt`.
        fmt: The storage format.

    Returns:
        The gap, or unit in the last place (ULP). Among subnormals it is constant. At the format's
        largest value it is the gap that would follow.

    Raises:
        InputError: If `fmt` cannot hold `weight`.
    """
    grid = check.supported_format(fmt)
    return gaps(as_stored("weight", weight, grid), grid)[1][()]


def thresholds(weight: ArrayLike, fmt: str | Format = "bf16") -> Thresholds:
    """Return the exact downward and upward updates that the stored weight must exceed to change.

    Each is half the gap on its side, so at a power of two the one toward zero is half the other. At
    the largest value of a format that saturates, the one away from zero is infinite.

    Args:
        weight: The weight, which is first rounded to `fmt`.
        fmt: The storage format.

    Returns:
        The `Thresholds` of each weight.

    Raises:
        InputError: If `fmt` cannot hold `weight`.
    """
    grid = check.supported_format(fmt)
    down, up, ties_stay = stored_thresholds(as_stored("weight", weight, grid), grid)
    return Thresholds(down[()], up[()], ties_stay[()])


def is_frozen(weight: ArrayLike, update: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """Tell whether an update is lost when it is added to the stored weight and rounded.

    Args:
        weight: The weight, which is first rounded to `fmt`.
        update: The signed update.
        fmt: The storage format.

    Returns:
        True where the weight does not change.

    Raises:
        InputError: If `fmt` cannot hold `weight`, or `update` is not finite.
    """
    grid = check.supported_format(fmt)
    q, d = as_stored("weight", weight, grid), check.finite("update", update)
    check.broadcast(weight=q, update=d)
    return is_within(stored_thresholds(q, grid), d)


def critical_lr(
    weight: ArrayLike, fmt: str | Format = "bf16", *, update_per_lr: ArrayLike = 1.0
) -> np.ndarray:
    """Return the learning rate below which the stored weight changes in neither direction.

    Args:
        weight: The weight, which is first rounded to `fmt`.
        fmt: The storage format.
        update_per_lr: The update's size at a learning rate of 1: the gradient's magnitude for SGD,
            1 for sign-based optimizers, and `adam_update_size` for Adam.

    Returns:
        The critical learning rate of each weight.

    Raises:
        InputError: If `fmt` cannot hold `weight`, or `update_per_lr` is not above 0.
    """
    down, up, _ = thresholds(weight, fmt)
    size = check.positive("update_per_lr", update_per_lr)
    check.broadcast(weight=down, update_per_lr=size)
    return np.minimum(down, up) / size


def largest_moving_weight(
    lr: ArrayLike, fmt: str | Format = "bf16", *, update_per_lr: ArrayLike = 1.0
) -> np.ndarray:
    """Return the largest stored magnitude that an update of `lr * update_per_lr` can change.

    Args:
        lr: The learning rate.
        fmt: The storage format.
        update_per_lr: The update's size at a learning rate of 1, as for `critical_lr`.

    Returns:
        The magnitude, or 0 if no weight changes. It is usually a power of two, which can move only
        toward zero.

    Raises:
        InputError: If `lr` or `update_per_lr` is not above 0, or `fmt` has a scale.
    """
    grid = check.supported_format(fmt)
    lrs, size = check.broadcast(
        lr=check.positive("lr", lr), update_per_lr=check.positive("update_per_lr", update_per_lr)
    )
    d = lrs * size
    with np.errstate(over="ignore"):
        edge = np.ldexp(binade(d), grid.mantissa_bits + 2)
    best = np.clip(edge, grid.smallest_normal, grid.largest)
    # On a tie an even value stays, and the odd value below it moves.
    best = np.where(is_within(stored_thresholds(best, grid), -d), best - gaps(best, grid)[0], best)
    return np.where(is_within(stored_thresholds(best, grid), -d), 0.0, best)[()]


def mantissa_needed(weight: ArrayLike, update: ArrayLike) -> np.ndarray:
    """Return the fewest mantissa bits with which an update changes the weight in both directions.

    It assumes that the weight is a normal number in the format's exponent range.

    Args:
        weight: The weight.
        update: The update. Its sign is ignored.

    Returns:
        The number of stored mantissa bits, at least 1. For comparison, bf16 has 7.

    Raises:
        InputError: If `update` is 0, or either argument is not finite.
    """
    w, d = check.finite("weight", weight), check.finite("update", update)
    w, d = check.broadcast(weight=w, update=d)
    check.require("update", d, d != 0, "nonzero, since an update of 0 changes no weight")
    significand, exponent = np.frexp(np.abs(w))
    fraction, update_exponent = np.frexp(np.abs(d))
    bits = np.maximum(exponent - update_exponent - (fraction > 0.5), 1)
    # With so few bits the weight may round up to a power of two, where the gap doubles.
    rounds_up = 1 - significand <= np.ldexp(1.0, -bits - 2)
    needs_one_more = rounds_up & (np.abs(d) <= np.ldexp(1.0, exponent - bits - 1))
    return np.where(w == 0, 1, bits + needs_one_more).astype(np.int64)[()]


def rho(weight: ArrayLike, update: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """Return the indicator `|update| / (eps * |weight|)` of whether an update is lost.

    Here `eps = 2^-(m+1)`, for m mantissa bits. A normal weight is frozen where rho is 1/2 or less,
    and changes where it is above 1. In between, and for subnormals, rho cannot tell: use
    `is_frozen`.

    Args:
        weight: The weight, which is first rounded to `fmt`.
        update: The update.
        fmt: The storage format.

    Returns:
        The indicator. It is 0 for a zero update, and otherwise infinite for a zero weight.

    Raises:
        InputError: If `fmt` cannot hold `weight`, or `update` is not finite.
    """
    grid = check.supported_format(fmt)
    q, d = as_stored("weight", weight, grid), check.finite("update", update)
    q, d = check.broadcast(weight=q, update=d)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(d == 0, 0.0, np.ldexp(np.abs(d / q), grid.mantissa_bits + 1))[()]


def as_stored(name: str, value: ArrayLike, fmt: Format) -> np.ndarray:
    """Check an argument, and round it to the format."""
    values = check.finite(name, value)
    q = nearest(values, fmt)
    wanted = f"within the range of {fmt.name}, which ends at {fmt.largest:g}"
    check.require(name, values, np.isfinite(q), wanted)
    return q


def nearest(values: np.ndarray, fmt: Format) -> np.ndarray:
    return round_to(np.ravel(values), fmt).reshape(np.shape(values))


def saturating(fmt: Format) -> Format:
    return replace(fmt, overflow="saturate")


def binade(values: np.ndarray) -> np.ndarray:
    """Return the largest power of two at or below each magnitude, and 0 for 0."""
    return np.where(values == 0, 0.0, np.ldexp(0.5, np.frexp(values)[1]))


def gaps(q: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """Return the gaps from stored values toward zero, and away from it."""
    return spacing(np.nextafter(q, 0), fmt), spacing(q, fmt)


def stored_thresholds(q: np.ndarray, fmt: Format) -> Thresholds:
    """Return the `thresholds` of values that are already rounded to the format."""
    inward, outward = gaps(q, fmt)
    even = np.abs(q) / outward % 2 == 0
    if not fmt.subnormals:
        # Both ends of the gap next to zero are even, and a tie rounds to zero. So the smallest
        # value's threshold lies just below the tie.
        inward = np.where(np.abs(q) == fmt.smallest, inward * (1 - 2.0**-52), inward)
    if fmt.overflow == "saturate":
        outward = np.where(np.abs(q) == fmt.largest, np.inf, outward)
    down, up = np.where(q < 0, outward, inward), np.where(q < 0, inward, outward)
    return Thresholds(down / 2, up / 2, even)


def is_within(bounds: Thresholds, update: np.ndarray) -> np.ndarray:
    """Return True where the update is too small to pass the thresholds."""
    threshold = np.where(update < 0, bounds.down, bounds.up)
    size = np.abs(update)
    return (size < threshold) | ((size == threshold) & bounds.ties_stay)
