"""Tell weights that were saved in low precision, also after a cast back to float32."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ulpfreeze.formats import FORMATS, get_format
from ulpfreeze.kernels.reference import spacing
from ulpfreeze.support.arrays import FP8_DTYPES, LazyTensor

_SHORT_DTYPES = {dtype: get_format(dtype).name for dtype in ("bfloat16", "float16", *FP8_DTYPES)}
_COARSEST_FIRST = ("e5m2", "e4m3", "e5m2fnuz", "e4m3fnuz", "bf16", "fp16")
MOST_TENSORS = 256  # that are looked at: the largest
_FEWEST_VALUES = 8  # distinct magnitudes; fewer may be constants that someone typed


def stored_format(tensor: LazyTensor) -> str | None:
    """The short format that the tensor is stored in, or whose grid a sample of it lies on.

    None means full precision, or too few distinct values to tell, as in an all-ones norm.
    """
    return _SHORT_DTYPES.get(tensor.dtype) or _grid(_magnitudes(tensor))


def model_format(weights: Iterable[LazyTensor]) -> str | None:
    """The short format of most of a model's coordinates, among the tensors that can tell."""
    votes: Counter[str | None] = Counter()
    undecided = []
    for tensor in sorted(weights, key=lambda tensor: -tensor.size)[:MOST_TENSORS]:
        if tensor.dtype in _SHORT_DTYPES:
            votes[_SHORT_DTYPES[tensor.dtype]] += tensor.size
        elif (values := _magnitudes(tensor)).size >= _FEWEST_VALUES:
            votes[_grid(values)] += tensor.size
        else:
            undecided.append(values)
    if votes:
        full = votes.pop(None, 0)
        return votes.most_common(1)[0][0] if votes.total() > full else None
    return _grid(np.unique(np.concatenate(undecided))) if undecided else None


def _magnitudes(tensor: LazyTensor) -> np.ndarray:
    values = np.abs(tensor.peek()).astype(np.float64)
    return np.unique(values[np.isfinite(values) & (values > 0)])


def _grid(values: np.ndarray) -> str | None:
    if values.size < _FEWEST_VALUES or (values == np.floor(values)).all():  # indices fit any grid
        return None
    if (values[:64].view(np.int64) << 22).any():  # more mantissa than any of them has
        return None
    for name in _COARSEST_FIRST:
        fmt = FORMATS[name]
        if values[-1] <= fmt.largest and not (values % spacing(values, fmt)).any():
            return name
    return None
