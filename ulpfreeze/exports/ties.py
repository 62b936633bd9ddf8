"""Tied tensors: a tie that training kept stays one tensor, and one that it broke is written out."""

from ulpfreeze.errors import abbreviate_names
from ulpfreeze.exports.architecture import Architecture
from ulpfreeze.exports.model import TrainedModel, with_setting
from ulpfreeze.exports.sources import Source
from ulpfreeze.support.arrays import LazyTensor, StateDict, identical

TIE_KEY = "tie_word_embeddings"


def tie_groups(
    base: Source, config: StateDict, architecture: Architecture | None
) -> list[list[str]]:
    """The names that were one tensor when the base was loaded with `config`."""
    tensors = base.saved.tensors
    if architecture is None:
        groups: dict[str, list[str]] = {}
        if config.get(TIE_KEY) is not False:
            for name, owner in base.ties.items():
                groups.setdefault(owner, [owner]).append(name)
        return list(groups.values())
    # transformers does not tie what a file stores with other values, as FLAN-T5's head.
    loaded = []
    for group in architecture.tie_groups():
        if stored := [tensors[name] for name in group if name in tensors]:
            loaded.append([n for n in group if identical(tensors.get(n, stored[0]), stored[0])])
    return loaded


def note_starts(model: TrainedModel, groups: list[list[str]]) -> None:
    """A tied name that the base does not store began as the one that it does."""
    for group in groups:
        stored = [name for name in group if name in model.base.saved.tensors]
        if stored:
            model.untied_from |= {name: stored[0] for name in group if name not in stored}


def settle_ties(model: TrainedModel, groups: list[list[str]]) -> None:
    """A name of a group that `model.tensors` lacks has the value of the first that it has."""
    groups = [group for group in groups if any(name in model.tensors for name in group)]
    broken = [group for group in groups if _share_equal(model.tensors, group) > 1]
    # In T5 and its like the setting also scales the decoder's output, so it must not change.
    untie = bool(broken) and not model.config.get("is_encoder_decoder")
    for group in groups:
        if not untie and group not in broken:
            stored = [name for name in group if name in model.base.saved.tensors] or group[:1]
            for name in set(group) - set(stored):
                del model.tensors[name]
    if not broken or "model_type" not in model.config:
        return
    names = abbreviate_names([name for group in broken for name in group], 4)
    if untie:
        model.config = with_setting(model.config, TIE_KEY, False) | {TIE_KEY: False}
        model.notes.append(
            f"Training untied {names}. Each is written, and the config has {TIE_KEY}: false."
        )
    else:
        model.notes.append(
            f"Training untied {names}, which an encoder-decoder's config cannot say. Each is "
            "written. transformers 5 loads them so; a loader that ties them gives another model."
        )


def _share_equal(tensors: dict[str, LazyTensor], group: list[str]) -> int:
    """Give every name a tensor, and equal ones the same object. Returns how many differ."""
    first = next(tensors[name] for name in group if name in tensors)
    distinct = [first]
    for name in group:
        tensor = tensors.get(name, first)
        tensors[name] = next((other for other in distinct if identical(tensor, other)), tensor)
        if not any(tensors[name] is other for other in distinct):
            distinct.append(tensor)
    return len(distinct)
