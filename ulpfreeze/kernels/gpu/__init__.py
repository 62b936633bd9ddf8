"""The Triton back end: launching its kernels. It is a `DeviceKernels`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.adamw import BUFFER, COEFFICIENTS, SALT0, Options
from ulpfreeze.kernels.device import tables
from ulpfreeze.kernels.device.passes import COUNT, CarriedStep, Pass, Slab, Stored
from ulpfreeze.kernels.gpu import counting, gathering, rounding, stepping
from ulpfreeze.kernels.types import REPLAY_SUMS, STORE_SUMS, Key, Segments, kahan_format

STORE_WIDTHS = (32, 256, 1024)  # of a task that is rounded exactly, which takes many registers
STRIPS = 4  # that exact rounding cuts a task into
STRIP_TILE = 512  # lanes of one program's strip


def start() -> None:
    """Raises if Triton cannot reach the driver."""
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
    lengths = [each.x.numel() for each in stored]
    rows = [each.x.shape[-1] if each.x.ndim else 1 for each in stored]
    tiling = tables.tiling(Segments.packed(lengths, rows), bool(fmt.block), x.device, STORE_WIDTHS)
    entries = [
        [0 if array is None else array.data_ptr() for array in each[:4]]
        + list((each.key or Key(0))[2:])
        for each in stored
    ]
    table = tables.upload(np.array(entries, np.int64), x.device)
    block, e4m3 = tables.scale_kind(fmt)

    def run(peaks: Tensor | None, columns: int, peak_only: bool) -> Any:
        parts = x.new_empty(columns, len(tiling.owner), dtype=torch.float64) if columns else None
        launch(
            rounding.store,
            len(tiling.owner),
            *(table, tiling.table, tiling.owner, peaks, parts),
            *(tables.grids([fmt, kahan_format(fmt)], x), len(stored), *_words(key)[:2]),
            REAL=tl.float64 if x.dtype == torch.float64 else tl.float32,
            PEAK=peak_only,
            STEP=old is not None,
            KAHAN=buffer is not None,
            STOCHASTIC=key is not None,
            BLOCK=block,
            E4M3=e4m3,
            RAGGED=tiling.ragged,
            WIDTH=tiling.width,
        )
        return None if parts is None else _fold(parts, tiling, peak_only)

    peaks = run(None, 1, True) if fmt.scaled else None
    sums = run(peaks, 0 if old is None else len(STORE_SUMS), False)
    return None if sums is None else sums.T


def _words(key: Key | None) -> list[int]:
    return np.array(key or Key(0), np.uint64).view(np.int64).tolist()


def _fold(parts: Tensor, tiling: tables.Tiling, maxima: int) -> Tensor:
    """From each task's results to each segment's. The first lines are `maxima`, and not sums."""
    segments, tasks = tiling.table.shape[1], len(tiling.owner)
    if tasks == segments:
        return parts
    out, few = parts.new_empty(*parts.shape[:-1], segments), tiling.most <= 256
    launch(
        counting.fold,
        out.numel(),
        *(parts, tiling.table, out, segments, tasks, int(maxima)),
        TILE=32 if few else 2048,
        warps=1 if few else 8,
    )
    return out


def advance(step: CarriedStep, phase: int, peaks: Tensor) -> Tensor:
    fmt, after = step.fmt, step.after
    tiling = tables.tiling(step.segments, bool(fmt.block), after.device, STORE_WIDTHS)
    columns, tasks = REPLAY_SUMS if phase == COUNT else 1, len(tiling.owner)
    parts = after.new_empty(columns, tasks, dtype=torch.float64)
    block, e4m3 = tables.scale_kind(fmt)
    launch(
        rounding.advance,
        tasks,
        *(step.before, after, step.stored, step.unmoved, step.extra, tiling.table, tiling.owner),
        *(peaks, parts, tables.grids([fmt, kahan_format(fmt)], after), len(step.segments)),
        *_words(step.key)[:3],
        PHASE=phase,
        FRESH=step.key.step == 1,
        KAHAN=step.rounding == "kahan",
        STOCHASTIC=step.rounding == "stochastic",
        BLOCK=block,
        E4M3=e4m3,
        RAGGED=tiling.ragged,
        WIDTH=tiling.width,
    )
    return _fold(parts, tiling, phase != COUNT)


def gather(out: Tensor, addresses: Tensor, picks: Tensor) -> None:
    """As `cpu.gathering.gather`."""
    count, width = picks.shape[1], STORE_WIDTHS[-1]
    launch(gathering.gather, -(-count // width), out, addresses, picks, count, WIDTH=width)


def measure(slab: Slab, job: Pass, peaks: Tensor | None) -> Tensor:
    after, arrays = slab.arrays[0], (*slab.arrays[:2], slab.arrays[-1])
    tiling = tables.tiling(slab.segments, job.blocks, after.device)
    steps, segments, tasks = len(after), len(slab.segments), len(tiling.owner)
    strides = [x.stride(0) * (steps > 1) for x in arrays]
    factors = None
    if slab.factors is not None:
        factors = tables.upload(np.array(slab.factors, tables.real_type(after)), after.device)
    parts = after.new_empty(job.columns, steps, tasks, dtype=torch.float64)
    strip = max(tiling.width // STRIPS, tables.PAD)
    rows = STRIP_TILE // strip
    launch(
        counting.measure,
        -(-steps * tasks // rows),
        *(*arrays, factors),
        None if peaks is None else peaks.to(after.dtype).contiguous(),
        *(tiling.table, tiling.owner, tables.grids(job.formats, after), parts),
        *(*strides, steps, segments, tasks, len(job.formats)),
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
    return _fold(parts, tiling, job.maxima * steps)


def adamw_coefficients(counts: Tensor, lr: float | Tensor, options: Options) -> Tensor:
    table, width = counts.new_empty(len(counts), COEFFICIENTS), 128
    lr_tensor, lr = (lr, 0.0) if isinstance(lr, Tensor) else (None, lr)
    # Triton would pass a Python float as a float32.
    as_bits = np.array([lr, *options, *options.log_betas], np.float64).view(np.int64).tolist()
    launch(
        stepping.prepare,
        -(-len(counts) // width),
        *(counts, table, lr_tensor, len(counts), *as_bits),
        WIDTH=width,
    )
    return table


def adamw_by_address(table: np.ndarray, spans: Segments, coefficients: Tensor) -> None:
    """As `cpu.adamw.step`."""
    device = coefficients.device
    aligned = ~((table[:, :SALT0] % 16).any(axis=1) | (spans.length % 8 > 0))
    if aligned.all() or not aligned.any():
        _adamw(table, spans, coefficients, 8 if aligned[0] else 1)
        return
    for chosen, align in ((aligned, 8), (~aligned, 1)):  # one odd tensor must not slow the others
        rows = coefficients[tables.upload(np.flatnonzero(chosen), device)]
        _adamw(table[chosen], spans.take(chosen), rows, align)


def _adamw(table: np.ndarray, spans: Segments, coefficients: Tensor, align: int) -> None:
    tiling = tables.tiling(spans, False, coefficients.device)
    launch(
        stepping.step,
        len(tiling.owner),
        tables.upload(table, coefficients.device),
        *(coefficients, tiling.table, tiling.owner, len(table)),
        KAHAN=bool(table[0, BUFFER]),
        ALIGN=align,
        WIDTH=tiling.width,
        warps=max(tiling.width // 256, 1),
    )
