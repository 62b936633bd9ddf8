"""The frozen share and the delivered progress of many weights under random updates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.analytic.grid import as_stored, binade, gaps, nearest, saturating, stored_thresholds
from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels.reference import tensor_scale
from ulpfreeze.support.checks import check_choice

Updates = Literal["gaussian", "sign"]
# Between two powers of two, this many values at each end get their own bins. The inner values share
# two bins, one for the even and one for the odd. They have the same thresholds, so shares stay
# exact, and fp32 needs no more bins than bf16.
_EDGE_BINS = 64
_CHUNK = 1 << 18
_TAIL_CUTOFF = 6  # in standard deviations of the update


@dataclass(frozen=True, eq=False, repr=False)
class Histogram:
    """A histogram of weights' stored magnitudes, which makes repeated queries cheap.

    Create one with `of`, `gaussian` or `stack`. Its `shape` broadcasts against the methods'
    arguments.

    Updates are assumed to be independent of the weights. `"gaussian"` updates are N(0, size^2), as
    Adam's are on noisy gradients. `"sign"` updates are +size or -size with equal probability, as
    Lion's are, and Adam's first one.
    """

    _format: Format
    _values: np.ndarray  # ascending magnitudes, in units of the scale
    _shares: np.ndarray  # shape + (len(_values),)
    _scale: np.ndarray  # shape

    @classmethod
    def of(cls, weights: ArrayLike, fmt: str | Format = "bf16") -> Self:
        """Build the histogram of one array or tensor.

        Args:
            weights: The weights, of any shape and real dtype.
            fmt: The storage format. With a tensor scale (`"e4m3:scaled"`), the scale is computed
                from these weights and then held fixed.

        Returns:
            A `Histogram` of shape `()`.

        Raises:
            InputError: If `weights` is empty, or `fmt` cannot hold them.
        """
        grid = check.supported_format(fmt, allow_tensor_scale=True)
        array = check.as_array("weights", weights)
        if not array.size:
            raise InputError("weights is empty: give at least one weight")
        values, counts, scale = _bin_array(array, grid)
        return cls(grid, values, counts / array.size, np.asarray(scale))

    @classmethod
    def gaussian(cls, std: ArrayLike, fmt: str | Format = "bf16") -> Self:
        """Build the exact histogram of N(0, std^2) weights.

        Args:
            std: The weights' standard deviation.
            fmt: The storage format.

        Returns:
            A `Histogram` with the shape of `std`.

        Raises:
            InputError: If `std` is empty or not above 0, or such weights would overflow `fmt`.
        """
        grid = check.supported_format(fmt)
        spread = check.positive("std", std)
        if not spread.size:
            raise InputError("std is empty: give at least one standard deviation")
        if grid.overflow != "saturate":
            wanted = f"at most a sixth of {grid.largest:g}, past which {grid.name} overflows"
            check.require("std", spread, spread <= grid.largest / 6, wanted)
        return cls(grid, *_bin_gaussian(spread, grid), np.ones(spread.shape))

    @classmethod
    def stack(cls, histograms: Iterable[Self]) -> Self:
        """Stack histograms along a new first axis, so that one query answers for all of them.

        Args:
            histograms: Histograms of the same format and shape.

        Returns:
            A `Histogram` with one more axis.

        Raises:
            InputError: If `histograms` is empty, or they differ in format or shape.
        """
        members = list(histograms) if isinstance(histograms, Iterable) else []
        if not members or not all(isinstance(member, Histogram) for member in members):
            raise InputError("histograms must be a list of one Histogram or more")
        if len({(member._format, member.shape) for member in members}) > 1:
            raise InputError("histograms differ in format or shape: stack each kind by itself")
        values = np.unique(np.concatenate([member._values for member in members]))
        shares = np.zeros((len(members), *members[0].shape, len(values)))
        for row, member in zip(shares, members, strict=True):
            row[..., np.searchsorted(values, member._values)] = member._shares
        return cls(
            members[0]._format, values, shares, np.stack([member._scale for member in members])
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch of histograms: `()` for a single one."""
        return self._scale.shape

    def __repr__(self) -> str:
        return f"Histogram({self._format.name}, shape={self.shape})"

    def frozen_share(self, size: ArrayLike, *, updates: Updates = "gaussian") -> np.ndarray:
        """Return the expected share of the weights that one update leaves unchanged.

        Args:
            size: The update's RMS.
            updates: The update's distribution: `"gaussian"` or `"sign"`.

        Returns:
            The frozen share, from 0 to 1.

        Raises:
            InputError: If `size` is negative, or `updates` is unknown.
        """
        return _share(*self._threshold_shares(updates), self._unscaled(size), updates)[()]

    def delivered_progress(self, size: ArrayLike, *, updates: Updates = "gaussian") -> np.ndarray:
        """Return the share of the update that gets through: `E[applied * update] / E[update^2]`.

        A step past the format's largest value counts as ending there. The sums are truncated, with
        an error under 0.001 (0.004 for sign updates with more than 7 mantissa bits).

        Args:
            size: The update's RMS.
            updates: The update's distribution: `"gaussian"` or `"sign"`.

        Returns:
            The share, which times the learning rate gives the equivalent learning rate. It can
            exceed 1, since updates also round up. It is 0 for a size of 0.

        Raises:
            InputError: If `size` is negative, or `updates` is unknown.
        """
        check_choice("updates", updates, ("gaussian", "sign"))
        sizes = self._unscaled(size)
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
        """Return the largest RMS update at which the frozen share is at least `threshold`.

        Args:
            threshold: The frozen share.
            updates: The update's distribution: `"gaussian"` or `"sign"`.

        Returns:
            The update's RMS. Divided by the update's size at a learning rate of 1, it is the
            critical learning rate that `freeze_step` takes.

        Raises:
            InputError: If `threshold` is not above 0 and below 1. Sign updates also allow 1.
        """
        share = check.positive("threshold", threshold)
        # Gaussian updates of any size move a few weights.
        attainable = share <= 1 if updates == "sign" else share < 1
        check.require("threshold", share, attainable, "below 1 (or 1, for sign updates)")
        scale, share = check.broadcast(histogram=self._scale, threshold=share)
        edges = self._threshold_shares(updates)
        # Positive floats are ordered as their bits are, so bisecting the bits is exact.
        low = np.zeros(share.shape, np.int64)
        high = np.full(share.shape, np.float64(np.inf).view(np.int64))
        for _ in range(63):
            middle = low + (high - low) // 2
            frozen = _share(*edges, np.asarray(middle).view(np.float64), updates) >= share - 1e-13
            low, high = np.where(frozen, middle, low), np.where(frozen, high, middle)
        size = low.view(np.float64)
        return (np.where(size == np.finfo(np.float64).max, np.inf, size) * scale)[()]

    def _unscaled(self, size: ArrayLike) -> np.ndarray:
        scale, sizes = check.broadcast(histogram=self._scale, size=check.not_negative("size", size))
        return np.asarray(sizes / scale)

    def _threshold_shares(self, updates: Updates) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct thresholds, and the share of the weights that has each.

        A threshold here is the largest update that leaves a weight unchanged.
        """
        check_choice("updates", updates, ("gaussian", "sign"))
        down, up, ties_stay = stored_thresholds(self._values, _element_format(self._format))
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
    """Return the expected share of the weights that one update leaves unchanged.

    This is short for `Histogram.of(weights, fmt).frozen_share(size)`.

    Args:
        weights: The weights, of any shape and real dtype.
        size: The update's RMS.
        fmt: The storage format. It may have a tensor scale.
        updates: The update's distribution: `"gaussian"` or `"sign"`.

    Returns:
        For each `size`, one share of all the weights.

    Raises:
        InputError: If `weights` is empty or `fmt` cannot hold them, `size` is negative, or
            `updates` is unknown.
    """
    return Histogram.of(weights, fmt).frozen_share(size, updates=updates)


def delivered_progress(
    weights: ArrayLike,
    size: ArrayLike,
    fmt: str | Format = "bf16",
    *,
    updates: Updates = "gaussian",
) -> np.ndarray:
    """Return the share of the update that gets through rounding.

    This is short for `Histogram.of(weights, fmt).delivered_progress(size)`.

    Args:
        weights: The weights, of any shape and real dtype.
        size: The update's RMS.
        fmt: The storage format. It may have a tensor scale.
        updates: The update's distribution: `"gaussian"` or `"sign"`.

    Returns:
        For each `size`, one share over all the weights.

    Raises:
        InputError: If `weights` is empty or `fmt` cannot hold them, `size` is negative, or
            `updates` is unknown.
    """
    return Histogram.of(weights, fmt).delivered_progress(size, updates=updates)


def _element_format(fmt: Format) -> Format:
    """Return the format in units of its scale, with no upper limit: a scale grows as needed."""
    if not fmt.scaled:
        return fmt
    return replace(fmt, scaled=False, exponent_bits=9, specials="ieee", overflow="inf")


def _bin_array(weights: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the bins' magnitudes in units of the scale, their counts, and the scale."""
    flat = weights.ravel(order="K")
    scale = 1.0
    if fmt.scaled:
        ends = check.finite("weights", np.array([flat.min(), flat.max()]))
        scale = tensor_scale(float(np.abs(ends).max()), fmt)
    grid = _element_format(fmt)

    def binned(part: np.ndarray, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        q = as_stored("weights", check.finite("weights", part) / scale, grid)
        return _count_distinct(_merge_inner_bins(np.abs(q), grid), counts)

    if flat.dtype.kind not in "iu" and flat.itemsize <= 4 and fmt.mantissa_bits <= 10:
        representatives, counts = _by_leading_bits(flat, fmt.mantissa_bits)
        values, counts = binned(representatives, counts)
        return values, counts, scale
    chunks = [binned(flat[start : start + _CHUNK]) for start in range(0, flat.size, _CHUNK)]
    chunk_values, chunk_counts = zip(*chunks, strict=True)
    values, counts = _count_distinct(np.concatenate(chunk_values), np.concatenate(chunk_counts))
    return values, counts, scale


def _bin_gaussian(std: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """Return the bins' magnitudes, and the probability of each bin for every `std`."""
    from scipy.special import erfc

    # The outermost bins take the tails, which hold under 1e-12.
    top = math.frexp(min(8 * float(std.max()), fmt.largest))[1]
    top = min(max(top, fmt.min_exponent), fmt.max_exponent)
    bottom = min(max(math.frexp(float(std.min()))[1] - 42, fmt.min_exponent), top)
    starts = np.ldexp(1.0, np.arange(bottom, top + 1))
    widths, length = np.ldexp(starts, -fmt.mantissa_bits), 2**fmt.mantissa_bits
    if bottom == fmt.min_exponent and fmt.subnormals:
        starts, widths = np.append(0.0, starts), np.append(widths[0], widths)
    places = np.arange(min(length, _EDGE_BINS + 2))
    places = np.union1d(places, length - 1 - places[:_EDGE_BINS])
    values = np.union1d(starts[:, None] + widths[:, None] * places, [0.0])
    values = values[values <= fmt.largest]

    lower = np.append(0.0, values[1:] - stored_thresholds(values[1:], fmt).down)
    beyond = erfc(np.append(lower, np.inf) / (math.sqrt(2) * std[..., None]))
    shares = beyond[..., :-1] - beyond[..., 1:]
    if length > 2 * _EDGE_BINS:
        # The odd inner bin holds all the probability between the edge bins. Half of that is even.
        odd = np.searchsorted(values, starts + widths * (_EDGE_BINS + 1))
        shares[..., odd] = shares[..., odd - 1] = (shares[..., odd] + shares[..., odd - 1]) / 2
        values[odd - 1] = starts + widths * (length // 2)
        values[odd] = values[odd - 1] + widths
    return values, shares


def _merge_inner_bins(q: np.ndarray, fmt: Format) -> np.ndarray:
    length = 2**fmt.mantissa_bits
    if length <= 2 * _EDGE_BINS:
        return q
    start = np.where(q < fmt.smallest_normal, 0.0, binade(q))
    gap = gaps(q, fmt)[1]
    place = (q - start) / gap
    inner = (place >= _EDGE_BINS) & (place < length - _EDGE_BINS)
    return np.where(inner, start + gap * (length // 2 + place % 2), q)


def _count_distinct(
    values: np.ndarray, counts: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    distinct, index = np.unique(values, return_inverse=True)
    return distinct, np.bincount(index, counts)


def _by_leading_bits(flat: np.ndarray, mantissa_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a few float32 values that round as the weights do, and how many each stands for.

    Rounding needs only the kept bits, the next one, and whether any later one is set.
    """
    shift = np.uint32(22 - mantissa_bits)
    dropped_mask = np.uint32((1 << int(shift)) - 1)
    counts = np.zeros(1 << (mantissa_bits + 11), np.int64)
    for start in range(0, flat.size, _CHUNK):
        bits = flat[start : start + _CHUNK].astype(np.float32, copy=False).view(np.uint32)
        bits = bits & np.uint32(0x7FFFFFFF)
        chunk_counts = np.bincount((bits >> shift) + ((bits + dropped_mask) >> shift))
        counts[: len(chunk_counts)] += chunk_counts
    keys = np.flatnonzero(counts)
    bits = np.minimum(keys << (int(shift) - 1), 0x7FC00000).astype(np.uint32)
    return bits.view(np.float32), counts[keys]


def _sign_progress(values: np.ndarray, size: float, fmt: Format) -> np.ndarray:
    grid = saturating(fmt)
    return (nearest(values + size, grid) - nearest(values - size, grid)) / (2 * size)


def _gaussian_progress(values: np.ndarray, size: float, fmt: Format) -> np.ndarray:
    """Sum, over the grid's gaps, each gap times the update's density at its midpoint."""
    # Gaps far smaller than the update let all of it through, so a uniform grid can replace them.
    # That bounds the number of terms, however many values crowd around zero.
    uniform_gap = float(binade(np.asarray(size / 8)))
    finest = max(uniform_gap, math.ldexp(1.0, fmt.min_exponent - fmt.mantissa_bits))
    uniform_up_to = min(finest * 2 ** (fmt.mantissa_bits + 1), fmt.largest)
    lossless = (values + _TAIL_CUTOFF * size <= uniform_up_to) & (fmt.smallest <= uniform_gap)

    q = values[~lossless]
    lowest = np.floor(_grid_index(q - _TAIL_CUTOFF * size, finest, fmt))
    terms = (np.ceil(_grid_index(q + _TAIL_CUTOFF * size, finest, fmt)) - lowest).astype(np.int64)
    weight_index = np.repeat(np.arange(len(q)), terms)
    indices = lowest[weight_index] + (
        np.arange(len(weight_index)) - (np.cumsum(terms) - terms)[weight_index]
    )
    low, high = _grid_value(indices, finest, fmt), _grid_value(indices + 1, finest, fmt)
    z = np.clip(((low - q[weight_index]) + (high - q[weight_index])) / (2 * size), -40, 40)
    delivered = (high - low) * np.exp(-z * z / 2) / (size * math.sqrt(2 * math.pi))

    progress = np.ones(len(values))
    progress[~lossless] = np.bincount(weight_index, delivered, len(q))
    return progress


def _grid_index(x: np.ndarray, finest: float, fmt: Format) -> np.ndarray:
    """Count the gaps between 0 and x, with its sign, when no gap is smaller than `finest`."""
    units = np.abs(x) / finest
    doublings = np.maximum(np.frexp(units)[1] - 1 - fmt.mantissa_bits, 0)
    return np.copysign(np.ldexp(units, -doublings) + doublings * 2.0**fmt.mantissa_bits, x)


def _grid_value(index: np.ndarray, finest: float, fmt: Format) -> np.ndarray:
    """Invert `_grid_index`."""
    length = 2.0**fmt.mantissa_bits
    doublings = np.maximum(np.floor(np.abs(index) / length) - 1, 0)
    size = np.ldexp((np.abs(index) - doublings * length) * finest, doublings.astype(np.int32))
    value = np.copysign(np.minimum(size, fmt.largest), index)
    return value if fmt.subnormals else nearest(value, fmt)
