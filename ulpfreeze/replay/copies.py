"""The low-precision copy of fp32 master weights: how much of it changes, and how well it follows.

A *displacement* is the weights minus their values at the start. With m the master's displacement
and c the copy's, three sums describe the copy: "travel" is sum(m * m), "shown" is sum(c * m), and
"copy" is sum(c * c).
"""

import math

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import Segments
from ulpfreeze.results.prediction import Shares

_INDEX_BYTES = 4  # for a weight's position in a sparse sync


def copy_of(
    x: np.ndarray, fmt: Format, segments: Segments, largest: np.ndarray | None
) -> np.ndarray:
    """Round `x`, which is (steps, coordinates), to `fmt`. `largest` is as `Updates.tensor_max`."""
    if not (fmt.scaled or fmt.block):
        return cpu.round_array(x, fmt)
    copy = x.copy()
    # A tensor's scale differs from step to step. With only block scales, all steps go at once.
    step_indices = range(len(x)) if fmt.scaled else [slice(None)]
    for i, row in enumerate(segments.row.tolist()):
        for t in step_indices:
            values = copy[t, segments.span(i)]
            peak = 0.0 if largest is None else float(np.max(largest[t, i]))
            rounded = reference.round_to(values.reshape(-1, row), fmt, None, peak)
            values[:] = rounded.reshape(values.shape)
    return copy


def displacement_products(master: np.ndarray, copy: np.ndarray) -> dict[str, np.ndarray]:
    """Return the terms of the three sums, from the master's and the copy's displacements."""
    master = master.astype(float)
    return {"travel": master**2, "shown": copy * master, "copy": np.square(copy, dtype=float)}


def progress_and_noise(
    travel: float, shown: float, copy: float
) -> tuple[float | None, float | None]:
    """Return the share of the master's displacement that reaches the copy, and the copy's noise.

    The noise is the part of the copy's displacement that is orthogonal to the master's, relative to
    the master's length. Both are None if the master did not move or the copy overflowed.
    """
    if not (travel > 0 and math.isfinite(copy)):
        return None, None
    progress = shown / travel
    return float(progress), math.sqrt(max(copy / travel - progress**2, 0))


def add_copy(shares: Shares, changed: np.ndarray, spans: np.ndarray | None, **sums: float) -> None:
    """Fill in the copy's fields of `shares` from the three sums.

    `changed` is the share of the copy that changes at each step. Each of those steps stands for
    `spans` real steps.
    """
    shares.changed_share = changed
    shares.mean_changed_share = float(np.average(changed, weights=spans))
    shares.shown_share, shares.noise_to_signal = progress_and_noise(**sums)


def sync_bytes(shares: Shares, fmt: Format) -> float:
    """Return the bytes to send for one step: the changed weights with their positions.

    If sending all the weights takes fewer bytes, return that.
    """
    value_bytes = fmt.bits / 8
    return shares.size * min(
        (shares.mean_changed_share or 0) * (value_bytes + _INDEX_BYTES), value_bytes
    )
