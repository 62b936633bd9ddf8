"""AdamW's arithmetic for torch and Triton alike, as `arithmetic` is. Bits are held in int32."""

from torch import Tensor

from ulpfreeze.kernels.adamw import MIX0, MIX1, NAN, SPLIT
from ulpfreeze.kernels.device import ops
from ulpfreeze.kernels.device import ops as xp
from ulpfreeze.kernels.device.ops import bits, magnitude


def mix(x: Tensor, key: Tensor) -> Tensor:
    # The masks turn a shift of a signed number into that of an unsigned one.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX0
    x = (x ^ ((x >> 15) & 0x1FFFF) ^ key) * MIX1
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX0
    return x ^ ((x >> 16) & 0xFFFF)


def random_bits(position: Tensor, step: Tensor, salt0: Tensor, salt1: Tensor) -> tuple:
    word = mix(position + mix(salt0 + step, salt1), mix(salt1 + step, salt0))
    return (word >> 16) & 0xFFFF, word & 0xFFFF, ((word * SPLIT) >> 16) & 0xFFFF


def narrow(x: Tensor, random: Tensor) -> Tensor:
    return xp.where(x == x, (bits(x) + random) >> 16, NAN)


def to_even(x: Tensor) -> Tensor:
    """What `narrow` takes in place of random bits, to round to nearest."""
    return ((bits(x) >> 16) & 1) + 0x7FFF


def left_over(new: Tensor, stored: Tensor) -> Tensor:
    left = new - stored
    return xp.where(magnitude(left) < 0x7F800000, left, 0.0)


def update(old: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, c: tuple) -> tuple:
    """The new weights and moments, in float32."""
    scale, beta1, new1, beta2, new2, keep, eps, step_size, root = c
    grad = grad * scale
    exp_avg = exp_avg * beta1 + grad * new1
    exp_avg_sq = exp_avg_sq * beta2 + grad * grad * new2
    change = ops.divide(exp_avg * step_size, ops.sqrt(exp_avg_sq) * root + eps)
    return old * keep - change, exp_avg, exp_avg_sq
