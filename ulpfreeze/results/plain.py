"""Results as JSON, and back. docs/results.md has the keys."""

import dataclasses
import functools
import json
import math
import os
import types
import typing
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.formats import get_format
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.files import write_atomically

T = TypeVar("T")
SCHEMA = 1
_hints = functools.cache(typing.get_type_hints)


def to_plain(value: object) -> Any:
    if dataclasses.is_dataclass(value):
        public = (f for f in dataclasses.fields(value) if not f.name.startswith("_"))
        shown = (f for f in public if f.default is not None or getattr(value, f.name) is not None)
        return {f.name: to_plain(getattr(value, f.name)) for f in shown}
    if isinstance(value, np.ndarray):
        finite = np.isfinite(value)
        return (value if finite.all() else np.where(finite, value, None)).tolist()  # type: ignore[call-overload]
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def from_plain(kind: Any, value: Any) -> Any:
    """`value` as the type `kind`. Keys that a later release added are passed over."""
    if value is None:
        return None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return from_plain(arguments[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = {name: hint for name, hint in _hints(kind).items() if not name.startswith("_")}
        return kind(**{k: from_plain(hints[k], v) for k, v in value.items() if k in hints})
    if kind is np.ndarray:
        return np.array(value, np.int64 if all(type(v) is int for v in value) else np.float64)
    if origin is dict:
        return {key: from_plain(arguments[1], item) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(from_plain(arguments[0], item) for item in value)
    if not isinstance(value, (int, float) if kind is float else kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def load_result(path: str | os.PathLike[str], build: Callable[[StateDict], T], kind: str) -> T:
    """`kind` is the name of the class that is wanted."""
    try:
        plain = json.loads(Path(path).read_bytes())
        if (schema := plain["schema"]) > SCHEMA:
            raise InputError(f"{path} has schema {schema}: upgrade ulpfreeze to read it")
        other = {"trial": "Trial", "export": "Export"}.get(plain.get("kind"), "Prediction")
        if other != kind:
            raise InputError(f"{path} holds another kind of result: read it with {other}.load")
        return build(plain)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a saved result ({type(error).__name__}: {error}): "
            "write one with save() or --json"
        ) from None


class ByFormat(Mapping[str, T]):
    """What the results share: one entry for each format, their text and their JSON."""

    formats: dict[str, T]

    def __getitem__(self, name: Any) -> T:
        try:
            return self.formats[name if name in self.formats else get_format(name).name]
        except (KeyError, InputError):
            raise KeyError(f"{name!r} is not among {', '.join(self.formats)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.formats)

    def __len__(self) -> int:
        return len(self.formats)

    def __str__(self) -> str:
        return self.to_text()

    @abstractmethod
    def to_text(self, verbose: bool = False) -> str:
        """What the terminal shows."""

    def to_dict(self) -> StateDict:
        """What `--json` prints."""
        return {"schema": SCHEMA, **to_plain(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to `path` the JSON that `load` reads. Raises InputError if that cannot be."""
        write_atomically(path, json.dumps(self.to_dict()))
