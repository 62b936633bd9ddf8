"""The fused AdamW step for bf16: the inputs of its kernels, and the NumPy reference they match."""

import math
from typing import Any, NamedTuple

import numpy as np

# The columns of the float32 table of coefficients, which has a row for each tensor.
(
    GRAD_SCALE,
    BETA1,
    ONE_MINUS_BETA1,
    BETA2,
    ONE_MINUS_BETA2,
    DECAY_FACTOR,  # 1 - lr * weight_decay
    EPS,
    STEP_SIZE,  # lr / (1 - beta1**step)
    RSQRT_CORRECTION2,  # 1 / sqrt(1 - beta2**step)
    STEP,  # the tensor's step count, which also selects the random bits
    COEFFICIENTS,  # the number of columns
) = range(11)
# The columns of the int64 table of addresses and salts, which also has a row for each tensor.
WEIGHTS, GRAD, EXP_AVG, EXP_AVG_SQ, BUFFER, SALT0, SALT1, COLUMNS = range(8)
# The multipliers of a 32-bit hash that skeeto/hash-prospector found.
MIX0, MIX1 = 0x21F0AAAD, 0x735A2D97
MIX_THIRD = 0x2C1B3C6D  # derives a third 16-bit number from the hash; any odd multiplier works
NAN = 0x7FC0  # the bits of bf16's quiet NaN


class Options(NamedTuple):
    """The hyperparameters that, with the learning rate and step counts, give the coefficients."""

    grad_scale: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    @property
    def log_betas(self) -> list[float]:
        return [math.log(beta) if beta else -math.inf for beta in (self.beta1, self.beta2)]


class ParameterState(NamedTuple):
    """One parameter's flat arrays or tensors. A step updates all but `grad` in place."""

    weights: Any
    grad: Any
    exp_avg: Any
    exp_avg_sq: Any
    buffer: Any  # the Kahan compensation buffer, or None for stochastic rounding
    salts: tuple[int, int]  # derived from the seed and the parameter's index; each is under 2**31
    offset: int  # the position of the first weight in the full, unsharded tensor

    @property
    def arrays(self) -> list[Any]:
        return [self.weights, self.grad, self.exp_avg, self.exp_avg_sq, self.buffer]


def _mix(x: np.ndarray, key: np.ndarray | int = 0) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(MIX0)
    x = (x ^ x >> 15 ^ key) * np.uint32(MIX1)
    x = (x ^ x >> 15) * np.uint32(MIX0)  # with two rounds, positions 768 apart are correlated
    return x ^ x >> 16


def random_bits(salts: tuple[int, int], step: int, offset: int, size: int) -> np.ndarray:
    """Return (3, size) random 16-bit numbers: for the weights, `exp_avg` and `exp_avg_sq`.

    They depend only on the arguments. The hash takes two keys because, with `key0` alone, one
    step's numbers would be another step's, shifted along the tensor.
    """
    key0, key1 = _mix(
        np.array(salts, np.uint32) + np.uint32(step), np.array(salts[::-1], np.uint32)
    )
    word = _mix(np.arange(offset, offset + size).astype(np.uint32) + key0, key1)
    return np.stack([word >> 16, word & 0xFFFF, word * np.uint32(MIX_THIRD) >> 16])


def bf16_to_fp32(bf16: np.ndarray) -> np.ndarray:
    return (bf16.astype(np.uint32) << 16).view(np.float32)


def round_to_bf16(x: np.ndarray, random: np.ndarray) -> np.ndarray:
    """Round float32 values stochastically, and return the bf16 bits.

    Adding 16 random bits carries into the kept half with a probability equal to the dropped
    fraction.
    """
    return np.where(np.isnan(x), NAN, x.view(np.uint32) + random >> 16).astype(np.uint16)


@np.errstate(all="ignore")
def reference_step(param: ParameterState, coefficients: np.ndarray) -> None:
    """Take one AdamW step in place. The arrays of `param` hold bf16 bits as uint16."""
    c = coefficients
    weight_random, exp_avg_random, exp_avg_sq_random = random_bits(
        param.salts, int(c[STEP]), param.offset, len(param.weights)
    )
    grad = bf16_to_fp32(param.grad) * c[GRAD_SCALE]
    exp_avg = bf16_to_fp32(param.exp_avg) * c[BETA1] + grad * c[ONE_MINUS_BETA1]
    exp_avg_sq = bf16_to_fp32(param.exp_avg_sq) * c[BETA2] + grad * grad * c[ONE_MINUS_BETA2]
    old = bf16_to_fp32(param.weights)
    if param.buffer is not None:
        old = old + bf16_to_fp32(param.buffer)
    denominator = np.sqrt(exp_avg_sq) * c[RSQRT_CORRECTION2] + c[EPS]
    new = old * c[DECAY_FACTOR] - exp_avg * c[STEP_SIZE] / denominator

    param.exp_avg[:] = round_to_bf16(exp_avg, exp_avg_random)
    param.exp_avg_sq[:] = round_to_bf16(exp_avg_sq, exp_avg_sq_random)
    if param.buffer is None:
        param.weights[:] = round_to_bf16(new, weight_random)
    else:
        to_nearest_even = 0x7FFF + (new.view(np.uint32) >> 16 & 1)
        param.weights[:] = round_to_bf16(new, to_nearest_even)
        remainder = new - bf16_to_fp32(param.weights)
        remainder = np.where(np.isfinite(remainder), remainder, np.float32(0))
        param.buffer[:] = round_to_bf16(remainder, weight_random)
