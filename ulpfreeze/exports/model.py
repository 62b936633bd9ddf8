"""The trained model that is to be cast, and how its tensors stand to the base's."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ulpfreeze.checkpoints.files.tensor import bits_dtype
from ulpfreeze.exports.architecture import Architecture
from ulpfreeze.exports.sources import Source
from ulpfreeze.support.arrays import FLOATS, LazyTensor, Shape, StateDict

LOGITS_BIAS = "final_logits_bias"  # of BART and its like: the vocabulary is its last axis


@dataclass
class TrainedModel:
    base: Source
    # All that is written, under the base's names where it has them. Tied names share one object.
    tensors: dict[str, LazyTensor]
    config: StateDict
    architecture: Architecture | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # as `Checkpoint.left_out`
    untied_from: dict[str, str] = field(default_factory=dict)  # a new name -> the base's tensor
    renamed: dict[str, str] = field(default_factory=dict)  # where the file needs another name
    notes: list[str] = field(default_factory=list)

    def start(self, name: str) -> LazyTensor | None:
        """What the tensor was before training; None for a new one."""
        return self.base.saved.tensors.get(self.untied_from.get(name, name))

    def changed(self) -> list[LazyTensor]:
        """The floating-point tensors that are new, or differ from their start in a sample."""
        changed = []
        for name, tensor in self.tensors.items():
            start = self.start(name)
            if tensor.dtype in FLOATS and not (
                start and np.array_equal(start.peek(), tensor.peek())
            ):
                changed.append(tensor)
        return changed

    def kept_wide(self, dtype: str) -> set[str]:
        """The tensors that are not rounded in a model of `dtype`.

        Those are wider in the base than most of its matrices, or transformers keeps them in fp32.
        """
        weights = self.base.saved.weights.values()
        matrices = [tensor for tensor in weights if len(tensor.shape) > 1] or weights
        widths = Counter(_width(tensor) for tensor in matrices)
        usual = min(widths, key=lambda width: (-widths[width], width))
        kept = set()
        for name, tensor in self.tensors.items():
            start = self.start(name)
            wider = start is not None and _width(start) > usual
            needed = self.architecture is not None and self.architecture.needs_fp32(name, dtype)
            if tensor.dtype in FLOATS and (wider or needed):
                kept.add(name)
        return kept


def _width(tensor: LazyTensor) -> int:
    return bits_dtype(tensor.dtype).itemsize


def is_resized(before: Shape, after: Shape) -> bool:
    """True if only the number of rows differs, as for added tokens or other labels."""
    return before != after and len(before) == len(after) and before[1:] == after[1:]


def vocabulary_size(config: StateDict) -> object:
    return (config.get("text_config") or config).get("vocab_size")


def with_setting(config: StateDict, key: str, value: object) -> StateDict:
    """With `key` set in the config and its sub-configs, wherever it is there already."""
    changed = {
        name: with_setting(part, key, value) if isinstance(part, dict) else part
        for name, part in config.items()
    }
    if key in config:
        changed[key] = value
    return changed
