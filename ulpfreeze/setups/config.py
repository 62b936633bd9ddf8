"""A YAML or JSON config as data. Nothing that it names is imported or run."""

import copy
import json
import math
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from ulpfreeze.errors import InputError
from ulpfreeze.results.setup import BY_RUN
from ulpfreeze.support.arrays import StateDict, as_number
from ulpfreeze.support.files import check_depth, decode_text, open_input, too_deep

MAX_BYTES = 1_000_000
_MAX_KEYS = 10_000  # in one mapping: nested YAML merges double them at each level
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")  # OmegaConf's
_UNRESOLVED = re.compile(r"\$\{|^\$\w+$|^\?\?\?$")  # also the shell's, and Hydra's missing value
_MAX_HOPS = 8  # from one reference to the next
_MISSING = object()
# Scripts, and configs in other languages.
_OTHER_SUFFIXES = (
    *(".py", ".ipynb", ".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".bat", ".ps1"),
    *(".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet"),
)
MEASURE_IT = f"To check any trainer, put its training command in `{BY_RUN}`."
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MAX_KEYS:
            raise yaml.MarkedYAMLError(problem=f"a mapping has over {_MAX_KEYS:,} keys")


def is_config(source: object) -> bool:
    name = str(source).lower() if isinstance(source, str | Path) else ""
    return name.endswith((".yaml", ".yml", ".json")) and not name.endswith(".index.json")


def refuse_script(source: object) -> None:
    """Raise InputError for a training script or a config in another language."""
    if not isinstance(source, str | Path):
        return
    if str(source).lower().endswith(_OTHER_SUFFIXES) and not Path(source).is_dir():
        raise InputError(
            f"{source} is not a YAML or JSON config or a model's weights, which are all that "
            f"preflight reads. {MEASURE_IT}"
        )


def _parsed(value: Any) -> Any:
    """Trainer's arguments take a mapping as JSON text too."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_unresolved(value: object) -> bool:
    return isinstance(value, str) and bool(_UNRESOLVED.search(value))


@dataclass(frozen=True)
class Config:
    """Keys may be dotted. An empty value counts as missing.

    So does a reference that the file does not resolve. Reading one adds its key to `unresolved`.
    """

    path: Path
    values: StateDict
    unresolved: list[str] = field(default_factory=list, compare=False)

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
            advice = ": correct it"
            if isinstance(error, yaml.constructor.ConstructorError):  # a tag, such as !include
                advice = f". {MEASURE_IT}"
            raise InputError(f"{path}{where} is not {kind} ({why}){advice}") from None
        check_depth(path, values)
        if not isinstance(values, dict):
            raise InputError(f"{path} holds no keys and values, so it is not a training config")
        return cls(path, values)

    def related(self, other: Path | StateDict) -> Self:
        """Return another file, or a part of this one, whose unresolved references count here."""
        if isinstance(other, Path):
            return replace(self.load(other), unresolved=self.unresolved)
        return replace(self, values=other)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._find(key)
        if _is_unresolved(value):
            self.unresolved.append(key)
            return default
        return default if value is None or value is _MISSING or value == "" else value

    def _find(self, key: str, follow_references: bool = True) -> Any:
        value: Any = self.values
        for part in key.split("."):
            if not isinstance(value := _parsed(value), dict):
                return value if _is_unresolved(value) else _MISSING
            value = value.get(part, _MISSING)
            if follow_references:
                value = self._resolved(value)
        return value

    def _resolved(self, value: Any) -> Any:
        """A reference that is the whole value keeps its target's type, as in OmegaConf."""
        for _ in range(_MAX_HOPS):
            if not (isinstance(value, str) and _REFERENCE.search(value) and len(value) < 4096):
                break
            if whole := _REFERENCE.fullmatch(value):
                target = self._find(whole[1], follow_references=False)
                value = value if target is _MISSING else target
            else:
                value = _REFERENCE.sub(self._referred, value)
        return value

    def _referred(self, match: re.Match[str]) -> str:
        value = self._find(match[1], follow_references=False)
        return str(value)[:256] if isinstance(value, str | int | float) else match[0]

    def variables(self) -> set[str]:
        """Return the keys that another key, at most one level down, takes as its value."""
        sections = {id(value): value for value in self.values.values() if isinstance(value, dict)}
        names = set()
        for section in (self.values, *sections.values()):
            for value in section.values():
                if isinstance(value, str) and (whole := _REFERENCE.fullmatch(value)):
                    names.add(whole[1])
        return names

    def has(self, *keys: str) -> bool:
        return any(self._find(key) not in (None, "", _MISSING) for key in keys)

    def is_null(self, key: str) -> bool:
        """True if the key is there with no value, which overrides a default in some trainers."""
        return self._find(key) is None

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

    def label(self, key: str) -> str | None:
        """Return the name of a model or a revision. An unresolved one changes no rule."""
        return None if _is_unresolved(self._find(key)) else self.text(key)

    def mapping(self, key: str) -> StateDict:
        """Return a section with its own values resolved."""
        if not isinstance(section := _parsed(self.get(key, {})), dict):
            raise self.wrong(key, "a mapping")
        return {str(name): self.get(f"{key}.{name}") for name in section}

    def names(self, key: str) -> list[str]:
        """Return a list of names, from a list or from comma-separated text."""
        value = self.get(key, [])
        names = re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else value
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise self.wrong(key, "a list of names")
        names = [str(self._resolved(name)) for name in names]
        if any(map(_is_unresolved, names)):
            self.unresolved.append(key)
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
                section = _parsed(self._resolved(holder.get(part)))
                holder[part] = dict(section) if isinstance(section, dict) else {}
                holder = holder[part]
            holder[last] = value
        return type(self)(self.path, values)
