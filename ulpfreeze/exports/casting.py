"""Casting one tensor a piece at a time, and summing what that leaves of its change."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from ulpfreeze.checkpoints.files.tensor import pieces
from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format
from ulpfreeze.kernels import cpu
from ulpfreeze.kernels.types import Key
from ulpfreeze.replay.copies import displacement_figures
from ulpfreeze.results.export import Survival, TensorCast
from ulpfreeze.support.arrays import LazyTensor

ROUNDINGS = ("nearest", "stochastic")
CHANGED, TRAVEL, SHOWN, COPY = range(4)  # the last axis of the sums
_PIECE = 1 << 19


def cast_tensor(
    name: str,
    base: LazyTensor | None,
    tuned: LazyTensor,
    formats: Sequence[Format],
    seed: int,
    keep: Callable[[dict[str, np.ndarray]], object],
) -> np.ndarray:
    """Its sums, (formats, roundings, 4). `keep` gets the first format's pieces, by rounding.

    Rows that `base` lacks have no change to keep: they are rounded to nearest, and not counted.
    """
    sums, offset = np.zeros((len(formats), len(ROUNDINGS), 4)), 0
    most = _PIECE
    if any(fmt.scaled for fmt in formats):  # a scale is the whole tensor's
        most = max(tuned.size, base.size if base else 0)
    starts = pieces(base, most) if base and base.size else iter(())
    for new in pieces(tuned, most):
        old = next(starts, new[:0])
        if not (np.isfinite(new).all() and np.isfinite(old).all()):
            raise InputError(f"{name!r} holds NaN or infinity: use weights from before it diverged")
        shared = min(old.size, new.size)
        travel = new.ravel()[:shared].astype(float) - old.ravel()[:shared]
        for i, fmt in enumerate(formats):
            nearest = cpu.round_array(new, fmt).ravel()
            began = cpu.round_array(old, fmt).ravel()[:shared] if shared else nearest[:0]
            key = Key(seed, 0, zlib.crc32(name.encode()), offset)
            drawn = cpu.round_array(new, fmt, key).ravel()
            if not all(np.isfinite(values).all() for values in (nearest, began, drawn)):
                raise InputError(f"{name!r} is too large for {fmt.name}: choose a wider format")
            if not (fmt.scaled or fmt.block):
                # A weight that has not moved has nothing to keep, and would only gain noise.
                drawn[:shared] = np.where(travel == 0, nearest[:shared], drawn[:shared])
            drawn[shared:] = nearest[shared:]
            for j, end in enumerate((nearest, drawn)):
                shown = end[:shared].astype(float) - began
                sums[i, j] += (
                    np.count_nonzero(shown),
                    travel @ travel,
                    shown @ travel,
                    shown @ shown,
                )
            if not i:
                keep({"nearest": nearest, "stochastic": drawn})
        offset += new.size
    return sums


def tensor_cast(size: int, sums: np.ndarray, rounding: str) -> TensorCast:
    """From one format's sums."""
    each = {}
    for name, (changed, *way) in zip(ROUNDINGS, sums.tolist(), strict=True):
        progress, noise = displacement_figures(*way)
        each[name] = Survival(
            size=size,
            unchanged_share=(size - changed) / size if size else 1.0,
            changed_share=changed / size if size else 0.0,
            delivered_progress=progress,
            noise_to_signal=noise,
        )
    return TensorCast(
        **vars(each[rounding]), nearest=each["nearest"], stochastic=each["stochastic"]
    )
