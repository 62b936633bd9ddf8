"""The trained model to cast: its tensors, their originals in the base, and their ties."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ulpfreeze.checkpoints.files.tensor import bits_dtype
from ulpfreeze.errors import abbreviate_names
from ulpfreeze.exports.architecture import Architecture
from ulpfreeze.exports.sources import Source
from ulpfreeze.support.arrays import FLOATS, LazyTensor, Shape, StateDict, identical

LOGITS_BIAS = "final_logits_bias"  # in BART and similar models; its last axis is the vocabulary
TIE_KEY = "tie_word_embeddings"


@dataclass
class TrainedModel:
    base: Source
    # All that is written, under the base's names where it has them. Tied names share one object.
    tensors: dict[str, LazyTensor]
    config: StateDict
    architecture: Architecture | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # as `Checkpoint.left_out`
    # A tied name that the base does not store -> the name under which it stores that tensor.
    untied_from: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # a name here -> its name in the file
    notes: list[str] = field(default_factory=list)

    def base_tensor(self, name: str) -> LazyTensor | None:
        """Return the tensor as it was before training, or None if it is new."""
        return self.base.checkpoint.tensors.get(self.untied_from.get(name, name))

    def changed_tensors(self) -> list[LazyTensor]:
        """Return the floating-point tensors that are new, or differ from the base in a sample."""
        changed = []
        for name, tensor in self.tensors.items():
            if tensor.dtype not in FLOATS:
                continue
            base = self.base_tensor(name)
            if base is None or not np.array_equal(base.peek(), tensor.peek()):
                changed.append(tensor)
        return changed

    def kept_in_fp32(self, dtype: str) -> set[str]:
        """Return the names of the tensors that are not rounded in a model of `dtype`.

        The base stores those in higher precision than most of its matrices, or transformers keeps
        them in fp32.
        """
        weights = self.base.checkpoint.weights.values()
        matrices = [tensor for tensor in weights if len(tensor.shape) > 1] or weights
        counts = Counter(_item_size(tensor) for tensor in matrices)
        commonest_size = min(counts, key=lambda size: (-counts[size], size))
        kept = set()
        for name, tensor in self.tensors.items():
            base = self.base_tensor(name)
            more_precise = base is not None and _item_size(base) > commonest_size
            needs_fp32 = self.architecture is not None and self.architecture.needs_fp32(name, dtype)
            if tensor.dtype in FLOATS and (more_precise or needs_fp32):
                kept.add(name)
        return kept


def _item_size(tensor: LazyTensor) -> int:
    return bits_dtype(tensor.dtype).itemsize


def is_resized(before: Shape, after: Shape) -> bool:
    """True if only the number of rows differs, as with added tokens or another number of labels."""
    return before != after and len(before) == len(after) and before[1:] == after[1:]


def vocabulary_size(config: StateDict) -> object:
    return (config.get("text_config") or config).get("vocab_size")


def with_setting(config: StateDict, key: str, value: object) -> StateDict:
    """Return a copy with `key` replaced wherever the config or a sub-config already has it."""
    changed = {
        name: with_setting(entry, key, value) if isinstance(entry, dict) else entry
        for name, entry in config.items()
    }
    if key in config:
        changed[key] = value
    return changed


def tie_groups(
    base: Source, config: StateDict, architecture: Architecture | None
) -> list[list[str]]:
    """Return each group of names that were one tensor when the base was loaded with `config`."""
    if architecture is None:
        by_owner: dict[str, list[str]] = {}
        if config.get(TIE_KEY) is not False:
            for name, owner in base.ties.items():
                by_owner.setdefault(owner, [owner]).append(name)
        return list(by_owner.values())
    # transformers does not tie a tensor that the file stores with other values, as FLAN-T5's head.
    tensors, groups = base.checkpoint.tensors, []
    for group in architecture.tie_groups():
        first = next((tensors[name] for name in group if name in tensors), None)
        if first is not None:
            groups.append([name for name in group if identical(tensors.get(name, first), first)])
    return groups


def record_tie_origins(model: TrainedModel, groups: list[list[str]]) -> None:
    """Record that a tied name which the base does not store began as the one that it stores."""
    for group in groups:
        stored = [name for name in group if name in model.base.checkpoint.tensors]
        if stored:
            model.untied_from |= {name: stored[0] for name in group if name not in stored}


def resolve_ties(model: TrainedModel, groups: list[list[str]]) -> None:
    """Keep as one tensor each tie that training kept, and write separately those that it broke.

    A name that `model.tensors` lacks has the value of the first name of its group that is there.
    """
    groups = [group for group in groups if any(name in model.tensors for name in group)]
    broken = []
    for group in groups:
        if _deduplicate(model.tensors, group) > 1:
            broken.append(group)
    # In T5 and similar models the setting also scales the decoder's output, so it must not change.
    untie = bool(broken) and not model.config.get("is_encoder_decoder")
    for group in groups:
        if not untie and group not in broken:
            stored = [name for name in group if name in model.base.checkpoint.tensors] or group[:1]
            for name in set(group) - set(stored):
                del model.tensors[name]
    if not broken or "model_type" not in model.config:
        return
    names = abbreviate_names([name for group in broken for name in group], 4)
    note = f"Training untied {names}, so they are written as separate tensors"
    if untie:
        model.config = with_setting(model.config, TIE_KEY, False) | {TIE_KEY: False}
        model.notes.append(f"{note}, and the config has {TIE_KEY}: false.")
    else:
        model.notes.append(
            f"{note}. An encoder-decoder's config cannot express that. transformers 5 loads them "
            "correctly, but a loader that ties them again gives a different model."
        )


def _deduplicate(tensors: dict[str, LazyTensor], group: list[str]) -> int:
    """Give each name a tensor, and equal ones the same object. Return the number of objects."""
    first = next(tensors[name] for name in group if name in tensors)
    distinct = [first]
    for name in group:
        tensor = tensors.get(name, first)
        equal = next((other for other in distinct if identical(tensor, other)), None)
        if equal is None:
            distinct.append(tensor)
        tensors[name] = equal or tensor
    return len(distinct)
