"""A kernel written with Triton's default operations, which are not exact on a GPU."""

import triton
import triton.language as tl


@triton.jit
def kernel(x):
    at = x + tl.program_id(0) * 128 + tl.arange(0, 128)
    value = tl.load(at)
    tl.store(at, value / (tl.sqrt(value) * value + 1.0))
