"""Casting a trained model piece by piece: measuring what survives of its change, and writing it.

The *change* is the tuned weights minus the base's. The *cast change* is the same difference after
both have been rounded.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.files.tensor import pieces
from ulpfreeze.errors import InputError
from ulpfreeze.exports.model import TrainedModel
from ulpfreeze.exports.writer import Writer, storage_dtype
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels import cpu
from ulpfreeze.kernels.types import Key
from ulpfreeze.replay.copies import progress_and_noise
from ulpfreeze.results.export import NEW, Survival, TensorCast
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import FLOATS, LazyTensor, as_floats, identical
from ulpfreeze.support.progress import progress_bar

ROUNDINGS = ("nearest", "stochastic")
# The last axis of a tensor's sums: the number of weights whose rounded value changed,
# sum(change ** 2), sum(cast change * change) and sum(cast change ** 2).
SUM_COUNT = 4
_CHANGE_SQUARED = 1  # its index on that axis
_NOT_WEIGHTS = (Reason.BUFFER, Reason.AVERAGE, Reason.OPTIMIZER_STATE, Reason.QUANTIZED)
# Values in memory at a time, of a tensor that is measured and of one that is only written.
_MEASURED_PIECE, _COPIED_PIECE = 1 << 19, 1 << 20
_DIVERGED = "use a checkpoint from before training diverged"


@dataclass
class CastMeasurements:
    """The sums of each tensor that training changed, and why each other tensor is left out."""

    sums: dict[str, np.ndarray] = field(default_factory=dict)  # (formats, roundings, SUM_COUNT)
    sizes: dict[str, int] = field(default_factory=dict)  # the number of weights in those sums
    left_out: dict[str, str] = field(default_factory=dict)


def cast_model(
    model: TrainedModel, formats: list[Format], rounding: str, seed: int, folder: Path | None
) -> CastMeasurements:
    """Measure the cast to each format. With a `folder`, also write the first one there."""
    dtype = storage_dtype(formats[0])
    groups = _names_by_tensor(model)
    kept_in_fp32 = model.kept_in_fp32(dtype)
    dtypes: dict[str, str] = {}
    for names in groups:
        keep_fp32 = not kept_in_fp32.isdisjoint(names)
        dtypes |= dict.fromkeys(names, _written_dtype(model, names[0], dtype, keep_fp32))
    writer = Writer(folder, model, dtypes) if folder else None

    def write(names: list[str], values: np.ndarray) -> None:
        if writer:
            for name in names:
                writer.add(name, values)

    def write_rounded(names: list[str], by_rounding: dict[str, np.ndarray]) -> None:
        write(names, by_rounding[rounding])

    measured, has_unmeasured_change = CastMeasurements(), False
    with progress_bar("Casting", sum(model.tensors[names[0]].size for names in groups)) as advance:
        for names in groups:
            name = names[0]
            tensor, base = model.tensors[name], model.base_tensor(name)
            reason = model.left_out.get(name)
            measured.left_out |= dict.fromkeys(names[1:], Reason.TIED.format(name))
            if not tensor.size:
                measured.left_out[name] = Reason.EMPTY
            elif not kept_in_fp32.isdisjoint(names):
                measured.left_out[name] = Reason.KEPT_IN_FP32
                if not has_unmeasured_change:
                    has_unmeasured_change = base is None or not identical(base, tensor)
                for piece in pieces(tensor, _COPIED_PIECE):
                    if np.isnan(piece).any():
                        raise InputError(f"{name!r} holds NaN: {_DIVERGED}")
                    write(names, piece)
            elif tensor.dtype not in FLOATS or reason in _NOT_WEIGHTS:
                measured.left_out[name] = reason or Reason.BUFFER
                for piece in pieces(tensor, _COPIED_PIECE):
                    write(names, _cast_buffer(piece, tensor, dtype))
            else:
                sums = _cast_tensor(
                    name, base, tensor, formats, seed, partial(write_rounded, names)
                )
                if base and base.size < tensor.size:
                    added = tensor.shape[0] - base.shape[0]
                    model.notes.append(
                        f"{name} has {added:,} new rows. The base has nothing to compare them "
                        "with, so they are not measured."
                    )
                if base and sums[0, 0, _CHANGE_SQUARED]:
                    measured.sums[name] = sums
                    measured.sizes[name] = min(base.size, tensor.size)
                elif base and base.size == tensor.size:
                    measured.left_out[name] = Reason.NOT_TRAINED
                else:
                    measured.left_out[name] = NEW
                    has_unmeasured_change = True
            advance(tensor.size)
    if not (measured.sums or has_unmeasured_change):
        raise InputError(
            f"the tuned weights are identical to those of {model.base}, so nothing was tuned: give "
            "the base model first and the fine-tuned model second"
        )
    if writer:
        writer.finish()
    return measured


def _names_by_tensor(model: TrainedModel) -> list[list[str]]:
    """Group tied names, since their tensor must be rounded only once. The base's name is first."""
    groups: dict[int, list[str]] = {}
    for name in sorted(model.tensors, key=lambda name: name not in model.base.checkpoint.weights):
        groups.setdefault(id(model.tensors[name]), []).append(name)
    return list(groups.values())


