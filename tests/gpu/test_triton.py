"""The Triton kernels without a GPU: run by the interpreter, and compiled for real ones."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from ulpfreeze.formats import get_format, get_formats
from ulpfreeze.kernels import adamw, downcast, tensors
from ulpfreeze.kernels.device.passes import COUNT, WEIGHT_PEAK, CarriedStep, Stored
from ulpfreeze.kernels.gather import Gather
from ulpfreeze.kernels.types import Key, Rebuild, Segments
from validation.speed.device import count_tensors

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="needs Triton's compiler"),
]

# Instructions that round differently from NumPy. The interpreter cannot reveal these.
INEXACT = re.compile(
    r"\S*\.(?:ftz|approx|full)\b\S*"  # flushed subnormals; approximate division and roots
    r"|\b(?:fma|mad)\.\S*f(?:32|64)"
    r"|\b(?:add|sub|mul)\.f(?:32|64)"  # with no .rn, the assembler may fuse them
    r"|\b(?:atom|red)\.global\S*"  # sums in any order
)


def test_the_interpreter_passes_every_kernel_test():
    tests = Path(__file__).with_name("test_kernels.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", str(tests)],
        env={**os.environ, "TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    assert re.search(r"^\d+ passed(, \d+ warnings?)? in", done.stdout, re.MULTILINE)


@contextmanager
def compiled_for(capability):
    """Compile each launch as Triton normally would, but do not run it. Yields the kernels."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    from ulpfreeze.kernels import gpu

    kernels, run = [], jit.JITFunction.run
    fake_driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(self, *arguments, warmup, **options):
        kernels.append(run(self, *arguments, warmup=True, **options))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=fake_driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch.object(tensors, "kernels_for", lambda _: gpu),
    ):
        yield gpu, kernels


def empty(*shape, dtype=torch.float32):
    """Return a tensor without values, so that host code that tried to read one would fail."""
    return torch.empty(shape, dtype=dtype, device="meta")


def adam_and_sweep(gpu):
    w = empty(1, 2**20)
    count_tensors(Rebuild(w, w, 1e-3), w, Segments.packed([2**20]), get_formats("m7"), True)


def scales_in_float64(gpu):
    w, segments = empty(2, 60, dtype=torch.float64), Segments.packed([30, 30], [15, 30])
    count_tensors(Rebuild(w, w, 1e-3), w, segments, get_formats("nvfp4:scaled"))


def kahan_on_ragged_rows(gpu):
    w = empty(9, 75)
    gpu.store([Stored(w, w, w, w)] * 2, get_format("nvfp4:scaled"))


def stochastic_scalar(gpu):
    w = empty(dtype=torch.float64)  # Triton makes a constant of an argument that is 1
    gpu.store([Stored(w, w, w, key=Key(2**64 - 1, 1, 1, 1))], get_format("mxfp4"))


def carried_steps(gpu):
    arrays, segments = [empty(4000)] * 5, Segments.packed([3000, 1000], [75, 1000])
    for name, rounding, step, phase in [
        ("e4m3:scaled", "stochastic", 1, COUNT),
        ("e4m3:scaled", "nearest", 1, WEIGHT_PEAK),
        ("mxfp4", "kahan", 2, COUNT),
    ]:
        carried = CarriedStep(*arrays, segments, get_format(name), rounding, Key(1, step))
        gpu.advance(carried, phase, empty(2, 2, dtype=torch.float64))


def gathering(gpu):
    Gather([empty(99, 64)], [np.arange(40)], torch.float32)([None])


def adamw_with_kahan(gpu):
    sizes = (2**20, 5)
    table = np.full((2, adamw.COLUMNS), 16)  # addresses are not read, and meta tensors have none
    gpu.adamw_by_address(table, Segments.packed(sizes), empty(2, adamw.COEFFICIENTS), False)


def adamw_in_fp16(gpu):
    table = np.zeros((1, adamw.COLUMNS), np.int64)
    gpu.adamw_by_address(table, Segments.packed([4096]), empty(1, adamw.COEFFICIENTS), True)


def downcasts(gpu):
    for address, fp16 in ((0, False), (2, True)):
        table = np.full((1, downcast.COLUMNS), address)
        gpu.downcast_by_address(table, Segments.packed([4096]), 1, fp16, empty().device)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "launch",
    [
        adam_and_sweep,
        scales_in_float64,
        kahan_on_ragged_rows,
        stochastic_scalar,
        carried_steps,
        gathering,
        adamw_with_kahan,
        adamw_in_fp16,
        downcasts,
    ],
)
def test_compiled_code_is_exact(launch, capability):
    with compiled_for(capability) as (gpu, kernels):
        launch(gpu)
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert not set(INEXACT.findall(instructions(kernel)))
        assert not int32_offsets(kernel)
    if launch in (adam_and_sweep, adamw_with_kahan, adamw_in_fp16):
        for wanted in ("div.rn.f32", "sqrt.rn.f32", "ld.global.v4"):
            assert wanted in instructions(kernels[0])


@pytest.mark.parametrize("lr", [1e-3, empty()], ids=["number", "tensor"])
def test_adamws_coefficients_compile(lr):
    """Tested separately, since float64's exp and log are made of fused multiply-adds."""
    with compiled_for(90) as (gpu, kernels):
        gpu.adamw_coefficients(empty(1), lr, adamw.Options(1.0, 0.0, 0.999, 1e-8, 0.0))
    assert "div.rn.f64" in instructions(kernels[0])
    assert "ex2.approx.f32" not in instructions(kernels[0])


def instructions(kernel):
    return re.sub(r"//.*|\.file.*", "", kernel.asm["ptx"])


def int32_offsets(kernel):
    """Return the offsets, other than constants, that are added to a pointer in 32 bits."""
    offsets = re.findall(r"tt\.addptr %\S+, (%\S+) :.*[ x]i32>? ", kernel.asm["ttir"])
    return set(offsets) - set(re.findall(r"(%\S+) = arith\.constant", kernel.asm["ttir"]))


def test_the_checks_catch_an_ordinary_kernel():
    from tests.gpu.ordinary import kernel

    with compiled_for(80) as (_, kernels):
        kernel[(1,)](empty(128), enable_fp_fusion=True)
    found = " ".join(INEXACT.findall(instructions(kernels[0])))
    assert all(word in found for word in ("fma.", "div.full", "sqrt.approx"))
    assert int32_offsets(kernels[0])
