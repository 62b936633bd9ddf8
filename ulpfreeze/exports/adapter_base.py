"""Finding the model class and config that an adapter was trained with.

An adapter's files name only a base model and, at most, a task.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.layouts import read_folder
from ulpfreeze.checkpoints.meta_model import HEADS
from ulpfreeze.checkpoints.pairs import base_names
from ulpfreeze.checkpoints.weights import is_model_id
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.exports.architecture import Architecture, build_architecture
from ulpfreeze.exports.lora import MERGE_WITH_PEFT, Adapter
from ulpfreeze.exports.model import LOGITS_BIAS, TrainedModel, is_resized
from ulpfreeze.exports.sources import Source
from ulpfreeze.stream.tensor_names import Reason
from ulpfreeze.support.arrays import LazyTensor, StateDict

_TASKS_WITH_NEW_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_SAME_BASE_TOLERANCE = 0.02  # a relative distance; more than a cast to bf16 causes


def find_trained_architecture(
    base: Source, config: StateDict, adapter: Adapter
) -> Architecture | None:
    """Return the likeliest class that has all of the adapter's tensors, or else the likeliest."""
    by_prefix, likeliest = base_names(adapter.names, base.checkpoint.tensors), None
    for architecture in filter(None, _candidate_architectures(base, config, adapter)):
        likeliest = likeliest or architecture
        # Names with a prefix come from a class with a head, which may be tied to the embedding.
        prefix_differs = any(architecture.with_prefix(name) != name for name in adapter.names)
        if architecture.is_headless and prefix_differs:
            continue
        if all(
            architecture.loaded_name(name) in architecture.shapes
            or architecture.loaded_name(by_prefix[name]) in architecture.shapes
            for name in adapter.names
        ):
            return architecture
    return likeliest


def _candidate_architectures(
    base: Source, config: StateDict, adapter: Adapter
) -> Iterator[Architecture | None]:
    """Yield the classes that the adapter may have been trained as, the likeliest first."""
    stored, task = base.checkpoint.tensors, str(adapter.config.get("task_type"))
    # PEFT has no task for multiple choice, so such models use SEQ_CLS.
    if task in _TASKS_WITH_NEW_HEAD and "MultipleChoice" not in str(config.get("architectures")):
        yield build_architecture(config, stored, HEADS[task])
    configs = [config]
    mapping = adapter.config.get("auto_mapping")  # PEFT saves the class if there is no task
    if isinstance(mapping, dict):
        named = config | {"architectures": [mapping.get("base_model_class")]}
        # An adapter with no head of its own also fits the base's class, which loses nothing.
        configs = [named, config] if adapter.saved_modules else [config, named]
    for candidate in configs:
        yield build_architecture(candidate, stored)
    if task in HEADS:
        yield build_architecture(config, stored, HEADS[task])


def update_config(model: TrainedModel, architecture: Architecture, adapter: Adapter) -> None:
    """Give the config the class, the vocabulary and the number of labels that were trained."""
    config, parsed_config = model.config, architecture.model.config
    # A base with no `architectures` is assumed to have no head, though its files may hold one.
    classes = model.base.config.get("architectures")
    is_other_class = architecture.name not in classes if classes else not architecture.is_headless
    vocabulary = getattr(parsed_config.get_text_config(), "vocab_size", None)
    for name, expected in architecture.shape_mismatches(model.tensors).items():
        if not is_resized(expected, model.tensors[name].shape):
            continue
        rows = model.tensors[name].shape[0]
        if expected[0] == vocabulary:
            config = _with_vocabulary(config, rows)
            _resize_logits_bias(model, rows)
        elif expected[0] == parsed_config.num_labels:
            labels = {str(i): f"LABEL_{i}" for i in range(rows)}
            config = config | {
                "id2label": labels,
                "label2id": {f"LABEL_{i}": i for i in range(rows)},
            }
            config.pop("num_labels", None)
    if is_other_class:
        config = config | {"architectures": [architecture.name]}
        note = f"The merged model is written as a {architecture.name}."
        if "Classification" in architecture.name:
            note += (
                " An adapter does not record label names or a pad_token_id: if training "
                "set them, set them in config.json."
            )
        model.notes.append(note)
    updated = architecture if config == model.config else build_architecture(config, model.tensors)
    model.config = config
    _check_shapes(model, updated, adapter)
    if updated and is_other_class:
        _drop_unused_tensors(model, updated, adapter)


