"""`quantize`: rounding arrays and tensors to the values that a format can represent."""

import secrets
from typing import Any

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels import cpu
from ulpfreeze.kernels.types import Key, check_rounding
from ulpfreeze.support.arrays import as_floats, dtype_name, is_float, is_tensor
from ulpfreeze.support.checks import check_seed
from ulpfreeze.support.uncompiled import uncompiled


@uncompiled
def quantize(
    x: Any, format: str | Format = "bf16", rounding: str = "nearest", seed: int | None = None
) -> Any:
    """Round values to those that a format can represent, in a single exact rounding.

    Args:
        x: An array, a tensor, a number or a list of numbers. It is not changed.
        format: The format, as anything that `get_format` accepts.
        rounding: `"nearest"` (ties to even) or `"stochastic"`.
        seed: The seed for stochastic rounding. None draws a fresh one. No global random generator
            is used or changed.

    Returns:
        The rounded values. An array or a tensor keeps its type, dtype and shape.

    Raises:
        InputError: If `x` does not hold floats, is a DTensor, or has a dtype that cannot hold every
            value of the format; or if `format`, `rounding` or `seed` is invalid.
    """
    fmt = get_format(format)
    if rounding == "kahan":
        raise InputError(
            "Kahan summation needs state from step to step: use optim.LowPrecision, "
            "or choose nearest or stochastic"
        )
    check_rounding(rounding, ("nearest", "stochastic"))
    key = None
    if rounding == "stochastic":
        key = Key(secrets.randbits(64) if seed is None else check_seed(seed))
    if hasattr(x, "placements"):
        raise InputError(
            "cannot round a DTensor, because its scales and random bits depend on every rank's "
            "shard: pass its full_tensor(), or let optim.LowPrecision round the parameter"
        )
    values = x if hasattr(x, "dtype") else np.asarray(x)
    if values is not x and values.dtype.kind in "iu":  # Python's integers
        values = values.astype(np.float64)
    if not is_float(values) or dtype_name(values) == "float128":
        raise InputError(f"cannot round {dtype_name(values)} values: pass float32 or float64")
    check_holds(dtype_name(values), fmt)
    if is_tensor(x):
        from ulpfreeze.kernels.tensors import round_tensor

        return round_tensor(x, fmt, key)
    rounded = cpu.round_array(as_floats(values), fmt, key).astype(values.dtype, copy=False)
    return rounded if rounded.ndim or isinstance(x, np.ndarray) else rounded[()]


def check_holds(dtype: str, fmt: Format) -> None:
    """Refuse a low-precision dtype that would round the format's values a second time."""
    if dtype in ("float32", "float64"):
        return
    storage = get_format(dtype)
    if fmt.scaled or fmt.block:
        fits = storage.exponent_bits >= 8
    else:
        fits = fmt.largest <= storage.largest and fmt.smallest >= storage.smallest
    if not fits or fmt.mantissa_bits > storage.mantissa_bits:
        raise InputError(f"{dtype} cannot hold every {fmt.name} value: convert to float32 first")
