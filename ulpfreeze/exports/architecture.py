"""What transformers knows of a model and its files do not say: names, shapes, ties and dtypes."""

import importlib.util
import re
from collections.abc import Collection, Mapping
from typing import Any

from ulpfreeze.checkpoints.meta_model import build_model, quiet_and_offline, saved_names
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict

# transformers loads these as they are stored, and keeps none of their tensors in fp32. An ordinary
# export of them does without importing it, which takes 400 MB.
PLAIN_MODELS = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")


class Architecture:
    """A tensor has a *stored* name in a file, and a *loaded* name in the model and in adapters."""

    def __init__(self, model: Any, stored: Collection[str]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.model, self.name, self._state = model, type(model).__name__, model.state_dict()
        self.shapes: dict[str, Shape] = {name: tuple(t.shape) for name, t in self._state.items()}
        self.is_bare = model.base_model is model  # it has no head
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        # By loaded name, for the tensors that are loaded unchanged. Those that `stored` lacks have
        # the name that transformers would save them under.
        self.stored_names = saved_names(model, stored)
        for name in stored:
            loaded, converted = self._load(name)
            if converted:
                self.stored_names.pop(loaded, None)
            elif loaded in self.shapes:
                self.stored_names[loaded] = name

    def _load(self, name: str) -> tuple[str, bool]:
        """The loaded name, and True if the values are also fused, split or permuted."""
        from transformers.core_model_loading import rename_source_key

        loaded, converter = rename_source_key(
            name, self._renamings, self._converters, self.model.base_model_prefix, self._state
        )
        if loaded not in self.shapes:
            return self.with_prefix(name), False
        return loaded, converter is not None

    def loaded_name(self, stored: str) -> str:
        return self._load(stored)[0]

    def with_prefix(self, name: str) -> str:
        """With a prefix such as `model.` added or removed, if this class needs that."""
        prefix = f"{self.model.base_model_prefix}."
        ways = (name, prefix + name, name.removeprefix(prefix))
        return next((way for way in ways if way in self.shapes), name)

    def tie_groups(self) -> list[list[str]]:
        """The stored names that the config ties together, each group's source first."""
        groups: dict[str, list[str]] = {}
        for target, source in self.model.get_expanded_tied_weights_keys(all_submodels=True).items():
            groups.setdefault(source, [source]).append(target)
        stored = self.stored_names
        return [[stored[name] for name in group if name in stored] for group in groups.values()]

    def missing(self, stored: Collection[str]) -> list[str]:
        """The parameters that `from_pretrained` would initialize at random."""
        there = set(stored)
        for group in self.tie_groups():
            if there.intersection(group):
                there.update(group)
        names = (name for name, _ in self.model.named_parameters(remove_duplicate=False))
        wanted = [self.stored_names[name] for name in names if name in self.stored_names]
        return [name for name in wanted if name not in there]

    def misfits(self, tensors: Mapping[str, LazyTensor]) -> dict[str, Shape]:
        """The stored tensors that have another shape than in this model, and the model's."""
        return {
            name: self.shapes[loaded]
            for loaded, name in self.stored_names.items()
            if name in tensors and tensors[name].shape != self.shapes[loaded]
        }

    def needs_fp32(self, stored: str, dtype: str) -> bool:
        """True if transformers keeps the tensor in fp32 in a model of `dtype`."""
        patterns = list(self.model._keep_in_fp32_modules_strict or ())
        if dtype == "float16":
            patterns += self.model._keep_in_fp32_modules or ()
        if dtype == "float32" or not patterns:
            return False
        loaded = self.loaded_name(stored)
        return any(re.search(pattern.replace("*", ".*"), loaded) for pattern in patterns)

    def is_conv1d(self, weight: str) -> bool:
        """GPT-2's linear layers store their matrix transposed."""
        return type(self.model.get_submodule(weight.rpartition(".")[0])).__name__ == "Conv1D"


def describe(
    config: StateDict, stored: Collection[str], auto_class: str | None = None
) -> Architecture | None:
    """For files with the names `stored`. None if transformers cannot build it: `why_unknown`."""
    if "model_type" not in config or importlib.util.find_spec("transformers") is None:
        return None
    if not config.get("architectures"):
        auto_class = auto_class or "AutoModel"
    try:
        with quiet_and_offline():
            return Architecture(build_model(config, auto_class), stored)
    except Exception:  # a model's constructor can raise anything
        return None


def why_unknown(config: StateDict) -> str:
    if "model_type" not in config:
        return "the base has no config.json of transformers"
    if importlib.util.find_spec("transformers") is None:
        return "transformers is not installed (pip install 'transformers>=5')"
    return (
        f"the installed transformers cannot build {config['model_type']!r} (that takes version 5 "
        "or later, and a model's own code is never run)"
    )
