"""Casting one tensor a piece at a time, and summing what that leaves of its change."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from ulpfreeze.checkpoints.files.tensor import pieces
from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels import cpu
from ulpfreeze.kernels.types import Key
from ulpfreeze.replay.copies import way_figures
from ulpfreeze.results.export import Survival, TensorCast
from ulpfreeze.support.arrays import LazyTensor

ROUNDINGS = ("nearest", "stochastic")
CHANGED, TRAVEL, SHOWN, COPY = range(4)  # the last axis of the sums
_PIECE = 1 << 19


def cast_tensor(
    name: str,
    base: LazyTensor,
    tuned: LazyTensor,
    formats: Sequence[Format],
    seed: int,
    keep: Callable[[dict[str, np.ndarray]], object],
) -> np.ndarray:
    """Its sums, (formats, roundings, 4). `keep` gets the first format's pieces, by rounding."""
    sums, offset = np.zeros((len(formats), len(ROUNDINGS), 4)), 0
    most = base.size if any(fmt.scaled for fmt in formats) else _PIECE  # a scale is the tensor's
    for old, new in zip(pieces(base, most), pieces(tuned, most), strict=True):
        if not (np.isfinite(new).all() and np.isfinite(old).all()):
            raise InputError(f"{name!r} holds NaN or infinity: use weights from before it diverged")
        travel = (new.astype(float) - old).ravel()
        for i, fmt in enumerate(formats):
            began, nearest = cpu.round_array(old, fmt), cpu.round_array(new, fmt)
            drawn = cpu.round_array(new, fmt, Key(seed, 0, zlib.crc32(name.encode()), offset))
            if not (np.isfinite(drawn).all() and np.isfinite(began + nearest).all()):
                raise InputError(f"{name!r} is too large for {fmt.name}: choose a wider format")
            # A weight that has not moved has nothing to keep, and would only gain noise.
            ends = (
                nearest,
                drawn if fmt.scaled or fmt.block else np.where(new == old, nearest, drawn),
            )
            for j, end in enumerate(ends):
                shown = (end.astype(float) - began).ravel()
                sums[i, j] += (
                    np.count_nonzero(shown),
                    travel @ travel,
                    shown @ travel,
                    shown @ shown,
                )
            if not i:
                keep(dict(zip(ROUNDINGS, ends, strict=True)))
        offset += new.size
    return sums


def tensor_cast(size: int, sums: np.ndarray, rounding: str) -> TensorCast:
    """From one format's sums."""
    each = {}
    for name, (changed, *way) in zip(ROUNDINGS, sums.tolist(), strict=True):
        progress, noise = way_figures(*way)
        each[name] = Survival(
            size=size,
            unchanged_share=(size - changed) / size,
            changed_share=changed / size,
            delivered_progress=progress,
            noise_to_signal=noise,
        )
    return TensorCast(
        **vars(each[rounding]), nearest=each["nearest"], stochastic=each["stochastic"]
    )
