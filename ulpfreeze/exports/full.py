"""Matching a fully fine-tuned model to its base, tensor by tensor."""

from ulpfreeze.checkpoints.pairs import base_names
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.exports.architecture import PLAIN_MODELS, Architecture, build_architecture
from ulpfreeze.exports.model import (
    LOGITS_BIAS,
    TIE_KEY,
    TrainedModel,
    is_resized,
    record_tie_origins,
    resolve_ties,
    tie_groups,
)
from ulpfreeze.exports.sources import ADAPTER_CONFIG, Source, describes_a_model
from ulpfreeze.stream.tensor_names import Reason, family
from ulpfreeze.support.arrays import Shape, StateDict

_NOT_PART_OF_MODEL = (Reason.AVERAGE, Reason.OPTIMIZER_STATE)
_WRONG_BASE = "give the base model that was fine-tuned"
_WRONG_BASE_OR_NO_CONFIG = (
    f"{_WRONG_BASE}, or save the tuned model with its own config.json, as save_pretrained does"
)


def match_to_base(base: Source, tuned: Source) -> TrainedModel:
    """Return the tuned model under the base's names. Raise InputError if they are not one model."""
    base_tensors = base.checkpoint.tensors
    if any(".lora_" in name and name not in base_tensors for name in tuned.checkpoint.tensors):
        raise InputError(
            f"{tuned} has LoRA matrices and no {ADAPTER_CONFIG}: give the folder that the PEFT "
            "model's save_pretrained writes"
        )
    has_config = describes_a_model(tuned.config)
    config = tuned.config if has_config else base.config
    tuned_names = tuned.checkpoint.tensors.keys() | tuned.checkpoint.left_out.keys()
    names = base_names(tuned_names, base_tensors)  # each tuned name -> the base's name for it
    model = _assemble(base, tuned, config, names)
    if config.get("model_type") not in PLAIN_MODELS or _differs_in_structure(model):
        architecture = build_architecture(config, base_tensors)
        if architecture:
            names |= _renamed_on_load(architecture, base, names)
            model = _assemble(base, tuned, config, names)
        model.architecture = architecture
    _check_same_model(model, tuned, names)
    is_other_class = config.get("architectures") != base.config.get("architectures")
    if has_config and (_differs_in_structure(model) or is_other_class):
        # Only the tuned model's own names are sure to fit its own config.
        model.renamed = {base_name: name for name, base_name in names.items()}
    resolve_ties(model, tie_groups(base, config, model.architecture))
    return model


def _renamed_on_load(
    architecture: Architecture, base: Source, names: dict[str, str]
) -> dict[str, str]:
    """Map the names that are still unmatched by transformers' own renaming rules."""
    return {
        name: architecture.stored_names.get(architecture.loaded_name(name), name)
        for name in names
        if names[name] not in base.checkpoint.tensors
    }


def _assemble(
    base: Source, tuned: Source, config: StateDict, names: dict[str, str]
) -> TrainedModel:
    """Collect the tuned tensors under `names`, and fill in what only the base stores."""
    base_tensors, base_ties, tuned_ties = base.checkpoint.tensors, base.ties, tuned.ties
    left_out = {names[name]: reason for name, reason in tuned.checkpoint.left_out.items()}
    tensors = {
        names[name]: tuned.checkpoint.tensors.get(tuned_ties.get(name, name), tensor)
        for name, tensor in tuned.checkpoint.tensors.items()
        if left_out.get(names[name]) not in _NOT_PART_OF_MODEL
    }
    if config.get(TIE_KEY) is not False:  # the two files may store a tied tensor under other names
        ties = list(base_ties.items())
        ties += [(names[name], names[owner]) for name, owner in tuned_ties.items()]
        reversed_ties = [(owner, name) for name, owner in ties]
        for tuned_name, base_name in ties + reversed_ties:
            if tuned_name in tensors and base_name in base_tensors:
                tensors.setdefault(base_name, tensors[tuned_name])
                if tuned_name not in base_tensors and tensors[base_name] is tensors[tuned_name]:
                    del tensors[tuned_name]
    for name, tensor in base_tensors.items():  # trainers may not save frozen weights or buffers
        is_buffer = name not in base.checkpoint.weights and name not in base_ties
        if left_out.get(name) == Reason.NOT_TRAINED or is_buffer:
            tensors.setdefault(name, tensor)
    in_base_order = {name: tensors[name] for name in base_tensors if name in tensors} | tensors
    return TrainedModel(base, in_base_order, config, left_out=left_out | base.checkpoint.left_out)


