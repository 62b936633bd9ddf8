"""Small changes, other than the weights' updates, that rounding can lose."""

from dataclasses import dataclass

EMA, BATCH_NORM = "ema", "batch_norm"  # the keys in `stalls` of the moving averages
_NAMES = {EMA: "the EMA", BATCH_NORM: "BatchNorm's running statistics"}


@dataclass(kw_only=True)
class Stall:
    """Whether rounding loses weight decay, Adam's second moment or a moving average.

    Attributes:
        stalls: True if that change is lost.
        share: The share of the values that lose it, or for BatchNorm of the layers.
        description: The finding as a sentence.
        tensors: The BatchNorm layers that stall, or may.
        code: The Python code that fixes a moving average, if it stalls or may.
    """

    stalls: bool
    share: float
    description: str
    tensors: list[str] | None = None
    code: str | None = None


def averages_to_fix(stalls: dict[str, Stall] | None) -> dict[str, Stall]:
    """Return the moving averages that stall or may. A fix of the weights does not help them."""
    return {
        kind: stall
        for kind, stall in (stalls or {}).items()
        if kind in (EMA, BATCH_NORM) and (stall.stalls or stall.code)
    }


def other_stalls(stalls: dict[str, Stall] | None) -> dict[str, Stall]:
    to_fix = averages_to_fix(stalls)
    return {kind: stall for kind, stall in (stalls or {}).items() if kind not in to_fix}


def stalled_averages(stalls: dict[str, Stall] | None) -> list[str]:
    """Name the moving averages that are known to stall."""
    return [_NAMES[kind] for kind, stall in averages_to_fix(stalls).items() if stall.stalls]
