"""A YAML or JSON config as data. Nothing that it names is imported or run."""

import copy
import json
import math
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict, as_number
from ulpfreeze.support.files import check_depth, decode_text, open_input, too_deep

MAX_BYTES = 1_000_000
_MAX_KEYS = 10_000  # in one mapping: nested YAML merges double them at each level
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")  # OmegaConf's
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MAX_KEYS:
            raise yaml.MarkedYAMLError(problem=f"a mapping has over {_MAX_KEYS:,} keys")


def is_config(source: object) -> bool:
    name = str(source).lower() if isinstance(source, str | Path) else ""
    return name.endswith((".yaml", ".yml", ".json")) and not name.endswith(".index.json")


@dataclass(frozen=True)
class Config:
    """Keys may be dotted. An empty value counts as missing."""

    path: Path
    values: StateDict

    @classmethod
    def load(cls, path: Path) -> Self:
        with open_input(path) as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, so it is not a training config")
        text, is_json = decode_text(data) or "", path.suffix.lower() == ".json"
        try:
            values = json.loads(text) if is_json else yaml.load(text, _Loader)
        except RecursionError:
            raise too_deep(path) from None
        except (yaml.YAMLError, ValueError) as error:
            mark, why = getattr(error, "problem_mark", None), getattr(error, "problem", error)
            where = f", line {mark.line + 1}," if mark else ""
            kind = "JSON" if is_json else "plain YAML"
            raise InputError(f"{path}{where} is not {kind} ({why}): correct it") from None
        check_depth(path, values)
        if not isinstance(values, dict):
            raise InputError(f"{path} holds no keys and values, so it is not a training config")
        return cls(path, values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._raw(key)
        for _ in range(8):
            if isinstance(value, str) and _REFERENCE.search(value) and len(value) < 4096:
                value = _REFERENCE.sub(self._referred, value)
        return default if value is None or value == "" else value

    def _raw(self, key: str) -> Any:
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def _referred(self, match: re.Match[str]) -> str:
        value = self._raw(match[1])
        return str(value)[:256] if isinstance(value, str | int | float) else match[0]

    def has(self, *keys: str) -> bool:
        return any(self.get(key) is not None for key in keys)

    def first(self, *keys: str) -> str:
        """Return the first of these synonymous keys that the config has, or else the first."""
        return next(filter(self.has, keys), keys[0])

    def number(
        self, key: str, default: Any = None, *, least: float = 0, most: float = math.inf
    ) -> Any:
        """Text is accepted too: YAML parses 3e-6 as text, and trainers convert it."""
        if (value := self.get(key)) is None:
            return default
        if (number := as_number(value)) is None:
            raise self.wrong(key, "a number")
        if number < least:
            raise self.wrong(key, f"{least:g} or more")
        if number > most:
            raise self.wrong(key, f"at most {most:g}")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        value = _TRUTHS.get(value.lower()) if isinstance(value, str) else value
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: Any = None) -> Any:
        if not isinstance(value := self.get(key, default), str | None):
            raise self.wrong(key, "text")
        return value and value.strip()

    def names(self, key: str) -> list[str]:
        """Return a list of names, from a list or from comma-separated text."""
        value = self.get(key, [])
        names = re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else value
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise self.wrong(key, "a list of names")
        return names

    def quote(self, key: str) -> str:
        """Return the key and its value, as a message would quote them."""
        if (value := self.get(key)) is None:
            return f"no `{key}`"
        if isinstance(value, dict | list):
            return f"`{key}`"
        return f"`{key}: {str(value).lower() if isinstance(value, bool) else str(value)[:80]}`"

    def wrong(self, key: str, wanted: str) -> InputError:
        return InputError(f"{self.path}: {key} is {reprlib.repr(self.get(key))}; give {wanted}")

    def beside(self, named: str) -> Path | None:
        """Find a file that the config names: from the working folder, or from near the config."""
        path, home = Path(named).expanduser(), self.path.parent
        places = (path, *(folder / path for folder in home.absolute().parents), home / path)
        return next((p for p in (*places, home / path.name) if p.is_file()), None)

    def edited(self, edit: dict[str, object]) -> Self:
        values = copy.deepcopy(self.values)
        for key, value in edit.items():
            *outer, last = key.split(".")
            holder = values
            for part in outer:
                holder = holder.setdefault(part, {})
            holder[last] = value
        return type(self)(self.path, values)
