"""The model that a base and its adapter compute together, as one set of tensors."""

from ulpfreeze.checkpoints.pairs import base_names
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.exports.adapter_base import check_named_base, fit_config, trained_class
from ulpfreeze.exports.architecture import PLAIN_MODELS, Architecture, why_unknown
from ulpfreeze.exports.lora import MERGE_IT_YOURSELF, Adapter, read_adapter
from ulpfreeze.exports.model import TrainedModel, is_resized, vocabulary_size
from ulpfreeze.exports.sources import Source
from ulpfreeze.exports.ties import TIE_KEY, note_starts, settle_ties, tie_groups
from ulpfreeze.support.arrays import StateDict


def merged(base: Source, tuned: Source) -> TrainedModel:
    adapter, stored, config = read_adapter(tuned), base.saved.tensors, _config(base, tuned)
    names, architecture = base_names(adapter.names, stored), None
    doubt = _needs_architecture(base, config, adapter, names)
    if doubt or config.get("model_type") not in PLAIN_MODELS:
        architecture = trained_class(base, config, adapter)
    if architecture:
        names = _stored_names(base, architecture, adapter, names)
    elif doubt:
        raise InputError(
            f"the adapter in {adapter.path} {doubt}. Either it is for another base, or merging it "
            f"needs the model's architecture, and {why_unknown(config)}"
        )
    ties = base.ties
    tensors = {name: stored[ties.get(name, name)] for name in stored}
    model = TrainedModel(base, tensors, config, architecture, dict(base.saved.left_out))
    groups = tie_groups(base, config, architecture)
    note_starts(model, groups)
    _apply(model, adapter, names, groups)
    if changed := [name for name in names.values() if name in stored]:
        check_named_base(base, adapter, changed[0], model.notes)
    settle_ties(model, groups)
    if architecture:
        fit_config(model, architecture, adapter)
        if model.tensors.keys() - stored.keys():  # a head beside a base that has no prefix
            model.renamed = {name: architecture.with_prefix(name) for name in model.tensors}
    return model


def _config(base: Source, tuned: Source) -> StateDict:
    """Some trainers save one beside the adapter. Its ties and quantization are not the merge's."""
    if (
        "model_type" not in base.config
        or tuned.config.get("model_type") != base.config["model_type"]
    ):
        return base.config
    config = {k: v for k, v in tuned.config.items() if k not in (TIE_KEY, "quantization_config")}
    if TIE_KEY in base.config:
        config[TIE_KEY] = base.config[TIE_KEY]
    return config


def _needs_architecture(
    base: Source, config: StateDict, adapter: Adapter, names: dict[str, str]
) -> str | None:
    """What the adapter does that the files alone cannot settle."""
    stored = base.saved.tensors
    if absent := [name for name in names if names[name] not in stored]:
        return f"changes {abbreviate_names(absent)}, which {base} does not store"
    for name, tensor in (adapter.copies | adapter.originals).items():
        if tensor.shape != stored[names[name]].shape:
            return f"gives {name!r} the shape {tensor.shape}, which it does not have in {base}"
    vocabulary = vocabulary_size(config)
    if vocabulary != vocabulary_size(base.config):
        return "has a config.json with another vocab_size"
    if config.get("architectures") != base.config.get("architectures"):
        return "has a config.json of another class"
    if config.get(TIE_KEY) is False or "model_type" not in config:
        return None
    embeddings = [n for n, t in stored.items() if len(t.shape) == 2 and t.shape[0] == vocabulary]
    if len(embeddings) == 1 and embeddings[0] in names.values():
        return f"changes {embeddings[0]!r}, to which a head may be tied"
    return None


def _stored_names(
    base: Source, architecture: Architecture, adapter: Adapter, direct: dict[str, str]
) -> dict[str, str]:
    """For each of the adapter's names. `direct` has them with at most another prefix."""
    names = {}
    for name in adapter.names:
        loaded = architecture.with_prefix(name)
        if loaded not in architecture.shapes and direct[name] in base.saved.tensors:
            names[name] = direct[name]  # trained before transformers began to rename it
            continue
        if loaded not in architecture.shapes:
            loaded = architecture.loaded_name(name)
        if loaded not in architecture.shapes:
            raise InputError(
                f"the adapter in {adapter.path} changes {name!r}, which a {architecture.name} "
                "does not have: it is for another base, or for a class of your own"
            )
        if loaded not in architecture.stored_names:
            raise InputError(
                f"the adapter in {adapter.path} changes {name!r}, which transformers fuses, splits "
                f"or permutes when it loads {base}: {MERGE_IT_YOURSELF}"
            )
        names[name] = architecture.stored_names[loaded]
    return names


def _apply(
    model: TrainedModel, adapter: Adapter, names: dict[str, str], groups: list[list[str]]
) -> None:
    """A LoRA acts on one module alone, so each name of a tied tensor gets a value of its own."""
    tensors = model.tensors
    originals = {names[name]: tensor for name, tensor in adapter.originals.items()}
    for group in groups:
        shared = [each[name] for each in (originals, tensors) for name in group if name in each]
        tensors |= dict.fromkeys(group, shared[0])
    tensors |= originals | {names[name]: tensor for name, tensor in adapter.copies.items()}
    for name, pair in adapter.pairs.items():
        if (weight := tensors.get(names[name])) is None:
            raise InputError(
                f"the adapter in {adapter.path} adds to {name!r}, which neither it nor "
                f"{model.base} holds: it is for another base, or that layer's random start is lost"
            )
        transposed = _is_transposed(model, adapter, name, names)
        shape = pair.shape[::-1] if transposed else pair.shape
        if shape != weight.shape:
            cause = "it is for another base"
            if is_resized(weight.shape, shape):
                cause += ", or for a resized vocabulary and saved without save_embedding_layers"
            raise InputError(
                f"the adapter in {adapter.path} gives {name!r} the shape {shape}, and "
                f"{model.base} has {weight.shape}: {cause}"
            )
        tensors[names[name]] = pair.added_to(weight, transposed)


def _is_transposed(model: TrainedModel, adapter: Adapter, name: str, names: dict[str, str]) -> bool:
    """PEFT saves one `fan_in_fan_out` for all layers, so whatever else can tell comes first."""
    pair, architecture = adapter.pairs[name], model.architecture
    if pair.is_embedding:
        return True
    if len(pair.shape) > 2:
        return False
    if pair.shape[0] != pair.shape[1]:
        return model.tensors[names[name]].shape == pair.shape[::-1]
    if architecture and architecture.with_prefix(name) in architecture.shapes:
        return architecture.is_conv1d(architecture.with_prefix(name))
    if model.config.get("model_type") == "gpt2":
        return True
    return bool(adapter.config.get("fan_in_fan_out"))
