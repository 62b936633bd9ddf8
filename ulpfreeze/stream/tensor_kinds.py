"""Classify tensors as attention, MLP, norms and so on, from their names and sizes."""

import functools
import re
from collections.abc import Iterable, Mapping
from enum import StrEnum

from ulpfreeze.stream.tensor_names import family


class Kind(StrEnum):
    EMBEDDINGS = "embeddings"  # and the output layer over a vocabulary
    ATTENTION = "attention"
    MLP = "MLP"
    NORMS = "norms"  # norm weights; their biases are BIASES
    BIASES = "biases"
    ADAPTERS = "adapters"
    OTHER = "other"


# The first match decides, because a tensor's name also holds the names of its parent modules.
_PATTERNS = {
    Kind.ADAPTERS: r"lora_|adapter|ia3_|prompt_e",
    Kind.BIASES: r"(bias|bias_[ih]h_l\w+|\.beta)$",
    Kind.NORMS: r"(norm\w*|(^|[._])(ln|bn|gn)(\d+|_\w+)?)(\.\d+)?\.(weight|scale|g)$|gamma$",
    Kind.ATTENTION: r"att(n|ention)|qkv|[qkvo]_proj|\.(w[qkvo]|mix)\.",
    Kind.MLP: r"mlp|ffn|feed_?forward|expert|densereludense|intermediate|\d\.output\.dense"
    r"|\.(fc[12]|linear[12]|up|down|gate)(_proj)?\.",
    Kind.EMBEDDINGS: r"emb|wte|wpe|(^|\.)(shared|tokens|positions)\.|lm_head",
}
_COMPILED = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in _PATTERNS.items()}


@functools.lru_cache(4096)
def _by_name(name: str) -> Kind:
    return next((kind for kind, p in _COMPILED.items() if p.search(name)), Kind.OTHER)


def kinds_of(sizes: Mapping[str, int]) -> dict[str, Kind]:
    kinds = {}
    for name, size in sizes.items():
        kind = _by_name(family(name))
        # In a Sequential, a norm's name is only a number, but its bias is as large as its weight.
        has_equal_bias = name.endswith("weight") and sizes.get(name[:-6] + "bias") == size > 1
        kinds[name] = Kind.NORMS if has_equal_bias and kind is not Kind.ADAPTERS else kind
    return kinds


def in_layer_order(names: Iterable[str]) -> list[str]:
    """Sort names so that numbered modules count up (2 before 10), and keep the order otherwise."""
    ranks: dict[tuple[str, ...], int] = {}

    def key(name: str) -> list[tuple[bool, int]]:
        parts = tuple(name.split("."))
        return [
            (True, int(part))
            if part.isascii() and part.isdigit() and len(part) < 10
            else (False, ranks.setdefault(parts[: i + 1], len(ranks)))
            for i, part in enumerate(parts)
        ]

    return sorted(names, key=key)
