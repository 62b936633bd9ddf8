"""Counting the device operations in one step of GPT-2's 148 tensors, on the Triton back end."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ulpfreeze import record
from ulpfreeze.kernels import tensors
from ulpfreeze.live.hooks import Gatherer
from ulpfreeze.optim import CDRGE, AdamW, LowPrecision, agreement
from validation.gpt2 import GPT2

MAX_OPERATIONS = 40
NO_LAUNCH = ("empty", "empty_like", "new_empty", "_unsafe_view")  # views launch nothing either


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "aten" and not function.is_view and name not in NO_LAUNCH:
            self.names.append(name)
        return function(*args, **kwargs or {})


class NoOpOptimizer(torch.optim.Optimizer):
    """Does nothing, so that only the wrapper's own work is counted."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0})

    def step(self):
        pass


@pytest.fixture
def count(monkeypatch):
    pytest.importorskip("triton")
    from ulpfreeze.kernels import gpu

    counter = OperationLog()
    monkeypatch.setattr(
        gpu, "launch", lambda kernel, *_, **__: counter.names.append(kernel.__name__)
    )
    monkeypatch.setattr(tensors, "kernels_for", lambda _: gpu)
    return counter


def gpt2(dtype=torch.float32):
    """Return GPT-2 on the meta device, where tensors have no values and take no memory."""
    with torch.device("meta"):
        model = GPT2().to(dtype)
    for p in model.parameters():
        p.grad = torch.empty_like(p)
    assert len(list(model.parameters())) == 148
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "kahan"])
@pytest.mark.parametrize("name", ["bf16", "e4m3:scaled"])
def test_low_precision(count, name, rounding, dtype, record_property):
    optimizer = LowPrecision(NoOpOptimizer(gpt2(dtype).parameters()), name, rounding)
    optimizer.step()
    count.names.clear()
    with count:
        optimizer.step()
    record_property("operations", len(count.names))
    assert "store" in count.names and len(count.names) <= MAX_OPERATIONS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_record(count, dtype, monkeypatch, record_property):
    monkeypatch.setattr(Gatherer, "arrived", lambda *_: ())  # there are no values to arrive
    model = gpt2(dtype)
    optimizer = NoOpOptimizer(model.parameters())
    with record(model, optimizer) as recording:
        recording._step = 0  # and no values to read a resumed step from
        optimizer.step()
        recording._gatherer._taken = 0  # the costliest step, which reads the whole tensors
        count.names.clear()
        with count:
            optimizer.step()
    copies_to_the_host = 6  # which only CUDA makes
    record_property("operations", len(count.names) + copies_to_the_host)
    assert "gather" in count.names and len(count.names) + copies_to_the_host <= MAX_OPERATIONS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_adamw(count, rounding, dtype):
    unaligned = [torch.empty(n, dtype=dtype, device="meta", requires_grad=True) for n in (0, 5)]
    for p in unaligned:
        p.grad = torch.empty_like(p)
    optimizer = AdamW([*gpt2(dtype).parameters(), *unaligned], rounding=rounding)
    optimizer.step()
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.empty_like(p)  # as after zero_grad
    count.names.clear()
    with count:
        optimizer.step()
    assert "step" in count.names and len(count.names) <= 4, count.names


def test_gaf_compares_many_tensors_at_once(count, monkeypatch):
    monkeypatch.setattr(agreement, "_read", lambda dots: [1.0] * len(dots))
    gradient = [p.grad.ravel() for p in gpt2().parameters()]
    filtering = agreement.Agreement([len(x) for x in gradient], 1, 1.0, "cosine", None)
    filtering.offer(gradient)
    with count:
        filtering.offer(gradient)
    assert "dot" in count.names and len(count.names) <= MAX_OPERATIONS


def test_cdrge_probes_many_tensors_at_once(count):
    optimizer = CDRGE(gpt2().parameters(), 1e-3)
    with count, torch.no_grad():
        optimizer._one_by_one(lambda: torch.empty(()), optimizer._probed(), range(1))
    assert "index_select" in count.names and len(count.names) <= MAX_OPERATIONS
