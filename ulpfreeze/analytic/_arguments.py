"""Argument checks for `analytic`. Each check of numbers returns them as a float64 array."""

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format
from ulpfreeze.support.arrays import is_tensor


def as_array(name: str, value: ArrayLike) -> np.ndarray:
    """Convert an array-like or a torch tensor to an array of real numbers, keeping its dtype."""
    if is_tensor(value):
        low_precision = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if low_precision else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind == "b" or not np.can_cast(array.dtype, np.longdouble):
        raise InputError(f"{name} is not a real number or an array of them: got {value!r:.60}")
    return array


def require(name: str, values: np.ndarray, valid: np.ndarray, wanted: str) -> np.ndarray:
    if not np.all(valid):
        first_invalid = np.broadcast_to(values, np.shape(valid))[~np.asarray(valid)].flat[0]
        raise InputError(f"{name} must be {wanted}: got {first_invalid:g}")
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


def not_negative_or_infinite(name: str, value: ArrayLike) -> np.ndarray:
    values = as_array(name, value).astype(np.float64, copy=False)
    return require(name, values, values >= 0, "0 or more")


def beta(name: str, value: ArrayLike) -> np.ndarray:
    values = finite(name, value)
    return require(name, values, (values >= 0) & (values < 1), "at least 0 and below 1")


def positive_integer(name: str, value: ArrayLike) -> np.ndarray:
    values = finite(name, value)
    whole = (values >= 1) & (values == np.floor(values))
    return require(name, values, whole, "a whole number, at least 1")


def broadcast(**arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return tuple(np.broadcast_arrays(*arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} has shape {a.shape}" for name, a in arrays.items())
        raise InputError(f"{shapes}: give shapes that broadcast together") from None


def supported_format(spec: object, *, allow_tensor_scale: bool = False) -> Format:
    """Look up a format, and refuse one in which a weight's gap depends on other weights."""
    fmt = get_format(spec)
    if fmt.block:
        raise InputError(
            f"fmt {fmt.name!r} has a scale for each block, so a weight's gap depends on the "
            "other weights in its block and has no closed form: use ulpfreeze.predict or "
            "ulpfreeze.quantize"
        )
    if fmt.scaled and not allow_tensor_scale:
        raise InputError(
            f"fmt {fmt.name!r} takes its scale from a whole tensor: use Histogram.of on the "
            "tensor, or divide by the scale yourself and drop ':scaled'"
        )
    return fmt
