"""The Triton kernels of AdamW: its coefficients, and one fused step of many tensors."""

from __future__ import annotations

import triton
import triton.language as tl

from ulpfreeze.kernels import adamw
from ulpfreeze.kernels.gpu import arithmetic
from ulpfreeze.kernels.gpu.downcast import array, is_aligned, locate, store
from ulpfreeze.kernels.gpu.ops import from_bits

WEIGHTS, GRAD, EXP_AVG, EXP_AVG_SQ, BUFFER, SALT0, SALT1, COLUMNS = map(
    tl.constexpr, range(adamw.COLUMNS + 1)
)
(
    GRAD_SCALE,
    BETA1,
    ONE_MINUS_BETA1,
    BETA2,
    ONE_MINUS_BETA2,
    DECAY_FACTOR,
    EPS,
    STEP_SIZE,
    RSQRT_CORRECTION2,
    STEP,
    COEFFICIENTS,
) = map(tl.constexpr, range(adamw.COEFFICIENTS + 1))


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Compute 1 - exp(x), for x < 0, by Kahan's formula. Triton's interpreter has no expm1."""
    power = tl.exp(x)
    rest = 1 - power
    near_one = (power > 0.5) & (power < 1)
    corrected = rest * x / tl.log(tl.where(near_one, power, 0.5))
    return tl.where(near_one, corrected, tl.where(power == 1, -x, rest))


@triton.jit
def _float64(bits: tl.tensor) -> tl.tensor:
    return from_bits(bits.to(tl.int64))


@triton.jit(
    do_not_specialize=[
        "tensors",
        "lr",
        "grad_scale",
        "beta1",
        "beta2",
        "eps",
        "weight_decay",
        "log_beta1",
        "log_beta2",
    ]
)
def prepare(
    counts: tl.tensor,
    coefficients: tl.tensor,
    lr_tensor: tl.tensor,  # or None
    tensors: tl.int64,
    lr: tl.int64,  # this and the rest are the bits of a float64
    grad_scale: tl.int64,
    beta1: tl.int64,
    beta2: tl.int64,
    eps: tl.int64,
    weight_decay: tl.int64,
    log_beta1: tl.int64,
    log_beta2: tl.int64,
    WIDTH: tl.constexpr,
) -> None:
    tensor = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    inside = tensor < tensors
    count = tl.load(counts + tensor, inside, 0) + 1
    step_lr = _float64(lr) if lr_tensor is None else tl.load(lr_tensor).to(tl.float64)
    correction1 = _one_minus_exp(count.to(tl.float64) * _float64(log_beta1))
    correction2 = _one_minus_exp(count.to(tl.float64) * _float64(log_beta2))
    row = coefficients + tensor * COEFFICIENTS
    tl.debug_barrier()  # as in `_step_lanes`
    tl.store(counts + tensor, count, inside)
    tl.store(row + GRAD_SCALE, _float64(grad_scale), inside)
    tl.store(row + BETA1, _float64(beta1), inside)
    tl.store(row + ONE_MINUS_BETA1, 1 - _float64(beta1), inside)
    tl.store(row + BETA2, _float64(beta2), inside)
    tl.store(row + ONE_MINUS_BETA2, 1 - _float64(beta2), inside)
    tl.store(row + DECAY_FACTOR, 1 - _float64(weight_decay) * step_lr, inside)
    tl.store(row + EPS, _float64(eps), inside)
    tl.store(row + STEP_SIZE, step_lr / correction1, inside)
    tl.store(row + RSQRT_CORRECTION2, 1 / tl.sqrt(correction2), inside)
    tl.store(row + STEP, count, inside)


@triton.jit
def _load(at: tl.tensor, inside: tl.tensor, FP16: tl.constexpr) -> tl.tensor:
    return arithmetic.to_fp32(tl.load(at, inside, 0).to(tl.int32), FP16)


@triton.jit(do_not_specialize=["tensors"])
def step(
    table: tl.tensor,
    coefficients: tl.tensor,
    tiling: tl.tensor,
    segment_of: tl.tensor,
    tensors: tl.int64,
    KAHAN: tl.constexpr,
    FP16: tl.constexpr,
    ALL_ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tensor, index, length, offset = locate(tiling, segment_of, tensors, WIDTH)
    row, c = table + tensor * COLUMNS, coefficients + tensor * COEFFICIENTS
    if ALL_ALIGNED:  # noqa: SIM114 (Triton drops the other branches when it compiles this one)
        _step_lanes(row, c, index, length, offset, KAHAN, FP16, 8)
    elif is_aligned(row, length, SALT0):
        _step_lanes(row, c, index, length, offset, KAHAN, FP16, 8)
    else:
        _step_lanes(row, c, index, length, offset, KAHAN, FP16, 1)


@triton.jit
def _step_lanes(
    row: tl.tensor,
    c: tl.tensor,
    index: tl.tensor,
    length: tl.tensor,
    offset: tl.tensor,
    KAHAN: tl.constexpr,
    FP16: tl.constexpr,
    ALIGN: tl.constexpr,  # divides the length and half of every address, to allow vector loads
) -> None:
    inside = index < length // ALIGN * ALIGN
    weights, buffer = array(row, WEIGHTS, ALIGN) + index, array(row, BUFFER, ALIGN) + index
    exp_avgs = array(row, EXP_AVG, ALIGN) + index
    exp_avg_sqs = array(row, EXP_AVG_SQ, ALIGN) + index

    old = _load(weights, inside, FP16)
    if KAHAN:
        old += _load(buffer, inside, False)
    grad = _load(array(row, GRAD, ALIGN) + index, inside, FP16)
    factors = (
        tl.load(c), tl.load(c + 1), tl.load(c + 2), tl.load(c + 3), tl.load(c + 4),
        tl.load(c + 5), tl.load(c + 6), tl.load(c + 7), tl.load(c + 8),
    )  # fmt: skip
    new, exp_avg, exp_avg_sq = arithmetic.adamw_update(
        old, grad, _load(exp_avgs, inside, False), _load(exp_avg_sqs, inside, False), factors
    )
    weight_random, exp_avg_random, exp_avg_sq_random = arithmetic.random_bits(
        (index + offset).to(tl.int32),
        tl.load(c + STEP).to(tl.int32),
        tl.load(row + SALT0).to(tl.int32),
        tl.load(row + SALT1).to(tl.int32),
    )

    tl.debug_barrier()  # the compiler may have given one lane's load to several threads
    tl.store(exp_avgs, arithmetic.round_to_bf16(exp_avg, exp_avg_random).to(tl.int16), inside)
    tl.store(
        exp_avg_sqs, arithmetic.round_to_bf16(exp_avg_sq, exp_avg_sq_random).to(tl.int16), inside
    )
    store(new, weight_random, weights, buffer, inside, KAHAN, FP16)
