"""Choosing a device's back end, and what the back ends require of a device."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.cases import assert_same_bits, corners, trajectory
from ulpfreeze import InputError, predict
from ulpfreeze.formats import Format, get_format, get_formats
from ulpfreeze.kernels import reference, tensors
from ulpfreeze.kernels.device import eager, ops, passes
from ulpfreeze.kernels.tensors import DeviceBackend
from ulpfreeze.kernels.types import Key, Segments, Updates
from ulpfreeze.optim import LowPrecision

CPU = DeviceBackend(torch.device("cpu"), eager)


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:99", "meta", "xla", ""])
def test_a_bad_or_absent_device_is_named(name):
    with pytest.raises(InputError, match=f"device '{name}'.*: use cpu"):
        predict(trajectory(np.float32), device=name)


def test_an_unsupported_block_length_is_refused():
    w, fmt = trajectory(np.float32), Format("odd", 4, 3, 7, overflow="saturate", block=24)
    with pytest.raises(InputError, match=r"'odd'.*divide 32"):
        CPU.count(Updates(w[:-1], w[1:], Segments.packed([6000])), [fmt])


@pytest.mark.slow
def test_the_torch_path_does_not_import_triton():
    code = (
        "import sys, torch, ulpfreeze; ulpfreeze.quantize(torch.empty(3, device='meta'));"
        "assert 'ulpfreeze.kernels.device.eager' in sys.modules;"
        "assert 'ulpfreeze.kernels.gpu' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_cuda_uses_triton_if_it_can_start(monkeypatch):
    pytest.importorskip("triton")
    from ulpfreeze.kernels import gpu

    def choose(capability=(8, 0), version="12.8", start=lambda: None):
        monkeypatch.setattr(torch.version, "cuda", version)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(gpu, "start", start)
        return tensors.kernels_for.__wrapped__(torch.device("cuda:0"))

    def no_compiler():
        raise RuntimeError("no C compiler")

    assert choose() is gpu
    assert choose(capability=(7, 5)) is choose(version=None) is eager
    with pytest.warns(RuntimeWarning, match="no C compiler"):
        assert choose(start=no_compiler) is eager
    monkeypatch.setitem(sys.modules, "triton", None)
    assert choose() is eager


class TensorLog(TorchDispatchMode):
    """Records the tensors that each operation takes and returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen += [x for x in (*args, result) if isinstance(x, torch.Tensor)]
        return result


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize("name", ["bf16", "nvfp4:scaled"])
def test_a_step_neither_reads_the_device_nor_copies_to_it(name, rounding):
    """A meta tensor has no values, so any attempt to read one raises."""
    p = torch.nn.Parameter(torch.empty(3, 50, device="meta"))
    p.grad = torch.empty_like(p)
    optimizer = LowPrecision(torch.optim.SGD([p], lr=0.1), name, rounding)
    optimizer.step()
    with TensorLog() as log:
        optimizer.step()
    assert {x.device.type for x in log.seen if x.ndim} == {"meta"}


def test_float32_needs_no_float64_until_the_sums(monkeypatch):
    """Simulates MPS, where the terms are float32 and the totals are kept on the host."""
    monkeypatch.setattr(eager, "sums_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(ops, "sums_device", lambda _: None)
    w, fmt = trajectory(np.float32), get_format("nvfp4:scaled")
    old, new = torch.tensor(w[0]), torch.tensor(w[1])
    updates = Updates(w[:-1], w[1:], Segments.packed([6000]))
    with TensorLog() as log:
        sums = eager.store([passes.Stored(new, new, old, key=Key(1))], fmt)[0]
        counts = CPU.count(updates, [fmt], True)
    assert max(x.numel() for x in log.seen if x.dtype == torch.float64) < 1000
    assert_same_bits(new, reference.round_to(w[1], fmt, reference.random_fractions(Key(1), 6000)))
    assert sums[1] == (new == old).sum()
    np.testing.assert_array_equal(counts.frozen, reference.count(updates, [fmt]).frozen)

    monkeypatch.setattr(tensors, "sums_device", lambda _: None)
    with pytest.raises(InputError, match="no float64"):
        CPU.count(Updates(w[:-1].astype(float), w[1:].astype(float), updates.segments), [fmt])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["bf16", "mxfp8"])
def test_rounding_is_exact_where_subnormals_are_flushed(name):
    fmt = get_format(name)
    x = corners(fmt, np.float32)  # too small for torch to start threads, which would keep flushing
    out, want = torch.empty(x.shape), reference.round_to(x, fmt)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        eager.store([passes.Stored(torch.from_numpy(x), out)], fmt)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(out, want)


def test_device_memory_does_not_grow_with_the_input(monkeypatch):
    monkeypatch.setattr(passes, "SLAB", 1024)
    w = trajectory(np.float32, size=20_000)
    updates = Updates(w[:-1], w[1:], Segments.packed([20_000]))
    slabs = list(passes.Stream(updates, get_formats("e4m3:scaled"), torch.device("cpu")))
    storages = {
        x.untyped_storage().data_ptr(): x.untyped_storage() for s in slabs for x in s.arrays
    }
    assert sum(slab.arrays[0].numel() for slab in slabs) == w[1:].size
    assert sum(map(len, storages.values())) == 2 * 2 * 1024 * 4  # buffers, arrays, SLAB, bytes


def test_cpu_tensors_use_the_numba_kernels():
    x = torch.tensor([0.3])
    assert tensors.kernels_for(x.device) is None
    assert tensors.round_tensor(x, get_format("e5m2")).item() == 0.3125