def _missing_weights(model: TrainedModel) -> list[str]:
    return [name for name in model.base.checkpoint.weights if name not in model.tensors]


def _new_tensors(model: TrainedModel) -> list[str]:
    return [name for name in model.tensors if model.base_tensor(name) is None]


def _reshaped_tensors(model: TrainedModel) -> dict[str, Shape]:
    """Return the base's shape of each tensor whose shape has changed."""
    base_shapes = {}
    for name, tensor in model.tensors.items():
        base = model.base_tensor(name)
        if base is not None and base.shape != tensor.shape:
            base_shapes[name] = base.shape
    return base_shapes


def _differs_in_structure(model: TrainedModel) -> bool:
    added = model.tensors.keys() - model.base.checkpoint.tensors.keys()
    return bool(added or _missing_weights(model) or _reshaped_tensors(model))


def _check_same_model(model: TrainedModel, tuned: Source, names: dict[str, str]) -> None:
    """Allow only a head to be added, removed or resized, and only if the tuned config says so."""
    base, has_config = model.base, describes_a_model(tuned.config)
    base_architecture = None
    if model.architecture and _differs_in_structure(model):
        base_architecture = build_architecture(base.config, base.checkpoint.tensors)
        record_tie_origins(model, tie_groups(base, base.config, base_architecture))
    _check_missing_weights(model, tuned, base_architecture)
    weights = {names[name] for name in tuned.checkpoint.weights}
    new = [name for name in _new_tensors(model) if name in weights]
    if new and not has_config:
        raise InputError(
            f"{base} lacks {abbreviate_names(new)}, which {tuned} has: {_WRONG_BASE_OR_NO_CONFIG}"
        )
    for name, base_shape in _reshaped_tensors(model).items():
        shape = model.tensors[name].shape
        if has_config and name == LOGITS_BIAS:
            model.left_out[name] = Reason.BUFFER
        elif not (has_config and is_resized(base_shape, shape)):
            advice = _WRONG_BASE if has_config else _WRONG_BASE_OR_NO_CONFIG
            raise InputError(
                f"{name!r} has shape {shape} in {tuned}, but {base_shape} in {base}: {advice}"
            )
    if model.architecture and _differs_in_structure(model):
        for name, expected in model.architecture.shape_mismatches(model.tensors).items():
            raise InputError(
                f"{name!r} has shape {model.tensors[name].shape} in {tuned}, but the config "
                f"gives it {expected}: put the trained model's config.json beside its weights"
            )


def _check_missing_weights(
    model: TrainedModel, tuned: Source, base_architecture: Architecture | None
) -> None:
    """Refuse a tuned model that lacks weights of the base, unless its class has no use for them."""
    missing = _missing_weights(model)
    if not missing:
        return
    base, architecture = model.base, model.architecture
    message = f"{tuned} lacks {abbreviate_names(missing)}, which {base} has: {_WRONG_BASE}"
    if architecture is None or base_architecture is None:
        raise InputError(message)
    new = _new_tensors(model)
    if set(map(architecture.loaded_name, missing)).intersection(new):
        raise InputError(
            f"{tuned} has {abbreviate_names(new)} in the layout that transformers uses in memory, "
            f"but {base} is in the layout that it saves: load the tuned model, and write it again "
            "with save_pretrained"
        )
    matched = [name for name in base.checkpoint.weights if name in model.tensors]
    matched_families = set(map(family, matched))
    required = set(architecture.missing(model.tensors))
    converted = architecture.shapes.keys() - architecture.stored_names.keys()
    for name in missing:
        # With a layer removed, the later ones would be compared with the wrong layers of the base.
        is_removed_layer = (
            family(name) in matched_families
            and base_architecture.loaded_name(name) in base_architecture.shapes
        )
        if name in required or is_removed_layer or architecture.loaded_name(name) in converted:
            raise InputError(message)
    if len(matched) < len(new):
        raise InputError(message)
    model.notes.append(
        "These tensors of the base are not written, since the tuned model does not have them: "
        f"{abbreviate_names(missing)}."
    )
