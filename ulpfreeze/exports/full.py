"""A full fine-tuning, matched to its base tensor by tensor."""

from ulpfreeze.checkpoints.pairs import base_names
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.exports.architecture import PLAIN_MODELS, Architecture, describe
from ulpfreeze.exports.model import LOGITS_BIAS, TrainedModel, is_resized
from ulpfreeze.exports.sources import ADAPTER_CONFIG, Source, describes_a_model
from ulpfreeze.exports.ties import TIE_KEY, note_starts, settle_ties, tie_groups
from ulpfreeze.stream.tensor_names import Reason, family
from ulpfreeze.support.arrays import StateDict

_NO_PART = (Reason.AVERAGE, Reason.OPTIMIZER_STATE)
_OTHER_BASE = "give the model that it was tuned from"
_NO_CONFIG = f"{_OTHER_BASE}, or save it with its own config.json, as save_pretrained does"


def fine_tuned(base: Source, tuned: Source) -> TrainedModel:
    stored = base.saved.tensors
    if any(".lora_" in name and name not in stored for name in tuned.saved.tensors):
        raise InputError(
            f"{tuned} has LoRA matrices and no {ADAPTER_CONFIG}: give the folder that the PEFT "
            "model's save_pretrained writes"
        )
    config = tuned.config if describes_a_model(tuned.config) else base.config
    names = base_names(tuned.saved.tensors.keys() | tuned.saved.left_out.keys(), stored)
    model = _matched(base, tuned, config, names)
    if config.get("model_type") not in PLAIN_MODELS or _is_reshaped(model):
        architecture = describe(config, stored)
        if architecture:
            names |= _renamed_on_load(architecture, base, names)
            model = _matched(base, tuned, config, names)
        model.architecture = architecture
    _check(model, tuned, names)
    if describes_a_model(tuned.config) and (
        _is_reshaped(model) or config.get("architectures") != base.config.get("architectures")
    ):
        # Only its own names are sure to fit its own config.
        model.renamed = {stored_name: name for name, stored_name in names.items()}
    settle_ties(model, tie_groups(base, config, model.architecture))
    return model


def _renamed_on_load(
    architecture: Architecture, base: Source, names: dict[str, str]
) -> dict[str, str]:
    return {
        name: architecture.stored_names.get(architecture.loaded_name(name), name)
        for name in names
        if names[name] not in base.saved.tensors
    }


def _matched(base: Source, tuned: Source, config: StateDict, names: dict[str, str]) -> TrainedModel:
    stored, base_ties, ties = base.saved.tensors, base.ties, tuned.ties
    left_out = {names[name]: why for name, why in tuned.saved.left_out.items()}
    tensors = {
        names[name]: tuned.saved.tensors.get(ties.get(name, name), tensor)
        for name, tensor in tuned.saved.tensors.items()
        if left_out.get(names[name]) not in _NO_PART
    }
    if config.get(TIE_KEY) is not False:  # each file may keep other names of a tied tensor
        pairs = [*base_ties.items(), *((names[name], names[to]) for name, to in ties.items())]
        for ours, theirs in (*pairs, *((owner, name) for name, owner in pairs)):
            if ours in tensors and theirs in stored:
                tensors.setdefault(theirs, tensors[ours])
                if ours not in stored and tensors[theirs] is tensors[ours]:
                    del tensors[ours]
    for name, tensor in stored.items():  # what trainers do not save: frozen weights, and buffers
        is_buffer = name not in base.saved.weights and name not in base_ties
        if left_out.get(name) == Reason.NOT_TRAINED or is_buffer:
            tensors.setdefault(name, tensor)
    ordered = {name: tensors[name] for name in stored if name in tensors} | tensors
    return TrainedModel(base, ordered, config, left_out=left_out | base.saved.left_out)


def _lacking(model: TrainedModel) -> list[str]:
    return [name for name in model.base.saved.weights if name not in model.tensors]


def _new(model: TrainedModel) -> list[str]:
    return [name for name in model.tensors if model.start(name) is None]


def _other_shapes(model: TrainedModel) -> list[str]:
    tensors = model.tensors.items()
    return [name for name, t in tensors if (model.start(name) or t).shape != t.shape]


def _is_reshaped(model: TrainedModel) -> bool:
    added = model.tensors.keys() - model.base.saved.tensors.keys()
    return bool(added or _lacking(model) or _other_shapes(model))


def _check(model: TrainedModel, tuned: Source, names: dict[str, str]) -> None:
    """A head may come, go or change its rows, if the tuned model's own config says so."""
    base, has_config = model.base, describes_a_model(tuned.config)
    before = None
    if model.architecture and _is_reshaped(model):
        before = describe(base.config, base.saved.tensors)
        note_starts(model, tie_groups(base, base.config, before))
    _check_lacking(model, tuned, before)
    weights = {names[name] for name in tuned.saved.weights}
    new = [name for name in _new(model) if name in weights]
    if new and not has_config:
        raise InputError(f"{base} lacks {abbreviate_names(new)} of {tuned}: {_NO_CONFIG}")
    for name in _other_shapes(model):
        shape, start = model.tensors[name].shape, (model.start(name) or model.tensors[name]).shape
        if has_config and name == LOGITS_BIAS:
            model.left_out[name] = Reason.BUFFER
        elif not (has_config and is_resized(start, shape)):
            raise InputError(
                f"{name!r} has shape {shape} in {tuned}, but {start} in {base}: "
                f"{_OTHER_BASE if has_config else _NO_CONFIG}"
            )
    if model.architecture and _is_reshaped(model):
        for name, wanted in model.architecture.misfits(model.tensors).items():
            raise InputError(
                f"{name!r} has shape {model.tensors[name].shape} in {tuned}, but the config "
                f"gives it {wanted}: put the trained model's config.json beside its weights"
            )


def _check_lacking(model: TrainedModel, tuned: Source, before: Architecture | None) -> None:
    """`before` is the base's architecture."""
    if not (lacking := _lacking(model)):
        return
    base, architecture = model.base, model.architecture
    refusal = f"{tuned} lacks {abbreviate_names(lacking)} of {base}: {_OTHER_BASE}"
    if architecture is None or before is None:
        raise InputError(refusal)
    new = _new(model)
    if set(map(architecture.loaded_name, lacking)).intersection(new):
        raise InputError(
            f"{tuned} has {abbreviate_names(new)} as transformers converts them on load, "
            f"and {base} as they are saved: load it and write it again with save_pretrained"
        )
    matched = [name for name in base.saved.weights if name in model.tensors]
    layers, needed = set(map(family, matched)), set(architecture.missing(model.tensors))
    converted = architecture.shapes.keys() - architecture.stored_names.keys()
    for name in lacking:
        # With a layer gone, the later ones would be measured against the wrong start.
        is_layer = family(name) in layers and before.loaded_name(name) in before.shapes
        if name in needed or is_layer or architecture.loaded_name(name) in converted:
            raise InputError(refusal)
    if len(matched) < len(new):
        raise InputError(refusal)
    model.notes.append(f"Not written, since the tuned model has none: {abbreviate_names(lacking)}.")
