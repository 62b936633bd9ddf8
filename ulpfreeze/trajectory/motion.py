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

    ends = range(len(weights[0]))
    pulls = _centred([[-signs(m[i]) for i in ends] for m in momenta])
    with np.errstate(invalid="ignore", over="ignore"):
        moves = _centred(
            [[np.sign(sample(w[i + 1]) - sample(w[i])) for i in ends[::2]] for w in weights]
        )
    # Each end's momentum is a witness of its own: (end, state, tensor).
    sums = np.array([pulls[:, i] @ moves[:, i // 2].T for i in ends])
    variance = sum(pulls[:, i] ** 2 @ (moves[:, i // 2] ** 2).T for i in ends)
    scores = sums.sum(axis=0) / np.sqrt(np.maximum(variance, 1))
    pairs = []
    for row, column in enumerate(scores.argmax(axis=1)):
        rivals = np.concatenate([np.delete(scores[row], column), np.delete(scores[:, column], row)])
        # One low-rank gradient can favour a neighbour, as a key's does its query's.
        votes = (sums[:, row].argmax(axis=1) == column) & (sums[:, :, column].argmax(axis=1) == row)
        clear = scores[row, column] >= max(_SIGMAS, _LEAD * rivals.max(initial=0))
        if clear and 2 * (votes & (sums[:, row, column] > 0)).sum() > len(ends):
            pairs.append((row, int(column)))
    return pairs


def _centred(parts: list[list[np.ndarray]]) -> np.ndarray:
    """Weight decay moves every norm's gain the same way, which tells nothing."""
    values = np.nan_to_num(np.array(parts, np.float32))
    return values - values.mean(axis=2, keepdims=True)
