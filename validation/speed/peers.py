"""Counting the weights that are frozen in bf16 with other libraries, as baselines."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def by_casts(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    q = before.bfloat16()
    return torch.count_nonzero((q.float() + (after - before)).bfloat16() == q)


def by_bits(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """For torch.compile, which would otherwise drop a cast to bf16 and back as needless."""

    def rounded(x: torch.Tensor) -> torch.Tensor:
        bits = x.view(torch.int32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).view(torch.float32)

    q = rounded(before)
    return (rounded(q + (after - before)) == q).sum()


def by_rows(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """For torch.compile: by casts, and summed by rows in float32, which vectorizes best."""
    q = before.bfloat16().float()
    frozen = (q + (after - before)).bfloat16().float() == q
    return torch.where(frozen, 1.0, 0.0).view(-1, 4096).sum(dim=1).double().sum()


def compiled() -> dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    exact: dict[str, Any] = {"emulate_precision_casts": True}
    return {
        "torch.compile (casts)": torch.compile(by_casts, options=exact),
        "torch.compile (bits)": torch.compile(by_bits),
        "torch.compile (rows)": torch.compile(by_rows, options=exact),
    }


def rounders() -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """Each installed library's rounding of float32 to bf16."""
    import ml_dtypes

    found: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "ml_dtypes": lambda x: x.astype(ml_dtypes.bfloat16)
    }
    if importlib.util.find_spec("gfloat"):
        import gfloat
        from gfloat.formats import format_info_bfloat16

        found["gfloat"] = lambda x: gfloat.round_ndarray(format_info_bfloat16, x)
    if importlib.util.find_spec("pychop"):
        import pychop

        found["pychop"] = pychop.Chop(exp_bits=8, sig_bits=7, rmode=1)
    return found


def by_rounder(rounded: Callable[[np.ndarray], np.ndarray], w: np.ndarray) -> int:
    q = rounded(w[0])
    return int(np.count_nonzero(rounded(q.astype(np.float32) + (w[1] - w[0])) == q))
