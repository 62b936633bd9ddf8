"""Which of a run's tensors are weights: not integers, buffers or second names of tied tensors."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from ulpfreeze.checkpoints.files.tensor import Extent
from ulpfreeze.checkpoints.raw import RawCheckpoint
from ulpfreeze.errors import InputError
from ulpfreeze.support.lazy import FLOATS, LazyTensor, identical
from ulpfreeze.support.text import abbreviate_names

TIED = "tied to "
_BUFFER = re.compile(
    r"(^|\.)(running_mean|running_var|(original_)?inv_freq|masked_bias|position_ids|tril"
    r"|(cos|sin)_cached|freqs_(cis|cos|sin)|(causal|attn|attention)_mask)$"
)
_MAYBE_MASK = re.compile(r"(^|\.)(mask|(attn|attention)\.bias)$")
_EMBEDDING = re.compile(r"shared|emb|wte|tok|^encoder\.weight")
_HEAD = re.compile(r"head|output|embed_out|(decoder|out|proj|fc)\.(weight|bias)|predictions\.bias")


def left_out(saves: list[RawCheckpoint]) -> dict[str, str]:
    """The reason for each tensor that is no weight. The last save speaks for the run."""
    last = saves[-1]
    reasons = {name: reason for saved in saves for name, reason in saved.left_out.items()}
    for name, tensor in {**saves[0].tensors, **last.tensors}.items():
        if tensor.dtype not in FLOATS:
            reasons[name] = f"{tensor.dtype}, not floating-point"
        elif _BUFFER.search(name) or (_MAYBE_MASK.search(name) and _is_mask(tensor)):
            reasons[name] = "buffer"
    tensors = {name: tensor for name, tensor in last.tensors.items() if name not in reasons}
    return reasons | {name: TIED + first for name, first in _ties(tensors).items()}


def _is_mask(tensor: LazyTensor) -> bool:
    values = tensor.peek()
    return len(tensor.shape) > 1 and bool((np.isin(values, (0, 1)) | (values <= -1e4)).all())


def _ties(tensors: dict[str, LazyTensor]) -> dict[str, str]:
    owners: dict[Extent, str] = {}
    ties = {}
    for name, tensor in tensors.items():
        if isinstance(tensor.read, Extent) and owners.setdefault(tensor.read, name) != name:
            ties[name] = owners[tensor.read]
    # Other containers store both copies. Layers can be equal by chance of being cloned, so equal
    # values count as a tie only between an embedding and a head or another embedding.
    named = [n for n in tensors if n not in ties and (_EMBEDDING.search(n) or _HEAD.search(n))]
    seen: dict[tuple[tuple[int, ...], bytes], str] = {}
    for name in sorted(named, key=lambda n: bool(_HEAD.search(n))):
        values = tensors[name].peek(256)
        if len(tensors[name].shape) == 2 and np.unique(values).size > 2:
            first = seen.setdefault((tensors[name].shape, values.tobytes()), name)
            if (
                first != name
                and _EMBEDDING.search(first)
                and identical(tensors[first], tensors[name])
            ):
                ties[name] = first
    return {name: ties.get(first, first) for name, first in ties.items()}


def agreeing(saves: list[RawCheckpoint], broken: list[InputError]) -> list[RawCheckpoint]:
    """The saves with the most common names and shapes. Each other one adds to `broken`."""
    forms = [frozenset(_shapes(saved).items()) for saved in saves]
    usual = Counter(forms).most_common(1)[0][0]
    model = saves[forms.index(usual)]
    kept = []
    for saved, form in zip(saves, forms, strict=True):
        if form != usual and (difference := _difference(saved, model)):
            broken.append(InputError(f"{difference}. Give the checkpoints of one model only."))
        else:
            kept.append(saved)
    return kept


def _shapes(saved: RawCheckpoint) -> dict[str, tuple[int, ...]]:
    return {name: t.shape for name, t in saved.tensors.items() if t.dtype in FLOATS}


def _difference(saved: RawCheckpoint, model: RawCheckpoint) -> str | None:
    ignored = {n for s in (saved, model) for n, why in left_out([s]).items() if "point" not in why}
    ours, theirs = (
        {n: v for n, v in _shapes(s).items() if n not in ignored} for s in (saved, model)
    )
    if missing := [repr(name) for name in theirs if name not in ours]:
        names = abbreviate_names(missing)
        return f"{saved.path} lacks the floating-point {names}, which {model.path} has"
    if extra := [repr(name) for name in ours if name not in theirs]:
        return f"{saved.path} has {abbreviate_names(extra)}, which {model.path} lacks"
    for name, shape in ours.items():
        if shape != theirs[name]:
            return f"{saved.path} has {name!r} with shape {shape}, but {model.path} {theirs[name]}"
    return None
