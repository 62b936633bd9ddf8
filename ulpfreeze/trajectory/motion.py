"""Evidence from the values: a tensor moves against its own momentum, and not against another's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulpfreeze.trajectory.checkpoint import Stored
from ulpfreeze.trajectory.files.tensor import sample

_SIGMAS = 6.0  # what chance does not reach
_LEAD = 2.0  # times the runner-up: layers on one residual stream have like gradients


def clear_pairs(
    momenta: Sequence[Sequence[Stored | None]], weights: Sequence[Sequence[Stored]]
) -> list[tuple[int, int]]:
    """(state, tensor) pairs that are each other's best match by far.

    All have one shape. Each is given at the two ends of some gaps: start, end, start, end, ...
    """
    size = sample(weights[0][0]).size

    def signs(tensor: Stored | None) -> np.ndarray:
        return np.zeros(size) if tensor is None else np.sign(np.nan_to_num(sample(tensor)))

    gaps = range(0, len(weights[0]), 2)
    pulls = _rows([[-signs(m[i]) - signs(m[i + 1]) for i in gaps] for m in momenta])
    with np.errstate(invalid="ignore", over="ignore"):
        moves = _rows([[np.sign(sample(w[i + 1]) - sample(w[i])) for i in gaps] for w in weights])
    scores = pulls @ moves.T / np.sqrt(np.maximum(pulls**2 @ (moves**2).T, 1))
    pairs = []
    for row, column in enumerate(scores.argmax(axis=1)):
        rivals = np.concatenate([np.delete(scores[row], column), np.delete(scores[:, column], row)])
        if scores[row, column] >= max(_SIGMAS, _LEAD * rivals.max(initial=0)):
            pairs.append((row, int(column)))
    return pairs


def _rows(parts: list[list[np.ndarray]]) -> np.ndarray:
    """Centred, since weight decay moves every norm's gain the same way."""
    values = np.nan_to_num(np.array(parts, np.float32))
    return (values - values.mean(axis=2, keepdims=True)).reshape(len(parts), -1)
