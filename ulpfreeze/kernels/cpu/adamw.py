"""AdamW's fused step in Numba: one pass over the bf16 arrays of many tensors."""

import numpy as np
from numpy import float32, uint16, uint32

from ulpfreeze.kernels import adamw as at
from ulpfreeze.kernels.cpu import intrinsics as llvm
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu.intrinsics import Pointer, inline, kernel, pointer
from ulpfreeze.kernels.types import Segments


def step(table: np.ndarray, spans: Segments, coefficients: np.ndarray) -> None:
    """`table` holds addresses, whose memory the caller keeps; `spans` are offsets and lengths."""
    tk.run(_step, tk.cut(spans, 1)[0], table, coefficients, cost=4)


# Numba widens integer arithmetic to 64 bits, and these casts let LLVM narrow it again.
@inline
def _mix(x: int, key: int) -> int:
    y = uint32(uint32(x ^ (x >> uint32(16))) * uint32(at.MIX0))
    y = uint32(uint32(y ^ (y >> uint32(15)) ^ key) * uint32(at.MIX1))
    y = uint32(uint32(y ^ (y >> uint32(15))) * uint32(at.MIX0))
    return uint32(y ^ (y >> uint32(16)))  # type: ignore[return-value]


@inline
def _widen(bf16: int) -> float:
    return llvm.from_bits(np.int32(uint32(bf16) << uint32(16)))


@inline
def _narrow(x: float, random: int) -> int:
    rounded = uint32(uint32(llvm.bits(x)) + random) >> uint32(16)
    return uint16(rounded if x == x else at.NAN)  # type: ignore[return-value]


@inline
def _run(
    arrays: tuple[Pointer, ...], n: int, c: np.ndarray, start: int, key: int, kahan: bool
) -> None:
    weights, grads, exp_avgs, exp_avg_sqs, buffer = arrays
    scale, beta1, new1, beta2, new2 = (
        c[at.GRAD_SCALE],
        c[at.BETA1],
        c[at.NEW1],
        c[at.BETA2],
        c[at.NEW2],
    )
    keep, eps, step_size, root = c[at.KEEP], c[at.EPS], c[at.STEP_SIZE], c[at.ROOT]
    position = uint32(start)
    for i in range(n):
        word = _mix(position, key)
        position = uint32(position + uint32(1))
        grad = _widen(grads[i]) * scale
        exp_avg = _widen(exp_avgs[i]) * beta1 + grad * new1
        exp_avg_sq = _widen(exp_avg_sqs[i]) * beta2 + grad * grad * new2
        old = _widen(weights[i]) + _widen(buffer[i]) if kahan else _widen(weights[i])
        new = old * keep - exp_avg * step_size / (np.sqrt(exp_avg_sq) * root + eps)
        exp_avgs[i] = _narrow(exp_avg, uint32(word & uint32(0xFFFF)))
        exp_avg_sqs[i] = _narrow(exp_avg_sq, uint32(uint32(word * uint32(at.SPLIT)) >> uint32(16)))
        if kahan:
            odd = (uint32(llvm.bits(new)) >> uint32(16)) & uint32(1)
            weights[i] = nearest = _narrow(new, uint32(uint32(0x7FFF) + odd))
            left = new - _widen(nearest)
            buffer[i] = _narrow(
                left if abs(left) < np.inf else float32(0), uint32(word >> uint32(16))
            )
        else:
            weights[i] = _narrow(new, uint32(word >> uint32(16)))


@kernel
def _step(tasks: np.ndarray, _: int, table: np.ndarray, coefficients: np.ndarray) -> None:
    like = uint16(0)
    for k in range(len(tasks)):
        row, c = table[tasks[k, tk.SEGMENT]], coefficients[tasks[k, tk.SEGMENT]]
        skip, count = 2 * tasks[k, tk.POSITION], uint32(c[at.STEP])
        arrays = (
            pointer(row[at.WEIGHTS] + skip, like),
            pointer(row[at.GRAD] + skip, like),
            pointer(row[at.EXP_AVG] + skip, like),
            pointer(row[at.EXP_AVG_SQ] + skip, like),
            pointer(row[at.BUFFER] + skip, like),
        )
        salt0, salt1 = uint32(row[at.SALT0]), uint32(row[at.SALT1])
        start = tasks[k, tk.START] + _mix(uint32(salt0 + count), salt1)
        key = _mix(uint32(salt1 + count), salt0)
        if row[at.BUFFER]:  # two copies of the loop, neither with a branch in it
            _run(arrays, tasks[k, tk.LENGTH], c, start, key, True)
        else:
            _run(arrays, tasks[k, tk.LENGTH], c, start, key, False)
