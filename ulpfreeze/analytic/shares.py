"""The frozen share and the delivered progress of many weights under random updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import binade, gaps, limits, nearest, saturating, stored
from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels.reference import tensor_scale
from ulpfreeze.support.checks import check_choice

Updates = Literal["gaussian", "sign"]
# Values further than this many gaps from a power of two share two bins, an even and an odd one.
# They have the same thresholds, so shares stay exact, and fp32 needs no more bins than bf16.
_RIM = 64
_CHUNK = 1 << 18
_REACH = 6  # standard deviations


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
    def of(cls, weights: ArrayLike, fmt: str | Format = "bf16") -> Self:
        """The histogram of one array or tensor, of any shape and real dtype.

        With a tensor scale (`"e4m3:scaled"`), the scale is that of these weights and stays so.
        Raises InputError if `weights` is empty, or `fmt` cannot hold them.
        """
        grid = check.plain_format(fmt, scaled_too=True)
        array = check.as_array("weights", weights)
        if not array.size:
            raise InputError("weights is empty: give at least one weight")
        values, counts, scale = _bin_array(array, grid)
        return cls(grid, values, counts / array.size, np.asarray(scale))

    @classmethod
    def gaussian(cls, std: ArrayLike, fmt: str | Format = "bf16") -> Self:
        """The exact histogram of N(0, std^2) weights, in the shape of `std`.

        Raises InputError unless `std` is above 0, and its weights do not overflow `fmt`.
        """
        grid = check.plain_format(fmt)
        spread = check.positive("std", std)
        if not spread.size:
            raise InputError("std is empty: give at least one standard deviation")
        if grid.overflow != "saturate":
            wanted = f"at most a sixth of {grid.largest:g}, past which {grid.name} overflows"
            check.require("std", spread, spread <= grid.largest / 6, wanted)
        return cls(grid, *_bin_gaussian(spread, grid), np.ones(spread.shape))

    @classmethod
    def stack(cls, histograms: Iterable[Self]) -> Self:
        """Histograms of one format and shape, along a new first axis: they share the work.

        Raises InputError if `histograms` is empty, or they differ in either.
        """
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
        """The expected share of the weights that one update of RMS `size` leaves as they were.

        Raises InputError for a negative size, or an unknown kind of `updates`.
        """
        return _share(*self._edges(updates), self._in_units(size), updates)[()]

    def delivered_progress(self, size: ArrayLike, *, updates: Updates = "gaussian") -> np.ndarray:
        """`E[applied * update] / E[update^2]`; times the lr, it is the equivalent lr.

        It can exceed 1, as updates round up too. It is 0 at size 0. A step past the largest value
        counts as ending there. Sums are cut short, at a cost of under 0.001 (0.004 for sign updates
        with more than 7 mantissa bits). Raises InputError as `frozen_share` does for `size` and
        `updates`.
        """
        check_choice("updates", updates, ("gaussian", "sign"))
        sizes = self._in_units(size)
        progress = _gaussian_progress if updates == "gaussian" else _sign_progress
        grid = _element_format(self._format)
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
        Raises InputError for a share that those `updates` never give.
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
        check_choice("updates", updates, ("gaussian", "sign"))
        down, up, ties_stay = limits(self._values, _element_format(self._format))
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
    """`Histogram.of(weights, fmt).frozen_share(size)`: one share of all weights for each size.

    Raises InputError as those two do. `updates` is as for `Histogram`.
    """
    return Histogram.of(weights, fmt).frozen_share(size, updates=updates)


def delivered_progress(
    weights: ArrayLike,
    size: ArrayLike,
    fmt: str | Format = "bf16",
    *,
    updates: Updates = "gaussian",
) -> np.ndarray:
    """`Histogram.of(weights, fmt).delivered_progress(size)`: one figure for each size.

    Raises InputError as those two do. `updates` is as for `Histogram`.
    """
    return Histogram.of(weights, fmt).delivered_progress(size, updates=updates)


def _element_format(fmt: Format) -> Format:
    """The grid in units of the scale. Its top is open, as a scale grows with the weights."""
    if not fmt.scaled:
        return fmt
    return replace(fmt, scaled=False, exponent_bits=9, specials="ieee", overflow="inf")


def _bin_array(weights: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray, float]:
    """The bins' magnitudes in units of the scale, their counts, and the scale."""
    flat = weights.ravel(order="K")
    scale = 1.0
    if fmt.scaled:
        ends = check.finite("weights", np.array([flat.min(), flat.max()]))
        scale = tensor_scale(float(np.abs(ends).max()), fmt)
    grid = _element_format(fmt)

    def binned(part: np.ndarray, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        q = stored("weights", check.finite("weights", part) / scale, grid)
        return _tally(_merge_inner_bins(np.abs(q), grid), counts)

    if flat.dtype.kind not in "iu" and flat.itemsize <= 4 and fmt.mantissa_bits <= 10:
        return *binned(*_by_leading_bits(flat, fmt.mantissa_bits)), scale
    parts = [binned(flat[at : at + _CHUNK]) for at in range(0, flat.size, _CHUNK)]
    return *_tally(*map(np.concatenate, zip(*parts, strict=True))), scale


def _bin_gaussian(std: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """The bins' magnitudes, and the chance of each for every `std`."""
    from scipy.special import erfc

    # The outermost bins take the tails, which hold under 1e-12.
    top = math.frexp(min(8 * float(std.max()), fmt.largest))[1]
    top = min(max(top, fmt.min_exponent), fmt.max_exponent)
    bottom = min(max(math.frexp(float(std.min()))[1] - 42, fmt.min_exponent), top)
    starts = np.ldexp(1.0, np.arange(bottom, top + 1))
    widths, length = np.ldexp(starts, -fmt.mantissa_bits), 2**fmt.mantissa_bits
    if bottom == fmt.min_exponent and fmt.subnormals:
        starts, widths = np.append(0.0, starts), np.append(widths[0], widths)
    places = np.arange(min(length, _RIM + 2))
    places = np.union1d(places, length - 1 - places[:_RIM])
    values = np.union1d(starts[:, None] + widths[:, None] * places, [0.0])
    values = values[values <= fmt.largest]

    lower = np.append(0.0, values[1:] - limits(values[1:], fmt).down)
    beyond = erfc(np.append(lower, np.inf) / (math.sqrt(2) * std[..., None]))
    shares = beyond[..., :-1] - beyond[..., 1:]
    if length > 2 * _RIM:
        # The odd inner bin has taken all that lies between the rims. Half of that is even.
        odd = np.searchsorted(values, starts + widths * (_RIM + 1))
        shares[..., odd] = shares[..., odd - 1] = (shares[..., odd] + shares[..., odd - 1]) / 2
        values[odd - 1] = starts + widths * (length // 2)
        values[odd] = values[odd - 1] + widths
    return values, shares


def _merge_inner_bins(q: np.ndarray, fmt: Format) -> np.ndarray:
    length = 2**fmt.mantissa_bits
    if length <= 2 * _RIM:
        return q
    start = np.where(q < fmt.smallest_normal, 0.0, binade(q))
    gap = gaps(q, fmt)[1]
    place = (q - start) / gap
    inner = (place >= _RIM) & (place < length - _RIM)
    return np.where(inner, start + gap * (length // 2 + place % 2), q)


def _tally(values: np.ndarray, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    distinct, index = np.unique(values, return_inverse=True)
    return distinct, np.bincount(index, counts)


def _by_leading_bits(flat: np.ndarray, mantissa_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """A few float32 values that round as the weights do, and how many each stands for.

    Rounding needs only the kept bits, the next one, and whether any later one is set.
    """
    shift = np.uint32(22 - mantissa_bits)
    rest = np.uint32((1 << int(shift)) - 1)
    counts = np.zeros(1 << (mantissa_bits + 11), np.int64)
    for at in range(0, flat.size, _CHUNK):
        bits = flat[at : at + _CHUNK].astype(np.float32, copy=False).view(np.uint32)
        bits = bits & np.uint32(0x7FFFFFFF)
        chunk_counts = np.bincount((bits >> shift) + ((bits + rest) >> shift))
        counts[: len(chunk_counts)] += chunk_counts
    keys = np.flatnonzero(counts)
    bits = np.minimum(keys << (int(shift) - 1), 0x7FC00000).astype(np.uint32)
    return bits.view(np.float32), counts[keys]


def _sign_progress(values: np.ndarray, size: float, fmt: Format) -> np.ndarray:
    grid = saturating(fmt)
    return (nearest(values + size, grid) - nearest(values - size, grid)) / (2 * size)


def _gaussian_progress(values: np.ndarray, size: float, fmt: Format) -> np.ndarray:
    """The sum, over the grid's gaps, of each gap times the update's density at its midpoint."""
    # Gaps far below the update all deliver it whole, so a uniform grid stands in for them.
    # That bounds the number of terms, however many values crowd around zero.
    stand_in = float(binade(np.asarray(size / 8)))
    finest = max(stand_in, math.ldexp(1.0, fmt.min_exponent - fmt.mantissa_bits))
    uniform_up_to = min(finest * 2 ** (fmt.mantissa_bits + 1), fmt.largest)
    whole = (values + _REACH * size <= uniform_up_to) & (fmt.smallest <= stand_in)

    q = values[~whole]
    lowest = np.floor(_grid_index(q - _REACH * size, finest, fmt))
    terms = (np.ceil(_grid_index(q + _REACH * size, finest, fmt)) - lowest).astype(np.int64)
    owner = np.repeat(np.arange(len(q)), terms)
    indices = lowest[owner] + (np.arange(len(owner)) - (np.cumsum(terms) - terms)[owner])
    low, high = _grid_value(indices, finest, fmt), _grid_value(indices + 1, finest, fmt)
    z = np.clip(((low - q[owner]) + (high - q[owner])) / (2 * size), -40, 40)
    delivered = (high - low) * np.exp(-z * z / 2) / (size * math.sqrt(2 * math.pi))

    progress = np.ones(len(values))
    progress[~whole] = np.bincount(owner, delivered, len(q))
    return progress


def _grid_index(x: np.ndarray, finest: float, fmt: Format) -> np.ndarray:
    """How many gaps lie between 0 and x, with its sign, when none is below `finest`."""
    units = np.abs(x) / finest
    doublings = np.maximum(np.frexp(units)[1] - 1 - fmt.mantissa_bits, 0)
    return np.copysign(np.ldexp(units, -doublings) + doublings * 2.0**fmt.mantissa_bits, x)


def _grid_value(index: np.ndarray, finest: float, fmt: Format) -> np.ndarray:
    """The inverse of `_grid_index`."""
    length = 2.0**fmt.mantissa_bits
    doublings = np.maximum(np.floor(np.abs(index) / length) - 1, 0)
    size = np.ldexp((np.abs(index) - doublings * length) * finest, doublings.astype(np.int32))
    value = np.copysign(np.minimum(size, fmt.largest), index)
    return value if fmt.subnormals else nearest(value, fmt)
