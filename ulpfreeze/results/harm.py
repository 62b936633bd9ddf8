"""The classes of harm. docs/harm.md defines them."""

from enum import StrEnum

MINOR_FROM, SEVERE_FROM = 0.005, 0.05  # of the fp32 run's fall in held-out loss
_TOO_WIDE = 50  # an interval's ends, as a ratio; the minor class itself spans 10
Interval = tuple[float, float]


class Harm(StrEnum):
    """A result's `harm` holds the value."""

    NONE = "none"
    MINOR = "minor"
    SEVERE = "severe"
    UNDETERMINED = "undetermined"

    @classmethod
    def of(cls, gain_lost: float) -> "Harm":
        return LEVELS[int(gain_lost >= MINOR_FROM) + int(gain_lost >= SEVERE_FROM)]


LEVELS = (Harm.NONE, Harm.MINOR, Harm.SEVERE)


def possible(interval: Interval | None) -> tuple[Harm, ...]:
    """The classes that an interval of the gain lost reaches."""
    if interval is None:
        return LEVELS
    low, high = (LEVELS.index(Harm.of(end)) for end in interval)
    return LEVELS[low : high + 1]


def judge(gain_lost: float | None, interval: Interval) -> str:
    """The best guess's class, unless the interval runs so far that no class is a likely one."""
    low, high = interval
    if gain_lost is None or (possible(interval) == LEVELS and high > _TOO_WIDE * low):
        return Harm.UNDETERMINED.value
    return Harm.of(gain_lost).value


def reaches(harm: str, interval: Interval | None, level: str) -> bool:
    """For a gate. Undetermined harm passes only a level that its interval stays under."""
    worst = possible(interval)[-1] if harm == Harm.UNDETERMINED else Harm(harm)
    return LEVELS.index(worst) >= LEVELS.index(Harm(level))
