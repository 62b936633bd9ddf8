"""Rounding float32 to bf16 or fp16 without bias: the kernels' inputs, and their NumPy reference.

Arrays of 16-bit floats are passed as their bits. The random bits come from a hash, which is several
times faster than the Philox generator of the other kernels.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np

# The columns of the int64 table of addresses and salts, which has a row for each tensor.
SOURCE, TARGET, BUFFER, SALT0, SALT1, COLUMNS = range(6)
# The multipliers of a 32-bit hash that skeeto/hash-prospector found.
MIX0, MIX1 = 0x21F0AAAD, 0x735A2D97
MIX_THIRD = 0x2C1B3C6D  # derives a third 16-bit number from the hash; any odd multiplier works
BF16_NAN, FP16_NAN = 0x7FC0, 0x7E00


class Downcast(NamedTuple):
    """One tensor to round. Its arrays or tensors have the same shape."""

    source: Any  # float32
    target: Any  # bf16 or fp16
    buffer: Any  # receives the rounding error in bf16, or None for stochastic rounding
    salts: tuple[int, int]
    offset: int  # the position of the first value in the full, unsharded tensor


@functools.lru_cache(maxsize=1 << 16)
def salts(seed: int, *labels: object) -> tuple[int, int]:
    """Return the two 31-bit numbers that key the random bits of the tensor that `labels` name."""
    digest = hashlib.blake2b(" ".join(map(str, (seed, *labels))).encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4]) >> 1, int.from_bytes(digest[4:]) >> 1


def _mix(x: np.ndarray, key: np.ndarray | int = 0) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(MIX0)
    x = (x ^ x >> 15 ^ key) * np.uint32(MIX1)
    x = (x ^ x >> 15) * np.uint32(MIX0)  # with two rounds, positions 768 apart are correlated
    return x ^ x >> 16


def random_bits(salts: tuple[int, int], step: int, offset: int, size: int) -> np.ndarray:
    """Return (3, size) random 16-bit numbers. Only AdamW, for its moments, needs the last two.

    They depend only on the arguments. The hash takes two keys because, with `key0` alone, one
    step's numbers would be another step's, shifted along the tensor.
    """
    key0, key1 = _mix(
        np.array(salts, np.uint32) + np.uint32(step), np.array(salts[::-1], np.uint32)
    )
    word = _mix(np.arange(offset, offset + size).astype(np.uint32) + key0, key1)
    return np.stack([word >> 16, word & 0xFFFF, word * np.uint32(MIX_THIRD) >> 16])


def to_fp32(bits: np.ndarray, fp16: bool = False) -> np.ndarray:
    if fp16:
        return bits.view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32)


def round_to_bf16(x: np.ndarray, random: np.ndarray) -> np.ndarray:
    """Round float32 values stochastically.

    Adding 16 random bits carries into the kept half with a probability equal to the dropped
    fraction.
    """
    return np.where(np.isnan(x), BF16_NAN, x.view(np.uint32) + random >> 16).astype(np.uint16)


def round_to_fp16(x: np.ndarray, random: np.ndarray) -> np.ndarray:
    """Choose between the two neighbouring values. Nothing under 2**16 rounds up to infinity."""
    size = np.abs(x)
    nearest = size.astype(np.float16)
    low = nearest.view(np.uint16) - ((nearest > size) & (size < 2**16))
    below, above = to_fp32(low, True), to_fp32(low + np.uint16(1), True)
    up = (size - below) / (above - below) * 2**16 + random.astype(np.float32) >= 2**16
    return np.where(np.isnan(x), FP16_NAN, low + up | np.signbit(x) << 15).astype(np.uint16)


@np.errstate(all="ignore")
def store(
    x: np.ndarray, random: np.ndarray, target: np.ndarray, buffer: np.ndarray | None, fp16: bool
) -> None:
    """Round `x` into `target`: stochastically, or to nearest with the error kept in `buffer`."""
    if buffer is None:
        target[:] = round_to_fp16(x, random) if fp16 else round_to_bf16(x, random)
        return
    if fp16:
        target[:] = np.where(np.isnan(x), FP16_NAN, x.astype(np.float16).view(np.uint16))
    else:
        target[:] = round_to_bf16(x, 0x7FFF + (x.view(np.uint32) >> 16 & 1))  # ties to even
    remainder = x - to_fp32(target, fp16)
    buffer[:] = round_to_bf16(np.where(np.isfinite(remainder), remainder, np.float32(0)), random)


def reference_downcast(job: Downcast, step: int, fp16: bool) -> None:
    random = random_bits(job.salts, step, job.offset, len(job.source))[0]
    store(job.source, random, job.target, job.buffer, fp16)
