"""Timing the replay on a device, against a memory copy and against plain torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
from validation.speed.timing import device_medians, medians, noting_failure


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


def resident(size: int, repeats: int, device: str) -> dict[str, Any]:
    """Seconds for two rows of `size` weights that are on the device already."""
    w = walk(1, size)
    pair, ours = torch.from_numpy(w).to(device), frozen(w)
    count = partial(count_tensors, pair[:1], pair[1:], Segments.packed([size]))
    check_same_count("the device", count(get_formats("bf16")).frozen.sum(), ours)
    check_same_count("the device's sweep", count([], True).sweep[..., 6].sum(), ours)
    check_same_count("predict on the device", frozen(w, device), ours)
    work: dict[str, Callable[[], object]] = {
        "copy": _copy(pair),
        **{name: partial(count, get_formats(name)) for name in ("bf16", "fp16", "e4m3")},
        "m1 to m23": partial(count, [], True),
    }
    seconds = device_medians(work, repeats, device)
    from_host = {"predict from the host": partial(ulpfreeze.predict, w, device=device)}
    return {"weights": size, "seconds": seconds | medians(from_host, repeats)}


def resident_peers(size: int, repeats: int, device: str, compile_too: bool) -> dict[str, Any]:
    """The same for counters in torch. One that fails or miscounts is named, and not timed."""
    w = walk(1, size)
    pair, ours = torch.from_numpy(w).to(device), frozen(w)
    in_torch = {"torch casts": peers.by_casts, **(peers.compiled() if compile_too else {})}
    work: dict[str, Callable[[], object]] = {"copy": _copy(pair)}
    failed: dict[str, str] = {}
    for name, count in in_torch.items():
        with noting_failure(name, failed):
            check_same_count(name, count(*pair), ours)
            work[name] = partial(count, *pair)
    return {"weights": size, "seconds": device_medians(work, repeats, device), "not timed": failed}


def _copy(pair: Tensor) -> Callable[[], object]:
    """The copy reads one row and writes another, so it moves as many bytes as a count reads."""
    return partial(torch.empty_like(pair[0]).copy_, pair[0])
