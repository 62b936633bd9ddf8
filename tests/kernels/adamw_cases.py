"""Comparing an AdamW kernel with the reference, on typical values and arbitrary bit patterns."""

import numpy as np
import torch

from ulpfreeze.kernels import adamw
from ulpfreeze.kernels.adamw import ParameterState
from ulpfreeze.kernels.tensors import AdamWLaunch


def assert_equals_reference(device, kahan, sizes=(1, 77, 0, 4096, 40_008)):
    rng, want = np.random.default_rng(0), []
    for index, size in enumerate(sizes):
        typical = rng.normal(size=(5, size)) * [[0.02], [1], [0.1], [1], [1e-5]]
        typical[3] **= 2
        arrays = (typical.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        arrays[:, ::3] = rng.integers(2**16, size=arrays[:, ::3].shape)
        arrays[:, 1::50] = rng.choice(
            [0, 0x8000, 0x7F80, 0xFF80, 0x7FFF, 0x7F7F], arrays[:, 1::50].shape
        )
        salts = tuple(rng.integers(2**31, size=2).tolist())
        want.append(
            ParameterState(*arrays[:4], arrays[4] if kahan else None, salts, index * (2**31 - 50))
        )
    row = [-0.5, 0.9, 0.1, 0.999, 0.001, 1 - 1e-4, 1e-8, 1e-3, 3.0]
    coefficients = np.array(
        [[*row, 1 + 5_000_000 * index] for index in range(len(sizes))], np.float32
    )

    def tensor(x):
        return (
            x if x is None else torch.tensor(x.view(np.int16), device=device).view(torch.bfloat16)
        )

    got = [ParameterState(*map(tensor, t[:5]), *t[5:]) for t in want]
    launch = AdamWLaunch(sizes, [t.salts for t in got], [t.offset for t in got])
    n_arrays = 5 if kahan else 4
    launch(list(zip(*got, strict=True))[:n_arrays], torch.tensor(coefficients, device=device))
    for ours, theirs, c in zip(got, want, coefficients, strict=True):
        adamw.reference_step(theirs, c)
        for a, b, name in zip(ours, theirs[:n_arrays], ParameterState._fields, strict=False):
            np.testing.assert_array_equal(
                a.view(torch.int16).cpu().numpy().view(np.uint16), b, name
            )
