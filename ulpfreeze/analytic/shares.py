"""The frozen share and the delivered progress of many weights under random updates."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic import _bins, _progress
from ulpfreeze.analytic.grid import limits
from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format

Updates = Literal["gaussian", "sign"]


@dataclass(frozen=True, eq=False, repr=False)
class Histogram:
    """Weights reduced to their stored magnitudes, so that each further question costs little.

    Make one with `of`, `gaussian` or `stack`. Its `shape` broadcasts against the methods'
    arguments. Updates are taken to be independent of the weights: `"gaussian"` ones are
    N(0, size^2), as Adam's are on noisy gradients, and `"sign"` ones are +size or -size with
    equal chance, as Lion's are, and Adam's first.
    """

    _format: Format
    _values: np.ndarray  # ascending magnitudes, in units of the scale
    _shares: np.ndarray  # shape + (len(_values),)
    _scale: np.ndarray  # shape

    @classmethod
    def of(cls, weights: ArrayLike, fmt: str | Format = "bf16") -> Histogram:
        """The histogram of one array or tensor, of any shape and real dtype.

        With a tensor scale (`"e4m3:scaled"`), the scale is that of these weights and stays so.
        """
        grid = check.plain_format(fmt, scaled_too=True)
        array = check.as_array("weights", weights)
        if not array.size:
            raise InputError("weights is empty: give at least one weight")
        values, counts, scale = _bins.of_array(array, grid)
        return cls(grid, values, counts / array.size, np.asarray(scale))

    @classmethod
    def gaussian(cls, std: ArrayLike, fmt: str | Format = "bf16") -> Histogram:
        """The exact histogram of N(0, std^2) weights, in the shape of `std`."""
        grid = check.plain_format(fmt)
        spread = check.positive("std", std)
        if not spread.size:
            raise InputError("std is empty: give at least one standard deviation")
        if grid.overflow != "saturate":
            wanted = f"at most a sixth of {grid.largest:g}, past which {grid.name} overflows"
            check.require("std", spread, spread <= grid.largest / 6, wanted)
        return cls(grid, *_bins.of_gaussian(spread, grid), np.ones(spread.shape))

    @classmethod
    def stack(cls, histograms: Iterable[Histogram]) -> Histogram:
        """Histograms of one format and shape, along a new first axis: they share the work."""
        parts = list(histograms) if isinstance(histograms, Iterable) else []
        if not parts or not all(isinstance(part, Histogram) for part in parts):
            raise InputError("histograms must be a list of one Histogram or more")
        if len({(part._format, part.shape) for part in parts}) > 1:
            raise InputError("histograms differ in format or shape: stack each kind by itself")
        values = np.unique(np.concatenate([part._values for part in parts]))
        shares = np.zeros((len(parts), *parts[0].shape, len(values)))
        for row, part in zip(shares, parts, strict=True):
            row[..., np.searchsorted(values, part._values)] = part._shares
        return cls(parts[0]._format, values, shares, np.stack([part._scale for part in parts]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._scale.shape

    def __repr__(self) -> str:
        return f"Histogram({self._format.name}, shape={self.shape})"

    def frozen_share(self, size: ArrayLike, *, updates: Updates = "gaussian") -> np.ndarray:
        """The expected share of the weights that one update of RMS `size` leaves as they were."""
        return _share(*self._edges(updates), self._in_units(size), updates)[()]

    def delivered_progress(self, size: ArrayLike, *, updates: Updates = "gaussian") -> np.ndarray:
        """`E[applied * update] / E[update^2]`; times the lr, it is the equivalent lr.

        It can exceed 1, as updates round up too. It is 0 at size 0. A step past the largest
        value counts as ending there. Sums are cut short, at a cost of under 0.001 (0.004 for sign
        updates with more than 7 mantissa bits).
        """
        check.choice("updates", updates, "gaussian", "sign")
        sizes = self._in_units(size)
        progress = _progress.gaussian if updates == "gaussian" else _progress.sign
        grid = _bins.element_format(self._format)
        rows = self._shares.reshape(-1, len(self._values))
        distinct, column = np.unique(sizes, return_inverse=True)
        table = np.zeros((len(distinct), len(rows)))
        for i in np.flatnonzero(distinct):
            table[i] = rows @ progress(self._values, float(distinct[i]), grid)
        return table[column.reshape(sizes.shape), np.arange(len(rows)).reshape(self.shape)][()]

    def critical_size(
        self, threshold: ArrayLike = 0.5, *, updates: Updates = "gaussian"
    ) -> np.ndarray:
        """The largest RMS update at which the frozen share is `threshold` or more.

        Divided by the update's size at rate 1, it is the critical lr that `freeze_step` takes.
        """
        share = check.positive("threshold", threshold)
        # Gaussian updates of any size move a few weights.
        top = share <= 1 if updates == "sign" else share < 1
        check.require("threshold", share, top, "below 1 (or 1, for sign updates)")
        scale, share = check.together(histogram=self._scale, threshold=share)
        edges = self._edges(updates)
        # Positive floats are ordered as their bits are, so this search ends on the very float.
        low = np.zeros(share.shape, np.int64)
        high = np.full(share.shape, np.float64(np.inf).view(np.int64))
        for _ in range(63):
            middle = low + (high - low) // 2
            frozen = _share(*edges, np.asarray(middle).view(np.float64), updates) >= share - 1e-13
            low, high = np.where(frozen, middle, low), np.where(frozen, high, middle)
        size = low.view(np.float64)
        return (np.where(size == np.finfo(np.float64).max, np.inf, size) * scale)[()]

    def _in_units(self, size: ArrayLike) -> np.ndarray:
        scale, sizes = check.together(histogram=self._scale, size=check.not_negative("size", size))
        return np.asarray(sizes / scale)

    def _edges(self, updates: Updates) -> tuple[np.ndarray, np.ndarray]:
        """The distinct largest updates that leave a weight in place, and the share of each."""
        check.choice("updates", updates, "gaussian", "sign")
        down, up, ties_stay = limits(self._values, _bins.element_format(self._format))
        sides = np.stack([down, up])
        if updates == "sign":
            sides = np.where(ties_stay, sides, np.nextafter(sides, 0))
        edges, index = np.unique(sides, return_inverse=True)
        rows = self._shares.reshape(-1, len(self._values))
        shares = np.array([np.bincount(index.ravel(), np.tile(row / 2, 2)) for row in rows])
        return edges, shares.reshape(*self.shape, len(edges))


def _share(edges: np.ndarray, shares: np.ndarray, size: np.ndarray, updates: Updates) -> np.ndarray:
    if updates == "sign":
        stays = size[..., None] <= edges
    else:
        from scipy.special import erf

        with np.errstate(divide="ignore", over="ignore"):
            stays = erf(edges / math.sqrt(2) / size[..., None])
    return np.asarray((stays * shares).sum(-1) / shares.sum(-1))


def frozen_share(
    weights: ArrayLike,
    size: ArrayLike,
    fmt: str | Format = "bf16",
    *,
    updates: Updates = "gaussian",
) -> np.ndarray:
    """`Histogram.of(weights, fmt).frozen_share(size)`: one share of all weights for each size."""
    return Histogram.of(weights, fmt).frozen_share(size, updates=updates)


def delivered_progress(
    weights: ArrayLike,
    size: ArrayLike,
    fmt: str | Format = "bf16",
    *,
    updates: Updates = "gaussian",
) -> np.ndarray:
    """`Histogram.of(weights, fmt).delivered_progress(size)`: one figure for each size."""
    return Histogram.of(weights, fmt).delivered_progress(size, updates=updates)
