"""The Triton back end. This module launches the kernels, and implements `DeviceKernels`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.adamw import BUFFER, COEFFICIENTS, Options
from ulpfreeze.kernels.device import tables
from ulpfreeze.kernels.device.passes import COUNT, CarriedStep, Pass, Slab, Stored
from ulpfreeze.kernels.downcast import BUFFER as DOWNCAST_BUFFER
from ulpfreeze.kernels.gpu import adamw, counting, downcast, gathering, rounding
from ulpfreeze.kernels.types import REPLAY_SUMS, STORE_SUMS, Key, Segments, kahan_format

STORE_WIDTHS = (32, 256, 1024)  # task widths for exact rounding, which needs many registers
STRIPS = 4  # when counting, exact rounding handles a task in this many strips
STRIP_TILE = 512  # the lanes in one strip of all of a program's tasks


def start() -> None:
    """Raise if Triton cannot reach the driver."""
    triton.runtime.driver.active.get_current_target()


def launch(
    kernel: triton.JITFunction, programs: int, *arguments: Any, warps: int = 4, **constants: object
) -> None:
    # Triton launches on the current device, wherever the tensors are. A fused a * b + c would
    # round once where the reference rounds twice.
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **constants, num_warps=warps, enable_fp_fusion=False)


def store(stored: Sequence[Stored], fmt: Format) -> Tensor | None:
    x, _, old, buffer, key = stored[0]
    lengths = [request.x.numel() for request in stored]
    rows = [request.x.shape[-1] if request.x.ndim else 1 for request in stored]
    tiling = tables.tiling(Segments.packed(lengths, rows), bool(fmt.block), x.device, STORE_WIDTHS)
    entries = []
    for request in stored:
        tensors = request.x, request.out, request.old, request.buffer
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        request_key = request.key or Key(0)
        entries.append([*addresses, request_key.tensor, request_key.offset])
    table = tables.upload(np.array(entries, np.int64), x.device)
    block, e4m3 = tables.scale_kind(fmt)

    def run(peaks: Tensor | None, columns: int, peak_only: bool) -> Any:
        task_results = None
        if columns:
            task_results = x.new_empty(columns, len(tiling.segment_of), dtype=torch.float64)
        launch(
            rounding.store,
            len(tiling.segment_of),
            table,
            tiling.table,
            tiling.segment_of,
            peaks,
            task_results,
            tables.grids([fmt, kahan_format(fmt)], x),
            len(stored),
            *_key_as_int64(key)[:2],
            DTYPE=tl.float64 if x.dtype == torch.float64 else tl.float32,
            PEAK=peak_only,
            STEP=old is not None,
            KAHAN=buffer is not None,
            STOCHASTIC=key is not None,
            BLOCK=block,
            E4M3=e4m3,
            RAGGED=tiling.ragged,
            WIDTH=tiling.width,
        )
        return None if task_results is None else _reduce_tasks(task_results, tiling, peak_only)

    peaks = run(None, 1, True) if fmt.scaled else None
    sums = run(peaks, 0 if old is None else len(STORE_SUMS), False)
    return None if sums is None else sums.T


def _key_as_int64(key: Key | None) -> list[int]:
    return np.array(key or Key(0), np.uint64).view(np.int64).tolist()


def _reduce_tasks(task_results: Tensor, tiling: tables.Tiling, maxima: int) -> Tensor:
    """Combine the tasks' results by segment: the first `maxima` rows by max, the rest by sum."""
    segments, tasks = tiling.table.shape[1], len(tiling.segment_of)
    if tasks == segments:
        return task_results
    out = task_results.new_empty(*task_results.shape[:-1], segments)
    few = tiling.max_tasks <= 256
    launch(
        counting.reduce_tasks,
        out.numel(),
        task_results,
        tiling.table,
        out,
        segments,
        tasks,
        int(maxima),
        TILE=32 if few else 2048,
        warps=1 if few else 8,
    )
    return out


