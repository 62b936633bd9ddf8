"""Reading a PEFT LoRA adapter, and adding its matrices' product to a weight as PEFT 0.22 does."""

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
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")
_UNSUPPORTED_KEYS = (
    "lora_bias",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "layer_replication",
)
# PEFT turns its variants on with keys of this form, so one that is unknown here is refused too.
_VARIANT_KEY = re.compile(r"use_.*|.*_config")
_HARMLESS_KEY = re.compile(r"use_rslora|(megatron|runtime|loftq|eva|corda|astra|lora_ga)_config")
# Every other initialization changes the base's weights.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")
MERGE_WITH_PEFT = "merge it in float32 with PEFT's merge_and_unload(), and export that model"


@dataclass
class LoraMatrices:
    a: LazyTensor
    b: LazyTensor
    scaling: float
    is_embedding: bool

    @property
    def shape(self) -> Shape:
        return self.b.shape[0], *self.a.shape[1:]

    def added_to(self, weight: LazyTensor, transposed: bool) -> LazyTensor:
        return LazyTensor(weight.shape, "float32", partial(self._merge, weight, transposed))

    def _merge(self, weight: LazyTensor, transposed: bool) -> np.ndarray:
        # In NumPy, since importing torch would double the memory of an export.
        a, b = (matrix.read().reshape(matrix.shape[0], -1) for matrix in (self.a, self.b))
        delta = np.matmul(b, a, dtype=np.float32).reshape(self.shape)
        delta *= self.scaling
        return np.add(weight.read(), delta.T if transposed else delta, dtype=np.float32, order="C")


@dataclass
class Adapter:
    """An adapter's tensors, keyed by the name of the weight in the loaded model."""

    path: Path
    config: StateDict
    loras: dict[str, LoraMatrices] = field(default_factory=dict)
    # From modules_to_save. PEFT trains a copy of such a module, which is tied to nothing.
    saved_modules: dict[str, LazyTensor] = field(default_factory=dict)
    # The model's own tensors, which keep their ties: trained biases, and saved embeddings.
    originals: dict[str, LazyTensor] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.loras, *self.saved_modules, *self.originals]))


def check_plain_lora(path: Path) -> None:
    """Raise an InputError that names the feature, if the adapter is not a plain LoRA."""
    config = read_json(path / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise _unsupported(path, f"`peft_type: {config.get('peft_type')}`")
    variants = [k for k in config if _VARIANT_KEY.fullmatch(k) and not _HARMLESS_KEY.fullmatch(k)]
    for key in (*variants, *_UNSUPPORTED_KEYS):
        if config.get(key):
            raise _unsupported(path, f"`{key}`")
    if config.get("target_parameters"):  # PEFT may set this without being asked
        raise _unsupported(path, "`target_parameters` (a LoRA on fused experts)")
    init = config.get("init_lora_weights")
    if init not in _PLAIN_INITS:
        raise _unsupported(path, f"`init_lora_weights: {init}`")


def _unsupported(path: Path, feature: str) -> InputError:
    return InputError(
        f"{path} is an adapter with {feature}, and only plain LoRA can be merged here: "
        f"{MERGE_WITH_PEFT}"
    )


def read_adapter(source: Source) -> Adapter:
    path = source.folders[0]
    check_plain_lora(path)
    adapter = Adapter(path, read_json(path / ADAPTER_CONFIG))
    matrices: dict[str, dict[str, LazyTensor]] = {}
    embeddings = set()
    with as_input_error(path / ADAPTER_CONFIG):
        for key, tensor in source.checkpoint.tensors.items():
            key = key.removeprefix("base_model.model.")
            name = _PEFT_WRAPPER.sub("", key)
            if match := _MATRIX.fullmatch(name):
                module, is_embedding, a_or_b = match.groups()
                matrices.setdefault(module, {})[a_or_b] = tensor
                if is_embedding:
                    embeddings.add(module)
            elif ".lora_" in name:
                raise _unsupported(path, f"the tensor {name!r}")
            elif ".original_module." not in key and _is_in_modules_to_save(name, adapter.config):
                adapter.saved_modules[name] = tensor
            else:
                adapter.originals[name] = tensor
        for module, pair in matrices.items():
            adapter.loras[f"{module}.weight"] = _lora_matrices(
                module, pair, adapter, module in embeddings
            )
    return adapter


def _is_in_modules_to_save(name: str, config: StateDict) -> bool:
    """PEFT copies each module whose name ends with an entry of `modules_to_save`."""
    return any(f"{module}." in name for module in config.get("modules_to_save") or ())


def _lora_matrices(
    module: str, matrices: dict[str, LazyTensor], adapter: Adapter, is_embedding: bool
) -> LoraMatrices:
    a, b, config = matrices.get("A"), matrices.get("B"), adapter.config
    if not (a and b and len(a.shape) == len(b.shape) > 1 and b.size == b.shape[0] * a.shape[0]):
        raise _unsupported(adapter.path, f"no matching A and B matrices for {module!r}")
    patterns = (config.get("alpha_pattern") or {}).items()
    overrides = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = as_number(next(overrides, config.get("lora_alpha", 8)))
    if alpha is None:
        raise ValueError("lora_alpha is not a number")
    rank = a.shape[0]
    scaling = alpha / math.sqrt(rank) if config.get("use_rslora") else alpha / rank
    return LoraMatrices(a, b, scaling, is_embedding)
