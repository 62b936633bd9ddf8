"""Tell weights that were saved in low precision, also after a cast back to float32."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ulpfreeze.trajectory.checkpoint import Checkpoint, Stored
from ulpfreeze.trajectory.files.tensor import sample

_DECLARED = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2fnuz": "e5m2fnuz",
}
# Mantissa bits, the exponent of the smallest step, the largest value. Coarsest first.
_GRIDS = {
    "e5m2": (2, -16, 57344.0),
    "e4m3": (3, -9, 448.0),
    "e5m2fnuz": (2, -17, 57344.0),
    "e4m3fnuz": (3, -10, 240.0),
    "bf16": (7, -133, np.inf),
    "fp16": (10, -24, 65504.0),
}
_MOST = 256  # tensors that are asked: the largest
_ENOUGH = 8  # distinct magnitudes; fewer may be constants that someone typed


def stored_format(stored: Stored) -> str | None:
    """The short format that the tensor is stored in, or whose grid a sample of it lies on.

    None means full precision, or too few distinct values to tell, as in an all-ones norm.
    """
    return _DECLARED.get(stored.dtype) or _grid(_magnitudes(stored))


def checkpoint_format(checkpoint: Checkpoint) -> str | None:
    """The short format of most of a checkpoint's coordinates, among the tensors that can tell."""
    votes: Counter[str | None] = Counter()
    plain = []
    tensors = sorted(checkpoint.weights.values(), key=lambda stored: -stored.size)
    for stored in tensors[:_MOST]:
        if stored.dtype in _DECLARED:
            votes[_DECLARED[stored.dtype]] += stored.size
        elif (values := _magnitudes(stored)).size >= _ENOUGH:
            votes[_grid(values)] += stored.size
        else:
            plain.append(values)
    if votes:
        full = votes.pop(None, 0)
        return votes.most_common(1)[0][0] if votes.total() > full else None
    return _grid(np.unique(np.concatenate(plain))) if plain else None


def _magnitudes(stored: Stored) -> np.ndarray:
    values = np.abs(sample(stored)).astype(np.float64)
    return np.unique(values[np.isfinite(values) & (values > 0)])


def _grid(values: np.ndarray) -> str | None:
    if values.size < _ENOUGH or (values == np.floor(values)).all():  # indices lie on any grid
        return None
    exponent = np.frexp(values)[1] - 1
    for name, (mantissa, smallest, largest) in _GRIDS.items():
        steps = np.ldexp(values, -np.maximum(exponent - mantissa, smallest))
        if values[-1] <= largest and (steps == np.floor(steps)).all():
            return name
    return None
