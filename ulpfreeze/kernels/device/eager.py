"""The plain torch back end: it runs `arithmetic` one operation at a time, on any device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.adamw import DECAY_FACTOR, STEP, STEP_SIZE, Options, ParameterState
from ulpfreeze.kernels.device import arithmetic, tables
from ulpfreeze.kernels.device.ops import bits, from_bits, magnitude, sums_device, upcast
from ulpfreeze.kernels.device.passes import COUNT, WEIGHT_PEAK, CarriedStep, Pass, Slab, Stored
from ulpfreeze.kernels.device.tables import Grid, scale_kind
from ulpfreeze.kernels.downcast import Downcast
from ulpfreeze.kernels.reference import PHILOX_INCREMENTS, PHILOX_MULTIPLIERS
from ulpfreeze.kernels.types import (
    MANTISSAS,
    RANDOM_BITS,
    REPLAY_SUMS,
    STORE_SUMS,
    Key,
    Segments,
    kahan_format,
)

BATCH = 1 << 22  # lanes processed at a time, which limits the memory for temporary tensors
_LOW_32_BITS = 0xFFFFFFFF


def store(stored: Sequence[Stored], fmt: Format) -> Tensor | None:
    sums = [_store(request, fmt) for request in stored]
    return None if stored[0].old is None else torch.stack(sums)


def _store(stored: Stored, fmt: Format) -> Tensor:
    x, out, old, buffer, key = stored
    grid, buffer_grid = _grids([fmt, kahan_format(fmt)], x)
    row = x.shape[-1] if x.ndim and fmt.block else x.numel()
    limit = max(BATCH // tables.PAD * min(row, tables.PAD) // tables.PAD, 1) * tables.PAD
    pieces, _ = tables.split_segments(Segments.packed([x.numel()], [row]), limit, bool(fmt.block))
    spans = np.array([pieces.start, pieces.length, pieces.row]).T.tolist()

    def view(tensor: Any, span: list[int]) -> Any:
        start, length, row = span
        return None if tensor is None else tensor.view(-1)[start : start + length].view(-1, row)

    def to_round(span: list[int]) -> tuple[Any, Tensor]:
        if buffer is None:
            return None, view(x, span)
        return arithmetic.kahan_add(view(old, span), view(x, span), view(buffer, span), buffer_grid)

    shift = grid.mantissa * 0
    if fmt.scaled:
        peaks = [arithmetic.finite_magnitude(to_round(span)[1]).amax() for span in spans]
        shift = arithmetic.tensor_shift(torch.stack(peaks).amax(), grid)
    totals_device = sums_device(x.device)
    sums = torch.zeros(len(STORE_SUMS), dtype=torch.float64, device=totals_device)
    for span in spans:
        start, length, row = span
        pending, total = to_round(span)
        random = None if key is None else _random_range(key, start, length, x.device).view(-1, row)
        total = _pad(total, fmt.block)
        padded = None if random is None else _pad(random, fmt.block)
        rounded = arithmetic.round_blocks(total, grid, shift, padded, *scale_kind(fmt))[:, :row]
        if old is not None:
            previous, new, buffer_view = view(old, span), view(x, span), view(buffer, span)
            terms = arithmetic.store_terms(previous, new, rounded, pending, buffer_view, random)
            sums += torch.stack([term.sum().to(totals_device).double() for term in terms])
            if buffer_view is not None:
                buffer_view.copy_(
                    arithmetic.kahan_remainder(previous, rounded, pending, buffer_grid)
                )
        view(out, span).copy_(rounded)
    return sums


def _grids(formats: Sequence[Format], like: Tensor) -> list[Grid]:
    return [Grid(*row[: len(Grid._fields)]) for row in tables.grids(formats, like)][: len(formats)]


def _pad(x: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % block)) if block else x


def _random_range(key: Key, start: int, size: int, device: torch.device) -> Tensor:
    """Return `reference.random_fractions` times 2**24, as integers."""
    position = key.offset + start
    counter = torch.arange(position // 4, (position + size + 3) // 4, device=device)
    return _philox(key, counter).view(-1)[position % 4 :][:size]


def _random_at(key: Key, position: Tensor) -> Tensor:
    return _philox(key, position // 4).gather(-1, position[..., None] % 4)[..., 0]


def _philox(key: Key, counter: Tensor) -> Tensor:
    """Return four random words for each counter. Products overflow int64, but keep their bits."""
    a, b = counter & _LOW_32_BITS, counter >> 32
    c, d = (
        torch.full_like(a, key.step & _LOW_32_BITS),
        torch.full_like(a, key.tensor & _LOW_32_BITS),
    )
    for i in range(10):
        key0 = (key.seed + i * PHILOX_INCREMENTS[0]) & _LOW_32_BITS
        key1 = ((key.seed >> 32) + i * PHILOX_INCREMENTS[1]) & _LOW_32_BITS
        p, r = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]
        a, b, c, d = (
            (r >> 32) & _LOW_32_BITS ^ b ^ key0,
            r & _LOW_32_BITS,
            (p >> 32) & _LOW_32_BITS ^ d ^ key1,
            p & _LOW_32_BITS,
        )
    return (torch.stack([a, b, c, d], dim=-1) >> (32 - RANDOM_BITS)).int()


def adamw_coefficients(counts: Tensor, lr: float | Tensor, options: Options) -> Tensor:
    device = counts.device
    grad_scale, beta1, beta2, eps, weight_decay = options
    dtype = torch.float64 if sums_device(device) == device else torch.float32
    # One upload carries every number. The last three columns start as log(beta1), log(beta2) and
    # the lr, and are turned into STEP_SIZE, RSQRT_CORRECTION2 and STEP in place.
    values = [grad_scale, beta1, 1 - beta1, beta2, 1 - beta2, 1.0, eps, *options.log_betas]
    values.append(0.0 if isinstance(lr, Tensor) else lr)
    row = tables.upload(torch.tensor(values, dtype=dtype, device="cpu").numpy(), device)
    lr = lr.reshape(()).to(dtype) if isinstance(lr, Tensor) else row[-1]
    counts.add_(1)
    table = row.repeat(len(counts), 1)
    corrections = table[:, STEP_SIZE:STEP].mul_(counts[:, None]).expm1_().neg_()  # 1 - beta**step
    table[:, DECAY_FACTOR].sub_(lr, alpha=weight_decay)
    torch.div(lr, corrections[:, 0], out=corrections[:, 0])
    corrections[:, 1].rsqrt_()
    table[:, STEP] = counts
    return table.float()


def adamw(params: Sequence[ParameterState], coefficients: Tensor) -> None:
    """Take the step of `adamw.reference_step`."""
    for param, row in zip(params, coefficients, strict=True):
        arrays, step = param.arrays, row[STEP].int()
        for batch, randoms in _with_random_bits(arrays, param.salts, param.offset, step):
            weights, grad, exp_avg, exp_avg_sq, buffer = batch
            old = weights.float() if buffer is None else weights.float() + buffer
            new, new_exp_avg, new_exp_avg_sq = arithmetic.adamw_update(
                old, grad.float(), exp_avg.float(), exp_avg_sq.float(), row[:STEP].unbind()
            )
            _store_16_bits(new, randoms[0], weights, buffer)
            _store_16_bits(new_exp_avg, randoms[1], exp_avg)
            _store_16_bits(new_exp_avg_sq, randoms[2], exp_avg_sq)


def downcast(jobs: Sequence[Downcast], step: int) -> None:
    """Round as `downcast.reference_downcast` does."""
    count = torch.full((), step, dtype=torch.int32, device=jobs[0].source.device)
    for job in jobs:
        for batch, randoms in _with_random_bits(job[:3], job.salts, job.offset, count):
            source, target, buffer = batch
            _store_16_bits(source, randoms[0], target, buffer)


def _with_random_bits(
    arrays: Sequence[Any], salts: tuple[int, int], offset: int, step: Tensor
) -> Iterator[tuple[list[Any], tuple]]:
    """Yield a batch of each array at a time, with the batch's `downcast.random_bits`."""
    salt0, salt1 = (torch.full_like(step, salt) for salt in salts)
    for start in range(0, arrays[0].numel(), BATCH):
        batch: list[Any] = [x if x is None else x.view(-1)[start : start + BATCH] for x in arrays]
        position = torch.arange(len(batch[0]), device=step.device) + (offset + start)
        yield batch, arithmetic.random_bits(position.int(), step, salt0, salt1)


