"""`export`: what a cast or a merge leaves of a fine-tuning, and the model itself."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint, Run
from ulpfreeze.checkpoints.files.tensor import pieces
from ulpfreeze.checkpoints.hub import Repo
from ulpfreeze.checkpoints.pairs import tuned_tensors
from ulpfreeze.checkpoints.weights import is_model_id, open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.exports import lora, writer
from ulpfreeze.exports.casting import ROUNDINGS, TRAVEL, cast_tensor, tensor_cast
from ulpfreeze.formats import Format, get_format, get_formats
from ulpfreeze.kernels import cpu
from ulpfreeze.results.export import Cast, Export
from ulpfreeze.stream.precision import model_format
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import FLOATS, LazyTensor, as_floats
from ulpfreeze.support.checks import check_choice, check_seed
from ulpfreeze.support.progress import progress_bar

_NEARLY_ALL = 0.99  # of the change: where nearest keeps this, stochastic only adds noise


def export(
    base: object,
    tuned: object,
    format: object = "bf16",
    rounding: str = "nearest",
    out: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
) -> Export:
    """Measure how much of a fine-tuning survives a cast to `format`, and write the model.

    base: the model that it began from: a path, a Hugging Face model id, a module or a state dict.
    tuned: the same for the fp32 result; or a PEFT LoRA adapter's folder, to merge in float32.
    format: one, or a list of them if nothing is written.
    rounding: `nearest` or `stochastic`. Both are measured; this one is written.
    out: a new or empty folder for the model. With None, nothing is written.
    seed: fixes the stochastic rounding.
    Returns an `Export`. Raises InputError if the two are not one model, the adapter is of a kind
    that is not merged, or `out` has files.
    """
    formats, seed = list(get_formats(format)), check_seed(seed)
    check_choice("rounding", rounding, ROUNDINGS)
    if out is not None:
        writer.check_out(Path(out))
        if len(formats) > 1:
            raise InputError("a model is written in one format: give one, or write nothing")
    run = _open(base)
    start, notes = run.checkpoints[-1], list(run.file_notes)
    tensors = _tuned(start, tuned, formats, notes)
    if out is not None and isinstance(base, str) and is_model_id(base):
        run.folder = Repo(base).download_all(["config.json", *writer.SIDE_FILES])
    with nullcontext() if out is None else writer.new_folder(Path(out)) as folder:
        dtype = writer.holder_of(formats[0])
        model = writer.Writer(folder, start.tensors, dtype) if folder else None
        sums = _cast_all(run, tensors, formats, rounding, seed, model)
        if not (moved := {name: each for name, each in sums.items() if each[0, 0, TRAVEL]}):
            raise InputError(f"the tuned weights are those of {start.path}: nothing was tuned")
        if model:
            _write_the_rest(run, tensors, dtype, model)
            model.finish(run.folder, run.model_config)
            if get_format(dtype) != formats[0]:
                notes.append(
                    f"The {formats[0].name} values are stored as {dtype}, which holds them."
                )
    if model_format(start.weights.values()) not in {fmt.name for fmt in formats}:
        notes.append("The base is rounded too. What that alone costs is not counted here.")
    sizes = {name: start.weights[name].size for name in moved}
    left_out = start.left_out | dict.fromkeys(sums.keys() - moved, Reason.NOT_TRAINED)
    return Export(
        rounding=rounding,
        formats={fmt.name: _cast(sizes, moved, i, rounding) for i, fmt in enumerate(formats)},
        out=None if out is None else os.fspath(out),
        left_out={name: str(why) for name, why in sorted(left_out.items())},
        notes=notes,
    )


def _open(source: Any) -> Run:
    return open_weights(
        source.state_dict() if hasattr(source, "state_dict") else source, whole=True
    )


def _tuned(
    base: Checkpoint, tuned: object, formats: list[Format], notes: list[str]
) -> dict[str, LazyTensor]:
    saved = None
    if not (isinstance(tuned, str | os.PathLike) and Path(tuned, lora.CONFIG).exists()):
        run = _open(tuned)
        saved = run.checkpoints[-1]
        notes += [f"The last checkpoint is taken: {saved.path.name}."] * (len(run.checkpoints) > 1)
    path = saved.path if saved else Path(str(tuned))
    if saved is None or (path / lora.CONFIG).exists():
        return lora.merged_tensors(base, path, notes)
    if (short := model_format(saved.weights.values())) in {fmt.name for fmt in formats}:
        raise InputError(
            f"{path} holds {short} values, so what the cast lost is already gone: give the fp32 "
            "weights, or compare the two with `ulpfreeze audit BASE TUNED`"
        )
    return tuned_tensors(base, saved)


def _cast_all(
    run: Run,
    tuned: dict[str, LazyTensor],
    formats: list[Format],
    rounding: str,
    seed: int,
    model: writer.Writer | None,
) -> dict[str, np.ndarray]:
    weights, sums = run.checkpoints[-1].weights, {}
    names: list[str] = []  # a tensor's own, and those tied to it

    def keep(ends: dict[str, np.ndarray]) -> None:
        for name in names if model else ():
            model.add(name, ends[rounding])  # type: ignore[union-attr]

    with progress_bar("Casting", sum(weight.size for weight in weights.values())) as advance:
        for name, weight in weights.items():
            names = [name, *(tied for tied, owner in run.ties.items() if owner == name)]
            if weight.size:
                sums[name] = cast_tensor(name, weight, tuned.get(name, weight), formats, seed, keep)
            advance(weight.size)
    return sums


def _write_the_rest(
    run: Run, tuned: dict[str, LazyTensor], dtype: str, model: writer.Writer
) -> None:
    """Buffers, which are cast as `model.to(dtype)` casts them."""
    base = run.checkpoints[-1]
    for name, own in base.tensors.items():
        if name not in base.weights and run.ties.get(name) not in base.weights and own.size:
            tensor = tuned[name] if name in tuned and tuned[name].shape == own.shape else own
            for piece in pieces(tensor, 1 << 20):
                is_float = own.dtype in FLOATS
                model.add(
                    name,
                    cpu.round_array(as_floats(piece), get_format(dtype)) if is_float else piece,
                )


def _cast(sizes: dict[str, int], sums: dict[str, np.ndarray], i: int, rounding: str) -> Cast:
    whole = tensor_cast(sum(sizes.values()), np.sum(list(sums.values()), axis=0)[i], rounding)
    enough = (whole.nearest.delivered_progress or 0) >= _NEARLY_ALL
    return Cast(
        **vars(whole),
        recommended="nearest" if enough else "stochastic",
        tensors={name: tensor_cast(sizes[name], each[i], rounding) for name, each in sums.items()},
    )
