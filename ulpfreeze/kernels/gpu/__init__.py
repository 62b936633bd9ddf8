"""The Triton back end: launching its kernels. It is a `DeviceKernels`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.adamw import SALT0, Stepped
from ulpfreeze.kernels.device import tables
from ulpfreeze.kernels.device.passes import Pass, Slab
from ulpfreeze.kernels.gpu import counting, rounding, stepping
from ulpfreeze.kernels.types import STORE_SUMS, Key, kahan_format

STORE_TILE = 1024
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


def store(
    x: Tensor, out: Tensor, old: Tensor | None, buffer: Tensor | None, fmt: Format, key: Key | None
) -> Tensor | None:
    grids, length = tables.grids([fmt, kahan_format(fmt)], x), x.numel()
    row = x.shape[-1] if x.ndim else 1
    ragged = bool(fmt.block and row % fmt.block and row < length)
    programs = -(-(tables.padded_length(length, row) if ragged else length) // STORE_TILE)
    words = np.array(key or Key(0), np.uint64).view(np.int64).tolist()
    block, e4m3 = tables.scale_kind(fmt)

    def run(peak: Tensor | None, results: Tensor | None, peak_only: bool) -> None:
        launch(
            rounding.store,
            programs,
            *(x, out, old, buffer, peak, results, grids, length, row, *words),
            PEAK=peak_only,
            STOCHASTIC=key is not None,
            BLOCK=block,
            E4M3=e4m3,
            RAGGED=ragged,
            TILE=STORE_TILE,
        )

    peak = None
    if fmt.scaled:
        run(None, peaks := grids.new_empty(programs), True)
        peak = peaks.amax(0, keepdim=True)
    sums = None if old is None else x.new_empty(len(STORE_SUMS), programs, dtype=torch.float64)
    run(peak, sums, False)
    return None if sums is None else sums.sum(1)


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
    if tasks == segments:
        return parts
    out = parts.new_empty(job.columns, steps, segments)
    few = tiling.most <= 256
    launch(
        counting.fold,
        out.numel(),
        *(parts, tiling.table, out, segments, tasks, job.maxima * steps),
        TILE=32 if few else 2048,
        warps=1 if few else 8,
    )
    return out


def adamw(stepped: Sequence[Stepped], coefficients: Tensor) -> None:
    (table, spans), device = tables.addresses(stepped), coefficients.device
    aligned = ~((table[:, :SALT0] % 16).any(axis=1) | (spans.length % 8 > 0))
    for chosen, align in ((aligned, 8), (~aligned, 1)):  # one odd tensor must not slow the others
        if not chosen.any():
            continue
        rows = (
            coefficients
            if chosen.all()
            else coefficients[tables.upload(np.flatnonzero(chosen), device)]
        )
        tiling = tables.tiling(spans.take(chosen), False, device)
        launch(
            stepping.step,
            len(tiling.owner),
            *(tables.upload(table[chosen], device), rows, tiling.table, tiling.owner, len(rows)),
            KAHAN=stepped[0].buffer is not None,
            ALIGN=align,
            WIDTH=tiling.width,
            warps=max(tiling.width // 256, 1),
        )
