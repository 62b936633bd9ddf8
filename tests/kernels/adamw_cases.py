"""Comparing the 16-bit kernels with their references, on typical values and arbitrary bits."""

import numpy as np
import torch

from ulpfreeze.kernels import adamw
from ulpfreeze.kernels.adamw import ParameterState
from ulpfreeze.kernels.downcast import Downcast, reference_downcast
from ulpfreeze.kernels.tensors import AdamWLaunch, downcast_all

SIZES = (1, 77, 0, 4096, 40_008)
SPECIAL = [0, 0x8000, 0x7F80, 0xFF80, 0x7FFF, 0x7F7F, 0x7BFF, 0x7C00, 0xFC00, 0x03FF]


def tensor(bits, device, fp16=False):
    if bits is None:
        return None
    dtype = torch.float16 if fp16 else torch.bfloat16
    return torch.tensor(bits.view(np.int16), device=device).view(dtype)


def assert_same_bits(got, want, name):
    np.testing.assert_array_equal(got.view(torch.int16).cpu().numpy().view(np.uint16), want, name)


def assert_equals_reference(device, kahan, sizes=SIZES, fp16=False):
    rng, want = np.random.default_rng(0), []
    for index, size in enumerate(sizes):
        typical = rng.normal(size=(5, size)) * [[0.02], [1], [0.1], [1], [1e-5]]
        typical[3] **= 2
        arrays = (typical.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        if fp16:
            arrays[:2] = typical[:2].astype(np.float16).view(np.uint16)
        wild = arrays[:, size // 2 :]  # a CPU leaves its main loop at the first NaN
        wild[:, ::3] = rng.integers(2**16, size=wild[:, ::3].shape)
        wild[:, 1::50] = rng.choice(SPECIAL, wild[:, 1::50].shape)
        salts = tuple(rng.integers(2**31, size=2).tolist())
        want.append(
            ParameterState(*arrays[:4], arrays[4] if kahan else None, salts, index * (2**31 - 50))
        )
    row = [-0.5, 0.9, 0.1, 0.999, 0.001, 1 - 1e-4, 1e-8, 1e-3, 3.0]
    coefficients = np.array(
        [[*row, 1 + 5_000_000 * index] for index in range(len(sizes))], np.float32
    )
    coefficients[::2, adamw.GRAD_SCALE] = 1  # which has a loop of its own on a CPU

    columns = range(5 if kahan else 4)
    got = [[tensor(t[column], device, fp16 and column < 2) for t in want] for column in columns]
    launch = AdamWLaunch(sizes, [t.salts for t in want], [t.offset for t in want])
    launch(got, torch.tensor(coefficients, device=device), columns)
    for i, (theirs, c) in enumerate(zip(want, coefficients, strict=True)):
        adamw.reference_step(theirs, c, fp16)
        for column in columns:
            assert_same_bits(got[column][i], theirs[column], ParameterState._fields[column])


def assert_downcast_equals_reference(device, kahan, fp16):
    rng, want, got = np.random.default_rng(0), [], []
    for index, size in enumerate(SIZES):
        x = (rng.normal(size=size) * 2.0 ** rng.integers(-27, 18, size)).astype(np.float32)
        x[::5] = rng.integers(2**32, size=x[::5].size, dtype=np.uint32).view(np.float32)
        edges = [np.inf, -np.inf, -0.0, 65504, 65519.99, 65520, 65535.9, 65536, 2**-25, 1 + 2**-11]
        x[1::11] = rng.choice(edges, x[1::11].size)
        target, buffer = np.zeros((2, size), np.uint16)
        job = Downcast(x, target, buffer if kahan else None, (index, 7), index * (2**31 - 50))
        arrays = tensor(target, device, fp16), tensor(job.buffer, device)
        got.append(Downcast(torch.tensor(x, device=device), *arrays, *job[3:]))
        want.append(job)
    downcast_all(got, 123_456)
    for ours, theirs in zip(got, want, strict=True):
        reference_downcast(theirs, 123_456, fp16)
        assert_same_bits(ours.target, theirs.target, "target")
        if kahan:
            assert_same_bits(ours.buffer, theirs.buffer, "buffer")
