"""Pair saved momenta with tensors, by how the tensors moved between checkpoints."""

from collections.abc import Sequence

import numpy as np

from ulpfreeze.checkpoints.files.tensor import peek_each
from ulpfreeze.support.arrays import LazyTensor

_MIN_Z_SCORE = 6.0
# A pair must also score this many times the runner-up, because layers on one residual stream have
# similar gradients.
_MIN_LEAD = 2.0
_TENSORS_AT_ONCE = 512


def clear_pairs(
    momenta: Sequence[Sequence[LazyTensor | None]], weights: Sequence[Sequence[LazyTensor]]
) -> list[tuple[int, int]]:
    """Return the (state, tensor) index pairs that are each other's best match by far.

    All the tensors have one shape. Each is given at both ends of some gaps between checkpoints, in
    the order start, end, start, end, and so on.
    """
    size, ends = weights[0][0].peek().size, len(weights[0])
    peeked = [[np.zeros(size) if m is None else m.peek() for m in state] for state in momenta]
    descents = _centred_signs(-np.array(peeked).swapaxes(0, 1))
    batches = range(0, len(weights), _TENSORS_AT_ONCE)
    parts = [_agreement(descents, weights[i : i + _TENSORS_AT_ONCE]) for i in batches]
    sums, scores = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
    pairs = []
    for row, column in enumerate(scores.argmax(axis=1)):
        rivals = np.concatenate([np.delete(scores[row], column), np.delete(scores[:, column], row)])
        # A majority of the ends must agree, because one low-rank gradient can favour a neighbour,
        # as a key projection's favours its query projection.
        votes = (sums[:, row].argmax(axis=1) == column) & (sums[:, :, column].argmax(axis=1) == row)
        clear = scores[row, column] >= max(_MIN_Z_SCORE, _MIN_LEAD * rivals.max(initial=0))
        if clear and 2 * (votes & (sums[:, row, column] > 0)).sum() > ends:
            pairs.append((row, int(column)))
    return pairs


def _agreement(
    descents: np.ndarray, weights: Sequence[Sequence[LazyTensor]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the products of signs as (ends, states, tensors), and their z-scores over all ends.

    The momentum at each end of a gap is separate evidence.
    """
    at_ends = np.array([peek_each(tensors) for tensors in zip(*weights, strict=True)])
    with np.errstate(invalid="ignore", over="ignore"):
        moves = _centred_signs(at_ends[1::2] - at_ends[::2]).repeat(2, axis=0).swapaxes(1, 2)
    sums, variance = descents @ moves, (descents**2 @ moves**2).sum(axis=0)
    return sums, sums.sum(axis=0) / np.sqrt(np.maximum(variance, 1))


def _centred_signs(values: np.ndarray) -> np.ndarray:
    """Subtract the mean: weight decay moves all norm weights alike, which identifies nothing."""
    signs = (values > 0).astype(np.float32) - (values < 0)
    return signs - signs.mean(axis=2, keepdims=True)
