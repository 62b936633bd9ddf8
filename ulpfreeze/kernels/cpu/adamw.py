"""The fused AdamW step in Numba: one pass over the bf16 arrays of many tensors."""

import numpy as np
from numpy import float32, uint16, uint32

from ulpfreeze.kernels import adamw
from ulpfreeze.kernels.cpu import intrinsics as llvm
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.intrinsics import Pointer, inline, kernel, pointer
from ulpfreeze.kernels.types import Segments


def step(table: np.ndarray, spans: Segments, coefficients: np.ndarray) -> None:
    """Update the tensors at the addresses in `table`, which the caller must keep alive.

    `spans` has each tensor's length, and its offset within the full, unsharded tensor.
    """
    tk.run(_step, tk.split_into_tasks(spans, 1)[0], table, coefficients, cost=4)


# Numba widens integer arithmetic to 64 bits, and these casts let LLVM narrow it again.
@inline
def _mix(x: int, key: int) -> int:
    y = uint32(uint32(x ^ (x >> uint32(16))) * uint32(adamw.MIX0))
    y = uint32(uint32(y ^ (y >> uint32(15)) ^ key) * uint32(adamw.MIX1))
    y = uint32(uint32(y ^ (y >> uint32(15))) * uint32(adamw.MIX0))
    return uint32(y ^ (y >> uint32(16)))  # type: ignore[return-value]


@inline
def _bf16_to_fp32(bf16: int) -> float:
    return llvm.from_bits(np.int32(uint32(bf16) << uint32(16)))


@inline
def _round_to_bf16(x: float, random: int) -> int:
    rounded = uint32(uint32(llvm.bits(x)) + random) >> uint32(16)
    return uint16(rounded if x == x else adamw.NAN)  # type: ignore[return-value]


@inline
def _step_span(
    arrays: tuple[Pointer, ...], n: int, c: np.ndarray, start: int, key: int, kahan: bool
) -> None:
    weights, grads, exp_avgs, exp_avg_sqs, buffer = arrays
    grad_scale, decay_factor = c[adamw.GRAD_SCALE], c[adamw.DECAY_FACTOR]
    beta1, one_minus_beta1 = c[adamw.BETA1], c[adamw.ONE_MINUS_BETA1]
    beta2, one_minus_beta2 = c[adamw.BETA2], c[adamw.ONE_MINUS_BETA2]
    eps, step_size, rsqrt_correction2 = c[adamw.EPS], c[adamw.STEP_SIZE], c[adamw.RSQRT_CORRECTION2]
    position = uint32(start)
    for i in range(n):
        word = _mix(position, key)
        position = uint32(position + uint32(1))
        grad = _bf16_to_fp32(grads[i]) * grad_scale
        exp_avg = _bf16_to_fp32(exp_avgs[i]) * beta1 + grad * one_minus_beta1
        exp_avg_sq = _bf16_to_fp32(exp_avg_sqs[i]) * beta2 + grad * grad * one_minus_beta2
        old = _bf16_to_fp32(weights[i])
        if kahan:
            old += _bf16_to_fp32(buffer[i])
        denominator = np.sqrt(exp_avg_sq) * rsqrt_correction2 + eps
        new = old * decay_factor - exp_avg * step_size / denominator
        exp_avgs[i] = _round_to_bf16(exp_avg, uint32(word & uint32(0xFFFF)))
        exp_avg_sqs[i] = _round_to_bf16(
            exp_avg_sq, uint32(uint32(word * uint32(adamw.MIX_THIRD)) >> uint32(16))
        )
        if kahan:
            odd = (uint32(llvm.bits(new)) >> uint32(16)) & uint32(1)
            weights[i] = nearest = _round_to_bf16(new, uint32(uint32(0x7FFF) + odd))
            remainder = new - _bf16_to_fp32(nearest)
            buffer[i] = _round_to_bf16(
                remainder if abs(remainder) < np.inf else float32(0), uint32(word >> uint32(16))
            )
        else:
            weights[i] = _round_to_bf16(new, uint32(word >> uint32(16)))


@kernel
def _step(tasks: np.ndarray, _: int, table: np.ndarray, coefficients: np.ndarray) -> None:
    like = uint16(0)
    for k in range(len(tasks)):
        row, c = table[tasks[k, tk.SEGMENT]], coefficients[tasks[k, tk.SEGMENT]]
        byte_offset, step_count = 2 * tasks[k, tk.POSITION], uint32(c[adamw.STEP])
        arrays = (
            pointer(row[adamw.WEIGHTS] + byte_offset, like),
            pointer(row[adamw.GRAD] + byte_offset, like),
            pointer(row[adamw.EXP_AVG] + byte_offset, like),
            pointer(row[adamw.EXP_AVG_SQ] + byte_offset, like),
            pointer(row[adamw.BUFFER] + byte_offset, like),
        )
        salt0, salt1 = uint32(row[adamw.SALT0]), uint32(row[adamw.SALT1])
        start = tasks[k, tk.START] + _mix(uint32(salt0 + step_count), salt1)
        key = _mix(uint32(salt1 + step_count), salt0)
        if row[adamw.BUFFER]:  # a constant flag gives two copies of the loop, neither with a branch
            _step_span(arrays, tasks[k, tk.LENGTH], c, start, key, True)
        else:
            _step_span(arrays, tasks[k, tk.LENGTH], c, start, key, False)
