"""The Triton kernel that gathers a recording's sample from many tensors, by their addresses."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def gather(
    out: tl.tensor, addresses: tl.tensor, picks: tl.tensor, count: tl.int64, WIDTH: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    inside = index < count
    address = tl.load(addresses + tl.load(picks + index, inside, 0), inside, 0)
    source = address.to(tl.pointer_type(out.dtype.element_ty))
    value = tl.load(source + tl.load(picks + count + index, inside, 0), address != 0, 0)
    tl.store(out + tl.load(picks + 2 * count + index, inside, 0), value, inside)
