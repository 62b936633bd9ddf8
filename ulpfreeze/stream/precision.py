"""Detect weights that were saved in low precision, even after they were upcast to float32."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ulpfreeze.formats import FORMATS, get_format
from ulpfreeze.kernels.reference import spacing
from ulpfreeze.support.arrays import FP8_DTYPES, LazyTensor

_LOW_PRECISION_DTYPES = {
    dtype: get_format(dtype).name for dtype in ("bfloat16", "float16", *FP8_DTYPES)
}
_COARSEST_FIRST = ("e5m2", "e4m3", "e5m2fnuz", "e4m3fnuz", "bf16", "fp16")
MAX_TENSORS_CHECKED = 256  # only the largest tensors of a model are checked
_MIN_VALUES = 8  # distinct magnitudes; fewer may be constants that someone typed


def stored_format(tensor: LazyTensor) -> str | None:
    """Return the low-precision format of the tensor's dtype, or one that holds all of a sample.

    None means full precision, or too few distinct values to tell, as in an all-ones norm.
    """
    return _LOW_PRECISION_DTYPES.get(tensor.dtype) or _coarsest_format(_magnitudes(tensor))


def model_format(weights: Iterable[LazyTensor]) -> str | None:
    """Return the low-precision format of most of a model's weights, or None for full precision.

    Tensors with too few distinct values to tell count only if there are no others.
    """
    votes: Counter[str | None] = Counter()
    undecided = []
    for tensor in sorted(weights, key=lambda tensor: -tensor.size)[:MAX_TENSORS_CHECKED]:
        if tensor.dtype in _LOW_PRECISION_DTYPES:
            votes[_LOW_PRECISION_DTYPES[tensor.dtype]] += tensor.size
        elif (values := _magnitudes(tensor)).size >= _MIN_VALUES:
            votes[_coarsest_format(values)] += tensor.size
        else:
            undecided.append(values)
    if votes:
        full_precision = votes.pop(None, 0)
        return votes.most_common(1)[0][0] if votes.total() > full_precision else None
    return _coarsest_format(np.unique(np.concatenate(undecided))) if undecided else None


def _magnitudes(tensor: LazyTensor) -> np.ndarray:
    values = np.abs(tensor.peek()).astype(np.float64)
    return np.unique(values[np.isfinite(values) & (values > 0)])


def _coarsest_format(values: np.ndarray) -> str | None:
    """Return the coarsest low-precision format that represents all these sorted magnitudes."""
    if values.size < _MIN_VALUES or (values == np.floor(values)).all():  # indices prove nothing
        return None
    if (values[:64].view(np.int64) << 22).any():  # more mantissa bits than any of the formats has
        return None
    for name in _COARSEST_FIRST:
        fmt = FORMATS[name]
        if values[-1] <= fmt.largest and not (values % spacing(values, fmt)).any():
            return name
    return None
