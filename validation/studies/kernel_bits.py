"""A device's kernels against the NumPy reference: how many values and counts differ."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np
import torch

from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.kernels import reference, tensors
from ulpfreeze.kernels.device import eager
from ulpfreeze.kernels.types import Backend, Key, Segments, Updates
from validation.context import Context, Result
from validation.jobs import Job, Later

BENCHMARK = True  # not timed, but it compiles many kernels, on every core
NAMES = (*FORMATS, "e4m3:scaled", "nvfp4:scaled", "m3", "m12", "m22")
ROW = 1000  # not a multiple of a block's size, so that every row ends in a partial block
KEY = Key(2**63 + 5, step=7, tensor=3, offset=2**34 - 1001)


def run(context: Context) -> list[Job]:
    few = (("bf16", "mxfp4"), 2)
    names, rows = context.pick(smoke=few, cpu=None, gpu=few if context.rehearsal else (NAMES, 500))
    return [Later(partial(_check, context, names, rows))]


def _check(context: Context, names: tuple[str, ...], rows: int) -> None:
    device = torch.device(context.device)
    kernels = {"torch": eager}
    if device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        from ulpfreeze.kernels import gpu

        kernels = {"triton": gpu, **kernels}
    backends = {name: tensors.DeviceBackend(device, each) for name, each in kernels.items()}
    compute = partial(_compare, backends, names, rows)
    found = context.run("bits", compute, config={"formats": names, "rows": rows, "row": ROW})
    if wrong := [name for name, formats in found.items() if any(map(_differs, formats.values()))]:
        raise AssertionError(
            f"{', '.join(wrong)}: differs from the reference; see {context.folder}"
        )


def _differs(checks: Result) -> bool:
    return any(differing for _, differing in checks.values())


def _compare(
    backends: dict[str, tensors.DeviceBackend], names: tuple[str, ...], rows: int
) -> Result:
    """For each back end, format and check: how many were compared, and how many differ."""
    rng = np.random.default_rng(0)
    random_bits = np.frombuffer(rng.bytes(4 * rows * ROW), np.float32).reshape(rows, ROW)
    weights = 0.02 * rng.standard_normal((rows, ROW), np.float32)
    sizes = np.float32(10) ** rng.uniform(-8, -2, (rows, 1)).astype(np.float32)
    update = sizes * rng.standard_normal((rows, ROW), np.float32)
    found: Result = {name: {} for name in backends}
    with np.errstate(all="ignore"):
        for fmt in map(get_format, names):
            want = _outputs(None, fmt, random_bits, weights, update)
            for name, backend in backends.items():
                got = _outputs(backend, fmt, random_bits, weights, update)
                found[name][fmt.name] = {k: _tally(got[k], want[k]) for k in want}
    return found


def _outputs(
    device: tensors.DeviceBackend | None,
    fmt: Format,
    random_bits: np.ndarray,
    weights: np.ndarray,
    update: np.ndarray,
) -> dict[str, np.ndarray]:
    backend: Backend[Any] = device or reference

    def to_device(x: np.ndarray) -> Any:
        return torch.tensor(x, device=device.device) if device else x.copy()

    def to_numpy(*values: Any) -> np.ndarray:
        return np.stack([x.numpy(force=True) if device else x for x in values])

    outputs = {
        rounding: to_numpy(
            *(backend.round_array(to_device(x), fmt, key) for x in (random_bits, weights))
        )
        for rounding, key in (("nearest", None), ("stochastic", KEY))
    }
    old = reference.round_to(weights, fmt)
    new, buffer = to_device(old + update), to_device(np.zeros_like(old))
    backend.store(to_device(old), new, fmt, None, buffer)
    outputs["kahan"] = to_numpy(new, buffer)
    before, after = weights.reshape(1, -1), (weights + update).reshape(1, -1)
    updates = Updates(before, after, Segments.packed([ROW] * len(old)))
    counts = backend.count(updates, [fmt], sweep=fmt.name == "bf16")  # the same for every format
    outputs["counts"] = np.concatenate([counts.frozen, counts.sweep], axis=-1).astype(np.float32)
    return outputs


def _tally(got: np.ndarray, want: np.ndarray) -> tuple[int, int]:
    same = (got.view(np.int32) == want.view(np.int32)) | (np.isnan(got) & np.isnan(want))
    return same.size, int((~same).sum())
