"""What each tensor is in its model, as far as names and sizes tell."""

import functools
import re
from collections.abc import Iterable, Mapping
from enum import StrEnum

from ulpfreeze.stream.tensor_names import family


class Kind(StrEnum):
    EMBEDDINGS = "embeddings"  # and the output layer over a vocabulary
    ATTENTION = "attention"
    MLP = "MLP"
    NORMS = "norms"  # their gains
    BIASES = "biases"
    ADAPTERS = "adapters"
    OTHER = "other"


# The first that matches decides: a name holds those of the modules around it too.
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
        # In a Sequential, a norm has only a number for a name, but a bias of its own size.
        has_twin = name.endswith("weight") and sizes.get(name[:-6] + "bias") == size > 1
        kinds[name] = Kind.NORMS if has_twin and kind is not Kind.ADAPTERS else kind
    return kinds


def in_layer_order(names: Iterable[str]) -> list[str]:
    """With each numbered list of modules counting up, where a file had them in another order."""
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
