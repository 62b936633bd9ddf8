"""Find the tensors of a state dict that are not weights to count.

They are buffers, tied copies, weight averages, optimizer state, and quantized codes and scales.
"""

import functools
import re
from collections.abc import Mapping

import numpy as np

from ulpfreeze.errors import InputError, abbreviate_names
from ulpfreeze.stream.tensor_names import Reason, family, find_ties
from ulpfreeze.support.arrays import FLOATS, LazyTensor, identical

_BUFFER = re.compile(
    r"(^|\.)(running_mean|running_var|(original_)?inv_freq|masked_bias|position_ids|tril"
    r"|(cos|sin)_cached|freqs_(cis|cos|sin)|(causal|attn|attention)_mask)$"
    r"|(^|\.)batch_stats\."  # Flax's
)

_MAYBE_MASK = re.compile(r"(^|\.)(mask|(attn|attention)\.bias)$")

_EMBEDDING = re.compile(r"shared|emb|wte|tok|^encoder\.weight")

_HEAD = re.compile(r"head|output|embed_out|(decoder|out|proj|fc)\.(weight|bias)|predictions\.bias")

AVERAGE = re.compile(r"(?i)(?<![a-z])(ema|swa|shadow_params|averaged_model|polyak)(?![a-z])")
_OPTIMIZER_STATE = re.compile(
    r"^(chained_\d+\.)?(optimizers?|optim|opt_state|optimizer_states?)[./]"
    r"|[./](exp_avg(_sq)?|max_exp_avg_sq|momentum_buffer|square_avg)$"
)
# The scales of DeepSeek, compressed-tensors, ComfyUI, bitsandbytes, GPTQ, AWQ and MLX, and the
# gpt-oss models.
_SCALE = re.compile(
    r"(.*?)\.?(?:weight_(?:global_)?scale(?:_inv|_2)?|scale_weight|(?:input|activation)_scale"
    r"|weight\.(?:nested_)?(?:absmax|quant_map)|SCB)"
)
_MAYBE_SCALE = re.compile(r"(.*)[._](?:scales?|biases|zeros?)")
_CODE_SUFFIXES = (".weight", ".qweight", ".weight_packed", "_blocks")
_UNQUANTIZED_DTYPES = ("float64", "float32", "float16", "bfloat16")
_ADAPTER = re.compile(r"(?i)lora_|adapter")


def leave_out_non_weights(
    tensors: Mapping[str, LazyTensor], left_out: dict[str, str]
) -> dict[str, str]:
    """Add each tensor that is not a weight to `left_out`, with its reason.

    Returns the ties, as a map from each tied name to the name that is counted.
    """
    candidates = [name for name in tensors if _matches_any_pattern(family(name))]
    left_out |= {
        n: Reason.NOT_FLOAT.format(t.dtype) for n, t in tensors.items() if t.dtype not in FLOATS
    }
    for name in candidates:
        if (tensor := tensors[name]).dtype not in FLOATS:
            continue
        if _BUFFER.search(name) or (_MAYBE_MASK.search(name) and _is_mask(tensor)):
            left_out[name] = Reason.BUFFER
        elif _OPTIMIZER_STATE.search(name):
            left_out[name] = Reason.OPTIMIZER_STATE
    left_out |= dict.fromkeys(sorted(_average_names(tensors, candidates)), Reason.AVERAGE)
    left_out |= dict.fromkeys(sorted(_quantized_names(tensors, candidates)), Reason.QUANTIZED)
    ties = find_ties({name: t.storage for name, t in tensors.items() if name not in left_out})
    untied = {n: tensors[n] for n in candidates if n not in left_out and n not in ties}
    ties |= _copied_embeddings(untied)
    ties = {name: ties.get(owner, owner) for name, owner in ties.items()}
    left_out |= {name: Reason.TIED.format(owner) for name, owner in ties.items()}
    return ties


@functools.lru_cache(4096)
def _matches_any_pattern(name: str) -> bool:
    """Return True if any rule here could apply. It skips tens of thousands of experts cheaply."""
    patterns = (
        _BUFFER,
        _MAYBE_MASK,
        _OPTIMIZER_STATE,
        AVERAGE,
        _SCALE,
        _MAYBE_SCALE,
        _EMBEDDING,
        _HEAD,
    )
    return any(pattern.search(name) for pattern in patterns)


def _copied_embeddings(tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Find tied embeddings in files that store both copies.

    Cloned layers are equal too, so only a head or an embedding can be tied to an embedding.
    """
    shapes = {tensor.shape for name, tensor in tensors.items() if _EMBEDDING.search(name)}
    named = [
        name
        for name, tensor in tensors.items()
        if tensor.shape in shapes and (_EMBEDDING.search(name) or _HEAD.search(name))
    ]
    fingerprints = {}
    for name in sorted(named, key=lambda name: bool(_HEAD.search(name))):  # embeddings first
        if len(tensors[name].shape) == 2:
            values = tensors[name].peek(256)
            if np.unique(values).size > 2:
                fingerprints[name] = tensors[name].shape, values.tobytes()
    return {
        name: owner
        for name, owner in find_ties(fingerprints).items()
        if _EMBEDDING.search(owner) and identical(tensors[owner], tensors[name])
    }


def _is_mask(tensor: LazyTensor) -> bool:
    values = tensor.peek()
    return len(tensor.shape) > 1 and bool((np.isin(values, (0, 1)) | (values <= -1e4)).all())


def _average_names(tensors: Mapping[str, LazyTensor], names: list[str]) -> list[str]:
    """Find weight averages, such as an EMA copy of the model.

    Some real layers are called EMA too. So the word must be in the first two parts of the name, and
    the tensor must have the shape of another tensor.
    """
    named = {name for name in names if AVERAGE.search(".".join(name.split(".")[:2]))}
    shapes = {tensor.shape for name, tensor in tensors.items() if name not in named}
    return [name for name in named if not shapes or tensors[name].shape in (*shapes, ())]


def _quantized_names(tensors: Mapping[str, LazyTensor], names: list[str]) -> set[str]:
    """Find quantization scales, and the codes that they belong to."""
    found = set()
    for name in names:
        if scale := _SCALE.fullmatch(name) or _MAYBE_SCALE.fullmatch(name):
            siblings = ((scale[1] + suffix).lstrip(".") for suffix in _CODE_SUFFIXES)
            codes = [
                n for n in siblings if n in tensors and tensors[n].dtype not in _UNQUANTIZED_DTYPES
            ]
            if codes:
                found |= {name, *codes}
    return found


def refuse_quantized(
    where: object, tensors: Mapping[str, LazyTensor], left_out: dict[str, str]
) -> None:
    """Refuse a quantized model, unless it is only the base under adapters that train."""
    names = [name for name, why in left_out.items() if why is Reason.QUANTIZED]
    if names and not any(map(_ADAPTER.search, tensors)):
        raise quantized_error(where, abbreviate_names(sorted(names)))


def quantized_error(where: object, evidence: str) -> InputError:
    return InputError(
        f"{where} is a quantized model ({evidence}), which holds quantized codes in place of "
        "weights: give the model that it was made from, or save it dequantized"
    )
