"""The kernel that adds each segment's tasks, in an order that no scheduling changes."""

from __future__ import annotations

import triton
import triton.language as tl

from ulpfreeze.kernels.gpu.counting import FIRST, TASKS
from ulpfreeze.kernels.gpu.ops import from_bits, magnitude


@triton.jit(do_not_specialize=["segments", "tasks", "maxima"])
def fold(
    parts: tl.tensor,  # (lines, tasks)
    table: tl.tensor,
    out: tl.tensor,  # (lines, segments)
    segments: tl.int64,
    tasks: tl.int64,
    maxima: tl.int64,  # the first lines, which are not sums
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    line = program // segments
    entry = table + program % segments
    first = parts + line * tasks + tl.load(entry + segments * FIRST)
    count = tl.load(entry + segments * TASKS)
    total = tl.zeros((TILE,), tl.float64)
    top = tl.zeros((TILE,), tl.int64)
    done = count * 0
    while done < count:
        index = done + tl.arange(0, TILE)
        part = tl.load(first + index, index < count, 0.0)
        total += part
        top = tl.maximum(top, magnitude(part))
        done += TILE
    tl.store(out + program, tl.where(line < maxima, from_bits(tl.max(top)), tl.sum(total)))
