"""What a prediction is asked for, checked once."""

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


@dataclass(frozen=True)
class Options:
    formats: tuple[Format, ...]
    method: str = "projected"
    rounding: Rounding = "nearest"
    threshold: float = 0.5
    seed: int = 0
    device: str = "cpu"
    budget: float | None = None  # bytes to spend on keeping tensors in fp32
    master: bool = False  # the formats hold a copy of an fp32 master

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
            raise InputError("a master's copy is cast anew at each step: drop method and rounding")
        threshold, formats = check_threshold(threshold), tuple(get_formats(formats))
        seed, budget = check_seed(seed), None if budget is None else _bytes(budget)
        return cls(
            formats,
            method,
            cast(Rounding, rounding),
            threshold,
            seed,
            str(device),
            budget,
            bool(master),
        )

    @property
    def carried(self) -> bool:
        """The two remedies work across steps, so their replay is always carried."""
        return self.method == "carried" or self.rounding != "nearest"


def _bytes(size: float | str) -> float:
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        count = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        if math.isfinite(count):
            return count
    raise InputError(f"budget must be a size such as 200MB or 1.5GiB, not {size!r}")
