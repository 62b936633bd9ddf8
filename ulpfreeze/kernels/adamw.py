"""AdamW's fused step on bf16: what its back ends take, and the plain reference that they equal."""

import math
from typing import Any, NamedTuple

import numpy as np

# A row of float32 coefficients for each tensor. STEP is its count, which keys the random bits.
GRAD_SCALE, BETA1, NEW1, BETA2, NEW2, KEEP, EPS, STEP_SIZE, ROOT, STEP, COEFFICIENTS = range(11)
# A row of int64 for each tensor, where a kernel takes addresses.
WEIGHTS, GRAD, EXP_AVG, EXP_AVG_SQ, BUFFER, SALT0, SALT1, COLUMNS = range(8)
# The first two are of a 32-bit hash that skeeto/hash-prospector found. Any odd third one serves.
MIX0, MIX1, SPLIT = 0x21F0AAAD, 0x735A2D97, 0x2C1B3C6D
NAN = 0x7FC0


class Options(NamedTuple):
    """What a step's coefficients come from, beside the learning rate and the step counts."""

    grad_scale: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    @property
    def log_betas(self) -> list[float]:
        return [math.log(beta) if beta else -math.inf for beta in (self.beta1, self.beta2)]


class Stepped(NamedTuple):
    """One parameter's flat arrays or tensors, each stepped in place but for `grad`."""

    weights: Any
    grad: Any
    exp_avg: Any
    exp_avg_sq: Any
    buffer: Any  # Kahan's, or None
    salts: tuple[int, int]  # from the seed and the tensor's place; each is under 2**31
    offset: int  # of its first weight in the whole tensor

    @property
    def arrays(self) -> list[Any]:
        return [self.weights, self.grad, self.exp_avg, self.exp_avg_sq, self.buffer]


def _mix(x: np.ndarray, key: np.ndarray | int = 0) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(MIX0)
    x = (x ^ x >> 15 ^ key) * np.uint32(MIX1)
    x = (x ^ x >> 15) * np.uint32(MIX0)  # with two rounds, positions 768 apart are correlated
    return x ^ x >> 16


def random_bits(salts: tuple[int, int], step: int, offset: int, size: int) -> np.ndarray:
    """(3, size): 16 bits each for the weight and its two moments. They depend on nothing else.

    With the first key alone, one step's bits would be another's, shifted along the tensor.
    """
    key0, key1 = _mix(
        np.array(salts, np.uint32) + np.uint32(step), np.array(salts[::-1], np.uint32)
    )
    word = _mix(np.arange(offset, offset + size).astype(np.uint32) + key0, key1)
    return np.stack([word >> 16, word & 0xFFFF, word * np.uint32(SPLIT) >> 16])


def widen(bf16: np.ndarray) -> np.ndarray:
    return (bf16.astype(np.uint32) << 16).view(np.float32)


def narrow(x: np.ndarray, random: np.ndarray) -> np.ndarray:
    """bf16's bits. The sum carries into them with the chance that the dropped part gives."""
    return np.where(np.isnan(x), NAN, x.view(np.uint32) + random >> 16).astype(np.uint16)


@np.errstate(all="ignore")
def reference_step(t: Stepped, c: np.ndarray) -> None:
    """`t` holds bf16's bits as uint16, and `c` is its row of coefficients."""
    for_weight, for_avg, for_sq = random_bits(t.salts, int(c[STEP]), t.offset, len(t.weights))
    grad = widen(t.grad) * c[GRAD_SCALE]
    exp_avg = widen(t.exp_avg) * c[BETA1] + grad * c[NEW1]
    exp_avg_sq = widen(t.exp_avg_sq) * c[BETA2] + grad * grad * c[NEW2]
    old = widen(t.weights) if t.buffer is None else widen(t.weights) + widen(t.buffer)
    new = old * c[KEEP] - exp_avg * c[STEP_SIZE] / (np.sqrt(exp_avg_sq) * c[ROOT] + c[EPS])
    t.exp_avg[:], t.exp_avg_sq[:] = narrow(exp_avg, for_avg), narrow(exp_avg_sq, for_sq)
    if t.buffer is None:
        t.weights[:] = narrow(new, for_weight)
    else:
        t.weights[:] = narrow(new, 0x7FFF + (new.view(np.uint32) >> 16 & 1))  # to nearest even
        left = new - widen(t.weights)
        t.buffer[:] = narrow(np.where(np.isfinite(left), left, np.float32(0)), for_weight)
