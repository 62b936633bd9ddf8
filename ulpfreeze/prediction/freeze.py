"""From a curve of shares to its freeze step, interval and moving window."""

from __future__ import annotations

import numpy as np

# How far a real low-precision run's share lies from the replay of its fp32 twin.
REPLAY_MARGIN = 0.015
Z90 = 1.645


def freeze_step(steps: np.ndarray, share: np.ndarray, threshold: float) -> int | None:
    """The first step from which the share stays at or above the threshold.

    The caller leaves out wholly idle steps.
    """
    if not len(steps) or share[-1] < threshold:
        return None
    moving = np.flatnonzero(share < threshold)
    return int(steps[moving[-1] + 1 if len(moving) else 0])


def freeze_interval(
    steps: np.ndarray, low: np.ndarray, high: np.ndarray, threshold: float
) -> tuple[int, int] | None:
    """The freeze steps of the highest and the lowest plausible curve.

    None if even the highest does not freeze. It ends at the last step if the lowest does not.
    """
    earliest = freeze_step(steps, high, threshold)
    if earliest is None:
        return None
    latest = freeze_step(steps, low, threshold)
    return earliest, int(steps[-1]) if latest is None else latest


def moving_window(steps: np.ndarray, share: np.ndarray, threshold: float) -> tuple[int, int] | None:
    """The first and the last step at which the share is below the threshold."""
    moving = steps[share < threshold]
    return (int(moving[0]), int(moving[-1])) if len(moving) else None


def shortest_mantissa(last_shares: np.ndarray, threshold: float) -> int | None:
    """From the last step's shares under m1 to m23, the length from which none freezes."""
    frozen = np.flatnonzero(last_shares >= threshold)
    shortest = int(frozen[-1]) + 2 if len(frozen) else 1
    return shortest if shortest <= len(last_shares) else None
