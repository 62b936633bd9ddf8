"""The options of a prediction, validated once."""

import math
import re
from dataclasses import dataclass
from typing import Self, cast

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_formats
from ulpfreeze.kernels.types import Rounding, check_rounding
from ulpfreeze.support.checks import check_seed, check_threshold

METHODS = ("projected", "carried")
_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?")
_PREFIX_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Options:
    formats: tuple[Format, ...]
    method: str = "projected"
    rounding: Rounding = "nearest"
    threshold: float = 0.5
    seed: int = 0
    device: str = "cpu"
    budget: float | None = None  # bytes to spend on keeping tensors in fp32
    master: bool = False  # True if the formats hold a copy of fp32 master weights

    @classmethod
    def of(
        cls,
        formats: object,
        method: str = "projected",
        rounding: str = "nearest",
        threshold: float = 0.5,
        seed: int = 0,
        device: object = "cpu",
        budget: float | str | None = None,
        master: bool = False,
    ) -> Self:
        if method not in METHODS:
            raise InputError(f"unknown method {method!r}: choose {' or '.join(METHODS)}")
        check_rounding(rounding)
        if master and (method, rounding) != ("projected", "nearest"):
            raise InputError(
                "with fp32 master weights, the low-precision copy is cast afresh at each step, so "
                "method and rounding do not apply: leave them out"
            )
        return cls(
            threshold=check_threshold(threshold),
            formats=tuple(get_formats(formats)),
            method=method,
            rounding=cast(Rounding, rounding),
            seed=check_seed(seed),
            device=str(device),
            budget=None if budget is None else _parse_size(budget),
            master=bool(master),
        )

    @property
    def carried(self) -> bool:
        """True if the replay carries the rounded weights from step to step.

        Stochastic rounding and Kahan summation work across steps, so they always need that.
        """
        return self.method == "carried" or self.rounding != "nearest"


def _parse_size(size: float | str) -> float:
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        count = float(number) * base ** _PREFIX_POWERS.get(prefix, 0)
        if math.isfinite(count):
            return count
    raise InputError(f"budget must be a size such as 200MB or 1.5GiB, not {size!r}")
