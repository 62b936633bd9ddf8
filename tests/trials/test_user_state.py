"""Whatever a loss function or a loader changes is restored, after a trial and between its runs."""

import copy
import functools
import itertools
import random
import threading
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from tests.trials.helpers import LOSS, loss, network, stream, task
from ulpfreeze import InputError, trial
from ulpfreeze.trials import user_state
from ulpfreeze.trials.user_state import copy_batch

STEPS = 12
ERRORS = [None, KeyboardInterrupt, RuntimeError]


def quick_trial(**changes):
    return trial(**task(STEPS, 1e-2, **changes), formats="m23")


def assert_paired(result):
    """m23 is float32, so its run differs only if the first run left something behind."""
    np.testing.assert_allclose(result["m23"].training_loss, result.training_loss, rtol=1e-4)


def assert_equal(now, before):
    torch.testing.assert_close(now, before, rtol=0, atol=0)


def failing(loss, error):
    """Wrap `loss` so that it raises `error` in the second run."""
    calls = itertools.count()

    def wrapped(model, batch):
        value = loss(model, batch)
        if next(calls) == 45 and error:
            raise error
        return value

    return wrapped


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = network(), network().requires_grad_(False)
        self.offsets = nn.Embedding(3, 8, max_norm=0.1).requires_grad_(False)
        self.calls, self.center = 0, torch.zeros(4)
        self.noise = torch.Generator().manual_seed(0)

    def forward(self, x, y):
        self.calls += 1
        pairs = list(zip(self.teacher.parameters(), self.student.parameters(), strict=True))
        for teacher, student in pairs[:2]:
            teacher.data.lerp_(student.data, 0.1)
        for teacher, student in pairs[2:]:
            teacher.data = teacher.data.lerp(student.data, 0.1)
        x = x + self.offsets(torch.tensor(1)) + torch.randn(8, generator=self.noise).to(x) / 100
        guess = self.student(x)
        self.center.lerp_(guess.detach().float().mean(0), 0.01)
        return LOSS(guess - self.center, y) + LOSS(guess, self.teacher(x)) / (9 + self.calls)

    def full_state(self):
        addresses = [p.data_ptr() for p in self.parameters()]
        state = [self.state_dict(), addresses, self.calls, self.center, self.noise.get_state()]
        return copy.deepcopy(state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("error", ERRORS)
def test_frozen_parameters_and_a_models_attributes_are_restored(error, dtype):
    model = Distilled().to(dtype)
    before = model.full_state()
    arguments = {"model": model, "loss": failing(lambda model, batch: model(*batch), error)}
    if error:
        with pytest.raises(error):
            quick_trial(**arguments)
    else:
        assert_paired(quick_trial(**arguments))
    assert_equal(model.full_state(), before)


def test_frozen_weights_of_any_size_are_restored(monkeypatch):
    monkeypatch.setattr(user_state, "_MAX_ARRAY_BYTES", 0)
    monkeypatch.setattr(user_state, "_MAX_ITEMS", 0)
    model = Distilled()
    before = copy.deepcopy(model.state_dict())
    quick_trial(model=model, loss=lambda model, batch: model(*batch))
    assert_equal(model.state_dict(), before)


def distilling(teacher, model, batch):
    teacher[1].weight.data.lerp_(model[0].weight.data[:4], 0.1)
    return loss(model, batch) + LOSS(model(batch[0]), teacher(batch[0])) / 10


@dataclass
class Distiller:
    teacher: nn.Module

    def loss(self, model, batch):
        return distilling(self.teacher, model, batch)


@pytest.mark.parametrize(
    "make_loss",
    [
        lambda teacher: lambda model, batch: distilling(teacher, model, batch),
        lambda teacher: functools.partial(distilling, teacher),
        lambda teacher: Distiller(teacher).loss,
    ],
    ids=["closure", "partial", "method"],
)
def test_a_teacher_outside_the_model_is_restored(make_loss):
    teacher = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))
    before = copy.deepcopy(teacher.state_dict())
    assert_paired(quick_trial(loss=make_loss(teacher)))
    assert_equal(teacher.state_dict(), before)
    assert all(p.grad is None for p in teacher.parameters())


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor
    y: torch.Tensor


