"""The fused AdamW step in Numba: one pass over the 16-bit arrays of many tensors."""

import numpy as np
from numpy import float32, uint16, uint32

from ulpfreeze.kernels import adamw
from ulpfreeze.kernels.cpu import tasks as tk
from ulpfreeze.kernels.cpu import torch_threads
from ulpfreeze.kernels.cpu.adamw_lines import step_lines
from ulpfreeze.kernels.cpu.downcast import hash_keys, mix, round_to_bf16, store, to_fp32
from ulpfreeze.kernels.cpu.intrinsics import Pointer, inline, kernel, pointer
from ulpfreeze.kernels.downcast import MIX_THIRD
from ulpfreeze.kernels.types import Segments

# With more batches than threads, the other threads take over from one that is delayed.
_MIN_BATCH, _MAX_BATCHES = 1 << 17, 128


class Step:
    """`spans` has each tensor's length, and its offset within the full, unsharded tensor."""

    def __init__(self, spans: Segments) -> None:
        nonempty = np.flatnonzero(spans.length)
        tasks = tk.split_into_tasks(spans.take(nonempty), 1)[0]
        tasks[:, tk.SEGMENT] = nonempty[tasks[:, tk.SEGMENT]]
        self._weights = int(spans.length.sum())
        count = min(self._weights // _MIN_BATCH + 1, _MAX_BATCHES)
        edges = np.searchsorted(
            np.cumsum(tasks[:, tk.LENGTH]), self._weights * np.arange(1, count) / count
        )
        self._batches = np.split(tasks, edges)

    def __call__(self, table: np.ndarray, coefficients: np.ndarray, fp16: bool) -> None:
        """Update the tensors at the addresses in `table`, which the caller must keep alive."""
        threads = torch_threads.threads_for(self._weights)
        torch_threads.for_each(
            lambda tasks: _step(tasks, table, coefficients, fp16), self._batches, threads
        )


@inline
def _step_span(
    arrays: tuple[Pointer, ...],
    first: int,
    end: int,
    c: np.ndarray,
    start: int,
    key: int,
    kahan: bool,
    fp16: bool,
) -> None:
    weights, grads, exp_avgs, exp_avg_sqs, buffer = arrays
    grad_scale, decay_factor = c[adamw.GRAD_SCALE], c[adamw.DECAY_FACTOR]
    beta1, one_minus_beta1 = c[adamw.BETA1], c[adamw.ONE_MINUS_BETA1]
    beta2, one_minus_beta2 = c[adamw.BETA2], c[adamw.ONE_MINUS_BETA2]
    eps, step_size, rsqrt_correction2 = c[adamw.EPS], c[adamw.STEP_SIZE], c[adamw.RSQRT_CORRECTION2]
    position = uint32(start + first)
    for i in range(first, end):
        word = mix(position, key)
        position = uint32(position + uint32(1))
        grad = to_fp32(grads[i], fp16) * grad_scale
        exp_avg = to_fp32(exp_avgs[i], False) * beta1 + grad * one_minus_beta1
        exp_avg_sq = to_fp32(exp_avg_sqs[i], False) * beta2 + grad * grad * one_minus_beta2
        old = to_fp32(weights[i], fp16)
        if kahan:
            old += to_fp32(buffer[i], False)
        denominator = np.sqrt(exp_avg_sq) * rsqrt_correction2 + eps
        new = old * decay_factor - exp_avg * step_size / denominator
        exp_avgs[i] = round_to_bf16(exp_avg, uint32(word & uint32(0xFFFF)))
        exp_avg_sqs[i] = round_to_bf16(
            exp_avg_sq, uint32(uint32(word * uint32(MIX_THIRD)) >> uint32(16))
        )
        store(new, uint32(word >> uint32(16)), weights, buffer, i, kahan, fp16)


@kernel
def _step(tasks: np.ndarray, table: np.ndarray, coefficients: np.ndarray, fp16: bool) -> None:
    like = uint16(0)
    for k in range(len(tasks)):
        row, c = table[tasks[k, tk.SEGMENT]], coefficients[tasks[k, tk.SEGMENT]]
        byte_offset, n = 2 * tasks[k, tk.POSITION], tasks[k, tk.LENGTH]
        arrays = (
            pointer(row[adamw.WEIGHTS] + byte_offset, like),
            pointer(row[adamw.GRAD] + byte_offset, like),
            pointer(row[adamw.EXP_AVG] + byte_offset, like),
            pointer(row[adamw.EXP_AVG_SQ] + byte_offset, like),
            pointer(row[adamw.BUFFER] + byte_offset, like),
        )
        shift, key = hash_keys(row[adamw.SALT0], row[adamw.SALT1], uint32(c[adamw.STEP]))
        start, kahan = tasks[k, tk.START] + shift, row[adamw.BUFFER] != 0
        in_lines = n if c[adamw.GRAD_SCALE] == 1 else 0
        coefficients_at = pointer(c.ctypes.data, float32(0))
        # Constant flags give copies of the loops that have no branch.
        if fp16 and kahan:
            _step_span(arrays, 0, n, c, start, key, True, True)
        elif fp16:
            _step_span(arrays, 0, n, c, start, key, False, True)
        elif kahan:
            done = step_lines(arrays, in_lines, coefficients_at, start, key, True)
            _step_span(arrays, done, n, c, start, key, True, False)
        else:
            done = step_lines(arrays, in_lines, coefficients_at, start, key, False)
            _step_span(arrays, done, n, c, start, key, False, False)
