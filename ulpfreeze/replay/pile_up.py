"""Finds weights that have gathered just above a power of two.

The ULP doubles there, so under nearest rounding a weight crosses upward more easily than it comes
back. With a master copy or stochastic rounding, the histogram of the weights is smooth.
"""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from ulpfreeze.formats import Format

# Bins are 1/16 of a power of two wide. Bin 0 starts at that power, and bin -1 ends there.
_BIN_BITS = 4
_BINS = (-2, -1, 0, 1)
_MIN_EXCESS, _MIN_Z = 1.2, 5
_MIN_BEYOND = 0.1  # bin 1 over bin 0; with less, the weights may have been clipped

NearPowers = Counter[tuple[int, int]]  # counts of weights, by the power's exponent and the bin


def count_near_powers(weights: np.ndarray, fmt: Format) -> NearPowers:
    counts: NearPowers = Counter()
    if fmt.mantissa_bits < _BIN_BITS:  # some bins would hold no value
        return counts
    sizes = np.abs(weights)
    sizes = sizes[sizes >= 1.5 * fmt.smallest_normal]
    _, exponents = np.frexp(sizes / 1.5)  # of the nearest power
    bins = np.floor((np.ldexp(sizes, -exponents) - 1) * 2**_BIN_BITS)
    for each in _BINS:
        found = np.unique(exponents[bins == each], return_counts=True)
        for exponent, count in zip(*found, strict=True):
            counts[int(exponent), each] = int(count)
    return counts


def piles_up(tensors: Iterable[NearPowers]) -> bool:
    total: NearPowers = Counter()
    for counts in tensors:
        total.update(counts)
    exponents = {exponent for exponent, _ in total}
    return any(_is_peak(*(total[exponent, each] for each in _BINS)) for exponent in exponents)


def _is_peak(lower: int, below: int, above: int, beyond: int) -> bool:
    if not (lower and below and above) or beyond < _MIN_BEYOND * above:
        return False
    expected = below * min(below / lower, 1)  # a fall goes on at least as fast
    log_sigma = math.sqrt(1 / lower + 4 / below + 1 / above)
    return math.log(above / expected) >= max(math.log(_MIN_EXCESS), _MIN_Z * log_sigma)
