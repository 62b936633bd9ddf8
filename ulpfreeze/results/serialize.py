"""Dataclasses to and from what strict JSON can hold."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any

import numpy as np


def to_plain(value: object) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            f.name: to_plain(getattr(value, f.name))
            for f in dataclasses.fields(value)
            if not f.name.startswith("_")
            and not (f.default is None and getattr(value, f.name) is None)
        }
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


_hints = functools.cache(typing.get_type_hints)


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