Pair = namedtuple("Pair", "x y")
NESTINGS = {
    "tuple": (lambda x, y: (x, y), lambda batch: batch),
    "list that is popped": (lambda x, y: [y, x], lambda batch: (batch.pop(), batch.pop())),
    "named tuple": (Pair, lambda batch: (batch.x, batch.y)),
    "nested": (lambda x, y: {"a": [{"x": x}], "y": y}, lambda b: (b["a"][0].pop("x"), b["y"])),
    "UserDict": (lambda x, y: UserDict(x=x, y=y), lambda batch: (batch.pop("x"), batch["y"])),
    "slots": (Slotted, lambda batch: (batch.x, batch.y)),
    "with a lock": (
        lambda x, y: SimpleNamespace(x=x, y=y, lock=threading.Lock()),
        lambda batch: (batch.x, batch.y),
    ),
    "numpy": (lambda x, y: (x.numpy(), y.numpy()), lambda batch: map(torch.from_numpy, batch)),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_loss_that_works_in_place_changes_no_batch(nesting):
    pack, unpack = NESTINGS[nesting]
    pairs = list(itertools.islice(stream(size=64), STEPS + 2))
    before, batches = copy.deepcopy(pairs), [pack(*pair) for pair in pairs]

    def in_place(model, batch):
        x, y = unpack(batch)
        return LOSS(model(x.mul_(2)), y.add_(1))

    result = quick_trial(loss=in_place, batches=batches[:STEPS], held_out=batches[STEPS:])
    assert_equal(pairs, before)
    changed = [(x * 2, y + 1) for x, y in before]
    expected = quick_trial(batches=changed[:STEPS], held_out=changed[STEPS:])
    assert result.to_dict() == expected.to_dict()


def test_a_slice_is_copied_without_its_data_set():
    (copied,) = copy_batch([torch.zeros(1000, 8)[:2]])
    assert copied.untyped_storage().nbytes() == 2 * 8 * 4


def test_a_batch_that_cannot_be_copied_is_named():
    with pytest.raises(InputError, match=r"cannot be copied .*memoryview"):
        quick_trial(batches=[(*batch, memoryview(b"")) for batch in task()["held_out"]] * 3)


class Shuffler:
    """A custom loader that reuses one buffer for every batch."""

    def __init__(self, data):
        self.data, self.buffer, self.epoch = data, torch.zeros(16, 8), 0
        self.order, self.starts = np.arange(len(data)), list(range(0, len(data), 16))
        self.random = {"numpy": np.random.default_rng(0), "python": random.Random(0)}

    def __iter__(self):
        self.epoch += 1
        self.random["numpy"].shuffle(self.order)
        self.random["python"].shuffle(self.starts)
        for start in self.starts:
            x, y = self.data[np.roll(self.order, self.epoch)[start : start + 16]]
            yield self.buffer.copy_(x), y


def seeded():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "generator": lambda data: DataLoader(data, 16, shuffle=True, generator=seeded()),
    "sampler": lambda data: DataLoader(data, 16, sampler=RandomSampler(data, generator=seeded())),
    "custom": Shuffler,
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("error", [None, InputError])
def test_a_loader_continues_as_if_there_had_been_no_trial(kind, error):
    data = TensorDataset(*next(stream(size=64 if error else 256)))
    batches, held_out, fresh = (LOADERS[kind](data) for _ in range(3))
    expected = [copy.deepcopy(batch) for batch in fresh]
    if error:
        with pytest.raises(error, match="ran out"):
            quick_trial(batches=batches, held_out=held_out)
    else:
        result = quick_trial(batches=batches, held_out=held_out)
        assert result.to_dict() == quick_trial(batches=expected, held_out=expected).to_dict()
    for loader in (batches, held_out):
        assert_equal([copy.deepcopy(batch) for batch in loader], expected)


def test_what_another_thread_works_on_is_not_undone():
    model = network()
    model.client = client = SimpleNamespace(lock=threading.Lock(), sent=0)

    def reporting(model, batch):
        model.client.sent += 1
        return loss(model, batch)

    quick_trial(model=model, loss=reporting)
    assert client.sent > 2 * STEPS
