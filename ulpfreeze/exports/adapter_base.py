"""The model that an adapter was trained on. Its files name only a base and, at most, a task."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.layouts import read_folder
from ulpfreeze.checkpoints.meta_model import HEADS
from ulpfreeze.checkpoints.pairs import base_names
from ulpfreeze.checkpoints.weights import is_model_id
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.exports.architecture import Architecture, describe
from ulpfreeze.exports.lora import MERGE_IT_YOURSELF, Adapter
from ulpfreeze.exports.model import LOGITS_BIAS, TrainedModel, is_resized
from ulpfreeze.exports.sources import Source
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import LazyTensor, StateDict

_NEW_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_SAME_BASE = 0.02  # of the weights' size: more than a cast to bf16 makes them differ


def trained_class(base: Source, config: StateDict, adapter: Adapter) -> Architecture | None:
    """The likeliest class that has all of the adapter's tensors, else the likeliest of all."""
    direct, first = base_names(adapter.names, base.saved.tensors), None
    for architecture in filter(None, _candidates(base, config, adapter)):
        first = first or architecture
        # Names with a prefix are of a class with a head, which may be tied to the embedding.
        if architecture.is_bare and any(architecture.with_prefix(n) != n for n in adapter.names):
            continue
        if all(
            architecture.loaded_name(name) in architecture.shapes
            or architecture.loaded_name(direct[name]) in architecture.shapes
            for name in adapter.names
        ):
            return architecture
    return first


def _candidates(base: Source, config: StateDict, adapter: Adapter) -> Iterator[Architecture | None]:
    stored, task = base.saved.tensors, str(adapter.config.get("task_type"))
    # PEFT has no task for multiple choice, so such models go by SEQ_CLS.
    if task in _NEW_HEADS and "MultipleChoice" not in str(config.get("architectures")):
        yield describe(config, stored, HEADS[task])
    configs = [config]
    mapping = adapter.config.get("auto_mapping")  # PEFT saves the class if there is no task
    if isinstance(mapping, dict):
        named = config | {"architectures": [mapping.get("base_model_class")]}
        # An adapter with no head of its own also fits the base's class, which loses nothing.
        configs = [named, config] if adapter.copies else [config, named]
    for each in configs:
        yield describe(each, stored)
    if task in HEADS:
        yield describe(config, stored, HEADS[task])


def fit_config(model: TrainedModel, architecture: Architecture, adapter: Adapter) -> None:
    """Give the config the class, the vocabulary and the number of labels that were trained."""
    config, settings = model.config, architecture.model.config
    # Without `architectures`, a base is taken for the bare model, and may hold more than that.
    classes = model.base.config.get("architectures")
    is_other_class = architecture.name not in classes if classes else not architecture.is_bare
    vocabulary = getattr(settings.get_text_config(), "vocab_size", None)
    for name, wanted in architecture.misfits(model.tensors).items():
        if not is_resized(wanted, model.tensors[name].shape):
            continue
        rows = model.tensors[name].shape[0]
        if wanted[0] == vocabulary:
            config = _with_vocabulary(config, rows)
            _resize_logits_bias(model, rows)
        elif wanted[0] == settings.num_labels:
            labels = {str(i): f"LABEL_{i}" for i in range(rows)}
            config = config | {
                "id2label": labels,
                "label2id": {f"LABEL_{i}": i for i in range(rows)},
            }
            config.pop("num_labels", None)
    if is_other_class:
        config = config | {"architectures": [architecture.name]}
        note = f"It is written as a {architecture.name}."
        if "Classification" in architecture.name:
            note += (
                " An adapter does not record the names of labels or a pad_token_id: if training "
                "set them, set them in config.json."
            )
        model.notes.append(note)
    fitted = architecture if config == model.config else describe(config, model.tensors)
    model.config = config
    _check_fit(model, fitted, adapter)
    if fitted and is_other_class:
        _keep_its_tensors(model, fitted, adapter)


def _with_vocabulary(config: StateDict, size: int) -> StateDict:
    if not isinstance(config.get("text_config"), dict):
        return config | {"vocab_size": size}
    changed = config | {"text_config": config["text_config"] | {"vocab_size": size}}
    if "vocab_size" in config:
        changed["vocab_size"] = size
    return changed


def _resize_logits_bias(model: TrainedModel, size: int) -> None:
    """BART's buffer, which transformers pads with zeros and PEFT does not save."""
    if bias := model.tensors.get(LOGITS_BIAS):
        values = bias.read()[:, :size]
        model.tensors[LOGITS_BIAS] = LazyTensor.of(
            np.pad(values, [(0, 0), (0, size - values.size)])
        )
        model.left_out[LOGITS_BIAS] = Reason.BUFFER


def _check_fit(model: TrainedModel, architecture: Architecture | None, adapter: Adapter) -> None:
    if architecture is None:
        raise InputError(
            f"transformers cannot build the model that {adapter.path} makes of {model.base}: "
            f"{MERGE_IT_YOURSELF}"
        )
    for name, wanted in architecture.misfits(model.tensors).items():
        raise InputError(
            f"with the adapter in {adapter.path}, {name!r} has the shape "
            f"{model.tensors[name].shape} and needs {wanted}: it is for another base, or training "
            "resized a tensor that the adapter does not hold (save_embedding_layers=True saves it)"
        )


def _keep_its_tensors(model: TrainedModel, architecture: Architecture, adapter: Adapter) -> None:
    """The base's own head goes, and the new one must be whole."""
    if missing := architecture.missing(model.tensors):
        raise InputError(
            f"a {architecture.name} needs {abbreviate_names(missing)}, which neither {model.base} "
            f"nor {adapter.path} holds, so their random start is lost: list them in "
            "modules_to_save when training"
        )
    unused = [n for n in model.tensors if architecture.loaded_name(n) not in architecture.shapes]
    for name in unused:
        del model.tensors[name]


def check_named_base(base: Source, adapter: Adapter, tensor: str, notes: list[str]) -> None:
    """Two models of one architecture have the same shapes. `tensor` is one of the base's."""
    named, given = str(adapter.config.get("base_model_name_or_path") or ""), str(base)
    if not named:
        return
    if own := Path(named).is_dir() and read_folder(Path(named)):
        theirs = own.tensors.get(base_names([tensor], own.tensors)[tensor])
        ours = base.saved.tensors[tensor]
        if theirs is not None and theirs.shape == ours.shape:
            distance = np.linalg.norm(theirs.peek() - ours.peek())
            if distance <= _SAME_BASE * np.linalg.norm(ours.peek()):
                return
    # The whole name, since `X-Instruct` is not `X`.
    elif re.search(rf"(?i)(?<![a-z0-9]){re.escape(Path(named).name)}(?![\w.-])", given):
        return
    elif not (base.model_id and is_model_id(named)):
        notes.append(f"The adapter names its base {named}: check that {given} is that model.")
        return
    raise InputError(f"the adapter was trained on {named}, and not on {given}: give that base")
