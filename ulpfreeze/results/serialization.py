"""Saving results as JSON, and loading them. docs/files.md lists the keys."""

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
_CLASS_NAMES = {"trial": "Trial", "export": "Export"}  # by `kind`; any other is a Prediction
_type_hints = functools.cache(typing.get_type_hints)


def to_json_value(value: object) -> Any:
    """Convert dataclasses and NumPy values to dicts, lists and numbers.

    NaN and infinity become None. Private fields are omitted, and so are optional fields that are
    not set.
    """
    if dataclasses.is_dataclass(value):
        converted = {}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            is_unset = field.default is None and item is None
            if not field.name.startswith("_") and not is_unset:
                converted[field.name] = to_json_value(item)
        return converted
    if isinstance(value, np.ndarray):
        finite = np.isfinite(value)
        if finite.all():
            return value.tolist()
        return np.where(finite, value, None).tolist()  # type: ignore[call-overload]
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def from_json_value(target: Any, value: Any) -> Any:
    """Convert a JSON value to the type `target`. Keys added by a later release are ignored."""
    if value is None:
        return None
    origin, arguments = typing.get_origin(target), typing.get_args(target)
    if origin in (types.UnionType, typing.Union):
        return from_json_value(arguments[0], value)
    if isinstance(target, type) and dataclasses.is_dataclass(target):
        hints = _type_hints(target)
        fields = {
            name: from_json_value(hints[name], item)
            for name, item in value.items()
            if name in hints and not name.startswith("_")
        }
        return target(**fields)
    if target is np.ndarray:
        return np.array(value, np.int64 if all(type(v) is int for v in value) else np.float64)
    if origin is dict:
        return {key: from_json_value(arguments[1], item) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(from_json_value(arguments[0], item) for item in value)
    if not isinstance(value, (int, float) if target is float else target):
        raise TypeError(f"expected {target.__name__}, found {type(value).__name__}")
    return value


def load_result(
    path: str | os.PathLike[str], build: Callable[[StateDict], T], class_name: str
) -> T:
    """Read the JSON at `path`, check that it holds a `class_name`, and pass it to `build`."""
    try:
        saved = json.loads(Path(path).read_bytes())
        schema = saved["schema"]
        if schema > SCHEMA:
            raise InputError(
                f"{path} was written by a newer release (schema {schema}): "
                "upgrade ulpfreeze to read it"
            )
        saved_class = _CLASS_NAMES.get(saved.get("kind"), "Prediction")
        if saved_class != class_name:
            raise InputError(
                f"{path} holds another kind of result: read it with {saved_class}.load"
            )
        return build(saved)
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
    """The base of the result classes: a mapping from each format's name to its result."""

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
        """Return the text that the command prints."""

    def to_dict(self) -> StateDict:
        """Convert the result to plain Python values.

        Returns:
            The dict that `--json` prints.
        """
        return {"schema": SCHEMA, **to_json_value(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as JSON, which `load` reads.

        Args:
            path: The file to write. An existing file is replaced atomically.

        Raises:
            InputError: If the file cannot be written.
        """
        write_atomically(path, json.dumps(self.to_dict()))
