"""The levels of harm, which grade the cost in held-out loss. docs/definitions.md defines them."""

from enum import StrEnum

# The share of the fp32 run's held-out loss improvement that is lost, at which each level starts.
MINOR_FROM, SEVERE_FROM = 0.005, 0.05
# An interval with a larger ratio of its ends is too wide to judge. The minor level alone spans 10.
_MAX_INTERVAL_RATIO = 50
Interval = tuple[float, float]


class Harm(StrEnum):
    """A level of harm. A result's `harm` field holds the string value."""

    NONE = "none"
    MINOR = "minor"
    SEVERE = "severe"
    UNDETERMINED = "undetermined"

    @classmethod
    def of(cls, gain_lost: float) -> "Harm":
        """Return the level for a share of the loss improvement that is lost."""
        if gain_lost >= SEVERE_FROM:
            return cls.SEVERE
        if gain_lost >= MINOR_FROM:
            return cls.MINOR
        return cls.NONE


LEVELS = (Harm.NONE, Harm.MINOR, Harm.SEVERE)


def possible_levels(interval: Interval | None) -> tuple[Harm, ...]:
    """Return the levels that an interval of `gain_lost` overlaps: all of them if it is unknown."""
    if interval is None:
        return LEVELS
    low, high = (LEVELS.index(Harm.of(end)) for end in interval)
    return LEVELS[low : high + 1]


def other_possible_levels(harm: str, interval: Interval | None) -> list[Harm]:
    return [level for level in possible_levels(interval) if level != harm]


def judge(gain_lost: float | None, interval: Interval) -> str:
    """Return the level of `gain_lost`, or `undetermined` if it is unknown or too uncertain."""
    low, high = interval
    too_wide = possible_levels(interval) == LEVELS and high > _MAX_INTERVAL_RATIO * low
    if gain_lost is None or too_wide:
        return Harm.UNDETERMINED.value
    return Harm.of(gain_lost).value


def reaches(harm: str, interval: Interval | None, level: str) -> bool:
    """True if the harm is `level` or worse, as `--fail-on` asks.

    Undetermined harm counts as the worst level that its interval overlaps.
    """
    worst = possible_levels(interval)[-1] if harm == Harm.UNDETERMINED else Harm(harm)
    return LEVELS.index(worst) >= LEVELS.index(Harm(level))
