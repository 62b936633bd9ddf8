"""`export`: measure how much of a fine-tuning survives a cast or a merge, and write the model."""

import os
from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.exports import lora, side_files, writer
from ulpfreeze.exports.casting import (
    ROUNDINGS,
    SUM_COUNT,
    CastMeasurements,
    cast_model,
    summarize_cast,
)
from ulpfreeze.exports.full import match_to_base
from ulpfreeze.exports.merging import merge_adapter
from ulpfreeze.exports.model import TrainedModel
from ulpfreeze.exports.sources import ADAPTER_CONFIG, Source, open_source
from ulpfreeze.formats import Format, get_format, get_formats
from ulpfreeze.results.export import MIN_KEPT_ON_AVERAGE, MIN_KEPT_OVERALL, Cast, Export, mean_kept
from ulpfreeze.stream.precision import model_format
from ulpfreeze.support.checks import check_choice, check_seed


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

    A weight that fine-tuning moved by less than half the gap between two values of the format is
    rounded back to where it began. Stochastic rounding keeps such changes on average.

    Args:
        base: The model before fine-tuning: a path, a Hugging Face id, a module or a state dict.
        tuned: The fine-tuned fp32 model, in any of the same forms; or the folder of a PEFT LoRA
            adapter, which is merged in float32. From a training run's folder, the final model is
            used, or the last checkpoint if there is none.
        format: The format to cast to. A list of formats is allowed if `out` is None.
        rounding: `nearest` or `stochastic`. Both are measured, and this one is written.
        out: A new or empty folder to write the model to. With None, nothing is written.
        seed: The seed for stochastic rounding.

    Returns:
        An `Export`, with a result for each format, such as `result["bf16"].delivered_progress`.

    Raises:
        InputError: If `tuned` was not fine-tuned from `base` or is already in the format, the
            adapter is not a plain LoRA, or `out` is not empty or cannot be written.
    """
    formats, seed = list(get_formats(format)), check_seed(seed)
    check_choice("rounding", rounding, ROUNDINGS)
    if out is not None:
        writer.check_new_or_empty(Path(out).expanduser())
        if len(formats) > 1:
            raise InputError(
                "a model can be written in only one format: give one format, or leave out the "
                "output folder to compare several"
            )
    if isinstance(tuned, str | os.PathLike) and Path(tuned, ADAPTER_CONFIG).exists():
        lora.check_plain_lora(Path(tuned))  # before the base is downloaded
    base_source, tuned_source = open_source(base), open_source(tuned)
    model = _trained_model(base_source, tuned_source, formats)
    notes, files = [], {}
    if out is None:
        measured = cast_model(model, formats, rounding, seed, None)
    else:
        dtype, target = writer.storage_dtype(formats[0]), Path(out).expanduser()
        notes += writer.leftover_notes(target)
        for source in (base_source, tuned_source):
            source.download(side_files.PATTERNS)
        with writer.staging_folder(target) as folder:
            measured = cast_model(model, formats, rounding, seed, folder)
            files = side_files.write_side_files(folder, model, tuned_source, dtype)
        if get_format(dtype) != formats[0]:
            notes.append(
                f"The weights are rounded to {formats[0].name}, but stored as {dtype}, which "
                "from_pretrained can load and which holds those values exactly."
            )
    if model_format(base_source.checkpoint.weights.values()) not in {fmt.name for fmt in formats}:
        notes.append(
            "The base model is not in the target format, so the cast also rounds the base's own "
            "weights. These numbers cover only the change from fine-tuning, not that rounding."
        )
    return Export(
        rounding=rounding,
        formats={fmt.name: _format_result(measured, i, rounding) for i, fmt in enumerate(formats)},
        out=None if out is None else os.fspath(out),
        source=tuned_source.name,
        files=files,
        left_out={name: str(reason) for name, reason in sorted(measured.left_out.items())},
        notes=[*base_source.notes, *tuned_source.notes, *model.notes, *notes],
    )


def _trained_model(base: Source, tuned: Source, formats: list[Format]) -> TrainedModel:
    if tuned.is_adapter:
        return merge_adapter(base, tuned)
    model = match_to_base(base, tuned)
    # Frozen tensors keep the base's values, so they cannot tell how the others were trained.
    stored_format = model_format(model.changed_tensors() or tuned.checkpoint.weights.values())
    if stored_format in {fmt.name for fmt in formats}:
        raise InputError(
            f"{tuned} already holds {stored_format} values, so what the cast lost can no longer be "
            "measured: give the fp32 weights (a DeepSpeed checkpoint's folder has them), or "
            "compare the two models with `ulpfreeze audit BASE TUNED`"
        )
    return model


def _format_result(measured: CastMeasurements, format_index: int, rounding: str) -> Cast:
    sums = {name: by_format[format_index] for name, by_format in measured.sums.items()}
    total = sum(sums.values(), np.zeros((len(ROUNDINGS), SUM_COUNT)))
    overall = summarize_cast(sum(measured.sizes.values()), total, rounding)
    tensors = {name: summarize_cast(measured.sizes[name], sums[name], rounding) for name in sums}
    nearest_suffices = not tensors or (
        (overall.nearest.delivered_progress or 0) >= MIN_KEPT_OVERALL
        and mean_kept(tensors.values()) >= MIN_KEPT_ON_AVERAGE
    )
    return Cast(
        **vars(overall),
        recommended="nearest" if nearest_suffices else "stochastic",
        tensors=tensors,
    )
