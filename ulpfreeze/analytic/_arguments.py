"""Checks of the closed forms' arguments. A check of numbers returns them as a float64 array."""

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format
from ulpfreeze.support.arrays import is_tensor


def as_array(name: str, value: ArrayLike) -> np.ndarray:
    """Real numbers in their own dtype, from anything array-like, a torch tensor included."""
    if is_tensor(value):
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind == "b" or not np.can_cast(array.dtype, np.longdouble):
        raise InputError(f"{name} is not a real number or an array of them: got {value!r:.60}")
    return array


def require(name: str, values: np.ndarray, valid: np.ndarray, wanted: str) -> np.ndarray:
    if not np.all(valid):
        culprit = np.broadcast_to(values, np.shape(valid))[~np.asarray(valid)].flat[0]
        raise InputError(f"{name} must be {wanted}: got {culprit:g}")
    return values


def finite(name: str, value: ArrayLike) -> np.ndarray:
    values = as_array(name, value).astype(np.float64, copy=False)
    return require(name, values, np.isfinite(values), "finite")


def positive(name: str, value: ArrayLike) -> np.ndarray:
    values = finite(name, value)
    return require(name, values, values > 0, "above 0")


def not_negative(name: str, value: ArrayLike) -> np.ndarray:
    values = finite(name, value)
    return require(name, values, values >= 0, "0 or more")


def limit(name: str, value: ArrayLike) -> np.ndarray:
    """0 or more, where infinity has a meaning."""
    values = as_array(name, value).astype(np.float64, copy=False)
    return require(name, values, values >= 0, "0 or more")


def beta(name: str, value: ArrayLike) -> np.ndarray:
    values = finite(name, value)
    return require(name, values, (values >= 0) & (values < 1), "at least 0 and below 1")


def count(name: str, value: ArrayLike) -> np.ndarray:
    values = finite(name, value)
    whole = (values >= 1) & (values == np.floor(values))
    return require(name, values, whole, "a whole number, at least 1")


def together(**arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """The arguments, broadcast against each other."""
    try:
        return tuple(np.broadcast_arrays(*arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} has shape {a.shape}" for name, a in arrays.items())
        raise InputError(f"{shapes}: give shapes that broadcast together") from None


def plain_format(spec: object, *, scaled_too: bool = False) -> Format:
    """A format in which a value's neighbours do not depend on the rest of its tensor."""
    fmt = get_format(spec)
    if fmt.block:
        raise InputError(
            f"fmt {fmt.name!r} has a scale for each block, so a weight's gap depends on its "
            "neighbours and has no closed form: use ulpfreeze.predict or ulpfreeze.quantize"
        )
    if fmt.scaled and not scaled_too:
        raise InputError(
            f"fmt {fmt.name!r} takes its scale from a whole tensor: use Histogram.of on the "
            "tensor, or divide by the scale yourself and drop ':scaled'"
        )
    return fmt