def _with_vocabulary(config: StateDict, size: int) -> StateDict:
    if not isinstance(config.get("text_config"), dict):
        return config | {"vocab_size": size}
    changed = config | {"text_config": config["text_config"] | {"vocab_size": size}}
    if "vocab_size" in config:
        changed["vocab_size"] = size
    return changed


def _resize_logits_bias(model: TrainedModel, size: int) -> None:
    """Resize BART's buffer, which PEFT does not save, padding with zeros as transformers does."""
    if bias := model.tensors.get(LOGITS_BIAS):
        values = bias.read()[:, :size]
        model.tensors[LOGITS_BIAS] = LazyTensor.of(
            np.pad(values, [(0, 0), (0, size - values.size)])
        )
        model.left_out[LOGITS_BIAS] = Reason.BUFFER


def _check_shapes(model: TrainedModel, architecture: Architecture | None, adapter: Adapter) -> None:
    if architecture is None:
        raise InputError(
            f"transformers cannot build the model that results from merging {adapter.path} into "
            f"{model.base}: {MERGE_WITH_PEFT}"
        )
    for name, expected in architecture.shape_mismatches(model.tensors).items():
        raise InputError(
            f"with the adapter in {adapter.path}, {name!r} has the shape "
            f"{model.tensors[name].shape} and needs {expected}: it is for another base model, or "
            "training resized a tensor that the adapter does not hold (save_embedding_layers=True "
            "saves it)"
        )


def _drop_unused_tensors(model: TrainedModel, architecture: Architecture, adapter: Adapter) -> None:
    """Remove the base's own head, after checking that the new head is complete."""
    if missing := architecture.missing(model.tensors):
        raise InputError(
            f"a {architecture.name} needs {abbreviate_names(missing)}, which neither {model.base} "
            f"nor {adapter.path} holds. They were randomly initialized and never saved: list them "
            "in modules_to_save when training"
        )
    unused = [n for n in model.tensors if architecture.loaded_name(n) not in architecture.shapes]
    for name in unused:
        del model.tensors[name]


def check_base_matches(base: Source, adapter: Adapter, tensor_name: str, notes: list[str]) -> None:
    """Check `base` against the base model that the adapter's config names.

    Shapes cannot tell two models of one architecture apart. So if the named model is on disk, the
    two are compared on the base's tensor `tensor_name`, and otherwise by name. A certain mismatch
    raises InputError, and a possible one adds a note.
    """
    named, given = str(adapter.config.get("base_model_name_or_path") or ""), str(base)
    if not named:
        return
    on_disk = read_folder(Path(named)) if Path(named).is_dir() else None
    if on_disk:
        expected = on_disk.tensors.get(base_names([tensor_name], on_disk.tensors)[tensor_name])
        actual = base.checkpoint.tensors[tensor_name]
        if expected is not None and expected.shape == actual.shape:
            distance = np.linalg.norm(expected.peek() - actual.peek())
            if distance <= _SAME_BASE_TOLERANCE * np.linalg.norm(actual.peek()):
                return
    # Match the whole name, since `X-Instruct` is not `X`.
    elif re.search(rf"(?i)(?<![a-z0-9]){re.escape(Path(named).name)}(?![\w.-])", given):
        return
    elif not (base.model_id and is_model_id(named)):
        notes.append(f"The adapter was trained on {named}: check that {given} is that model.")
        return
    raise InputError(
        f"the adapter was trained on {named}, not on {given}: give {named} as the base model"
    )
