"""`AdamW` on any memory layout, and on tensors that change between steps."""

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from ulpfreeze import InputError
from ulpfreeze.optim import AdamW, LowPrecision

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SHAPES = [(), (0, 3), (7,), (6, 6), (1, 9), (5, 1, 4), (4, 3, 3, 3), (2, 8, 1, 1)]
GUARD = 77.0


class Memory:
    """Puts values in random layouts, inside buffers whose other elements must never change."""

    def __init__(self, seed):
        self.rng, self.guards = np.random.default_rng(seed), []

    def lay_out(self, values):
        rng, order = self.rng, list(range(values.ndim))
        if rng.random() < 0.5:
            rng.shuffle(order)
        gaps = rng.random() < 0.4
        strides, size = [0] * values.ndim, 1
        for axis in reversed(order):
            strides[axis] = size * (int(rng.integers(1, 3)) if gaps else 1)
            size = strides[axis] * max(values.shape[axis], 1)
        start = int(rng.choice([8, 9]))
        buffer = values.new_full((start + size + 8,), GUARD)
        outside = torch.ones_like(buffer, dtype=torch.bool)
        outside.as_strided(values.shape, strides, start).fill_(False)
        self.guards.append((buffer, outside))
        return buffer.as_strided(values.shape, strides, start).copy_(values.detach())

    def draw(self, shape, dtype, device):
        return torch.from_numpy(np.array(self.rng.normal(size=shape))).to(device, dtype)

    def gradient(self, p):
        if p.ndim and self.rng.random() < 0.2:
            return self.draw(p.shape[1:], p.dtype, p.device).expand(p.shape)
        return self.lay_out(self.draw(p.shape, p.dtype, p.device))

    def is_intact(self):
        return all((buffer[outside] == GUARD).all() for buffer, outside in self.guards)


def change_something(memory, optimizer, p):
    state, choice = optimizer.state.get(p), memory.rng.integers(7)
    if choice == 0:
        p.data = memory.lay_out(p)
    elif state and choice == 1:
        key = memory.rng.choice([key for key in state if key != "step"])
        state[key] = memory.lay_out(state[key])
    elif state and choice == 2:
        state["exp_avg_sq"] = state["exp_avg_sq"].double().cpu()
    elif state and choice == 3:
        state["step"] = int(state["step"])
    elif choice == 4:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_any_layout_gives_the_result_of_a_contiguous_one(seed, dtype, device):
    """float32 and float64 are compared with torch's AdamW, and 16-bit dtypes with our own bits."""
    memory, rounding = Memory(seed), "kahan" if seed % 2 else "stochastic"
    plain = [nn.Parameter(memory.draw(shape, dtype, device)) for shape in SHAPES]
    laid_out = [nn.Parameter(memory.lay_out(p)) for p in plain]
    ours = AdamW(laid_out, 0.05, rounding=rounding)
    if dtype.itemsize == 2:
        reference, tolerance = AdamW(plain, 0.05, rounding=rounding), 0
    else:
        reference, tolerance = torch.optim.AdamW(plain, 0.05), 1e-5
    for step in range(12):
        for p, counterpart in zip(laid_out, plain, strict=True):
            if step % 3 == 2:
                change_something(memory, ours, p)
            p.grad = counterpart.grad = None
            if step < 8 or memory.rng.random() < 0.7:
                p.grad = memory.gradient(p)
                counterpart.grad = p.grad.clone(memory_format=torch.contiguous_format)
        ours.step()
        reference.step()
        torch.testing.assert_close(laid_out, plain, rtol=0, atol=tolerance)
    assert memory.is_intact()


