"""Timing the replay on a device, against a memory copy and against plain torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ulpfreeze
from ulpfreeze.formats import Format, get_formats
from ulpfreeze.kernels import tensors, types
from ulpfreeze.kernels.device import eager, passes
from ulpfreeze.kernels.types import Counts, Rebuild, Segments
from validation.speed import peers
from validation.speed.arrays import check_same_count, frozen, walk
from validation.speed.timing import device_medians, medians


def count_tensors(
    before: Tensor | Rebuild,
    after: Tensor,
    segments: Segments,
    formats: Sequence[Format],
    sweep: bool = False,
) -> Counts:
    """Run a projected replay on the device. Each tensor is (steps, weights), in contiguous rows.

    A `Rebuild` must hold tensors too, and the result does. On CUDA this does not synchronize.
    """
    arrays, factors = types.operands(before, after)
    for x in arrays:  # the kernels take raw pointers
        if (x.dtype, x.shape, x.device) != (after.dtype, after.shape, after.device):
            raise TypeError("expected tensors of one dtype, shape and device")
        if x.ndim != 2 or (x.shape[1] > 1 and x.stride(1) != 1):
            raise TypeError("expected (steps, weights), with contiguous rows")
    segments.check_within(after.shape[1])
    slab = passes.Slab(arrays, factors, segments, slice(None), slice(None))
    kernels, shape = tensors.kernels_for(after.device) or eager, (len(after), len(segments))
    sums = passes.run(kernels, [slab], after.device, shape, passes.Pass(formats, sweep), None)
    return Counts.of(sums, len(formats))


def resident(size: int, repeats: int, device: str, compile_too: bool) -> dict[str, Any]:
    """Seconds for two rows of `size` weights that are on the device already.

    The copy reads one row and writes another, so it moves as many bytes as a count reads.
    """
    w = walk(1, size)
    pair, ours = torch.from_numpy(w).to(device), frozen(w)
    count = partial(count_tensors, pair[:1], pair[1:], Segments.packed([size]))
    in_torch = {"torch casts": peers.by_casts, **(peers.compiled() if compile_too else {})}
    check_same_count("the device", count(get_formats("bf16")).frozen.sum(), ours)
    check_same_count("the device's sweep", count([], True).sweep[..., 6].sum(), ours)
    check_same_count("predict on the device", frozen(w, device), ours)
    wrong = _miscounts(in_torch, pair, ours)

    work: dict[str, Callable[[], object]] = {
        "copy": partial(torch.empty_like(pair[0]).copy_, pair[0]),
        **{name: partial(count, get_formats(name)) for name in ("bf16", "fp16", "e4m3")},
        "m1 to m23": partial(count, [], True),
        **{name: partial(theirs, *pair) for name, theirs in in_torch.items() if name not in wrong},
    }
    seconds = device_medians(work, repeats, device)
    from_host = {"predict from the host": partial(ulpfreeze.predict, w, device=device)}
    return {"seconds": seconds | medians(from_host, repeats), "not timed": wrong}


def _miscounts(
    counters: Mapping[str, Callable[[Tensor, Tensor], Tensor]], pair: Tensor, ours: int
) -> dict[str, str]:
    """Return the error message of each counter that fails or differs from the CPU's count."""
    wrong = {}
    for name, count in counters.items():
        try:
            check_same_count(name, count(*pair), ours)
        except Exception as error:  # another library's failure must not stop the other timings
            wrong[name] = str(error).strip().partition("\n")[0]
    return wrong