def advance(step: CarriedStep, phase: int, peaks: Tensor) -> Tensor:
    fmt, after = step.fmt, step.after
    tiling = tables.tiling(step.segments, bool(fmt.block), after.device, STORE_WIDTHS)
    columns = REPLAY_SUMS if phase == COUNT else 1
    tasks = len(tiling.segment_of)
    task_results = after.new_empty(columns, tasks, dtype=torch.float64)
    block, e4m3 = tables.scale_kind(fmt)
    launch(
        rounding.advance,
        tasks,
        step.before,
        after,
        step.stored,
        step.unmoved,
        step.extra,
        tiling.table,
        tiling.segment_of,
        peaks,
        task_results,
        tables.grids([fmt, kahan_format(fmt)], after),
        len(step.segments),
        *_key_as_int64(step.key)[:3],
        PHASE=phase,
        FIRST_STEP=step.key.step == 1,
        KAHAN=step.rounding == "kahan",
        STOCHASTIC=step.rounding == "stochastic",
        BLOCK=block,
        E4M3=e4m3,
        RAGGED=tiling.ragged,
        WIDTH=tiling.width,
    )
    return _reduce_tasks(task_results, tiling, phase != COUNT)


def gather(out: Tensor, addresses: Tensor, picks: Tensor) -> None:
    """Do on the GPU what `cpu.gathering.gather` does."""
    count, width = picks.shape[1], STORE_WIDTHS[-1]
    launch(gathering.gather, -(-count // width), out, addresses, picks, count, WIDTH=width)


def measure(slab: Slab, job: Pass, peaks: Tensor | None) -> Tensor:
    after, arrays = slab.arrays[0], (*slab.arrays[:2], slab.arrays[-1])
    tiling = tables.tiling(slab.segments, job.blocks, after.device)
    steps, segments, tasks = len(after), len(slab.segments), len(tiling.segment_of)
    strides = [x.stride(0) if steps > 1 else 0 for x in arrays]
    factors = None
    if slab.factors is not None:
        factors = tables.upload(np.array(slab.factors, tables.float_type(after)), after.device)
    task_results = after.new_empty(job.columns, steps, tasks, dtype=torch.float64)
    strip = max(tiling.width // STRIPS, tables.PAD)
    rows = STRIP_TILE // strip
    launch(
        counting.measure,
        -(-steps * tasks // rows),
        *arrays,
        factors,
        None if peaks is None else peaks.to(after.dtype).contiguous(),
        tiling.table,
        tiling.segment_of,
        tables.grids(job.formats, after),
        task_results,
        *strides,
        steps,
        segments,
        tasks,
        len(job.formats),
        PHASE=job.phase,
        ADAM=len(slab.arrays) == 3,
        SWEEP=job.sweep,
        KINDS=tuple(sorted(set(map(tables.scale_kind, job.formats)))) or ((0, 0),),
        RAGGED=tiling.ragged,
        ALIGN=4 if tiling.aligned and not any(stride % 4 for stride in strides) else 1,
        ROWS=rows,
        WIDTH=tiling.width,
        STRIP=strip,
    )
    return _reduce_tasks(task_results, tiling, job.maxima * steps)


def adamw_coefficients(counts: Tensor, lr: float | Tensor, options: Options) -> Tensor:
    table, width = counts.new_empty(len(counts), COEFFICIENTS), 128
    lr_tensor, lr = (lr, 0.0) if isinstance(lr, Tensor) else (None, lr)
    # Triton would pass a Python float as a float32.
    as_bits = np.array([lr, *options, *options.log_betas], np.float64).view(np.int64).tolist()
    launch(
        adamw.prepare,
        -(-len(counts) // width),
        counts,
        table,
        lr_tensor,
        len(counts),
        *as_bits,
        WIDTH=width,
    )
    return table


def adamw_by_address(table: np.ndarray, spans: Segments, coefficients: Tensor, fp16: bool) -> None:
    """Do on the GPU what `cpu.adamw.Step` does."""
    _by_address(adamw.step, table, spans, coefficients.device, coefficients, BUFFER, fp16)


def downcast_by_address(
    table: np.ndarray, spans: Segments, step: int, fp16: bool, device: torch.device
) -> None:
    """Do on the GPU what `cpu.downcast.run` does."""
    _by_address(downcast.run, table, spans, device, step, DOWNCAST_BUFFER, fp16)


def _by_address(
    kernel: triton.JITFunction,
    table: np.ndarray,
    spans: Segments,
    device: torch.device,
    argument: object,
    buffer_column: int,  # the last of the table's addresses
    fp16: bool,
) -> None:
    tiling = tables.tiling(spans, False, device)
    launch(
        kernel,
        len(tiling.segment_of),
        tables.upload(table, device),
        argument,
        tiling.table,
        tiling.segment_of,
        len(table),
        KAHAN=bool(table[:, buffer_column].any()),
        FP16=fp16,
        ALL_ALIGNED=not ((table[:, : buffer_column + 1] % 16).any() or (spans.length % 8).any()),
        WIDTH=tiling.width,
        warps=max(tiling.width // 256, 1),
    )