def test_torchs_state_resumes_into_a_channels_last_model():
    def train(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            model(torch.linspace(-1, step, 75).view(1, 3, 5, 5)).square().mean().backward()
            optimizer.step()

    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3)
    train(model, theirs := torch.optim.AdamW(model.parameters(), 0.01))
    counterpart = copy.deepcopy(model).to(memory_format=torch.channels_last)
    ours = AdamW(counterpart.parameters())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(model, theirs)
    train(counterpart, ours)
    torch.testing.assert_close(counterpart.weight, model.weight)


def test_low_precision_makes_a_fused_optimizers_state_contiguous():
    def run(memory_format):
        values = torch.linspace(-1, 1, 108).view(4, 3, 3, 3).bfloat16()
        p = nn.Parameter(values.to(memory_format=memory_format))
        p.grad = values.to(memory_format=memory_format, copy=True)
        inner = torch.optim.AdamW([p], 0.1, fused=True)
        inner.step()
        LowPrecision(inner).step()
        return p

    assert torch.equal(run(torch.channels_last), run(torch.contiguous_format))


def warmed_up(dtype, device="cpu"):
    """Two parameters after two steps, so that a launch plan is in use."""
    params = [nn.Parameter(torch.arange(16.0, device=device).view(4, 4).to(dtype)) for _ in "ab"]
    optimizer = AdamW([{"params": [p]} for p in params], 0.5)
    for _ in range(2):
        for p in params:
            p.grad = torch.arange(16.0, device=device).view(4, 4).to(dtype) - 8
        optimizer.step()
    return params, optimizer


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_transpose_at_the_same_address_is_noticed(dtype):
    (_, p), optimizer = warmed_up(dtype)
    (_, counterpart), reference = warmed_up(dtype)
    p.data, counterpart.data = p.data.t(), counterpart.data.t().contiguous()
    optimizer.step()
    reference.step()
    assert torch.equal(p, counterpart)


def grow(p, state):
    p.data = p.new_ones(4000, 4000)
    p.grad = torch.ones_like(p)


def shrink_in_place(p, state):
    p.data = p.data[:2]
    p.grad = torch.ones_like(p)


def shrink_gradient(p, state):
    p.grad.data = p.grad.data[:1]


def shrink_moment(p, state):
    state["exp_avg_sq"] = state["exp_avg_sq"][:1]


def free_weights(p, state):
    p.untyped_storage().resize_(0)


def free_gradient(p, state):
    p.grad.untyped_storage().resize_(0)


def expand_weights(p, state):
    p.data = p.data[:1].expand(4, 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (grow, "changed its shape"),
        (shrink_in_place, "changed its shape"),
        (shrink_gradient, "its gradient"),
        (shrink_moment, "its exp_avg_sq"),
        (free_weights, "no memory"),
        (free_gradient, "no memory"),
        (expand_weights, "share memory"),
    ],
)
def test_a_resized_or_freed_tensor_is_refused_before_any_weight_changes(
    change, cause, dtype, device
):
    (first, p), optimizer = warmed_up(dtype, device)
    before = first.detach().clone()
    change(p, optimizer.state[p])
    with pytest.raises(InputError, match=f"parameter 1.*{cause}"):
        optimizer.step()
    assert torch.equal(first, before) and optimizer.state[first]["step"] == 2


def test_the_plan_keeps_no_moment_or_gradient_alive():
    (p, _), optimizer = warmed_up(torch.bfloat16)
    state = optimizer.state[p]
    old = [weakref.ref(state["exp_avg"]), weakref.ref(p.grad)]
    state["exp_avg"], p.grad = state["exp_avg"].clone(), None
    assert [ref() for ref in old] == [None, None]


def test_a_copied_optimizer_steps_its_own_tensors():
    params, optimizer = warmed_up(torch.bfloat16)
    copies, copied = copy.deepcopy((params, optimizer))
    for p, counterpart in zip(params, copies, strict=True):
        counterpart.grad = p.grad.clone()
    copied.step()
    assert not torch.equal(params[0], copies[0])
    optimizer.step()
    torch.testing.assert_close(params, copies, rtol=0, atol=0)
