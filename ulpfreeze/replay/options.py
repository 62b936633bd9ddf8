"""What a prediction is asked for, checked once."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import cast

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_formats
from ulpfreeze.kernels.types import Rounding, check_rounding
from ulpfreeze.support.checks import check_seed, check_threshold

METHODS = ("projected", "carried")


@dataclass(frozen=True)
class Options:
    formats: tuple[Format, ...]
    method: str = "projected"
    rounding: Rounding = "nearest"
    threshold: float = 0.5
    seed: int = 0
    device: str = "cpu"
    budget: float | None = None  # bytes to spend on keeping tensors in fp32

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
    ) -> Options:
        if method not in METHODS:
            raise InputError(f"unknown method {method!r}: choose {' or '.join(METHODS)}")
        check_rounding(rounding)
        threshold = check_threshold(threshold)
        checked = method, cast(Rounding, rounding), threshold, check_seed(seed), str(device)
        return cls(
            tuple(get_formats(formats)), *checked, None if budget is None else _bytes(budget)
        )

    @property
    def carried(self) -> bool:
        """The two remedies work across steps, so their replay is always carried."""
        return self.method == "carried" or self.rounding != "nearest"


def _bytes(size: float | str) -> float:
    match = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower()
    )
    if not match:
        raise InputError(f"budget must be a size such as 200MB or 1.5GiB, not {size!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
