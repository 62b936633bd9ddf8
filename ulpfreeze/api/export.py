"""`export`: what a cast or a merge leaves of a fine-tuning, and the model itself."""

import os
from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.exports import lora, out_folder, side_files
from ulpfreeze.exports.cast_model import Measured, cast_model
from ulpfreeze.exports.casting import ROUNDINGS, tensor_cast
from ulpfreeze.exports.full import fine_tuned
from ulpfreeze.exports.merging import merged
from ulpfreeze.exports.model import TrainedModel
from ulpfreeze.exports.sources import ADAPTER_CONFIG, Source, open_source
from ulpfreeze.exports.writer import holder_of
from ulpfreeze.formats import Format, get_format, get_formats
from ulpfreeze.results.export import Cast, Export, mean_kept
from ulpfreeze.stream.precision import model_format
from ulpfreeze.support.checks import check_choice, check_seed

_NEARLY_ALL = 0.99  # of the change: where nearest keeps this, stochastic only adds noise
_MOST = 0.9  # of the average tensor's change: one embedding that moved far can hide all the others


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

    Args:
        base: The model that it began from: a path, a Hugging Face id, a module or a state dict.
        tuned: The same for the fp32 result; or a PEFT LoRA adapter's folder, to merge in float32.
            Of a run's folder the final model is taken, and else the last checkpoint.
        format: One, or a list of them if nothing is written.
        rounding: `nearest` or `stochastic`. Both are measured; this one is written.
        out: A new or empty folder for the model. With None, nothing is written.
        seed: Fixes the stochastic rounding.

    Returns:
        An `Export`.

    Raises:
        InputError: If the two are not one model, the adapter is of a kind that is not merged, or
            `out` has files.
    """
    formats, seed = list(get_formats(format)), check_seed(seed)
    check_choice("rounding", rounding, ROUNDINGS)
    if out is not None:
        out_folder.check_out(Path(out).expanduser())
        if len(formats) > 1:
            raise InputError("a model is written in one format: give one, or write nothing")
    if isinstance(tuned, str | os.PathLike) and Path(tuned, ADAPTER_CONFIG).exists():
        lora.check_kind(Path(tuned))  # before the base is downloaded
    start, end = open_source(base), open_source(tuned)
    model = _trained(start, end, formats)
    notes, files = [], {}
    if out is None:
        measured = cast_model(model, formats, rounding, seed, None)
    else:
        dtype, target = holder_of(formats[0]), Path(out).expanduser()
        notes += out_folder.leftover_notes(target)
        for source in (start, end):
            source.download(side_files.PATTERNS)
        with out_folder.staged(target) as folder:
            measured = cast_model(model, formats, rounding, seed, folder)
            files = side_files.write_side_files(folder, model, end, dtype)
        if get_format(dtype) != formats[0]:
            notes.append(f"The {formats[0].name} values are stored as {dtype}, which holds them.")
    if model_format(start.saved.weights.values()) not in {fmt.name for fmt in formats}:
        notes.append("The base is rounded too. What that alone costs is not counted here.")
    return Export(
        rounding=rounding,
        formats={fmt.name: _cast(measured, i, rounding) for i, fmt in enumerate(formats)},
        out=None if out is None else os.fspath(out),
        source=end.name,
        files=files,
        left_out={name: str(why) for name, why in sorted(measured.left_out.items())},
        notes=[*start.notes, *end.notes, *model.notes, *notes],
    )


def _trained(base: Source, tuned: Source, formats: list[Format]) -> TrainedModel:
    if tuned.is_adapter:
        return merged(base, tuned)
    model = fine_tuned(base, tuned)
    # Frozen tensors keep the base's values, so they cannot tell how the others were trained.
    stored = model_format(model.changed() or tuned.saved.weights.values())
    if stored in {fmt.name for fmt in formats}:
        raise InputError(
            f"{tuned} holds {stored} values, so what the cast lost is already gone: give the fp32 "
            "weights (a DeepSpeed checkpoint's folder has them), or compare the two with "
            "`ulpfreeze audit BASE TUNED`"
        )
    return model


def _cast(measured: Measured, i: int, rounding: str) -> Cast:
    sums = {name: each[i] for name, each in measured.sums.items()}
    total = sum(sums.values(), np.zeros((len(ROUNDINGS), 4)))
    whole = tensor_cast(sum(measured.sizes.values()), total, rounding)
    tensors = {name: tensor_cast(measured.sizes[name], sums[name], rounding) for name in sums}
    enough = not tensors or (
        (whole.nearest.delivered_progress or 0) >= _NEARLY_ALL
        and mean_kept(tensors.values()) >= _MOST
    )
    return Cast(**vars(whole), recommended="nearest" if enough else "stochastic", tensors=tensors)
