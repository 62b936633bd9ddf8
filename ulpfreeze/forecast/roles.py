"""The tensors whose gradients are not dense noise, as far as names and shapes tell."""

import re
from enum import Enum, auto

from ulpfreeze.forecast import constants as tuned
from ulpfreeze.support.arrays import Shape

_HEAD = re.compile(r"head|output|embed_out|decoder\.weight")
_EMBEDDING = re.compile(r"shared|emb|wte|tok")
_TRANSFORMER = re.compile(r"(?i)att(n|ention)|qkv|query|[qv]_proj|in_proj|transformer")
_ADAPTER = re.compile(r"(?i)lora_(embedding_)?[ab]\b")
_STARTS_AT_ZERO = re.compile(r"(?i)lora_(b|embedding_a)\b")
_OTHER_TASK = re.compile(r"classifier|pooler|score|qa_outputs")


class Role(Enum):
    HEAD = auto()  # an output matrix with a row for each token, tied to the input embedding or not
    INPUT = auto()  # a token embedding that is only an input
    ADAPTER = auto()  # a LoRA matrix, whose gradients are steady
    NO_ATTENTION = auto()  # any tensor of a model without attention, which tends to have dead ReLUs


def roles_of(shapes: dict[str, Shape]) -> dict[str, Role]:
    roles = {}
    if not any(map(_TRANSFORMER.search, shapes)):
        roles = dict.fromkeys(shapes, Role.NO_ATTENTION)
    token_tables = [
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and shape[0] >= max(tuned.MIN_VOCABULARY, 2 * shape[1])
    ]
    has_own_head = any(map(_HEAD.search, token_tables)) or any(map(_OTHER_TASK.search, shapes))
    for name in token_tables:
        if _HEAD.search(name):
            roles[name] = Role.HEAD
        elif _EMBEDDING.search(name):
            roles[name] = Role.INPUT if has_own_head else Role.HEAD
    return roles | dict.fromkeys(filter(_ADAPTER.search, shapes), Role.ADAPTER)


def starts_at_zero(name: str) -> bool:
    """True for the LoRA matrix that is initialized to zero."""
    return bool(_STARTS_AT_ZERO.search(name))
