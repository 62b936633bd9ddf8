"""The plain torch back end: `arithmetic`, one operation at a time, on any device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.formats import Format
from ulpfreeze.kernels.adamw import BUFFER, KEEP, STEP, STEP_SIZE, Options, Stepped
from ulpfreeze.kernels.device import adamw as stepping
from ulpfreeze.kernels.device import arithmetic, tables
from ulpfreeze.kernels.device.ops import bits, from_bits, magnitude, sums_device, wide
from ulpfreeze.kernels.device.passes import COUNT, WEIGHT_PEAK, CarriedStep, Pass, Slab, Stored
from ulpfreeze.kernels.device.tables import Grid, scale_kind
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

BATCH = 1 << 22  # lanes at a time, which bounds the temporaries
_LOW = 0xFFFFFFFF


def store(stored: Sequence[Stored], fmt: Format) -> Tensor | None:
    sums = [_store(each, fmt) for each in stored]
    return None if stored[0].old is None else torch.stack(sums)


def _store(stored: Stored, fmt: Format) -> Tensor:
    x, out, old, buffer, key = stored
    grid, buffer_grid = _grids([fmt, kahan_format(fmt)], x)
    row = x.shape[-1] if x.ndim and fmt.block else x.numel()
    limit = max(BATCH // tables.PAD * min(row, tables.PAD) // tables.PAD, 1) * tables.PAD
    pieces, _ = tables.cut(Segments.packed([x.numel()], [row]), limit, bool(fmt.block))
    spans = np.array([pieces.start, pieces.length, pieces.row]).T.tolist()

    def view(whole: Any, span: list[int]) -> Any:
        start, length, row = span
        return None if whole is None else whole.view(-1)[start : start + length].view(-1, row)

    def to_round(span: list[int]) -> tuple[Any, Tensor]:
        if buffer is None:
            return None, view(x, span)
        return arithmetic.kahan_add(view(old, span), view(x, span), view(buffer, span), buffer_grid)

    shift = grid.mantissa * 0
    if fmt.scaled:
        peaks = [arithmetic.finite_magnitude(to_round(span)[1]).amax() for span in spans]
        shift = arithmetic.tensor_shift(torch.stack(peaks).amax(), grid)
    home = sums_device(x.device)
    sums = torch.zeros(len(STORE_SUMS), dtype=torch.float64, device=home)
    for span in spans:
        start, length, row = span
        pending, total = to_round(span)
        random = None if key is None else _draw(key, start, length, x.device).view(-1, row)
        total, padded = _pad(total, fmt.block), None if random is None else _pad(random, fmt.block)
        rounded = arithmetic.round_blocks(total, grid, shift, padded, *scale_kind(fmt))[:, :row]
        if old is not None:
            previous, new, kahan = view(old, span), view(x, span), view(buffer, span)
            terms = arithmetic.store_terms(previous, new, rounded, pending, kahan, random)
            sums += torch.stack([term.sum().to(home).double() for term in terms])
            if kahan is not None:
                kahan.copy_(arithmetic.kahan_settle(previous, rounded, pending, buffer_grid))
        view(out, span).copy_(rounded)
    return sums


def _grids(formats: Sequence[Format], like: Tensor) -> list[Grid]:
    return [Grid(*row[: len(Grid._fields)]) for row in tables.grids(formats, like)][: len(formats)]


def _pad(x: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % block)) if block else x


def _draw(key: Key, start: int, size: int, device: torch.device) -> Tensor:
    """`reference.random_fractions` times 2**24."""
    position = key.offset + start
    counter = torch.arange(position // 4, (position + size + 3) // 4, device=device)
    return _philox(key, counter).view(-1)[position % 4 :][:size]


def _draw_at(key: Key, position: Tensor) -> Tensor:
    return _philox(key, position // 4).gather(-1, position[..., None] % 4)[..., 0]


def _philox(key: Key, counter: Tensor) -> Tensor:
    """Four words for each counter. Products wrap in int64, and keep their bits."""
    a, b = counter & _LOW, counter >> 32
    c, d = torch.full_like(a, key.step & _LOW), torch.full_like(a, key.tensor & _LOW)
    for i in range(10):
        key0 = (key.seed + i * PHILOX_INCREMENTS[0]) & _LOW
        key1 = ((key.seed >> 32) + i * PHILOX_INCREMENTS[1]) & _LOW
        p, r = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]
        a, b, c, d = (r >> 32) & _LOW ^ b ^ key0, r & _LOW, (p >> 32) & _LOW ^ d ^ key1, p & _LOW
    return (torch.stack([a, b, c, d], dim=-1) >> (32 - RANDOM_BITS)).int()


def adamw_coefficients(counts: Tensor, lr: float | Tensor, options: Options) -> Tensor:
    device, (scale, beta1, beta2, eps, decay) = counts.device, options
    real = torch.float64 if sums_device(device) == device else torch.float32
    known = [scale, beta1, 1 - beta1, beta2, 1 - beta2, 1.0, eps, *options.log_betas]
    known.append(0.0 if isinstance(lr, Tensor) else lr)
    row = tables.upload(torch.tensor(known, dtype=real, device="cpu").numpy(), device)
    lr = lr.reshape(()).to(real) if isinstance(lr, Tensor) else row[-1]
    counts.add_(1)
    table = row.repeat(len(counts), 1)
    unbiased = table[:, STEP_SIZE:STEP].mul_(counts[:, None]).expm1_().neg_()
    table[:, KEEP].sub_(lr, alpha=decay)
    torch.div(lr, unbiased[:, 0], out=unbiased[:, 0])
    unbiased[:, 1].rsqrt_()
    table[:, STEP] = counts
    return table.float()


def adamw(stepped: Sequence[Stepped], coefficients: Tensor) -> None:
    """It takes float16 weights too."""
    for t, c in zip(stepped, coefficients, strict=True):
        count, size = c[STEP].int(), t.weights.numel()
        salts = (torch.full_like(count, salt) for salt in t.salts)
        keys = (count, *salts)
        for start in range(0, size, BATCH):
            part = slice(start, start + BATCH)
            weights, grad, exp_avg, exp_avg_sq = (x.view(-1)[part] for x in t.arrays[:BUFFER])
            buffer = None if t.buffer is None else t.buffer.view(-1)[part]
            position = (torch.arange(len(weights), device=c.device) + (t.offset + start)).int()
            for_weight, for_avg, for_sq = stepping.random_bits(position, *keys)
            old = weights.float() if buffer is None else weights.float() + buffer
            new, *moments = stepping.update(
                old, grad.float(), exp_avg.float(), exp_avg_sq.float(), c[:STEP].unbind()
            )
            for pair in zip((exp_avg, exp_avg_sq), moments, (for_avg, for_sq), strict=True):
                _narrow_into(*pair)
            if buffer is None:
                _narrow_into(weights, new, for_weight)
                continue
            if weights.dtype == torch.float16:
                weights.copy_(new)
            else:  # a cast would give each device's own NaN
                _narrow_into(weights, new, stepping.to_even(new))
            _narrow_into(buffer, stepping.left_over(new, weights.float()), for_weight)


def _narrow_into(target: Tensor, x: Tensor, random: Tensor) -> None:
    if target.dtype == torch.bfloat16:
        target.view(torch.int16).copy_(stepping.narrow(x, random))
        return
    # float16's gaps are no fixed bits of a float32, so go by the two neighbours.
    size = x.abs()
    nearest = size.half()
    code = nearest.view(torch.int16) - ((nearest > size) & (size < 2**16)).short()
    low, high = code.view(torch.float16).float(), (code + 1).view(torch.float16).float()
    up = (size - low) / (high - low) * 2**16 + random >= 2**16
    target.copy_(torch.where(up, high, low).copysign(x))


def measure(slab: Slab, job: Pass, peaks: Tensor | None) -> Tensor:
    after, device = slab.arrays[0], slab.arrays[0].device
    tiling, home = tables.tiling(slab.segments, job.blocks, device), sums_device(device)
    steps, segments, tasks = len(after), len(slab.segments), len(tiling.owner)
    if peaks is not None:
        peaks = bits(peaks.to(after.dtype).to(device).flatten(1))
    factors = None
    if slab.factors is not None:
        factors = tables.upload(np.array(slab.factors, tables.real_type(after)), device).unbind()
    height = max(BATCH // tiling.width, 1)
    out = torch.zeros(job.columns, steps * segments, dtype=torch.float64, device=home)
    for begin in range(0, steps * tasks, height):
        item = torch.arange(begin, min(begin + height, steps * tasks), device=device)
        segment, position, inside = _lanes(tiling, item % tasks)
        step = item // tasks
        at = (step[:, None], position)
        w1, w0, *exp_avg_sq = (torch.where(inside, array[at], 0.0) for array in slab.arrays)
        if factors is not None:
            w0 = arithmetic.rebuild(w1, w0, exp_avg_sq[0] if exp_avg_sq else None, factors)
            w0 = torch.where(inside, w0, 0.0)
        slot = step * segments + segment
        slot_peaks = None if peaks is None else peaks[:, slot, None]
        columns = [column.to(home).double() for column in _columns(w0, w1, inside, job, slot_peaks)]
        part, slot, n = torch.stack(columns), slot.to(home), job.maxima
        bits(out[:n]).scatter_reduce_(1, slot.expand(n, -1), magnitude(part[:n]), "amax")
        out[n:].index_add_(1, slot, part[n:])
    return out.view(-1, steps, segments)


def _lanes(tiling: tables.Tiling, task: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each task's segment; each lane's place in the flat array, and whether it has one."""
    segment = tiling.owner[task]
    start, length, row, first_task, _ = tiling.table[:, segment, None]
    lanes = torch.arange(tiling.width, device=task.device)
    index = (task[:, None] - first_task) * tiling.width + lanes
    position, inside = arithmetic.place(index, length, row, tiling.ragged)
    return segment, torch.where(inside, start + position, 0), inside


