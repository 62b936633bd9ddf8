"""Which of a config's keys a trainer does not have, and which of those may bear on precision."""

import fnmatch
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ulpfreeze.setups.config import Config

_TAKE_TRAINING_ARGUMENTS = ("trainer", "trl", "llama-factory")
_INCLUDES = re.compile(
    r"defaults|_base_|_target_|(base_|parent_)?config|extends?|in(clude|herit)s?"
)
# Parts of a key's name or value that speak of a dtype, a master copy, the optimizer or what trains.
_PRECISION = re.compile(
    r"dtype|precision|(bf|fp|float|int|nf)_?(4|8|16|32)|bfloat|\dbit|quantiz|master_(w|p|c)|kahan"
    r"|stochastic|round(ing|$)|upcast|downcast|autocast|lora|peft|adapter|tuner|unsloth|megatron"
    r"|deepspeed|fsdp|zero_?(\d|stage|opt)|optim(izer)?($|[^a-z])|(tuning|train)_type"
    r"|(^|[^a-z])(amp|half|cast|bits|quant|master)($|[^a-z])|^(lr|(base_)?model|strategy|trainer_cls)$"
)
# The value of such a key names a file or a run, as in `wandb_name: llama-bf16`.
_LABEL = re.compile(r"name|path|dir|file|project|tag|note|descr|comment|prompt|templ|data|wandb")
_MAX_VALUE_LENGTH = 40  # longer text is prose or a template, and not a setting


@functools.cache
def _known(trainer: str) -> re.Pattern[str]:
    lists = yaml.safe_load(Path(__file__).with_name("known_keys.yaml").read_bytes())
    names = lists[trainer].split()
    if trainer in _TAKE_TRAINING_ARGUMENTS:
        names += lists["training-arguments"].split()
    return re.compile("|".join(map(fnmatch.translate, names)))


def unknown_keys(config: Config, trainer: str) -> list[str]:
    """Return the keys that this trainer lacks, apart from empty ones and the file's variables."""
    variables = config.variables()
    return [
        str(key)
        for key, value in config.values.items()
        if value is not None and key not in variables and not _known(trainer).match(str(key))
    ]


def is_include(config: Config, key: str) -> bool:
    """True if the key may bring in settings from another file."""
    value = config.values.get(key)
    names_yaml = isinstance(value, str) and value.lower().endswith((".yaml", ".yml"))
    return bool(_INCLUDES.fullmatch(key)) or (names_yaml and not _LABEL.search(key.lower()))


def may_bear_on_precision(config: Config, key: str) -> bool:
    """Judge an unknown key by its name, and by the names and values under it."""
    texts = _texts(key, config.values.get(key), seen=set())
    return any(_PRECISION.search(text.lower()) for text in texts)


def _texts(key: str, value: object, seen: set[int]) -> Iterator[str]:
    yield key
    if isinstance(value, str):
        is_setting = len(value) <= _MAX_VALUE_LENGTH and not _LABEL.search(key.lower())
        if is_setting or re.match(r'\{\s*"', value):  # the latter is a mapping written as JSON
            yield value
    elif isinstance(value, dict | list) and id(value) not in seen:  # YAML aliases repeat objects
        seen.add(id(value))
        items = value.items() if isinstance(value, dict) else [(key, item) for item in value]
        for name, item in items:
            yield from _texts(str(name), item, seen)
