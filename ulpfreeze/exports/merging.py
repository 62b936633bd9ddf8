"""Merging a LoRA adapter into its base model."""

from ulpfreeze.checkpoints.pairs import base_names
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.exports.adapter_base import (
    check_base_matches,
    find_trained_architecture,
    update_config,
)
from ulpfreeze.exports.architecture import PLAIN_MODELS, Architecture, why_no_architecture
from ulpfreeze.exports.lora import MERGE_WITH_PEFT, Adapter, read_adapter
from ulpfreeze.exports.model import (
    TIE_KEY,
    TrainedModel,
    is_resized,
    record_tie_origins,
    resolve_ties,
    tie_groups,
    vocabulary_size,
)
from ulpfreeze.exports.sources import Source
from ulpfreeze.support.arrays import StateDict


def merge_adapter(base: Source, tuned: Source) -> TrainedModel:
    """Return the base with the adapter in `tuned` merged into it, in float32."""
    adapter = read_adapter(tuned)
    stored = base.checkpoint.tensors
    config = _merged_config(base, tuned)
    names = base_names(adapter.names, stored)  # each of the adapter's names -> its stored name
    architecture = None
    complication = _why_architecture_is_needed(base, config, adapter, names)
    if complication or config.get("model_type") not in PLAIN_MODELS:
        architecture = find_trained_architecture(base, config, adapter)
    if architecture:
        names = _stored_names(base, architecture, adapter, names)
    elif complication:
        raise InputError(
            f"the adapter in {adapter.path} {complication}. Either it is for another base model, "
            f"or merging it needs the model's architecture, but {why_no_architecture(config)}"
        )
    ties = base.ties
    tensors = {name: stored[ties.get(name, name)] for name in stored}
    model = TrainedModel(base, tensors, config, architecture, dict(base.checkpoint.left_out))
    groups = tie_groups(base, config, architecture)
    record_tie_origins(model, groups)
    _apply_adapter(model, adapter, names, groups)
    if changed := [name for name in names.values() if name in stored]:
        check_base_matches(base, adapter, changed[0], model.notes)
    resolve_ties(model, groups)
    if architecture:
        update_config(model, architecture, adapter)
        if model.tensors.keys() - stored.keys():  # a new head, and a base that may lack the prefix
            model.renamed = {name: architecture.with_prefix(name) for name in model.tensors}
    return model


def _merged_config(base: Source, tuned: Source) -> StateDict:
    """Return the config that some trainers save beside the adapter, or else the base's.

    The former's tying and quantization do not describe the merged model, so they are dropped.
    """
    if (
        "model_type" not in base.config
        or tuned.config.get("model_type") != base.config["model_type"]
    ):
        return base.config
    config = {k: v for k, v in tuned.config.items() if k not in (TIE_KEY, "quantization_config")}
    if TIE_KEY in base.config:
        config[TIE_KEY] = base.config[TIE_KEY]
    return config


def _why_architecture_is_needed(
    base: Source, config: StateDict, adapter: Adapter, names: dict[str, str]
) -> str | None:
    """Describe what the adapter does that cannot be merged from the files alone, if anything."""
    stored = base.checkpoint.tensors
    if absent := [name for name in names if names[name] not in stored]:
        return f"changes {abbreviate_names(absent)}, which {base} does not store"
    for name, tensor in (adapter.saved_modules | adapter.originals).items():
        if tensor.shape != stored[names[name]].shape:
            return f"gives {name!r} the shape {tensor.shape}, which it does not have in {base}"
    vocabulary = vocabulary_size(config)
    if vocabulary != vocabulary_size(base.config):
        return "has a config.json with another vocab_size"
    if config.get("architectures") != base.config.get("architectures"):
        return "has a config.json for another model class"
    if config.get(TIE_KEY) is False or "model_type" not in config:
        return None
    embeddings = [n for n, t in stored.items() if len(t.shape) == 2 and t.shape[0] == vocabulary]
    if len(embeddings) == 1 and embeddings[0] in names.values():
        return f"changes {embeddings[0]!r}, to which a head may be tied"
    return None


def _stored_names(
    base: Source, architecture: Architecture, adapter: Adapter, by_prefix: dict[str, str]
) -> dict[str, str]:
    """Map each of the adapter's names to its stored name.

    `by_prefix` is the same map from before the architecture was known, which only changes prefixes.
    """
    names = {}
    for name in adapter.names:
        loaded = architecture.with_prefix(name)
        if loaded not in architecture.shapes and by_prefix[name] in base.checkpoint.tensors:
            names[name] = by_prefix[name]  # trained before transformers began to rename it
            continue
        if loaded not in architecture.shapes:
            loaded = architecture.loaded_name(name)
        if loaded not in architecture.shapes:
            raise InputError(
                f"the adapter in {adapter.path} changes {name!r}, which a {architecture.name} "
                "does not have: it is for another base model, or for a custom model class"
            )
        if loaded not in architecture.stored_names:
            raise InputError(
                f"the adapter in {adapter.path} changes {name!r}, which transformers fuses, splits "
                f"or permutes when it loads {base}: {MERGE_WITH_PEFT}"
            )
        names[name] = architecture.stored_names[loaded]
    return names


def _apply_adapter(
    model: TrainedModel, adapter: Adapter, names: dict[str, str], groups: list[list[str]]
) -> None:
    """Replace the model's tensors by the adapter's saved ones, and add its LoRA products.

    A LoRA acts on one module alone, so each name of a tied tensor gets a value of its own.
    """
    tensors = model.tensors
    originals = {names[name]: tensor for name, tensor in adapter.originals.items()}
    for group in groups:
        shared = [
            source[name] for source in (originals, tensors) for name in group if name in source
        ]
        tensors |= dict.fromkeys(group, shared[0])
    tensors |= originals | {names[name]: tensor for name, tensor in adapter.saved_modules.items()}
    for name, lora in adapter.loras.items():
        weight = tensors.get(names[name])
        if weight is None:
            raise InputError(
                f"the adapter in {adapter.path} adds to {name!r}, which neither it nor "
                f"{model.base} holds: it is for another base model, or that layer was randomly "
                "initialized and never saved"
            )
        transposed = _is_transposed(model, adapter, name, names)
        shape = lora.shape[::-1] if transposed else lora.shape
        if shape != weight.shape:
            cause = "it is for another base model"
            if is_resized(weight.shape, shape):
                cause += ", or for a resized vocabulary and saved without save_embedding_layers"
            raise InputError(
                f"the adapter in {adapter.path} gives {name!r} the shape {shape}, and "
                f"{model.base} has {weight.shape}: {cause}"
            )
        tensors[names[name]] = lora.added_to(weight, transposed)


def _is_transposed(model: TrainedModel, adapter: Adapter, name: str, names: dict[str, str]) -> bool:
    """True if the weight is stored as the transpose of the LoRA product.

    PEFT saves one `fan_in_fan_out` for all layers, so that setting is the last resort.
    """
    lora, architecture = adapter.loras[name], model.architecture
    if lora.is_embedding:
        return True
    if len(lora.shape) > 2:
        return False
    if lora.shape[0] != lora.shape[1]:
        return model.tensors[names[name]].shape == lora.shape[::-1]
    if architecture and architecture.with_prefix(name) in architecture.shapes:
        return architecture.is_conv1d(architecture.with_prefix(name))
    if model.config.get("model_type") == "gpt2":
        return True
    return bool(adapter.config.get("fan_in_fan_out"))
