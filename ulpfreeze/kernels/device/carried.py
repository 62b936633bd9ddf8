"""A carried replay on a device. Its state stays there from one call to the next."""

import numpy as np
import torch

from ulpfreeze.formats import Format
from ulpfreeze.kernels.device import passes
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.device.tables import upload
from ulpfreeze.kernels.reference import weights_before
from ulpfreeze.kernels.types import Carry, Replayed, Updates


def replay(
    kernels: passes.DeviceKernels,
    device: torch.device,
    updates: Updates,
    fmt: Format,
    carry: Carry | None,
) -> Replayed:
    before, after, segments = weights_before(updates), updates.after, updates.segments
    (steps, width), home = after.shape, sums_device(device)
    segments.check_within(width)
    state = carry or Carry(after[0], "nearest", 0, 0)
    if not state.key.step:
        arrays = torch.empty(3, width, dtype=getattr(torch, after.dtype.name), device=device)
        state.stored, state.unmoved, state.extra = arrays
    known = np.zeros((steps, len(segments))) if updates.tensor_max is None else updates.tensor_max
    least = upload(np.nan_to_num(known.astype(float), posinf=0)[:, None].repeat(2, axis=1), home)
    height, sums = max(passes.SLAB // width, 1), []
    for t, peaks in enumerate(least):
        if t % height == 0:
            slab = [upload(w[t : t + height], device) for w in (before, after)]
        state.key = state.key._replace(step=state.key.step + 1 if carry else 1)
        step = passes.CarriedStep(
            *(slab[0][t % height], slab[1][t % height], state.stored, state.unmoved, state.extra),
            *(segments, fmt, state.rounding, state.key),
        )
        # Only a first step rounds the weights themselves.
        phases = (passes.WEIGHT_PEAK, passes.SUM_PEAKS)[state.key.step > 1 :]
        for phase in phases if fmt.scaled else ():
            peaks[phase].clamp_min_(kernels.advance(step, phase, peaks)[0])
        sums.append(kernels.advance(step, passes.COUNT, peaks))
    replayed = Replayed(*torch.stack(sums, dim=1).cpu().numpy())
    if carry is None:
        replayed.never_moved[:] = 0
    return replayed
