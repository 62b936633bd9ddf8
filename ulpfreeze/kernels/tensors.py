"""Running the kernels on torch tensors: Triton on CUDA, Numba on the CPU, plain torch elsewhere.

Rounding and optimizer steps never synchronize with a CUDA device.
"""

import functools
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels import adamw, cpu, types
from ulpfreeze.kernels.adamw import ParameterState
from ulpfreeze.kernels.cpu import adamw as cpu_adamw
from ulpfreeze.kernels.cpu import downcast as cpu_downcast
from ulpfreeze.kernels.device import eager, passes
from ulpfreeze.kernels.device.ops import sums_device
from ulpfreeze.kernels.device.passes import Stored
from ulpfreeze.kernels.downcast import Downcast
from ulpfreeze.kernels.types import Carry, Counts, Key, Replayed, Segments, Updates
from ulpfreeze.support.arrays import as_floats


@functools.cache
def kernels_for(device: torch.device) -> passes.DeviceKernels | None:
    """Choose the Triton or the plain torch kernels for a device, or None for the CPU's Numba."""
    if device.type == "cpu":
        return None
    # The Triton kernels' instructions have been checked for NVIDIA's sm_80 and later only.
    is_nvidia = device.type == "cuda" and bool(torch.version.cuda)
    if not is_nvidia or torch.cuda.get_device_capability(device) < (8, 0):
        return eager
    if importlib.util.find_spec("triton") is None:
        return eager
    try:
        from ulpfreeze.kernels import gpu

        gpu.start()
    except Exception as error:  # most often, no C compiler for Triton's launcher
        message = (
            f"ulpfreeze: Triton cannot start ({error}), so {device} uses plain torch operations, "
            "which are slower."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return eager
    return gpu


@dataclass(frozen=True)
class DeviceBackend:
    """The `Backend` of a torch device. It counts host arrays by streaming them through it."""

    device: torch.device
    kernels: passes.DeviceKernels

    @classmethod
    def on(cls, name: str) -> Self:
        try:
            device = torch.device(name)
        except RuntimeError:
            raise InputError(
                f"unknown device {name!r}: use cpu, or a torch device such as cuda, cuda:1 or mps"
            ) from None
        try:
            probe = torch.zeros(1, device=device)
            probe.cpu()
        except Exception as error:  # each kind of device fails in its own way
            cause = str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")
            raise InputError(f"device {name!r} is not available ({cause}): use cpu") from None
        return cls(probe.device, kernels_for(probe.device) or eager)

    def round_array(self, x: Tensor, fmt: Format, key: Key | None = None) -> Tensor:
        upcast = (x.detach() if x.dtype == torch.float64 else x.detach().float()).contiguous()
        out = torch.empty_like(upcast)
        if x.numel():
            self.kernels.store([Stored(upcast, out, key=key)], fmt)
        return out.to(x.dtype)

    def store(
        self, old: Tensor, new: Tensor, fmt: Format, key: Key | None, buffer: Tensor | None
    ) -> Tensor:
        if new.numel():
            return self.store_all([Stored(new, new, old, buffer, key)], fmt)[0]
        return torch.zeros(
            len(types.STORE_SUMS), dtype=torch.float64, device=sums_device(new.device)
        )

    def store_all(self, steps: Sequence[Stored], fmt: Format) -> Tensor:
        for step in steps:  # the kernels take raw pointers
            expected = (step.x.dtype, step.x.shape, step.x.device, True)
            for x in step[:4]:
                if x is not None and (x.dtype, x.shape, x.device, x.is_contiguous()) != expected:
                    raise TypeError("expected contiguous tensors of one dtype, shape and device")
        return cast(Tensor, self.kernels.store(steps, fmt))

    def replay(self, updates: Updates, fmt: Format, carry: Carry | None = None) -> Replayed:
        self._check_float64(updates)
        return passes.replay(self.kernels, self.device, updates, fmt, carry)

    def _check_float64(self, updates: Updates) -> None:
        if updates.after.dtype == np.float64 and sums_device(self.device) != self.device:
            raise InputError(
                f"device '{self.device}' has no float64, which this run needs: use cpu"
            )

    def count(self, updates: Updates, formats: Sequence[Format], sweep: bool = False) -> Counts:
        self._check_float64(updates)
        slabs = passes.Stream(updates, formats, self.device)
        shape = (len(updates.after), len(updates.segments))
        job = passes.Pass(formats, sweep)
        sums = passes.run(self.kernels, slabs, self.device, shape, job, updates.tensor_max)
        return Counts.of(sums.cpu().numpy(), len(formats))


def round_tensor(x: Tensor, fmt: Format, key: Key | None = None) -> Tensor:
    """Run `Backend.round_array` on the back end of the tensor's device."""
    if kernels := kernels_for(x.device):
        return DeviceBackend(x.device, kernels).round_array(x, fmt, key)
    return torch.from_numpy(cpu.round_array(as_floats(x), fmt, key)).to(x.dtype)


def store(
    old: Tensor, new: Tensor, fmt: Format, key: Key | None = None, buffer: Tensor | None = None
) -> Tensor:
    """Run `Backend.store` on the back end of the tensors' device.

    They must be contiguous, and float32 or float64. The sums are returned on `sums_device`.
    """
    if kernels := kernels_for(new.device):
        return DeviceBackend(new.device, kernels).store(old, new, fmt, key, buffer)
    buffer_array = None if buffer is None else buffer.numpy()
    return torch.from_numpy(cpu.store(old.numpy(), new.numpy(), fmt, key, buffer_array))


def store_all(steps: Sequence[Stored], fmt: Format) -> list[Tensor]:
    """Run `store` on all tensors of one step, in a few launches however many there are."""
    groups = defaultdict(list)
    sums = {}
    for i, step in enumerate(steps):
        if step.x.numel() and kernels_for(step.x.device):
            groups[step.x.device, step.x.dtype].append(i)
        else:
            sums[i] = store(cast(Tensor, step.old), step.x, fmt, step.key, step.buffer)
    for (device, _), members in groups.items():
        backend = DeviceBackend(device, cast(passes.DeviceKernels, kernels_for(device)))
        sums |= zip(members, backend.store_all([steps[i] for i in members], fmt), strict=True)
    return [sums[i] for i in range(len(steps))]


def has_memory(x: Tensor) -> bool:
    """Return False if the tensor has no valid address to pass to a kernel.

    Offloading code resizes a storage to 0, and a subclass that wraps other tensors has no address.
    """
    if x.is_meta or not x.numel():
        return True
    return x.data_ptr() != 0 and x.untyped_storage().nbytes() > 0


def copy_all(
    targets: Sequence[Tensor], sources: Sequence[Tensor], non_blocking: bool = False
) -> None:
    """Copy each source into its target, grouped by device, dtype and contiguity.

    torch copies a uniform list in a few launches, but a mixed list in one launch for each tensor.
    """
    groups = defaultdict(list)
    for pair in zip(targets, sources, strict=True):
        kind = tuple((x.device, x.dtype, x.is_contiguous()) for x in pair)
        groups[kind].append(pair)
    for pairs in groups.values():
        group_targets, group_sources = zip(*pairs, strict=True)
        torch._foreach_copy_(group_targets, group_sources, non_blocking)


def adamw_coefficients(counts: Tensor, lr: float | Tensor, options: adamw.Options) -> Tensor:
    """Add 1 to each step count, and return a row of AdamW coefficients for each.

    They are computed on the device, since a CUDA graph must read the counts and `lr` there.
    """
    if not (isinstance(lr, Tensor) and lr.device == counts.device):
        lr = float(lr)
    return (kernels_for(counts.device) or eager).adamw_coefficients(counts, lr, options)


class AdamWLaunch:
    """Runs the step of `adamw.reference_step` on many tensors at once.

    The tables that depend on the tensors' sizes are built once.
    """

    def __init__(
        self, sizes: Sequence[int], salts: Sequence[tuple[int, int]], offsets: Sequence[int]
    ) -> None:
        self._salts, self._offsets = salts, offsets
        self._table = np.zeros((len(sizes), adamw.COLUMNS), np.int64)
        self._table[:, adamw.SALT0 :] = salts
        self._spans = _spans(offsets, sizes)

    @functools.cached_property
    def _cpu_step(self) -> cpu_adamw.Step:
        return cpu_adamw.Step(self._spans)

    def __call__(
        self, arrays: Sequence[Sequence[Tensor]], coefficients: Tensor, moved: Iterable[int]
    ) -> None:
        """Take a step. `arrays` lists the weights, gradients, both moments and any Kahan buffers.

        The caller has checked that all tensors are contiguous, of the right size and on one device.
        `moved` are the indices of the lists whose addresses may differ from the last call's.
        """
        weights = arrays[adamw.WEIGHTS][0]
        kernels, fp16 = kernels_for(weights.device), weights.dtype == torch.float16
        if kernels is eager:
            eager.adamw(self._parameter_states(arrays), coefficients)
            return
        for column in moved:
            self._table[:, column] = list(map(Tensor.data_ptr, arrays[column]))
        if kernels is None:
            self._cpu_step(self._table, coefficients.numpy(), fp16)
        else:
            kernels.adamw_by_address(self._table, self._spans, coefficients, fp16)  # type: ignore[attr-defined]

    def _parameter_states(self, arrays: Sequence[Sequence[Tensor]]) -> list[ParameterState]:
        buffers = arrays[adamw.BUFFER] if len(arrays) > adamw.BUFFER else [None] * len(self._salts)
        rows = zip(*arrays[: adamw.BUFFER], buffers, self._salts, self._offsets, strict=True)
        return list(map(ParameterState._make, rows))


def _spans(offsets: Sequence[int], sizes: Sequence[int]) -> Segments:
    lengths = np.array(sizes, np.int64)
    return Segments(np.array(offsets, np.int64), lengths, lengths)


def downcast_all(jobs: Iterable[Downcast], step: int) -> None:
    """Run `downcast.reference_downcast` on plain tensors of any layout, in a few launches."""
    groups, copies = defaultdict(list), []
    for job in jobs:
        _check_downcast(job)
        source, target, buffer = (x if x is None else x.contiguous() for x in job[:3])
        copies += [(x, y) for x, y in ((job.target, target), (job.buffer, buffer)) if x is not y]
        kind = job.target.device, job.target.dtype == torch.float16, buffer is None
        groups[kind].append(Downcast(source, target, buffer, job.salts, job.offset))
    for (device, fp16, _), members in groups.items():
        kernels = kernels_for(device)
        if kernels is eager:
            eager.downcast(members, step)
            continue
        rows = [
            [*(0 if x is None else x.data_ptr() for x in job[:3]), *job.salts] for job in members
        ]
        table = np.array(rows, np.int64)
        spans = _spans([job.offset for job in members], [job.source.numel() for job in members])
        if kernels is None:
            cpu_downcast.run(table, spans, step, fp16)
        else:
            kernels.downcast_by_address(table, spans, step, fp16, device)  # type: ignore[attr-defined]
    for original, copy in copies:
        original.copy_(copy)


def _check_downcast(job: Downcast) -> None:
    """The kernels take raw pointers."""
    allowed = (torch.float32,), (torch.bfloat16, torch.float16), (torch.bfloat16,)
    for x, dtypes in zip(job[:3], allowed, strict=True):
        if x is None:
            continue
        fits = (x.shape, x.device) == (job.source.shape, job.source.device)
        if not (fits and x.dtype in dtypes and has_memory(x)):
            raise TypeError("expected float32 values and 16-bit targets, of one shape and device")
