"""Tests that need a real GPU. Those in test_kernels.py also run on one, if it is there."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import ulpfreeze
from tests.kernels.cases import assert_same_counts, trajectory
from ulpfreeze.formats import get_format, get_formats
from ulpfreeze.kernels import backend as backend_on
from ulpfreeze.kernels import cpu, tensors
from ulpfreeze.kernels.device import passes
from ulpfreeze.kernels.types import Rebuild, Segments, Updates
from ulpfreeze.optim import AdamW, LowPrecision
from validation.speed.device import count_tensors

pytestmark = pytest.mark.gpu


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def small_model(dtype=torch.float32):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(75, 96), torch.nn.Linear(96, 64)).to("cuda", dtype)
    return model, torch.randn(8, 75, device="cuda", dtype=dtype)


def train(model, optimizer, batch, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def test_synchronization_is_detected():
    x = torch.ones(1, device="cuda")
    with forbid_synchronization(), pytest.raises(RuntimeError, match="synchroniz"):
        x.item()


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), ("nvfp4:scaled", torch.float32)]
)
def test_low_precision_never_synchronizes(name, dtype, rounding):
    model, batch = small_model(dtype)
    optimizer = LowPrecision(torch.optim.AdamW(model.parameters(), 1e-4), name, rounding)
    with forbid_synchronization():
        train(model, optimizer, batch, 260)  # past a page of the history
    assert len(optimizer.measured().frozen_share) == 260


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("sample", [1024, None])
def test_record_never_synchronizes_after_its_first_step(sample, fused):
    model, batch = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fused)
    with ulpfreeze.record(model, optimizer, sample=sample) as recording:
        train(model, optimizer, batch, 1)
        with forbid_synchronization():
            train(model, optimizer, batch, 69)
    assert len(ulpfreeze.predict(recording)["bf16"].frozen_share) == 70


def test_counting_tensors_never_synchronizes_and_is_deterministic():
    w = torch.from_numpy(trajectory(np.float32, size=1_000_000)).cuda()
    state = Rebuild(w[:1], w[:1] ** 2, 1e-4, eps=1e-8)
    formats = get_formats(["bf16", "e4m3:scaled"])
    with forbid_synchronization():
        runs = [count_tensors(state, w[1:2], Segments.packed([10**6]), formats) for _ in range(2)]
    assert torch.equal(runs[0].frozen, runs[1].frozen)


def test_a_buffer_is_not_overwritten_before_it_is_counted(monkeypatch):
    monkeypatch.setattr(passes, "SLAB", 1 << 18)
    w, formats = trajectory(np.float32, size=1 << 22), get_formats(["bf16", "mxfp4", "e4m3:scaled"])
    updates = Updates(w[:-1], w[1:], Segments.packed([1 << 22], [1024]))
    torch.cuda._sleep(10**9)  # so that the host runs ahead
    got = backend_on("cuda").count(updates, formats, True)
    assert_same_counts(got, cpu.count(updates, formats, True))


def test_past_two_billion_coordinates():
    size = 2**31 + 4096
    if torch.cuda.mem_get_info()[0] < 10 * size:
        pytest.skip("needs 22 GB free on the device")
    old = torch.ones(1, size, device="cuda")
    new = old + 2.0**-10
    new[0, -7:] = 1.3
    counts = count_tensors(old, new, Segments.packed([size]), get_formats("bf16"))
    assert counts.frozen.item() == size - 7
    assert tensors.store(old, new, get_format("bf16"))[0].item() == size - 7
    assert new[0, -8:].tolist() == [1.0] + [1.296875] * 7


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_adamw_in_a_cuda_graph_equals_the_cpus_steps(rounding):
    def start(device):
        torch.manual_seed(0)
        p = torch.randn(3, 4099).to(device, torch.bfloat16).requires_grad_()
        p.grad, lr = torch.randn(3, 4099).to(p), torch.tensor(1e-4, device=device)
        optimizer = AdamW([p], lr, rounding=rounding)
        optimizer.step()
        return p, lr, optimizer

    p, lr, optimizer = start("cuda")
    with forbid_synchronization():
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    cpu_p, cpu_lr, cpu_optimizer = start("cpu")
    cpu_optimizer.step()
    for _ in range(20):
        graph.replay()
        cpu_optimizer.step()
        lr.mul_(0.5)
        cpu_lr.mul_(0.5)
    assert torch.equal(p.cpu(), cpu_p)
    assert optimizer.state[p]["step"] == 22
