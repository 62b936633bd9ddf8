"""Asking transformers for what a model's files do not say: names, shapes, ties and dtypes."""

import importlib.util
import re
from collections.abc import Collection, Mapping
from typing import Any

from ulpfreeze.checkpoints.meta_model import build_model, quiet_and_offline, saved_names
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict

# transformers loads these as they are stored, and keeps none of their tensors in fp32. So an
# ordinary export of them avoids importing transformers, which takes 400 MB.
PLAIN_MODELS = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")


class Architecture:
    """A transformers model with no weights, and how files with the names `stored` load into it.

    A tensor has a *stored* name in a file, and a *loaded* name in the model and in adapters.
    """

    def __init__(self, model: Any, stored: Collection[str]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.model, self.name, self._state = model, type(model).__name__, model.state_dict()
        self.shapes: dict[str, Shape] = {name: tuple(t.shape) for name, t in self._state.items()}
        self.is_headless = model.base_model is model
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        # Loaded name -> stored name, for the tensors that are loaded unchanged. One that `stored`
        # lacks gets the name that transformers would save it under.
        self.stored_names = saved_names(model, stored)
        for name in stored:
            loaded, converted = self._convert_name(name)
            if converted:
                self.stored_names.pop(loaded, None)
            elif loaded in self.shapes:
                self.stored_names[loaded] = name

    def _convert_name(self, name: str) -> tuple[str, bool]:
        """Return the loaded name, and True if the values are also fused, split or permuted."""
        from transformers.core_model_loading import rename_source_key

        loaded, converter = rename_source_key(
            name, self._renamings, self._converters, self.model.base_model_prefix, self._state
        )
        if loaded not in self.shapes:
            return self.with_prefix(name), False
        return loaded, converter is not None

    def loaded_name(self, stored: str) -> str:
        return self._convert_name(stored)[0]

    def with_prefix(self, name: str) -> str:
        """Return `name` with a prefix such as `model.` added or removed, as this class needs."""
        prefix = f"{self.model.base_model_prefix}."
        candidates = (name, prefix + name, name.removeprefix(prefix))
        return next((candidate for candidate in candidates if candidate in self.shapes), name)

    def tie_groups(self) -> list[list[str]]:
        """Return the stored names that the config ties together, each group's source first."""
        groups: dict[str, list[str]] = {}
        for target, source in self.model.get_expanded_tied_weights_keys(all_submodels=True).items():
            groups.setdefault(source, [source]).append(target)
        stored = self.stored_names
        return [[stored[name] for name in group if name in stored] for group in groups.values()]

    def missing(self, stored: Collection[str]) -> list[str]:
        """Return the parameters that `from_pretrained` would initialize at random."""
        present = set(stored)
        for group in self.tie_groups():
            if present.intersection(group):
                present.update(group)
        names = (name for name, _ in self.model.named_parameters(remove_duplicate=False))
        required = [self.stored_names[name] for name in names if name in self.stored_names]
        return [name for name in required if name not in present]

    def shape_mismatches(self, tensors: Mapping[str, LazyTensor]) -> dict[str, Shape]:
        """Return the shape that this model expects, for each of `tensors` that has another."""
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
        """True if the weight is in a `Conv1D`, GPT-2's linear layer with a transposed matrix."""
        return type(self.model.get_submodule(weight.rpartition(".")[0])).__name__ == "Conv1D"


def build_architecture(
    config: StateDict, stored: Collection[str], auto_class: str | None = None
) -> Architecture | None:
    """Return the config's architecture, or None for the reason that `why_no_architecture` gives."""
    if "model_type" not in config or importlib.util.find_spec("transformers") is None:
        return None
    if not config.get("architectures"):
        auto_class = auto_class or "AutoModel"
    try:
        with quiet_and_offline():
            return Architecture(build_model(config, auto_class), stored)
    except Exception:  # a model's constructor can raise anything
        return None


def why_no_architecture(config: StateDict) -> str:
    if "model_type" not in config:
        return "the base model has no transformers config.json"
    if importlib.util.find_spec("transformers") is None:
        return "transformers is not installed (pip install 'transformers>=5')"
    return (
        f"the installed transformers cannot build {config['model_type']!r} (this needs version 5 "
        "or later, and a model's custom code is never run)"
    )
