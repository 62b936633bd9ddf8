"""A PEFT LoRA adapter's files, and the product of its matrices as PEFT 0.22 works it out."""

import math
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.exports.sources import ADAPTER_CONFIG, Source
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict, as_number
from ulpfreeze.support.files import as_input_error, read_json

_MATRIX = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")
_OTHER_KINDS = (
    "lora_bias",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "layer_replication",
)
# PEFT turns its variants on with keys of this form, so one that is unknown here is refused too.
_VARIANT = re.compile(r"use_.*|.*_config")
_NO_VARIANT = re.compile(r"use_rslora|(megatron|runtime|loftq|eva|corda|astra|lora_ga)_config")
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base
MERGE_IT_YOURSELF = "merge it in float32 with PEFT's merge_and_unload(), and give that model"


@dataclass
class Pair:
    a: LazyTensor
    b: LazyTensor
    scaling: float
    is_embedding: bool

    @property
    def shape(self) -> Shape:
        return self.b.shape[0], *self.a.shape[1:]

    def added_to(self, weight: LazyTensor, transposed: bool) -> LazyTensor:
        return LazyTensor(weight.shape, "float32", partial(self._sum, weight, transposed))

    def _sum(self, weight: LazyTensor, transposed: bool) -> np.ndarray:
        # In NumPy, since importing torch would double the memory of an export.
        a, b = (matrix.read().reshape(matrix.shape[0], -1) for matrix in (self.a, self.b))
        delta = np.matmul(b, a, dtype=np.float32).reshape(self.shape)
        delta *= self.scaling
        return np.add(weight.read(), delta.T if transposed else delta, dtype=np.float32, order="C")


@dataclass
class Adapter:
    """Its tensors are by the name of the weight in the loaded model."""

    path: Path
    config: StateDict
    pairs: dict[str, Pair] = field(default_factory=dict)
    # modules_to_save. PEFT trains a copy of such a module, which is tied to nothing.
    copies: dict[str, LazyTensor] = field(default_factory=dict)
    # The model's own tensors, with their ties: trained biases, and embeddings that PEFT saves too.
    originals: dict[str, LazyTensor] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.pairs, *self.copies, *self.originals]))


def check_kind(path: Path) -> None:
    """Refuse by name an adapter that is not a plain LoRA."""
    config = read_json(path / ADAPTER_CONFIG)
    variants = [key for key in config if _VARIANT.fullmatch(key) and not _NO_VARIANT.fullmatch(key)]
    kinds = [f"`{key}`" for key in (*variants, *_OTHER_KINDS) if config.get(key)]
    if config.get("target_parameters"):  # PEFT also sets it by itself
        kinds.append("`target_parameters` (a LoRA on fused experts)")
    if config.get("peft_type") != "LORA":
        kinds.insert(0, f"`peft_type: {config.get('peft_type')}`")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        kinds.append(f"`init_lora_weights: {start}`")
    if kinds:
        raise _other_kind(path, kinds[0])


def _other_kind(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path} is an adapter with {kind}, and only plain LoRA is merged: {MERGE_IT_YOURSELF}"
    )


def read_adapter(source: Source) -> Adapter:
    path = source.folders[0]
    check_kind(path)
    adapter = Adapter(path, read_json(path / ADAPTER_CONFIG))
    matrices: dict[str, dict[str, LazyTensor]] = {}
    embeddings = set()
    with as_input_error(path / ADAPTER_CONFIG):
        for key, tensor in source.saved.tensors.items():
            key = key.removeprefix("base_model.model.")
            name = _WRAPPED.sub("", key)
            if parts := _MATRIX.fullmatch(name):
                matrices.setdefault(parts[1], {})[parts[3]] = tensor
                if parts[2]:
                    embeddings.add(parts[1])
            elif ".lora_" in name:
                raise _other_kind(path, f"the tensor {name!r}")
            elif ".original_module." not in key and _is_copied(name, adapter.config):
                adapter.copies[name] = tensor
            else:
                adapter.originals[name] = tensor
        for module, pair in matrices.items():
            adapter.pairs[f"{module}.weight"] = _pair(module, pair, adapter, module in embeddings)
    return adapter


def _is_copied(name: str, config: StateDict) -> bool:
    """PEFT copies each module whose name ends with an entry of `modules_to_save`."""
    return any(f"{module}." in name for module in config.get("modules_to_save") or ())


def _pair(module: str, matrices: dict[str, LazyTensor], adapter: Adapter, embedding: bool) -> Pair:
    a, b, config = matrices.get("A"), matrices.get("B"), adapter.config
    if not (a and b and len(a.shape) == len(b.shape) > 1 and b.size == b.shape[0] * a.shape[0]):
        raise _other_kind(adapter.path, f"no pair of matrices for {module!r}")
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    if (alpha := as_number(next(alphas, config.get("lora_alpha", 8)))) is None:
        raise ValueError("lora_alpha is no number")
    rank = a.shape[0]
    return Pair(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), embedding)
