"""Floating-point formats as frozen data, and looking them up by name."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from ulpfreeze.errors import InputError

__all__ = ["FORMATS", "Format", "get_format"]

Specials = Literal["ieee", "fn", "fnuz", "none"]
Overflow = Literal["inf", "nan", "saturate"]

_ALLOWED_OVERFLOWS: dict[str, tuple[Overflow, ...]] = {
    "ieee": ("inf", "nan", "saturate"),
    "fn": ("nan", "saturate"),
    "fnuz": ("nan", "saturate"),
    "none": ("saturate",),
}


@dataclass(frozen=True)
class Format:
    """A binary floating-point format. Use `get_format` to look up a standard one.

    The limits, such as `largest`, are those of one element, before any scale is applied.

    Args:
        name: The format's key in results.
        exponent_bits: The number of exponent bits, from 2 to 11.
        mantissa_bits: The number of stored mantissa bits, from 1 to 52. bf16 has 7.
        bias: The exponent bias.
        specials: Which codes are not finite numbers. `ieee` reserves the top exponent for
            infinities and NaN; `fn` reserves only the top code, for NaN; `fnuz` has NaN in place of
            -0; `none` has only finite values.
        overflow: What a value that rounds past `largest` becomes: `inf`, `nan`, or with `saturate`
            the largest value.
        subnormals: If False, a value below the smallest normal one rounds to that value or to 0.
        scaled: If True, each tensor is divided by the smallest power of two that brings it within
            the format's range.
        block: The number of consecutive elements along the last axis that share a scale, or 0 for
            no block scales.
        block_scale: The format of a block's scale.

    Raises:
        InputError: If `exponent_bits`, `mantissa_bits` or `bias` gives values that float64 cannot
            hold, or if `specials` has no code for the chosen `overflow`.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = "ieee"
    overflow: Overflow = "inf"
    subnormals: bool = True
    scaled: bool = False
    block: int = 0
    block_scale: Literal["e8m0", "e4m3"] = "e8m0"

    def __post_init__(self) -> None:
        if not (2 <= self.exponent_bits <= 11 and 1 <= self.mantissa_bits <= 52):
            raise InputError(
                f"format {self.name!r} is out of range: use 2 to 11 exponent bits "
                "and 1 to 52 mantissa bits"
            )
        if self.min_exponent < -1022 or self.max_exponent > 1023:
            raise InputError(
                f"format {self.name!r}: a bias of {self.bias} gives exponents outside float64's "
                "range: choose a bias that keeps them from -1022 to 1023"
            )
        if self.overflow not in _ALLOWED_OVERFLOWS[self.specials]:
            raise InputError(
                f"format {self.name!r} cannot overflow to {self.overflow}: "
                f"choose {' or '.join(_ALLOWED_OVERFLOWS[self.specials])}"
            )

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal value."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest finite value."""
        reserved_exponents = 1 if self.specials == "ieee" else 0
        return 2**self.exponent_bits - 1 - reserved_exponents - self.bias

    @property
    def largest(self) -> float:
        """The largest finite value."""
        ulps_below_two = 2 if self.specials == "fn" else 1  # in `fn`, the top code is NaN
        return math.ldexp(2 - ulps_below_two * 2.0**-self.mantissa_bits, self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value that is not subnormal."""
        return math.ldexp(1.0, self.min_exponent)

    @property
    def smallest(self) -> float:
        """The smallest value above zero."""
        if not self.subnormals:
            return self.smallest_normal
        return math.ldexp(1.0, self.min_exponent - self.mantissa_bits)

    @property
    def bits(self) -> float:
        """The bits stored per weight, including its share of a block's scale."""
        return 1 + self.exponent_bits + self.mantissa_bits + (8 / self.block if self.block else 0)


def _ieee(name: str, exponent_bits: int, mantissa_bits: int) -> Format:
    return Format(name, exponent_bits, mantissa_bits, 2 ** (min(exponent_bits, 12) - 1) - 1)


FORMATS: dict[str, Format] = {
    f.name: f
    for f in (
        _ieee("fp32", 8, 23),
        _ieee("tf32", 8, 10),
        _ieee("bf16", 8, 7),
        _ieee("fp16", 5, 10),
        Format("e4m3", 4, 3, 7, "fn", "nan"),
        _ieee("e5m2", 5, 2),
        Format("e4m3fnuz", 4, 3, 8, "fnuz", "nan"),
        Format("e5m2fnuz", 5, 2, 16, "fnuz", "nan"),
        Format("e4m3b11fnuz", 4, 3, 11, "fnuz", "nan"),
        _ieee("e4m3ieee", 4, 3),
        Format("e3m2", 3, 2, 3, "none", "saturate"),
        Format("e2m3", 2, 3, 1, "none", "saturate"),
        Format("e2m1", 2, 1, 1, "none", "saturate"),
        Format("mxfp8", 4, 3, 7, "fn", "saturate", block=32),
        Format("mxfp8_e5m2", 5, 2, 15, "ieee", "saturate", block=32),
        Format("mxfp6", 2, 3, 1, "none", "saturate", block=32),
        Format("mxfp6_e3m2", 3, 2, 3, "none", "saturate", block=32),
        Format("mxfp4", 2, 1, 1, "none", "saturate", block=32),
        Format("nvfp4", 2, 1, 1, "none", "saturate", block=16, block_scale="e4m3"),
    )
}

ALIASES = {
    "float32": "fp32",
    "float": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "e4m3fn": "e4m3",
    "float8_e4m3fn": "e4m3",
    "float8_e4m3": "e4m3ieee",  # in ml_dtypes this is not OCP's e4m3: its largest value is 240
    "float8_e3m4": "e3m4",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2fnuz": "e5m2fnuz",
    "float8_e4m3b11fnuz": "e4m3b11fnuz",
    "float6_e3m2fn": "e3m2",
    "float6_e2m3fn": "e2m3",
    "float4_e2m1fn": "e2m1",
    "float4_e2m1fn_x2": "e2m1",
    "mxfp8_e4m3": "mxfp8",
    "mxfp6_e2m3": "mxfp6",
    "mxfp4_e2m1": "mxfp4",
}

_OPTIONS: dict[str, dict[str, Any]] = {
    "scaled": {"scaled": True},
    "saturate": {"overflow": "saturate"},
    "nan": {"overflow": "nan"},
    "inf": {"overflow": "inf"},
    "nosub": {"subnormals": False},
}


def get_format(spec: object) -> Format:
    """Look up a format by its name or dtype.

    Args:
        spec: A name such as `"bf16"`, a torch or ml_dtypes dtype, or a `Format`, which is returned
            as it is. Options follow a colon: `e4m3:scaled`, `e5m2:saturate`, `fp16:nosub`.

    Returns:
        The `Format`.

    Raises:
        InputError: If the name or an option is unknown, or an option does not apply to the format.
            The message suggests the closest known name.
    """
    if isinstance(spec, Format):
        return spec
    text = str(getattr(spec, "__name__", spec)).strip().lower()
    base, *options = text.removeprefix("torch.").removeprefix("ml_dtypes.").split(":")
    fmt = _format_named(ALIASES.get(base, base))
    for option in options:
        if option not in _OPTIONS:
            raise InputError(
                f"unknown option {option!r} in format {text!r}: choose from {', '.join(_OPTIONS)}"
            )
        fmt = replace(fmt, name=f"{fmt.name}:{option}", **_OPTIONS[option])
    if fmt.block and fmt.overflow != "saturate":
        raise InputError(f"format {text!r}: block formats always saturate; drop the option")
    if fmt.scaled and (fmt.exponent_bits > 5 or (fmt.block and fmt.block_scale == "e8m0")):
        raise InputError(f"format {text!r} has enough range without a tensor scale: drop ':scaled'")
    return fmt


def get_formats(specs: object) -> list[Format]:
    """Look up one format or several, keeping their order and dropping repeats."""
    if isinstance(specs, Iterable) and not isinstance(specs, str | type):
        formats = [get_format(spec) for spec in specs]
    else:
        formats = [get_format(specs)]
    by_name = {fmt.name: fmt for fmt in formats}
    if not by_name:
        raise InputError("no format was given: name at least one, such as 'bf16'")
    return list(by_name.values())


def _format_named(name: str) -> Format:
    if name in FORMATS:
        return FORMATS[name]
    if match := re.fullmatch(r"m([0-9]{1,3})", name):
        if not 1 <= int(match[1]) <= 23:
            raise InputError(f"format {name!r} is out of range: use m1 to m23")
        return _ieee(f"m{int(match[1])}", 8, int(match[1]))
    if match := re.fullmatch(r"e([0-9]{1,3})m([0-9]{1,3})", name):
        return _ieee(name, int(match[1]), int(match[2]))
    close = difflib.get_close_matches(name, [*FORMATS, *ALIASES], n=1, cutoff=0.4)
    hint = f"did you mean {close[0]!r}? " if close else ""
    if name in ("fp8", "float8"):
        hint = "did you mean 'e4m3' or 'e5m2'? "
    raise InputError(f"unknown format {name!r}: {hint}`ulpfreeze formats` lists them all")
