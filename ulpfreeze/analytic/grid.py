"""The gaps around a stored weight, and the updates that cross them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.formats import Format
from ulpfreeze.kernels.reference import round_to, spacing


class Thresholds(NamedTuple):
    """A weight stays while `-down < update < up`, and at either limit too where `ties_stay`."""

    down: np.ndarray
    up: np.ndarray
    ties_stay: np.ndarray


def ulp(weight: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """The gap from the stored weight to the next value away from zero.

    Among subnormals it is constant. At the largest value it is the gap that would follow. Raises
    InputError for a `weight` that `fmt` cannot hold.
    """
    grid = check.plain_format(fmt)
    return gaps(stored("weight", weight, grid), grid)[1][()]


def thresholds(weight: ArrayLike, fmt: str | Format = "bf16") -> Thresholds:
    """The exact downward and upward updates that the stored weight must exceed to move.

    Each is half the gap on its side, so at a power of two the one toward zero is half the other.
    The outward one is infinite at the largest value of a format that saturates. Raises InputError
    for a `weight` that `fmt` cannot hold.
    """
    grid = check.plain_format(fmt)
    down, up, ties_stay = limits(stored("weight", weight, grid), grid)
    return Thresholds(down[()], up[()], ties_stay[()])


def is_frozen(weight: ArrayLike, update: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """Whether adding the signed `update` leaves the stored weight as it was.

    Raises InputError for a `weight` that `fmt` cannot hold, or an update that is not finite.
    """
    grid = check.plain_format(fmt)
    q, d = stored("weight", weight, grid), check.finite("update", update)
    check.together(weight=q, update=d)
    return holds(limits(q, grid), d)


def critical_lr(
    weight: ArrayLike, fmt: str | Format = "bf16", *, update_per_lr: ArrayLike = 1.0
) -> np.ndarray:
    """The learning rate below which the stored weight moves in neither direction.

    `update_per_lr` is the update's size at rate 1: the gradient's magnitude for SGD, 1 for
    sign-like optimizers, `adam_update_size` for Adam. Raises InputError unless it is above 0, and
    `fmt` holds `weight`.
    """
    down, up, _ = thresholds(weight, fmt)
    size = check.positive("update_per_lr", update_per_lr)
    check.together(weight=down, update_per_lr=size)
    return np.minimum(down, up) / size


def largest_moving_weight(
    lr: ArrayLike, fmt: str | Format = "bf16", *, update_per_lr: ArrayLike = 1.0
) -> np.ndarray:
    """The largest stored magnitude that an update of `lr * update_per_lr` moves; 0 if none.

    As a rule it is a power of two, which moves toward zero only. Raises InputError unless both
    factors are above 0, and `fmt` has no scale.
    """
    grid = check.plain_format(fmt)
    rate, size = check.positive("lr", lr), check.positive("update_per_lr", update_per_lr)
    rate, size = check.together(lr=rate, update_per_lr=size)
    d = rate * size
    with np.errstate(over="ignore"):
        edge = np.ldexp(binade(d), grid.mantissa_bits + 2)
    best = np.clip(edge, grid.smallest_normal, grid.largest)
    # On a tie an even value stays, and the odd value below it moves.
    best = np.where(holds(limits(best, grid), -d), best - gaps(best, grid)[0], best)
    return np.where(holds(limits(best, grid), -d), 0.0, best)[()]


def mantissa_needed(weight: ArrayLike, update: ArrayLike) -> np.ndarray:
    """The fewest stored mantissa bits, at least 1, at which `update` exceeds both thresholds.

    Assumes that the exponent's range holds the weight as a normal number. bf16 has 7 bits. Raises
    InputError for an update of 0, or a `weight` that is not finite.
    """
    w, d = check.finite("weight", weight), check.finite("update", update)
    w, d = check.together(weight=w, update=d)
    check.require("update", d, d != 0, "above or below 0, as no mantissa is enough for 0")
    significand, exponent = np.frexp(np.abs(w))
    fraction, update_exponent = np.frexp(np.abs(d))
    bits = np.maximum(exponent - update_exponent - (fraction > 0.5), 1)
    # With so few bits the weight may round up to a power of two, where the gap doubles.
    rounds_up = 1 - significand <= np.ldexp(1.0, -bits - 2)
    short = rounds_up & (np.abs(d) <= np.ldexp(1.0, exponent - bits - 1))
    return np.where(w == 0, 1, bits + short).astype(np.int64)[()]


def rho(weight: ArrayLike, update: ArrayLike, fmt: str | Format = "bf16") -> np.ndarray:
    """The indicator `|update| / (eps * |weight|)`, with `eps = 2^-(m+1)`, of the stored weight.

    A normal weight stays at 1/2 or less and moves above 1. In between, and for subnormals, rho
    cannot tell and `is_frozen` can. It is infinite for a zero weight, and 0 for a zero update.
    Raises InputError for a `weight` that `fmt` cannot hold.
    """
    grid = check.plain_format(fmt)
    q, d = stored("weight", weight, grid), check.finite("update", update)
    q, d = check.together(weight=q, update=d)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(d == 0, 0.0, np.ldexp(np.abs(d / q), grid.mantissa_bits + 1))[()]


def stored(name: str, value: ArrayLike, fmt: Format) -> np.ndarray:
    """An argument as the format stores it."""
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
    """The largest power of two at or below each magnitude; 0 for 0."""
    return np.where(values == 0, 0.0, np.ldexp(0.5, np.frexp(values)[1]))


def gaps(q: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """The gaps from stored values toward zero, and away from it."""
    return spacing(np.nextafter(q, 0), fmt), spacing(q, fmt)


def limits(q: np.ndarray, fmt: Format) -> Thresholds:
    """`thresholds` of values that are already stored."""
    inward, outward = gaps(q, fmt)
    even = np.abs(q) / outward % 2 == 0
    if not fmt.subnormals:
        # Both ends of the gap next to zero are even. Zero takes the tie, so stop just short of it.
        inward = np.where(np.abs(q) == fmt.smallest, inward * (1 - 2.0**-52), inward)
    if fmt.overflow == "saturate":
        outward = np.where(np.abs(q) == fmt.largest, np.inf, outward)
    down, up = np.where(q < 0, outward, inward), np.where(q < 0, inward, outward)
    return Thresholds(down / 2, up / 2, even)


def holds(bounds: Thresholds, update: np.ndarray) -> np.ndarray:
    threshold = np.where(update < 0, bounds.down, bounds.up)
    size = np.abs(update)
    return (size < threshold) | ((size == threshold) & bounds.ties_stay)
