"""The short copy of an fp32 master: how much changes, and what it shows of the master's way."""

import math

import numpy as np

from ulpfreeze.formats import Format
from ulpfreeze.kernels import cpu, reference
from ulpfreeze.kernels.types import Segments
from ulpfreeze.results.prediction import Shares

_INDEX = 4  # bytes for a weight's position, in a sparse sync


def copy_of(
    x: np.ndarray, fmt: Format, segments: Segments, largest: np.ndarray | None
) -> np.ndarray:
    """`x` is (steps, coordinates), and `largest` is as `Updates.tensor_max`."""
    if not (fmt.scaled or fmt.block):
        return cpu.round_array(x, fmt)
    copy = x.copy()
    for i, row in enumerate(segments.row.tolist()):
        # A tensor's scale is each step's own, but blocks' scales are alike for any number of rows.
        for t in range(len(x)) if fmt.scaled else [slice(None)]:
            part = copy[t, segments.span(i)]
            peak = 0.0 if largest is None else float(np.max(largest[t, i]))
            part[:] = reference.round_to(part.reshape(-1, row), fmt, None, peak).reshape(part.shape)
    return copy


def displacement_products(travel: np.ndarray, shown: np.ndarray) -> dict[str, np.ndarray]:
    """Products of the master's and the copy's displacements, for `displacement_figures`."""
    travel = travel.astype(float)
    return {"travel": travel**2, "shown": shown * travel, "copy": np.square(shown, dtype=float)}


def displacement_figures(
    travel: float, shown: float, copy: float
) -> tuple[float | None, float | None]:
    """The share of the master's way that the copy shows, and its noise beside that way."""
    if not (travel > 0 and math.isfinite(copy)):
        return None, None
    return float(shown / travel), math.sqrt(max(copy / travel - (shown / travel) ** 2, 0))


def add_copy(shares: Shares, changed: np.ndarray, spans: np.ndarray | None, **way: float) -> None:
    """`changed` is a share at each step, which stands for `spans` steps."""
    shares.changed_share = changed
    shares.mean_changed_share = float(np.average(changed, weights=spans))
    shares.shown_share, shares.noise_to_signal = displacement_figures(**way)


def sync_bytes(shares: Shares, fmt: Format) -> float:
    """A step's changed weights with their positions, or all the weights if that is less."""
    dense = fmt.bits / 8
    return shares.size * min((shares.mean_changed_share or 0) * (dense + _INDEX), dense)