def advance(step: CarriedStep, phase: int, peaks: Tensor) -> Tensor:
    fmt, device, state = step.fmt, step.after.device, (step.stored, step.unmoved, step.extra)
    tiling, home = tables.tiling(step.segments, bool(fmt.block), device), sums_device(device)
    grid, buffer_grid = _grids([fmt, kahan_format(fmt)], step.after)
    shifts = arithmetic.tensor_shift(bits(peaks.to(step.after.dtype).to(device)), grid)
    kahan, fresh = step.rounding == "kahan", step.key.step == 1
    columns = REPLAY_SUMS if phase == COUNT else 1
    out = torch.zeros(columns, len(step.segments), dtype=torch.float64, device=home)
    for task in torch.arange(len(tiling.owner), device=device).split(max(BATCH // tiling.width, 1)):
        segment, at, inside = _lanes(tiling, task)
        flats = step.before, step.after, *state
        w0, w1, q, unmoved, extra = (torch.where(inside, x[at], 0.0) for x in flats)
        (old_shift, shift), slot = shifts[:, segment, None], segment.to(home)
        if fresh:
            q = arithmetic.round_blocks(w0, grid, old_shift, None, *scale_kind(fmt))
            unmoved, extra = inside.to(q.dtype), torch.zeros_like(q) if kahan else q
        pending, total = arithmetic.carried_sum(q, w1 - w0, extra, buffer_grid, kahan)
        if phase != COUNT:
            peak = arithmetic.finite_magnitude(w0 if phase == WEIGHT_PEAK else total).amax(1)
            out[0].scatter_reduce_(0, slot, from_bits(peak).to(home).double(), "amax")
            continue
        random = _draw_at(step.key, at) if step.rounding == "stochastic" else None
        rounded = arithmetic.round_blocks(total, grid, shift, random, *scale_kind(fmt))
        unmoved, terms = arithmetic.replay_terms(
            *(q, rounded, w1 - w0, w1, unmoved, extra, pending, grid, shift),
            *(kahan, random is not None, fmt.block),
        )
        if kahan:
            extra = arithmetic.kahan_settle(q, rounded, pending, buffer_grid)
        sums = [torch.where(inside, term, 0).sum(1).to(home).double() for term in terms]
        out.index_add_(1, slot, torch.stack(sums))
        for flat, values in zip(state, (rounded, unmoved, extra), strict=True):
            flat[at[inside]] = values[inside]
    return out


def _columns(w0: Tensor, w1: Tensor, inside: Tensor, job: Pass, peaks: Any) -> Iterator[Tensor]:
    """Each task's results, in the order of the pass's columns."""
    if job.phase == WEIGHT_PEAK:
        yield from_bits(arithmetic.finite_magnitude(w0).amax(1))
        return
    d = w1 - w0
    if job.phase == COUNT:
        yield from_bits(magnitude(w1).amax(1))
        yield ((d == 0) & inside).sum(1)
        yield (wide(d) * wide(d)).sum(1)
    for f, (fmt, grid) in enumerate(zip(job.formats, _grids(job.formats, w1), strict=True)):
        shift = arithmetic.tensor_shift(peaks[0], grid) if fmt.scaled else grid.mantissa * 0
        q = arithmetic.round_blocks(w0, grid, shift, None, *scale_kind(fmt))
        if job.phase != COUNT:
            yield from_bits(arithmetic.finite_magnitude(q + d).amax(1))
            continue
        shift = arithmetic.tensor_shift(peaks[1 + f], grid) if fmt.scaled else shift
        rounded = arithmetic.round_blocks(q + d, grid, shift, None, *scale_kind(fmt))
        yield ((rounded == q) & inside).sum(1)
        yield arithmetic.progress(q, rounded, d).sum(1)
    if job.sweep:
        mask = torch.where(inside, arithmetic.frozen_lengths(w0, d, d.dtype == torch.float32), 0)
        yield from (((mask >> m) & 1).sum(1) for m in range(MANTISSAS))
