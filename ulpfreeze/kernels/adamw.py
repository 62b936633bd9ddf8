"""The fused AdamW step for 16-bit weights: its kernels' inputs, and their NumPy reference."""

import math
from typing import Any, NamedTuple

import numpy as np

from ulpfreeze.kernels.downcast import random_bits, round_to_bf16, store, to_fp32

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


@np.errstate(all="ignore")
def reference_step(param: ParameterState, coefficients: np.ndarray, fp16: bool) -> None:
    """Take one AdamW step in place. `fp16` is for the weights and gradients; the rest are bf16."""
    c = coefficients
    weight_random, exp_avg_random, exp_avg_sq_random = random_bits(
        param.salts, int(c[STEP]), param.offset, len(param.weights)
    )
    grad = to_fp32(param.grad, fp16) * c[GRAD_SCALE]
    exp_avg = to_fp32(param.exp_avg) * c[BETA1] + grad * c[ONE_MINUS_BETA1]
    exp_avg_sq = to_fp32(param.exp_avg_sq) * c[BETA2] + grad * grad * c[ONE_MINUS_BETA2]
    old = to_fp32(param.weights, fp16)
    if param.buffer is not None:
        old = old + to_fp32(param.buffer)
    denominator = np.sqrt(exp_avg_sq) * c[RSQRT_CORRECTION2] + c[EPS]
    new = old * c[DECAY_FACTOR] - exp_avg * c[STEP_SIZE] / denominator

    param.exp_avg[:] = round_to_bf16(exp_avg, exp_avg_random)
    param.exp_avg_sq[:] = round_to_bf16(exp_avg_sq, exp_avg_sq_random)
    store(new, weight_random, param.weights, param.buffer, fp16)
