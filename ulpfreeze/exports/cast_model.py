"""Casting every tensor of a trained model once: measured, and written if there is a folder."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.files.tensor import pieces
from ulpfreeze.errors import InputError
from ulpfreeze.exports.casting import TRAVEL, cast_tensor
from ulpfreeze.exports.model import TrainedModel
from ulpfreeze.exports.writer import Writer, holder_of
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels import cpu
from ulpfreeze.results.export import NEW
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import FLOATS, LazyTensor, as_floats, identical
from ulpfreeze.support.progress import progress_bar

_NOT_WEIGHTS = (Reason.BUFFER, Reason.AVERAGE, Reason.OPTIMIZER_STATE, Reason.QUANTIZED)


@dataclass
class Measured:
    """Of the tensors that training moved: `cast_tensor`'s sums, and the weights that they count."""

    sums: dict[str, np.ndarray] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def cast_model(
    model: TrainedModel, formats: list[Format], rounding: str, seed: int, folder: Path | None
) -> Measured:
    dtype = holder_of(formats[0])
    tied = _tied_names(model)
    wide = model.kept_wide(dtype)
    dtypes: dict[str, str] = {}
    for names in tied:
        dtypes |= dict.fromkeys(names, _dtype(model, names[0], dtype, not wide.isdisjoint(names)))
    writer = Writer(folder, model, dtypes) if folder else None

    def write(names: list[str], values: np.ndarray) -> None:
        if writer:
            for name in names:
                writer.add(name, values)

    def write_rounded(names: list[str], ends: dict[str, np.ndarray]) -> None:
        write(names, ends[rounding])

    measured, is_tuned = Measured(), False
    with progress_bar("Casting", sum(model.tensors[names[0]].size for names in tied)) as advance:
        for names in tied:
            name = names[0]
            tensor, start, why = model.tensors[name], model.start(name), model.left_out.get(name)
            measured.left_out |= dict.fromkeys(names[1:], Reason.TIED.format(name))
            if not tensor.size:
                measured.left_out[name] = Reason.EMPTY
            elif not wide.isdisjoint(names):
                measured.left_out[name] = Reason.KEPT_IN_FP32
                is_tuned = is_tuned or start is None or not identical(start, tensor)
                for piece in pieces(tensor, 1 << 20):
                    if np.isnan(piece).any():
                        raise InputError(f"{name!r} holds NaN: use weights from before it diverged")
                    write(names, piece)
            elif tensor.dtype not in FLOATS or why in _NOT_WEIGHTS:
                measured.left_out[name] = why or Reason.BUFFER
                for piece in pieces(tensor, 1 << 20):
                    write(names, _as_buffer(piece, tensor, dtype))
            else:
                sums = cast_tensor(
                    name, start, tensor, formats, seed, partial(write_rounded, names)
                )
                if start and start.size < tensor.size:
                    added = tensor.shape[0] - start.shape[0]
                    model.notes.append(f"The {added:,} new rows of {name} are not measured.")
                if start and sums[0, 0, TRAVEL]:
                    measured.sums[name], measured.sizes[name] = sums, min(start.size, tensor.size)
                elif start and start.size == tensor.size:
                    measured.left_out[name] = Reason.NOT_TRAINED
                else:
                    measured.left_out[name], is_tuned = NEW, True
            advance(tensor.size)
    if not (measured.sums or is_tuned):
        raise InputError(f"the tuned weights are those of {model.base}: nothing was tuned")
    if writer:
        writer.finish()
    return measured


def _tied_names(model: TrainedModel) -> list[list[str]]:
    """The names of each tensor, which must be rounded once. The base's name for it comes first."""
    groups: dict[int, list[str]] = {}
    for name in sorted(model.tensors, key=lambda name: name not in model.base.saved.weights):
        groups.setdefault(id(model.tensors[name]), []).append(name)
    return list(groups.values())


def _dtype(model: TrainedModel, name: str, usual: str, is_wide: bool) -> str:
    tensor = model.tensors[name]
    if tensor.dtype not in FLOATS:
        return tensor.dtype
    if not is_wide:
        return usual
    return "float64" if (model.start(name) or tensor).dtype == "float64" else "float32"


def _as_buffer(piece: np.ndarray, tensor: LazyTensor, dtype: str) -> np.ndarray:
    """As `model.to(dtype)` casts it."""
    if tensor.dtype not in FLOATS:
        return piece
    return cpu.round_array(as_floats(piece), get_format(dtype))
