"""A PEFT LoRA adapter, merged into its base in float32 as PEFT 0.22 merges it."""

import math
import re
from functools import partial
from pathlib import Path

import numpy as np

from ulpfreeze.checkpoints.checkpoint import Checkpoint
from ulpfreeze.checkpoints.layouts import folder, read_file, read_folder
from ulpfreeze.checkpoints.pairs import base_names
from ulpfreeze.checkpoints.weights import is_model_id
from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.support.arrays import LazyTensor, StateDict, as_number
from ulpfreeze.support.files import as_input_error, read_json

CONFIG = "adapter_config.json"
_MATRIX = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")
_OTHER_KINDS = (
    *("use_dora", "use_qalora", "lora_bias", "target_parameters", "trainable_token_indices"),
    *("alora_invocation_tokens", "layer_replication", "arrow_config", "use_bdlora"),
)
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base
_SAME_BASE = 0.02  # of the weights' size: more than a cast to bf16 makes them differ


def merged_tensors(base: Checkpoint, path: Path, notes: list[str]) -> dict[str, LazyTensor]:
    """Those that the adapter in the folder `path` changes, under the base's names."""
    config = read_json(path / CONFIG)
    _check_kind(path, config)
    if (file := folder.weights_file(path)) is None:
        raise InputError(f"{path} has no adapter_model.safetensors: copy the whole adapter")
    matrices: dict[str, dict[str, LazyTensor]] = {}
    whole, embeddings = {}, set()
    for name, tensor in read_file(file).tensors.items():
        name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if parts := _MATRIX.fullmatch(name):
            matrices.setdefault(f"{parts[1]}.weight", {})[parts[3]] = tensor
            embeddings |= {f"{parts[1]}.weight"} if parts[2] else set()
        else:  # modules_to_save, and biases
            whole[name] = tensor
    names = base_names([*matrices, *whole], base.tensors)
    if absent := [name for name in names if names[name] not in base.weights]:
        raise InputError(
            f"{base.path} has no weights of its own for {abbreviate_names(absent)}, which the "
            f"adapter in {path} changes: it is for another base, or those are tied"
        )
    tensors = {names[name]: tensor for name, tensor in whole.items()}
    for name, pair in matrices.items():
        weight = tensors.get(names[name], base.weights[names[name]])
        with as_input_error(path / CONFIG):
            tensors[names[name]] = _merged(name, weight, pair, config, name in embeddings)
    for name, tensor in tensors.items():
        if tensor.shape != base.weights[name].shape:
            raise InputError(
                f"the adapter in {path} gives {name!r} the shape {tensor.shape}, and {base.path} "
                f"has {base.weights[name].shape}: it is for another base"
            )
    _check_base(base, str(config.get("base_model_name_or_path") or ""), next(iter(tensors)), notes)
    return tensors


def _check_kind(path: Path, config: StateDict) -> None:
    kinds = [f"`{key}`" for key in _OTHER_KINDS if config.get(key)]
    kinds += [str(config.get("peft_type"))] * (config.get("peft_type") != "LORA")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        kinds.append(f"`init_lora_weights: {start}`")
    if kinds:
        raise InputError(
            f"{path} is an adapter with {kinds[0]}, and only plain LoRA is merged: merge it in "
            "float32 with PEFT's merge_and_unload(), and give that model"
        )


def _merged(
    name: str, weight: LazyTensor, pair: dict[str, LazyTensor], config: StateDict, embedding: bool
) -> LazyTensor:
    a, b = pair.get("A"), pair.get("B")
    if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]):
        raise InputError(
            f"the adapter of {name!r} is no pair of matrices, and only those are merged"
        )
    module, rank = name.removesuffix(".weight"), a.shape[0]
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    if (alpha := as_number(next(alphas, config.get("lora_alpha", 8)))) is None:
        raise ValueError("lora_alpha is no number")
    scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    shape = b.shape[0], a.shape[1]
    # The flag is one for all layers, so a shape that is not square knows better.
    flipped = config.get("fan_in_fan_out") if shape[0] == shape[1] else weight.shape == shape[::-1]
    transposed = bool(embedding or flipped)
    read = partial(_sum, weight, a, b, scaling, transposed)
    return LazyTensor(shape[::-1] if transposed else shape, "float32", read)


def _sum(
    weight: LazyTensor, a: LazyTensor, b: LazyTensor, scaling: float, transposed: bool
) -> np.ndarray:
    import torch  # its own product, since another library's may differ in the last bit

    delta = (torch.tensor(b.read()).float() @ torch.tensor(a.read()).float()).mul_(scaling).numpy()
    return np.add(weight.read(), delta.T if transposed else delta, dtype=np.float32, order="C")


def _check_base(base: Checkpoint, named: str, tensor: str, notes: list[str]) -> None:
    """Two models of one architecture have the same shapes."""
    given = str(base.path)
    if own := Path(named).is_dir() and named and read_folder(Path(named)):
        theirs = own.tensors.get(base_names([tensor], own.tensors)[tensor])
        ours = base.weights[tensor]
        same = theirs is not None and theirs.shape == ours.shape
        differs = (
            not same
            or theirs is None
            or (
                np.linalg.norm(theirs.peek() - ours.peek())
                > _SAME_BASE * np.linalg.norm(ours.peek())
            )
        )
    else:
        other = bool(named) and Path(named).name.lower() not in given.lower()
        differs = other and is_model_id(given) and is_model_id(named)
        notes += [f"The adapter names its base {named}: check that {given} is that model."] * other
    if differs:
        raise InputError(f"the adapter was trained on {named}, and not on {given}: give that base")