def _written_dtype(model: TrainedModel, name: str, default: str, keep_fp32: bool) -> str:
    tensor = model.tensors[name]
    if tensor.dtype not in FLOATS:
        return tensor.dtype
    if not keep_fp32:
        return default
    original = model.base_tensor(name) or tensor
    return "float64" if original.dtype == "float64" else "float32"


def _cast_buffer(piece: np.ndarray, tensor: LazyTensor, dtype: str) -> np.ndarray:
    """Cast a piece of a buffer as `model.to(dtype)` would."""
    if tensor.dtype not in FLOATS:
        return piece
    return cpu.round_array(as_floats(piece), get_format(dtype))


def _cast_tensor(
    name: str,
    base: LazyTensor | None,
    tuned: LazyTensor,
    formats: Sequence[Format],
    seed: int,
    write: Callable[[dict[str, np.ndarray]], object],
) -> np.ndarray:
    """Return the tensor's sums. `write` gets each piece in the first format, by rounding.

    Rows that `base` lacks have no change to keep: they are rounded to nearest, and not counted.
    """
    sums, offset = np.zeros((len(formats), len(ROUNDINGS), SUM_COUNT)), 0
    piece_size = _MEASURED_PIECE
    if any(fmt.scaled for fmt in formats):  # the scale depends on the whole tensor
        piece_size = max(tuned.size, base.size if base else 0)
    base_pieces: Iterator[np.ndarray] = iter(())
    if base and base.size:
        base_pieces = pieces(base, piece_size)
    for new in pieces(tuned, piece_size):
        old = next(base_pieces, new[:0])
        if not (np.isfinite(new).all() and np.isfinite(old).all()):
            raise InputError(f"{name!r} holds NaN or infinity: {_DIVERGED}")
        shared = min(old.size, new.size)
        change = new.ravel()[:shared].astype(float) - old.ravel()[:shared]
        key = Key(seed, 0, zlib.crc32(name.encode()), offset)
        for i, fmt in enumerate(formats):
            nearest = cpu.round_array(new, fmt).ravel()
            rounded_base = cpu.round_array(old, fmt).ravel()[:shared] if shared else nearest[:0]
            stochastic = cpu.round_array(new, fmt, key).ravel()
            if not all(np.isfinite(values).all() for values in (nearest, rounded_base, stochastic)):
                raise InputError(
                    f"{name!r} has values too large for {fmt.name}: choose a format with a wider "
                    "range"
                )
            if not (fmt.scaled or fmt.block):
                # A weight that did not change has nothing to keep, and would only get noise.
                stochastic[:shared] = np.where(change == 0, nearest[:shared], stochastic[:shared])
            stochastic[shared:] = nearest[shared:]
            for j, rounded in enumerate((nearest, stochastic)):
                cast_change = rounded[:shared].astype(float) - rounded_base
                sums[i, j] += (
                    np.count_nonzero(cast_change),
                    change @ change,
                    cast_change @ change,
                    cast_change @ cast_change,
                )
            if i == 0:
                write({"nearest": nearest, "stochastic": stochastic})
        offset += new.size
    return sums


def summarize_cast(size: int, sums: np.ndarray, rounding: str) -> TensorCast:
    """Turn one format's sums over `size` weights, (roundings, SUM_COUNT), into a result."""
    by_rounding = {}
    for name, (changed, *products) in zip(ROUNDINGS, sums.tolist(), strict=True):
        progress, noise = progress_and_noise(*products)
        by_rounding[name] = Survival(
            size=size,
            unchanged_share=(size - changed) / size if size else 1.0,
            changed_share=changed / size if size else 0.0,
            delivered_progress=progress,
            noise_to_signal=noise,
        )
    return TensorCast(
        **vars(by_rounding[rounding]),
        nearest=by_rounding["nearest"],
        stochastic=by_rounding["stochastic"],
    )