def _store_16_bits(x: Tensor, random: Tensor, target: Tensor, buffer: Tensor | None = None) -> None:
    fp16 = target.dtype == torch.float16
    stored = arithmetic.round_to_16_bits(x, random, buffer is not None, fp16)
    target.view(torch.int16).copy_(stored)
    if buffer is not None:
        buffer.view(torch.int16).copy_(arithmetic.compensation(x, stored, random, fp16))


def measure(slab: Slab, job: Pass, peaks: Tensor | None) -> Tensor:
    after, device = slab.arrays[0], slab.arrays[0].device
    tiling = tables.tiling(slab.segments, job.blocks, device)
    totals_device = sums_device(device)
    steps, segments, tasks = len(after), len(slab.segments), len(tiling.segment_of)
    if peaks is not None:
        peaks = bits(peaks.to(after.dtype).to(device).flatten(1))
    factors = None
    if slab.factors is not None:
        factors = tables.upload(np.array(slab.factors, tables.float_type(after)), device).unbind()
    tasks_per_batch = max(BATCH // tiling.width, 1)
    out = torch.zeros(job.columns, steps * segments, dtype=torch.float64, device=totals_device)
    for begin in range(0, steps * tasks, tasks_per_batch):
        item = torch.arange(begin, min(begin + tasks_per_batch, steps * tasks), device=device)
        segment, position, inside = _lanes(tiling, item % tasks)
        step = item // tasks
        index = (step[:, None], position)
        w1, w0, *exp_avg_sq = (torch.where(inside, array[index], 0.0) for array in slab.arrays)
        if factors is not None:
            w0 = arithmetic.rebuild(w1, w0, exp_avg_sq[0] if exp_avg_sq else None, factors)
            w0 = torch.where(inside, w0, 0.0)
        slot = step * segments + segment
        slot_peaks = None if peaks is None else peaks[:, slot, None]
        columns = [
            column.to(totals_device).double()
            for column in _columns(w0, w1, inside, job, slot_peaks)
        ]
        results = torch.stack(columns)
        slot = slot.to(totals_device)
        n = job.maxima
        bits(out[:n]).scatter_reduce_(1, slot.expand(n, -1), magnitude(results[:n]), "amax")
        out[n:].index_add_(1, slot, results[n:])
    return out.view(-1, steps, segments)


def _lanes(tiling: tables.Tiling, task: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each task's segment, each lane's index in the flat array, and False for padding."""
    segment = tiling.segment_of[task]
    start, length, row, first_task, _ = tiling.table[:, segment, None]
    lanes = torch.arange(tiling.width, device=task.device)
    index = (task[:, None] - first_task) * tiling.width + lanes
    position, inside = arithmetic.lane_position(index, length, row, tiling.ragged)
    return segment, torch.where(inside, start + position, 0), inside


def advance(step: CarriedStep, phase: int, peaks: Tensor) -> Tensor:
    fmt, device = step.fmt, step.after.device
    state = step.stored, step.unmoved, step.extra
    tiling = tables.tiling(step.segments, bool(fmt.block), device)
    totals_device = sums_device(device)
    grid, buffer_grid = _grids([fmt, kahan_format(fmt)], step.after)
    shifts = arithmetic.tensor_shift(bits(peaks.to(step.after.dtype).to(device)), grid)
    kahan, first_step = step.rounding == "kahan", step.key.step == 1
    columns = REPLAY_SUMS if phase == COUNT else 1
    out = torch.zeros(columns, len(step.segments), dtype=torch.float64, device=totals_device)
    tasks_per_batch = max(BATCH // tiling.width, 1)
    for task in torch.arange(len(tiling.segment_of), device=device).split(tasks_per_batch):
        segment, index, inside = _lanes(tiling, task)
        flats = step.before, step.after, *state
        w0, w1, q, unmoved, extra = (torch.where(inside, x[index], 0.0) for x in flats)
        old_shift, shift = shifts[:, segment, None]
        slot = segment.to(totals_device)
        if first_step:
            q = arithmetic.round_blocks(w0, grid, old_shift, None, *scale_kind(fmt))
            unmoved = inside.to(q.dtype)
            extra = torch.zeros_like(q) if kahan else q
        pending, total = arithmetic.carried_sum(q, w1 - w0, extra, buffer_grid, kahan)
        if phase != COUNT:
            peak = arithmetic.finite_magnitude(w0 if phase == WEIGHT_PEAK else total).amax(1)
            out[0].scatter_reduce_(0, slot, from_bits(peak).to(totals_device).double(), "amax")
            continue
        random = _random_at(step.key, index) if step.rounding == "stochastic" else None
        rounded = arithmetic.round_blocks(total, grid, shift, random, *scale_kind(fmt))
        unmoved, terms = arithmetic.replay_terms(
            q,
            rounded,
            w1 - w0,
            w1,
            unmoved,
            extra,
            pending,
            grid,
            shift,
            kahan,
            random is not None,
            fmt.block,
        )
        if kahan:
            extra = arithmetic.kahan_remainder(q, rounded, pending, buffer_grid)
        sums = [torch.where(inside, term, 0).sum(1).to(totals_device).double() for term in terms]
        out.index_add_(1, slot, torch.stack(sums))
        for flat, values in zip(state, (rounded, unmoved, extra), strict=True):
            flat[index[inside]] = values[inside]
    return out


def _columns(w0: Tensor, w1: Tensor, inside: Tensor, job: Pass, peaks: Any) -> Iterator[Tensor]:
    """Yield each task's results, in the order of the pass's columns."""
    if job.phase == WEIGHT_PEAK:
        yield from_bits(arithmetic.finite_magnitude(w0).amax(1))
        return
    d = w1 - w0
    if job.phase == COUNT:
        yield from_bits(magnitude(w1).amax(1))
        yield ((d == 0) & inside).sum(1)
        yield (upcast(d) * upcast(d)).sum(1)
    for f, (fmt, grid) in enumerate(zip(job.formats, _grids(job.formats, w1), strict=True)):
        shift = arithmetic.tensor_shift(peaks[0], grid) if fmt.scaled else grid.mantissa * 0
        q = arithmetic.round_blocks(w0, grid, shift, None, *scale_kind(fmt))
        if job.phase != COUNT:
            yield from_bits(arithmetic.finite_magnitude(q + d).amax(1))
            continue
        shift = arithmetic.tensor_shift(peaks[1 + f], grid) if fmt.scaled else shift
        rounded = arithmetic.round_blocks(q + d, grid, shift, None, *scale_kind(fmt))
        yield ((rounded == q) & inside).sum(1)
        yield arithmetic.applied_times_update(q, rounded, d).sum(1)
    if job.sweep:
        mask = torch.where(inside, arithmetic.sweep_mask(w0, d, d.dtype == torch.float32), 0)
        yield from (((mask >> m) & 1).sum(1) for m in range(MANTISSAS))
